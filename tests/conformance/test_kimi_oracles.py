"""The oracles of `attn_res` and `recurrent_kda` give the answers that can be worked out on paper, and vLLM's."""

import numpy as np
import pytest
import torch

from hal_conformance.attn_res import cases as attn_res
from hal_conformance.attn_res.problem import AttnResProblem, golden_attn_res
from hal_conformance.outcome import NotRun
from hal_conformance.recurrent_kda import cases as kda
from hal_conformance.recurrent_kda.problem import KDAProblem, golden_kda


def answer(cases, name):
    return cases.TABLE[name](np.random.default_rng(0)).expected


def test_equal_scores_give_the_mean_of_the_sources():
    out, prefix, blocks = answer(attn_res, "known/strided-bank")
    assert (out.value == 3).all() and (prefix == 6).all() and (blocks[:, 3] == 6).all()
    assert (answer(attn_res, "known/no-blocks").out.value == 6).all()


def test_a_rollback_starts_from_the_last_accepted_slot():
    out, slots, states = answer(kda, "known/rollback")
    halves = pytest.approx([4, 2.5, 1.75, 1.375], rel=1e-5)
    assert (out.value[:, 0, 0] * 128**0.5).tolist() == halves
    assert (slots, states.value[:, 0, 0, 0].tolist()) == ([5, 2, 7, 3], halves)
    assert (states.value[..., 1:] == 7).all()


def test_padding_gives_zeros_and_writes_nothing():
    out, slots, _ = answer(kda, "known/strided-pool")
    assert (slots, out.value.flatten(1).any(1).tolist()) == ([3, 6], [True, False, True, False, False])


GOLDEN = [
    *((AttnResProblem, golden_attn_res, {"name": "attn_res", "profile": n}) for n in range(9)),
    *((KDAProblem, golden_kda, {"name": name}) for name in kda.GOLDEN),
]


@pytest.mark.parametrize(("kind", "build", "which"), GOLDEN)
def test_it_agrees_with_the_golden_files(kind, build, which):
    try:
        golden = build(None, dtype=torch.float32, **which)
    except NotRun as reason:
        pytest.skip(str(reason))
    own = kind({**golden.inputs, **golden.outputs, **golden.updated})
    torch.testing.assert_close(own.expected.out.value, golden.expected.out.value, rtol=1e-6, atol=1e-6)
    assert own.expected.out.error.max() < 1e-3
