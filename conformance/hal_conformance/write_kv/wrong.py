"""Deliberately wrong kernels for `write_kv`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

import hal_reference
from hal import WriteKVCall
from hal_conformance.harness.wrong import declarer

_wrong = declarer("write_kv")


def _right(call: WriteKVCall, **changes: Any) -> None:
    hal_reference.write_kv(call._replace(**changes))


def _scale_keys(call: WriteKVCall, scaled: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
    if call.cache.is_quantized:
        keys = scaled(call.k.float(), torch.as_tensor(call.cache.k_scale).reshape(-1, 1))
        call = call._replace(k=keys, v=call.v.float(), cache=dataclasses.replace(call.cache, k_scale=1.0))
    _right(call)


@_wrong
def padding_goes_to_the_last_slot(call: WriteKVCall) -> None:
    _right(call, slots=torch.where(call.slots == -1, call.cache.pages * call.cache.page_size - 1, call.slots))


@_wrong
def truncates_slots(call: WriteKVCall) -> None:
    _right(call, slots=call.slots.int())


@_wrong
def writes_to_a_copy(call: WriteKVCall) -> None:
    _right(call, cache=dataclasses.replace(call.cache, k=call.cache.k.contiguous()))


@_wrong
def writes_past_the_last_page(call: WriteKVCall) -> None:
    k, v = (pool.as_strided((len(pool) + 1, *pool.shape[1:]), pool.stride()) for pool in (call.cache.k, call.cache.v))
    _right(call, cache=dataclasses.replace(call.cache, k=k, v=v))


@_wrong
def multiplies_by_the_reciprocal(call: WriteKVCall) -> None:
    _scale_keys(call, lambda keys, scale: keys * (1 / scale))


@_wrong
def rounds_twice(call: WriteKVCall) -> None:
    _scale_keys(call, lambda keys, scale: (keys / scale).half().float())


@_wrong
def clamps_nan(call: WriteKVCall) -> None:
    _scale_keys(call, lambda keys, scale: (keys / scale).nan_to_num(448))


@_wrong
def truncates(call: WriteKVCall) -> None:
    _scale_keys(call, lambda keys, scale: (keys / scale).trunc())


@_wrong
def rounds_ties_up(call: WriteKVCall) -> None:
    _scale_keys(call, lambda keys, scale: (keys / scale + 0.5).floor())


@_wrong
def wraps_around(call: WriteKVCall) -> None:
    _scale_keys(call, lambda keys, scale: ((keys / scale).round() + 128) % 256 - 128)
