"""With an FP8 cache, an engine gives the tokens of transformers with its keys and values rounded the same way."""

from types import SimpleNamespace

import pytest
import torch

import hal
from hal_vllm import refusals
from tests.vllm_plugin import models, rounding
from tests.vllm_plugin.rounding import TOLERANCE, rounded


@pytest.mark.parametrize(("strategy", "scales"), [("tensor", [0.03]), ("attn_head", [[[0.03]], [[0.011]]])])
def test_the_scales_of_a_checkpoint(engine, monkeypatch, strategy, scales):
    model, k_scale = models.llama(), torch.tensor(scales)
    v_scale = 1.7 * k_scale
    scheme = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True, "dynamic": False}
    quantization = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": scheme}
    for layer in model.model.layers:
        layer.self_attn.register_buffer("k_scale", k_scale.clone())
        layer.self_attn.register_buffer("v_scale", v_scale.clone())
    with engine(model, "HAL", kv_cache_dtype="fp8", hf_overrides={"quantization_config": quantization}) as llm:
        outputs = models.generate(llm, models.prompts())
    rounding.change_keys_and_values(monkeypatch, model, lambda k, v: (rounded(k, k_scale), rounded(v, v_scale)))
    models.assert_same(model, outputs, TOLERANCE)


@pytest.mark.parametrize("cache_dtype", ["fp8", "fp8_ds_mla"])
def test_latents(engine, monkeypatch, cache_dtype):
    model = models.deepseek()
    with engine(model, "HAL_MLA", kv_cache_dtype=cache_dtype) as llm:
        rounding.set_mla_scales(models.attention_layers(llm))
        outputs = models.generate(llm, models.prompts())
    rounding.round_latents(monkeypatch, model, cache_dtype)
    models.assert_same(model, outputs, TOLERANCE)


def test_fp8_queries_are_rounded_with_the_layer_s_scale(engine, monkeypatch):
    model, calls = models.deepseek(), models.spy(monkeypatch, hal.Backend, "mla_decode")
    with engine(model, "HAL_MLA", kv_cache_dtype="fp8", additional_config={refusals.FP8_QUERIES: True}) as llm:
        layer, *_ = layers = models.attention_layers(llm)
        rounding.set_mla_scales(layers)
        layer._q_scale_float = layer._q_scale.fill_(0.05).item()
        absorbed = models.spy(monkeypatch, type(layer._decode_concat_quant_fp8_op), "forward")
        calls.clear()
        models.generate(llm, models.prompts([5]))
        assert layer.impl.describe(layer).fp8_q
    (_, *queries, _, _), options = calls[0]
    exact = torch.cat(absorbed[0][0][1:3], -1) * layer.impl.scale
    assert {call[0][1].dtype for call in calls} == {torch.float8_e4m3fn}
    torch.testing.assert_close(torch.cat(queries, -1).float() * options["scale"], exact, rtol=2**-4, atol=1e-5)


@pytest.mark.parametrize(
    ("option", "cache_dtype", "is_sparse"), [("yes", "fp8", False), (True, "fp8_ds_mla", False), (True, "fp8", True)]
)
def test_fp8_queries_are_refused(option, cache_dtype, is_sparse):
    config = SimpleNamespace(additional_config={refusals.FP8_QUERIES: option}, model_config=None)
    with pytest.raises(ValueError, match=refusals.FP8_QUERIES):
        refusals.wants_fp8_queries(config, cache_dtype, is_sparse)
