"""The recipe of an indexer call: its sizes and options, from which a seed generates the tensors."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from hal_conformance.attention.paging import Paged, Unpaged
from hal_conformance.attention.recipe import Placed, Sequences
from hal_conformance.harness.caches import FP8
from hal_conformance.harness.views import viewed
from hal_conformance.indexer.patterns import Pattern, Tokens, gaussian
from hal_conformance.indexer.problem import IndexerProblem, ScoresProblem, TopkProblem

PAGES_OF_64 = Paged(64)
UNWRITTEN = -1e30  # the initial value of the scores. NaN would be mistaken for the mark of a broken bound


@dataclasses.dataclass(frozen=True)
class Recipe(Sequences):
    """A call of the indexer. It uses only those inherited fields that describe the batch, and `views`."""

    pattern: Pattern = gaussian  # type: ignore[assignment]
    _: dataclasses.KW_ONLY
    heads: int = 16
    size: int = 128
    dtypes: tuple[torch.dtype, torch.dtype] = (FP8, FP8)  # of the queries and of the cached keys
    paging: Paged | Unpaged = PAGES_OF_64
    k: int | None = None  # set for `indexer_topk`, and None for `indexer_scores`
    stable: bool = True
    order: Literal["any", "index"] = "any"
    candidates: bool = False
    shared: bool = False  # whether sequences of equal length get the same keys and last queries in every problem

    def __call__(self, rng: np.random.Generator) -> IndexerProblem:  # type: ignore[override]
        tokens, shape, sequences, batch = self._lay_out(rng)
        q, weights = torch.full((tokens, self.heads, self.size), math.nan), torch.full((tokens, self.heads), math.nan)
        keys, scales = torch.full((*shape, self.size), self.unused), torch.full(shape, self.unused)
        for sequence in sequences:
            own, rows = self._tokens(rng, sequence), slice(sequence.rows.start, sequence.rows.stop)
            q[rows], weights[rows] = own.q, own.weights
            keys.flatten(0, -2)[sequence.slots] = own.keys[sequence.keys]
            scales.flatten()[sequence.slots] = own.scales[sequence.keys]
        parts = {
            "q": q.to(self.dtypes[0]),
            "weights": weights,
            "cache.keys": keys.to(self.dtypes[1]),
            "cache.scales": scales if self.dtypes[1] == FP8 else None,
            **batch,
        }
        reach = shape[0] if (table := parts["batch.page_table"]) is None else table.shape[1] * shape[1]
        return self.make_problem(parts, reach if (most := parts["batch.max_kv_len"]) is None else most // self.ratio)

    def make_problem(self, parts: Mapping[str, Any], width: int) -> IndexerProblem:
        """Return the problem for those inputs, whose scores have `width` columns."""
        rows = len(parts["q"])
        if self.k is None:
            return ScoresProblem(viewed({**parts, "out": torch.full((rows, width), UNWRITTEN)}, self.views))
        out = torch.empty(rows, self.k, 2) if self.candidates else torch.empty(rows, self.k, dtype=torch.int32)
        options = {"k": self.k, "stable": self.stable, "order": self.order, "return_candidates": self.candidates}
        return TopkProblem(viewed({**parts, **options, "out": out}, self.views))

    def _tokens(self, rng: np.random.Generator, sequence: Placed) -> Tokens:
        queries, keys = len(sequence.rows), sequence.length

        def draw(part: int, *shape: int) -> torch.Tensor:
            """Draw values from the last token backwards, so that the last ones do not depend on the count."""
            source = np.random.default_rng([part, keys]) if self.shared else rng
            return torch.from_numpy(source.standard_normal(shape, np.float32)).flip(0)

        q, weights = draw(0, queries, self.heads, self.size), draw(1, queries, self.heads)
        tokens = Tokens(q, weights, draw(2, keys, self.size), (draw(3, keys) / 2).exp())
        self.pattern(tokens)
        return tokens
