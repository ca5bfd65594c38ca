"""The recipe of a `compressed_attention` call: an MLA recipe for the window, and a second layout for the entries."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from hal_conformance.attention.paging import Paged, Unpaged
from hal_conformance.attention.recipe import Layout
from hal_conformance.compressed_attention.problem import CompressedProblem
from hal_conformance.harness.views import viewed
from hal_conformance.mla import recipe as mla
from hal_conformance.mla.picks import draw

PAGES_OF_8 = Paged(8)
RENAMED = {"cache": "compressed", "batch": "compressed_batch"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(mla.Recipe):
    """`paging` is the window's. `k` and `picks` count only if the entries are `listed`."""

    window: int = 128
    entry_ratio: int | None = 4  # None for a call without entries
    entry_paging: Paged | Unpaged = PAGES_OF_8
    listed: bool = False  # whether the call has `positions`

    def __call__(self, rng: np.random.Generator) -> CompressedProblem:  # type: ignore[override]
        seed = rng.integers(2**32)  # both layouts draw the same lengths from it
        layout = self._lay_out(np.random.default_rng(seed))
        q = torch.full((layout.tokens, self.heads, sum(self.sizes)), math.nan)
        parts = self._filled(rng, layout, q, None) | self._common_parts(layout.tokens, self.heads, q.shape[2])
        parts |= {"q": q.roll(-self.sizes[1], 2).to(self.dtype), "window": self.window}
        if self.scale is None:
            parts["scale"] = 1.1 * q.shape[2] ** -0.5
        if self.entry_ratio:
            entries = self.but(window=None, ratio=self.entry_ratio, paging=self.entry_paging)
            positions = torch.zeros(layout.tokens, self.k, dtype=self.indices) if self.listed else None
            own = entries._filled(rng, entries._lay_out(np.random.default_rng(seed)), q.clone(), positions)
            parts |= {f"{RENAMED[name.split('.')[0]]}.{name.split('.')[1]}": part for name, part in own.items()}
            parts |= {} if positions is None else {"positions": positions}
        return CompressedProblem(viewed(parts, self.views))

    def _filled(
        self, rng: np.random.Generator, layout: Layout, q: torch.Tensor, positions: torch.Tensor | None
    ) -> dict[str, Any]:
        """Return the parts of one cache and its batch. Also draw `q`, with the rope part first, and any `positions`."""
        rows, scales = (torch.full((*layout.shape, size), self.unused) for size in (q.shape[2], self._tiles))
        used = torch.zeros(layout.shape, dtype=torch.bool)
        for sequence in (sequence for sequence in layout.sequences if sequence.rows):
            own, mine = self._own_rng(rng, sequence), slice(sequence.rows.start, sequence.rows.stop)
            keys, slots, length = sequence.keys, sequence.slots, sequence.length
            # A pattern may need as many keys as queries, which a sequence's entries are not.
            q[mine], all_rows = self._tokens(own, sequence._replace(length=max(length, len(sequence.rows))), q.shape[2])
            if positions is not None:
                positions[mine] = draw(self.picks, own, len(sequence.rows), length, self.k).to(self.indices)
                named = torch.isin(keys, positions[mine])
                keys, slots = keys[named], slots[named]
            rows.flatten(0, -2)[slots], used.view(-1)[slots] = all_rows[keys], True
            scales.flatten(0, -2)[slots] = self._tile_scales(own, length)[keys]
        return self._cache(rows, scales) | layout.batch | self._spoil_table(layout, used)
