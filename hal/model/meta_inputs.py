"""Builds a call's arguments as meta tensors, in each dtype, layout and size that an engine may pass."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from hal.batch import Batch
from hal.caches import IndexerCache, KVCache, MLACache
from hal.caches.mla import FP8_TILE, V4_LATENT, V4_ROPE, V4_ROW_BYTES, exponent_bytes
from hal.kernels.declarations import Platform
from hal.model.choices import LAYOUT, OPTION, Choices, Value
from hal.model.fields import FP8_FORMATS
from hal.model.serving import Serving
from hal.shard import UNSHARDED, Shard
from hal.validation import FP8, INDICES, INT8, Scale

LAYOUTS = ("aligned", "offset", "strided")
POOLS = (64, 1 << 20)  # the pages of a cache or the slots of a state: the second has offsets past 2^31


@functools.cache
def _counts(most: int) -> list[int]:
    steps = [*range(1, 8), *(factor << shift for shift in range(2, most.bit_length()) for factor in (2, 3))]
    return [*(count for count in steps if count < most), most]


@functools.cache
def _lengths(most: int) -> list[int]:
    return [*(1 << shift for shift in range((most - 1).bit_length())), most]


@functools.lru_cache(maxsize=1024)
def _meta(shape: tuple[int, ...], dtype: torch.dtype, layout: str) -> torch.Tensor:
    *rows, size = shape
    if layout == "aligned":
        return torch.empty(shape, dtype=dtype, device="meta")
    wider = torch.empty(*rows, size + 1 if layout == "offset" else 2 * size, dtype=dtype, device="meta")
    return wider[..., 1:] if layout == "offset" else wider[..., ::2]


class MetaInputs:
    """Builds the arguments of one sample call. Each method takes its variant from `choices`."""

    def __init__(self, spec: Serving, platform: Platform, choices: Choices) -> None:
        self.spec, self.platform, self.choose = spec, platform, choices.of

    def either(self, name: str) -> bool:
        return self.choose(name, (False, True))

    def maybe(self, name: str, value: Value | None) -> Value | None:
        return value if value is not None and self.choose(OPTION + name, (True, False)) else None

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return _meta(shape, dtype or self.spec.dtype, self.choose(LAYOUT + name, LAYOUTS))

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """Return a tensor of a kind that models keep either in their own dtype or in fp32."""
        dtypes = list(dict.fromkeys([self.spec.dtype, torch.float32]))
        return self.tensor(name, *shape, dtype=self.choose(f"dtype of {name}", dtypes))

    def indices(self, name: str, *shape: int) -> torch.Tensor:
        return _meta(shape, self.choose(f"dtype of {name}", INDICES), self.choose(LAYOUT + name, LAYOUTS[:2]))

    def out(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor | None:
        layout = self.choose(LAYOUT + "out", (None, *LAYOUTS[1:]))
        return None if layout is None else _meta(shape, dtype or self.spec.dtype, layout)

    def attention_outputs(self, tokens: int, heads: int, size: int, dtype: torch.dtype | None = None) -> dict[str, Any]:
        out: Any = self.out(tokens, heads, size, dtype=dtype)
        if (return_lse := self.either("return_lse")) and out is not None:
            out = out, self.tensor("lse", tokens, heads, dtype=torch.float32)
        return {"out": out, "return_lse": return_lse, "batch_invariant": self.either("batch_invariant")}

    def heads(self, own: int) -> int:
        """Return a head count: the rank's own, or that of the queries gathered for context parallelism."""
        gathers = self.spec.dcp > 1 and self.spec.tp % self.spec.dcp == 0
        return self.choose("heads", [own, own * self.spec.dcp]) if gathers else own

    def sequences(self) -> int:
        return self.choose("sequences", _counts(self.spec.max_batch))

    def tokens(self) -> int:
        return self.choose("tokens", _counts(self.spec.max_tokens))

    def steps(self) -> int:
        """Return the number of queries that a sequence has in a decode."""
        return self.choose("tokens", range(1, self.spec.speculative_tokens + 2))

    def context(self) -> int:
        return self.choose("context", _lengths(self.spec.max_context))

    def shard(self) -> Shard | None:
        if (ranks := self.spec.dcp) == 1:
            return None
        return self.choose("shard", [Shard(0, ranks), Shard(ranks - 1, ranks, 16), None])

    def batch(
        self, page_size: int | None, *, decode: bool, usually_uniform: bool = False, ratio: int = 1
    ) -> tuple[Batch, int]:
        """Return a batch, and its number of queries. Without a page size, the sequences' keys lie end to end.

        All batches of one call have the same lengths.
        """
        sequences = self.sequences()
        context, shard = (self.context(), self.shard()) if page_size else (self._unpaged_context(), None)
        if decode:
            each = self.steps()
        elif self.choose("uniform", (usually_uniform, not usually_uniform)):
            each = min(self.tokens(), self.spec.max_tokens // sequences)
        else:
            each = 0
        tokens = each * sequences or max(self.tokens(), sequences)
        # Vary both together: `q_starts` without host lengths can need one more kernel.
        has_starts, on_host = self.choose("lengths", list(itertools.product([True, not each], [False, True])))
        q_lens = (each,) * sequences if each else (tokens - sequences + 1, *(1,) * (sequences - 1))
        keys: dict[str, Any]
        if page_size:
            widest = self.spec.max_context if self.either("wide table") else context
            pages = math.ceil(max(1, (shard or UNSHARDED).local_lengths(widest) // ratio) / page_size)
            table = self.indices("page_table", sequences, pages)
            keys = {"table_rows": self.indices("table_rows", sequences) if self.either("has table_rows") else None}
            # Usually there, as the hint changes a kernel only with several sequences, which is a second choice.
            keys["prefix_lens"] = None if self.either("lacks prefix_lens") else self.indices("prefix_lens", sequences)
        else:
            table, keys = None, {"kv_starts": self.indices("kv_starts", sequences + 1)}
            keys["host_kv_starts"] = tuple(range(0, sequences * context, context)) if on_host else None
        batch = Batch(
            table,
            self.indices("kv_lens", sequences),
            self.indices("q_starts", sequences + 1) if has_starts else None,
            **keys,
            shard=shard,
            ratio=ratio,
            max_q_len=q_lens[0] if self.either("max_q_len") else None,
            max_kv_len=context if self.either("max_kv_len") else None,
            host_kv_lens=(context,) * sequences if on_host else None,
            host_q_lens=q_lens if on_host else None,
        )
        return batch, tokens

    def kv_cache(
        self, sizes: tuple[int, int, int], dtype: torch.dtype, page_size: int | None, paged: bool = True
    ) -> KVCache:
        """`sizes` are the heads, and the head sizes of K and V."""
        heads, widths = sizes[0], {"k": sizes[1], "v": sizes[2]}
        if paged:
            pages = self._pages(page_size, self.platform.page_size)
            k, v = (self._stored(f"cache.{x}", (*pages, heads, widths[x]), dtype) for x in "kv")
        else:
            tokens = self.sequences() * self._unpaged_context()
            k, v = (self.tensor(f"cache.{x}", tokens, heads, widths[x], dtype=dtype) for x in "kv")
        scale = self._scale([(heads,)]) if dtype in (FP8, INT8) else None
        return KVCache(k, v, scale, scale)

    def mla_cache(
        self, sizes: tuple[int, int], dtype: torch.dtype, page_size: int | None, fp8_format: str | None
    ) -> MLACache:
        """`sizes` are those of the latent and the rope part."""
        pages, (latent_size, rope_size) = self._pages(page_size, self.platform.mla_page_size), sizes
        tiles, rest = divmod(latent_size, FP8_TILE)
        formats = [fp8_format] if fp8_format else FP8_FORMATS
        tiled = dtype == FP8 and not rest and self.choose("FP8 format", formats) == "fp8_ds_mla"
        tiled = tiled or dtype == INT8
        scale = self._scale([]) if dtype == FP8 and not tiled else None
        if self.either("the other packing") != self.platform.packs_mla_cache:
            width = latent_size + (4 * tiles + 2 * rope_size if tiled else rope_size)
            return MLACache.from_packed(
                _meta((*pages, width), dtype, "aligned"), scale, latent_size=latent_size, rope_size=rope_size
            )
        latent = self._stored("cache.latent", (*pages, latent_size), dtype)
        rope = self._stored("cache.rope", (*pages, rope_size), torch.bfloat16 if tiled else dtype)
        return MLACache(latent, rope, _meta((*pages, tiles), torch.float32, "aligned") if tiled else scale)

    def compressed_cache(
        self, name: str, sizes: tuple[int, int], dtype: torch.dtype, page_size: int | None, ratio: int
    ) -> MLACache:
        """Return a cache of `compressed_attention`, with a row for each `ratio` tokens."""
        pages, (latent_size, rope_size) = self._pages(page_size, self.platform.mla_page_size), sizes
        is_packed = not self.either("unpacked")
        if is_packed and dtype != FP8:
            rows = self._stored(name, (*pages, latent_size + rope_size), dtype)
            return MLACache.from_packed(rows, latent_size=latent_size, rope_size=rope_size)
        if is_packed and (latent_size, rope_size) == (V4_LATENT, V4_ROPE):
            return MLACache.from_packed(_meta((*pages, V4_ROW_BYTES), torch.uint8, "aligned"))
        latent = self._stored(f"{name}.latent", (*pages, latent_size), dtype)
        rope = self._stored(f"{name}.rope", (*pages, rope_size), torch.bfloat16 if dtype == FP8 else dtype)
        exponents = _meta((*pages, exponent_bytes(latent_size)), torch.uint8, "aligned") if dtype == FP8 else None
        return MLACache(latent, rope, exponents)

    def positions(self, tokens: int, count: int, ratio: int = 1) -> torch.Tensor:
        """Return the keys that each query selects. With a ratio they are entries."""
        return self.indices("positions", tokens, count)

    def indexer_cache(self, head_size: int, page_size: int | None, ratio: int) -> IndexerCache:
        pages = self._pages(page_size, self.platform.mla_page_size)
        dtype = self.choose("cache", self.spec.indexer_dtypes)
        if dtype == FP8 and head_size % 4 == 0 and not self.either("unpacked"):
            packed = _meta((*pages, head_size + 4), torch.uint8, "aligned")
            return IndexerCache.from_packed(packed, head_size=head_size)
        keys = self._stored("cache.keys", (*pages, head_size), dtype)
        return IndexerCache(keys, self._stored("cache.scales", pages, torch.float32) if dtype == FP8 else None)

    def state(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._stored("state", (self.choose("slots", POOLS), *shape), dtype or self.spec.state_dtype)

    def _pages(self, layers_size: int | None, usual_size: int) -> tuple[int, int]:
        return self.choose("pages", POOLS), layers_size or self.spec.page_size or usual_size

    def _unpaged_context(self) -> int:
        """Return the length of each sequence in a layer without a cache, whose keys are all tokens of this step."""
        return min(self.context(), self.spec.max_tokens // self.sequences())

    def _stored(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return _meta(shape, dtype, self.choose(LAYOUT + name, LAYOUTS[:2]))

    def _scale(self, other_shapes: Sequence[tuple[int, ...]]) -> Scale:
        shape = self.choose("scale of the cache", [None, (1,), *other_shapes])
        return 0.5 if shape is None else _meta(shape, torch.float32, "aligned")
