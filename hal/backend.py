"""The object that an engine calls. Each method validates, allocates and dispatches, the same way for all backends."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from hal import checking, graphs, tracing
from hal.batch import Batch
from hal.caches import KVCache
from hal.choice import Explanation
from hal.declarations import Kernel, Platform
from hal.dispatch import Dispatcher
from hal.errors import InvalidInput
from hal.graphs import Graph, Recording
from hal.ops import attention, merge_attention, topk, write_kv
from hal.ops.arguments import FLOATS, FP8, Scale, integer
from hal.ops.catalogue import OPERATIONS
from hal.ops.merge_attention import Parts
from hal.settings import Settings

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
    ) -> None:
        self.name = platform.name
        self.platform = platform
        self.device = device  # where to allocate for it; a call runs wherever its tensors are
        self.kernels = kernels
        self._settings = settings
        self._dispatcher = Dispatcher(platform, kernels, reference, settings)
        self._routes: Mapping[Hashable, Callable[..., torch.Tensor]] = self._dispatcher.routes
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
        order: topk.Order = "any",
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

    def write_kv(
        self, cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor, *, kernel: str | None = None
    ) -> None:
        """Store the first `len(slots)` rows of `k` and `v` at `page * page_size + offset`. -1 skips a row."""
        self._dispatcher.call(write_kv.OPERATION, kernel, cache=cache, k=k, v=v, slots=slots)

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
        page_size = self.platform.page_size if page_size is None else integer("page_size", page_size, 1)
        shape = -(-integer("tokens", tokens, 0, math.inf) // page_size), page_size, integer("kv_heads", kv_heads, 1)
        head_size = integer("head_size", head_size, 1)
        value_size = head_size if value_size is None else integer("value_size", value_size, 1)
        if dtype not in (*FLOATS, FP8):
            raise InvalidInput(f"dtype must be {' or '.join(map(str, (*FLOATS, FP8)))}, got {dtype!r}")
        k, v = (torch.zeros(*shape, size, dtype=dtype, device=self.device) for size in (head_size, value_size))
        return KVCache(k, v, k_scale, v_scale)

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
        return self._dispatcher.explain(OPERATIONS[op], bound.arguments.pop("kernel"), **bound.arguments)
