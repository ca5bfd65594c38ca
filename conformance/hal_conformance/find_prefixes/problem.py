"""A `find_prefixes` call, its recipe, and the check of its result."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import hal
from hal_conformance.find_prefixes.oracle import oracle
from hal_conformance.harness.problem import Problem, Tensors
from hal_conformance.harness.recipe import BaseRecipe
from hal_conformance.harness.views import View, viewed
from hal_conformance.harness.violation import Violation

SEQUENCE_WORK = 3000


def _check(got: torch.Tensor, expected: list[int]) -> None:
    for b, (found, wanted) in enumerate(zip(got.tolist(), expected, strict=True)):
        if found != wanted:
            raise Violation("out", f"expected a prefix of {wanted} for sequence {b}, got {found}")


def compare(call: hal.FindPrefixesCall, got: Tensors, expected: Tensors) -> None:
    _check(got["out"], expected["out"].tolist())


class PrefixProblem(Problem):
    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.inputs = {name: part for name, part in parts.items() if name != "out"}
        self.outputs, self.classes = {"out": parts["out"]}, {"batch": hal.Batch}
        self._arguments = self.assemble(self.inputs)
        self.work = SEQUENCE_WORK * len(parts["out"])
        self.empty = not self.work or self._arguments["batch"].is_sharded

    def check(self, results: Tensors) -> None:
        _check(results["out"], oracle(**self._arguments))


@dataclasses.dataclass(frozen=True)
class Recipe(BaseRecipe):
    """By default each sequence copies a random part of an earlier one, so that the groups are trees."""

    count: int = 9
    width: int = 12
    page_size: int = 16
    _: dataclasses.KW_ONLY
    knows_page_size: bool = True
    stated: tuple[Sequence[Sequence[int]], Sequence[int]] | None = None  # a table and its lengths, instead
    table_rows: bool = False  # if so, the last sequence has a row that does not exist
    indices: torch.dtype = torch.int32
    page_step: int = 1  # between page numbers
    shard: hal.Shard | None = None
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)

    def __call__(self, rng: np.random.Generator) -> PrefixProblem:
        table, lengths = map(torch.tensor, self.stated or self._draw(rng))
        rows = torch.from_numpy(rng.permutation(len(lengths))) if self.table_rows else None
        if rows is not None:
            table, rows[-1] = table[rows.argsort()], len(table)
        fields = {"page_table": table * self.page_step, "kv_lens": lengths, "table_rows": rows}
        parts = {f"batch.{name}": part if part is None else part.to(self.indices) for name, part in fields.items()}
        options = {"batch.shard": self.shard, "page_size": self.page_size if self.knows_page_size else None}
        return PrefixProblem(viewed(parts | options | {"out": lengths.int()}, self.views))

    def _draw(self, rng: np.random.Generator) -> tuple[Any, Any]:
        table = rng.permutation(self.count * self.width).reshape(self.count, self.width)
        for b in range(1, self.count):
            copied = rng.integers(self.width + 1) * (rng.random() < 0.8)
            table[b, :copied] = table[rng.integers(b), :copied]
        return table, rng.integers(-self.page_size, self.width * self.page_size + 1, self.count)
