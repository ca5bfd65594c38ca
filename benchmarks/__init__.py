"""Comparisons with other libraries' kernels. Run each from the root of the checkout: `python -m benchmarks.NAME`."""
