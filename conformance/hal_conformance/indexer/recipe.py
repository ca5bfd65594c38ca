"""A call of the indexer as data, and the making of its tensors from a seed."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

import hal
from hal_conformance.attention.paging import Paged, Unpaged
from hal_conformance.caches import FP8
from hal_conformance.indexer.oracle import owned
from hal_conformance.indexer.patterns import Pattern, Tokens, gaussian
from hal_conformance.indexer.problem import IndexerProblem, ScoresProblem, TopkProblem
from hal_conformance.views import View, viewed

PAGES_OF_64 = Paged(64)


@dataclasses.dataclass(frozen=True)
class Recipe:
    kv_lens: Sequence[int]
    q_lens: Sequence[int] | int = 1  # an int stands for a batch without `q_starts`
    pattern: Pattern = gaussian
    _: dataclasses.KW_ONLY
    padding: int = 0  # rows of NaN after the last query
    heads: int = 16
    size: int = 128
    dtypes: tuple[torch.dtype, torch.dtype] = (FP8, FP8)  # of the queries, and of the cache
    paging: Paged | Unpaged = PAGES_OF_64
    shard: hal.Shard | None = None
    indices: torch.dtype = torch.int32
    on_host: bool = True  # whether the batch has its lengths there too
    max_kv_len: int | None = None
    k: int | None = None  # with it the call is one of `indexer_topk`
    stable: bool = True
    order: Literal["any", "index"] = "any"
    candidates: bool = False
    shared: bool = False  # sequences of one length have the same keys and last queries, in every problem
    varied: bool = False  # each problem has the sequences in another order and with fewer keys, in the same layout
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)  # by part

    def but(self, **changes: Any) -> "Recipe":
        return dataclasses.replace(self, **changes)

    def __call__(self, rng: np.random.Generator) -> IndexerProblem:
        q_lens, kv_lens = self._lengths(rng)
        stored = [self._stored(length) for length in kv_lens]
        room = [len(self._stored(length)) for length in self.kv_lens]
        shape, slots, indices = self.paging.place(rng, [range(len(positions)) for positions in stored], room)
        starts = [0, *itertools.accumulate(q_lens)]

        q = torch.full((starts[-1] + self.padding, self.heads, self.size), math.nan)
        weights, keys = torch.full(q.shape[:2], math.nan), torch.full((*shape, self.size), math.nan)
        scales = torch.full(shape, math.nan)
        for b, positions in enumerate(stored):
            tokens = self._tokens(rng, q_lens[b], kv_lens[b] if self.shared else int(positions[-1:].sum()) + 1)
            q[starts[b] : starts[b + 1]], weights[starts[b] : starts[b + 1]] = tokens.q, tokens.weights
            keys.flatten(0, -2)[slots[b]], scales.flatten()[slots[b]] = tokens.keys[positions], tokens.scales[positions]

        indices["kv_lens"] = torch.tensor(kv_lens, dtype=torch.int64)
        indices["q_starts"] = None if isinstance(self.q_lens, int) else torch.tensor(starts)
        batch: dict[str, Any] = {name: at if at is None else at.to(self.indices) for name, at in indices.items()}
        batch |= {"shard": self.shard, "max_kv_len": self.max_kv_len}
        if self.on_host:
            batch |= {"host_kv_lens": kv_lens, "host_q_lens": None if isinstance(self.q_lens, int) else q_lens}
        parts = {
            "q": q.to(self.dtypes[0]),
            "weights": weights,
            "cache.keys": keys.to(self.dtypes[1]),
            "cache.scales": scales if self.dtypes[1] == FP8 else None,
            **{f"batch.{name}": part for name, part in batch.items()},
        }
        reach = shape[0] if (table := indices["page_table"]) is None else table.shape[1] * shape[1]
        return self.pose(parts, reach if self.max_kv_len is None else self.max_kv_len)

    def pose(self, parts: Mapping[str, Any], width: int) -> IndexerProblem:
        """The call on those inputs, whose scores are that wide."""
        rows = len(parts["q"])
        if self.k is None:
            return ScoresProblem(viewed({**parts, "out": torch.full((rows, width), math.nan)}, self.views))
        out = torch.empty(rows, self.k, 2) if self.candidates else torch.empty(rows, self.k, dtype=torch.int32)
        options = {"k": self.k, "stable": self.stable, "order": self.order, "return_candidates": self.candidates}
        return TopkProblem(viewed({**parts, **options, "out": out}, self.views))

    def _lengths(self, rng: np.random.Generator) -> tuple[list[int], list[int]]:
        q_lens = [self.q_lens] * len(self.kv_lens) if isinstance(self.q_lens, int) else list(self.q_lens)
        if not self.varied:
            return q_lens, list(self.kv_lens)
        order = rng.permutation(len(q_lens))
        return [q_lens[b] for b in order], [int(self.kv_lens[b] * rng.uniform(0.3, 1)) for b in order]

    def _stored(self, length: int) -> torch.Tensor:
        """The positions of the keys that this rank has, and has room for."""
        room, shard = self.paging.clamp(length), self.shard or hal.Shard(0, 1)
        return owned(min(length, (room + shard.interleave) * shard.world_size), shard)[:room]

    def _tokens(self, rng: np.random.Generator, queries: int, keys: int) -> Tokens:
        def draw(part: int, *shape: int) -> torch.Tensor:
            """From the last token back."""
            source = np.random.default_rng([part, keys]) if self.shared else rng
            return torch.from_numpy(source.standard_normal(shape, np.float32)).flip(0)

        q, weights = draw(0, queries, self.heads, self.size), draw(1, queries, self.heads)
        tokens = Tokens(q, weights, draw(2, keys, self.size), (draw(3, keys) / 2).exp())
        self.pattern(tokens)
        return tokens
