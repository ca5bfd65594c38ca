"""Where a batch's keys lie in the cache: the page table or the start offsets, and each key's slot."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

GARBAGE = (-1, 2**31 - 1, 1 << 20, -(2**31))


class Placement(NamedTuple):
    shape: tuple[int, ...]  # the cache's axes before the heads
    slots: list[torch.Tensor]  # for each sequence, the slot of each key that a query sees
    indices: dict[str, torch.Tensor | None]  # the index tensors of `hal.Batch`, by field


class BadPage(NamedTuple):
    """An entry of the table that names no page of the cache."""

    sequence: int
    key: int  # a key in that page, as a local index on this rank. -1 is the last key
    page: int | Literal["past the end", "plus 2^32"]


@dataclasses.dataclass(frozen=True)
class Paged:
    """A paged cache whose pages are assigned at random. Page 0 and the last page belong to no sequence."""

    size: int = 16
    width: int | None = None  # by default, one more than the longest sequence needs
    pages: int | None = None  # by default, as many as are needed
    table_rows: bool = False
    garbage: bool = False  # whether unused table entries point outside the cache, instead of at page 0
    every: int = 1  # the distance between used pages, for offsets past 2^31
    bad: Sequence[BadPage] = ()
    # For each sequence, its group and how many of its first tokens lie in that group's pages. They are `prefix_lens`.
    prefixes: Sequence[tuple[int, int]] = ()

    def clamp(self, length: int) -> int:
        return max(length if self.width is None else min(length, self.width * self.size), 0)

    def place(self, rng: np.random.Generator, seen: Sequence[range], room: Sequence[int]) -> Placement:
        """Assign slots to the keys that are `seen`. The sizes of the table and the cache depend only on `room`."""
        needs = [-(-length // self.size) for length in room]
        pages, width = self.pages or sum(needs) + 2, max(needs, default=0) + 1 if self.width is None else self.width
        count = len(seen) + 3 * self.table_rows
        rows = rng.permutation(count)[: len(seen)] if self.table_rows else np.arange(count)
        table = torch.from_numpy(np.resize(GARBAGE if self.garbage else 0, (count, width)))
        free, slots = torch.from_numpy(1 + rng.permutation(pages - 2)), []
        groups: dict[tuple[int, int], int] = {}  # the page of each group and column
        for b, (row, keys) in enumerate(zip(rows, seen, strict=True)):
            positions = torch.arange(keys.start, keys.start + len(keys))
            columns = (positions // self.size).unique_consecutive()
            table[row, columns], free = free[: len(columns)], free[len(columns) :]
            group, shared = self.prefixes[b] if self.prefixes else (0, 0)
            for column in columns[columns * self.size < shared].tolist():
                table[row, column] = groups.setdefault((group, column), int(table[row, column]))
            slots.append(table[row, positions // self.size] * self.size + positions % self.size)
        for sequence, key, page in self.bad:
            at = rows[sequence], key % seen[sequence].stop // self.size
            named = {"past the end": pages, "plus 2^32": int(table[at]) + 2**32}
            table[at] = named[page] if isinstance(page, str) else page
        indices = {"page_table": table * self.every, "table_rows": torch.from_numpy(rows) if self.table_rows else None}
        if self.prefixes:
            indices["prefix_lens"] = torch.tensor([shared for _, shared in self.prefixes])
        return Placement((pages, self.size), slots, indices)


@dataclasses.dataclass(frozen=True)
class Unpaged:
    """An unpaged cache. Sequences lie end to end with B + 1 starts, or with `gaps` in reverse order with B starts."""

    gaps: bool = False
    longest: int = 2**62  # a longer sequence runs past the end of the cache, so it must be the last one

    def clamp(self, length: int) -> int:
        return max(min(length, self.longest), 0)

    def place(self, rng: np.random.Generator, seen: Sequence[range], room: Sequence[int]) -> Placement:
        gap = 3 * self.gaps
        tokens = sum(room) + gap * len(room)
        starts = [0, *itertools.accumulate(keys.stop + gap for keys in seen)]
        starts = [tokens - end for end in starts[1:]] if self.gaps else starts
        slots = [start + keys.start + torch.arange(len(keys)) for start, keys in zip(starts, seen, strict=False)]
        return Placement((tokens,), slots, {"page_table": None, "kv_starts": torch.tensor(starts, dtype=torch.int64)})
