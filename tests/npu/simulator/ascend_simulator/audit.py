"""Labels hal's backend as simulated, and fails each of its calls that syncs, copies or reaches an aclop operator.

SIMULATED_LAUNCHES bounds the launches of one call. A case with a tiny workspace makes `vanilla` launch tens of
thousands, which takes the simulator ten seconds or more. Past the bound, such a case is not run.
"""

import dataclasses
import functools
import math
import os

import hal
import hal_npu
from ascend_simulator import runtime
from hal import checking
from hal.ops.catalogue import OPERATIONS

MOST_LAUNCHES = float(os.environ.get("SIMULATED_LAUNCHES") or math.inf)


class _Trace(list):
    def extend(self, names):
        super().extend(names)
        if len(self) > MOST_LAUNCHES:
            from hal_conformance.outcome import NotRun

            raise NotRun(f"a call launches more kernels than SIMULATED_LAUNCHES={MOST_LAUNCHES:g} allows")


def start():
    platform = dataclasses.replace(hal_npu.hal_backend(), execution="simulated")
    hal_npu.hal_backend = hal.hookimpl(lambda: platform)
    for op in OPERATIONS:
        setattr(hal.Backend, op, _audited(getattr(hal.Backend, op)))


def _audited(method):
    @functools.wraps(method)
    def call(backend, *args, **kwargs):
        with runtime.tracing(_Trace) as trace:
            result = method(backend, *args, **kwargs)
        may_sync = checking.active.get() or os.environ.get("HAL_CHECK")
        if (found := runtime.uncapturable(trace)) and not may_sync:
            before = trace[: trace.index(found[0])][-3:]
            raise AssertionError(f"{method.__name__} reached {found[0]}, after {before}")
        return result

    return call
