"""Finds the rows of sequences that break a bound on the device, which the contract wants filled with NaN.

The vendor's kernels check no length and no page number. So each function here also returns indices that are safe to
follow. Nothing syncs, and the device does no search, sort or scan of integers, which would run on the slow AI CPU.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

import hal
from hal import UNSHARDED
from hal_npu import host, platform, uploads


class Rows(NamedTuple):
    """The rows whose results are overwritten. Each field is bool `[T]`. Where several are true, the last one wins."""

    is_empty: torch.Tensor | None  # the row sees no key
    is_padding: torch.Tensor | None
    is_broken: torch.Tensor


def against_host(call: host.Call, window: int | None = None, causal: bool = True) -> tuple[torch.Tensor, Rows]:
    """Return a safe page table and the rows to overwrite, for a kernel that takes its lengths from the host.

    The host's lists fit the call, so a sequence is broken only if the device holds other values, or if a query sees
    a page that does not exist. One clamp finds both: all of a sequence's values are put in one row, and the host
    gives the range that each must lie in.

    The clamped rows serve as the table, which begins at the first page in the window. The kernel reads no entry past a
    sequence's keys, so those entries, and the lengths that follow them, may stay as they are.
    """
    batch, cache = call.batch, call.cache
    columns = {"kv_lens": batch.kv_lens, "kv_starts": batch.kv_starts, "table_rows": batch.table_rows}
    if batch.q_starts is not None:
        columns |= {"q_firsts": batch.q_starts, "q_ends": batch.q_starts[1:]}
    given = {name: column[: len(batch), None] for name, column in columns.items() if column is not None}
    table = [_pages_in_window(call, window)] if cache.is_paged else []
    values = torch.cat([*table, *given.values()], 1)

    rows = 0 if batch.page_table is None else len(batch.page_table)
    layout = _Layout(
        values.dtype, values.shape[1] - len(given), tuple(given), rows, cache.pages, cache.page_size, window
    )
    lowest, highest, sequence_of_row, index, sees_no_key = uploads.upload(call, _expectations, layout, causal)
    is_empty = sees_no_key if _may_have_empty_rows(call) else None
    safe = values.clamp(lowest, highest)
    broken = (safe != values).any(1)
    if batch.q_starts is None:
        return safe.int(), Rows(is_empty, None, broken[:, None].expand(-1, len(call.out) // len(batch)).flatten())
    is_padding = index >= batch.q_starts[-1]
    is_broken = broken.index_select(0, sequence_of_row).masked_fill_(is_padding, False) | _is_unordered(batch.q_starts)
    return safe.int(), Rows(is_empty, is_padding, is_broken)


def _may_have_empty_rows(call: host.Call) -> bool:
    lengths = host.Source.of(call).read()
    pairs = zip(lengths.q_lens, lengths.keys, strict=True)
    return platform.is_capturing() or lengths.padding > 0 or any(keys < queries for queries, keys in pairs)


class _Layout(NamedTuple):
    """The layout of the rows that `against_host` clamps: all that their ranges depend on, besides the lengths."""

    dtype: torch.dtype
    width: int  # the columns that hold pages
    columns: tuple[str, ...]  # the names of the columns that follow
    table_rows: int
    pages: int
    page_size: int
    window: int | None


def _expectations(lengths: host.Lengths, layout: _Layout, causal: bool) -> list[torch.Tensor]:
    """Return each value's allowed range, and for each query row its sequence, its index and whether it sees no key."""
    q_lens, kv_lens, keys, kv_starts = torch.tensor(lengths[1:])
    q_ends, limits = q_lens.cumsum(0), torch.iinfo(layout.dtype)
    counts = (keys + layout.page_size - 1) // layout.page_size - first_pages(lengths, layout.window, layout.page_size)
    is_unseen = torch.arange(layout.width) >= counts[:, None]
    lowest, highest = torch.empty(2, len(keys), layout.width + len(layout.columns), dtype=layout.dtype)
    lowest[:, : layout.width].fill_(0).masked_fill_(is_unseen, limits.min)
    highest[:, : layout.width].fill_(min(layout.pages - 1, limits.max)).masked_fill_(is_unseen, limits.max)
    has_keys = keys > 0
    ranges = {
        "kv_lens": (kv_lens.where(kv_lens > 0, limits.min), kv_lens),  # a length below 0 counts as 0
        "kv_starts": (kv_starts.where(has_keys, limits.min), kv_starts.where(has_keys, limits.max)),
        "table_rows": (torch.where(has_keys, 0, limits.min), torch.where(has_keys, layout.table_rows - 1, limits.max)),
        "q_firsts": (q_ends - q_lens, q_ends - q_lens),
        "q_ends": (q_ends, q_ends),
    }
    for column, name in enumerate(layout.columns, layout.width):
        lowest[:, column], highest[:, column] = ranges[name]

    # The host's padding goes to the last sequence, which is broken if the device has queries in those rows.
    index = torch.arange(lengths.tokens)
    sequence_of_row = torch.searchsorted(q_ends, index, right=True).clamp(max=len(keys) - 1)
    window_right = 0 if causal else lengths.tokens if layout.window is None else layout.window - 1
    last_seen = (keys - q_ends)[sequence_of_row] + index + window_right
    is_empty = (last_seen < 0) | ~has_keys[sequence_of_row] | (index >= q_ends[-1])
    return [lowest, highest, sequence_of_row.int(), index.int(), is_empty]


