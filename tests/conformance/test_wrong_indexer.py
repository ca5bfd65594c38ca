"""Each deliberately wrong indexer fails the case meant for it, for the right reason."""

import pytest

import hal
from hal_conformance import wrong
from hal_conformance.indexer import wrong as wrong_indexer
from hal_conformance.outcome import Status

REGISTRY = hal.Registry(extra={"wrong": wrong, "wrong_indexer": wrong_indexer})

INDEXER_SCORES = [
    ("counts_back_from_the_local_length", "known/drafts-on-rank-0", "scores"),
    ("serves_64_heads", "shape/130-heads", "scores"),
    ("rounds_queries_to_fp8", "dtype/bf16-on-fp8", "scores"),
    ("rounds_weights_like_the_queries", "dtype/fp16-on-fp16", "scores"),
    ("flushes_fp8_subnormals", "value/every-fp8-pair", "scores"),
    ("ignores_table_rows", "cache/token-table", "scores"),
    ("sums_otherwise_in_a_decode", "same-scores/short", "same scores"),
]
INDEXER_TOPK = [
    ("returns_local_positions", "known/drafts-on-rank-1", "range"),
    ("drafts_see_each_other", "shard/interleave-3", ""),
    ("ties_go_high", "selection/ties", "ties"),
    ("pads_candidates_with_zeros", "selection/candidates", "padding"),
    ("stops_where_the_workspace_ends", "workspace/pieces-of-candidates", "selection"),
    ("holds_all_scores", "bounded-memory/rows", "bounded memory"),
]

# For each operation, its faults and a case that is too plain to show them.
FAULTS = {"indexer_scores": (INDEXER_SCORES, "shape/7-heads"), "indexer_topk": (INDEXER_TOPK, "selection/plain")}
CAUGHT = [(op, *fault) for op, (faults, _) in FAULTS.items() for fault in faults]


@pytest.mark.parametrize(("op", "kernel", "case", "clause"), CAUGHT)
def test_it_is_caught_by_its_case_and_not_by_plain_input(judge, op, kernel, case, clause):
    status, reason = judge(REGISTRY, "wrong", kernel, case, op)
    assert status is Status.FAILED
    assert reason.startswith(clause)
    assert not reason.startswith("raised")
    assert judge(REGISTRY, "wrong", kernel, FAULTS[op][1], op) == (Status.PASSED, "")


def test_none_is_left_out():
    declared = {(kernel.op, kernel.name) for kernel in REGISTRY.get_backend("wrong").kernels}
    assert declared == {fault[:2] for fault in CAUGHT}
