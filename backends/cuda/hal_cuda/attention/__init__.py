"""Paged attention, and the operations around it. Each module declares kernels; `triton_*` holds device code."""
