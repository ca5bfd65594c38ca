"""Deliberately wrong kernels for `write_mla` and `write_indexer`."""

import dataclasses
from collections.abc import Callable

import torch

import hal_reference
from hal import WriteIndexerCall, WriteMLACall
from hal_conformance.harness.wrong import declarer

_wrong_mla, _wrong_indexer = declarer("write_mla"), declarer("write_indexer")


def _change_scales(
    call: WriteMLACall | WriteIndexerCall, scales: torch.Tensor | None, change: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Apply `change` to the scales of the slots that were written."""
    if scales is not None:
        slots = call.slots[call.slots >= 0]
        written = slots // call.cache.page_size, slots % call.cache.page_size
        scales[written] = change(scales[written])


@_wrong_mla
def rounds_up_by_a_logarithm(call: WriteMLACall) -> None:
    scales = call.cache.paged()[2]
    apart = call.cache if scales is None else dataclasses.replace(call.cache, latent=call.cache.latent.clone())
    hal_reference.write_mla(call)
    hal_reference.write_mla(call._replace(cache=apart, scale_format="fp32"))
    _change_scales(call, scales, lambda exact: exact.log2().ceil().exp2())


@_wrong_mla
def always_rounds_the_scale(call: WriteMLACall) -> None:
    hal_reference.write_mla(call._replace(scale_format="ue8m0"))


@_wrong_mla
def writes_scales_to_a_copy(call: WriteMLACall) -> None:
    if (scales := call.cache.tile_scales) is not None:
        call = call._replace(cache=dataclasses.replace(call.cache, scales=scales.contiguous()))
    hal_reference.write_mla(call)


@_wrong_mla
def floors_the_exponent_last(call: WriteMLACall) -> None:
    hal_reference.write_mla(call)
    if call.cache.has_exponents:
        _change_scales(call, call.cache.paged()[2], lambda bytes_: bytes_.where(bytes_ == 0, bytes_.clamp(min=114)))


@_wrong_mla
def leaves_the_eighth_byte(call: WriteMLACall) -> None:
    scales = call.cache.tile_scales if call.cache.has_exponents else None
    before = None if scales is None else scales[..., -1].clone()
    hal_reference.write_mla(call)
    if scales is not None and before is not None:
        scales[..., -1] = before


@_wrong_indexer
def takes_the_floor_of_a_latent(call: WriteIndexerCall) -> None:
    hal_reference.write_indexer(call)
    _change_scales(call, call.cache.paged()[1], lambda scales: scales.clamp(min=2**-13))


@_wrong_indexer
def stores_a_scale_for_padding(call: WriteIndexerCall) -> None:
    hal_reference.write_indexer(call)
    if (scales := call.cache.paged()[1]) is not None and (call.slots < 0).any():
        scales[-1, -1] = 1
