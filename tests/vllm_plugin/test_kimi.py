"""Kimi's models as vLLM builds them for NVIDIA GPUs. transformers has Kimi-Linear, but not Kimi-K3."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
import transformers
from vllm.config import VllmConfig
from vllm.models.kimi_k3.nvidia.kda_metadata import KimiK3KDAMetadataBuilder

import hal
from hal_vllm import kimi, mla, refusals, warmup
from tests.vllm_plugin import hybrids, models, rounding

KDA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 16, "num_heads": 2, "short_conv_kernel_size": 4}
SIZES = {"num_key_value_heads": 4, "first_k_dense_replace": 2, "mla_use_nope": True, "linear_attn_config": KDA}
SETTINGS = {"skip_tokenizer_init": True, "enable_prefix_caching": False}


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    monkeypatch.setenv("VLLM_KIMI_K3_GEMM_AR", "0")  # needs the CuTe DSL
    for owner, ours in kimi.REPLACEMENTS:
        monkeypatch.setattr(owner, ours.__name__, kimi.ORIGINALS[ours.__name__])


def tiny(**fields):
    """Not by `AutoConfig`, in which an engine registers vLLM's own class for this model."""
    torch.manual_seed(0)
    config = transformers.KimiLinearConfig(**models.SIZES | SIZES | fields, attn_implementation="eager")
    return hybrids.slow_to_forget(transformers.KimiLinearForCausalLM(config))


def checkpoint(model, folder, change=lambda weights: weights):
    """Save with the names of the published checkpoint: transformers saves a dense MLP under the name of an MoE."""
    model.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {name.replace("block_sparse_moe", "mlp"): weight.clone() for name, weight in weights.items()}
    safetensors.torch.save_file(change(weights), folder / "model.safetensors")
    return str(folder)


def test_kimi_linear(engine, monkeypatch, tmp_path):
    monkeypatch.setattr(models, "NEW_TOKENS", 3)
    model, calls = tiny(), hybrids.spy_on_operations(monkeypatch)
    settings = {"enable_prefix_caching": True, "max_num_batched_tokens": 200, "prefix_match_unit": 64}
    with engine(checkpoint(model, tmp_path), "HAL_MLA", **SETTINGS | settings) as llm, hal.checked():
        models.assert_same(model, models.generate(llm, models.prompts([1, 210])))
        hybrids.assert_resumes_from_a_checkpoint(llm, model, calls, 192)  # inside the second page
        allocations = models.spy(monkeypatch, torch, "empty")
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
    assert all(calls.values())
    assert (hal.get_backend().workspace_bytes,) in [arguments for arguments, _ in allocations]


def test_an_fp8_cache_on_two_ranks(engine, monkeypatch, tmp_path, two_ranks):
    model = tiny()
    with engine(checkpoint(model, tmp_path), "HAL_MLA", kv_cache_dtype="fp8", **SETTINGS, **two_ranks) as llm:
        outputs = models.generate(llm, models.prompts([9]))
    monkeypatch.setattr(rounding, "MLA_SCALE", 1.0)
    rounding.round_latents(monkeypatch, model, "fp8")
    models.assert_same(model, outputs, rounding.TOLERANCE)


def with_a_full_gate(weights):
    gate = "model.layers.0.self_attn.g_{}proj.weight"
    weights[gate.format("")] = weights.pop(gate.format("b_")) @ weights.pop(gate.format("a_"))
    return weights


def with_residuals(weights):
    places = [f"layers.{layer}.{place}" for layer in (0, 1) for place in ("self_attention", "mlp")]
    for place in [*places, "output_attn"]:
        weights[f"model.{place}_res_norm.weight"] = 1 + torch.rand(128)
        weights[f"model.{place}_res_proj.weight"] = torch.randn(1, 128) / 10
    return weights


def test_kimi_k3s_delta_attention_with_drafts(engine, monkeypatch, tmp_path):
    """A full-rank gate selects Kimi-K3's layer. It is the product of Kimi-Linear's two factors."""
    monkeypatch.setattr(models, "NEW_TOKENS", 10)
    model = hybrids.with_two_tokens(tiny(linear_attn_config=KDA | {"use_full_rank_gate": True}))
    steps, counts = hybrids.record_runs(monkeypatch), hybrids.accepted_counts(monkeypatch)
    replays = hybrids.replay_decodes(monkeypatch, KimiK3KDAMetadataBuilder)
    settings = SETTINGS | {"speculative_config": hybrids.DRAFTS}
    with engine(checkpoint(model, tmp_path, with_a_full_gate), "HAL_MLA", **settings) as llm, hal.checked():
        models.assert_same(model, models.generate(llm, [[3, 4, 3, 3, 4, 4] * 4, [9], *models.prompts([35])]))
    assert counts == {1, 2, 3} and replays
    assert any(len(runs) == 2 for runs in steps)


def test_kimi_k3s_residuals_and_bounded_gate(engine, monkeypatch, tmp_path):
    """The reference is the same engine with vLLM's own kernel for the residuals, interpreted."""
    monkeypatch.setattr(warmup, "_warm", set())
    layers = KDA | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
    model = tiny(linear_attn_config=layers, q_lora_rank=64, attn_res_block_size=1)
    folder = checkpoint(model, tmp_path, lambda weights: with_residuals(with_a_full_gate(weights)))
    warmups, residuals = (models.spy(monkeypatch, hal.Backend, name) for name in ("warmup", "attn_res"))
    calls, prompts = hybrids.spy_on_operations(monkeypatch), [[7, 8, 9]]
    with engine(folder, "HAL_MLA", **SETTINGS) as llm:
        outputs, count = models.generate(llm, prompts), len(residuals)
        monkeypatch.setattr(kimi.model, "attn_res", kimi.ORIGINALS["attn_res"])
        models.assert_alike(outputs, models.generate(llm, prompts))
    assert 0 < count == len(residuals)
    assert {arguments[8] for name in ("chunked_kda", "recurrent_kda") for arguments, _ in calls[name]} == {-5.0}
    ((_, attention), _), ((_, linear), _) = warmups
    assert (attention.attn_res, attention.hidden_size) == ((2, 1, 1e-5), 128)
    assert (linear.kda, linear.conv) == (hal.KDA(2, 16, -5.0), (96, 4))


def test_a_function_with_other_parameters_is_not_replaced(monkeypatch):
    monkeypatch.setitem(kimi.ORIGINALS, "attn_res", lambda prefix, blocks: None)
    with pytest.raises(RuntimeError, match=r"attn_res to take .* found \['prefix', 'blocks'\]"):
        kimi.take_over()
    assert kimi.MultiHeadLatentAttention._attention is kimi.ORIGINALS["_attention"]


def test_the_specialized_decode_is_refused():
    config = VllmConfig()
    config.model_config = SimpleNamespace(hf_text_config=SimpleNamespace(model_type="kimi_linear"))
    assert not list(refusals.of_mla(config))
    config.additional_config = {"decode_backend": "latency_specialized"}
    (reason,) = refusals.of_mla(config)
    assert reason.startswith("decode_backend=latency_specialized")


def test_a_layer_with_rope_is_refused():
    config, layer = VllmConfig(), Mock(kimi.MultiHeadLatentAttention, attn_backend=mla.MLABackend, rotary_emb=object())
    config.compilation_config.static_forward_context["0"] = layer
    with pytest.raises(ValueError, match="MLA layer with RoPE"):
        kimi.prepare(config)
