"""Builds a call's arguments on a device, with seeded random values, through the layers' samplers."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch

from hal.batch import Batch
from hal.caches import Cache, IndexerCache, KVCache, MLACache, indexer, mla
from hal.kernels.declarations import Platform
from hal.model.choices import LAYOUT, Choices, Value
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving
from hal.shard import UNSHARDED
from hal.validation import INT8

PERIOD = 262147  # random values repeat after this many, a prime so that no two rows are alike
# Queries that are larger than the keys give a few keys most of the weight, so that a lost key changes the result.
DEVIATIONS = {"q": 2.0, "q_latent": 2.0, "kv_b_proj": 0.04, "weights": 0.1, "qk_weight": 0.02}
INT8_DEVIATION = 30.0
INT8_SCALE = 1 / 32

AnyCache = TypeVar("AnyCache", bound=Cache)


class Step(NamedTuple):
    """The sequences of one sample call."""

    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    padding: int = 0  # rows after the last query
    is_poisoned: bool = False  # whether the cache holds NaN in the slots of no sequence, as the contract allows


class Inputs(MetaInputs):
    """Takes the sizes from `step`, keeps tensors aligned, and leaves the other choices to `choices`."""

    def __init__(self, spec: Serving, platform: Platform, choices: Choices, step: Step, device: torch.device) -> None:
        super().__init__(spec, platform, choices)
        self.choose = functools.partial(_choose, choices)
        self._step, self._device, self._generator = step, device, torch.Generator().manual_seed(0)
        self._batches: dict[tuple[int | None, int], Batch] = {}  # by page size and ratio

    def sequences(self) -> int:
        return len(self._step.q_lens)

    def tokens(self) -> int:
        return sum(self._step.q_lens)

    def steps(self) -> int:
        return max(self._step.q_lens)

    def context(self) -> int:
        return max(self._step.kv_lens)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        made = torch.empty(shape, dtype=dtype or self.spec.dtype, device=self._device)
        return self._fill(made, DEVIATIONS.get(name, 1.0))

    def state(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Beside the null slot, each sequence has one for each token of a decode, and one for a checkpoint."""
        slots = 1 + self.sequences() * (self.spec.speculative_tokens + 2)
        return self.tensor("state", slots, *shape, dtype=dtype or self.spec.state_dtype)

    def indices(self, name: str, *shape: int) -> torch.Tensor:
        if self._device.type == "meta":
            return torch.empty(shape, dtype=torch.int32, device="meta")
        with torch.device("cpu"):
            return self._indices(name, shape).int().to(self._device)

    def _indices(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        count, shard = math.prod(shape), self.shard() or UNSHARDED
        match name:
            case "slots":
                return torch.randperm(count, generator=self._generator)
            case "state_indices" | "initial_indices":
                return 1 + torch.arange(count).view(shape)
            case "checkpoint_indices":
                return 1 + self.sequences() + torch.arange(count).view(shape)
            case "checkpoint_offsets":
                return (torch.tensor(self._step.q_lens)[:, None] // 2).repeat(1, shape[1])
            case "cu_seqlens":
                return torch.tensor([0, *itertools.accumulate(self._step.q_lens)])
            case "num_accepted_tokens":
                return 1 + torch.arange(count) % self.steps()
            case "starts":
                return torch.arange(count) % 3
            case "ends":
                return (self.context() - torch.arange(count) * 7 % max(self.context() // 2, 1)).clamp(min=0)
            case "indices":
                return torch.randint(max(shard.local_lengths(self.context()), 1), shape, generator=self._generator)
            case "key_ranges":
                return torch.cat([self._ends() // 3, self._ends()], 1)
        raise NotImplementedError(f"there are no sample values for {name}")

    def batch(
        self, page_size: int | None, *, decode: bool, usually_uniform: bool = False, ratio: int = 1
    ) -> tuple[Batch, int]:
        """Calls that rotate over copies of their inputs share one batch, as a model's layers do."""
        if (page_size, ratio) not in self._batches:
            q_lens, kv_lens, padding, _ = self._step
            is_even = (decode or usually_uniform) and len(set(q_lens)) == 1 and not padding
            has_rows = page_size and self.either("has table_rows")
            rows = range(len(q_lens) - 1, -1, -1) if has_rows else None
            table = self._table(page_size, ratio) if page_size else None
            may_share = (decode or usually_uniform) and ratio == 1 and not self.shard()
            prefix_lens = None
            if table is not None and page_size and may_share and self.either("has prefix_lens"):
                prefix_lens = self._share_prefix(table, page_size)
            self._batches[page_size, ratio] = Batch.from_lengths(
                None if table is None else (table.flip(0) if has_rows else table).to(self._device),
                kv_lens if page_size else q_lens,
                None if is_even else q_lens,
                table_rows=rows,
                prefix_lens=prefix_lens,
                shard=self.shard() if page_size else None,
                ratio=ratio,
                max_q_len=max(q_lens),
                max_kv_len=max(kv_lens if page_size else q_lens),
                device=self._device,
            )
        return self._batches[page_size, ratio], self.tokens() + self._step.padding

    def kv_cache(
        self, sizes: tuple[int, int, int], dtype: torch.dtype, page_size: int | None, paged: bool = True
    ) -> KVCache:
        like = super().kv_cache(sizes, dtype, page_size, paged)
        rows = (self._page_count(like.page_size),) if paged else (self.tokens(),)
        k, v = (torch.empty(*rows, *x.shape[1:], dtype=x.dtype, device=self._device) for x in (like.k, like.v))
        scale = INT8_SCALE if like.is_int8 else 0.5 if like.is_fp8 else None
        return self._filled(KVCache(k, v, scale, scale))

    def mla_cache(
        self, sizes: tuple[int, int], dtype: torch.dtype, page_size: int | None, fp8_format: str | None
    ) -> MLACache:
        like = super().mla_cache(sizes, dtype, page_size, fp8_format)
        tokens, scale = self._page_count(like.page_size) * like.page_size, None
        if like.is_fp8 and like.tile_scales is None:
            scale = 0.5
        shape = tokens, like.page_size, *sizes
        return self._filled(mla.allocate(*shape, like.dtype, scale, self._device, self.platform.packs_mla_cache))

    def compressed_cache(
        self, name: str, sizes: tuple[int, int], dtype: torch.dtype, page_size: int | None, ratio: int
    ) -> MLACache:
        like = super().compressed_cache(name, sizes, dtype, page_size, ratio)
        pages, size = self._page_count(like.page_size, ratio), like.page_size
        if like.has_exponents and sizes != (mla.V4_LATENT, mla.V4_ROPE):
            parts = (part.new_empty(pages, *part.shape[1:], device=self._device) for part in like.stored().values())
            return self._filled(MLACache(*parts), ratio)
        shape = pages * size, size, *sizes
        return self._filled(mla.allocate(*shape, like.dtype, None, self._device, self.platform.packs_mla_cache), ratio)

    def indexer_cache(self, head_size: int, page_size: int | None, ratio: int) -> IndexerCache:
        like = super().indexer_cache(head_size, page_size, ratio)
        tokens = self._page_count(like.page_size, ratio) * like.page_size
        cache = indexer.allocate(tokens, like.page_size, like.head_size, like.dtype, self._device)
        return self._filled(cache, ratio)

    def positions(self, tokens: int, count: int, ratio: int = 1) -> torch.Tensor:
        """Return for each query up to `count` of the keys that it may see, evenly spread from a random start."""
        if self._device.type == "meta":
            return super().positions(tokens, count)
        with torch.device("cpu"):
            ends = self._ends() // ratio
            strides = (ends // count).clamp(min=1)
            firsts = torch.randint(PERIOD, (tokens, 1), generator=self._generator) % strides
            positions = firsts + torch.arange(count) * strides
            return positions.masked_fill(positions >= ends, -1).int().to(self._device)

    def _held(self, ratio: int) -> list[int]:
        """Return how many keys of each sequence this rank has."""
        return [(self.shard() or UNSHARDED).local_lengths(length) // ratio for length in self._step.kv_lens]

    def _page_count(self, page_size: int, ratio: int = 1) -> int:
        """Page 0 belongs to no sequence. It pads the table."""
        return 1 + max(sum(-(-keys // page_size) for keys in self._held(ratio)), -(-self.tokens() // page_size))

    def _table(self, page_size: int, ratio: int) -> torch.Tensor:
        """Return the page table on the CPU. Its pages are shuffled, the same way each time."""
        with torch.device("cpu"):
            counts = -(-torch.tensor(self._held(ratio)) // page_size)
            is_used = torch.arange(max(int(counts.max()), 1)) < counts[:, None]
            pages = 1 + torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
            return torch.zeros_like(is_used, dtype=torch.int32).masked_scatter_(is_used, pages.int())

    def _share_prefix(self, table: torch.Tensor, page_size: int) -> list[int]:
        """Give all sequences the same first pages, as many as the shortest has before its queries. Return the hint."""
        pages = min(keys - queries for queries, keys in zip(*self._step[:2], strict=True)) // page_size
        table[1:, :pages] = table[:1, :pages]
        return [pages * page_size] * len(table)

    def _ends(self) -> torch.Tensor:
        """Return `[T, 1]`: how many keys each query sees under a causal mask."""
        lengths = zip(self._step.q_lens, self._step.kv_lens, strict=True)
        seen = itertools.chain(*(range(keys - queries + 1, keys + 1) for queries, keys in lengths))
        return torch.tensor([*seen, *[0] * self._step.padding])[:, None]

    def _filled(self, cache: AnyCache, ratio: int = 1) -> AnyCache:
        if self._device.type == "meta":
            return cache
        for name, part in cache.stored().items():
            if part.dtype == torch.uint8:  # exponents, of scales around 1
                part.copy_(self._fill(torch.empty_like(part, dtype=torch.float32), 0.5).add_(127.5))
            elif name == "scales":
                self._fill(part, 0.2).exp_().mul_(INT8_SCALE if cache.is_int8 else 1.0)
            else:
                self._fill(part, INT8_DEVIATION if part.dtype == INT8 else 1.0)
        if self._step.is_poisoned and cache.is_paged:
            self._poison(cache, ratio)
        return cache

    def _poison(self, cache: Cache, ratio: int) -> None:
        table, size = self._table(cache.page_size, ratio), cache.page_size
        tails = [(int(table[b, keys // size]), keys % size) for b, keys in enumerate(self._held(ratio)) if keys % size]
        for part, (page, first) in itertools.product(cache.stored().values(), [(0, 0), *tails]):
            if part.is_floating_point():
                _bits(part)[page, first:] = -1  # NaN in every format

    def _fill(self, tensor: torch.Tensor, deviation: float) -> torch.Tensor:
        """Write normal values. They are drawn on the CPU and repeated as bits, which works for FP8 on any device."""
        if not tensor.is_meta and (count := tensor.numel()):
            values = torch.randn(min(count, PERIOD), generator=self._generator, device="cpu") * deviation
            block = _bits(values.clamp(-127, 127).to(tensor.dtype)).to(self._device)
            _bits(tensor).copy_(block.repeat(-(-count // PERIOD))[:count].view(tensor.shape))
        return tensor


def _choose(choices: Choices, name: str, values: Sequence[Value]) -> Value:
    if name == "num_blocks":  # the usual value of 0 would leave the kernel next to no work
        return values[len(values) // 2]
    is_fixed = name.startswith((LAYOUT, "dtype of ")) or name in ("batch_invariant", "length")
    return values[0] if is_fixed else choices.of(name, values)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
