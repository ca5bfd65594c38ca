"""Each wrong kernel of the candidates and the latent writes fails the case meant for it, and passes a plain one."""

import pytest

import hal
from hal_conformance import wrong
from hal_conformance.candidates import wrong as candidates
from hal_conformance.outcome import Status
from hal_conformance.write_latent import wrong as write_latent

REGISTRY = hal.Registry(extra={"wrong": wrong, "wrong_candidates": candidates, "wrong_write_latent": write_latent})

PACK_TOPK = [
    ("ignores_the_interleave", "shard/local-5-is-token-23", "position"),
    ("shifts_the_position_too", "starts/ragged", "position"),
    ("loses_the_sign_of_zero", "value/zeros-bf16", "score"),
]
MERGE_TOPK = [
    ("ties_go_to_the_earlier_candidate", "size/plain-any", "ties"),
    ("takes_minus_inf_for_padding", "padding/loses-to-minus-inf", "count"),
    ("lets_padding_compete", "known/empty-rank-k-3", "count"),
    ("ranks_by_the_bits", "value/zeros", "ties"),
    ("rounds_positions_by_adding_a_half", "position/just-under-2^24-any", "range"),
]
WRITE_MLA = [
    ("rounds_up_by_a_logarithm", "scale/powers-of-two-fp32", "stored"),
    ("always_rounds_the_scale", "cache/packed-fp32-scales", "stored"),
    ("writes_scales_to_a_copy", "cache/packed", "stored"),
]
WRITE_INDEXER = [
    ("takes_the_floor_of_a_latent", "scale/floors", "stored"),
    ("stores_a_scale_for_padding", "slots/only-padding", "other slots"),
]

# For each operation, its faults and a case that is too plain to show them.
FAULTS = {
    "pack_topk": (PACK_TOPK, "shard/whole"),
    "merge_topk": (MERGE_TOPK, "size/one-candidate"),
    "write_mla": (WRITE_MLA, "slots/first-and-last"),
    "write_indexer": (WRITE_INDEXER, "slots/first-and-last"),
}
CAUGHT = [(op, *fault) for op, (faults, _) in FAULTS.items() for fault in faults]


@pytest.mark.parametrize(("op", "kernel", "case", "clause"), CAUGHT)
def test_it_is_caught_by_its_case_and_not_by_a_plain_one(judge, op, kernel, case, clause):
    status, reason = judge(REGISTRY, "wrong", kernel, case, op)
    assert (status, reason.partition(":")[0]) == (Status.FAILED, clause)
    assert judge(REGISTRY, "wrong", kernel, FAULTS[op][1], op) == (Status.PASSED, "")


def test_none_is_left_out():
    declared = {(kernel.op, kernel.name) for kernel in REGISTRY.get_backend("wrong").kernels}
    assert declared == {fault[:2] for fault in CAUGHT}
