"""The indexer's scores on Hopper, for FP8 queries and keys, in the CuTe DSL. `kernel.py` has the idea."""
