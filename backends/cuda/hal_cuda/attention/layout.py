"""What the launches of an attention operation share, for all calls that differ only in sizes."""

import math
from collections.abc import Sequence
from typing import Any

from hal_cuda import platform
from hal_cuda.attention.params import AttentionParams, Traits
from hal_cuda.common.arguments import field, vector_of
from hal_cuda.compile.binding import Binder

SCRATCH = ("partials", "records", "work_queue")
"""The scratch buffers: partial results in fp32, the records that say how to combine them, and the work tiles."""

NAN_KEY = "nan_key"
"""One more, for Triton's split-KV kernel: the key that stands in for one in a missing page."""


class Layout:
    def __init__(
        self,
        call: Any,
        params: AttentionParams,
        traits: Traits,
        binder: Binder | None = None,
        buffers: Sequence[str] = (),
    ) -> None:
        """`buffers` names more scratch buffers for a new `binder`."""
        self.params, self.traits, self.dtype = params, traits, call.out.dtype
        self.gpu, self.workspace_bytes = platform.gpu(call.device), call.workspace_bytes
        self.prefix_lens = vector_of(field(call, "batch.prefix_lens"))
        self.binder = binder or Binder(call.device, (params, self.prefix_lens), (*SCRATCH, NAN_KEY, *buffers))
        self.kv_heads, self.group = int(params.kv_heads), int(params.group.value)
        self.partial_bytes = 4 * traits.partial_width  # of one row's partial result
        # Whether the cache's `k_scale` and `v_scale` apply.
        self.scaled = traits.fp8 and not (params.tile_scales or traits.listed_latent)
        self.is_ragged = bool(params.batch.q_starts.kind)


def count_splits(most: int, sequences: int) -> int:
    """Return the number of KV splits for a batch, at most `most`.

    Sequences of equal length are split least if their number and that of the splits divide one another. That is worth
    leaving a tenth of the CTAs out, as the rest still saturate the memory.
    """
    most = max(most, 1)
    for splits in range(most, math.ceil(0.9 * most) - 1, -1):
        if max(splits, sequences) % min(splits, sequences) == 0:
            return splits
    return most
