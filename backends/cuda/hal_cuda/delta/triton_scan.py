"""The serial part of the delta rule's prefill. A program keeps rows of one head's state S in fp32 registers.

For each chunk, with what `triton_prepare` has left:

    u = solver @ (v - (k * F) @ S.T)
    out = (q * F) @ S.T + scores @ u
    S = S * decay + u.T @ (k * E)

It computes the transposes of these, so that S and u are always the left operand, which may stay in registers.

A prompt with few heads would leave most SMs idle, so a long one is cut into pieces. A piece takes S to `S @ A + B`, and
the same loop finds both: B from a state of zeros, and A from the identity with values of zero. The first launch runs
each sequence's first piece in full, and summarizes the pieces in the middle. `triton_chain` finds the state before each
later piece, and the second launch runs those. Only the first reads the pool, so a sequence may overwrite its origin.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, dot, narrow, read_index, spread, steps, widen
from hal_cuda.common.triton_state_slots import blank, blank_rows, find_span, next_checkpoint, row_of
from hal_cuda.delta.triton_chain import summary_tile
from hal_cuda.delta.triton_tokens import Chunk, chunk_at, load_tile, scratch_tile, tile_mask, tile_of


@triton.jit
def _slot_tile(
    state: tl.tuple, slot: tl.tensor, head: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    start = state.start + slot.to(tl.int64) * state.strides[0] + head.to(tl.int64) * state.strides[1]
    return spread(start + rows.to(tl.int64) * state.strides[2], state.strides[3], WIDTH, DENSE)


@triton.jit
def _load_scratch(buffer: tl.tensor, chunk: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(scratch_tile(buffer, chunk.rows, WIDTH), mask=chunk.is_token[:, None], other=0.0)


@triton.jit
def _scaled(x: tl.tensor, decays: tl.tensor, which: tl.constexpr, FACTORS: tl.constexpr) -> tl.tensor:
    """Apply one of each token's three factors to its column, if q and k come without their norms and decays."""
    if FACTORS:
        x *= tl.load(decays + which * x.shape[1] + tl.arange(0, x.shape[1]))[None, :]
    return x


