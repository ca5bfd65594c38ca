"""`chunked_prefill` and `decode`. `hal.hookspecs` has their contracts."""

import math
from typing import Any, NamedTuple

import torch

from hal.batch import Batch
from hal.caches import KVCache
from hal.errors import InvalidInput
from hal.ops import masks, sequences
from hal.ops.declare import Context, Options, operation, options_of
from hal.validation import (
    FLOATS,
    INT32_MAX,
    Pair,
    Scale,
    check_instance,
    check_scale,
    check_shape,
    check_tensor,
    flag,
    integer,
    real,
)


class AttentionCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    op: str  # "chunked_prefill" or "decode"
    q: torch.Tensor  # [T, H, Dk]: bf16, fp16 or fp32, and the cache's dtype unless that is quantized
    cache: KVCache
    batch: Batch
    scale: Scale
    causal: bool
    window: int | None
    softcap: float | None  # above 0
    alibi_slopes: torch.Tensor | None  # [H]: fp32, bf16 or fp16
    sinks: torch.Tensor | None  # [H]: likewise
    batch_invariant: bool
    out: torch.Tensor  # [T, H, Dv], in q's dtype
    lse: torch.Tensor | None  # fp32 [T, H], if it was asked for
    workspace_bytes: int
    key_ranges: torch.Tensor | None = None  # [T, 2]: int32 or int64
    tree_mask: torch.Tensor | None = None  # bool [T, Q]

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def result(self) -> Any:
        return self.out if self.lse is None else (self.out, self.lse)

    @property
    def is_decode(self) -> bool:
        """Whether a sequence with more than T // B queries breaks a bound."""
        return self.op == "decode"

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        sequences.check_values(
            len(self.q), self.cache, self.batch, decode=self.is_decode, window=self.window, key_ranges=self.key_ranges
        )

    def is_empty(self) -> bool:
        return sequences.is_empty(self.q.shape[0], self.cache, self.batch)

    def fill_empty(self) -> None:
        sequences.fill_empty_attention(self, self.sinks)


OPTIONS: Options = {
    **sequences.ATTENTION_OPTIONS,
    **sequences.NONCAUSAL,
    **sequences.SINKS,
    **masks.KEY_RANGES,
    **masks.TREE_MASK,
    "fp8": lambda call: call.cache.is_fp8 and "an FP8 cache",
    "int8": lambda call: call.cache.is_int8 and "an int8 cache",
    "window": lambda call: call.window is not None and f"window={call.window}",
    "softcap": lambda call: call.softcap is not None and f"softcap={call.softcap}",
    "alibi_slopes": lambda call: call.alibi_slopes is not None and "alibi_slopes",
}


@operation(options=OPTIONS)
def chunked_prefill(
    ctx: Context,
    q: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    *,
    scale: Scale | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    key_ranges: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | Pair | None = None,
) -> AttentionCall:
    """Attend for any mix of prompt chunks and decodes: `[T, H, Dk]` to `[T, H, Dv]`, or to that and the LSE.

    Args:
        scale: Multiplies the scores. By default `Dk ** -0.5`.
        causal: A query sees the keys up to its own. The queries are the last tokens of their sequence.
        window: A query sees only this many keys, its own included. If not causal, it sees as many to its right.
        softcap: Scores become `softcap * tanh(s / softcap)`. 0 is off.
        alibi_slopes: `[H]`. Adds `-slope * abs(key's position - query's position)`.
        sinks: `[H]`. One more logit in each softmax, with a value of zero.
        key_ranges: `[T, 2]`. A query sees only the keys at the positions from its start to before its end.
        tree_mask: Bool `[T, Q]`. A query sees the i-th new key of its sequence, for i < Q, only if column i is true.
        batch_invariant: A token's bits depend neither on the batch nor on how its prompt is cut. This costs speed.
        return_lse: Also return fp32 `[T, H]`: the natural log of the softmax's denominator, sink included.
    """
    return _attention(
        ctx, "chunked_prefill", q, cache, batch, scale, causal, window, softcap, alibi_slopes, sinks, key_ranges,
        tree_mask, batch_invariant, return_lse, out,
    )  # fmt: skip


@operation(options=OPTIONS)
def decode(
    ctx: Context,
    q: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    *,
    scale: Scale | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    key_ranges: torch.Tensor | None = None,
    tree_mask: torch.Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | Pair | None = None,
) -> AttentionCall:
    """Attend causally, as `chunked_prefill` does, for a batch whose sequences have T // B queries each."""
    return _attention(
        ctx, "decode", q, cache, batch, scale, True, window, softcap, alibi_slopes, sinks, key_ranges,
        tree_mask, batch_invariant, return_lse, out,
    )  # fmt: skip


def _attention(
    ctx: Context,
    op: str,
    q: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    scale: Scale | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    key_ranges: torch.Tensor | None,
    tree_mask: torch.Tensor | None,
    batch_invariant: bool,
    return_lse: bool,
    out: Any,
) -> AttentionCall:
    if ctx.validate:
        _check_queries(q, cache)
        sequences.check_batch(q, cache, batch, decode=op == "decode")
        if scale is not None:
            check_scale("scale", scale, q.device)
        flag("causal", causal)
        flag("batch_invariant", batch_invariant)
        if window is not None:
            integer("window", window, 1, math.inf)
        if softcap is not None and real("softcap", softcap) < 0:
            raise InvalidInput(f"softcap must be at least 0, got {softcap}")
        sequences.check_per_head("alibi_slopes", alibi_slopes, q)
        sequences.check_per_head("sinks", sinks, q)
        masks.check_key_ranges(key_ranges, q)
        masks.check_tree_mask(tree_mask, q, window, alibi_slopes)
        sequences.check_attention_outputs(q, cache.v.shape[-1], return_lse, out)
    if scale is None:
        scale = q.shape[2] ** -0.5
    elif not isinstance(scale, torch.Tensor):
        scale = float(scale)
    window = None if window is None else min(int(window), INT32_MAX)
    softcap = float(softcap) if softcap else None
    out, lse = sequences.attention_outputs(q, cache.v.shape[-1], return_lse, out)
    return AttentionCall(
        op, q, cache, batch, scale, causal, window, softcap, alibi_slopes, sinks, batch_invariant, out, lse,
        ctx.workspace_bytes, key_ranges, tree_mask,
    )  # fmt: skip


def _check_queries(q: torch.Tensor, cache: KVCache) -> None:
    check_tensor("q", q, FLOATS, None)
    check_instance("cache", cache, KVCache)
    check_tensor("cache", cache.k, (cache.k.dtype if cache.is_quantized else q.dtype,), q.device)
    check_shape("q", q, "T", "H", cache.k.shape[-1])
    heads = q.shape[1]
    if not heads or heads % cache.kv_heads:
        raise InvalidInput(f"q must have a multiple of the cache's {cache.kv_heads} heads, got {heads}")
