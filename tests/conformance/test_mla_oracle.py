"""The oracle of latent attention agrees with hand and golden answers. Its bounds admit rounding, and little else."""

import math

import numpy as np
import pytest
import torch

import hal
from hal_conformance.attention import sharding
from hal_conformance.attention.paging import Unpaged
from hal_conformance.harness.violation import Violation
from hal_conformance.mla import cases, golden, known_faults, oracle
from hal_conformance.mla.layers import Quantized
from hal_conformance.mla.recipe import Recipe
from hal_conformance.mla.verify import verify_decode, verify_prefill, verify_sparse
from hal_conformance.outcome import NotRun
from hal_conformance.plan import CASES

INF = math.inf
OPS = {"mla_prefill": verify_prefill, "mla_decode": verify_decode, "sparse_mla": verify_sparse}
KNOWN = {"probe": known_faults.PROBE, "replay": known_faults.REPLAYS[1]} | known_faults.ONE_QUERY


def build(recipe):
    return recipe(np.random.default_rng(0))


def expect(recipe, rows, outs, lses):
    out, lse = build(recipe).expected
    assert out.value[list(rows), -1, -1].tolist() == pytest.approx(outs, abs=1e-3)
    assert lse.value[list(rows), -1].tolist() == pytest.approx(lses, abs=1e-4)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("name", "outs", "lses"),
    [
        ("probe", [10], [3.0445]),
        ("padded-requests", [2, 4, 0, 0], [math.log(5), math.log(9), -INF, -INF]),
        ("page-past-2^31", [74.5], [math.log(150)]),
        ("replay", [127.5, 8, 0, 0], [math.log(256), math.log(17), 0, -INF]),
    ],
)
def test_known_answers(op, name, outs, lses):
    expect(KNOWN[name].but(op=op), range(len(outs)), outs, lses)


def test_a_chunk_after_a_long_context():
    expect(known_faults.LSE_BASE, [199, 200, 203], [0.0625, 1, 1], [8.0709, 0, math.log(4)])


def test_sparse_padding():
    expect(known_faults.SPARSE_PADDING.but(q_lens=2), [0, 1], [10, 0], [1.0986, -INF])


@pytest.mark.parametrize(("rank", "counts", "means"), [(0, [6, 7, 7], [5, 6, 6]), (1, [6, 6, 7], [6, 6, 7])])
def test_draft_tokens_across_shards(rank, counts, means):
    recipe = known_faults.PROBE.but(kv_lens=[14], q_lens=3, shard=hal.Shard(rank, 2))
    expect(recipe, range(3), means, [math.log(count) for count in counts])


def test_tokens_are_dealt_in_runs():
    assert [sharding.held(hal.Shard(rank, 4, 2), 5).tolist() for rank in range(4)] == [[0, 1], [2, 3], [4], []]
    assert sharding.held(hal.Shard(3, 4, 2), 99)[5] == sharding.clamped(hal.Shard(3, 4, 2), 99, room=5) == 23


@pytest.mark.parametrize(("op", "name"), [(op, name) for op, named in golden.BUILDERS.items() for name in named])
def test_it_agrees_with_the_golden_files(op, name):
    try:
        problem = golden.BUILDERS[op][name](torch.float32, None)
    except NotRun as reason:
        pytest.skip(str(reason))
    theirs = problem.expected
    del problem.expected
    for ours, other in zip(problem.expected, theirs, strict=True):
        torch.testing.assert_close(ours.value, other.value, atol=1e-6, rtol=1e-6)


