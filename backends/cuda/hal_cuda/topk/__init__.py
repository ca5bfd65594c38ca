"""Top-k kernels. Each module declares one; device code lives apart, so that declaring imports no compiler."""

ALL_OPTIONS = ("ends", "starts", "next_n", "stable", "order")
