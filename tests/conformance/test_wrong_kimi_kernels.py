"""Each wrong kernel of `attn_res` and `recurrent_kda` fails the case meant for it, for the right reason."""

import pytest

import hal
from hal_conformance import wrong
from hal_conformance.attn_res import wrong as wrong_attn_res
from hal_conformance.outcome import Status
from hal_conformance.recurrent_kda import wrong as wrong_kda

REGISTRY = hal.Registry(extra={"wrong": wrong, "wrong_attn_res": wrong_attn_res, "wrong_kda": wrong_kda})

ATTN_RES = [
    ("updates_a_copy", "known/padded-rows", "prefix"),
    ("takes_the_size_for_the_stride", "known/padded-rows", "prefix"),
    ("mixes_the_unrounded_sum", "value/sum-is-rounded", "out"),
    ("mixes_the_unrounded_sum", "size/kimi", "out"),
    ("writes_its_block_last", "write/then-read-0", "out"),
    ("always_writes_the_next_block", "write/beyond-the-next", "blocks"),
    ("normalizes_a_rounded_mix", "option/output-norm", "out"),
    ("has_one_epsilon", "value/near-the-epsilons", "out"),
    ("takes_off_no_maximum", "value/scores-far-above-zero", "out"),
    ("takes_off_no_maximum", "value/scores-far-below-zero", "out"),
]
RECURRENT_KDA = [
    ("never_rolls_back", "known/rollback", "out"),
    ("never_rolls_back", "golden/spec-bounded-bf16", ""),
    ("clamps_the_count_to_the_length", "rollback/beyond-the-length", "out"),
    ("padding_goes_to_the_last_slot", "known/strided-pool", "out"),
    ("uses_slot_0", "slots/null-write", "other slots"),
    ("leaves_padding_unwritten", "length/padding", "output written"),
    ("has_keys_first", "size/square", "out"),
    ("goes_on_from_the_stored_state", "dtype/bf16-state", "out"),
    ("has_no_epsilon", "value/near-the-epsilon", "out"),
    ("multiplies_in_tf32", "option/bounded", "out"),
    ("softplus_overflows", "value/extreme-softplus", "out"),
]

# For each operation, its faults and a case that is too plain to show them.
FAULTS = {"attn_res": (ATTN_RES, "option/none"), "recurrent_kda": (RECURRENT_KDA, "option/none")}
CAUGHT = [(op, *fault) for op, (faults, _) in FAULTS.items() for fault in faults]
NAMES = sorted({fault[:2] for fault in CAUGHT})


@pytest.mark.parametrize(("op", "kernel", "case", "clause"), CAUGHT)
def test_it_is_caught(judge, op, kernel, case, clause):
    right = judge(REGISTRY, "reference", "torch", case, op)
    if right.status is Status.NOT_RUN:
        pytest.skip(right.reason)
    assert right.status is Status.PASSED
    status, reason = judge(REGISTRY, "wrong", kernel, case, op)
    assert status is Status.FAILED
    assert reason.startswith(clause)
    assert not reason.startswith("raised")


@pytest.mark.parametrize(("op", "kernel"), NAMES)
def test_it_passes_on_plain_input(judge, op, kernel):
    assert judge(REGISTRY, "wrong", kernel, FAULTS[op][1], op) == (Status.PASSED, "")


def test_none_is_left_out():
    assert sorted((kernel.op, kernel.name) for kernel in REGISTRY.get_backend("wrong").kernels) == NAMES
