"""One round of an MLA prefill: `gather` latents, `expand` them to keys and values, and `attend_round` to those.

The keys of the sequences that have queries are laid end to end in blocks, from the lengths on the device, and a round
takes the blocks that fit the workspace. A tile whose keys continue in the next round stores its accumulator for that
round to resume, so the result does not depend on where the rounds end. Blocks past the last cost only their launch.
"""

import triton
import triton.language as tl

from hal_cuda.attention import params
from hal_cuda.attention.triton.epilogue import fill_padding, load_partial, mark_broken, store_output, store_partial
from hal_cuda.attention.triton.keys import read
from hal_cuda.attention.triton.mainloop import attend, read_scale
from hal_cuda.attention.triton.q_tiled import own_tile
from hal_cuda.common.triton_language import dot, nan, narrow, spread, steps
from hal_cuda.common.triton_sequences import (
    SEARCH,
    keys_before,
    lacks_page,
    locate,
    pages_of,
    places_of,
    starts_ascend,
)

BLOCK = tl.constexpr(params.ROUND_BLOCK)


@triton.jit
def _blocks(batch: tl.tuple, b: tl.tensor) -> tl.tensor:
    """Return the number of blocks that the sequences `b` take up."""
    _, q_len, kv_len, _ = locate(batch, b)
    return tl.where(q_len > 0, tl.cdiv(keys_before(batch.shard, kv_len).to(tl.uint32), BLOCK).to(tl.int32), 0)


@triton.jit
def _first_block(batch: tl.tuple, b: tl.tensor) -> tl.tensor:
    first = tl.full((), 0, tl.int32)
    for start in steps(0, b, SEARCH):
        others = start + tl.arange(0, SEARCH)
        first += tl.sum(tl.where(others < b, _blocks(batch, others), 0))
    return first


@triton.jit
def round_keys(batch: tl.tuple, b: tl.tensor, span: tl.tuple) -> tuple[tl.tensor, ...]:
    """Return a sequence's origin in a round, and the range of its keys that the round holds.

    The origin is the row that its first key would have, and may lie outside the round.
    """
    origin = (_first_block(batch, b) - span.first).to(tl.int64) * BLOCK
    return origin, tl.maximum(-origin, 0), span.blocks * BLOCK - origin


@triton.jit
def outlasts_rounds(origin: tl.tensor, keys: tl.tensor, span: tl.tuple) -> tl.tensor:
    """Return whether a sequence's first `keys` go past the last round, as they do if the host's lengths are wrong."""
    return (keys > 0) & (origin + keys > (span.end - span.first).to(tl.int64) * BLOCK)


