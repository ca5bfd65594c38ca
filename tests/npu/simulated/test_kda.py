"""The delta rule beyond the suite's cases: slot 0, a CANN without its kernel or with the first, warmup, and costs."""

import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hal
from ascend_simulator import costs, runtime
from ascend_simulator.stand_ins import recurrent
from hal_conformance.chunked_kda import recipe as chunked_kda
from hal_conformance.conv import recipe as conv
from hal_conformance.fused.cases import SHORT_GDN as PROMPTS
from hal_conformance.recurrent_kda.recipe import Recipe
from hal_npu import chunked_gdn, kda, platform

pytestmark = pytest.mark.usefixtures("only_on_a2")

BASE = Recipe(heads=2, sizes=(128, 128))
PLAIN = BASE.but(lengths=[1] * 3, steps=None, bounds=False)


def on_npu(recipe):
    problem = recipe(np.random.default_rng(0))
    parts = {**problem.inputs, **problem.updated}
    return problem, {name: part.npu() if torch.is_tensor(part) else part for name, part in parts.items()}


@pytest.mark.parametrize(
    ("kernel", "recipe"),
    [
        ("aclnn", PLAIN.but(slots=[0, 2, -1])),
        ("aclnn", PLAIN.but(slots=[0, 0, 0])),
        ("aclnn", BASE.but(slots=[4, 0, 0, 0, 0, 0], accepted=[1, 1])),
        ("vanilla", PLAIN.but(slots=[0, 2, -1])),
    ],
)
def test_slot_0_may_change_at_any_time(backend, kernel, recipe):
    _, arguments = on_npu(recipe)
    null, history = arguments["state"][0], []

    class OtherStream(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            null.fill_(len(history))
            result = operator(*args, **kwargs or {})
            history.append(torch.equal(null, torch.full_like(null, len(history))))
            return result

    with OtherStream():  # past the simulator's audit, as looking at the slot syncs
        type(backend).recurrent_kda.__wrapped__(backend, **arguments, kernel=kernel)
    assert set(history) == {True}


@pytest.mark.parametrize(("recipe", "launches"), [(PLAIN, 1), (BASE, 2)])
def test_it_is_the_default_and_copies_no_state(backend, recipe, launches):
    assert kda.takes_long_sequences()
    problem, arguments = on_npu(recipe)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    with runtime.tracing() as trace:
        out = backend.recurrent_kda(**arguments)
    assert torch.npu.max_memory_allocated() - before < arguments["state"][0].nbytes
    assert trace.count("aclnnRecurrentKda") == launches
    problem.check({"out": out, "state": arguments["state"]})


def test_vanilla_serves_where_the_kernel_does_not_import(backend, monkeypatch):
    monkeypatch.setattr(platform, "kda_error", lambda: "ModuleNotFoundError")
    choice = backend.explain("recurrent_kda", **on_npu(PLAIN)[1])
    assert choice.kernel == "vanilla"
    assert "cann_ops_transformer (ModuleNotFoundError)" in choice.reasons["aclnn"][0]


@pytest.mark.parametrize(("lengths", "kernel"), [([4, 3], "aclnn"), ([8, 3], "vanilla")])
def test_the_first_version_gets_no_call_that_may_have_a_long_sequence(monkeypatch, lengths, kernel):
    monkeypatch.setattr(recurrent, "MAX_TOKENS", 8)
    monkeypatch.setattr(kda, "_skips_long", [])
    backend, (problem, arguments) = hal.Registry().get_backend("npu"), on_npu(BASE.but(lengths=lengths, steps=8))
    assert backend.explain("recurrent_kda", **arguments).kernel == kernel
    problem.check({"out": backend.recurrent_kda(**arguments), "state": arguments["state"]})


def test_warmup_loads_the_binding(backend, monkeypatch):
    monkeypatch.setattr(kda, "_loaded", threading.Event())
    _, arguments = on_npu(PLAIN)
    with backend.frozen(), pytest.raises(hal.CompileAfterWarmup, match="recurrent_kda"):
        backend.recurrent_kda(**arguments)
    spec = hal.ModelSpec.from_layers([hal.KDA(2, 128)], max_context=64, max_batch=4, max_tokens=8)
    assert [item.name for item in backend.warmup(spec, progress=False).compiled] == ["recurrent_kda"]
    with backend.frozen():
        backend.recurrent_kda(**arguments)


@pytest.mark.parametrize("changes", [{"heads": 2, "group": 2}, {"head_gate": True}])
def test_the_fused_kernel_takes_each_half_of_gated_delta_net(backend, changes):
    problem, arguments = on_npu(PLAIN.but(**changes))
    problem.check({"out": backend.recurrent_kda(**arguments, kernel="aclnn"), "state": arguments["state"]})


@pytest.mark.parametrize(
    ("op", "module", "recipe", "launch"),
    [
        ("recurrent_kda", kda, PLAIN.but(heads=6, group=3, head_gate=True), "aclnnRecurrentKda"),
        ("chunked_kda", chunked_gdn, PROMPTS.but(heads=6, group=3), "aclnnChunkGatedDeltaRule"),
    ],
)
def test_too_many_heads_are_split_within_their_groups(backend, monkeypatch, op, module, recipe, launch):
    kda.takes_long_sequences()
    monkeypatch.setattr(module, "MAX_HEADS", 2)
    problem, arguments = on_npu(recipe)
    with runtime.tracing() as trace:
        out = getattr(backend, op)(**arguments)
    assert trace.count(launch) == 4
    problem.check({"out": out, "state": arguments["state"]})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"lengths": [65]}, "as an A2 carries the state in bf16, got torch.bfloat16 and 65"),
        ({"dtypes": {}}, "as an A2 carries the state in bf16, got torch.float32 and 7"),
        ({"head_gate": False}, "needs one gate for each head"),
        ({"offsets": [1, 1]}, "does not honour checkpoints"),
        ({"sizes": (128, 64)}, "needs head sizes of 128, got (128, 64)"),
        ({"dtype": torch.float16}, "needs the dtype bf16"),
    ],
)
def test_the_fused_prefill_gives_its_reason(backend, changes, reason):
    [given] = backend.explain("chunked_kda", **on_npu(PROMPTS.but(**changes))[1]).reasons["aclnn"]
    assert reason in given


