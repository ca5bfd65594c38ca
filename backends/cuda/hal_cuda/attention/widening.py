"""Widening FP8 keys once, into scratch memory, for sequences whose queries read each key many times.

An attention kernel on an FP8 cache widens a key again for every tile of queries. For a long chunk it is faster to widen
the sequence first, and to run the 16-bit kernel on that copy, which it sees as an unpaged cache.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from hal_cuda.attention.layout import Layout
from hal_cuda.attention.params import AttentionParams, Pages, Traits
from hal_cuda.common.arguments import Int32, divisor, int32, pointer_to, power_of_two, scratch_vector
from hal_cuda.common.sequences import UNBOUNDED, BatchSizes, Matrix
from hal_cuda.compile import launch
from hal_cuda.compile.binding import BoundKernel, Stage

BUFFERS = "wide_k", "wide_other", "selected", "wide_kv_lens", "wide_kv_starts"
BLOCK_BYTES = 8192  # that a program reads at a time
PROGRAMS_PER_SM = 8
MAX_PARTIALS_BYTES = 40 << 20  # enough for two tiles on each SM


class WideCache(NamedTuple):
    """The scratch buffers, in the order of `BUFFERS`."""

    k: Pages
    other: Pages  # the values, or else the rope parts
    selected: torch.Tensor  # for each sequence: whether its keys are here
    kv_lens: torch.Tensor
    kv_starts: torch.Tensor
    capacity: Int32  # in tokens


def layout_for(call: Any, params: AttentionParams, traits: Traits) -> Layout:
    """Return the call's layout, which has the scratch buffers for widening if its cache is FP8."""
    return Layout(call, params, traits, buffers=BUFFERS if traits.fp8 else ())


def beside_widened(layout: Layout) -> int:
    """Return the part of the workspace that partial results keep if there is a widened copy of the keys."""
    return min(layout.workspace_bytes // 2, MAX_PARTIALS_BYTES)


class Widening:
    """Plans the widening for calls of one layout. `wide_layout` is such a call as the attention kernel then sees it."""

    def __init__(self, call: Any, layout: Layout) -> None:
        p, traits, heads = layout.params, layout.traits, layout.kv_heads
        sizes = traits.key_size, traits.value_size if p.v else traits.rope_size
        k, other = (
            Pages(pointer_to(name, layout.dtype), heads * size, heads * size, size, 1)
            for name, size in zip(BUFFERS, sizes, strict=False)
        )
        selected, kv_lens, kv_starts = (pointer_to(name, torch.int32) for name in BUFFERS[2:])
        self._layout, self._cache = layout, WideCache(k, other, selected, kv_lens, kv_starts, int32("wide_capacity"))
        self._token_bytes = [2 * heads * size for size in sizes]
        self._block_keys = min(power_of_two(BLOCK_BYTES // sum(sizes)), 64)

        batch = (p.sparse_batch or p.batch)._replace(
            kv_lens=scratch_vector("wide_kv_lens"),
            table_rows=scratch_vector("wide_kv_starts"),
            table=Matrix(0, 0, 0),
            wide_table=Int32(0),
            pages=Int32(UNBOUNDED),
            page_size=divisor(1),
        )
        if p.v:
            p = p._replace(batch=batch, k=k, v=other)
        else:
            p = p._replace(sparse_batch=batch, k=k, k_rope=other if p.k_rope else (), tile_scales=())
        wide_traits = dataclasses.replace(traits, fp8=False, native_fp8=False)
        self.wide_layout = Layout(call, p, wide_traits, layout.binder)
        self.wide_layout.scaled = layout.scaled

    @functools.cached_property
    def _kernel(self) -> BoundKernel:
        from hal_cuda.attention.triton.widen import widen_keys

        layout = self._layout
        constants = {"N": self._block_keys, "TRAITS": layout.traits, "OVERLAP": layout.gpu.overlaps_launches}
        return launch.bind(layout.binder, widen_keys, (layout.params, self._cache, int32("min_queries")), constants)

    def compile(self) -> None:
        """Compile the kernel now, and not in the first `plan`."""
        _ = self._kernel

    def room(self, spare_bytes: int, sizes: BatchSizes) -> int:
        """Return how many tokens fit into that much scratch memory."""
        return min(max(0, spare_bytes - 12 * sizes.sequences - 4096) // sum(self._token_bytes), UNBOUNDED)

    def plan(self, sizes: BatchSizes, min_queries: int, capacity: int) -> tuple[Stage, BatchSizes]:
        """Plan to widen up to `capacity` tokens of the sequences with at least `min_queries` queries.

        Also return the sizes for `wide_layout`.
        """
        values = sizes._asdict() | {"min_queries": min_queries, "wide_capacity": capacity}
        blocks = (capacity // self._block_keys + sizes.sequences) * self._layout.kv_heads
        grid = min(blocks, PROGRAMS_PER_SM * self._layout.gpu.multiprocessors), 1, 1
        counts = [capacity * size for size in self._token_bytes] + [4 * sizes.sequences] * 3
        stage = Stage([self._kernel.at(grid, values)], dict(zip(BUFFERS, counts, strict=True)))
        return stage, sizes._replace(row_count=capacity, capacity=capacity)
