"""`hal.checked(compare=True)` finds a wrong result in every operation, and accepts every right one."""

import math
import pickle

import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal_conformance.plan import OPS


def spoil(call):
    """Make one element wrong in whatever the call writes."""
    if call.op.startswith("write"):
        page, place = divmod(int(call.slots[1]), call.cache.page_size)
        part = next(iter(call.cache.stored().values()))[page, place].flatten()
        part[3] = 7 if part[3].float() < 0 else -7
    elif call.out.is_floating_point():
        call.out[1].flatten()[0] += 0.25 * call.out[1].flatten()[:2].abs().max() + 0.25
    elif call.out.ndim == 1:
        call.out[1] += 1
    else:
        call.out[1, 0] = call.out[1, 1]


def test_a_right_kernel_passes_and_leaves_what_an_unchecked_call_does(op, Step, outcome, twin, tmp_path):
    method = getattr(hal.Registry({"twin": twin(op, lambda call: None)}).get_backend("twin"), op)
    arguments = getattr(Step(), op)()
    with hal.checked(compare=True, directory=tmp_path):
        got = outcome(method, op, arguments)
    torch.testing.assert_close(got, outcome(method, op, arguments), rtol=0, atol=0)


def test_one_wrong_element_is_found_and_the_saved_call_shows_it_again(op, Step, compare):
    mismatch = compare(op, getattr(Step(), op)(), spoil)
    assert f"{op} kernel mine on twin disagrees" in str(mismatch)
    assert f"hal replay {mismatch.path} --backend twin" in str(mismatch)
    saved, again = hal.load_call(mismatch.path), hal.load_call(mismatch.path)
    mismatch.path.unlink()
    assert (saved.op, saved.backend, saved.kernel, saved.finding) == (op, "twin", "mine", mismatch.finding)
    assert compare(op, saved.arguments, lambda call: None) is None
    assert compare(op, again.arguments, spoil).finding == mismatch.finding


@pytest.mark.parametrize(
    ("op", "fault", "finding"),
    [
        ("chunked_prefill", lambda call: call.lse.mul_(math.log2(math.e)), "lse"),
        ("mla_decode", lambda call: call.out[2, 1, 5].fill_(math.nan), "nan"),
        ("merge_attention", lambda call: call.out.mul_(1.05), "out"),
        ("attn_res", lambda call: call.blocks[0, 5].zero_(), "blocks"),
        ("attn_res", lambda call: call.prefix.sub_(call.delta), "prefix"),
        ("recurrent_kda", lambda call: call.state[1:].copy_(call.state[1:].bfloat16()), "state: "),
        ("recurrent_kda", lambda call: call.state[0].zero_(), "null slot"),
        ("write_mla", lambda call: call.cache.scales.mul_(2), "cache.scales"),
        ("topk", lambda call: call.out.copy_(call.out.flip(1)), "order"),
        ("indexer_topk", lambda call: call.out[:, -1].fill_(-1), "count"),
    ],
)
def test_a_fault_is_found_in_any_of_the_results(op, fault, finding, Step, compare):
    assert finding in compare(op, getattr(Step(), op)(), fault).finding


@pytest.mark.parametrize("head", [0, 7, 11])
@pytest.mark.parametrize("result", ["out", "state"])
def test_one_wrong_head_of_the_delta_rule_is_found_among_many_that_are_rounded(compare, head, result):
    torch.manual_seed(0)
    sizes = {"q": (3, 16), "k": (3, 16), "v": (12, 16), "raw_g": (12,), "raw_beta": (12,)}
    arguments = {name: torch.randn(40, *size).bfloat16() for name, size in sizes.items()}
    arguments |= {"A_log": torch.randn(12), "dt_bias": torch.randn(12), "lower_bound": None}
    arguments |= {"state": torch.zeros(2, 12, 16, 16), "cu_seqlens": torch.tensor([0, 40])}
    arguments |= {"state_indices": torch.tensor([1]), "initial_indices": None}

    def rounded(call):
        call.state.copy_(call.state.bfloat16())

    def wrong(call):
        rounded(call)
        getattr(call, result)[1, head, 2] += 1

    assert compare("chunked_kda", arguments, rounded) is None
    finding = compare("chunked_kda", arguments, wrong).finding
    assert finding.startswith(result)
    assert f" at [1, {head}, 2" in finding


@pytest.mark.parametrize("op", ["topk", "merge_topk", "indexer_topk"])
def test_any_order_is_right_but_for_padding_before_a_position(op, Step, compare):
    arguments = getattr(Step(), op)() | {"order": "any", "k": 24}
    assert compare(op, arguments, lambda call: call.out[:, :2].copy_(call.out[:, :2].flip(1))) is None
    assert compare(op, arguments, lambda call: call.out.copy_(call.out.roll(1, 1)))


def test_ties_may_go_either_way_only_if_not_stable(compare):
    arguments = {"scores": torch.tensor([[3.0, 2, 1, 0], [5, 1, 1, 0]]), "k": 2}

    def other_tie(call):
        call.out[1] = torch.tensor([2, 0])

    assert compare("topk", arguments | {"stable": False}, other_tie) is None
    assert compare("topk", arguments, other_tie).finding.startswith("ties: row 1 ")


