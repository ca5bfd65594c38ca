"""`attn_res`: the oracle, the cases, and kernels that they must catch."""
