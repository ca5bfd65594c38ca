"""Top-k, and the packing and merging of its candidates.

Device code lives in `cute` and `triton_*`, apart from the declarations, so that declaring imports no compiler.
"""

ALL_OPTIONS = ("ends", "starts", "next_n", "stable", "order")
