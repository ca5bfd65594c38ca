"""Context parallelism on torch.distributed: top-k and attention over sequences that are sharded across ranks.

Every operation runs a kernel on this rank's tokens, exchanges the results in one all-gather, and merges them. The
kernel writes straight into this rank's row of the gathered buffer, so nothing is copied on the way.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from hal import autograd
from hal.backend import Backend
from hal.batch import Batch
from hal.caches import IndexerCache, KVCache, MLACache
from hal.errors import InvalidInput
from hal.ops import mla, mla_prefill, overlap, sequences
from hal.ops.candidates import EXACT_POSITIONS, check_packable
from hal.ops.topk import Order, check_order
from hal.shard import Shard
from hal.validation import FLOATS, FP8, INDICES, check_instance, check_outputs, check_shape, check_tensor, integer

__all__ = ["ContextParallel"]

NAN_SENTINEL_LSE = 2.0**100  # stands for NaN in a merge: above every real LSE, and changed only by rounding

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _graph_break(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `torch.compile` run the method eagerly. Compiled code may copy the views that kernels must write through."""

    @functools.wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # `disable` is applied only here, since as a decorator it would import Dynamo for everyone.
        return (torch.compiler.disable(method) if is_dynamo_compiling() else method)(*args, **kwargs)

    return call