@triton.jit
def _advance(
    tile: tl.tensor,
    inputs: tl.tuple,
    scratch: tl.tuple,
    sizes: tl.tuple,
    chunk: tl.tuple,
    head: tl.tensor,
    v: tl.tensor,
    FACTORS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows of the state after a chunk, and their outputs `[CHUNK, ROWS]`."""
    WIDTH: tl.constexpr = tile.shape[1]
    CHUNK: tl.constexpr = v.shape[0]
    if FACTORS:
        q = load_tile(inputs.q, chunk, head // sizes.group, 0, sizes.key_size, WIDTH, DENSE)
        k = load_tile(inputs.k, chunk, head // sizes.group, 0, sizes.key_size, WIDTH, DENSE)
        decays = tl.multiple_of(scratch.decays + chunk.decay_row * (4 * CHUNK), 16)
        last_k, decay = k, tl.load(decays + 3 * CHUNK)
    else:
        q, k = _load_scratch(scratch.decayed_q, chunk, WIDTH), _load_scratch(scratch.decayed_k, chunk, WIDTH)
        decays = tl.multiple_of(scratch.decays + chunk.decay_row * WIDTH, 16)
        last_k, decay = _load_scratch(scratch.last_k, chunk, WIDTH), tl.load(decays + tl.arange(0, WIDTH))[None, :]
    solver, scores = _load_scratch(scratch.solvers, chunk, CHUNK), _load_scratch(scratch.scores, chunk, CHUNK)

    rounded = narrow(tile, v.dtype)
    residuals = widen(tl.trans(v)) - _scaled(dot(rounded, tl.trans(k)), decays, 0, FACTORS)
    updates = dot(narrow(residuals, v.dtype), tl.trans(solver))
    results = _scaled(dot(rounded, tl.trans(q)), decays, 1, FACTORS)
    results = dot(narrow(updates, v.dtype), tl.trans(scores), results)
    tile = dot(narrow(_scaled(updates, decays, 2, FACTORS), v.dtype), last_k, tile * decay)
    return tile, tl.trans(narrow(results, v.dtype))


@triton.jit
def kda_scan(
    inputs: tl.tuple,
    state: tl.tuple,
    out: tl.tuple,
    slots: tl.tuple,
    scratch: tl.tuple,
    sizes: tl.tuple,
    pieces: tl.tuple,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
    FACTORS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Advance one tile of rows of one head's state, or of its summary, through one piece of a sequence.

    The tuples are defined in `chunked.py`. Programs are ordered by piece, then by head, then by tile.
    """
    await_previous_kernel(OVERLAP)
    first_row, piece_head = tl.program_id(0) % pieces.tiles * ROWS, tl.program_id(0) // pieces.tiles
    place, span = piece_head % sizes.heads, pieces.first + piece_head // sizes.heads
    head, rows, keys = sizes.first_head + place, first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    is_first, is_chained, has_values = span < slots.sequences, pieces.first > 0, first_row < sizes.padded_values
    if is_first & ~has_values:  # a first piece starts from the real state, and needs no A
        return
    sequence, start, stop = find_span(slots, span, pieces.length)
    writes = is_first | is_chained  # outputs and slots
    summarizes = ~is_chained & (stop < sequence.end)
    in_state = tile_mask(rows < sizes.value_size, 0, sizes.key_size, WIDTH, DENSE)

    if is_first:
        first_blank, last_blank = blank_rows(slots, sequence)
        for row in steps(first_blank, last_blank, CHUNK):
            tokens = row + tl.arange(0, CHUNK)
            mask = tile_mask(tokens < last_blank, first_row, sizes.value_size, ROWS, DENSE)
            values = narrow(blank(sequence, tokens), out.start.dtype.element_ty)[:, None]
            tl.store(tile_of(out, tokens, head, first_row, ROWS, DENSE), values, mask=mask)

    if (start < stop) & (writes | summarizes):
        if is_first:
            pointers = _slot_tile(state, sequence.origin, head, rows, WIDTH, DENSE)
            tile = widen(tl.load(pointers, mask=in_state & (sequence.origin > 0), other=0.0))
            tl.debug_barrier()  # another thread may store what this one has loaded
        elif is_chained:
            tile = tl.load(summary_tile(scratch, sizes, place, start // pieces.length - 1, rows, keys, WIDTH))
        else:
            tile = tl.where(rows[:, None] - sizes.padded_values == keys[None, :], 1.0, 0.0)

        # Each turn runs up to the next checkpoint, and the last one up to the piece's end.
        position, column = start, slots.columns
        while (position < stop) | (column < slots.columns):
            cut, column = next_checkpoint(slots, sequence, position, column, stop)
            aligned = tl.where(position < cut, position - (position - start) % CHUNK, cut)
            for row in steps(aligned, cut, CHUNK, num_stages=STAGES):
                chunk = chunk_at(slots, sequence, place, row, (position, cut, column), CHUNK)
                of_values = Chunk(chunk.tokens, chunk.is_token & has_values, chunk.rows, chunk.decay_row)
                v = load_tile(inputs.v, of_values, head, first_row, sizes.value_size, ROWS, DENSE)
                tile, results = _advance(tile, inputs, scratch, sizes, chunk, head, v, FACTORS, DENSE)
                mask = tile_mask(chunk.is_token & writes, first_row, sizes.value_size, ROWS, DENSE)
                tl.store(tile_of(out, chunk.tokens, head, first_row, ROWS, DENSE), results, mask=mask)
            final = tl.where(cut == sequence.end, sequence.final, 0)
            slot = read_index(row_of(slots.checkpoints, sequence.number), column, column < slots.columns, final)
            if writes & (slot > 0):
                targets = _slot_tile(state, slot, head, rows, WIDTH, DENSE)
                tl.store(targets, narrow(tile, state.start.dtype.element_ty), mask=in_state)
            position = cut
        if summarizes:
            tl.store(summary_tile(scratch, sizes, place, start // pieces.length, rows, keys, WIDTH), tile)
