"""Cases whose expected scores come from other projects' code instead of the oracle."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import hal
from hal_conformance.harness import clauses
from hal_conformance.harness.caches import FP8
from hal_conformance.harness.case import Case
from hal_conformance.harness.golden import load_golden
from hal_conformance.indexer.problem import IndexerProblem
from hal_conformance.indexer.recipe import Recipe


def cases(k: int | None) -> Iterator[Case]:
    """Yield each file's call with FP8 queries, and with bf16 ones, which get the tighter tolerance of fp32 sums."""
    for build in (ragged, paged):
        for name, dtype in {"fp8": FP8, "bf16": torch.bfloat16}.items():
            yield Case(f"golden/{build.__name__}-{name}", [functools.partial(build, dtype, k)], clauses.values)
    yield Case("golden/pooled-bf16", [functools.partial(pooled, torch.bfloat16, k)], clauses.values)


def ragged(dtype: torch.dtype, k: int | None, _: np.random.Generator) -> IndexerProblem:
    """Build a call on unpaged keys. The file gives each row's range of keys, and rows with one start are a sequence."""
    golden = load_golden("indexer_ragged.npz")
    starts, q_lens = golden["row_starts"].unique_consecutive(return_counts=True)
    q_starts = torch.cat([q_lens.new_zeros(1), q_lens.cumsum(0)])
    parts = {
        "q": golden["q"].to(dtype),
        "weights": golden["weights"],
        "cache.keys": golden["k"].to(FP8),
        "cache.scales": golden["k_scale"],
        "batch.page_table": None,
        "batch.kv_starts": starts,
        "batch.kv_lens": golden["row_ends"][q_starts[1:] - 1] - starts,
        "batch.q_starts": q_starts,
        "batch.host_q_lens": q_lens.tolist(),
    }
    logits = [row.roll(-int(start)) for row, start in zip(golden["logits"], golden["row_starts"], strict=True)]
    return _problem(parts, k, torch.stack(logits))


def paged(dtype: torch.dtype, k: int | None, _: np.random.Generator) -> IndexerProblem:
    golden = load_golden("indexer_paged.npz")
    cache = hal.IndexerCache.from_packed(golden["cache_bytes"].unflatten(1, (int(golden["page_size"]), -1)))
    parts = {
        "q": golden["q"].flatten(0, 1).to(dtype),
        "weights": golden["weights"],
        "cache.keys": cache.keys,
        "cache.scales": cache.scales,
        "batch.page_table": golden["block_table"],
        "batch.kv_lens": golden["seq_lens"],
    }
    return _problem(parts, k, golden["logits"])


def pooled(dtype: torch.dtype, k: int | None, _: np.random.Generator) -> IndexerProblem:
    """Build DeepSeek-V4's call, whose keys are entries."""
    golden = load_golden("next/v4_attention.npz")
    parts = {
        "q": golden["index_q"].to(dtype),
        "weights": golden["index_weights"],
        "cache.keys": golden["index_cache"].to(dtype),
        "batch.page_table": golden["compressed_table"],
        "batch.kv_lens": golden["seq_lens"],
        "batch.q_starts": golden["cu_seqlens_q"],
        "batch.ratio": int(golden["ratio"]),
        "batch.max_kv_len": int(golden["seq_lens"].max()),
    }
    return _problem(parts, k, golden["scores"])


def _problem(parts: dict[str, Any], k: int | None, logits: torch.Tensor) -> IndexerProblem:
    """Build the problem. `logits` is -inf past each row's end, so the case fails if the oracle's rows end elsewhere."""
    parts["batch.host_kv_lens"] = parts["batch.kv_lens"].tolist()
    problem = Recipe([], k=k, candidates=True).make_problem(parts, logits.shape[1])
    problem.expected = {
        index: row._replace(scores=row.scores.around(logits[index][logits[index].isfinite()]))
        for index, row in problem.expected.items()
    }
    return problem
