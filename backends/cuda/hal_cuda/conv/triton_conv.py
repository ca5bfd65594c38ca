"""The short convolution. It costs what a copy does, so the aim is to read each input once, with many loads in flight.

A warp walks along the tokens of a few channels, with their weights and their last W - 1 inputs in registers. A prompt
is cut into spans, a warp for each. The warp of a sequence's first span is the only one that reads its old state, and
it also stores all the new ones, so a slot can be overwritten without a race.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_cuda.common.arguments import power_of_two
from hal_cuda.common.triton_language import (
    await_previous_kernel,
    divide,
    nan,
    narrow,
    read_float,
    read_index,
    sigmoid,
    steps,
    widen,
)
from hal_cuda.common.triton_state_slots import blank, blank_rows, clamp, find_span, read_checkpoints, read_sequence


class Tile(NamedTuple):
    """A program's channels, and their parameters in fp32."""

    channels: tl.tensor
    exists: tl.tensor
    taps: tl.tuple  # W vectors
    bias: tl.tensor


_power_of_two = triton.constexpr_function(power_of_two)


@triton.jit
def _load_weights(
    weight: tl.tuple, offsets: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    if DENSE:  # the offsets count elements, and otherwise bytes
        pointers = tl.multiple_of(weight.start.to(tl.int64).to(tl.pointer_type(dtype)), 16) + offsets
    else:
        pointers = (weight.start + offsets).to(tl.pointer_type(dtype))
    return widen(tl.load(pointers, mask=mask, other=0.0))


@triton.jit
def _load_tile(
    tensors: tl.tuple, number: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, DENSE: tl.constexpr
) -> Tile:
    channels, weight = number * CHANNELS + tl.arange(0, CHANNELS), tensors.weight
    exists = channels < (tensors.channels // 8 * 8 if DENSE else tensors.channels)  # lets a vector share one mask
    columns = tl.arange(0, _power_of_two(WIDTH))[None, :]
    if DENSE:
        offsets = channels[:, None] * WIDTH + columns
    else:
        offsets = channels[:, None].to(tl.int64) * weight.strides[0] + columns.to(tl.int64) * weight.strides[1]
    mask = exists[:, None] & (columns < WIDTH)
    if weight.kind == 3:
        weights = _load_weights(weight, offsets, mask, tl.float32, DENSE)
    elif weight.kind == 4:
        weights = _load_weights(weight, offsets, mask, tl.bfloat16, DENSE)
    else:
        weights = _load_weights(weight, offsets, mask, tl.float16, DENSE)
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        taps += (tl.sum(tl.where(columns == tap, weights, 0.0), 1),)
    return Tile(channels, exists, taps, read_float(tensors.bias, tl.where(exists, channels, 0), 0.0))


@triton.jit
def _row(array: tl.tuple, row: tl.tensor, tile: tl.tuple, DENSE: tl.constexpr, start: tl.tensor = 0) -> tl.tensor:
    """Return pointers to the tile's channels in a row of `x` or `out`, or of the slot that begins at `start`."""
    axes: tl.constexpr = len(array.strides)
    first = array.start + (start + tl.cast(row, tl.int64) * array.strides[axes - 2])
    if DENSE:
        pointers = tl.multiple_of(first, 16) + tile.channels
    else:
        pointers = first + tile.channels.to(tl.int64) * array.strides[axes - 1]
    return pointers


@triton.jit
def _load_history(
    array: tl.tuple, start: tl.tensor, row: tl.tensor, exists: tl.tensor, tile: tl.tuple, DENSE: tl.constexpr
) -> tl.tuple:
    """Return the W - 1 rows from `row` on, or zeros unless `exists`."""
    history: tl.tuple = ()
    for step in tl.static_range(len(tile.taps) - 1):
        history += (widen(tl.load(_row(array, row + step, tile, DENSE, start), mask=tile.exists & exists, other=0.0)),)
    return history


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask=mask)


@triton.jit
def _walk(
    tensors: tl.tuple,
    tile: tl.tuple,
    history: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    slot_start: tl.tensor | None,
    TOKENS: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """Write the outputs of the rows `[start, stop)`. With a `slot_start`, keep their inputs in that slot's rows."""
    WIDTH: tl.constexpr = len(tile.taps)
    for first in steps(start, stop, TOKENS):
        inputs: tl.tuple = ()  # all are loaded first, as the compiler would not move a load above a store
        for step in tl.static_range(TOKENS):
            inputs += (tl.load(_row(tensors.x, first + step, tile, DENSE), mask=tile.exists & (first + step < stop)),)
        for step in tl.static_range(TOKENS):
            if first + step < stop:
                window, y = history + (widen(inputs[step]),), tile.bias  # noqa: RUF005 (Triton cannot unpack with *)
                for tap in tl.static_range(WIDTH):
                    y = tl.fma(window[tap], tile.taps[tap], y)  # explicit, so that all steps round alike
                if tensors.has_silu != 0:
                    y *= sigmoid(y)
                _store(_row(tensors.out, first + step, tile, DENSE), y, tile.exists)
                if slot_start is not None:
                    row = first + step - start + WIDTH - 2
                    _store(_row(tensors.state, row, tile, DENSE, slot_start), window[WIDTH - 1], tile.exists)
                history = window[1:]


@triton.jit
def _fill_blanks(tensors: tl.tuple, slots: tl.tuple, sequence: tl.tuple, tile: tl.tuple, DENSE: tl.constexpr) -> None:
    first, end = blank_rows(slots, sequence)
    for row in steps(first, end):
        _store(_row(tensors.out, row, tile, DENSE), blank(sequence, row), tile.exists)


@triton.jit
def _store_state(
    tensors: tl.tuple,
    tile: tl.tuple,
    history: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    slot: tl.tensor,
    DENSE: tl.constexpr,
) -> None:
    """Store the state after `count` tokens from the row `first`. After fewer than W - 1, it keeps some `history`."""
    for row in tl.static_range(len(history)):
        token = count + row - len(history)
        values = widen(tl.load(_row(tensors.x, first + token, tile, DENSE), mask=tile.exists & (token >= 0), other=0.0))
        for older in tl.static_range(row + 1, len(history)):
            values = tl.where(count + row == older, history[older], values)
        _store(_row(tensors.state, row, tile, DENSE, slot * tensors.state.strides[0]), values, tile.exists)


@triton.jit
def conv_prefill(
    tensors: tl.tuple,
    slots: tl.tuple,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Convolve one tile of channels in one span of `length` tokens. Programs are ordered by span, and then by tile."""
    await_previous_kernel(OVERLAP)
    span = divide(tl.program_id(0), tensors.tiles)
    tile = _load_tile(tensors, tl.program_id(0) - span * tensors.tiles.value, WIDTH, CHANNELS, DENSE)
    sequence, start, stop = find_span(slots, span, length.to(tl.int32))
    if span < slots.sequences:
        _fill_blanks(tensors, slots, sequence, tile, DENSE)
        slot_start = sequence.origin.to(tl.int64) * tensors.state.strides[0]
        history = _load_history(tensors.state, slot_start, 0, sequence.runs & (sequence.origin > 0), tile, DENSE)
        tl.debug_barrier()  # another thread may store what this one has loaded
        count = sequence.end - start
        for column in steps(0, tl.where(sequence.runs, slots.columns + 1, 0)):
            offset, slot = read_checkpoints(slots, span, count, column)
            if column == slots.columns:
                offset, slot = count, sequence.final
            if slot > 0:
                _store_state(tensors, tile, history, start, offset, slot.to(tl.int64), DENSE)
    else:
        history = _load_history(tensors.x, 0, start - (WIDTH - 1), start < stop, tile, DENSE)
    _walk(tensors, tile, history, start, stop, None, TOKENS, DENSE)


@triton.jit
def conv_step(
    tensors: tl.tuple,
    slots: tl.tuple,
    accepted_counts: tl.tuple,
    most_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Convolve one tile of channels in one sequence of a decode. Programs are ordered by sequence, and then by tile."""
    await_previous_kernel(OVERLAP)
    number = divide(tl.program_id(0), tensors.tiles)
    accepted = read_index(accepted_counts, number, True, 1)
    tile = _load_tile(tensors, tl.program_id(0) - number * tensors.tiles.value, WIDTH, CHANNELS, DENSE)
    sequence = read_sequence(slots, number, accepted > most_tokens)
    if sequence.runs:
        slot_start = sequence.final.to(tl.int64) * tensors.state.strides[0]
        history = _load_history(tensors.state, slot_start, tl.maximum(accepted, 1) - 1, True, tile, DENSE)
        tl.debug_barrier()  # another thread may store what this one has loaded
        stop = sequence.first + clamp(sequence.end - sequence.first, 0, most_tokens)
        _walk(tensors, tile, history, sequence.first, stop, slot_start, TOKENS, DENSE)
        for row in tl.static_range(WIDTH - 2):
            _store(_row(tensors.state, row, tile, DENSE, slot_start), history[row + 1], tile.exists)
        for token in steps(stop, sequence.end):
            _store(_row(tensors.out, token, tile, DENSE), nan(), tile.exists)
    _fill_blanks(tensors, slots, sequence, tile, DENSE)
