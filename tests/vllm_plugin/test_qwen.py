"""The Gated DeltaNet layers of Qwen3.5 and Qwen3-Next, on the path that vLLM takes on an NVIDIA GPU."""

import importlib
import itertools
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.worker.gpu import model_runner

import hal
from hal_vllm import delta_rule, linear_layers, warmup
from tests.vllm_plugin import hybrids, models

SIZES = models.SIZES | {
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}


@pytest.fixture(autouse=True, scope="module")
def without_torchvision():
    """vLLM's module of Qwen3.5 imports its image processors, which a text model never calls."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"):
            patch.setitem(sys.modules, name, MagicMock())
        importlib.import_module("vllm.models.qwen3_5")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(QwenGatedDeltaNetAttention, "forward_cpu", QwenGatedDeltaNetAttention.forward_cuda)
    monkeypatch.setattr(QwenGatedDeltaNetAttention, "get_cache_checkpoint_alignment", lambda layer: 16)


def qwen3_5():
    torch.manual_seed(0)
    return hybrids.slow_to_forget(transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**SIZES)))


def test_qwen3_5(engine, monkeypatch):
    monkeypatch.setattr(warmup, "_warm", set())
    monkeypatch.setattr(models, "NEW_TOKENS", 3)  # with prefix caching, every step interprets vLLM's copy kernels
    model, calls, steps = qwen3_5(), hybrids.spy_on_operations(monkeypatch), hybrids.record_runs(monkeypatch)
    warmups, replays = models.spy(monkeypatch, hal.Backend, "warmup"), hybrids.replay_decodes(monkeypatch)
    with engine(model, "HAL", enable_prefix_caching=True, block_size=16) as llm, hal.checked():
        models.assert_serves(llm, model)
        hybrids.assert_resumes_from_a_checkpoint(llm, model, calls, 16)
        allocations = models.spy(monkeypatch, torch, "empty")
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
    assert all(calls.values()) and replays
    assert [False, True] in [[run.is_prefill for run in runs] for runs in steps]
    convolved = 32 * 96 * 4  # bytes in a full step
    assert (
        max(size for (size, *_), _ in allocations if isinstance(size, int))
        > hal.get_backend().workspace_bytes + convolved
    )
    (spec,) = (spec for (_, spec), _ in warmups if spec.kda)
    assert (spec.kda, spec.conv, spec.state_dtype) == ((4, 16, None, 2, 8, True), (96, 4), torch.float32)


def test_drafts_beside_prompts_and_across_pages(engine, monkeypatch):
    monkeypatch.setattr(models, "NEW_TOKENS", 10)
    model = hybrids.with_two_tokens(qwen3_5())
    steps, replays = hybrids.record_runs(monkeypatch), hybrids.replay_decodes(monkeypatch)
    counts = hybrids.accepted_counts(monkeypatch)
    # vLLM seldom puts a prompt chunk before a decode, so every other step is reversed.
    sort, directions = model_runner.sort_batch_req_ids, itertools.cycle([1, -1])
    monkeypatch.setattr(model_runner, "sort_batch_req_ids", lambda *arguments: sort(*arguments)[:: next(directions)])
    settings = {"enable_prefix_caching": True, "block_size": 16}
    with engine(model, "HAL", speculative_config=hybrids.DRAFTS, **settings) as llm, hal.checked():
        models.assert_same(model, models.generate(llm, [[3, 3, 3, 4, 4, 4] * 2, [9], *models.prompts([51])]))
    assert counts == {1, 2, 3} and replays
    assert {type(runs[0].rows) for runs in steps if len(runs) == 2} == {slice, torch.Tensor}


def test_two_ranks_with_the_channels_first(engine, monkeypatch, two_ranks):
    """The connector for disaggregated prefill needs that layout of the convolution's state."""
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")
    monkeypatch.setattr(models, "NEW_TOKENS", 3)
    model = qwen3_5()
    with engine(model, "HAL", tensor_parallel_size=2, enable_prefix_caching=False) as llm:
        models.assert_same(model, models.generate(llm, models.prompts([1, 40])))


