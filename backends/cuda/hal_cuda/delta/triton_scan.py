"""The serial part of the delta rule's prefill. A program keeps rows of one head's state S in fp32 registers.

For each part, with what `triton_prepare` has left:

    u = solver @ (v - (k * F) @ S.T)
    out = (q * F) @ S.T + scores @ u
    S = S * decay + u.T @ (k * E)

It computes the transposes of these, so that S and u are always the left operand, which may stay in registers.

A prompt with few heads would leave most SMs idle, so a long one is cut into pieces. A piece takes S to `S @ A + B`, and
the same loop finds both: B from a state of zeros, and A from the identity with values of zero. The first launch runs
each sequence's first piece in full, and summarizes the pieces in the middle. `triton_chain` finds the state before each
later piece, and the second launch runs those. Only the first reads the pool, so an initial slot may be written.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, dot, narrow, spread, steps, widen
from hal_cuda.delta.records import Part
from hal_cuda.delta.triton_chain import summary_tile
from hal_cuda.delta.triton_tokens import decays_of, load_tile, read_part, read_piece, scratch_tile, tile_mask, tile_of


@triton.jit
def _slot_tile(
    state: tl.tuple, slot: tl.tensor, head: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    start = state.start + slot.to(tl.int64) * state.strides[0] + head.to(tl.int64) * state.strides[1]
    return spread(start + rows.to(tl.int64) * state.strides[2], state.strides[3], WIDTH, DENSE)


@triton.jit
def _load_scratch(buffer: tl.tensor, first_row: tl.tensor, is_token: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(scratch_tile(buffer, first_row, is_token.shape[0], WIDTH), mask=is_token[:, None], other=0.0)


@triton.jit
def _scaled(x: tl.tensor, decays: tl.tensor, part: tl.tuple, which: tl.constexpr, FACTORS: tl.constexpr) -> tl.tensor:
    """Apply one of each token's three factors to its column, if q and k come without their norms and decays."""
    if FACTORS:
        x *= tl.load(decays + which * x.shape[1] + tl.arange(0, x.shape[1]), part.count > 0, 0.0)[None, :]
    return x


@triton.jit
def _advance(
    tile: tl.tensor,
    scan: tl.tuple,
    local_head: tl.tensor,
    number: tl.tensor,
    part: tl.tuple,
    v: tl.tensor,
    FACTORS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows of the state after the part of that number, and their outputs `[CHUNK, ROWS]`."""
    WIDTH: tl.constexpr = tile.shape[1]
    CHUNK: tl.constexpr = v.shape[0]
    scratch, sizes = scan.scratch, scan.sizes
    first_row, is_token = local_head.to(tl.int64) * sizes.tokens + part.first, tl.arange(0, CHUNK) < part.count
    if FACTORS:
        key_head = (sizes.first_head + local_head) // sizes.group
        q = load_tile(scan.inputs.q, part, key_head, 0, sizes.key_size, CHUNK, WIDTH, DENSE)
        k = load_tile(scan.inputs.k, part, key_head, 0, sizes.key_size, CHUNK, WIDTH, DENSE)
        decays = decays_of(scratch, scan.schedule, local_head, number, 4 * CHUNK)
        last_k, decay = k, tl.load(decays + 3 * CHUNK, part.count > 0, 0.0)
    else:
        q = _load_scratch(scratch.decayed_q, first_row, is_token, WIDTH)
        k = _load_scratch(scratch.decayed_k, first_row, is_token, WIDTH)
        last_k = _load_scratch(scratch.last_k, first_row, is_token, WIDTH)
        decays = decays_of(scratch, scan.schedule, local_head, number, WIDTH)
        decay = tl.load(decays + tl.arange(0, WIDTH), part.count > 0, 0.0)[None, :]
    solver = _load_scratch(scratch.solvers, first_row, is_token, CHUNK)
    scores = _load_scratch(scratch.scores, first_row, is_token, CHUNK)

    rounded = narrow(tile, v.dtype)
    residuals = widen(tl.trans(v)) - _scaled(dot(rounded, tl.trans(k)), decays, part, 0, FACTORS)
    updates = dot(narrow(residuals, v.dtype), tl.trans(solver))
    results = _scaled(dot(rounded, tl.trans(q)), decays, part, 1, FACTORS)
    results = dot(narrow(updates, v.dtype), tl.trans(scores), results)
    tile *= tl.where(part.count > 0, decay, 1.0)
    tile = dot(narrow(_scaled(updates, decays, part, 2, FACTORS), v.dtype), last_k, tile)
    return tile, tl.trans(narrow(results, v.dtype))


@triton.jit
def kda_scan(
    scan: tl.tuple,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
    FACTORS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Advance one tile of rows of one head's state, or of its summary, through one piece. `scan` is a `params.Scan`."""
    await_previous_kernel(OVERLAP)
    state, schedule, scratch, sizes, grid = scan.state, scan.schedule, scan.scratch, scan.sizes, scan.grid
    first_row, piece_head = tl.program_id(0) % grid.tiles * ROWS, tl.program_id(0) // grid.tiles
    local_head, piece_number = piece_head % sizes.heads, grid.first + piece_head // sizes.heads
    piece, head, rows = (
        read_piece(schedule, piece_number),
        sizes.first_head + local_head,
        first_row + tl.arange(0, ROWS),
    )
    is_first, is_chained, has_values = piece_number < sizes.sequences, grid.first > 0, first_row < sizes.padded_values
    writes = (is_first & has_values) | is_chained  # outputs and slots
    summarizes = ~is_chained & (piece.later > 0) & (has_values | ~is_first)  # a first piece needs no A
    if (piece.begin < piece.end) & (writes | summarizes):
        stretch, tokens = piece.begin // schedule.length, tl.arange(0, CHUNK)
        in_state = tile_mask(rows < sizes.value_size, 0, sizes.key_size, WIDTH, DENSE)
        if is_first:
            pointers = _slot_tile(state, piece.origin, head, rows, WIDTH, DENSE)
            tile = widen(tl.load(pointers, mask=in_state & (piece.origin > 0), other=0.0))
            tl.debug_barrier()  # another thread may store what this one has loaded
        elif is_chained:
            tile = tl.load(summary_tile(scratch, sizes, local_head, stretch - 1, rows, WIDTH))
        else:
            tile = tl.where(rows[:, None] - sizes.padded_values == tl.arange(0, WIDTH)[None, :], 1.0, 0.0)

        for number in steps(piece.begin, piece.end):
            part = read_part(schedule, number)
            of_values = Part(part.first, tl.where(has_values, part.count, 0), part.slot)
            v = load_tile(scan.inputs.v, of_values, head, first_row, sizes.value_size, CHUNK, ROWS, DENSE)
            tile, results = _advance(tile, scan, local_head, number, part, v, FACTORS, DENSE)
            mask = tile_mask((tokens < part.count) & writes, first_row, sizes.value_size, ROWS, DENSE)
            tl.store(tile_of(scan.out, part.first + tokens, head, first_row, ROWS, DENSE), results, mask=mask)
            if writes & (part.slot > 0):
                targets = _slot_tile(state, part.slot, head, rows, WIDTH, DENSE)
                tl.store(targets, narrow(tile, state.start.dtype.element_ty), mask=in_state)
        if summarizes:
            tl.store(summary_tile(scratch, sizes, local_head, stretch, rows, WIDTH), tile)
