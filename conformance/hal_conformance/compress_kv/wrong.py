"""Deliberately wrong kernels for `compress_kv`."""

from typing import Any

import torch

import hal
import hal_reference
from hal import CompressKVCall
from hal_conformance.harness.wrong import changed_batch, declarer

_wrong = declarer("compress_kv")


def _run(call: CompressKVCall, **changes: Any) -> None:
    hal_reference.compress_kv(call._replace(**changes))


def _positions(call: CompressKVCall) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's sequence and position."""
    starts = call.batch.query_starts(len(call.kv))
    owners = torch.repeat_interleave(starts.diff())
    return owners, (call.batch.kv_lens - starts[1:])[owners] + torch.arange(len(owners))


@_wrong
def pools_zeros_before_entry_0(call: CompressKVCall) -> None:
    _run(call)
    for row in (_positions(call)[1] == call.ratio - 1).nonzero()[:, 0].tolist() if call.overlap else ():
        logits = call.gates[row + 1 - call.ratio : row + 1] + (0 if call.bias is None else call.bias)
        total = logits[:, call.out.shape[1] :].exp().sum(0)
        call.out[row] *= total / (total + call.ratio)


@_wrong
def swaps_the_halves(call: CompressKVCall) -> None:
    def swapped(rows: torch.Tensor) -> torch.Tensor:
        return rows.roll(call.out.shape[1], -1)

    history = hal.KVCache(swapped(call.history.k), swapped(call.history.v))
    bias = None if call.bias is None else swapped(call.bias)
    _run(call, kv=swapped(call.kv), gates=swapped(call.gates), bias=bias, history=history)


@_wrong
def takes_the_bias_by_row(call: CompressKVCall) -> None:
    """Counts a token's place in its group from the step's first token."""
    _run(call, bias=None if call.bias is None else call.bias.roll(int(_positions(call)[1][0]), 0))


@_wrong
def stores_before_it_reads(call: CompressKVCall) -> None:
    """Puts the new tokens into a copy of the history first, where in a ring they replace some that it needs."""
    history, (owners, positions) = hal.KVCache(call.history.k.clone(), call.history.v.clone()), _positions(call)
    assert call.batch.page_table is not None
    slots = call.batch.page_table[owners, positions // history.page_size], positions % history.page_size
    history.k[slots], history.v[slots] = call.kv[:, None], call.gates[:, None]
    _run(call, history=history)


@_wrong
def completes_only_at_a_step_s_end(call: CompressKVCall) -> None:
    """Takes any step of up to `ratio` tokens for a plain decode."""
    _run(call)
    owners, positions = _positions(call)
    is_short = call.batch.query_starts(len(call.kv)).diff()[owners] <= call.ratio
    call.out[: len(owners)][is_short & (positions + 1 < call.batch.kv_lens[owners])] = 0


@_wrong
def leaves_padding_unwritten(call: CompressKVCall) -> None:
    tokens = len(_positions(call)[0])
    _run(call, kv=call.kv[:tokens], gates=call.gates[:tokens], out=call.out[:tokens])


@_wrong
def clamps_pages(call: CompressKVCall) -> None:
    table = call.batch.page_table
    _run(
        call,
        batch=changed_batch(call.batch, page_table=None if table is None else table.clamp(0, call.history.pages - 1)),
    )
