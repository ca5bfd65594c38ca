"""The kernel that lists the rows of `compressed_attention`'s queries. `attention.compressed` says why.

A program takes one query. It lists the window, and then the entries that the query sees, leaving no gaps. If the
sequence breaks a bound, or a row is not in its cache, the list gets an impossible length, which marks the query.

An entry takes three dependent loads: its position, its page number, and its exponent bytes. The kernel is bound by
their latency, so each step looks up a part of the window and a part of the entries side by side.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_cuda.attention.find_rows import find, rows_of
from hal_cuda.common import sequences
from hal_cuda.common.arguments import Vector
from hal_cuda.common.triton_language import await_previous_kernel, divide, read_index, steps
from hal_cuda.common.triton_sequences import inspect, query_start, sequence_of, starts_ascend


class Words(NamedTuple):
    """The list's three int64 words for each of a step's keys."""

    is_there: tl.tensor  # whether the key is wanted and is in the cache. If not, its words mean nothing
    latent: tl.tensor  # an address
    rope: tl.tensor  # an address
    exponents: tl.tensor  # the row's 8 exponent bytes, if it is FP8


@triton.jit
def _load_exponents(first: tl.tensor, stride: tl.tensor, mask: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    """Return each row's 8 exponent bytes as one int64."""
    if DENSE:
        words = tl.load(first.to(tl.pointer_type(tl.int64)), mask=mask, other=0)
    else:
        words = tl.zeros(first.shape, tl.int64)
        for index in tl.static_range(8):
            words |= tl.load(first + index * stride, mask=mask, other=0).to(tl.int64) << 8 * index
    return words


@triton.jit
def _read(source: tl.tuple, found: tl.tuple, DENSE: tl.constexpr) -> Words:
    pages, places, is_there = found
    latent, rope = rows_of(source.latent, pages, places).to(tl.int64), rows_of(source.rope, pages, places).to(tl.int64)
    exponents = rope * 0
    if len(source.exponents) > 0:
        exponents = _load_exponents(rows_of(source.exponents, pages, places), source.exponents.channel, is_there, DENSE)
    return Words(is_there, latent, rope, exponents)


@triton.jit
def _store(words: tl.tuple, wanted: tl.tensor, own_list: tl.tuple, columns: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Put the words into those columns of the list. Return which of the `wanted` keys cannot be listed."""
    start, width = own_list
    is_listed = words.is_there & (columns < width)
    tl.store(start + columns, words.latent, mask=is_listed)
    tl.store(start + width + columns, words.rope, mask=is_listed)
    if FP8:
        tl.store(start + width + width + columns, words.exponents, mask=is_listed)
    return wanted & ~is_listed


@triton.jit
def _selected(entries: tl.tuple, token: tl.tensor, step: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Return the entries of one step: the next `STEP` positions, and -1 after the last. Without positions, count up."""
    table, index = entries.positions, tl.arange(0, STEP) + step * STEP
    positions = Vector(table.address + token.to(tl.int64) * table.row, table.column, entries.kind)
    return read_index(positions, index, index < entries.k, tl.where(entries.kind == 0, index, -1))


@triton.jit
def list_rows(
    recent: tl.tuple,
    window: tl.tensor,
    entries: tl.tuple,
    lists: tl.tuple,
    first_token: tl.tensor,
    width: tl.tensor,
    WINDOW_STEP: tl.constexpr,
    STEP: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Fill `lists` for the queries from `first_token` on, one for each program. A list holds up to `width` rows."""
    await_previous_kernel(OVERLAP)
    FP8: tl.constexpr = len(recent.exponents) > 0
    batch, query = recent.batch, tl.program_id(0)
    token = first_token + query
    if len(entries) > 0:
        keys = _selected(entries, token, 0, STEP)
    in_order, b = starts_ascend(batch), sequence_of(batch, token)
    q_start, q_len, kv_len, _, broken = inspect(batch, b)
    end = tl.where(in_order & (b < batch.size), tl.maximum(kv_len - q_len + token - q_start + 1, 0), 0)

    own_list, tokens = (lists.words + query.to(tl.int64) * width * (2 + FP8), width), tl.minimum(end, window)
    length, count = tokens, tl.cdiv(tokens, WINDOW_STEP)
    lost_tokens, lost_entries = tl.zeros((WINDOW_STEP,), tl.int1), tl.zeros((STEP,), tl.int1)
    if len(entries) > 0:
        complete = divide(end, entries.ratio)
        count = tl.maximum(count, tl.cdiv(tl.where(entries.kind == 0, complete, entries.k), STEP))
    for step in steps(0, count):
        columns = step * WINDOW_STEP + tl.arange(0, WINDOW_STEP)
        in_window = find(recent, b, end - tokens + columns, columns < tokens)
        if len(entries) > 0:
            is_seen = (keys >= 0) & (keys < complete)
            seen = _read(entries.cache, find(entries.cache, b, keys, is_seen), DENSE)
        words = _read(recent, in_window, DENSE)
        if len(entries) > 0:
            keys, counted = _selected(entries, token, step + 1, STEP), tl.cumsum(is_seen.to(tl.int32))
            lost_entries |= _store(seen, is_seen, own_list, length + counted - 1, FP8)
            length += tl.max(counted)
        lost_tokens |= _store(words, columns < tokens, own_list, columns, FP8)
    is_lost = broken | ~in_order | (tl.max(lost_tokens.to(tl.int32)) + tl.max(lost_entries.to(tl.int32)) > 0)
    tl.store(lists.kv_lens + query, tl.where(is_lost, sequences.UNBOUNDED, length))

    # A row of the padding is a sequence without a query.
    queries = tl.where(in_order, query_start(batch, batch.size), batch.tokens) - first_token
    tl.store(lists.q_starts + query + 1, tl.minimum(query + 1, tl.maximum(queries, 0)))
    if query == 0:
        tl.store(lists.q_starts, 0)