def test_the_absorbed_form_is_the_expanded_one():
    call = build(cases.SHORT.but(op="mla_prefill", dtype=torch.float32, fp8="fp32", packed=False)).arguments
    q, cache, batch = call["q"].double(), call["cache"], call["batch"]
    to_keys, to_values = call["kv_b_proj"].double().unflatten(0, (2, -1)).split([32, 48], 1)
    out, lse = oracle.absorbed(torch.einsum("thn,hnc->thc", q[..., :32], to_keys), q[..., 32:], cache, batch, scale=0.1)
    expanded = oracle.expanded(q, cache, call["kv_b_proj"], batch, scale=0.1)
    torch.testing.assert_close(torch.einsum("thc,hvc->thv", out.value, to_values), expanded.out.value)
    torch.testing.assert_close(lse.value, expanded.lse.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["mla_prefill", "mla_decode"])
@pytest.mark.parametrize("coarse", [False, True])
def test_a_kernel_may_round_all_that_the_contract_names(op, dtype, coarse):
    recipe = cases.TILES.but(kv_lens=[90], q_lens=20, paging=Unpaged(), fp8="fp32", gain=128, causal=False)
    problem = build(recipe.but(op=op, dtype=dtype, coarse=coarse))
    call, cache = problem.arguments, problem.arguments["cache"]
    latent = (cache.latent.float() * cache.scales.repeat_interleave(128, 1)).to(dtype).float()
    if op == "mla_prefill":
        q, (k, v) = call["q"], (latent @ call["kv_b_proj"].float().T).to(dtype).view(90, 2, 2, 128).unbind(2)
    else:
        q, k = torch.cat([call["q_latent"], call["q_rope"]], 2), latent[:, None].expand(90, 2, 512)
        v = k
    k = torch.cat([k.float(), cache.rope.to(dtype).float()[:, None].expand(90, 2, 64)], 2)
    scores = torch.einsum("thd,jhd->thj", q.float(), k) * call["scale"]
    weights = (scores - scores.amax(2, keepdim=True)).exp()
    out = torch.einsum("thj,jhd->thd", weights.to(dtype).float(), v.float()) / weights.sum(2, keepdim=True)
    problem.check({"out.0": out.to(dtype), "out.1": scores.logsumexp(2)})


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("recipe", [cases.SHORT, cases.FULL, cases.TILES], ids=["small", "real", "656-bytes"])
def test_the_bounds_are_small_where_nothing_needs_rounding(op, recipe):
    out, lse = build(recipe.but(op=op, q_lens=2)).expected
    assert out.error.median() < 1e-2
    assert lse.error.max() < (1e-2 if op == "mla_prefill" else 5e-4)


@pytest.mark.parametrize("op", OPS)
def test_verify_checks_the_rows_that_it_is_given(op):
    arguments = build(cases.SHORT.but(op=op, q_lens=3, layer=Quantized)).arguments
    result = getattr(hal.get_backend("reference"), op)(**arguments)
    OPS[op](result, **arguments)
    result[0][4, 1, 2] += 0.1
    OPS[op](result, **arguments, rows=[0, 3, -1])
    with pytest.raises(Violation, match=r"out: expected .* at \[4, 1, 2\]"):
        OPS[op](result, **arguments, rows=[3, 4])
    with pytest.raises(Violation, match="shape"):
        OPS[op](result[0].float(), **arguments)


def test_verify_prefill_checks_the_heads_that_it_is_given():
    arguments = build(cases.SHORT.but(op="mla_prefill", heads=3)).arguments
    result = hal.get_backend("reference").mla_prefill(**arguments)
    result[1][4, 1] += 0.1
    verify_prefill(result, **arguments, heads=slice(0, 3, 2))
    with pytest.raises(Violation, match="lse"):
        verify_prefill(result, **arguments, heads=slice(1, 2))


@pytest.mark.parametrize("op", OPS)
def test_the_cases_make_a_kernel_compile_few_times(op):
    recipes = [builder for case in CASES[op] for builder in case.builders if isinstance(builder, Recipe)]
    alike = {"ue8m0": "fp32", "tensor": "float"}  # scales that a kernel reads with the same code
    assert len({(r.dtype, r.sizes, alike.get(r.fp8, r.fp8), r.fp8_rope) for r in recipes}) <= 15
