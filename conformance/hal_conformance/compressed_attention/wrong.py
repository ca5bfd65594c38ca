"""Deliberately wrong kernels for `compressed_attention`."""

import dataclasses
from typing import Any

import torch

import hal_reference
from hal import CompressedAttentionCall
from hal_conformance.harness.wrong import changed_batch, declarer

_wrong = declarer("compressed_attention")


def _run(call: CompressedAttentionCall, **changes: Any) -> None:
    hal_reference.compressed_attention(call._replace(**changes))


def _with_entries(call: CompressedAttentionCall, **changes: Any) -> None:
    """Run the call with those fields of `compressed_batch` changed, if it has one."""
    _run(call, compressed_batch=call.compressed_batch and changed_batch(call.compressed_batch, **changes))


@_wrong
def window_one_too_short(call: CompressedAttentionCall) -> None:
    _run(call, window=max(1, call.window - 1))


@_wrong
def drafts_see_each_other(call: CompressedAttentionCall) -> None:
    """Puts every query at its sequence's last position, so that it sees an entry that a later draft completes."""
    if call.compressed_batch is None:
        return _run(call)
    counts = call.batch.query_starts(len(call.q)).diff()
    owners = torch.repeat_interleave(counts)
    rows = {"kv_lens": call.batch.kv_lens[owners], "q_starts": None, "table_rows": owners, "_copies": {}}
    return _run(
        call, batch=changed_batch(call.batch, **rows), compressed_batch=changed_batch(call.compressed_batch, **rows)
    )


@_wrong
def ignores_the_list(call: CompressedAttentionCall) -> None:
    _run(call, positions=None)


@_wrong
def counts_a_repeated_entry_once(call: CompressedAttentionCall) -> None:
    if (positions := call.positions) is not None:
        positions = positions.sort().values
        positions[:, 1:].masked_fill_(positions.diff() == 0, -1)
    _run(call, positions=positions)


@_wrong
def counts_the_sink_per_split(call: CompressedAttentionCall) -> None:
    _run(call, sinks=call.sinks if call.sinks is None or call.compressed is None else call.sinks + 0.693)


@_wrong
def leaves_rope_out_of_the_value(call: CompressedAttentionCall) -> None:
    """Does so only for DeepSeek's sizes, for which it would reuse a kernel of MLA."""
    _run(call)
    if call.cache.rope_size == 64:
        call.out[..., call.cache.latent_size :] = 0


@_wrong
def one_exponent_for_128_channels(call: CompressedAttentionCall) -> None:
    cache = call.cache
    if cache.has_exponents and cache.tile_scales is not None:
        cache = dataclasses.replace(cache, scales=cache.tile_scales[..., ::2].repeat_interleave(2, -1))
    _run(call, cache=cache)


@_wrong
def takes_the_window_s_table_rows(call: CompressedAttentionCall) -> None:
    _with_entries(call, table_rows=call.batch.table_rows)


@_wrong
def clamps_pages(call: CompressedAttentionCall) -> None:
    if call.compressed is None or call.compressed_batch is None or call.compressed_batch.page_table is None:
        return _run(call)
    return _with_entries(call, page_table=call.compressed_batch.page_table.clamp(0, call.compressed.pages - 1))
