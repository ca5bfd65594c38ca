"""`chunked_prefill` and `decode`: the oracle, its tolerances, the cases, and kernels that they must catch."""
