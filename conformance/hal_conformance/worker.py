"""The process in which pytest, and so the kernels, run. It sends a `Plan`, and then one `Outcome` per entry."""

import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import pytest

import hal
from hal_conformance.devices import device_for
from hal_conformance.outcome import CannotRun, Outcome, Status
from hal_conformance.plan import Job, Selection, omissions, plan

# Cases pass lengths that `HAL_CHECK` would reject, and `HAL_KERNELS` would replace the automatic choice.
IGNORED_VARIABLES = ("HAL_CHECK", "HAL_KERNELS", "PYTEST_ADDOPTS", "PYTEST_PLUGINS")


class Entry(NamedTuple):
    """A job, as far as the report needs to know it."""

    backend: str
    op: str
    kernel: str
    device: str
    case: str
    slow_start: bool


class Plan(NamedTuple):
    entries: list[Entry]
    omissions: list[str]
    broken_plugins: int
    caveats: tuple[str, ...] = ()  # about the backends that run


class Relay:
    """The pytest plugin that hands the jobs in and the outcomes out."""

    __name__ = "hal-relay"

    def __init__(self, jobs: list[Job], pipe: "Connection[object, object]") -> None:
        self.jobs = jobs
        self._pipe = pipe
        self._pending = iter(jobs)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call":
            return
        job, said = next(self._pending), dict(report.user_properties)
        status = Status(str(said.get("status", Status.FAILED)))
        self._pipe.send(Outcome(status, str(said.get("reason", report.longrepr))))
        if status is Status.FAILED and not _usable(job):
            for _ in self._pending:
                self._pipe.send(Outcome(Status.NOT_RUN, f"{job} left the device unusable"))
            pytest.exit("the device is unusable")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._pipe.send(CannotRun(f"pytest could not collect the suite:\n{report.longrepr}"))


def work(selection: Selection, pipe: "Connection[object, object]", scratch: str) -> None:
    for name in IGNORED_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", HYPOTHESIS_STORAGE_DIRECTORY=scratch)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts CPU memory would announce itself
    registry = hal.default_registry()
    omitted = list(omissions(registry, selection))
    try:
        jobs = plan(registry, selection)
    except CannotRun as error:
        pipe.send(CannotRun("\n".join([str(error), *omitted])))
        return
    pipe.send(Plan([_entry(job) for job in jobs], omitted, len(registry.failures), _caveats(jobs)))

    package = Path(__file__).parent
    isolation = [f"--config-file={os.devnull}", f"--rootdir={package}", f"--confcutdir={package}", "--noconftest"]
    quiet = ["-pno:cacheprovider", "-pno:terminal", "--capture=no", "--assert=plain", "--import-mode=importlib"]
    pytest.main([str(package / "test_cases.py"), *isolation, *quiet], plugins=[Relay(jobs, pipe)])


def _entry(job: Job) -> Entry:
    target = job.target
    return Entry(target.backend.name, target.op, target.name, target.ran_on, job.case.name, bool(target.slow_start))


def _caveats(jobs: list[Job]) -> tuple[str, ...]:
    platforms = {job.target.backend.name: job.target.backend.platform for job in jobs}
    return tuple(
        f"backend {name}: {'' if platform.execution == 'native' else f'{platform.execution}; '}{platform.caveat}"
        for name, platform in platforms.items()
        if platform.caveat
    )


def _usable(job: Job) -> bool:
    """After a fault such as an illegal address, every later call would fail and blame the wrong kernel."""
    try:
        device_for(job.target.backend.device).synchronize()
    except RuntimeError:
        return False
    return True
