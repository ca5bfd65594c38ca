"""What the warp-specialized kernels for sm90 share: tiles in shared memory, mbarrier pipelines, and WGMMA."""
