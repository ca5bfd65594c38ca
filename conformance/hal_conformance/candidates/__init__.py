"""`pack_topk` and `merge_topk`: the oracles, the cases, and kernels that they must catch."""
