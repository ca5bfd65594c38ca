"""Compiles every kernel that a model can need before it is served, and reports what compiles later.

The samplers of `hal.model.layers` generate the calls that a model can make, on meta tensors. `search` finds the calls
with distinct compile keys, and `run` hands them to each plugin's `warmup` hook. `watch` is told of every later
compilation, and `causes` names the argument that the warmup did not cover.
"""
