"""Python's side of `runtime.c`: the trace of what torch-npu asked of CANN."""

import contextlib
import ctypes
import threading

from ascend_simulator.build import LIBRARY

library = ctypes.PyDLL(LIBRARY)
library.drain.restype = ctypes.c_char_p

# What a graph cannot hold: waits for the device, copies, and the operators that are compiled just in time.
UNCAPTURABLE = ("aclrtSynchronize", "aclrtMemcpy", "aclop")


class _Listeners(threading.local):
    traces = ()


_listeners = _Listeners()


def drain():
    """This thread's launches, copies and syncs since the last call, as one string."""
    if names := library.drain().decode():
        for trace in _listeners.traces:
            trace.extend(names.split())
    return names


@contextlib.contextmanager
def tracing():
    """Gives a list, which at the end of the block holds this thread's launches, copies and syncs in it."""
    drain()
    outer, trace = _listeners.traces, []
    _listeners.traces = (*outer, trace)
    try:
        yield trace
        drain()
    finally:
        _listeners.traces = outer


def uncapturable(names):
    return [name for name in names if name.startswith(UNCAPTURABLE)]
