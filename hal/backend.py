"""The object that an engine calls. Each method validates, allocates and dispatches, the same way for all backends."""

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from hal import caches, checking, graphs, tracing
from hal.batch import Batch
from hal.caches import IndexerCache, KVCache, MLACache
from hal.choice import Explanation
from hal.declarations import Kernel, Platform
from hal.dispatch import Dispatcher
from hal.errors import InvalidInput
from hal.graphs import Graph, Recording
from hal.model.spec import ModelSpec
from hal.ops import (
    attention,
    attn_res,
    candidates,
    indexer,
    merge_attention,
    mla,
    mla_prefill,
    recurrent_kda,
    topk,
    write_kv,
    write_latent,
)
from hal.ops.arguments import Scale
from hal.ops.catalogue import OPERATIONS
from hal.ops.merge_attention import Parts
from hal.ops.topk import Order
from hal.ops.write_latent import ScaleFormat
from hal.settings import Settings
from hal.shard import Shard
from hal.warmup import watch
from hal.warmup.records import WarmupReport
from hal.warmup.run import Hook, Warmer

Pair = tuple[torch.Tensor, torch.Tensor]

is_checking = checking.active.get


class Backend:
    """The operations on one kind of hardware. Get one from `hal.get_backend`.

    Every operation takes `out=` for its result, and `kernel=`: a kernel that then runs or raises `hal.Unsupported`.
    """

    def __init__(
        self,
        platform: Platform,
        device: torch.device,
        kernels: Sequence[Kernel],
        reference: Sequence[Kernel],
        settings: Settings,
        warmups: Sequence[Hook] = (),
    ) -> None:
        self.name = platform.name
        self.platform = platform
        self.device = device  # where to allocate for it; a call runs wherever its tensors are
        self.kernels = kernels
        self._settings = settings
        self._dispatcher = Dispatcher(platform, kernels, reference, settings)
        self._routes: Mapping[Hashable, Callable[..., torch.Tensor]] = self._dispatcher.routes
        self._warmer = Warmer(platform, kernels, warmups, settings)
        self._handle = tracing.enrol(self._dispatcher)

    @property
    def strict(self) -> bool:
        return self._settings.strict

    @property
    def workspace_bytes(self) -> int:
        return self._settings.workspace_bytes

    def __deepcopy__(self, memo: object) -> "Backend":
        return self

    def __reduce__(self) -> tuple[Callable[..., "Backend"], tuple[str]]:
        """A model that holds a backend can be pickled: it gets the one of that name where it is loaded."""
        from hal.registry import get_backend

        return functools.partial(get_backend, strict=self.strict, workspace_bytes=self.workspace_bytes), (self.name,)

    def __repr__(self) -> str:
        return f"<hal.Backend {self.name} on {self.device}>"

    def topk(
        self,
        scores: torch.Tensor,
        k: int,
        *,
        ends: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
        next_n: int = 1,
        stable: bool = True,
        order: Order = "any",
        max_len: int | None = None,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The positions of the k largest scores in each row's window, then -1: `[R, C]` to int32 `[R, k]`.

        Args:
            ends: Where the windows end: R values in any shape, or R / `next_n` sequence lengths.
            starts: Where the windows start. Results are relative to it.
            next_n: The rows per sequence: one, plus its draft tokens. Each sees one column more than the one before.
            stable: Ties go to the lower position and NaN ranks as -inf, so the set is the same on every run.
            order: "index" sorts each row ascending, so that the bytes are the same too.
            max_len: An upper bound on the windows' lengths. It only guides the choice of kernel.
        """
        if is_dynamo_compiling() or is_exporting():  # `is_compiling` is also true while another thread compiles
            return tracing.topk(self._handle, kernel, scores, k, ends, starts, next_n, stable, order, max_len, out)
        try:  # `Dispatcher.route`, spelled out: this kernel is so quick that its host time counts
            route = self._routes[topk.signature(scores, k, ends, starts, next_n, stable, order, max_len, out), kernel]
        except Exception:
            route = None
        if route is not None and not is_checking():
            return route(scores, ends, starts, out)
        options = {"next_n": next_n, "stable": stable, "order": order, "max_len": max_len}
        result: torch.Tensor = self._dispatcher.run(
            topk.OPERATION, kernel, scores=scores, k=k, ends=ends, starts=starts, out=out, **options
        )
        return result

    def pack_topk(
        self,
        scores: torch.Tensor,
        indices: torch.Tensor,
        shard: Shard,
        *,
        starts: torch.Tensor | None = None,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One rank's `topk` as candidates for `merge_topk`: fp32 `[R, k, 2]`, a score and its global position."""
        result: torch.Tensor = self._dispatcher.call(
            candidates.PACK, kernel, scores=scores, indices=indices, shard=shard, starts=starts, out=out
        )
        return result

    def merge_topk(
        self,
        candidates: torch.Tensor,
        k: int,
        *,
        order: Order = "any",
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The positions of the k best candidates, then -1: `[R, count, 2]` or `[ranks, R, count, 2]` to int32 `[R, k]`.

        Ties go to the lower position, so every rank gets the set that a stable `topk` on one device would.
        """
        result: torch.Tensor = self._dispatcher.call(
            OPERATIONS["merge_topk"], kernel, candidates=candidates, k=k, order=order, out=out
        )
        return result

    def chunked_prefill(
        self,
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
        batch_invariant: bool = False,
        return_lse: bool = False,
        kernel: str | None = None,
        out: torch.Tensor | Pair | None = None,
    ) -> Any:
        """Attention for any mix of prompt chunks and decodes: `[T, H, Dk]` to `[T, H, Dv]`, or to that and the LSE.

        Args:
            scale: Multiplies the scores. By default `Dk ** -0.5`.
            causal: A query sees the keys up to its own. The queries are the last tokens of their sequence.
            window: A query sees only this many keys, its own included; and as far ahead, if not causal.
            softcap: Scores become `softcap * tanh(s / softcap)`. 0 is off.
            alibi_slopes: `[H]`. Adds `slope * (key's position - query's position)`.
            sinks: `[H]`. One more logit in each softmax, with a value of zero.
            batch_invariant: A sequence's bits do not depend on the rest of the batch. This costs speed.
            return_lse: Also return fp32 `[T, H]`: the natural log of the softmax's denominator, sink included.
        """
        return self._dispatcher.call(
            attention.CHUNKED_PREFILL, kernel, q=q, cache=cache, batch=batch, scale=scale, causal=causal, window=window,
            softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, batch_invariant=batch_invariant,
            return_lse=return_lse, out=out,
        )  # fmt: skip

    def decode(
        self,
        q: torch.Tensor,
        cache: KVCache,
        batch: Batch,
        *,
        scale: Scale | None = None,
        window: int | None = None,
        softcap: float | None = None,
        alibi_slopes: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        batch_invariant: bool = False,
        return_lse: bool = False,
        kernel: str | None = None,
        out: torch.Tensor | Pair | None = None,
    ) -> Any:
        """As a causal `chunked_prefill`, for a batch whose sequences have T // B queries each."""
        return self._dispatcher.call(
            attention.DECODE, kernel, q=q, cache=cache, batch=batch, scale=scale, window=window,
            softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks, batch_invariant=batch_invariant,
            return_lse=return_lse, out=out,
        )  # fmt: skip

    def merge_attention(self, outs: Parts, lses: Parts, *, kernel: str | None = None, out: Pair | None = None) -> Pair:
        """Join attention over disjoint sets of keys: N parts of `[T, H, D]` and `[T, H]`, stacked or in lists.

        Give `sinks` to exactly one of the parts. `out` may hold one of the parts.
        """
        result: Pair = self._dispatcher.call(merge_attention.OPERATION, kernel, outs=outs, lses=lses, out=out)
        return result

    def mla_prefill(
        self,
        q: torch.Tensor,
        cache: MLACache,
        kv_b_proj: torch.Tensor | Callable[[torch.Tensor], Any],
        batch: Batch,
        *,
        scale: Scale,
        causal: bool = True,
        batch_invariant: bool = False,
        return_lse: bool = False,
        kernel: str | None = None,
        out: torch.Tensor | Pair | None = None,
    ) -> Any:
        """Latent attention for prompt chunks, on expanded keys and values: `[T, H, Dn + Dr]` to `[T, H, Dv]`.

        Args:
            kv_b_proj: What expands a latent: a weight `[H * (Dn + Dv), Dc]`, or a layer to call.
            scale: The model's own. It follows from no shape, as YaRN changes it.
        """
        return self._dispatcher.call(
            mla_prefill.OPERATION, kernel, q=q, cache=cache, kv_b_proj=mla_prefill.projection(kv_b_proj, q, cache),
            batch=batch, scale=scale, causal=causal, batch_invariant=batch_invariant, return_lse=return_lse, out=out,
        )  # fmt: skip

    def mla_decode(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        cache: MLACache,
        batch: Batch,
        *,
        scale: Scale,
        causal: bool = True,
        batch_invariant: bool = False,
        return_lse: bool = False,
        kernel: str | None = None,
        out: torch.Tensor | Pair | None = None,
    ) -> Any:
        """Latent attention in its absorbed form, for T // B queries each: `[T, H, Dc]`, `[T, H, Dr]` to `[T, H, Dc]`.

        The caller multiplies the queries by the keys' half of `kv_b_proj`, and the result by the values' half.
        """
        return self._dispatcher.call(
            mla.DECODE, kernel, q_latent=q_latent, q_rope=q_rope, cache=cache, batch=batch, scale=scale, causal=causal,
            batch_invariant=batch_invariant, return_lse=return_lse, out=out,
        )  # fmt: skip

    def sparse_mla(
        self,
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
    ) -> Any:
        """As `mla_decode` for any batch, with each token on the `positions [T, k]` of its sequence. -1 is skipped."""
        return self._dispatcher.call(
            mla.SPARSE, kernel, q_latent=q_latent, q_rope=q_rope, cache=cache, positions=positions, batch=batch,
            scale=scale, sinks=sinks, batch_invariant=batch_invariant, return_lse=return_lse, out=out,
        )  # fmt: skip

    def indexer_scores(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: IndexerCache,
        batch: Batch,
        *,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`sum(weights * relu(q . key))` over the heads: `[T, Hi, D]` and `[T, Hi]` to fp32 `[T, keys]`.

        The result is `max_kv_len` wide, or as wide as the table reaches. A row ends with its query's own key, and holds
        anything after that.
        """
        result: torch.Tensor = self._dispatcher.call(
            indexer.SCORES, kernel, q=q, weights=weights, cache=cache, batch=batch, out=out
        )
        return result

    def indexer_topk(
        self,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: IndexerCache,
        batch: Batch,
        k: int,
        *,
        stable: bool = True,
        order: Order = "any",
        return_candidates: bool = False,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`indexer_scores` and `topk` in bounded memory: int32 `[T, k]`, the positions that `sparse_mla` takes.

        Args:
            return_candidates: Return what `pack_topk` makes of them instead, for the ranks of a sharded batch to merge.
        """
        result: torch.Tensor = self._dispatcher.call(
            indexer.TOPK, kernel, q=q, weights=weights, cache=cache, batch=batch, k=k, stable=stable, order=order,
            return_candidates=return_candidates, out=out,
        )  # fmt: skip
        return result

    def write_kv(
        self, cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor, *, kernel: str | None = None
    ) -> None:
        """Store the first `len(slots)` rows of `k` and `v` at `page * page_size + offset`. -1 skips a row."""
        self._dispatcher.call(write_kv.OPERATION, kernel, cache=cache, k=k, v=v, slots=slots)

    def write_mla(
        self,
        cache: MLACache,
        latent: torch.Tensor,
        rope: torch.Tensor,
        slots: torch.Tensor,
        *,
        scale_format: ScaleFormat = "ue8m0",
        kernel: str | None = None,
    ) -> None:
        """As `write_kv`, for `[T, Dc]` and `[T, Dr]`. New FP8 scales are powers of two, or with "fp32" not rounded."""
        self._dispatcher.call(
            write_latent.MLA, kernel, cache=cache, latent=latent, rope=rope, slots=slots, scale_format=scale_format
        )

    def write_indexer(
        self,
        cache: IndexerCache,
        keys: torch.Tensor,
        slots: torch.Tensor,
        *,
        scale_format: ScaleFormat = "ue8m0",
        kernel: str | None = None,
    ) -> None:
        """As `write_mla`, for the indexer's keys `[T, D]`."""
        self._dispatcher.call(
            write_latent.INDEXER, kernel, cache=cache, keys=keys, slots=slots, scale_format=scale_format
        )

    def attn_res(
        self,
        prefix: torch.Tensor,
        delta: torch.Tensor | None,
        blocks: torch.Tensor,
        norm_weight: torch.Tensor,
        qk_weight: torch.Tensor,
        output_norm_weight: torch.Tensor | None,
        num_blocks: int,
        block_write_idx: int,
        eps: float,
        output_norm_eps: float | None,
        *,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Kimi's attention residual: each token's softmax over its first `num_blocks` blocks and its prefix, `[T, D]`.

        Before that, and in place, `delta` is added to `prefix`, which is then saved in `blocks[:, block_write_idx]`
        unless that index is -1.
        """
        result: torch.Tensor = self._dispatcher.call(
            attn_res.OPERATION, kernel, prefix=prefix, delta=delta, blocks=blocks, norm_weight=norm_weight,
            qk_weight=qk_weight, output_norm_weight=output_norm_weight, num_blocks=num_blocks,
            block_write_idx=block_write_idx, eps=eps, output_norm_eps=output_norm_eps, out=out,
        )  # fmt: skip
        return result

    def recurrent_kda(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        raw_g: torch.Tensor,
        raw_beta: torch.Tensor,
        A_log: torch.Tensor,
        dt_bias: torch.Tensor | None,
        lower_bound: float | None,
        state: torch.Tensor,
        cu_seqlens: torch.Tensor | None,
        state_indices: torch.Tensor,
        num_accepted_tokens: torch.Tensor | None = None,
        *,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Decode steps of Kimi delta attention: `[T, H, K]` to `[T, H, V]`, or both with a leading axis of 1.

        Args:
            state: `[slots, H, V, K]`, updated in place. Slots at or below 0 are null.
            cu_seqlens: `[N + 1]`, where each sequence's tokens start. Without it each has one.
            state_indices: `[N, Q]` or `[N]`: the slot that gets the state after each of a sequence's tokens.
            num_accepted_tokens: `[N]`. A sequence starts from the slot of the last token accepted in the step before.
        """
        result: torch.Tensor = self._dispatcher.call(
            recurrent_kda.OPERATION, kernel, q=q, k=k, v=v, raw_g=raw_g, raw_beta=raw_beta, A_log=A_log,
            dt_bias=dt_bias, lower_bound=lower_bound, state=state, cu_seqlens=cu_seqlens, state_indices=state_indices,
            num_accepted_tokens=num_accepted_tokens, out=out,
        )  # fmt: skip
        return result

    def new_kv_cache(
        self,
        tokens: int,
        kv_heads: int,
        head_size: int,
        *,
        value_size: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        page_size: int | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
    ) -> KVCache:
        """A zeroed cache for at least `tokens`, in this backend's best page size. An FP8 one needs both scales."""
        page_size = self.platform.page_size if page_size is None else page_size
        k, v = caches.kv.allocate(tokens, page_size, kv_heads, head_size, value_size, dtype, self.device)
        return KVCache(k, v, k_scale, v_scale)

    def new_mla_cache(
        self,
        tokens: int,
        latent_size: int = 512,
        rope_size: int = 64,
        *,
        dtype: torch.dtype = torch.bfloat16,
        page_size: int | None = None,
        scale: Scale | None = None,
    ) -> MLACache:
        """As `new_kv_cache`. An FP8 one has vLLM's 656 bytes a token, or with a `scale` that one for all its values."""
        page_size = self.platform.mla_page_size if page_size is None else page_size
        packed = self.platform.packs_mla_cache
        return caches.mla.allocate(tokens, page_size, latent_size, rope_size, dtype, scale, self.device, packed)

    def new_indexer_cache(
        self, tokens: int, head_size: int = 128, *, dtype: torch.dtype = torch.bfloat16, page_size: int | None = None
    ) -> IndexerCache:
        """As `new_mla_cache`, and with its page size, so that one table serves both. FP8 takes 132 bytes a token."""
        page_size = self.platform.mla_page_size if page_size is None else page_size
        return caches.indexer.allocate(tokens, page_size, head_size, dtype, self.device)

    def warmup(
        self,
        spec: ModelSpec,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        jobs: int | None = None,
        progress: bool = True,
    ) -> WarmupReport:
        """Compile or load all that serving `spec` on `device` can reach. A later compilation then logs a warning.

        It runs no kernel, and needs none of the engine's tensors.

        Args:
            cache_dir: Where compiled kernels are kept, instead of `HAL_CACHE_DIR` or the default.
            jobs: The most processes to compile in. By default one for each core.
            progress: Show a bar on stderr while it compiles.
        """
        return self._warmer.run(spec, device=self.device, cache_dir=cache_dir, jobs=jobs, progress=progress)

    def frozen(self) -> AbstractContextManager[None]:
        """While this is open, a call in any thread that would compile raises `hal.CompileAfterWarmup` instead.

        So does one that would load a kernel from the disk cache, since another machine's may not have it.
        """
        return watch.frozen(self.name)

    def recording(self) -> AbstractContextManager[Recording]:
        """Put this around a graph capture of your own, and call its `update(batch)` before each replay."""
        return graphs.recording()

    def capture(self, function: Callable[..., Any], batch: Batch) -> Graph:
        """Capture `function()`, or `function(batch)`, to be replayed after `batch.update_`. It first runs once eagerly.

        Where the backend has no graphs, a replay calls the function again.
        """
        return Graph(function, batch, self.platform.capture)

    def explain(self, op: str, /, *args: Any, **kwargs: Any) -> Explanation:
        """Which kernel `op` would run with these arguments, and why each other would not. Runs nothing."""
        if op not in OPERATIONS:
            raise InvalidInput(f"op must be one of {list(OPERATIONS)}, got {op!r}")
        try:
            bound = inspect.signature(getattr(self, op)).bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidInput(f"the arguments must be those of {op}: {error}") from None
        bound.apply_defaults()
        if op == "mla_prefill":
            q, cache, kv_b_proj, _ = bound.args
            bound.arguments["kv_b_proj"] = mla_prefill.projection(kv_b_proj, q, cache)
        return self._dispatcher.explain(OPERATIONS[op], bound.arguments.pop("kernel"), **bound.arguments)
