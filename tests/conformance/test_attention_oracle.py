"""The oracles of the attention operations give the answers worked out by hand, and their bounds are tight."""

import math

import numpy as np
import pytest
import torch

import hal
from hal_conformance.attention import known_faults, small_weights
from hal_conformance.attention.cases import BASE, EVERYTHING
from hal_conformance.attention.paging import BadPage, Paged
from hal_conformance.attention.verify import verify
from hal_conformance.harness.problem import plain
from hal_conformance.harness.views import changed
from hal_conformance.harness.violation import Violation
from hal_conformance.merge_attention.cases import TABLE as MERGES
from hal_conformance.mla import small_weights as mla_small_weights
from hal_conformance.plan import CASES
from hal_conformance.write_kv.oracle import NUMBERS, quantize

INF = math.inf
KNOWN = {"probe": known_faults.PROBE, "replay": known_faults.REPLAYS[1]} | known_faults.ONE_QUERY | known_faults.CHUNKS
KNOWN["alibi-both-ways"] = known_faults.ALIBI_BOTH_WAYS


def build(recipe):
    return recipe(np.random.default_rng(0))


def arguments_of(problem):
    return problem.assemble({name: plain(part) for name, part in {**problem.inputs, **problem.outputs}.items()})


@pytest.mark.parametrize(
    ("name", "rows", "outs", "lses"),
    [
        ("probe", [0], [10], [3.0445]),
        ("padded-requests", range(4), [2, 4, 0, 0], [math.log(5), math.log(9), -INF, -INF]),
        ("page-past-2^31", [0], [74.5], [math.log(150)]),
        ("window-edge", [0, 9], [26.5, 35.5], [2.0794] * 2),
        ("window-in-a-chunk", [0, 9], [26.5, 35.5], [2.0794] * 2),
        ("causal-in-a-chunk", [0, 9], [15, 19.5], [math.log(31), math.log(40)]),
        ("fp8-scales", [0], [0.3655], [math.log(1 + math.e)]),
        ("softcap-overflow", [0], [1], [30]),
        ("sink-counts-once", [0], [0.5], [math.log(8192)]),
        ("replay", range(4), [127.5, 8, 0, 0], [math.log(256), math.log(17), 0, -INF]),
        ("alibi-both-ways", [0, 63], [1.5415, 61.4585], [0.9328] * 2),
        ("lse-base", [199, 200, 203], [0.0625, 1, 1], [8.0709, 0, math.log(4)]),
    ],
)
def test_known_answers(name, rows, outs, lses):
    out, lse = build(KNOWN[name]).expected
    assert out.value[list(rows), -1, -1].tolist() == pytest.approx(outs, abs=1e-4)
    assert lse.value[list(rows), -1].tolist() == pytest.approx(lses, abs=1e-4)


def test_a_query_head_reads_the_head_of_its_group():
    out, _ = build(KNOWN["28-heads-on-4"]).expected
    assert out.value[0, :, 0].tolist() == pytest.approx([head // 7 + 1 for head in range(28)])


@pytest.mark.parametrize(
    ("changes", "allowed", "required"),
    [
        ({}, [], []),
        ({"paging": Paged(4, width=2)}, [0, 1, 2], [1, 2]),
        ({"paging": Paged(4, width=2), "causal": False}, [0, 1, 2], [0, 1, 2]),
        ({"paging": Paged(4, width=1), "shard": hal.Shard(1, 2)}, [0, 1, 2], [2]),
        ({"paging": Paged(1, bad=[BadPage(0, 6, -1)]), "window": 2}, [0, 1, 2], [0]),
        ({"paging": Paged(1, bad=[BadPage(0, 5, -1)]), "window": 2}, [], []),
        ({"max_kv_len": 9}, [0, 1, 2], []),
        ({"max_q_len": 2}, [0, 1, 2], []),
        ({"decode": True}, [0, 1, 2], []),
        ({"views": {"batch.q_starts": changed({2: 6})}}, [3, 4], []),
        ({"views": {"batch.q_starts": changed({2: 2})}}, [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
    ],
)
def test_which_rows_may_and_must_be_marked(changes, allowed, required):
    """The queries are at positions 7, 8 and 9 of the first sequence and 2 of the second. The last row is padding."""
    marks = build(BASE.but(kv_lens=[10, 3], q_lens=[3, 1], padding=1, hints="none", **changes)).marks
    assert [rows.nonzero()[:, 0].tolist() for rows in marks] == [allowed, required]


@pytest.mark.parametrize("op", ["chunked_prefill", "mla_prefill", "mla_decode", "sparse_mla"])
@pytest.mark.parametrize("before", [0, 256])
def test_the_closed_form_for_small_weights_is_the_oracle_s_answer(monkeypatch, op, before):
    monkeypatch.setattr(small_weights, "KEYS", 256)
    monkeypatch.setattr(mla_small_weights, "KEYS", 256)
    recipe = small_weights.Recipe(kv_heads=2) if op == "chunked_prefill" else mla_small_weights.Recipe(op=op)
    problem = build(recipe.but(sequences=2, queries=3, before=before))
    for closed, worked in zip(problem.expected, problem._run_oracle(), strict=True):
        torch.testing.assert_close(closed.value, worked.value, rtol=1e-12, atol=0)


def test_a_known_merge():
    out, lse = build(MERGES["known/lse-base"]).expected
    assert out.value[:, 0, 0].tolist() == pytest.approx([0.0625, 1])
    assert lse.value[:, 0].tolist() == pytest.approx([8.0709, math.log(4)], abs=1e-4)


def test_rounding_to_fp8():
    assert NUMBERS.tolist() == torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()
    rows = torch.tensor([[34.0, 38.0, 34.001, -1e9, INF, 2**-9, math.nan]])
    assert quantize(rows, 2.0)[0].tolist() == pytest.approx([16, 20, 18, -448, 448, 0, math.nan], nan_ok=True)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 2e-3), (torch.float16, 5e-3), (torch.bfloat16, 3e-2)])
def test_the_bounds_are_small(dtype, most):
    out, lse = build(BASE.but(dtype=dtype)).expected
    assert out.error.max() < most
    assert out.error.median() < most / 5
    assert lse.error.max() < 1e-4


def test_verify_checks_the_rows_that_it_is_given():
    arguments = arguments_of(build(BASE.but(**EVERYTHING)))
    result = hal.get_backend("reference").chunked_prefill(**arguments)
    verify(result, **arguments)
    result[0][41, 1, 2] += 0.1
    verify(result, **arguments, rows=[0, 40, -1])
    with pytest.raises(Violation, match=r"out: expected .* at \[41, 1, 2\]"):
        verify(result, **arguments, rows=[3, 41])
    with pytest.raises(Violation, match="shape"):
        verify(result[0].float(), **arguments)


def test_the_cases_make_a_kernel_compile_few_times():
    forms, int8_forms = set(), set()
    for op in ("chunked_prefill", "decode"):
        for recipe in (b for case in CASES[op] for b in case.builders if isinstance(b, type(BASE))):
            extras = bool(recipe.softcap or recipe.alibi)
            form = recipe.dtype, bool(recipe.fp8), recipe.size, recipe.value_size, extras
            (int8_forms if recipe.int8 else forms).add(form)
    assert len(forms) <= 20
    assert len(int8_forms) <= 4
