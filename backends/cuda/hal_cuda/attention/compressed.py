"""`compressed_attention` as the kernels see it: absorbed MLA in which each query is a sequence, as in `sparse_mla`.

A row's latent and rope part together are its key and its value. The Hopper kernel looks the rows up itself; see
`sm90.compressed`. For the Triton kernel a first launch, `list_rows`, looks up the window and the entries in their two
caches. It writes a list of addresses without gaps for each query, which split-KV then takes for a page table.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.attention import mla
from hal_cuda.attention.layout import NAN_KEY, SCRATCH, Layout
from hal_cuda.attention.params import (
    NO_SCALE,
    AttentionParams,
    Entries,
    RowCache,
    Traits,
    needs_biased,
    pages,
    rows,
    scale,
)
from hal_cuda.common.arguments import (
    Int32,
    divisor,
    field,
    int32,
    int64,
    is_aligned,
    pointer_to,
    scratch_vector,
    vector,
    vector_of,
)
from hal_cuda.common.sequences import (
    UNBOUNDED,
    Absent,
    BatchSizes,
    Matrix,
    Sequences,
    batch_sizes,
    describe_sequences,
    describe_table,
    matrix,
    table_sizes,
)
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, BoundKernel, Plan, Stage

OPTIONS = ("unpaged", "table_rows", "fp8_exponents", "lse", "sinks", "compressed", "positions")
# The warps of a `list_rows` program. A small batch is bound by latency, so more warps finish a list sooner. A large one
# is bound by instructions, and every warp repeats the search for its query's sequence.
WARPS_FOR_FEW, WARPS_FOR_MANY, FEW_QUERIES_PER_SM = 8, 2, 2
Call = hal.CompressedAttentionCall
PlanAttention = Callable[[BatchSizes, int], Stage]
"""Plans split-KV for sequences of one query, given their sizes and the workspace that is left."""


class Lists(NamedTuple):
    """The scratch buffers for the queries of one round."""

    # int64 [queries, 2 or 3, width]: the addresses of the latents, those of the rope parts, and any exponent bytes
    words: torch.Tensor
    q_starts: torch.Tensor
    kv_lens: torch.Tensor


def caches_of(call: Call) -> list[hal.MLACache]:
    return [call.cache] if call.compressed is None else [call.cache, call.compressed]


def traits_of(call: Call) -> Traits:
    parts = [part for cache in caches_of(call) for part in (cache.latent, cache.rope) if part.shape[-1]]
    return Traits(
        keys="listed",
        key_size=call.q.shape[2],
        value_size=call.q.shape[2],
        listed_latent=call.cache.latent_size,
        aligned=is_aligned(call.q, call.out, *parts),
        biased=needs_biased(call.scale),
        fp8=call.cache.is_fp8,
        native_fp8=call.cache.is_fp8 and platform.gpu(call.device).has_fp8,
    )


def declines(call: Call, multiple: int) -> Iterator[str]:
    """Yield why a kernel cannot take `call`, if it loads a row in chunks of at least `multiple` channels.

    A chunk must not reach from the latent into the rope part.
    """
    cache, other = caches_of(call)[0], caches_of(call)[-1]
    if call.q.shape[2] > mla.MAX_LATENT_SIZE:
        yield f"needs rows of at most {mla.MAX_LATENT_SIZE} channels, got {call.q.shape[2]}"
    if cache.latent_size % multiple:
        yield f"needs a latent that is a multiple of {multiple} wide, got {cache.latent_size}"
    if (cache.latent.stride(-1), cache.rope.stride(-1)) != (other.latent.stride(-1), other.rope.stride(-1)):
        yield "needs both caches to have the same stride between channels"


def has_dense_exponents(cache: hal.MLACache) -> bool:
    """Return whether each row's exponent bytes, if any, can be loaded as one int64."""
    if not isinstance(scales := cache.scales, torch.Tensor):
        return True
    return scales.stride(-1) == 1 and not any(offset % 8 for offset in (scales.data_ptr(), *scales.stride()[:-1]))


def row_cache(call: Call, cache: str, batch: Sequences) -> RowCache:
    held: hal.MLACache = getattr(call, cache)
    latent, rope = (pages(field(call, f"{cache}.{part}"), held.is_paged) for part in ("latent", "rope"))
    return RowCache(batch, latent, rope, pages(field(call, f"{cache}.scales"), held.is_paged) if held.is_fp8 else ())


def entries_of(call: Call, batch: Sequences) -> Entries | Absent:
    if call.compressed_batch is None:
        return ()
    cache = row_cache(call, "compressed", batch._replace(**describe_table(call, "compressed_batch", "compressed")))
    positions, k = field(call, "positions"), 0 if call.positions is None else call.positions.shape[1]
    return Entries(cache, divisor(call.compressed_batch.ratio), matrix(positions), vector_of(positions).kind, Int32(k))


def _describe_lists() -> Sequences:
    queries = int32("tokens")
    return Sequences(
        size=queries,
        tokens=queries,
        q_len=Int32(1),
        q_starts=scratch_vector("q_starts"),
        kv_lens=scratch_vector("kv_lens"),
        table_rows=vector(None),
        row_count=queries,
        table=Matrix(int64("words"), int64("table_stride"), 8),
        wide_table=Int32(1),
        capacity=int32("capacity"),
        pages=Int32(0),
        page_size=divisor(1),
        shard=(),
    )


