"""The switch for validating values that lie on the device."""

import contextlib
import contextvars
from collections.abc import Iterator

active = contextvars.ContextVar("hal.checked", default=False)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Make this thread's calls validate their lengths, at the price of a sync each. `HAL_CHECK=1` does it for all.

    Outside it, kernels clamp what is out of range. Calls that a graph is capturing cannot sync and are not checked.
    """
    token = active.set(True)
    try:
        yield
    finally:
        active.reset(token)
