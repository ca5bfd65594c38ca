"""The short convolution. It costs what a copy does, so the aim is to read each input once, with many loads in flight.

A warp walks along the tokens of a few channels, with their weights and their last W - 1 inputs in registers. A prompt
is cut into spans, a warp for each. The warp of a sequence's first span is the only one that reads its old state, and
it also stores all the new ones, so a slot can be overwritten without a race.

A decode is bound by latency. So a warp starts to load its inputs before its weights, and waits for them all at once.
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
    """A program's channels."""

    channels: tl.tensor
    exists: tl.tensor


class Filter(NamedTuple):
    """A tile's parameters, in fp32."""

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
def _find_tile(tensors: tl.tuple, span: tl.tensor, CHANNELS: tl.constexpr, DENSE: tl.constexpr) -> Tile:
    channels = (tl.program_id(0) - span * tensors.tiles.value) * CHANNELS + tl.arange(0, CHANNELS)
    count = tensors.channels // 8 * 8 if DENSE else tensors.channels  # lets a vector share one mask
    return Tile(channels, channels < count)


@triton.jit
def _load_filter(tensors: tl.tuple, tile: tl.tuple, WIDTH: tl.constexpr, DENSE: tl.constexpr) -> Filter:
    channels, exists, weight = tile.channels, tile.exists, tensors.weight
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
    return Filter(taps, read_float(tensors.bias, tl.where(exists, channels, 0), 0.0))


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
def _load_rows(
    array: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    tile: tl.tuple,
    COUNT: tl.constexpr,
    DENSE: tl.constexpr,
    start: tl.tensor = 0,
) -> tl.tuple:
    """Start the loads of `COUNT` rows from `first` on. Those from `stop` on are zeros."""
    rows: tl.tuple = ()
    for step in tl.static_range(COUNT):
        pointers = _row(array, first + step, tile, DENSE, start)
        rows += (tl.load(pointers, mask=tile.exists & (first + step < stop), other=0.0),)
    return rows


@triton.jit
def _widened(rows: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for step in tl.static_range(len(rows)):
        result += (widen(rows[step]),)
    return result


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask=mask)


@triton.jit
def _walk(
    tensors: tl.tuple,
    tile: tl.tuple,
    weights: tl.tuple,
    history: tl.tuple,
    inputs: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    slot_start: tl.tensor | None,
    DENSE: tl.constexpr,
) -> None:
    """Write the outputs of the rows `[start, stop)`, of which `inputs` are the first few.

    With a `slot_start`, keep their inputs in that slot's rows.
    """
    WIDTH: tl.constexpr = len(weights.taps)
    TOKENS: tl.constexpr = len(inputs)  # loaded together, as the compiler would not move a load above a store
    for first in steps(start, stop, TOKENS):
        for step in tl.static_range(TOKENS):
            if first + step < stop:
                window, y = history + (widen(inputs[step]),), weights.bias  # noqa: RUF005 (Triton cannot unpack with *)
                for tap in tl.static_range(WIDTH):
                    y = tl.fma(window[tap], weights.taps[tap], y)  # explicit, so that all steps round alike
                if tensors.has_silu != 0:
                    y *= sigmoid(y)
                _store(_row(tensors.out, first + step, tile, DENSE), y, tile.exists)
                if slot_start is not None:
                    row = first + step - start + WIDTH - 2
                    _store(_row(tensors.state, row, tile, DENSE, slot_start), window[WIDTH - 1], tile.exists)
                history = window[1:]
        if first + TOKENS < stop:
            inputs = _load_rows(tensors.x, first + TOKENS, stop, tile, TOKENS, DENSE)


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
    tile = _find_tile(tensors, span, CHANNELS, DENSE)
    sequence, start, stop = find_span(slots, span, length.to(tl.int32))
    inputs = _load_rows(tensors.x, start, stop, tile, TOKENS, DENSE)
    if span < slots.sequences:
        _fill_blanks(tensors, slots, sequence, tile, DENSE)
        slot_start = sequence.origin.to(tl.int64) * tensors.state.strides[0]
        rows = tl.where(sequence.runs & (sequence.origin > 0), WIDTH - 1, 0)
        history = _widened(_load_rows(tensors.state, 0, rows, tile, WIDTH - 1, DENSE, slot_start))
        tl.debug_barrier()  # another thread may store what this one has loaded
        count = sequence.end - start
        for column in steps(0, tl.where(sequence.runs, slots.columns + 1, 0)):
            offset, slot = read_checkpoints(slots, span, count, column)
            if column == slots.columns:
                offset, slot = count, sequence.final
            if slot > 0:
                _store_state(tensors, tile, history, start, offset, slot.to(tl.int64), DENSE)
    else:
        first = start - tl.where(start < stop, WIDTH - 1, 0)
        history = _widened(_load_rows(tensors.x, first, start, tile, WIDTH - 1, DENSE))
    _walk(tensors, tile, _load_filter(tensors, tile, WIDTH, DENSE), history, inputs, start, stop, None, DENSE)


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
    tile = _find_tile(tensors, number, CHANNELS, DENSE)
    sequence = read_sequence(slots, number, accepted > most_tokens)
    if sequence.runs:
        slot_start = sequence.final.to(tl.int64) * tensors.state.strides[0]
        oldest = tl.maximum(accepted, 1) - 1
        stop = sequence.first + clamp(sequence.end - sequence.first, 0, most_tokens)
        stored = _load_rows(tensors.state, oldest, oldest + WIDTH, tile, WIDTH - 1, DENSE, slot_start)
        inputs = _load_rows(tensors.x, sequence.first, stop, tile, TOKENS, DENSE)
        weights, history = _load_filter(tensors, tile, WIDTH, DENSE), _widened(stored)
        tl.debug_barrier()  # another thread may store what this one has loaded
        _walk(tensors, tile, weights, history, inputs, sequence.first, stop, slot_start, DENSE)
        for row in tl.static_range(WIDTH - 2):
            _store(_row(tensors.state, row, tile, DENSE, slot_start), history[row + 1], tile.exists)
        for token in steps(stop, sequence.end):
            _store(_row(tensors.out, token, tile, DENSE), nan(), tile.exists)
    _fill_blanks(tensors, slots, sequence, tile, DENSE)
