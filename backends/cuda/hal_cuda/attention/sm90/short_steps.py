"""Which steps are so short that their launches matter, and get `cute.static_scheduler` in place of a work queue."""

import math
from typing import NamedTuple

import hal
from hal_cuda.attention.cute.params import MAX_STATIC_SEQUENCES
from hal_cuda.attention.layout import Layout
from hal_cuda.attention.params import MIN_KEYS_TO_SPLIT
from hal_cuda.common.sequences import BatchSizes

MAX_TILE_KEYS = 4096  # bounds what an unsplit tile costs if the host's guess is wrong
MAX_NEW_KEYS = 1 << 15  # of all KV heads. The static order has no bands of heads, so L2 must hold them all


class Lengths(NamedTuple):
    """What the host knows of a step's sequences. Padding makes the queries a guess, and a wrong one costs only time."""

    fewest_queries: int
    most_queries: int
    most_keys: int
    tile_keys: int  # the most that one tile sees


def lengths_of(call: hal.AttentionCall, sizes: BatchSizes, layout: Layout, tile_m: int) -> Lengths:
    fewest = most = sizes.q_len
    if layout.is_ragged and sizes.sequences > 1:
        bound = min(call.batch.max_q_len or sizes.tokens, sizes.tokens)
        fewest, most = sizes.tokens - (sizes.sequences - 1) * bound, bound if call.batch.max_q_len else sizes.q_len
    tile_keys = most_keys = call.batch.most_keys(call.cache)
    if call.window is not None:
        tile_keys = min(most_keys, call.window * (1 if call.causal else 2) + tile_m // layout.group)
    return Lengths(fewest, most, most_keys, tile_keys)


def is_short(sizes: BatchSizes, lengths: Lengths, layout: Layout) -> bool:
    is_few = sizes.sequences <= MAX_STATIC_SEQUENCES and sizes.tokens * layout.kv_heads <= MAX_NEW_KEYS
    return is_few and lengths.tile_keys <= MAX_TILE_KEYS


def needs_splits(sizes: BatchSizes, lengths: Lengths, layout: Layout, tile_m: int) -> bool:
    """Return whether a tile may see 1.5 times an SM's share of the keys, which is when a queue would split it."""
    if lengths.tile_keys <= MIN_KEYS_TO_SPLIT:
        return False
    tiles = layout.kv_heads * math.ceil(lengths.most_queries * layout.group / tile_m)  # of the most queries alone
    keys = lengths.tile_keys if sizes.sequences == 1 else min(lengths.most_queries, lengths.tile_keys)
    return 2 * lengths.tile_keys * layout.gpu.multiprocessors >= 3 * tiles * keys
