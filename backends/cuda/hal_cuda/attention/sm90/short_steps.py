"""Which steps are so short that their launches matter, and which then get `cute.queueless` or `cute.ragged_splits`.

The host knows only bounds on the lengths, so this guesses, and a wrong guess costs only time. The limits were chosen
from timings on an H100 and an H200.
"""

import math
from typing import NamedTuple

import hal
from hal_cuda.attention.cute.params import MAX_QUEUELESS_SEQUENCES, TILE_COUNT_BITS
from hal_cuda.attention.layout import Layout
from hal_cuda.common.sequences import BatchSizes
from hal_cuda.common.sm90.layout import WGMMA_ROWS

MAX_TOKENS, MAX_TILE_KEYS = 8192, 4096  # these bound what a wrong guess costs
MAX_NEW_BYTES = 32 << 20  # of the new keys and values. Without a queue all sequences run at once, so L2 must hold them
QUEUE_COST = 1400  # a work queue's extra launches take as long as one tile needs for this many keys
SPLIT_KV_COST = 512  # split-KV's launches, in the same unit
SPLIT_KV_SLOWDOWN = 2  # how much longer split-KV takes for a prompt, with its partial results and masked blocks


class Step(NamedTuple):
    """What the host expects of a batch, if it has no padding."""

    most_keys: int  # of a sequence
    tile_keys: int  # the most that one tile sees
    max_queries: int  # that a sequence may have
    likely_queries: int  # a guess at the longest chunk's: `max_q_len`, or else the mean
    is_even: bool  # its sequences are alike
    is_mixed: bool  # it may have decodes
    is_short: bool = False
    is_queueless: bool = False  # it is short, and splitting its tiles would not pay for a queue
    is_lopsided: bool = False  # it is short with uneven queries, and one tile may run far longer than the mean SM


def assess(call: hal.AttentionCall, sizes: BatchSizes, layout: Layout, tile_m: int, most_keys: int) -> Step:
    limit = sizes.tokens if layout.is_ragged else sizes.q_len
    bound = min(call.batch.max_q_len or limit, limit)
    fewest = most = sizes.q_len
    if layout.is_ragged and sizes.sequences > 1:
        fewest, most = sizes.tokens - (sizes.sequences - 1) * bound, bound if call.batch.max_q_len else sizes.q_len
    keys = most_keys
    if call.window is not None:
        keys = min(keys, call.window * (1 if call.causal else 2) + tile_m // layout.group)
    is_even, is_mixed = sizes.sequences == 1 or most_keys <= fewest, fewest * layout.group <= WGMMA_ROWS
    step = Step(most_keys, keys, bound, most, is_even, is_mixed)
    if keys > MAX_TILE_KEYS or not _fits(sizes, layout, tile_m):
        return step

    # Splitting can at best shorten the longest tile to an SM's share of all the work. One sequence's tiles give a lower
    # bound on that share: take the sequence with the most keys, or the one with the most queries.
    fewest_tiles, most_tiles = math.ceil(fewest * layout.group / tile_m), math.ceil(most * layout.group / tile_m)
    share = max(fewest_tiles * keys, most_tiles * min(most, keys)) * layout.kv_heads / layout.gpu.multiprocessors
    is_queueless = keys - share <= QUEUE_COST + SPLIT_KV_COST * is_mixed

    # Slices must pay even with much work. So assume one prompt, beside decodes that all have the most keys.
    prompt_work = math.ceil(sizes.tokens * layout.group / tile_m) * min(bound, most_keys)
    split_share = (prompt_work + (sizes.sequences - 1) * keys) * layout.kv_heads / layout.gpu.multiprocessors
    is_lopsided = 2 * fewest <= bound and keys > SPLIT_KV_COST + SPLIT_KV_SLOWDOWN * split_share
    return step._replace(is_short=True, is_queueless=is_queueless, is_lopsided=is_lopsided)


def _fits(sizes: BatchSizes, layout: Layout, tile_m: int) -> bool:
    if layout.traits.masked or sizes.sequences > MAX_QUEUELESS_SEQUENCES or sizes.tokens > MAX_TOKENS:
        return False
    new_bytes = 2 * sizes.tokens * layout.kv_heads * (layout.traits.key_size + layout.traits.value_size)
    is_countable = math.ceil(sizes.tokens * layout.group / tile_m) < 1 << TILE_COUNT_BITS
    return is_countable and (sizes.sequences == 1 or new_bytes <= MAX_NEW_BYTES)
