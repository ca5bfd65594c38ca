"""The recipe of a `compress_kv` call. Its history holds only the tokens that the contract lets a kernel read."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from hal_conformance.attention.paging import Paged, Placement
from hal_conformance.attention.recipe import Sequences
from hal_conformance.compress_kv.problem import CompressProblem
from hal_conformance.harness.views import viewed


@dataclasses.dataclass(frozen=True)
class Ring(Paged):
    """Each sequence has `count` pages, which its row of the table names again and again."""

    count: int = 2

    def place(self, rng: np.random.Generator, seen: Sequence[range], room: Sequence[int]) -> Placement:
        table = torch.arange(len(seen))[:, None] * self.count + torch.arange(max(room) // self.size + 1) % self.count
        positions = [torch.arange(keys.start, keys.stop) for keys in seen]
        slots = [row[own // self.size] * self.size + own % self.size for row, own in zip(table, positions, strict=True)]
        return Placement((len(seen) * self.count, self.size), slots, {"page_table": table})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Sequences):
    """It uses only those inherited fields that describe the batch, `dtype` and `views`."""

    dtype: torch.dtype = torch.float32
    group: int = 4  # the call's `ratio`
    overlap: bool = True
    size: int = 64  # D
    bias: torch.dtype | None = torch.float32
    gates: Callable[[torch.Tensor], torch.Tensor] = lambda gates: 2 * gates  # from standard normal values

    def __call__(self, rng: np.random.Generator) -> CompressProblem:  # type: ignore[override]
        layout, width = self._lay_out(rng), self.size * (1 + self.overlap)

        def draw(rows: int) -> torch.Tensor:
            kv, gates = torch.from_numpy(rng.standard_normal((2, rows, width), np.float32))
            return torch.stack([kv, self.gates(gates)])

        new, history = (
            torch.full((2, layout.tokens, width), math.nan),
            torch.full((2, *layout.shape, width), self.unused),
        )
        for rows, length, keys, slots in layout.sequences:
            new[:, rows.start : rows.stop] = draw(len(rows))
            old = slots[keys < length - len(rows)]
            history.flatten(1, -2)[:, old] = draw(len(old))
        tensors = (*new, *history[..., None, :])
        parts = {
            **{
                name: x.to(self.dtype, copy=True)
                for name, x in zip(("kv", "gates", "history.k", "history.v"), tensors, strict=True)
            },
            "bias": self.bias and draw(self.group)[0].to(self.bias),
            **layout.batch,
            "ratio": self.group,
            "overlap": self.overlap,
            "out": torch.empty(layout.tokens, self.size, dtype=self.dtype),
        }
        return CompressProblem(viewed(parts, self.views))

    def _seen(self, queries: int, length: int) -> range:
        oldest = ((length - queries) // self.group - self.overlap) * self.group
        return range(max(oldest, 0) if queries else length, length)
