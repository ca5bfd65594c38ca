"""Recurrent KDA. The rows of a state are independent, so a warp keeps a few in registers for all of a sequence.

Most of the time goes into reading the state once and writing it after each token. A small batch is latency-bound
instead, so:
- While the previous kernel still runs (PDL), the first programs guess their slot and tokens, and prefetch them into L2.
- A token's inputs are loaded during the step before it.
- The five reductions of a step are independent, because the norms are applied afterwards and `(S + u k^T) q` is
  computed as `S q + u (k . q)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, divide, narrow, read_index, sigmoid, steps
from hal_cuda.common.triton_state_slots import EARLY_BOUNDS, clamp, is_in_order, load_bounds, row_of
from hal_cuda.delta.triton_tokens import NORM_EPS, log2_decay

FILLED_TOKENS, PREFETCHED_TOKENS = tl.constexpr(32), tl.constexpr(8)
SECTOR, STATE_SECTOR = tl.constexpr(16), tl.constexpr(8)  # elements in a 32-byte sector, in bf16 and in fp32


class TileCoords(NamedTuple):
    """The coordinates and masks of a program's tile of the state."""

    head: tl.tensor
    key_head: tl.tensor  # the head of q and k
    rows: tl.tensor  # [ROWS], along V
    in_rows: tl.tensor
    keys: tl.tensor  # [1, WIDTH], along K
    in_keys: tl.tensor


