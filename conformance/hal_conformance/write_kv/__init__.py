"""`write_kv`: the oracle, the cases, and kernels that they must catch."""
