"""A call of `compressed_attention` with its expected result."""

import functools
from collections.abc import Mapping
from typing import Any

import hal
from hal_conformance.attention.marks import Marks
from hal_conformance.attention.oracle import Answer
from hal_conformance.attention.problem import TILE, TILE_WORK, SoftmaxProblem
from hal_conformance.attention.spans import spans
from hal_conformance.compressed_attention import oracle
from hal_conformance.harness.problem import Spread


class CompressedProblem(SoftmaxProblem):
    def __init__(self, parts: Mapping[str, Any]) -> None:
        cache = hal.MLACache.from_packed if "cache.packed" in parts else hal.MLACache
        super().__init__(parts, False, cache=cache, compressed=cache, compressed_batch=hal.Batch)
        call, entries = self.arguments, [0] * len(self.spans)
        if isinstance(pool := parts.get("compressed.packed"), Spread):
            call["compressed_batch"].page_table = call["compressed_batch"].page_table // pool.every
        tokens, heads, _ = call["q"].shape
        self.empty = not (tokens and len(call["batch"]) and call["batch"].reach(call["cache"]))
        if "positions" in call:
            entries = [call["positions"].shape[1]] * len(entries)
        elif "compressed" in call:
            entries = [span.clamped_length for span in spans(tokens, call["compressed"], call["compressed_batch"])]
        tiles = sum(
            min(len(span.queries), tokens) * ((min(span.clamped_length, call["window"]) + count) // TILE + 2)
            for span, count in zip(self.spans, entries, strict=False)
        )
        self.work = TILE_WORK * tiles * -(-heads // TILE)

    def _run_oracle(self) -> Answer:
        return oracle.oracle(self.arguments)

    @functools.cached_property
    def marks(self) -> Marks:
        return oracle.marks(self.arguments)
