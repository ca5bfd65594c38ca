"""What the sections share."""

import dataclasses
from typing import Any

import torch

import hal
from benchmarks.real_scores import Saved
from benchmarks.report import Row
from benchmarks.topk.peers import Peers
from hal.bench import timing
from hal.bench.runner import measure
from hal.bench.topk import Shape, Topk


@dataclasses.dataclass
class Run:
    backend: hal.Backend
    limit: timing.Limit
    peers: Peers
    real: Saved | None
    failures: list[str] = dataclasses.field(default_factory=list)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def time(self, workload: Topk, what: str = "Gaussian", **options: Any) -> float | None:
        """The microseconds of hal's call, or None if the kernel declines it or fails."""
        measured = measure(self.backend, workload, **options)
        if measured.outcome == "failed":
            self.failures.append(f"{measured.kernel} on {what} {workload.shape} {options}: {measured.reason}")
        return measured.us


def label(shape: Shape) -> Row:
    return {"rows": shape.rows, "columns": shape.columns, "k": shape.k}
