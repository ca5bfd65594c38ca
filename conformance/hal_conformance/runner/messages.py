"""What a worker sends to the supervisor: a `Plan` once it is ready, then a `Result` and a `Health` for each item."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hal_conformance.harness.tolerance import Margin
from hal_conformance.outcome import Outcome, Status


class Entry(NamedTuple):
    """A picklable description of a `TestItem`, for the supervisor and the reports."""

    backend: str
    op: str
    kernel: str
    device: str
    case: str
    slow_start: bool
    uses_all_cores: bool = False
    skipped_early: Outcome | None = None  # set if the item is skipped without reaching a worker

    def __str__(self) -> str:
        return f"{self.backend}/{self.op}/{self.kernel}/{self.case}"


class BackendEntry(NamedTuple):
    """A backend under test, and the device that it runs on."""

    name: str
    device: str
    ran_on: str  # the device's name, or "interpreted" or "simulated"
    execution: str
    caveat: str | None
    details: Mapping[str, str] = {}  # from `Platform.details`

    def __str__(self) -> str:
        return f"{self.name} on {self.ran_on}" if self.execution == "native" else f"{self.name}, {self.execution}"


class Plan(NamedTuple):
    entries: Sequence[Entry]
    backends: Sequence[BackendEntry]
    omissions: Sequence[str] = ()
    broken_plugins: int = 0
    left_out: Sequence[str] = ()  # the names of these backends' items that were not selected
    device_bytes: int | None = None  # free memory, on the accelerator that has the least


class Result(NamedTuple):
    status: Status
    reason: str = ""
    seconds: float = 0
    margins: Mapping[str, Margin] = {}  # by the name of each result that has a tolerance
    output: str = ""  # what the worker printed during the item


class Health(enum.Enum):
    """Whether a worker's process and device can be trusted with another item."""

    HEALTHY = enum.auto()
    SUSPECT = enum.auto()  # a kernel raised, and has passed no case that could be rerun as a canary
    CORRUPT = enum.auto()
