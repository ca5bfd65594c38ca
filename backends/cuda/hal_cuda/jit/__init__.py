"""What the Triton kernels share: `launch` on the host, and `language`, which imports Triton, on the device."""
