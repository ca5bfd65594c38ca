"""The record of a `chunked_prefill` or `decode` call, and its validation. `hal.hookspecs` has the contract."""

import functools
import math
from typing import Any, NamedTuple

import torch

from hal.batch import Batch
from hal.caches import KVCache
from hal.errors import InvalidInput
from hal.ops import operation
from hal.ops.arguments import (
    FLOATS,
    INT32_MAX,
    Scale,
    check_instance,
    check_outputs,
    check_scale,
    check_shape,
    check_tensor,
    flag,
    integer,
    real,
    reject,
)


class AttentionCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    op: str  # "chunked_prefill" or "decode"
    q: torch.Tensor  # [T, H, Dk]: bf16, fp16 or fp32, and the cache's dtype unless that is FP8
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

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def result(self) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        return self.out if self.lse is None else (self.out, self.lse)

    def options(self) -> dict[str, str]:
        options = {
            "unpaged": not self.cache.is_paged and "keys that are not paged",
            "table_rows": self.batch.table_rows is not None and "table_rows",
            "fp8": self.cache.is_fp8 and "an FP8 cache",
            "tensor_scale": isinstance(self.scale, torch.Tensor) and "a scale on the device",
            "noncausal": not self.causal and "causal=False",
            "window": self.window is not None and f"window={self.window}",
            "softcap": self.softcap is not None and f"softcap={self.softcap}",
            "alibi_slopes": self.alibi_slopes is not None and "alibi_slopes",
            "sinks": self.sinks is not None and "sinks",
            "lse": self.lse is not None and "return_lse=True",
            "batch_invariant": self.batch_invariant and "batch_invariant=True",
        }
        return {name: text for name, text in options.items() if text}

    def check_values(self) -> None:
        batch, cache = self.batch, self.cache
        cache.check_values()
        batch.check_values(len(self.q), cache.pages, cache.page_size)
        q_lens = batch.query_starts(len(self.q)).diff()
        if self.op == "decode" and len(batch):
            each = len(self.q) // len(batch)
            reject("q_lens", q_lens, q_lens > each, f"at most T // B = {each} in a decode", "sequence")
        if batch.page_table is None or not batch.page_table.numel():
            return
        # Only the pages that some query sees must be real: an engine may have freed those behind the window.
        table = batch.page_table[: len(batch)]
        if batch.table_rows is not None:
            table = batch.page_table[batch.table_rows.long().clamp(0, len(batch.page_table) - 1)]
        ends = torch.where(q_lens > 0, batch.kv_lens, 0)[:, None]
        starts = ends - q_lens[:, None] - (self.window or INT32_MAX) + 1
        first = torch.arange(table.shape[1], device=self.device) * cache.page_size
        wrong = (first < ends) & (first + cache.page_size > starts) & ((table < 0) | (table >= cache.pages))
        if wrong.any():
            sequence, column = wrong.nonzero()[0].tolist()
            raise InvalidInput(
                f"page_table of sequence {sequence} must name one of the cache's {cache.pages} pages, "
                f"got {int(table[sequence, column])} in column {column}"
            )

    def is_empty(self) -> bool:
        table = self.batch.page_table
        return not (len(self.q) and len(self.batch) and self.cache.pages and (table is None or table.numel()))

    def fill_empty(self) -> None:
        with torch.inference_mode():
            self.out.zero_()
            if self.lse is not None:
                self.lse.fill_(-math.inf)
                if self.sinks is not None:
                    is_query = torch.arange(len(self.q), device=self.device) < self.batch.query_starts(len(self.q))[-1]
                    self.lse.copy_(torch.where(is_query[:, None], self.sinks, self.lse))


