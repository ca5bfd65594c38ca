"""An attention call with its expected result."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

import hal
from hal_conformance.attention.marks import Marks, compare_rows, marks_of
from hal_conformance.attention.oracle import Answer, Options, oracle
from hal_conformance.attention.spans import spans
from hal_conformance.harness.problem import Problem, Spread, Tensors, plain

OUTPUTS = ("out", "out.0", "out.1")
TILE = 64
TILE_WORK = 3800  # the cost of one tile of queries and keys, however little of it is filled


class SoftmaxProblem(Problem):
    """A call of any kind of attention."""

    def __init__(self, parts: Mapping[str, Any], decode: bool, **classes: Callable[..., object]) -> None:
        """`parts` make up the arguments of the `Backend` method, with `out` among them."""
        self.inputs = {name: part for name, part in parts.items() if name not in OUTPUTS}
        self.outputs = {name: part for name, part in parts.items() if name in OUTPUTS}
        self.classes = {"batch": hal.Batch, **classes}
        compact = {name: plain(part) for name, part in parts.items()}
        if (every := max((part.every for part in parts.values() if isinstance(part, Spread)), default=1)) > 1:
            compact["batch.page_table"] = compact["batch.page_table"] // every
        self.arguments = arguments = self.assemble(compact)
        self.options = {f.name: arguments[f.name] for f in dataclasses.fields(Options) if f.name in arguments}

        q, cache, batch = arguments["q" if "q" in parts else "q_latent"], arguments["cache"], arguments["batch"]
        indices = [index for index in (batch.page_table, arguments.get("positions")) if index is not None]
        self.empty = not (len(q) and len(batch) and cache.pages and all(map(torch.numel, indices)))
        self.spans = list(spans(len(q), cache, batch))
        self._tokens, self._decode = len(q), decode

    @abc.abstractmethod
    def _run_oracle(self) -> Answer: ...

    @functools.cached_property
    def expected(self) -> Answer:
        return self._run_oracle()

    @functools.cached_property
    def marks(self) -> Marks:
        call = self.arguments
        return marks_of(self._tokens, call["cache"], call["batch"], Options(**self.options), self._decode)

    def without_lse(self) -> Problem:
        if "out.1" not in self.outputs:
            return self
        problem = copy.copy(self)
        problem.inputs, problem.outputs = {**self.inputs, "return_lse": False}, {"out": self.outputs["out.0"]}
        return problem

    def _work(self, kv_heads: int, group: int) -> int:
        shard, window = self.arguments["batch"].shard, self.options.get("window") or 2**62
        keys_per_tile = TILE * (shard.world_size if shard else 1)
        sizes = [(min(len(span.queries), self._tokens), span.clamped_length) for span in self.spans]
        tiles = sum(
            -(-queries * group // TILE) * (min(keys, window + queries) // keys_per_tile + 2) for queries, keys in sizes
        )
        return TILE_WORK * kv_heads * tiles

    def check(self, results: Tensors) -> None:
        out = results["out" if "out" in results else "out.0"]
        compare_rows(self.expected, self.marks, out, results.get("out.1"), range(self._tokens))


class AttentionProblem(SoftmaxProblem):
    """A call of `chunked_prefill` or `decode`."""

    def __init__(self, parts: Mapping[str, Any], decode: bool = False) -> None:
        super().__init__(parts, decode, cache=hal.KVCache)
        self._call = q, cache, _ = self.arguments["q"], self.arguments["cache"], self.arguments["batch"]
        self.work = self._work(cache.kv_heads, q.shape[1] // cache.kv_heads)

    def _run_oracle(self) -> Answer:
        return oracle(*self._call, **self.options)
