"""Runs the suite in a process of its own, so that a kernel that hangs or crashes is named and not waited for."""

import contextlib
import multiprocessing
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from hal_conformance.outcome import CannotRun, Outcome, Status
from hal_conformance.plan import Selection
from hal_conformance.worker import Plan, work

SLOW_START_SECONDS = 3600
GRACE_SECONDS = 30  # for pytest to collect before the first case, and for the process to end after the last


class _Lost(Exception):
    """The worker hangs or is dead."""


@contextlib.contextmanager
def start(selection: Selection, timeout: float) -> Iterator[tuple[Plan, Iterator[Outcome]]]:
    """The plan, and an outcome for each of its entries as they come. A case has `timeout` seconds."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, receiver:
        worker = context.Process(target=work, args=(selection, sender, scratch))
        with sender:
            worker.start()
        try:
            try:
                plan = _receive(receiver, worker, None)
            except _Lost as reason:
                raise CannotRun(f"the suite did not start: {reason}") from None
            yield plan, _outcomes(plan, receiver, worker, timeout)
            worker.join(GRACE_SECONDS)
        finally:
            worker.kill()
            worker.join()


def _outcomes(plan: Plan, receiver: "Connection[Any, Any]", worker: BaseProcess, timeout: float) -> Iterator[Outcome]:
    for done, entry in enumerate(plan.entries):
        seconds = timeout + SLOW_START_SECONDS * entry.slow_start + GRACE_SECONDS * (done == 0)
        try:
            yield _receive(receiver, worker, seconds)
        except _Lost as reason:
            worker.kill()
            yield Outcome(Status.FAILED, str(reason))
            rest = Outcome(Status.NOT_RUN, f"the run ended at {entry.case} on {entry.kernel}")
            yield from [rest] * (len(plan.entries) - done - 1)
            return


def _receive(receiver: "Connection[Any, Any]", worker: BaseProcess, seconds: float | None) -> Any:
    if not receiver.poll(seconds):
        raise _Lost(f"timeout: no result after {seconds:g} s")
    try:
        message = receiver.recv()
    except EOFError:
        worker.join(GRACE_SECONDS)
        raise _Lost(f"crash: the process ended with code {worker.exitcode}") from None
    if isinstance(message, CannotRun):
        raise message
    return message