def describe(call: Call, queries: Sequences, recent: RowCache) -> AttentionParams:
    """Describe a call, given a batch in which each query is a sequence.

    Of `k` and `k_rope`, the kernels use only the dtype and the stride between channels.
    """
    return AttentionParams(
        batch=queries,
        kv_heads=Int32(1),
        group=divisor(call.q.shape[1]),
        q=rows(field(call, "q")),
        k=recent.latent,
        v=(),
        out=rows(field(call, "out")),
        lse=matrix(field(call, "lse")),
        scale=scale(field(call, "scale")),
        k_scale=NO_SCALE,
        v_scale=NO_SCALE,
        sinks=vector_of(field(call, "sinks")),
        window_right=Int32(UNBOUNDED),
        k_rope=recent.rope if call.cache.rope_size else (),
    )


def sizes_of(call: Call) -> dict[str, int]:
    """Return the values of the variables that describe the two batches."""
    values = batch_sizes(call)._asdict()
    if call.compressed is not None and call.compressed_batch is not None:
        values |= table_sizes(call.compressed_batch, call.compressed, "compressed_batch")
    return values


def most_keys(call: Call) -> int:
    """Return the most rows that a query can see."""
    keys = min(call.window, call.batch.most_keys(call.cache))
    if call.compressed is not None and call.compressed_batch is not None:
        keys += call.compressed_batch.most_keys(call.compressed) if call.positions is None else call.positions.shape[1]
    return keys


class Compressed:
    """Plans the calls of one layout with lists."""

    def __init__(self, call: Call, schedule: Callable[[Layout, bool], PlanAttention]) -> None:
        """`schedule` makes the planner of the attention kernel."""
        batch = describe_sequences(call)
        self._recent, self._entries = row_cache(call, "cache", batch), entries_of(call, batch)
        self._has_dense_exponents = all(map(has_dense_exponents, caches_of(call)))
        params = describe(call, _describe_lists(), self._recent)
        buffers = *SCRATCH, NAN_KEY, *Lists._fields
        binder = Binder(call.device, (params, self._recent, self._entries), buffers)
        self._layout = Layout(call, params, traits_of(call), binder)
        self._plan_attention, self._window = schedule(self._layout, call.batch_invariant), Int32(call.window)

    @functools.cached_property
    def _list_rows(self) -> dict[int, BoundKernel]:
        """`list_rows` for each number of warps. In a step, a thread takes one row of the window and four entries."""
        from hal_cuda.attention.list_rows import list_rows

        lists = Lists._make(pointer_to(name, torch.int64 if name == "words" else torch.int32) for name in Lists._fields)
        layout = self._layout
        sources = self._recent, self._window, self._entries
        arguments = *sources, lists, int32("first_token"), int32("width")
        constants = {"DENSE": self._has_dense_exponents, "OVERLAP": layout.gpu.overlaps_launches}
        kernels = {}
        for warps in (WARPS_FOR_FEW, WARPS_FOR_MANY):
            steps = {"WINDOW_STEP": 32 * warps, "STEP": 128 * warps}
            kernels[warps] = launch.bind(layout.binder, list_rows, arguments, steps | constants, warps=warps)
        return kernels

    def plan(self, call: Call) -> Callable[[Call], None]:
        """The queries go in rounds, so that their lists take at most half of the workspace."""
        width = min(max(most_keys(call), 1), UNBOUNDED - 1)
        values = sizes_of(call) | {"width": width}
        tokens, list_bytes = len(call.q), 8 * (2 + call.cache.is_fp8) * width
        step = max(1, call.workspace_bytes // 2 // (list_bytes + 8))
        rounds = {
            first: self._plan_round(values | {"first_token": first}, min(step, tokens - first), list_bytes)
            for first in range(0, tokens, step)
        }
        return rounds[0].run if len(rounds) == 1 else functools.partial(_run_rounds, rounds, step)

    def _plan_round(self, values: dict[str, Any], queries: int, list_bytes: int) -> Plan:
        scratch = {"words": queries * list_bytes, "q_starts": 4 * (queries + 1), "kv_lens": 4 * queries}
        sizes = BatchSizes(queries, queries, 1, queries, list_bytes, values["width"], UNBOUNDED, UNBOUNDED)
        attention = self._plan_attention(sizes, self._layout.workspace_bytes // 4)
        is_few = queries <= FEW_QUERIES_PER_SM * self._layout.gpu.multiprocessors
        listing = self._list_rows[WARPS_FOR_FEW if is_few else WARPS_FOR_MANY].at((queries, 1, 1), values)
        return Plan(self._layout.binder, Stage([listing], scratch), attention)


def _run_rounds(rounds: dict[int, Plan], step: int, call: Call) -> None:
    for first, plan in rounds.items():
        own = slice(first, first + step)
        plan.run(call._replace(q=call.q[own], out=call.out[own], lse=None if call.lse is None else call.lse[own]))