def test_nearly_equal_scores_may_fall_on_either_side_of_the_cut(compare):
    def pick(gap):
        keys = torch.tensor([[0.3], [0.3 - gap], [0.1]]).expand(3, 16)
        inputs = {"q": torch.full((1, 1, 16), 0.7), "weights": torch.ones(1, 1), "cache": hal.IndexerCache(keys)}
        arguments = inputs | {"batch": hal.Batch.from_lengths(None, [3]), "k": 1}
        return compare("indexer_topk", arguments, lambda call: call.out.fill_(1))

    assert pick(6e-8) is None
    assert pick(1e-3).finding.startswith("selection")


def test_cells_that_the_contract_leaves_open_may_hold_anything(Step, compare):
    step = Step()
    assert compare("indexer_scores", step.indexer_scores(), lambda call: call.out[:, 60:].fill_(math.nan)) is None

    arguments = step.write_indexer()
    arguments["keys"][0, 0] = math.inf
    page, place = divmod(int(step.slots[0]), arguments["cache"].page_size)
    assert compare("write_indexer", arguments, lambda call: call.cache.scales[page, place].fill_(3)) is None

    arguments = step.decode()
    arguments["q"][1] = math.nan
    assert compare("decode", arguments, lambda call: call.out[1].zero_()) is None


def test_rounding_passes_where_values_cancel_and_it_is_most_of_the_result(compare):
    q, k = torch.ones(1, 1, 8).bfloat16(), torch.tensor([0.0, 0.001]).view(2, 1, 1).expand(2, 1, 8).bfloat16()
    v = torch.tensor([100.0, -100.0]).view(2, 1, 1).expand(2, 1, 8).bfloat16()

    def with_weights_in(dtype, factor=1):
        def kernel(call):
            weights = (call.scale * (q.float() * k.float()).sum(2, keepdim=True) * factor).exp()
            call.out[0] = (weights.to(dtype).float() * v).sum(0) / weights.sum(0)

        return compare(
            "decode", {"q": q, "cache": hal.KVCache(k, v), "batch": hal.Batch.from_lengths(None, [2])}, kernel
        )

    assert with_weights_in(torch.bfloat16) is None  # the kernel gives 0, and the exact result is -0.14
    assert with_weights_in(torch.float32, factor=20)


def test_a_merge_into_its_own_part_is_compared_and_saved_as_one(Step, compare):
    arguments = Step().merge_attention()
    arguments["out"], before = (arguments["outs"][1], arguments["lses"][0]), arguments["outs"][1].clone()
    saved = hal.load_call(compare("merge_attention", arguments, spoil).path).arguments
    assert saved["out"][0] is saved["outs"][1]
    assert saved["out"][1] is saved["lses"][0]
    assert torch.equal(saved["outs"][1], before)


def test_a_layer_is_saved_as_its_weight_and_bias(Step, compare):
    arguments = Step().mla_prefill()
    arguments["kv_b_proj"] = layer = torch.nn.Linear(128, 256, dtype=torch.bfloat16)
    saved, latents = hal.load_call(compare("mla_prefill", arguments, spoil).path), torch.randn(3, 128).bfloat16()
    torch.testing.assert_close(saved.arguments["kv_b_proj"](latents), layer(latents), rtol=0, atol=0.05)


def test_the_environment_asks_for_it_too_and_an_inner_block_does_not_end_it(twin, scores, monkeypatch, tmp_path):
    registry = hal.Registry({"twin": twin("topk", spoil)})
    with hal.checked(compare=True, directory=tmp_path / "new"), hal.checked(), pytest.raises(hal.Mismatch) as caught:
        registry.get_backend("twin").topk(scores, 2)
    assert pickle.loads(pickle.dumps(caught.value)).path.parent == tmp_path / "new"
    registry.get_backend("twin").topk(scores, 2)

    monkeypatch.setenv("HAL_CHECK", "compare")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(hal.Mismatch) as caught:
        registry.get_backend("twin").topk(scores, 2)
    assert caught.value.path.parent == tmp_path


def test_a_mismatch_is_reported_even_if_it_cannot_be_saved(twin, scores, tmp_path):
    (tmp_path / "file").touch()
    backend = hal.Registry({"twin": twin("topk", spoil)}).get_backend("twin")
    with hal.checked(compare=True, directory=tmp_path / "file"), pytest.raises(hal.Mismatch, match="not be saved") as e:
        backend.topk(scores, 2)
    assert e.value.path is None


@pytest.mark.parametrize("wrong", [{"compare": 1}, {"directory": 3}])
def test_bad_settings_are_refused(wrong):
    with pytest.raises(hal.InvalidInput, match=next(iter(wrong))), hal.checked(**wrong):
        pass


def test_every_operation_can_be_compared():
    assert {name for name, info in OPS.items() if info.has_kernels} == set(OPERATIONS)


def test_comparing_loads_no_cases_and_no_test_framework(fresh_python):
    modules = fresh_python("-c", "import sys, hal_conformance.compare.plugin; print(*sys.modules)").split()
    assert "hal_conformance.attention.compare" in modules
    assert not {"pytest", "hypothesis"} & set(modules)
    assert not [name for name in modules if name.startswith("hal_conformance") and name.endswith(".cases")]
