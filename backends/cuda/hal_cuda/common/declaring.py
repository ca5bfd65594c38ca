"""The declarations that the Triton kernels share, and that the Hopper kernels share."""

import functools

import hal
from hal_cuda import platform

triton_kernel = functools.partial(
    hal.kernel,
    backend="cuda",
    name="triton",
    requires=platform.needs_triton,
    specializes=True,
    graph_safe=True,
    batch_invariant=True,
)
"""Declares a kernel as `hal.kernel` does. One that is not graph safe or not batch invariant must say so."""

hopper_kernel = functools.partial(
    triton_kernel, name="hopper", preference=hal.Preference.TUNED, requires=platform.needs_hopper, any_size=True
)
"""The same for a kernel that needs sm90."""
