"""What every kernel of the reference declares."""

import functools

import hal

kernel = functools.partial(
    hal.kernel,
    backend="reference",
    name="torch",
    preference=hal.Preference.REFERENCE,
    graph_safe=True,
    batch_invariant=True,
)
