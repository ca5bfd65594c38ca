"""Labels hal's backend as simulated, and fails each of its calls that syncs, copies or reaches an aclop operator.

The one copy that a call may make is an asynchronous upload from pinned memory, outside a capture.
"""

import dataclasses
import functools
import os

import hal
import hal_npu
from ascend_simulator import runtime
from hal import checking
from hal.ops import OPERATIONS


def start():
    platform = hal_npu.hal_backend()
    caveat = platform.caveat.partition("simulated; ")[2]  # reports put the execution before it
    platform = dataclasses.replace(platform, execution="simulated", caveat=caveat)
    hal_npu.hal_backend = hal.hookimpl(lambda: platform)
    for op in OPERATIONS:
        setattr(hal.Backend, op, _audited(getattr(hal.Backend, op)))


def _has_fused_kda():
    return hal_npu.platform.family() != "310P" and hal_npu.platform.kda_error() is None


def _audited(method):
    @functools.wraps(method)
    def call(backend, *args, **kwargs):
        if method.__name__ == "recurrent_kda" and _has_fused_kda():
            hal_npu.kda.takes_long_sequences()  # syncs once in a process, with the binding's compilation
        with runtime.tracing() as trace:
            result = method(backend, *args, **kwargs)
        may_sync = checking.active.get() or os.environ.get("HAL_CHECK")
        if (found := runtime.uncapturable(trace)) and not may_sync:
            before = trace[: trace.index(found[0])][-3:]
            raise AssertionError(f"{method.__name__} reached {found[0]}, after {before}")
        return result

    return call
