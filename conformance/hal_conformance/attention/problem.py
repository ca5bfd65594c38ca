"""An attention call with its right answer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import hal
from hal_conformance.attention.oracle import Answer, Options, oracle, spans
from hal_conformance.problem import Problem, Spread, Tensors, plain

OUTPUTS = ("out", "out.0", "out.1")
TILE = 64
TILE_WORK = 3800  # what a tile of queries and keys costs, however little of it is filled


class AttentionProblem(Problem):
    def __init__(self, parts: Mapping[str, Any]) -> None:
        """`parts` make up the arguments of `Backend.chunked_prefill` or `Backend.decode`, with `out` among them."""
        self.inputs = {name: part for name, part in parts.items() if name not in OUTPUTS}
        self.outputs = {name: part for name, part in parts.items() if name in OUTPUTS}
        self.classes = {"cache": hal.KVCache, "batch": hal.Batch}
        compact = {name: plain(part) for name, part in parts.items()}
        if isinstance(keys := parts["cache.k"], Spread) and keys.every > 1:
            compact["batch.page_table"] = compact["batch.page_table"] // keys.every
        arguments = self.assemble(compact)
        self._call = q, cache, batch = arguments["q"], arguments["cache"], arguments["batch"]
        self._options = {f.name: arguments[f.name] for f in dataclasses.fields(Options) if f.name in arguments}

        table = batch.page_table
        self.empty = not (len(q) and len(batch) and len(cache.k) and (table is None or table.numel()))
        group, window = q.shape[1] // cache.kv_heads, self._options.get("window") or 2**62
        tiles = sum(
            -(-len(span.queries) * group // TILE) * (min(span.length, window + len(span.queries)) // TILE + 2)
            for span in spans(len(q), cache, batch)
        )
        self.work = TILE_WORK * cache.kv_heads * tiles

    @functools.cached_property
    def expected(self) -> Answer:
        return oracle(*self._call, **self._options)

    def check(self, results: Tensors) -> None:
        self.expected.out.compare("out", results["out" if "out" in results else "out.0"])
        if "out.1" in results:
            self.expected.lse.compare("lse", results["out.1"])
