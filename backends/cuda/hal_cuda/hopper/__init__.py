"""`hopper`: attention for sm90, in the CuTe DSL. It takes the same `Problem` as the Triton kernels."""