@triton.jit
def keys_in_round(batch: tl.tuple, b: tl.tensor, passed: tl.tensor, span: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return how many keys, in whole blocks, each of the consecutive sequences `b` has in the round.

    `passed` blocks come before them. The second result is the number of blocks up to their end.
    """
    own = _blocks(batch, b)
    ends = passed + tl.cumsum(own)
    inside = tl.minimum(ends - span.first, span.blocks) - tl.maximum(ends - own - span.first, 0)
    return tl.maximum(inside, 0) * BLOCK, tl.max(ends)


@triton.jit
def _find_block(batch: tl.tuple, block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's sequence, which may be past the last, and that sequence's first block."""
    b, first, passed = tl.zeros_like(block), tl.zeros_like(block), tl.zeros_like(block)
    for start in steps(0, batch.size, SEARCH):
        ends = passed + tl.cumsum(_blocks(batch, start + tl.arange(0, SEARCH)))
        b, first = b + tl.sum((ends <= block).to(tl.int32)), tl.max(tl.where(ends <= block, ends, first))
        passed = tl.max(ends)
    return b, first


@triton.jit
def _copy(
    tensor: tl.tuple,
    tile_scales: tl.tuple,
    scale: tl.tensor,
    location: tl.tuple,
    wanted: tl.tensor,
    target: tl.tensor,
    is_missing: tl.tensor,
    SIZE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Copy one tensor of the cache to the rows that `target` points at. Rows that are `is_missing` become NaN."""
    chunks = read(tensor, tile_scales, tl.full((), 0, tl.int32), location, wanted, tl.float32, SIZE, TRAITS)
    CHUNK: tl.constexpr = chunks[0].shape[1]
    for index in tl.static_range(len(chunks)):
        values = chunks[index] * scale if tensor.pointer.dtype.element_ty == tl.uint8 else chunks[index]
        values = tl.where(is_missing[:, None], nan(), values)
        pointers = spread(target + index * CHUNK, 1, CHUNK, SIZE % 8 == 0)
        there = tl.arange(0, CHUNK) + index * CHUNK < SIZE
        tl.store(pointers, narrow(values, target.dtype.element_ty), mask=there[None, :])


@triton.jit
def gather(
    cache: tl.tuple,
    scratch: tl.tuple,
    first_block: tl.tensor,
    fill: tl.tensor,
    ROWS: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Copy `ROWS` keys of a block, and zeros past a sequence's end. With `fill`, an unused block gets zeros too.

    A key in a page that does not exist gets NaN in its rope part, and so in every score. Its latent is 0, as a layer
    may scale all its rows by their largest value. Without a rope part, `scratch.rope` has one column for this alone.
    """
    block = first_block + tl.program_id(0)
    b, start = _find_block(cache.batch, block)
    is_used = b < cache.batch.size
    if tl.program_id(1) == 0:
        tl.store(scratch.used + tl.program_id(0), is_used.to(tl.int32))
    if is_used | (fill != 0):
        _, _, kv_len, table_row = locate(cache.batch, b)
        within = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        keys = (block - start) * BLOCK + within
        wanted = is_used & (keys < keys_before(cache.batch.shard, kv_len))
        location = pages_of(cache.batch, table_row, keys, wanted), places_of(cache.batch, keys), block * 0
        missing = lacks_page(cache.batch, table_row, keys, wanted)
        wanted &= ~missing
        rows, scale = tl.program_id(0).to(tl.int64) * BLOCK + within, read_scale(cache.scale, block * 0)
        latents, never = scratch.latent + rows * TRAITS.key_size, tl.zeros_like(wanted)
        _copy(cache.latent, cache.tile_scales, scale, location, wanted, latents, never, TRAITS.key_size, TRAITS)
        if TRAITS.rope_size > 0:
            _copy(
                cache.rope,
                (),
                scale,
                location,
                wanted,
                scratch.rope + rows * TRAITS.rope_size,
                missing,
                TRAITS.rope_size,
                TRAITS,
            )
        else:
            tl.store(scratch.rope + rows, narrow(tl.where(missing, nan(), 0.0), scratch.rope.dtype.element_ty))


@triton.jit
def expand(
    scratch: tl.tuple,
    weight: tl.tuple,
    expanded: tl.tensor,
    tiles_per_band: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Compute `N` columns of one block of `latent @ weight.T`. Grid axis 1 picks a band of such tiles."""
    block, first = (
        tl.program_id(0) // tiles_per_band,
        (tl.program_id(1) * tiles_per_band + tl.program_id(0) % tiles_per_band) * N,
    )
    if (tl.load(scratch.used + block) != 0) & (first < weight.rows):
        rows, columns = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), first + tl.arange(0, N)
        count = weight.rows // 8 * 8 if ALIGNED else weight.rows  # no change, but the compiler learns that vectors fit
        weights = weight.pointer + tl.minimum(columns, count - 1).to(tl.int64) * weight.row
        acc = tl.zeros((BLOCK, N), tl.float32)
        for start in range(0, SIZE, K):
            there = (start + tl.arange(0, K) < SIZE)[None, :]
            a = tl.load(spread(scratch.latent + rows * SIZE + start, 1, K, ALIGNED), mask=there, other=0.0)
            b = tl.load(spread(weights + start * weight.column, weight.column, K, ALIGNED), mask=there, other=0.0)
            acc = dot(a, tl.trans(b), acc)
        pointers = spread(expanded + rows * count + first, 1, N, ALIGNED)
        tl.store(pointers, narrow(acc, expanded.dtype.element_ty), mask=(columns < count)[None, :])


@triton.jit
def attend_round(
    p: tl.tuple,
    band: tl.tensor,
    parts: tl.tensor,
    span: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Attend to the keys in `span`. The first round also writes all rows that see no key or break a bound."""
    is_first, in_order = span.first == 0, starts_ascend(p.batch)
    if is_first:
        mark_broken(p, TRAITS)
        if p.batch.q_starts.kind != 0:
            fill_padding(p, in_order, TRAITS)
    has_work, b, _, head, tile, bounds, masks = own_tile(p, 0, band, M)
    _, stop, unmasked_low, unmasked_high = bounds
    origin, low, high = round_keys(p.batch, b, span)
    is_truncated = outlasts_rounds(origin, stop, span)
    stop = tl.where(is_truncated, 0, stop)
    high = tl.minimum(high, stop)
    if has_work & in_order & ((low < high) | ((stop == 0) & is_first)):
        rows, real = tile[0].to(tl.int64) * p.kv_heads + head, tile[3]
        acc_o, row_max, row_sum = load_partial(parts, rows, real & (low > 0), 0, TRAITS.value_chunks, TRAITS)
        acc = acc_o, row_max, tl.where(is_truncated, nan(), row_sum)
        bounds = low.to(tl.int32), tl.maximum(high, 0).to(tl.int32), unmasked_low, unmasked_high
        acc = attend(p, None, origin.to(tl.int32), head, tile, acc, bounds, masks, N, TRAITS)
        if (high < stop) & (stop > 0):
            store_partial(parts, rows, real, acc, 0, TRAITS)
        else:
            store_output(p, head, tile, acc, 0, TRAITS)