@pytest.mark.parametrize(("name", "stub"), [("has", lambda operator: False), ("cann_version", lambda: (9, 1))])
def test_vanilla_serves_a_prefill_where_the_operator_is_missing(backend, monkeypatch, name, stub):
    monkeypatch.setattr(platform, name, stub)
    choice = backend.explain("chunked_kda", **on_npu(PROMPTS)[1])
    assert choice.kernel == "vanilla"
    assert choice.reasons["aclnn"] == ["needs CANN 9.2 or later, and a torch-npu with npu_chunk_gated_delta_rule"]


@pytest.mark.parametrize(
    ("op", "recipe", "most"),
    [
        ("chunked_kda", chunked_kda.Recipe(lengths=[2048], offsets=[[1024, 7]], heads=2, group=2), 400),
        ("chunked_conv", conv.Recipe(lengths=[2048], offsets=[[1024, 7]]), 160),
        ("recurrent_conv", conv.DecodeRecipe(lengths=64), 130),
        ("recurrent_conv", conv.DecodeRecipe(lengths=[1] * 64, bounds=False, accepted=False), 30),
    ],
)
def test_a_call_takes_few_operators_and_none_on_the_ai_cpu(backend, op, recipe, most):
    _, arguments = on_npu(recipe)
    cost = costs.cost_of(lambda: getattr(backend, op)(**arguments))
    assert cost.operators <= most
    assert cost.on_ai_cpu == 0
