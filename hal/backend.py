"""The object that an engine calls. Each of its operations is declared in a module of `hal.ops`."""

import inspect
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from hal import caches
from hal.batch import Batch
from hal.caches import IndexerCache, KVCache, MLACache
from hal.compile import handles, operators
from hal.dispatch import Dispatcher
from hal.errors import InvalidInput
from hal.kernels import graphs
from hal.kernels.choice import Explanation
from hal.kernels.declarations import Kernel, Platform
from hal.kernels.graphs import Graph, Recording
from hal.kernels.settings import Settings
from hal.model.spec import ModelSpec
from hal.ops import (
    OPERATIONS,
    Context,
    attention,
    attn_res,
    candidates,
    chunked_kda,
    compress_kv,
    compressed_attention,
    conv,
    find_prefixes,
    indexer,
    merge_attention,
    mla,
    mla_prefill,
    recurrent_kda,
    topk,
    write_kv,
    write_latent,
)
from hal.tuning import warming
from hal.tuning.report import TuneReport
from hal.validation import Scale
from hal.warmup import watch
from hal.warmup.records import WarmupReport
from hal.warmup.run import Hook, WarmupRunner


class Backend:
    """The operations on one kind of hardware. Get one from `hal.get_backend`.

    Every operation takes `out=` for its result, and `kernel=` to force a kernel by name. If that kernel declines the
    call, `hal.Unsupported` is raised.
    """

    topk = topk.topk
    pack_topk = candidates.pack_topk
    merge_topk = candidates.merge_topk
    chunked_prefill = attention.chunked_prefill
    decode = attention.decode
    find_prefixes = find_prefixes.find_prefixes
    merge_attention = merge_attention.merge_attention
    mla_prefill = mla_prefill.mla_prefill
    mla_decode = mla.mla_decode
    sparse_mla = mla.sparse_mla
    compressed_attention = compressed_attention.compressed_attention
    compress_kv = compress_kv.compress_kv
    indexer_scores = indexer.indexer_scores
    indexer_topk = indexer.indexer_topk
    write_kv = write_kv.write_kv
    write_mla = write_latent.write_mla
    write_indexer = write_latent.write_indexer
    attn_res = attn_res.attn_res
    recurrent_kda = recurrent_kda.recurrent_kda
    chunked_kda = chunked_kda.chunked_kda
    chunked_conv = conv.chunked_conv
    recurrent_conv = conv.recurrent_conv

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
        self._dispatcher = Dispatcher(platform, kernels, reference, settings, handles.register_backend(self))
        self._find_launcher = self._dispatcher.by_dispatch_key  # read by the generated methods, like `_repeated`
        self._repeated = Context(False, settings.workspace_bytes)
        tuned = warming.hook(WarmupRunner(platform, kernels, warmups, settings), self._dispatcher.tuning)
        self._warmup_runner = WarmupRunner(platform, kernels, [*warmups, tuned], settings)

    @property
    def strict(self) -> bool:
        return self._settings.strict

    @property
    def workspace_bytes(self) -> int:
        return self._settings.workspace_bytes

    def __deepcopy__(self, memo: object) -> "Backend":
        return self

    def __repr__(self) -> str:
        return f"<hal.Backend {self.name} on {self.device}>"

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
        """Allocate a zeroed cache for at least `tokens`, in the best page size. FP8 and int8 need both scales."""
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
        """Allocate a zeroed MLA cache. FP8 uses vLLM's 656-byte rows, or one per-tensor `scale` if that is given.

        With a latent of 448 channels FP8 uses DeepSeek-V4's 584-byte rows. int8 uses Ascend's 656-byte rows.
        """
        page_size = self.platform.mla_page_size if page_size is None else page_size
        packed = self.platform.packs_mla_cache
        return caches.mla.allocate(tokens, page_size, latent_size, rope_size, dtype, scale, self.device, packed)

    def new_indexer_cache(
        self, tokens: int, head_size: int = 128, *, dtype: torch.dtype = torch.bfloat16, page_size: int | None = None
    ) -> IndexerCache:
        """Allocate a zeroed indexer cache in MLA's page size, so that one table serves both."""
        page_size = self.platform.mla_page_size if page_size is None else page_size
        return caches.indexer.allocate(tokens, page_size, head_size, dtype, self.device)

    def tune(self, spec: ModelSpec, *, kernels: Collection[str] | None = None, progress: bool = True) -> TuneReport:
        """Check and time every kernel on the calls that serving `spec` makes on `device`, and store the winners.

        This backend follows them at once, and so do later processes. Tune before the warmup, on an idle device.

        Args:
            kernels: Try only these against the default ones, even if they are slow to start.
            progress: Show a bar on stderr.
        """
        return self._dispatcher.tune(spec, self.device, kernels, self._warmup_runner, progress)

    def warmup(
        self,
        spec: ModelSpec,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        jobs: int | None = None,
        progress: bool = True,
    ) -> WarmupReport:
        """Compile or load every kernel that serving `spec` on `device` can need. A later compilation logs a warning.

        It runs no kernel, and needs none of the engine's tensors.

        Args:
            cache_dir: Where compiled kernels are kept, instead of `HAL_CACHE_DIR` or the default.
            jobs: The most processes to compile in. By default one for each core.
            progress: Show a bar on stderr while it compiles.
        """
        return self._warmup_runner.run(spec, device=self.device, cache_dir=cache_dir, jobs=jobs, progress=progress)

    def frozen(self) -> AbstractContextManager[None]:
        """Return a context in which a call that would compile, in any thread, raises `hal.CompileAfterWarmup` instead.

        So does a call that would load a kernel from the disk cache, since another machine's cache may not have it.
        """
        return watch.frozen(self.name)

    def recording(self) -> AbstractContextManager[Recording]:
        """Return a context to put around your own graph capture. Replay the graph with its `replay(graph, batch)`."""
        return graphs.recording()

    def capture(self, function: Callable[..., Any], batch: Batch) -> Graph:
        """Capture `function()`, or `function(batch)`, to be replayed after `batch.update_`. It first runs once eagerly.

        Where the backend has no graphs, a replay calls the function again.
        """
        return Graph(function, batch, self.platform.capture)

    def explain(self, op: str, /, *args: Any, **kwargs: Any) -> Explanation:
        """Say which kernel `op` would run with these arguments, and why each other would not. Runs nothing."""
        if op not in OPERATIONS:
            raise InvalidInput(f"op must be one of {list(OPERATIONS)}, got {op!r}")
        try:
            bound = inspect.signature(getattr(self, op)).bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidInput(f"the arguments must be those of {op}: {error}") from None
        bound.apply_defaults()
        return self._dispatcher.explain(OPERATIONS[op], bound.arguments.pop("kernel"), bound.arguments)


for _name in OPERATIONS:
    operators.define(_name)
