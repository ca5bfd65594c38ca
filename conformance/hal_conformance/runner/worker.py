"""The worker process, in which the kernels run. The supervisor asks for items by their number in the plan."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import hal
from hal.errors import summarize
from hal_conformance.harness import tolerance
from hal_conformance.harness.context import Target
from hal_conformance.harness.devices import device_for
from hal_conformance.harness.item import TestItem
from hal_conformance.harness.selection import Selection
from hal_conformance.outcome import CannotRun, Status
from hal_conformance.plan import left_out, omissions, plan
from hal_conformance.runner.messages import BackendEntry, Entry, Health, Plan, Result

# Cases pass lengths that `HAL_CHECK` would reject, and `HAL_KERNELS` would replace the automatic choice.
IGNORED_VARIABLES = ("HAL_CHECK", "HAL_KERNELS")


class Worker:
    """Runs the items that the supervisor asks for, and says after each whether the process can still be trusted."""

    def __init__(self, items: list[TestItem]) -> None:
        self._items = items
        self._canaries: dict[Target, tuple[float, int]] = {}  # seconds and number of each kernel's quickest pass

    def serve(self, pipe: "Connection[Any, Any]") -> None:
        while request := pipe.recv():
            number, seconds, threads = request
            if "OMP_NUM_THREADS" not in os.environ and threads < torch.get_num_threads():
                torch.set_num_threads(threads)
            result, fault = self._run(number, seconds)
            pipe.send(result)
            pipe.send(Health.CORRUPT if fault else self._health(number, result, seconds))

    def _run(self, number: int, seconds: float) -> tuple[Result, str]:
        """Run an item. Return its result, and the device's error if the item left it unusable."""
        # faulthandler's watchdog does not need the GIL, so it also shows where a call into a driver is stuck.
        faulthandler.dump_traceback_later(seconds, exit=True)
        item, start = self._items[number], time.perf_counter()
        with tolerance.measuring() as margins:
            status, reason = item.judge()
        if fault := _fault(item.target):
            earlier = [reason] if status is Status.FAILED else []
            status, reason = Status.FAILED, "\n".join([*earlier, f"device unusable: {fault}"])
        faulthandler.cancel_dump_traceback_later()
        return Result(status, reason, time.perf_counter() - start, margins), fault

    def _health(self, number: int, result: Result, seconds: float) -> Health:
        """After a failure, rerun a case that passed (the canary). If it fails now, the device is corrupt.

        This finds broken states of a vendor's runtime that torch cannot see.
        """
        target = self._items[number].target
        if result.status is Status.PASSED:
            self._canaries[target] = min((result.seconds, number), self._canaries.get(target, (seconds, number)))
        if result.status is not Status.FAILED:
            return Health.HEALTHY
        if target not in self._canaries:
            return Health.SUSPECT if result.reason.startswith("raised") else Health.HEALTHY
        again, _ = self._run(self._canaries[target][1], seconds)
        return Health.HEALTHY if again.status is Status.PASSED else Health.CORRUPT


def work(selection: Selection, pipe: "Connection[Any, Any]", log: Path) -> None:
    """Send the plan, then run items until the supervisor sends None. This is the worker's entry point."""
    _isolate(log)
    registry = hal.default_registry()
    try:
        items = plan(registry, selection)
    except hal.Error as error:
        pipe.send(CannotRun("\n".join([str(error), *omissions(registry, selection)])))
        return
    pipe.send(describe(registry, selection, items))
    Worker(items).serve(pipe)


def describe(registry: hal.Registry, selection: Selection, items: list[TestItem]) -> Plan:
    targets = {item.target.backend.name: item.target for item in items}.values()
    free = [size for target in targets if (size := device_for(target.backend.device).free_bytes()) is not None]
    entries, backends = list(map(_entry, items)), list(map(_backend_entry, targets))
    omitted = list(omissions(registry, selection))
    return Plan(entries, backends, omitted, len(registry.failures), left_out(items), min(free, default=None))


def _isolate(log: Path) -> None:
    """Drop the user's settings, send all output to `log`, and make sure that nothing outlives the supervisor."""
    for name in IGNORED_VARIABLES:
        os.environ.pop(name, None)
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(log.parent)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts CPU memory would announce itself
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr  # stderr is line-buffered, so a crash loses no output
    faulthandler.enable()
    if sys.platform != "win32":
        os.setsid()  # a process group of its own, so that the compilers that it starts are killed with it
        threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _entry(item: TestItem) -> Entry:
    target = item.target
    names = target.backend.name, target.op, target.name, target.ran_on, item.case.name
    return Entry(*names, bool(target.slow_start), item.info.uses_all_cores, item.skipped_early())


def _backend_entry(target: Target) -> BackendEntry:
    backend, platform = target.backend, target.backend.platform
    try:
        details = {str(name): str(value) for name, value in platform.details(backend.device).items()}
    except Exception as error:  # the cases matter more
        details = {"error": summarize(error)}
    execution = target.hardware.execution
    return BackendEntry(backend.name, str(backend.device), target.ran_on, execution, platform.caveat, details)


def _fault(target: Target) -> str:
    """Return the device's sticky error, or "" if it has none.

    After an illegal address or a failed assertion, every later call would fail and blame the wrong kernel.
    """
    try:
        device_for(target.backend.device).synchronize()
    except RuntimeError as error:
        return summarize(error)  # all of it: CANN names the kernel and the cause only in later lines
    return ""
