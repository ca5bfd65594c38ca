"""The CuTe kernels. Start reading at `kernel` for `cooperative` and `persistent`, then at `merge` for `merge_topk`."""
