"""`recurrent_kda`: the oracle, the cases, and kernels that they must catch."""
