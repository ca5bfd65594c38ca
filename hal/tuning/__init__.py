"""`hal tune`: checks and times every kernel on a model's calls, and stores the winners for later processes.

`samples` lists the calls and `grid` their sizes, and `inputs` builds their arguments. `trial` checks the kernels on one
call, `timing` times them, and `contest` picks the winners. `run` does that for a whole model. `store` keeps the result
in a file, and `warming` has a warmup compile the winners. What the result means for a call is in `hal.kernels.tuned`.
"""
