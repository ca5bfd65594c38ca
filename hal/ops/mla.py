"""`mla_decode` and `sparse_mla`. `hal.hookspecs` has their contracts."""

from typing import Any, NamedTuple

import torch

from hal.batch import Batch
from hal.caches import MLACache
from hal.errors import InvalidInput
from hal.ops import masks, sequences
from hal.ops.declare import Context, Options, operation, options_of
from hal.validation import (
    FLOATS,
    FP8,
    INDICES,
    Pair,
    Scale,
    check_instance,
    check_scale,
    check_shape,
    check_tensor,
    flag,
    integer,
)


class MLACall(NamedTuple):
    """A validated call of MLA in its absorbed form. Read its fields by name, as later versions add more."""

    op: str  # "mla_decode" or "sparse_mla"
    q_latent: torch.Tensor  # [T, H, Dc]: the cache's dtype. If that is quantized: bf16, fp16, fp32, or see `fp8_q`
    q_rope: torch.Tensor  # [T, H, Dr], in the same dtype
    cache: MLACache
    positions: torch.Tensor | None  # [T, k], int32 or int64, in `sparse_mla`
    batch: Batch
    scale: Scale
    causal: bool  # False in `sparse_mla`
    sinks: torch.Tensor | None  # [H]: fp32, bf16 or fp16. None in `mla_decode`
    batch_invariant: bool
    out: torch.Tensor  # [T, H, Dc], in the queries' dtype, or bf16 if that is FP8
    lse: torch.Tensor | None  # fp32 [T, H], if it was asked for
    workspace_bytes: int
    ragged: bool = False  # in `mla_decode`: a sequence may have more than T // B queries
    tree_mask: torch.Tensor | None = None  # bool [T, Q], in `mla_decode`

    @property
    def is_decode(self) -> bool:
        """Whether a sequence with more than T // B queries breaks a bound."""
        return self.positions is None and not self.ragged

    @property
    def fp8_q(self) -> bool:
        """Whether the queries are FP8. Then this is `mla_decode`, and all of the cache is FP8 with one scale."""
        return self.q_latent.dtype == FP8

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def result(self) -> Any:
        return self.out if self.lse is None else (self.out, self.lse)

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        sequences.check_values(len(self.out), self.cache, self.batch, decode=self.is_decode, positions=self.positions)

    def is_empty(self) -> bool:
        no_positions = self.positions is not None and not self.positions.numel()
        return no_positions or sequences.is_empty(self.out.shape[0], self.cache, self.batch)

    def fill_empty(self) -> None:
        sequences.fill_empty_attention(self, self.sinks)


CACHE_OPTIONS: Options = {
    "fp8": lambda call: call.cache.is_fp8 and call.cache.tile_scales is None and "an FP8 cache with one scale",
    "fp8_tiles": lambda call: (
        call.cache.is_fp8
        and call.cache.tile_scales is not None
        and not call.cache.has_exponents
        and "an FP8 cache with scales for each token"
    ),
    "fp8_exponents": lambda call: call.cache.has_exponents and "an FP8 cache whose scales are exponent bytes",
    "int8": lambda call: call.cache.is_int8 and "an int8 cache",
}
RAGGED: Options = {"ragged": lambda call: call.ragged and "more than T // B queries in a sequence"}
FP8_Q: Options = {"fp8_q": lambda call: call.fp8_q and "FP8 queries"}