def test_a_traced_qwen3_next(engine, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # runs Dynamo's graph without Inductor
    # vLLM insists on a layer of experts, whose CPU kernels its wheel lacks.
    monkeypatch.setattr("vllm.model_executor.models.qwen3_next.Qwen3NextForCausalLM.set_moe_parameters", lambda _: None)
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 3, "layer_types": [*SIZES["layer_types"], "linear_attention"]}
    config = transformers.Qwen3NextConfig(**SIZES | layers, mlp_only_layers=[0, 1, 2])
    model, calls = (
        hybrids.slow_to_forget(transformers.Qwen3NextForCausalLM(config)),
        hybrids.spy_on_operations(monkeypatch),
    )
    with engine(model, "HAL", enforce_eager=False, enable_prefix_caching=False) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.mode != CompilationMode.NONE
        models.assert_same(model, models.generate(llm, models.prompts([1, 40])))
    assert all(calls.values())


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_padding_of_a_graph_changes_nothing(monkeypatch, drafts):
    """vLLM pads only on a GPU: one decode here becomes two, with the tokens of three."""
    length, conv1d = 1 + drafts, torch.nn.Conv1d(48, 48, 4, groups=48).requires_grad_(False)
    inputs, pools = torch.randn(length, 52), [torch.randn(4, 3 + drafts, 48), torch.randn(4, 2, 8, 16)]

    def decode(sequences, tokens):
        slots = torch.zeros(sequences, length, dtype=torch.int32)
        slots[0] = torch.arange(1, 1 + length)
        if drafts:
            step = GDNAttentionMetadata(0, 0, 0, 0, 1, length, tokens, spec_state_indices_tensor=slots)
            step.spec_query_start_loc = torch.tensor([0] + [length] * sequences)
            step.num_accepted_tokens = torch.tensor([2, 1][:sequences])
        else:
            step = GDNAttentionMetadata(
                0, 0, sequences, tokens, 0, 0, tokens, non_spec_state_indices_tensor=slots[:, 0]
            )
        monkeypatch.setattr(delta_rule, "get_forward_context", lambda: SimpleNamespace(attn_metadata={"0": step}))
        states = [pool.clone() for pool in pools]
        layer = SimpleNamespace(prefix="0", kv_cache=states, conv1d=conv1d, A_log=torch.zeros(2), dt_bias=None)
        mixer = delta_rule.Mixer(layer, hal.KDA(2, 16, None, 1, 8, True), hal.get_backend("reference"))
        padded, out = torch.cat([inputs, torch.full((tokens - length, 52), torch.nan)]), torch.zeros(tokens, 2, 8)
        mixer.mix(*padded.split([48, 2, 2], 1), out)
        assert out[:length].all()
        return out[:length], states

    torch.testing.assert_close(decode(2, 3 * length), decode(1, length))


@pytest.fixture
def config():
    """A `VllmConfig` with one layer, which has only what `take_over` reads."""
    layer, config = QwenGatedDeltaNetAttention.__new__(QwenGatedDeltaNetAttention), VllmConfig()
    torch.nn.Module.__init__(layer)
    vars(layer).update(num_k_heads=2, num_v_heads=4, head_k_dim=16, head_v_dim=8, tp_size=1, activation="silu")
    vars(layer).update(beta_scale=1.0, enable_fused_gdn_spec_decode=True, get_state_dtype=lambda: [torch.float32] * 2)
    config.model_config = SimpleNamespace(dtype=torch.bfloat16)
    config.compilation_config.static_forward_context["0"] = layer
    return config


def test_the_fused_decode_is_turned_off(config):
    """vLLM picks it only on a GPU."""
    linear_layers.take_over(config)
    assert not config.compilation_config.static_forward_context["0"].enable_fused_gdn_spec_decode


def test_a_method_with_other_parameters_is_not_replaced(config, monkeypatch):
    monkeypatch.setattr(QwenGatedDeltaNetAttention, "_forward_core", lambda self, mixed_qkv, a, b, core_attn_out: None)
    with pytest.raises(RuntimeError, match=r"_forward_core to take \['mixed_qkv', 'b', 'a'"):
        linear_layers.take_over(config)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("layer", "__class__", type("Subclass", (QwenGatedDeltaNetAttention,), {}), "does not know this layer"),
        ("layer", "beta_scale", 2.0, "linear_allow_neg_eigval"),
        ("layer", "activation", "gelu", "no gelu"),
        ("layer", "head_k_dim", 512, "at most 256"),
        ("layer", "get_state_dtype", lambda: [torch.float16] * 2, "in torch.float16"),
        ("layer", "get_state_dtype", lambda: [torch.float32, torch.int8], "and torch.int8"),
        ("config", "additional_config", {"gdn_prefill_backend": "triton"}, "gdn_prefill_backend=triton"),
        ("cache", "use_replayssm", True, "ReplaySSM"),
        ("environment", "VLLM_GDN_DECODE_KERNEL", "cuda", "VLLM_GDN_DECODE_KERNEL is set"),
        ("environment", "VLLM_BATCH_INVARIANT", "1", "other bits in a prefill"),
    ],
)
def test_a_layer_that_hal_cannot_serve_stays_vllms(config, monkeypatch, owner, name, value, reason):
    layer, logger = config.compilation_config.static_forward_context["0"], MagicMock()
    monkeypatch.setattr(linear_layers, "logger", logger)
    if owner == "environment":
        monkeypatch.setenv(name, value)
    else:
        setattr({"layer": layer, "config": config, "cache": config.cache_config}[owner], name, value)
    before = dict(vars(layer))
    linear_layers.take_over(config)
    assert vars(layer) == before
    assert reason in logger.warning_once.call_args.args[-1]
