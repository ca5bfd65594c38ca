"""A ragged batch as tiles of one shape: each holds consecutive queries of one sequence, and a range of its keys."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import hal
from hal import UNSHARDED, Cache
from hal_reference import fp8

MAX_QUERIES, MAX_KEYS = 256, 2048
# Batch invariance: torch orders a sum by the shape of its operands, so the shapes must not follow the batch.
FIXED_TILES, FIXED_QUERIES, FIXED_KEYS = 32, 16, 512
CPU_BYTES = 16 << 20  # a CPU's step is kept small: launches are cheap there, and cache misses are not


class CacheSlots(NamedTuple):
    """The places of a block of keys in a paged cache. All fields have one shape, such as `[tiles, keys]`."""

    page: torch.Tensor
    offset: torch.Tensor  # within the page
    hidden: torch.Tensor  # True for a key that no query may see

    def gather(self, stored: torch.Tensor) -> torch.Tensor:
        """Read these slots from one of the cache's tensors, in a dtype that the device can cast from."""
        if stored.dtype == fp8.FP8:  # FP8 is moved as bytes, which every device can index
            return fp8.castable(stored.view(torch.uint8)[self.page, self.offset].view(stored.dtype))
        return stored[self.page, self.offset]


class Attention(NamedTuple):
    """The arguments of any attention operation. The operations differ in `read`, which makes keys and values."""

    q: torch.Tensor
    cache: hal.KVCache | hal.MLACache
    batch: hal.Batch
    scale: float | torch.Tensor  # one, or one for each of `kv_heads`
    causal: bool
    batch_invariant: bool
    out: torch.Tensor
    lse: torch.Tensor | None
    workspace_bytes: int
    kv_heads: int
    read: Callable[[CacheSlots], tuple[torch.Tensor, torch.Tensor]]  # keys and values: fp32 [tiles * kv_heads, keys, D]
    bytes_per_key: int  # the temporary memory of `read`
    v_scale: float | torch.Tensor | None = None
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    positions: torch.Tensor | None = None  # for sparse attention, where a tile has one query
    key_ranges: torch.Tensor | None = None
    tree_mask: torch.Tensor | None = None
    # The fp32 output and LSE of other keys in the same softmax.
    earlier: tuple[torch.Tensor, torch.Tensor] | None = None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def shard(self) -> hal.Shard:
        return self.batch.shard or UNSHARDED


class Step(NamedTuple):
    """The shape of one step of the main loop."""

    tiles: int
    queries: int
    keys: int


class Tiles(NamedTuple):
    """The query tiles of a batch. Each field is int64 `[tiles, 1]`. A padding tile has no queries and no keys."""

    kv_base: torch.Tensor  # its sequence's row of the table, or first token of a cache that is not paged
    token: torch.Tensor  # its first row of q
    queries: torch.Tensor
    position: torch.Tensor  # of its first query
    sequence: torch.Tensor
    first_key: torch.Tensor  # counted among this rank's keys
    keys: torch.Tensor  # how many keys from there on at least one of its queries sees


