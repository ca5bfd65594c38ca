"""Which steps are so short that their launches matter, and get `cute.static_scheduler` in place of a work queue.

The limits are where the queue began to win on an H100.
"""

import math
from typing import NamedTuple

import hal
from hal_cuda.attention.layout import Layout
from hal_cuda.common.sequences import BatchSizes

MAX_SEQUENCES = 128  # every CTA reads all their lengths before its first tile, at worst
MAX_TOKENS, MAX_TILE_KEYS = 8192, 4096  # in a longer step, claiming tiles dynamically saves more than a queue costs
MAX_NEW_BYTES = 32 << 20  # of the new keys and values. The static order mixes all sequences, so L2 must hold them
MIN_KEYS_TO_QUEUE = 1536  # splitting a tile with fewer saves less than a queue and a combine kernel cost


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
    if sizes.sequences > MAX_SEQUENCES or sizes.tokens > MAX_TOKENS or lengths.tile_keys > MAX_TILE_KEYS:
        return False
    token_bytes = 2 * layout.kv_heads * (layout.traits.key_size + layout.traits.value_size)
    return sizes.sequences == 1 or sizes.tokens * token_bytes <= MAX_NEW_BYTES


def needs_splits(sizes: BatchSizes, lengths: Lengths, layout: Layout, tile_m: int) -> bool:
    """Return whether a long tile may see 1.5 times an SM's share of the keys, which is when a queue splits it."""
    if lengths.tile_keys < MIN_KEYS_TO_QUEUE:
        return False
    tiles = layout.kv_heads * math.ceil(lengths.most_queries * layout.group / tile_m)  # of the most queries alone
    keys = lengths.tile_keys if sizes.sequences == 1 else min(lengths.most_queries, lengths.tile_keys)
    return 2 * lengths.tile_keys * layout.gpu.multiprocessors >= 3 * tiles * keys