@triton.jit
def _vector_pointers(starts: tl.tensor, offsets: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    """Return `starts + offsets`, with an alignment hint if DENSE.

    The hint gives a lane the same number of adjacent elements in any dtype, so that all tensors along K share a layout.
    """
    pointers = starts + offsets
    if DENSE:
        lane_bytes: tl.constexpr = min(4, offsets.shape[1] // 32) * starts.dtype.element_ty.primitive_bitwidth // 8
        pointers = tl.multiple_of(pointers, [1, lane_bytes])
    return pointers


@triton.jit
def _start(array: tl.tuple, index: tl.tensor, head: tl.tensor) -> tl.tensor:
    return array.start + head * array.strides[1] + index.to(tl.uint32).to(tl.int64) * array.strides[0]


@triton.jit
def _offsets(array: tl.tuple, channels: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    """Return the offsets of `channels` along the array's last axis."""
    return channels if DENSE else channels.to(tl.int64) * array.strides[len(array.strides) - 1]


@triton.jit
def _load_raw(address: tl.tensor, kind: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Issue the loads of `triton_language.read_float` without converting, so that nothing waits before `_widen`."""
    wide = tl.load(address.to(tl.pointer_type(tl.float32)), mask=mask & (kind == 3), other=0.0)
    return wide, tl.load(address.to(tl.pointer_type(tl.uint16)), mask=mask & (kind > 3), other=0)


@triton.jit
def _widen(fetched: tl.tuple, kind: tl.tensor) -> tl.tensor:
    wide, bits = fetched
    from_bf16 = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return tl.where(kind == 3, wide, tl.where(kind == 4, from_bf16, bits.to(tl.float16, bitcast=True).to(tl.float32)))


@triton.jit
def _load_along_k(
    array: tl.tuple, token: tl.tensor, head: tl.tensor, coords: tl.tuple, exists: tl.tensor, DENSE: tl.constexpr
) -> tl.tensor:
    pointers = _vector_pointers(_start(array, token, head), _offsets(array, coords.keys, DENSE), DENSE)
    return tl.load(pointers, mask=coords.in_keys & exists, other=None if DENSE else 0.0)


@triton.jit
def _load_token(
    inputs: tl.tuple,
    token: tl.tensor,
    coords: tl.tuple,
    exists: tl.tensor,
    DENSE: tl.constexpr,
    HEAD_GATE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    head, rows, in_rows = coords.head, coords.rows, coords.in_rows
    q = _load_along_k(inputs.q, token, coords.key_head, coords, exists, DENSE)
    k = _load_along_k(inputs.k, token, coords.key_head, coords, exists, DENSE)
    if HEAD_GATE:
        g = tl.load(_start(inputs.raw_g, token, head), mask=exists)
    else:
        g = _load_along_k(inputs.raw_g, token, head, coords, exists, DENSE)
    v = tl.load(_start(inputs.v, token, head) + _offsets(inputs.v, rows, DENSE), mask=in_rows & exists)
    return q, k, v, g, _load_raw(_start(inputs.raw_beta, token, head), inputs.raw_beta.kind, exists)


@triton.jit
def _load_bias(bias: tl.tuple, coords: tl.tuple, DENSE: tl.constexpr, HEAD_GATE: tl.constexpr) -> tl.tuple:
    """Return the bias as `_load_raw` does, or if it is dense as one vector of fp32."""
    head, keys, in_keys = coords.head, coords.keys, coords.in_keys
    start = bias.start + head * bias.strides[0]
    if HEAD_GATE:
        result = _load_raw(start, bias.kind, True)
    elif DENSE:
        pointers = _vector_pointers(start.to(tl.pointer_type(tl.float32)), keys, DENSE)
        result = (tl.load(pointers, mask=in_keys & (bias.kind != 0), other=0.0),)
    else:
        result = _load_raw(start + keys.to(tl.int64) * bias.strides[1], bias.kind, in_keys)
    return result


@triton.jit
def _delta_rule(
    tile: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor, key_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Apply the delta rule to rows of the state that have already decayed. Return the new rows and their outputs."""
    k_scale = tl.rsqrt(tl.sum(k * k, 1) + NORM_EPS)
    q_scale = tl.rsqrt((tl.sum(q * q, 1) + NORM_EPS) * key_size)
    update = (v - tl.sum(tile * k, 1) * k_scale) * (beta * k_scale)
    return tile + update[:, None] * k, (tl.sum(tile * q, 1) + update * tl.sum(k * q, 1)) * q_scale


@triton.jit
def _fill(
    out: tl.tuple, first: tl.tensor, end: tl.tensor, value: tl.tensor, coords: tl.tuple, DENSE: tl.constexpr
) -> None:
    """Write `value` to this program's part of the output, for the tokens `[first, end)`."""
    head, rows, in_rows = coords.head, coords.rows, coords.in_rows
    for start in steps(first, end, FILLED_TOKENS):
        tokens = start + tl.arange(0, FILLED_TOKENS)[:, None]
        pointers = _start(out, tokens, head) + _offsets(out, rows, DENSE)[None, :]
        tl.store(pointers, value, mask=(tokens < end) & in_rows[None, :])


@triton.jit
def _is_valid_slot(slot: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return (slot > 0) & (slot < sizes.slots)


@triton.jit
def _has_slot(slots: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Return whether any of a sequence's first `columns` slots is not null."""
    largest = tl.zeros_like(columns)
    for column in steps(0, columns):
        largest = tl.maximum(largest, read_index(slots, column, True, 0))
    return largest > 0


@triton.jit
def _read_speculatively(indices: tl.tuple, index: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Guess an index that the previous kernel may still write. The load is volatile, to leave no stale line in L1."""
    low_word = (indices.address + index * indices.stride).to(tl.pointer_type(tl.int32))
    return tl.load(low_word, mask=indices.kind != 0, other=default, volatile=True)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    addresses = pointers.to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def _prefetch_tokens(
    inputs: tl.tuple, first: tl.tensor, last: tl.tensor, coords: tl.tuple, sizes: tl.tuple, HEAD_GATE: tl.constexpr
) -> None:
    """Prefetch all of a head's inputs. One tile does so for all, as requests for one line would queue up in L2."""
    sectors: tl.constexpr = coords.keys.shape[1] // SECTOR
    lanes = tl.arange(0, PREFETCHED_TOKENS * sectors)
    tokens, keys = clamp(first + lanes // sectors, 0, last), lanes % sectors * SECTOR
    _prefetch(_start(inputs.q, tokens, coords.key_head) + keys)
    _prefetch(_start(inputs.k, tokens, coords.key_head) + keys)
    _prefetch(_start(inputs.raw_g, tokens, coords.head) + (0 if HEAD_GATE else keys))
    _prefetch(_start(inputs.v, tokens, coords.head) + tl.minimum(keys, sizes.value_size - 1))
    _prefetch(_start(inputs.raw_beta, tokens, coords.head))


@triton.jit
def kda_step(
    inputs: tl.tuple,
    gate: tl.tuple,
    sequences: tl.tuple,
    state: tl.tuple,
    out: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DENSE: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_GATE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Advance one tile of one head's state through all tokens of one sequence.

    The tuples are defined in `recurrent.py`. Programs are ordered by sequence, then by head, then by tile.
    """
    sequence_head = divide(tl.program_id(0), sizes.tiles)
    sequence = divide(sequence_head, sizes.heads)
    head = (sequence_head - sequence * sizes.heads.value).to(tl.int64)
    first_row = (tl.program_id(0) - sequence_head * sizes.tiles.value).to(tl.int64) * ROWS
    rows, keys = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    in_rows = tl.full((ROWS,), True, tl.int1) if DENSE else rows < sizes.value_size
    in_keys = keys < (WIDTH if DENSE else sizes.key_size)
    key_head = head if GROUP == 1 else (head.to(tl.uint32) // GROUP).to(tl.int64)
    coords = TileCoords(head, key_head, rows, in_rows, keys, in_keys)
    slots = row_of(sequences.slots, sequence)
    if OVERLAP and DENSE:  # noqa: SIM102 (only the inner test is made at run time)
        if tl.program_id(0) < sizes.prefetching_programs:  # later programs hide each other's latency
            guess = _read_speculatively(
                slots, clamp(_read_speculatively(sequences.accepted, sequence, 1), 1, sizes.steps) - 1, 0
            )
            if first_row == 0:
                begins = _read_speculatively(sequences.starts, sequence, sequence)
                ends = _read_speculatively(sequences.starts, sequence + 1, sequence + 1)
                _prefetch_tokens(inputs, begins, clamp(ends, 1, sizes.tokens) - 1, coords, sizes, HEAD_GATE)
            if _is_valid_slot(guess, sizes):
                guessed = _start(state, guess, head) + first_row * WIDTH
                _prefetch(guessed + tl.arange(0, ROWS * WIDTH // STATE_SECTOR) * STATE_SECTOR)
    await_previous_kernel(OVERLAP)

    start = read_index(sequences.starts, sequence, True, sequence)
    stop = read_index(sequences.starts, sequence + 1, True, sequence + 1)
    accepted = read_index(sequences.accepted, sequence, True, 1)
    early = load_bounds(sequences.starts, tl.arange(0, EARLY_BOUNDS), sizes)
    first, end = clamp(start, 0, sizes.tokens), clamp(stop, 0, sizes.tokens)
    token = _load_token(inputs, first, coords, first < end, DENSE, HEAD_GATE)
    log_rate = _load_raw(gate.A_log.address + head * gate.A_log.stride, gate.A_log.kind, True)
    raw_bias = _load_bias(gate.dt_bias, coords, DENSE, HEAD_GATE)
    initial_slot = read_index(slots, clamp(accepted, 1, sizes.steps) - 1, True, 0)
    # This check runs while the load of the slot is in flight.
    in_order = is_in_order(sequences.starts, early, sequence, start, stop, sizes)
    count = tl.where(in_order & (accepted <= sizes.steps) & _is_valid_slot(initial_slot, sizes), end - first, 0)

    if count > 0:
        tile_offset = first_row * state.strides[2]
        row_offsets = tl.arange(0, ROWS)[:, None] * (WIDTH if DENSE else state.strides[2].to(tl.int64))
        offsets = row_offsets + _offsets(state, keys, DENSE)
        in_tile = in_rows[:, None] & in_keys
        pointers = _vector_pointers(_start(state, initial_slot, head) + tile_offset, offsets, DENSE)
        # A state is not needed again until all other layers have run, so it should not displace anything in L2.
        tile = tl.load(pointers, mask=in_tile, other=0.0, eviction_policy="evict_first").to(tl.float32)
        rate = tl.exp(_widen(log_rate, gate.A_log.kind))
        bias = raw_bias[0] if len(raw_bias) == 1 else _widen(raw_bias, gate.dt_bias.kind)
        for step in steps(0, count):
            q, k, v, g, raw_beta = token
            token = _load_token(inputs, first + step + 1, coords, step + 1 < count, DENSE, HEAD_GATE)
            tile *= tl.exp2(log2_decay(g.to(tl.float32) + bias, rate, gate.lower_bound))
            beta = sigmoid(_widen(raw_beta, inputs.raw_beta.kind))
            tile, result = _delta_rule(tile, q.to(tl.float32), k.to(tl.float32), v.to(tl.float32), beta, sizes.key_size)
            results = _start(out, first + step, head) + _offsets(out, rows, DENSE)
            tl.store(results, narrow(result, results.dtype.element_ty), mask=in_rows)
            slot = read_index(slots, tl.minimum(step, sizes.steps - 1), True, 0)
            if _is_valid_slot(slot, sizes):
                targets = _vector_pointers(_start(state, slot, head) + tile_offset, offsets, DENSE)
                tl.store(targets, narrow(tile, targets.dtype.element_ty), mask=in_tile, eviction_policy="evict_first")
            elif slot > 0:
                tl.debug_barrier()  # another thread may have stored the result
                tl.store(results, float("nan"), mask=in_rows)

    is_last = sequence == sizes.sequences - 1
    if count == 0:
        is_overrun = _has_slot(slots, tl.where(accepted > sizes.steps, sizes.steps, 0))
        value = tl.where(~in_order | is_overrun | (initial_slot >= sizes.slots), float("nan"), 0.0)
        # If `cu_seqlens` is out of order, the first and last sequences also mark the rows before and after them.
        _fill(
            out,
            tl.where(sequence == 0, 0, first),
            tl.where(is_last & ~in_order, sizes.tokens, end),
            value,
            coords,
            DENSE,
        )
    _fill(out, end, tl.where(is_last & in_order, sizes.tokens, 0), 0.0, coords, DENSE)
