"""The result of `Backend.tune`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hal.kernels.tuned import Measurements
from hal.tuning.store import encoded

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class TuneReport:
    backend: str
    device: str
    model_type: str
    calls: Mapping[str, Measurements]  # by signature; those that only the reference takes are left out
    skipped: Mapping[str, str]  # why a kernel was not tried, by "operation kernel"
    path: Path  # the file that has the result
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Return the report as a dict for `json.dump`."""
        calls = {name: encoded(measured) for name, measured in self.calls.items()}
        return {"format_version": FORMAT_VERSION, **vars(self), "calls": calls, "path": str(self.path)}

    def __str__(self) -> str:
        timings = [timing for measured in self.calls.values() for timing in measured.timings]
        changed = sum(bool(timing.faster) for timing in timings)
        failed = sum(len(measured.failed) for measured in self.calls.values())
        counts = f"changed the kernel of {changed} of {len(timings)} calls, with {failed} failed checks"
        return f"{self.model_type} on {self.backend} ({self.device}): {counts}, in {self.seconds:.1f} s"