def _validate(
    op: str, q: torch.Tensor, cache: KVCache, batch: Batch, *, return_lse: bool, out: Any, **options: Any
) -> None:
    check_tensor("q", q, FLOATS, None)
    check_instance("cache", cache, KVCache)
    check_instance("batch", batch, Batch)
    batch.check_tensors()  # again, as one may have been replaced
    check_tensor("cache", cache.k, (cache.k.dtype if cache.is_fp8 else q.dtype,), q.device)
    check_tensor("batch", batch.kv_lens, (batch.kv_lens.dtype,), q.device)
    check_shape("q", q, "T", "H", cache.k.shape[-1])
    tokens, heads, _ = q.shape
    if not heads or heads % cache.kv_heads:
        raise InvalidInput(f"q must have a multiple of the cache's {cache.kv_heads} heads, got {heads}")
    if cache.is_paged != (batch.page_table is not None):
        axes = "3 axes for a batch without" if cache.is_paged else "4 axes for a batch with"
        raise InvalidInput(f"cache must have {axes} a page_table, got shape {list(cache.k.shape)}")
    _check_queries(op, tokens, batch)
    _check_options(heads, q.device, **options)
    shapes = [((tokens, heads, cache.v.shape[-1]), q.dtype), ((tokens, heads), torch.float32)]
    check_outputs(out, shapes if flag("return_lse", return_lse) else shapes[:1], q.device)


def _check_queries(op: str, tokens: int, batch: Batch) -> None:
    if batch.q_starts is None and (tokens % len(batch) if len(batch) else tokens):
        raise InvalidInput(
            f"q must have as many tokens for each of {len(batch)} sequences, got {tokens}; pass q_starts"
        )
    if batch.host_q_lens:
        if batch.q_starts is None and set(batch.host_q_lens) != {tokens // len(batch)}:
            raise InvalidInput(f"host_q_lens must all be T / B without q_starts, got {list(batch.host_q_lens)}")
        if sum(batch.host_q_lens) > tokens:
            raise InvalidInput(f"q must have the batch's {sum(batch.host_q_lens)} tokens or more, got {tokens}")
        if op == "decode" and max(batch.host_q_lens) > tokens // len(batch):
            raise InvalidInput(
                f"batch must have T // B = {tokens // len(batch)} queries per sequence in a decode, "
                f"got {max(batch.host_q_lens)}; use chunked_prefill"
            )


def _check_options(
    heads: int,
    device: torch.device,
    *,
    scale: Scale | None,
    causal: bool = True,
    window: int | None,
    softcap: float | None,
    batch_invariant: bool,
    **per_head: torch.Tensor | None,
) -> None:
    if scale is not None:
        check_scale("scale", scale, device)
    flag("causal", causal)
    flag("batch_invariant", batch_invariant)
    if window is not None:
        integer("window", window, 1, math.inf)
    if softcap is not None and real("softcap", softcap) < 0:
        raise InvalidInput(f"softcap must be at least 0, got {softcap}")
    for name, values in per_head.items():
        if values is not None:
            check_tensor(name, values, FLOATS, device)
            check_shape(name, values, heads)


def _assemble(
    op: str,
    q: torch.Tensor,
    cache: KVCache,
    batch: Batch,
    *,
    scale: Scale | None,
    causal: bool = True,
    window: int | None,
    softcap: float | None,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    batch_invariant: bool,
    return_lse: bool,
    out: Any,
    workspace_bytes: int,
) -> AttentionCall:
    tokens, heads, size = q.shape
    if out is None:
        out = q.new_empty(tokens, heads, cache.v.shape[-1])
        lse = q.new_empty(tokens, heads, dtype=torch.float32) if return_lse else None
    else:
        out, lse = out if return_lse else (out, None)
    if not isinstance(scale, torch.Tensor):
        scale = size**-0.5 if scale is None else float(scale)
    window = None if window is None else min(int(window), INT32_MAX)
    options = causal, window, float(softcap) if softcap else None, alibi_slopes, sinks, batch_invariant
    return AttentionCall(op, q, cache, batch, scale, *options, out, lse, workspace_bytes)


OPTIONS = (
    "unpaged",
    "table_rows",
    "fp8",
    "tensor_scale",
    "noncausal",
    "window",
    "softcap",
    "alibi_slopes",
    "sinks",
    "lse",
)
CHUNKED_PREFILL, DECODE = (
    operation(op, OPTIONS, functools.partial(_validate, op), functools.partial(_assemble, op))
    for op in ("chunked_prefill", "decode")
)
