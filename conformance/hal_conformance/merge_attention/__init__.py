"""`merge_attention`: the oracle, the cases, and kernels that they must catch."""
