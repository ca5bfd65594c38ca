"""The oracle of MLA: plain attention on the keys and values that each token's latent stands for."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import hal
from hal_conformance.attention.bounds import result_dtype
from hal_conformance.attention.oracle import Answer, Head, Options, attend, exact, stored
from hal_conformance.attention.spans import Cells
from hal_conformance.mla import bounds


def absorbed(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: hal.MLACache,
    batch: hal.Batch,
    rows: Sequence[int] | None = None,
    **named: Any,
) -> Answer:
    """Return the result of `mla_decode`, or of `sparse_mla` if `positions` is given, for `rows` or for all."""
    size = q_latent.shape[2]
    if q_latent.itemsize == 1:  # not every device can index FP8
        q_latent, q_rope = q_latent.cpu(), q_rope.cpu()

    def read(cells: Cells) -> Iterator[Head]:
        k, error = bounds.dequantized(torch.cat(parts_of(cache, cells), 1), result_dtype(q_latent.dtype))
        yield Head(k, k[:, :size], error, error[:, :size]) if cache.is_quantized else Head(k, k[:, :size])

    options = Options(**{"causal": "positions" not in named, **named})
    return attend(torch.cat([q_latent, q_rope], 2), cache, batch, rows, options, read, 1, size)


def expanded(
    q: torch.Tensor,
    cache: hal.MLACache,
    weight: torch.Tensor,
    batch: hal.Batch,
    rows: Sequence[int] | None = None,
    **named: Any,
) -> Answer:
    """Return the result of `mla_prefill`, for `rows` or for all."""
    heads, nope = q.shape[1], q.shape[2] - cache.rope.shape[-1]

    def read(cells: Cells) -> Iterator[Head]:
        latents, rope = parts_of(cache, cells)
        rope_error = bounds.dequantized(rope, q.dtype).error
        for of_head in weight.chunk(heads):
            both, error = bounds.expanded(latents, exact(of_head), q.dtype, cache.is_quantized)
            k, k_error = torch.cat([both[:, :nope], rope], 1), torch.cat([error[:, :nope], rope_error], 1)
            yield Head(k, both[:, nope:], k_error, error[:, nope:])

    return attend(q, cache, batch, rows, Options(**named), read, heads, len(weight) // heads - nope)


def parts_of(cache: hal.MLACache, cells: Cells) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the dequantized latents and rope parts in those cells."""
    latent, rope, scales = stored(cache.latent, cells), stored(cache.rope, cells), cache.scales
    if scales is None:
        return latent, rope
    if isinstance(scales, torch.Tensor) and scales.dtype == torch.uint8:
        return latent * (2 ** (stored(scales, cells) - 127)).repeat_interleave(64, 1)[:, : latent.shape[1]], rope
    if isinstance(scales, torch.Tensor) and scales.ndim:
        return latent * stored(scales, cells).repeat_interleave(128, 1), rope
    scale = float(torch.as_tensor(scales, dtype=torch.float32).detach())
    return latent * scale, rope * scale if cache.rope.itemsize == 1 else rope
