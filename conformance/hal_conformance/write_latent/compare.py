"""Compares a kernel's results of `write_mla` or `write_indexer` with the reference's."""

import torch

import hal
from hal_conformance.harness import agreement
from hal_conformance.harness.problem import Tensors


def write_mla(call: hal.WriteMLACall, got: Tensors, expected: Tensors) -> None:
    _compare(call, "cache.latent", call.latent, got, expected)


def write_indexer(call: hal.WriteIndexerCall, got: Tensors, expected: Tensors) -> None:
    _compare(call, "cache.keys", call.keys, got, expected)


def _compare(
    call: hal.WriteMLACall | hal.WriteIndexerCall, quantized: str, rows: torch.Tensor, got: Tensors, expected: Tensors
) -> None:
    """Require equal caches, except in tiles with a value that is not finite: their scale and values are unspecified.

    `rows` are the new values for the result named `quantized`.
    """
    ignored = {}
    if (scales := got.get("cache.scales")) is not None:
        slots = call.slots.cpu().long()
        not_finite = torch.zeros(scales.shape, dtype=torch.bool)
        by_slot = not_finite.view(call.cache.pages * call.cache.page_size, -1)
        if scales.dtype == torch.uint8:  # some of its bytes are padding
            by_slot = by_slot[:, : rows.shape[1] // hal.EXPONENT_TILE]
        tiles = rows[: len(slots)].cpu().unflatten(1, (by_slot.shape[1], -1))
        by_slot[slots[slots >= 0]] = ~tiles[slots >= 0].isfinite().all(2)
        channels = by_slot.repeat_interleave(tiles.shape[2], 1).view(got[quantized].shape)
        ignored = {"cache.scales": not_finite, quantized: channels}
    for name in got:
        agreement.expect_equal(name, got[name], expected[name], ignored.get(name))