class ContextParallel:
    """A backend's operations over the ranks of a process group. Each rank gets the result for the whole sequences.

    All ranks make the same calls, on the same queries and global lengths, with batches that have their own `shard`.
    The methods take the same options as those of `hal.Backend`. `kernel=` names the kernel that runs before the
    all-gather.

    Args:
        group: A process group that supports the tensors' device: NCCL, HCCL or Gloo. By default, all processes.
        interleave: How many consecutive tokens lie on one rank.
    """

    def __init__(self, backend: Backend, group: "dist.ProcessGroup | None" = None, *, interleave: int = 1) -> None:
        check_instance("backend", backend, Backend)
        if not (dist.is_available() and dist.is_initialized()):
            raise InvalidInput("there is no process group: call torch.distributed.init_process_group first")
        if not (group is None or isinstance(group, dist.ProcessGroup)):  # `new_group` gives non-members an int
            raise InvalidInput(f"group must be a process group that this process belongs to, got {group!r}")
        self.backend, self.group = backend, group
        self.shard = Shard(dist.get_rank(group), dist.get_world_size(group), interleave)
        # All ranks check the last rank's positions, the largest. If only that rank raised, the rest would hang.
        self._last_shard = dataclasses.replace(self.shard, rank=self.shard.world_size - 1)

    def __repr__(self) -> str:
        return f"<hal.distributed.ContextParallel {self.shard} of backend {self.backend.name}>"

    @_graph_break
    def topk(
        self,
        scores: torch.Tensor,
        k: int,
        *,
        lengths: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
        next_n: int = 1,
        stable: bool = True,
        order: Order = "any",
        max_len: int | None = None,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the global positions of each row's k best scores, as int32 `[R, k]`, from this rank's `[R, C]`.

        Args:
            lengths: How many tokens a row sees on all ranks together: R values, or R / `next_n` sequence lengths.
            starts: The column of each row's first local token. By default 0.
            max_len: An upper bound on `lengths`.
        """
        check_tensor("scores", scores, FLOATS, None)
        check_shape("scores", scores, "R", "C")
        check_packable("scores", scores.shape[1], self._last_shard)
        ends = None if lengths is None else self._local_ends(scores, lengths, starts, integer("next_n", next_n, 1))
        if max_len is not None:
            max_len = self.shard.local_lengths(integer("max_len", max_len, 0, math.inf))

        def local_topk(out: torch.Tensor) -> None:
            indices = self.backend.topk(
                scores, k, ends=ends, starts=starts, stable=stable, max_len=max_len, kernel=kernel
            )
            self.backend.pack_topk(scores, indices, self.shard, starts=starts, out=out)

        return self._global_topk(local_topk, scores, k, order, out)[0]

    @_graph_break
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
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the global positions that `sparse_mla` takes, as int32 `[T, k]`."""
        _check_queries(q, (FP8, *FLOATS))
        check_instance("cache", cache, IndexerCache)
        self._check_batch(batch)
        if batch.max_kv_len is None or batch.max_kv_len > EXACT_POSITIONS:
            check_packable("batch (its table, or max_kv_len)", batch.reach(cache), self._last_shard)
        local_topk = functools.partial(
            self.backend.indexer_topk, q, weights, cache, batch, k, stable=stable, kernel=kernel
        )
        best, candidates = self._global_topk(lambda out: local_topk(return_candidates=True, out=out), q, k, order, out)
        if len(batch) and batch.is_sharded:
            # For a row that breaks a bound, a rank gives no candidates. The merge would hide that with the other
            # ranks' keys, so set the row to -1 here.
            first_positions = torch.arange(self.shard.world_size, device=q.device) * self.shard.interleave
            has_keys = _row_ends(batch, len(q)) > first_positions[:, None]
            is_broken = (has_keys & (candidates[..., 1].amax(2) < 0)).any(0)
            with torch.inference_mode():
                best.masked_fill_(is_broken[:, None], -1)
        return best

    @_graph_break
    def chunked_prefill(self, q: torch.Tensor, cache: KVCache, batch: Batch, **options: Any) -> Any:
        """Run `Backend.chunked_prefill` over the keys of all ranks."""
        return self._attend("chunked_prefill", {"q": q, "cache": cache}, batch, _value_size(q, cache), **options)

    @_graph_break
    def decode(self, q: torch.Tensor, cache: KVCache, batch: Batch, **options: Any) -> Any:
        """Run `Backend.decode` over the keys of all ranks."""
        return self._attend("decode", {"q": q, "cache": cache}, batch, _value_size(q, cache), **options)

    @_graph_break
    def mla_prefill(
        self,
        q: torch.Tensor,
        cache: MLACache,
        kv_b_proj: torch.Tensor | Callable[[torch.Tensor], Any],
        batch: Batch,
        **options: Any,
    ) -> Any:
        """Run `Backend.mla_prefill` over the latents of all ranks."""
        projection = mla_prefill.projection(kv_b_proj, q, cache)
        value_size = mla_prefill.check_projection(q, cache, projection)
        inputs = {"q": q, "cache": cache, "kv_b_proj": projection}
        return self._attend("mla_prefill", inputs, batch, value_size, **options)

    @_graph_break
    def mla_decode(
        self, q_latent: torch.Tensor, q_rope: torch.Tensor, cache: MLACache, batch: Batch, **options: Any
    ) -> Any:
        """Run `Backend.mla_decode` over the latents of all ranks."""
        mla.check_queries("q_latent", q_latent, cache, allow_fp8=True)
        inputs = {"q_latent": q_latent, "q_rope": q_rope, "cache": cache}
        return self._attend("mla_decode", inputs, batch, cache.latent_size, **options)

    @_graph_break
    def sparse_mla(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        cache: MLACache,
        positions: torch.Tensor,
        batch: Batch,
        **options: Any,
    ) -> Any:
        """Run `Backend.sparse_mla` on global `positions`, of which each rank reads those that it holds."""
        mla.check_queries("q_latent", q_latent, cache)
        inputs = {"q_latent": q_latent, "q_rope": q_rope, "cache": cache, "positions": positions}
        return self._attend("sparse_mla", inputs, batch, cache.latent_size, **options)

    def _global_topk(
        self,
        local_topk: Callable[[torch.Tensor], Any],
        rows: torch.Tensor,
        k: int,
        order: Order,
        out: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the best positions and all ranks' candidates. Each rank gives k, as it may hold the k best."""
        shape = len(rows), integer("k", k, 1)
        check_order(order)
        check_outputs(out, [(shape, torch.int32)], rows.device)
        candidates = rows.new_empty(self.shard.world_size, *shape, 2, dtype=torch.float32)
        with torch.no_grad():  # positions have no gradient
            local_topk(candidates[self.shard.rank])
        self._all_gather(candidates)
        return self.backend.merge_topk(candidates, k, order=order, out=out), candidates

    def _attend(
        self,
        op: str,
        inputs: dict[str, Any],
        batch: Batch,
        value_size: int,
        /,
        *,
        return_lse: bool = False,
        out: Any = None,
        **options: Any,
    ) -> Any:
        """Attend locally, all-gather and merge. `inputs` are the arguments before the batch, queries first."""
        q, rank = next(iter(inputs.values())), self.shard.rank
        self._check_batch(batch)
        sequences.check_attention_outputs(q, value_size, return_lse, out)
        if out is not None and return_lse:  # the merge would find this only after the all-gather
            overlap.check_disjoint("lse", out[1], "out", out[0])
        local_options = options
        if (sinks := options.get("sinks")) is not None and rank > 0:
            # A sink counts once, on rank 0. The other ranks must still reject the sinks that it rejects.
            check_tensor("sinks", sinks, FLOATS, q.device)
            check_shape("sinks", sinks, q.shape[1])
            local_options = options | {"sinks": None}

        with torch.no_grad():
            buffer, outs, lses = _gather_buffer(self.shard.world_size, q, value_size)
            getattr(self.backend, op)(
                **inputs, batch=batch, return_lse=True, out=(outs[rank], lses[rank]), **local_options
            )
            # The merge skips a partial result whose LSE is NaN, which would hide a broken bound. With the sentinel as
            # its LSE, the NaN output gets all the weight instead.
            lses[rank].nan_to_num_(nan=NAN_SENTINEL_LSE, posinf=math.inf, neginf=-math.inf)
            self._all_gather(buffer)
            if out is not None and not return_lse:
                out = out, lses[rank]
            merged, lse = self.backend.merge_attention(outs, lses, out=out)
        if return_lse:
            with torch.inference_mode():
                lse.masked_fill_(lse > NAN_SENTINEL_LSE / 2, math.nan)
        result = (merged, lse) if return_lse else merged
        if torch.is_grad_enabled():
            autograd.record(op, inputs | options, result)
        return result

    def _all_gather(self, buffer: torch.Tensor) -> None:
        """Send this rank's row, and receive the others. On a device, it is the current stream that waits."""
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name
        if buffer.numel():
            all_gather(buffer.flatten(), buffer[self.shard.rank].flatten(), group=self.group)

    def _check_batch(self, batch: Batch) -> None:
        check_instance("batch", batch, Batch)
        if batch.shard != self.shard and (batch.is_sharded or self.shard.world_size > 1):
            raise InvalidInput(f"batch must have this process's shard in the group, {self.shard}, got {batch.shard}")

    def _local_ends(
        self, scores: torch.Tensor, lengths: torch.Tensor, starts: torch.Tensor | None, next_n: int
    ) -> torch.Tensor:
        rows, device = len(scores), scores.device
        check_tensor("lengths", lengths, INDICES, device)
        if lengths.numel() != rows:
            if lengths.numel() * next_n != rows:
                raise InvalidInput(
                    "lengths must hold one value per row or per next_n rows, "
                    f"got {lengths.numel()} for {rows} rows and {next_n=}"
                )
            # Subtract the draft tokens from the global length, since the newest tokens are not on every rank.
            lengths = lengths.reshape(-1, 1).clamp(min=0) + torch.arange(1 - next_n, 1, device=device)
        ends = self.shard.local_lengths(lengths.flatten())
        if starts is None:
            return ends
        check_tensor("starts", starts, INDICES, device)
        check_shape("starts", starts.flatten(), rows)
        return ends.long() + starts.flatten().clamp(0, scores.shape[1])


def _check_queries(q: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    """Check enough of `q` to size the all-gather buffer. The backend checks the rest."""
    check_tensor("q", q, dtypes, None)
    check_shape("q", q, "T", "H", "D")


def _row_ends(batch: Batch, tokens: int) -> torch.Tensor:
    """Return how many keys each query sees on all ranks together. A row of padding sees none."""
    rows, ends = torch.arange(1, tokens + 1, device=batch.device), batch.query_starts(tokens)[1:].contiguous()
    sequences = torch.searchsorted(ends, rows).clamp(max=len(batch) - 1)
    return (rows + (batch.kv_lens - ends)[sequences]).masked_fill(rows > ends[-1], 0)


def _value_size(q: torch.Tensor, cache: KVCache) -> int:
    _check_queries(q, FLOATS)
    check_instance("cache", cache, KVCache)
    return cache.v.shape[-1]


def _gather_buffer(ranks: int, q: torch.Tensor, value_size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return an all-gather buffer with a row per rank, and its views as outputs `[ranks, T, H, Dv]` and LSEs."""
    (tokens, heads, _), dtype = q.shape, sequences.output_dtype(q)
    out_bytes = _aligned(tokens * heads * value_size * dtype.itemsize)
    row = out_bytes + _aligned(tokens * heads * 4)
    buffer = q.new_empty(ranks * row // 4, dtype=torch.float32)  # NCCL, HCCL and Gloo all support fp32
    out_strides = row // dtype.itemsize, heads * value_size, value_size, 1
    outs = buffer.view(dtype).as_strided((ranks, tokens, heads, value_size), out_strides)
    lses = buffer.as_strided((ranks, tokens, heads), (row // 4, heads, 1), out_bytes // 4)
    return buffer.view(ranks, row // 4), outs, lses


def _aligned(size: int) -> int:
    """Round up to 128 bytes, so that the views are aligned like separate tensors and get the same kernels."""
    return size + -size % 128
