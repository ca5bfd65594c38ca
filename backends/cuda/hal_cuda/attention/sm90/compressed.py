"""Plans `compressed_attention` for the Hopper kernel, whose producer looks the rows up itself.

A query sees few keys, so the CTAs usually take whole queries round-robin, in a single launch. Split-KV and its combine
kernel are for batches that would leave too many SMs idle.

A large batch may get a pre-pass, `locate_queries`, for two reasons. It counts each query's keys, which is slow in the
one warpgroup that finds a CTA's split. And it widens a prompt's FP8 rows to 16 bits once, as the queries read them many
times. The scratch memory for that has a fixed number of rows per query, and a sequence is widened if its rows fit into
its own queries' share. So the device needs no prefix sum to place them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hal_cuda.attention import compressed
from hal_cuda.attention.compressed import Call
from hal_cuda.attention.layout import Layout
from hal_cuda.attention.params import Caches, Entries
from hal_cuda.attention.records import QueryRecord
from hal_cuda.attention.sm90.schedules import SplitKV
from hal_cuda.common.arguments import KINDS, Int32, divisor, int32, pointer_to, vector
from hal_cuda.common.sequences import UNBOUNDED, Matrix, batch_sizes, describe_sequences
from hal_cuda.common.sm90.layout import WGMMA_ROWS
from hal_cuda.compile import launch
from hal_cuda.compile.binding import BoundKernel, Plan, Stage

MIN_READS_TO_WIDEN = 8  # of each row, on average
# A tiny batch gets tiles of only 16 heads, whose partial results are smaller. Each head tile reads the keys again, so a
# batch is tiny while an SM gets at most this many of those reads.
SMALL_TILE_M, MAX_TINY_KEYS = 16, 192
MAX_UNLOCATED = 512  # the most queries for which split-KV counts the keys without the pre-pass
# The cost of split-KV, in the time of one key: for the partial results and their combine, and per query for the search.
SPLIT_COST, SEARCH_COST = 500, 0.1


def declines_lookups(call: Call) -> Iterator[str]:
    """Yield why the producer cannot look up the rows of `call`."""
    caches = compressed.caches_of(call)
    parts = [part for cache in caches for part in cache.paged() if isinstance(part, torch.Tensor)]
    if (stride := max(stride for part in parts for stride in part.stride()[:2])) >> 32:
        yield f"needs strides of pages and tokens that fit 32 bits, got {stride}"
    if not all(map(compressed.has_dense_exponents, caches)):
        yield "needs each row's exponent bytes side by side, at a multiple of 8 bytes"


def _layout(call: Call) -> Layout:
    batch = describe_sequences(call)
    recent = compressed.row_cache(call, "cache", batch)
    # A call without entries gets positions of no columns, and so needs no kernel of its own.
    none = Entries(recent, divisor(UNBOUNDED), Matrix(0, 0, 0), Int32(KINDS[torch.int32]), Int32(0))
    scratch = int32("is_located"), pointer_to("located", torch.int32), pointer_to("widened", call.q.dtype)
    caches = Caches(recent, Int32(call.window), compressed.entries_of(call, batch) or none, *scratch)
    queries = batch._replace(size=batch.tokens, q_len=Int32(1), q_starts=vector(None))
    params = compressed.describe(call, queries, recent)._replace(sparse_batch=batch, caches=caches)
    traits = dataclasses.replace(compressed.traits_of(call), keys="compressed")
    return Layout(call, params, traits, buffers=("located", "widened"))


def _rereads_rows(call: Call) -> bool:
    """Return whether a sequence may have enough queries for its rows to be worth widening, or keeping in L2."""
    tokens, batch = len(call.q), call.batch
    longest = batch.max_q_len or (tokens // len(batch) if batch.q_starts is None else tokens - len(batch) + 1)
    return longest >= MIN_READS_TO_WIDEN


class Compressed:
    """Plans the calls of one layout."""

    def __init__(self, call: Call) -> None:
        self._layout = layout = _layout(call)
        self._split_kv, self._small_split_kv = SplitKV(layout), SplitKV(layout, tile_m=SMALL_TILE_M)
        self._at_once = layout.gpu.multiprocessors // math.ceil(layout.group / WGMMA_ROWS)  # queries that fill the GPU

    @functools.cached_property
    def _locate_queries(self) -> BoundKernel:
        from hal_cuda.attention.locate_queries import locate_queries

        layout = self._layout
        arguments = layout.params.caches, int32("room"), Int32(MIN_READS_TO_WIDEN)
        constants = {"TRAITS": layout.traits, "OVERLAP": layout.gpu.overlaps_launches}
        return launch.bind(layout.binder, locate_queries, arguments, constants, warps=2)

    def plan(self, call: Call) -> Callable[[Call], None]:
        tokens, variables, most_keys = len(call.q), compressed.sizes_of(call), compressed.most_keys(call)
        is_whole = call.batch_invariant or self._is_better_whole(call, most_keys)
        room, record_bytes = self._room(call, most_keys), 4 * len(QueryRecord._fields) * tokens
        is_wanted = room > 0 or (tokens > MAX_UNLOCATED and not is_whole)
        is_located = is_wanted and record_bytes <= call.workspace_bytes // 4
        variables |= {"room": room, "is_located": is_located}
        scratch = {"located": record_bytes, "widened": tokens * room * 2 * call.q.shape[2]}
        # All kernels are bound, launched or not, so that a warmup of any size compiles them.
        locate = Stage([self._locate_queries.at((tokens, 1, 1), variables)], scratch)
        options: dict[str, Any] = {"rereads_keys": _rereads_rows(call), "combines": not is_whole}
        options |= {"spare_bytes": call.workspace_bytes - is_located * sum(scratch.values()), "variables": variables}
        attend = self._split_kv.plan(batch_sizes(call), tokens, 1, **options)
        if not call.batch_invariant:
            small = self._small_split_kv.plan(batch_sizes(call), tokens, 1, **options)
            head_tiles = math.ceil(call.q.shape[1] / SMALL_TILE_M)
            is_tiny = tokens * most_keys * head_tiles <= MAX_TINY_KEYS * self._layout.gpu.multiprocessors
            attend = small if is_tiny and not is_whole else attend
        return Plan(self._layout.binder, *[locate] * is_located, attend).run

    def _room(self, call: Call, most_keys: int) -> int:
        """Return how many rows each query adds to the widened copy, which may take half of the workspace."""
        tokens = len(call.q)
        if not call.cache.is_fp8 or not _rereads_rows(call) or tokens <= self._at_once:
            return 0
        rows = min(call.workspace_bytes // 2 // (2 * call.q.shape[2]), UNBOUNDED)
        return min(most_keys // MIN_READS_TO_WIDEN, rows // tokens)

    def _is_better_whole(self, call: Call, most_keys: int) -> bool:
        """Return whether the SMs that idle in the last wave of whole queries would lose less than splitting costs."""
        # With positions, most queries have `most_keys` keys. Without, one long query may keep all other SMs waiting.
        tokens = len(call.q)
        idle = -tokens % self._at_once / self._at_once if call.positions is not None else 1
        return most_keys * idle <= SPLIT_COST + tokens * SEARCH_COST
