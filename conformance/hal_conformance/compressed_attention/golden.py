"""Cases whose expected results come from other projects' code for DeepSeek-V4 instead of the oracle."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hal_conformance.compressed_attention.problem import CompressedProblem
from hal_conformance.harness import clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.golden import load_golden
from hal_conformance.harness.problem import Tensors
from hal_conformance.mla.golden import DTYPES


def cases() -> Iterator[Case]:
    for suffix, dtype in DTYPES.items():
        for seen in ("window", "all", "selected"):
            yield Case(f"golden/{seen}-{suffix}", [functools.partial(_floats, seen, dtype)], clauses.values)
        yield Case(f"golden/584-bytes-{suffix}", [functools.partial(_bytes, dtype)], clauses.values)


def _floats(seen: str, dtype: torch.dtype, _: np.random.Generator) -> CompressedProblem:
    golden = load_golden("next/v4_attention.npz")
    parts: dict[str, Any] = {"positions": golden["positions"]} if seen == "selected" else {}
    caches = {"cache": "kv_cache"} | ({} if seen == "window" else {"compressed": "compressed_cache"})
    for name, key in caches.items():
        parts |= {f"{name}.packed": golden[key].to(dtype), f"{name}.latent_size": 16, f"{name}.rope_size": 16}
    return _problem(parts, golden, dtype, golden[f"out_{seen}"])


def _bytes(dtype: torch.dtype, _: np.random.Generator) -> CompressedProblem:
    """One pool holds the pages of both caches."""
    golden = load_golden("next/v4_fp8_cache.npz")
    pool = golden["cache_bytes"].unflatten(1, (int(golden["page_size"]), 584))
    return _problem({"cache.packed": pool, "compressed.packed": pool}, golden, dtype, golden["out"])


def _problem(parts: dict[str, Any], golden: Tensors, dtype: torch.dtype, out: torch.Tensor) -> CompressedProblem:
    tables = {"batch": "block_table"}
    if "compressed.packed" in parts:
        tables["compressed_batch"], parts["compressed_batch.ratio"] = "compressed_table", int(golden["ratio"])
    for name, table in tables.items():
        fields = {"page_table": golden[table], "kv_lens": golden["seq_lens"], "q_starts": golden.get("cu_seqlens_q")}
        parts |= {f"{name}.{field}": part for field, part in fields.items()}
    options = {"scale": golden["scale"].item(), "window": int(golden["window"]), "sinks": golden["sinks"]}
    problem = CompressedProblem({**parts, **options, "q": golden["q"].to(dtype), "out": out.to(dtype)})
    problem.expected = problem.expected._replace(out=problem.expected.out.around(out))
    return problem
