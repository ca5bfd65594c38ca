"""DeepSeek-V4's attention and its pooling, over caches of shuffled pages, into an output that already exists."""

import abc
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch

import hal
from hal.validation import FP8
from hal_bench import KeywordWorkload, timing
from hal_bench.attention import DTYPES, parse_sequences

LATENT, ROPE, WINDOW = 448, 64, 128
PAGE_TOKENS = 256  # that a page of entries stands for, as in vLLM
EXPONENT = 121  # a scale of 1/64, which spreads Gaussian values over the range of FP8


class AttentionShape(NamedTuple):
    heads: int
    batch: int
    keys: int
    ratio: int
    queries: int = 1
    topk: int | None = None  # without it, a query sees all entries
    dtype: str = "float8_e4m3fn"  # of the caches; an FP8 one has 584 bytes a row, and bf16 queries


class PoolingShape(NamedTuple):
    ratio: int  # a ratio of 4 pools with overlap
    batch: int
    keys: int
    queries: int = 1
    size: int = LATENT + ROPE
    dtype: str = "float32"


class Compressed(KeywordWorkload):
    """A workload whose sequences have one length. Pages that no query reads are not allocated."""

    def __init__(self, shape: AttentionShape | PoolingShape, device: torch.device) -> None:
        super().__init__(shape, device)
        self.tokens = shape.batch * shape.queries

    def check(self, **options: Any) -> None:
        """Check that the whole output is finite, and compare a few rows with the oracle."""
        if (wrong := ~self.out.isfinite()).any():
            raise AssertionError(f"row {int(wrong.flatten(1).any(1).nonzero()[0])} is not finite")
        last_entry = max(0, self.tokens - 1 - self.shape.keys % self.shape.ratio)
        rows = sorted({0, last_entry, self.tokens - 1})
        self._expected(self.inputs[-1], rows).compare("out", self.out[rows], rows)

    @abc.abstractmethod
    def _expected(self, arguments: dict[str, Any], rows: list[int]) -> Any: ...

    def _batch(self, first_key: int, page_size: int, ratio: int = 1) -> tuple[hal.Batch, int]:
        """Return a batch that has pages for the keys from `first_key` on, and the number of those pages."""
        count, keys, queries = self.shape.batch, self.shape.keys, self.shape.queries
        width, skipped = max(1, math.ceil(keys // ratio / page_size)), max(first_key, 0) // page_size
        pages = count * (width - skipped)
        table = torch.zeros(count, width, dtype=torch.int32, device=self.device)
        table[:, skipped:] = torch.randperm(pages, generator=self._generator, device=self.device).view(count, -1)
        return hal.Batch.from_lengths(table, [keys] * count, [queries] * count, ratio=ratio), pages

    def _gaussian(self, *size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(size, generator=self._generator, dtype=dtype, device=self.device)


class CompressedAttention(Compressed):
    op = "compressed_attention"
    example = "heads=64,batch=64,keys=32768,ratio=4,queries=2,topk=512"
    grids: ClassVar = {
        "accelerator": [
            *(AttentionShape(64, batch, 32768, 4, queries, 512) for batch, queries in [(8, 1), (64, 2), (1, 4096)]),
            AttentionShape(128, 64, 32768, 4, 1, 1024),
            AttentionShape(64, 64, 65536, 128),
            AttentionShape(128, 1, 65536, 128, 4096),
        ],
        "cpu": [AttentionShape(16, 2, 2048, 4, 2, 128)],
    }

    def __init__(self, shape: AttentionShape, device: torch.device) -> None:
        super().__init__(shape, device)
        heads, count, keys, ratio, queries, topk, name = shape
        dtype, entry_page = torch.bfloat16 if DTYPES[name] == FP8 else DTYPES[name], max(1, PAGE_TOKENS // ratio)
        batch, pages = self._batch(keys - queries - WINDOW + 1, 64)
        entries, entry_pages = self._batch(0, entry_page, ratio)
        lengths = torch.arange(keys - queries + 1, keys + 1).repeat(count)
        seen = (lengths // ratio).clamp(max=topk or keys)
        self.out = torch.empty(self.tokens, heads, LATENT + ROPE, dtype=dtype, device=device)
        self.flops = 4 * int((seen + lengths.clamp(max=WINDOW)).sum()) * self.out[0].numel()
        rows = count * min(keys, queries + WINDOW - 1) + min(int(seen.sum()), count * (keys // ratio))
        self.nbytes = 2 * self.out.nbytes + rows * (584 if DTYPES[name] == FP8 else (LATENT + ROPE) * dtype.itemsize)
        shared = {"batch": batch, "compressed_batch": entries, "scale": (LATENT + ROPE) ** -0.5, "window": WINDOW}
        shared |= {"positions": self._positions(lengths // ratio, topk) if topk else None}
        shared |= {"sinks": self._gaussian(heads, dtype=torch.float32)}
        self.inputs = [
            {"q": self._gaussian(*self.out.shape, dtype=dtype), **shared}
            | {"cache": self._cache(pages, 64), "compressed": self._cache(entry_pages, entry_page)}
            for _ in range(timing.copies(self.nbytes))
        ]

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> AttentionShape:
        return AttentionShape(**parse_sequences(fields, AttentionShape))

    def _positions(self, visible: torch.Tensor, topk: int) -> torch.Tensor:
        """Return for each query `topk` of its `visible` entries, drawn at random, and then -1."""
        positions = torch.full((self.tokens, topk), -1, dtype=torch.int32, device=self.device)
        for row, count in zip(positions, visible.tolist(), strict=True):
            row[:count] = torch.randperm(count, generator=self._generator, device=self.device)[:topk]
        return positions

    def _cache(self, pages: int, page_size: int) -> hal.MLACache:
        if (dtype := DTYPES[self.shape.dtype]) != FP8:
            rows = self._gaussian(pages, page_size, LATENT + ROPE, dtype=dtype)
            return hal.MLACache.from_packed(rows, latent_size=LATENT)
        rows = self._gaussian(pages, page_size, LATENT + ROPE, dtype=torch.bfloat16)
        latent = (rows[..., :LATENT] * 2.0 ** (127 - EXPONENT)).clamp_(-448, 448).to(FP8)
        values = torch.cat([latent.view(torch.uint8), rows[..., LATENT:].view(torch.uint8)], -1).flatten(1)
        exponents = values.new_tensor([EXPONENT] * 7 + [0]).repeat(pages, page_size)
        return hal.MLACache.from_packed(torch.cat([values, exponents], 1).view(pages, page_size, 584))

    def _expected(self, arguments: dict[str, Any], rows: list[int]) -> Any:
        from hal_conformance.compressed_attention.oracle import oracle

        return oracle(arguments, rows).out


class CompressKV(Compressed):
    op = "compress_kv"
    example = "ratio=4,batch=1,keys=32768,queries=8192"
    grids: ClassVar = {
        "accelerator": [
            *(PoolingShape(ratio, 1, 32768, 8192) for ratio in (4, 128)),
            PoolingShape(4, 64, 8192, 2),
            PoolingShape(128, 256, 8191),  # no sequence completes an entry
            PoolingShape(128, 16, 8192),  # all do
        ],
        "cpu": [PoolingShape(4, 2, 512, 66)],
    }

    def __init__(self, shape: PoolingShape, device: torch.device) -> None:
        super().__init__(shape, device)
        ratio, count, keys, queries, size, name = shape
        draw, overlap = functools.partial(self._gaussian, dtype=DTYPES[name]), ratio == 4
        width, page_size, first = size * (1 + overlap), 4 if overlap else 8, keys - queries
        batch, pages = self._batch((first // ratio - overlap) * ratio, page_size)
        self.out = draw(self.tokens, size)
        self.nbytes = self.out.nbytes + 2 * count * (keys // ratio - first // ratio) * ratio * width * self.out.itemsize
        shared = {"bias": draw(ratio, width), "batch": batch, "ratio": ratio, "overlap": overlap}
        self.inputs = [
            dict(zip(("kv", "gates"), draw(self.tokens, 2 * width).chunk(2, -1), strict=True))
            | {"history": hal.KVCache(*draw(pages, page_size, 1, 2 * width).chunk(2, -1)), **shared}
            for _ in range(timing.copies(self.nbytes + pages * page_size * 2 * width * self.out.itemsize))
        ]

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> PoolingShape:
        if DTYPES.get(fields.get("dtype", "")) == FP8:
            raise ValueError("dtype must not be FP8")
        return PoolingShape(**parse_sequences(fields, PoolingShape))

    def _expected(self, arguments: dict[str, Any], rows: list[int]) -> Any:
        from hal_conformance.compress_kv.oracle import oracle

        return oracle(arguments, rows)[0]