def plan(call: Attention) -> Step:
    """Return the largest step that the workspace allows."""
    on_cpu = call.device.type == "cpu"
    dense = call.positions is None
    if call.batch_invariant:
        tiles, queries, keys = 1 if on_cpu else FIXED_TILES, FIXED_QUERIES if dense else 1, FIXED_KEYS
    else:
        mean = -(-len(call.q) // len(call.batch))  # with tiles of this height, padding at most doubles the work
        queries = min(mean, MAX_QUERIES) if dense else 1
        longest = int(call.batch.kv_lens.max()) if on_cpu and dense else MAX_KEYS
        tiles = most_tiles(call.batch, len(call.q), queries)
        keys = max(1, min(most_keys(call, queries), longest, MAX_KEYS))
    budget = call.workspace_bytes // 2  # the rest is for the allocator's rounding and the libraries' own buffers
    if on_cpu:
        budget = min(budget, CPU_BYTES)
    # Halve the queries until a square tile fits. Then take the longest block of keys that fits beside them.
    while queries > 1 and _tile_bytes(call, queries, min(queries, keys)) > budget:
        queries //= 2
    while keys > 1 and _tile_bytes(call, queries, keys) > budget:
        keys //= 2
    return Step(max(1, min(tiles, budget // _tile_bytes(call, queries, keys))), queries, keys)


def make_tiles(call: Attention, step: Step) -> Tiles:
    """Cut the batch into tiles, padded to a whole number of steps. Their number does not depend on the lengths."""
    sequence, token, remaining = cut_queries(call.batch, len(call.q), step)
    queries = remaining.clamp(0, step.queries)
    kv_base, end = (values[sequence] for values in kv_bases_and_lengths(call.batch, len(call.q), call.cache))
    position = end - remaining
    first = torch.zeros_like(end) if call.window is None else (position - call.window + 1).clamp(min=0)
    if call.causal:
        end = position + queries
    elif call.window is not None:
        end = end.minimum(position + queries + call.window - 1)
    if call.key_ranges is not None:
        starts, ends = key_ranges_of(call.key_ranges, query_rows(token, queries, step.queries, len(call.q)))
        first, end = first.maximum(starts.amin(1, keepdim=True)), end.minimum(ends.amax(1, keepdim=True))
    if call.batch.is_sharded or call.batch.ratio > 1:
        first, end = map(call.batch.keys_held, (first, end))
    keys = (end - first).clamp(min=0).masked_fill(queries == 0, 0)
    return Tiles(kv_base, token, queries, position, sequence, first, keys)


def query_rows(token: torch.Tensor, queries: torch.Tensor, height: int, tokens: int) -> torch.Tensor:
    """Return the tiles' rows of q, `[tiles, height]`. A tile with fewer queries repeats its last."""
    return (token + torch.arange(height, device=token.device).minimum(queries - 1)).clamp(0, tokens - 1)


def key_ranges_of(key_ranges: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the starts and ends of those rows, within the positions that a key can have."""
    starts, ends = key_ranges[rows].long().clamp(0, torch.iinfo(torch.int32).max).unbind(-1)
    return starts, ends


def cut_queries(batch: hal.Batch, tokens: int, step: Step) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each tile's sequence, its first row of q, and the sequence's queries from there on, each `[tiles, 1]`."""
    starts = batch.query_starts(tokens)
    q_lens = starts.diff().clamp(min=0)
    counts = (q_lens + step.queries - 1) // step.queries
    ends = counts.cumsum(0, dtype=torch.int32)  # Ascend would scan int64 on its slow AI CPU
    tiles = -(-most_tiles(batch, tokens, step.queries) // step.tiles) * step.tiles
    sequence = hal.sequence_of_rows(ends, tiles).clamp(max=len(batch) - 1)[:, None]
    skipped = (torch.arange(tiles, device=batch.device)[:, None] - (ends - counts)[sequence]) * step.queries
    return sequence, starts[sequence] + skipped, q_lens[sequence] - skipped


def most_keys(call: Attention, queries: int) -> int:
    """Return a bound on the keys of any tile, which holds for every replay of a graph."""
    if call.positions is not None:
        return call.positions.shape[1]
    most = call.batch.most_keys(call.cache)
    return most if call.window is None else min(most, queries + (call.window - 1) * (1 if call.causal else 2))


def most_tiles(batch: hal.Batch, tokens: int, queries: int) -> int:
    sequences = len(batch)
    if batch.q_starts is None:
        return sequences * -(-(tokens // sequences) // queries)
    return min(tokens, (tokens + sequences * (queries - 1)) // queries)


def kv_bases_and_lengths(batch: hal.Batch, tokens: int, cache: Cache) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each sequence's `Tiles.kv_base` and its global length. One that breaks a bound gets no keys to read."""
    lengths = batch.kv_lens.long().clamp(min=0).masked_fill(batch.broken_sequences(tokens, cache), 0)
    if batch.kv_starts is not None:
        return batch.kv_starts[: len(batch)].long().clamp(0, cache.pages), lengths
    if batch.table_rows is None or batch.page_table is None:
        return torch.arange(len(batch), device=batch.device), lengths
    return batch.table_rows.long().clamp(0, len(batch.page_table) - 1), lengths


def look_up(
    batch: hal.Batch, cache: Cache, kv_bases: torch.Tensor, keys: torch.Tensor, hidden: torch.Tensor
) -> tuple[CacheSlots, torch.Tensor]:
    """Return the slots of this rank's `keys`, and which keys are visible but lie in a page that does not exist.

    Such a key is read from another page and hidden, and the caller marks its rows.
    """
    table, page_size = batch.page_table, cache.page_size
    pages = kv_bases + keys if table is None else table[kv_bases, keys // page_size].long()
    inside = pages.clamp(0, cache.pages - 1)
    missing = (inside != pages) & ~hidden
    return CacheSlots(inside, keys % page_size, hidden | missing), missing


def _tile_bytes(call: Attention, queries: int, keys: int) -> int:
    heads, size = call.q.shape[1], max(call.q.shape[2], call.out.shape[2])
    per_score = 4 * heads + 24  # with its distance and its mask
    per_key = call.bytes_per_key + 96  # with its position and its address
    per_query = heads * (20 * size + 32)
    return queries * keys * per_score + keys * per_key + queries * per_query
