"""`write_mla` and `write_indexer`: the oracle, the cases, and kernels that they must catch."""
