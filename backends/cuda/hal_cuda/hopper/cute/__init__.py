"""The device code, which `kernel` introduces. `p` is an `attention.problem.Problem` throughout, and `D` a `Design`."""
