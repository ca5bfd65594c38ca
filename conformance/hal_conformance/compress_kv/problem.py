"""A call of `compress_kv` with its expected result."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import hal
from hal_conformance.attention.marks import Marks, compare_rows
from hal_conformance.attention.oracle import Answer
from hal_conformance.compress_kv.oracle import oracle
from hal_conformance.harness.golden import load_golden
from hal_conformance.harness.problem import Problem, Spread, Tensors, plain
from hal_conformance.harness.tolerance import Bounded

TILE_TOKENS, TILE_CHANNELS, TILE_WORK = 4, 128, 2500


class CompressProblem(Problem):
    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.inputs, self.outputs = {name: part for name, part in parts.items() if name != "out"}, {"out": parts["out"]}
        self.classes = {"history": hal.KVCache, "batch": hal.Batch}
        compact = {name: plain(part) for name, part in parts.items()}
        if isinstance(pool := parts["history.k"], Spread):
            compact["batch.page_table"] = compact["batch.page_table"] // pool.every
        self._call = call = self.assemble(compact)
        (tokens, size), batch = call["out"].shape, call["batch"]
        self.empty = not (tokens and len(batch) and batch.reach(call["history"]))
        self.work = TILE_WORK * (tokens // max(call["ratio"], TILE_TOKENS) + len(batch)) * -(-size // TILE_CHANNELS)

    @functools.cached_property
    def expected(self) -> tuple[Bounded, Marks]:
        return oracle(self._call)

    def check(self, results: Tensors) -> None:
        out, marks = self.expected
        compare_rows(Answer(out, out), marks, results["out"], None, range(len(out.value)))


def golden(name: str, dtype: torch.dtype, _: np.random.Generator) -> CompressProblem:
    """Build a problem whose expected result comes from a golden file instead of the oracle."""
    file = load_golden(f"next/v4_compress_{name}.npz")
    parts = {
        **{name: file[name].to(dtype) for name in ("kv", "gates", "bias", "out")},
        "history.k": file["history_kv"][:, :, None].to(dtype),
        "history.v": file["history_gates"][:, :, None].to(dtype),
        "batch.page_table": file["block_table"],
        "batch.kv_lens": file["seq_lens"],
        "batch.q_starts": file["cu_seqlens_q"],
    }
    problem = CompressProblem({**parts, "ratio": int(file["ratio"]), "overlap": bool(file["overlap"])})
    out, marks = problem.expected
    problem.expected = out.around(file["out"]), marks
    return problem
