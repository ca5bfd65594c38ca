"""Cases whose expected results come from vLLM's and SGLang's kernels instead of the oracle."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hal_conformance.attention.problem import AttentionProblem
from hal_conformance.harness import clauses
from hal_conformance.harness.caches import FP8
from hal_conformance.harness.case import Case
from hal_conformance.harness.golden import load_golden
from hal_conformance.harness.problem import Tensors

FEATURES = ("plain", "window", "softcap", "alibi", "sinks", "window_sinks", "window_softcap_alibi", "noncausal")


def cases(decode: bool) -> Iterator[Case]:
    builders: dict[str, Any] = {}
    for name, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        builders[f"token-table-{name}"] = functools.partial(token_table, dtype=dtype)
        for features in FEATURES[: -1 if decode else None]:
            builders[f"{features}-{name}"] = functools.partial(paged, "paged_attention", features, dtype, decode)
    for features in ("plain", "window_sinks"):
        builders[f"fp8-{features}"] = functools.partial(paged, "paged_attention_fp8", features, torch.bfloat16, decode)
    for name, build in builders.items():
        yield Case(f"golden/{name.replace('_', '-')}", [build], clauses.values)


def paged(file: str, features: str, dtype: torch.dtype, decode: bool, _: np.random.Generator) -> AttentionProblem:
    """Build a call on a paged cache from a golden file. A decode takes the last query of each sequence."""
    golden = load_golden(f"{file}.npz")
    starts = golden["cu_seqlens_q"]
    rows = starts[1:] - 1 if decode else slice(None)
    stored = FP8 if "k_scale" in golden else dtype
    options = {"window": "window", "softcap": "softcap", "alibi": "alibi_slopes", "sinks": "sinks"}
    names = ["scale", *(options[feature] for feature in features.split("_") if feature in options)]
    parts = {
        "q": golden["q"][rows].to(dtype),
        "cache.k": golden["k_cache"].to(stored),
        "cache.v": golden["v_cache"].to(stored),
        **{f"cache.{name}": golden[name].item() for name in ("k_scale", "v_scale") if name in golden},
        "batch.page_table": golden["block_table"],
        **({} if decode else {"batch.q_starts": starts, "batch.host_q_lens": starts.diff().tolist()}),
        **{name: golden[name] if golden[name].ndim else golden[name].item() for name in names},
        **({"causal": False} if features == "noncausal" else {}),
    }
    return _problem(parts, golden["seq_lens"], golden[f"out_{features}"][rows])


def token_table(_: np.random.Generator, *, dtype: torch.dtype) -> AttentionProblem:
    golden = load_golden("token_decode.npz")
    parts = {
        "q": golden["q"].to(dtype),
        "cache.k": golden["k_buffer"][:, None].to(dtype),
        "cache.v": golden["v_buffer"][:, None].to(dtype),
        "batch.page_table": golden["req_to_token"],
        "batch.table_rows": golden["req_idx"],
        "scale": golden["scale"].item(),
    }
    return _problem(parts, golden["seq_lens"], golden["out"])


def ranges(mask: str, _: np.random.Generator) -> AttentionProblem:
    golden = load_golden("next/mask_ranges.npz")
    parts = {
        "batch.q_starts": golden["cu_seqlens_q"],
        "key_ranges": golden[f"key_ranges_{mask}"],
        "causal": mask == "chunk",
    }
    return _masked(golden, parts, golden[f"out_{mask}"])


def tree(variant: str, _: np.random.Generator) -> AttentionProblem:
    golden = load_golden("next/mask_tree.npz")
    parts = {"tree_mask": golden["tree_mask"].bool(), "key_ranges": golden.get(f"key_ranges_{variant}")}
    return _masked(golden, parts, golden[f"out_{variant}"])


def _masked(golden: Tensors, masks: dict[str, Any], out: torch.Tensor) -> AttentionProblem:
    parts = {"q": golden["q"], "cache.k": golden["k_cache"], "cache.v": golden["v_cache"]}
    more = {"batch.page_table": golden["block_table"], "scale": golden["scale"].item()}
    return _problem(parts | more | masks, golden["seq_lens"], out)


def _problem(parts: dict[str, Any], lengths: torch.Tensor, out: torch.Tensor) -> AttentionProblem:
    more = {"batch.kv_lens": lengths, "batch.host_kv_lens": lengths.tolist(), "out": out.to(parts["q"].dtype)}
    problem = AttentionProblem(parts | more)
    problem.expected = problem.expected._replace(out=problem.expected.out.around(out))
    return problem
