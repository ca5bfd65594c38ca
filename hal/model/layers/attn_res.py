"""Kimi's attention residuals."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from hal.model.fields import Dtype
from hal.model.layers.base import Arguments, Layer, Sampler, checked_fields, samplers_of
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving


class AttnRes(NamedTuple):
    """Kimi's attention residuals, over `blocks` blocks of `block_size` layers each."""

    blocks: int
    block_size: int
    eps: float

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        return self._replace(**checked_fields(name, self, dtype))

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        return samplers_of(self, attn_res)


def attn_res(layer: AttnRes, meta: MetaInputs) -> Arguments:
    tokens, size, num_blocks = meta.tokens(), meta.spec.hidden_size, meta.choose("num_blocks", range(layer.blocks + 1))
    weights = meta.choose("dtype of the weights", [meta.spec.dtype, torch.float32])
    return {
        "prefix": meta.tensor("prefix", tokens, size),
        "delta": meta.maybe("delta", meta.tensor("delta", tokens, size)),
        "blocks": meta.tensor("blocks", tokens, layer.blocks, size),
        "norm_weight": meta.tensor("norm_weight", size, dtype=weights),
        "qk_weight": meta.tensor("qk_weight", size, dtype=weights),
        "output_norm_weight": meta.maybe("output_norm_weight", meta.tensor("output_norm_weight", size, dtype=weights)),
        "num_blocks": num_blocks,
        "block_write_idx": num_blocks if meta.either("write") and num_blocks < layer.blocks else -1,
        "eps": layer.eps,
        "output_norm_eps": layer.eps,
        "batch_invariant": meta.either("batch_invariant"),
        "out": meta.out(tokens, size),
    }
