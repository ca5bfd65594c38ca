"""Finding and loading a KV block. In all device code, `p` is an `AttentionParams` and `TRAITS` its `Traits`.

Pages are looked up one block ahead by hand, and sparse positions two. Left to Triton, each lookup would take as many
pipeline stages as the keys do. A `cursor` holds the results in between.

A missing page makes the result NaN. Usually a scan of the page table finds it before the main loop, where many threads
repeat each lookup. Sparse keys would make that scan slow. So with `Traits.checks_lookups`, the loop reads such a key
from `nan_key` instead, and only an int64 table is scanned, for its upper halves.
"""

import triton
import triton.language as tl

import hal
from hal_cuda.attention import params
from hal_cuda.common.triton_language import add_offset, narrow, offset, padded, spread, steps, widen_fp8
from hal_cuda.common.triton_sequences import (
    FIRST_SCAN,
    existing,
    inspect,
    is_missing,
    key_at,
    keys_before,
    lacks_page,
    pages_of,
    places_of,
    scan_pages,
    sequence_of,
    table_row_pointer,
)

TILE = tl.constexpr(128)  # channels that have one of `tile_scales`


@triton.jit
def visible(p: tl.tuple, first: tl.tensor, last: tl.tensor, kv_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the range of keys that some query at the positions `first` to `last` sees."""
    low = tl.maximum(first, p.window_left) - p.window_left  # in this order, an unbounded window does not overflow
    high = tl.maximum(tl.minimum(last, kv_len - 1 - p.window_right) + p.window_right + 1, low)
    return keys_before(p.batch.shard, low), keys_before(p.batch.shard, high)


@triton.jit
def visible_to_all(p: tl.tuple, first: tl.tensor, last: tl.tensor, kv_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest start and the lowest end of the keys that the queries at `first` to `last` see.

    Under a short window, the end lies before the start, and the blocks between them need both masks.
    """
    return visible(p, last, last, kv_len)[0], visible(p, first, first, kv_len)[1]


@triton.jit
def key_range(p: tl.tuple, table_row: tl.tensor, low: tl.tensor, high: tl.tensor, TRAITS: tl.constexpr) -> tl.tuple:
    """Return the `source` that the lookups take for the keys `[low, high)` of one sequence.

    It is `(table_row, low, high)`. For sparse keys, those index the positions, and three more entries describe the
    query's real sequence: its table row, its `kv_len`, and whether it breaks a bound.
    """
    if TRAITS.keys == "sparse":
        _, _, kv_len, owner_row, broken = inspect(p.sparse_batch, sequence_of(p.sparse_batch, table_row))
        source: tl.tuple = table_row, low, high, owner_row, kv_len, broken
    else:
        source = table_row, low, high
    return source


@triton.jit
def read_positions(p: tl.tuple, source: tl.tuple, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the lower and upper 32 bits of the sparse positions in `columns`."""
    pointers = table_row_pointer(p.batch, source[0]) + offset(columns, p.batch.table.column >> 2)
    wanted = (columns >= source[1]) & (columns < source[2])
    return tl.load(pointers, mask=wanted, other=-1), tl.load(
        pointers + 1, mask=wanted & (p.batch.wide_table != 0), other=0
    )


@triton.jit
def sparse_keys(p: tl.tuple, source: tl.tuple, halves: tl.tuple) -> tl.tensor:
    """Return the keys at the sparse positions from `read_positions`, with -1 for one that is skipped."""
    positions, upper = halves
    is_valid = (upper == 0) & (positions.to(tl.uint32) < source[4].to(tl.uint32))
    return tl.where(is_valid, key_at(p.sparse_batch.shard, positions), -1)


@triton.jit
def write_nan_key(nan_key: tl.tensor) -> None:
    """Set all bits, which is NaN in every dtype. Each program does so itself, and needs only a barrier after it."""
    tl.store(tl.multiple_of(nan_key + tl.arange(0, params.NAN_KEY_BYTES // 4), 16), -1)
    tl.debug_barrier()


@triton.jit
def _scan_positions(p: tl.tuple, source: tl.tuple) -> tl.tensor:
    faults = tl.zeros((FIRST_SCAN,), tl.int32)
    for start in steps(source[1], source[2], FIRST_SCAN):
        keys = sparse_keys(p, source, read_positions(p, source, start + tl.arange(0, FIRST_SCAN)))
        faults |= lacks_page(p.sparse_batch, source[3], keys, keys >= 0).to(tl.int32)
    return faults


@triton.jit
def find_faults(p: tl.tuple, source: tl.tuple, TRAITS: tl.constexpr) -> tl.tensor:
    """Return flags, of which one is set if the source cannot be read. The main loop may find more such keys."""
    faults = tl.zeros((1,), tl.int32)  # for listed and expanded keys, an earlier kernel has looked
    if TRAITS.keys == "sparse":
        faults += source[5].to(tl.int32)
        if TRAITS.int8 or p.sparse_batch.wide_table != 0:  # int8 has no NaN for `nan_key`
            faults |= tl.max(_scan_positions(p, source))
    elif TRAITS.checks_lookups:
        if p.batch.wide_table != 0:
            faults |= tl.max(scan_pages(p.batch, source[0], source[1], source[2]))
    elif TRAITS.keys == "cached":
        faults = scan_pages(p.batch, source[0], source[1], source[2])
    return faults


@triton.jit
def _in_range(source: tl.tuple, keys: tl.tensor) -> tl.tensor:
    """Replace keys outside the source's range by the nearest inside. That takes fewer instructions than a mask."""
    return tl.maximum(tl.minimum(keys, source[2] - 1), source[1])


@triton.jit
def look_ahead(
    p: tl.tuple, source: tl.tuple, block: tl.tensor, cursor: tl.tuple, N: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tuple:
    """Start the lookups for a block, and return its cursor. `cursor` is that of the block before, or `()`."""
    table_row, low, high = source[0], source[1], source[2]
    keys = block * N + tl.arange(0, N)
    if TRAITS.keys == "sparse":
        selected = sparse_keys(p, source, cursor[2] if len(cursor) > 0 else read_positions(p, source, keys))
        pages = pages_of(p.sparse_batch, source[3], selected, selected >= 0)
        result: tl.tuple = pages, selected, read_positions(p, source, keys + N)
    elif TRAITS.keys == "listed":
        words = table_row_pointer(p.batch, table_row).to(tl.pointer_type(tl.int64)) + _in_range(source, keys)
        result = ()
        for plane in tl.static_range(2 + TRAITS.fp8):
            result += (tl.load(words + plane * p.batch.capacity.to(tl.int64), mask=low < high, other=0),)
    elif TRAITS.keys == "cached":
        result = (pages_of(p.batch, table_row, _in_range(source, keys), low < high),)
    else:
        result = (tl.zeros_like(table_row),)
    return result


@triton.jit
def locate_block(
    p: tl.tuple, source: tl.tuple, block: tl.tensor, cursor: tl.tuple, N: tl.constexpr, TRAITS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Return a block's location as `read` takes it, which of its keys are wanted, and which lie in a missing page."""
    within, batch = tl.arange(0, N), p.sparse_batch if TRAITS.keys == "sparse" else p.batch
    keys = block * N + within
    if TRAITS.keys == "sparse":
        location, wanted = (existing(batch, cursor[0]), places_of(batch, cursor[1]), block * 0), cursor[1] >= 0
    elif TRAITS.keys == "cached":
        location = existing(batch, cursor[0]), places_of(batch, _in_range(source, keys)), block * 0
        wanted = tl.full((N,), 1, tl.int1)
    else:
        location, wanted = (cursor[0], source[0] + block * N, within), (keys >= source[1]) & (keys < source[2])
    return location, wanted, is_missing(batch, cursor[0])


@triton.jit
def _rows(
    tensor: tl.tuple, kv_head: tl.tensor, location: tl.tuple, NARROW: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tensor:
    """Return a pointer to each key. With `NARROW` 32-bit strides, a multiplication is one instruction and not four."""
    pages, offsets, further = location
    start = tensor.pointer + kv_head.to(tl.int64) * tensor.head
    if NARROW and TRAITS.block_d <= 128:
        rows = start + add_offset(add_offset(0, offsets + further, tensor.token), pages, tensor.page)
    elif NARROW:  # with wide rows, Triton would move `add_offset`'s inline PTX results through shared memory
        rows = start + (offset(pages, tensor.page) + offset(offsets, tensor.token)) + offset(further, tensor.token)
    else:
        rows = start + pages.to(tl.int64) * tensor.page + (offsets + further).to(tl.int64) * tensor.token
    return rows


@triton.jit
def load(
    rows: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    SIZE: tl.constexpr,
    TRAITS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tuple:
    """Load rows as chunks. What is masked reads as 0, so a NaN in an unused cache slot never reaches a GEMM."""
    CHUNK: tl.constexpr = min(TRAITS.block_d, padded(SIZE))
    # Queries bypass L1, which then keeps the lengths and the page table for the next tile.
    MODIFIER: tl.constexpr = ".cg" if QUERIES and TRAITS.aligned else ""
    POLICY: tl.constexpr = "evict_first" if TRAITS.evict_first and not QUERIES else ""
    stride += tl.zeros(rows.shape, tl.int64)  # it may be one for each row
    chunks: tl.tuple = ()
    for first in tl.static_range(0, SIZE, CHUNK):
        there = (
            mask[:, None] if first + CHUNK <= SIZE else mask[:, None] & (tl.arange(0, CHUNK) < SIZE - first)[None, :]
        )
        pointers = spread(rows + (first if TRAITS.aligned else first * stride), stride[:, None], CHUNK, TRAITS.aligned)
        chunks += (tl.load(pointers, mask=there, other=0.0, cache_modifier=MODIFIER, eviction_policy=POLICY),)
    return chunks


@triton.jit
def convert(chunk: tl.tensor, dtype: tl.constexpr, TRAITS: tl.constexpr) -> tl.tensor:
    if chunk.dtype == tl.uint8:
        chunk = widen_fp8(chunk, dtype, TRAITS.native_fp8)
    elif chunk.dtype != dtype:
        chunk = narrow(chunk.to(tl.float32), dtype)
    return chunk


@triton.jit
def read(
    tensor: tl.tuple,
    tile_scales: tl.tuple,
    kv_head: tl.tensor,
    location: tl.tuple,
    wanted: tl.tensor,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    TRAITS: tl.constexpr,
    missing: tl.tensor | None = None,
    nan_key: tl.tensor | None = None,
) -> tl.tuple:
    """Load a block of one tensor of the cache, as chunks of `dtype`. Of its scales, only `tile_scales` are applied.

    `location` is the pages, the offsets in them, and a further offset for each key. Any of the three is a scalar if it
    is the same for all keys. With `Traits.checks_lookups`, the `missing` keys are read from `nan_key`.
    """
    rows, stride = _rows(tensor, kv_head, location, TRAITS.aligned, TRAITS), tensor.channel
    if TRAITS.checks_lookups and nan_key is not None:
        rows, stride = tl.where(missing, nan_key.to(tensor.pointer.dtype), rows), tl.where(missing, 0, stride)
    stored = load(rows, stride, wanted, SIZE, TRAITS, QUERIES=False)
    chunks: tl.tuple = ()
    for index in tl.static_range(len(stored)):
        if len(tile_scales) > 0:
            scales = (
                _rows(tile_scales, kv_head, location, False, TRAITS)
                + index * TRAITS.block_d // TILE * tile_scales.channel
            )
            scales = tl.load(scales, wanted, 0.0)
            chunks += (narrow(convert(stored[index], tl.float32, TRAITS) * scales[:, None], dtype),)
        else:
            chunks += (convert(stored[index], dtype, TRAITS),)
    return chunks


@triton.jit
def read_listed(p: tl.tuple, cursor: tl.tuple, dtype: tl.constexpr, TRAITS: tl.constexpr) -> tl.tuple:
    """Load a block of listed keys: the chunks of their latents, and then those of their rope parts."""
    wanted = tl.full(cursor[0].shape, 1, tl.int1)
    stored = load(cursor[0].to(p.k.pointer.dtype), p.k.channel, wanted, TRAITS.listed_latent, TRAITS, QUERIES=False)
    chunks: tl.tuple = ()
    for index in tl.static_range(len(stored)):
        if TRAITS.fp8:
            exponents = (cursor[2] >> 8 * (index * TRAITS.block_d // hal.EXPONENT_TILE)).to(tl.int32) & 0xFF
            scales = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)  # 2^-127 is subnormal
            chunks += (narrow(convert(stored[index], tl.float32, TRAITS) * scales[:, None], dtype),)
        else:
            chunks += (stored[index],)
    if len(p.k_rope) > 0:
        ROPE: tl.constexpr = TRAITS.key_size - TRAITS.listed_latent
        stored = load(cursor[1].to(p.k_rope.pointer.dtype), p.k_rope.channel, wanted, ROPE, TRAITS, QUERIES=False)
        for index in tl.static_range(len(stored)):
            chunks += (convert(stored[index], dtype, TRAITS),)
    return chunks
