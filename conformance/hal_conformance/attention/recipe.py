"""An attention call as data, and the making of its tensors from a seed."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from hal_conformance.attention.paging import Paged, Unpaged
from hal_conformance.attention.patterns import Pattern, Tokens, peaked
from hal_conformance.attention.problem import AttentionProblem
from hal_conformance.caches import FP8, ScaleForm, scales
from hal_conformance.views import View, viewed

PAGES_OF_16 = Paged()


@dataclasses.dataclass(frozen=True)
class Recipe:
    kv_lens: Sequence[int]
    q_lens: Sequence[int] | int = 1  # an int stands for a batch without `q_starts`
    pattern: Pattern = peaked
    _: dataclasses.KW_ONLY
    padding: int = 0  # rows of NaN after the last query
    heads: tuple[int, int] = (4, 2)  # of the queries, and of the cache
    size: int = 64
    value_size: int | None = None
    dtype: torch.dtype = torch.bfloat16
    fp8: ScaleForm | tuple[float, float] | None = None
    paging: Paged | Unpaged = PAGES_OF_16
    unused: float = math.nan  # what the cells hold that no query sees
    indices: torch.dtype = torch.int32
    hints: Literal["host", "maxima", "none"] = "host"  # what else the batch says about its lengths
    scale: float | torch.Tensor | None = None
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    alibi: torch.dtype | None = None  # of the slopes
    sinks: torch.dtype | float | None = None  # the dtype of assorted ones, or the logit of all
    lse: bool = True
    batch_invariant: bool = False  # and then sequences of the same lengths are the same, in every problem
    varied: bool = False  # each problem has the sequences in another order and with fewer keys, in the same layout
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)  # by part

    def but(self, **changes: Any) -> "Recipe":
        return dataclasses.replace(self, **changes)

    def __call__(self, rng: np.random.Generator) -> AttentionProblem:
        q_lens, kv_lens = self._lengths(rng)
        lengths = [self.paging.clamp(length) for length in kv_lens]
        seen = [self._seen(queries, length) for queries, length in zip(q_lens, lengths, strict=True)]
        shape, slots, indices = self.paging.place(rng, seen, [self.paging.clamp(n) for n in self.kv_lens])
        starts = [0, *itertools.accumulate(q_lens)]

        (heads, kv_heads), value_size = self.heads, self.value_size or self.size
        q = torch.full((starts[-1] + self.padding, heads, self.size), math.nan)
        k, v = (torch.full((*shape, kv_heads, size), self.unused) for size in (self.size, value_size))
        for b, keys in enumerate(seen):
            tokens = self._tokens(rng, q_lens[b], lengths[b])
            q[starts[b] : starts[b + 1]] = tokens.q
            k.flatten(0, -3)[slots[b]] = tokens.k[keys.start : keys.stop]
            v.flatten(0, -3)[slots[b]] = tokens.v[keys.start : keys.stop]

        indices["kv_lens"] = torch.tensor(kv_lens, dtype=torch.int64)
        indices["q_starts"] = None if isinstance(self.q_lens, int) else torch.tensor(starts)
        batch = {name: index if index is None else index.to(self.indices) for name, index in indices.items()}
        stored = FP8 if self.fp8 else self.dtype
        out = torch.empty(len(q), heads, value_size, dtype=self.dtype)
        parts = {
            "q": q.to(self.dtype),
            "cache.k": k.to(stored),
            "cache.v": v.to(stored),
            **scales(self.fp8, kv_heads),
            **{f"batch.{name}": part for name, part in (batch | self._hints(q_lens, kv_lens)).items()},
            **self._options(),
            **({"out.0": out, "out.1": torch.empty(len(q), heads)} if self.lse else {"out": out}),
        }
        return AttentionProblem(viewed(parts, self.views))

    def _lengths(self, rng: np.random.Generator) -> tuple[list[int], list[int]]:
        q_lens = [self.q_lens] * len(self.kv_lens) if isinstance(self.q_lens, int) else list(self.q_lens)
        if not self.varied:
            return q_lens, list(self.kv_lens)
        order = rng.permutation(len(q_lens))
        return [q_lens[b] for b in order], [int(self.kv_lens[b] * rng.uniform(0.3, 1)) for b in order]

    def _seen(self, queries: int, length: int) -> range:
        first = max(length - queries - self.window + 1, 0) if self.window else 0
        return range(first if queries else length, length)

    def _tokens(self, rng: np.random.Generator, queries: int, keys: int) -> Tokens:
        rng = np.random.default_rng([queries, keys]) if self.batch_invariant else rng
        heads, kv_heads = self.heads
        shapes = (
            (queries, heads, self.size),
            (keys, kv_heads, self.size),
            (keys, kv_heads, self.value_size or self.size),
        )
        tokens = Tokens(*(torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes))
        self.pattern(tokens)
        return tokens

    def _hints(self, q_lens: list[int], kv_lens: list[int]) -> dict[str, Any]:
        if self.hints == "maxima":
            return {"max_q_len": max(q_lens), "max_kv_len": max(self.kv_lens)}
        if self.hints == "host":
            return {"host_kv_lens": kv_lens, "host_q_lens": None if isinstance(self.q_lens, int) else q_lens}
        return {}

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("scale", "window", "softcap", "batch_invariant")}
        options |= {"return_lse": self.lse} | ({} if self.causal else {"causal": False})
        head = torch.arange(self.heads[0])
        if self.alibi:
            options["alibi_slopes"] = (2 ** (-8 * (head + 1) / len(head))).to(self.alibi)
        if isinstance(self.sinks, torch.dtype):  # from a bystander to the largest logit
            options["sinks"] = (4 + 5 * torch.cos(1.3 * head)).to(self.sinks)
        elif self.sinks is not None:
            options["sinks"] = torch.full(head.shape, self.sinks)
        return options