def _pages_in_window(call: host.Call, window: int | None) -> torch.Tensor:
    """Return the columns of the table that the call may need, with one row for each sequence."""
    table, most = _own_rows(call.batch), longest(call)
    width, count = (width_in_window(call, own, most) for own in (None, window))
    if window is None or most <= window:  # no page lies behind the window
        return table[:, :width]
    return table.gather(1, *uploads.upload(call, _window_columns, window, call.cache.page_size, count, width))


def longest(call: host.Call) -> int:
    """Return the most keys of a sequence: in this call, or in any replay of it."""
    return call.batch.most_keys(call.cache) if platform.is_capturing() else max(host.Source.of(call).read().keys)


def width_in_window(call: host.Call, window: int | None, keys: int) -> int:
    """Return how many pages the queries of a sequence with at most that many keys can see, and at least 1."""
    size = call.cache.page_size
    width = max(-(-keys // size), 1)
    return width if window is None else min(width, -(-(window + host.Source.of(call).most_queries) // size) + 1)


def _window_columns(lengths: host.Lengths, window: int, page_size: int, count: int, width: int) -> list[torch.Tensor]:
    return [(first_pages(lengths, window, page_size)[:, None] + torch.arange(count)).clamp(max=width - 1)]


def first_pages(lengths: host.Lengths, window: int | None, page_size: int) -> torch.Tensor:
    """Return each sequence's first page in the window."""
    return torch.tensor(lengths.keys_before_window(window)) // page_size


class OnDevice(NamedTuple):
    """A batch for the kernels that read their lengths on the device.

    With `q_starts` there is one more sequence, which has no keys. It owns the padding, or all rows if `q_starts` is
    out of order. A broken sequence has no keys either.
    """

    table_or_starts: torch.Tensor  # the page table, or the starts of keys that are not paged
    q_ends: torch.Tensor  # int32 running totals, which end at T
    kv_lens: torch.Tensor  # int32, on this rank
    sequence_of_row: torch.Tensor  # each row's sequence
    is_broken: torch.Tensor  # for each sequence
    is_missing: torch.Tensor | None  # for each entry of the table: it names no page


def on_device(call: hal.MLACall | hal.IndexerTopkCall, reads_all_keys: bool) -> OnDevice:
    """Return the batch within its bounds. A missing page breaks a sequence only if the kernel `reads_all_keys`."""
    batch, cache, tokens = call.batch, call.cache, len(call.out)
    shard, is_missing = batch.shard or UNSHARDED, None
    keys = shard.local_lengths(batch.kv_lens) if batch.is_sharded else batch.kv_lens.clamp(min=0)
    broken = keys > min(batch.most_keys(cache), torch.iinfo(keys.dtype).max)
    if batch.kv_starts is not None:
        starts = batch.kv_starts[: len(batch)]
        table_or_starts = starts.clamp(0, cache.pages)
        broken |= keys > (cache.pages - table_or_starts).masked_fill_(starts < 0, 0)
    else:
        assert batch.page_table is not None
        table = _own_rows(batch)
        table_or_starts = table.clamp(0, cache.pages - 1)
        is_missing = table_or_starts != table
        if batch.table_rows is not None:
            broken |= (batch.table_rows.clamp(0, len(batch.page_table) - 1) != batch.table_rows) & (keys > 0)
        if reads_all_keys:
            first_keys = torch.arange(0, batch.reach(cache), cache.page_size, device=call.device)
            broken |= (is_missing & (first_keys < keys[:, None])).any(1)

    if batch.q_starts is None:
        each = tokens // len(batch)
        q_ends = torch.arange(each, tokens + 1, each, dtype=torch.int32, device=call.device)
    else:
        broken |= batch.q_starts[1:] > tokens
        if batch.is_sharded and batch.max_q_len is not None:  # only the causal mask of a shard relies on it
            broken |= batch.q_starts[1:] - batch.q_starts[:-1] > batch.max_q_len
        is_unordered = _is_unordered(batch.q_starts)
        q_ends = pad(batch.q_starts[1:].clamp(max=tokens).masked_fill_(is_unordered, 0).int(), (0, 1), value=tokens)
        table_or_starts = pad(table_or_starts, (0, 0, 0, 1) if cache.is_paged else (0, 1))
        keys, broken = pad(keys, (0, 1)), torch.cat([broken, is_unordered])
    sequence_of_row = (torch.arange(tokens, dtype=torch.int32, device=call.device)[:, None] >= q_ends).sum(
        1, dtype=torch.int32
    )
    return OnDevice(
        table_or_starts.int().contiguous(),
        q_ends,
        keys.masked_fill(broken, 0).int(),
        sequence_of_row,
        broken,
        is_missing,
    )


def sparse_rows(layout: OnDevice, positions: torch.Tensor, is_valid: torch.Tensor, page_size: int) -> torch.Tensor:
    """Return bool `[T]`: the rows of broken sequences, and those with a valid position in a page that is missing."""
    is_broken = layout.is_broken.index_select(0, layout.sequence_of_row)
    if layout.is_missing is None:
        return is_broken
    is_missing = layout.is_missing.index_select(0, layout.sequence_of_row.clamp(max=len(layout.is_missing) - 1))
    columns = (positions // page_size).clamp_(0, is_missing.shape[1] - 1)
    is_missing = is_missing.view(torch.uint8).gather(1, columns.long())  # bools would be gathered on the AI CPU
    return is_broken | (is_missing.view(torch.bool) & is_valid).any(1)


def _own_rows(batch: hal.Batch) -> torch.Tensor:
    """Return each sequence's row of the table, or the nearest row if it does not exist."""
    assert batch.page_table is not None
    if batch.table_rows is None:
        return batch.page_table[: len(batch)]
    return batch.page_table.index_select(0, batch.table_rows.clamp(0, len(batch.page_table) - 1))


def _is_unordered(q_starts: torch.Tensor) -> torch.Tensor:
    """Return bool `[1]`: whether `q_starts` does not ascend from 0."""
    faults = q_starts.new_empty(len(q_starts), dtype=torch.bool)
    torch.ne(q_starts[:1], 0, out=faults[:1])
    torch.lt(q_starts[1:], q_starts[:-1], out=faults[1:])
    return faults.any(0, keepdim=True)
