"""The grid of sparse calls, beside FlashMLA."""

from collections.abc import Iterator

from benchmarks.mla.run import Run
from benchmarks.report import Table
from hal.bench.mla import SparseMLA


def tables(run: Run) -> Iterator[Table]:
    return run.by_heads(SparseMLA)