@operation(
    options={
        **sequences.ATTENTION_OPTIONS,
        **CACHE_OPTIONS,
        **sequences.NONCAUSAL,
        **RAGGED,
        **FP8_Q,
        **masks.TREE_MASK,
    }
)
def mla_decode(
    ctx: Context,
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: MLACache,
    batch: Batch,
    *,
    scale: Scale,
    causal: bool = True,
    tree_mask: torch.Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | Pair | None = None,
) -> MLACall:
    """Run absorbed MLA for decodes and short chunks: `[T, H, Dc]` and `[T, H, Dr]` to `[T, H, Dc]`.

    The caller multiplies the queries by the keys' half of `kv_b_proj`, and the result by the values' half. A
    sequence may have more than T // B queries if the batch says so, in `host_q_lens` or else in `max_q_len`.

    The queries may be FP8 if all of the cache is FP8 with one scale. `scale` then includes theirs, and the result is
    bf16.
    """
    if ctx.validate:
        _check_queries(q_latent, q_rope, cache, allow_fp8=True)
        sequences.check_batch(q_latent, cache, batch)
        check_scale("scale", scale, q_latent.device)
        flag("causal", causal)
        masks.check_tree_mask(tree_mask, q_latent)
        flag("batch_invariant", batch_invariant)
        sequences.check_attention_outputs(q_latent, cache.latent_size, return_lse, out)
    scale = scale if isinstance(scale, torch.Tensor) else float(scale)
    output, lse = sequences.attention_outputs(q_latent, q_latent.shape[2], return_lse, out)
    return MLACall(
        "mla_decode",
        q_latent,
        q_rope,
        cache,
        None,
        batch,
        scale,
        causal,
        None,
        batch_invariant,
        output,
        lse,
        ctx.workspace_bytes,
        batch.q_starts is not None and batch.is_ragged(q_latent.shape[0]),
        tree_mask,
    )


@operation(options={**sequences.ATTENTION_OPTIONS, **CACHE_OPTIONS, **sequences.SINKS})
def sparse_mla(
    ctx: Context,
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: MLACache,
    positions: torch.Tensor,
    batch: Batch,
    *,
    scale: Scale,
    sinks: torch.Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | Pair | None = None,
) -> MLACall:
    """Run absorbed MLA for any batch, where each query sees only the keys at its `positions [T, k]`. -1 is skipped."""
    if ctx.validate:
        _check_queries(q_latent, q_rope, cache)
        sequences.check_batch(q_latent, cache, batch)
        check_tensor("positions", positions, INDICES, q_latent.device)
        check_shape("positions", positions, q_latent.shape[0], "k")
        check_scale("scale", scale, q_latent.device)
        flag("batch_invariant", batch_invariant)
        sequences.check_per_head("sinks", sinks, q_latent)
        sequences.check_attention_outputs(q_latent, cache.latent_size, return_lse, out)
    scale = scale if isinstance(scale, torch.Tensor) else float(scale)
    output, lse = sequences.attention_outputs(q_latent, q_latent.shape[2], return_lse, out)
    return MLACall(
        "sparse_mla",
        q_latent,
        q_rope,
        cache,
        positions,
        batch,
        scale,
        False,
        sinks,
        batch_invariant,
        output,
        lse,
        ctx.workspace_bytes,
    )


def check_queries(name: str, q: torch.Tensor, cache: MLACache, *, allow_fp8: bool = False) -> None:
    check_instance("cache", cache, MLACache)
    dtypes: tuple[torch.dtype, ...] = FLOATS if cache.is_quantized else (cache.dtype,)
    if allow_fp8 and isinstance(q, torch.Tensor) and q.dtype == FP8:
        if not cache.is_fp8 or cache.tile_scales is not None or (cache.rope_size and cache.rope.dtype != FP8):
            raise InvalidInput(f"{name} can be FP8 only if the cache's latent and rope part are FP8 with one scale")
        dtypes = (FP8,)
    check_tensor(name, q, dtypes, None)
    check_shape(name, q, "T", "H", "D")
    integer(f"the number of heads in {name}", q.shape[1], 1)


def _check_queries(q_latent: torch.Tensor, q_rope: torch.Tensor, cache: MLACache, allow_fp8: bool = False) -> None:
    check_queries("q_latent", q_latent, cache, allow_fp8=allow_fp8)
    check_shape("q_latent", q_latent, "T", "H", cache.latent_size)
    check_tensor("q_rope", q_rope, (q_latent.dtype,), q_latent.device)
    check_shape("q_rope", q_rope, *q_latent.shape[:2], cache.rope_size)
