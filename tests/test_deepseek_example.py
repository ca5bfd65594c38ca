"""The example's attention layer gives what transformers' own layers do, with the same random weights."""

import copy
import functools
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import hal

transformers = pytest.importorskip("transformers")

LENGTHS, CHUNK, DECODES, K = (110, 37), 20, 3, 48  # two chunks are dense, and the shorter sequence never reaches k
SPARSE = ["deepseek_v32", "glm_moe_dsa"]


@functools.cache
def example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "deepseek_attention.py"))


def need(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")


@functools.cache
def by_transformers(model_type):
    """A model, and what its attention layer got and gave for each whole sequence, in fp32 on the CPU."""
    need(model_type)
    torch.manual_seed(0)
    # Weights large enough that the softmax is far from even, and so depends on the scale and on the rotation.
    model = example()["small_model"](
        model_type, num_attention_heads=4, num_key_value_heads=4, index_topk=K, initializer_range=0.06
    )
    layer, inputs, outputs = model.layers[0].self_attn, [], []
    assert layer.scaling > 1.8 * model.config.qk_head_dim**-0.5  # YaRN is on

    def keep(module, args, kwargs, result):
        inputs.append(kwargs["hidden_states"][0])
        outputs.append(result[0][0])

    with layer.register_forward_hook(keep, with_kwargs=True), torch.no_grad():
        for length in LENGTHS:
            model(inputs_embeds=torch.randn(1, length, model.config.hidden_size), use_cache=False)
    return model, inputs, torch.cat(outputs)


def errors(model_type, dtype=torch.float32, cache_dtype=None, k=K):
    """Each token's distance from transformers' output, relative to its size, and the operations that hal ran."""
    model, inputs, expected = by_transformers(model_type)
    device, backend = hal.get_backend().device, mock.Mock(wraps=hal.get_backend())
    model = copy.deepcopy(model).to(device)
    model.layers.to(dtype)  # but not the rotary frequencies
    model.config.index_topk = k
    attention = example()["Attention"](backend, model, 512, cache_dtype or dtype)
    with hal.checked():
        outputs = example()["run"](attention, [x.to(device, dtype) for x in inputs], CHUNK, DECODES)
    distances = (torch.cat(outputs).float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    return distances, {name for name, _, _ in backend.method_calls}


def test_the_dense_layer_is_deepseek_v3s():
    distances, ran = errors("deepseek_v3")
    assert distances.max() < 1e-4
    assert ran == {"new_mla_cache", "write_mla", "mla_prefill", "mla_decode"}


@pytest.mark.parametrize("model_type", SPARSE)
def test_the_sparse_layer_is_that_of_transformers(model_type):
    distances, ran = errors(model_type)
    assert distances.max() < 1e-4
    assert ran >= {"write_indexer", "mla_prefill", "indexer_topk", "sparse_mla"}


@pytest.mark.parametrize("model_type", SPARSE)
def test_a_dense_answer_would_be_noticed(model_type):
    distances, ran = errors(model_type, k=max(LENGTHS))
    assert "sparse_mla" not in ran
    assert distances[:K].max() < 1e-4  # these tokens select all that they see
    assert distances[K + 16 : LENGTHS[0]].min() > 0.2


@pytest.mark.parametrize(("cache_dtype", "bound"), [(torch.bfloat16, 0.03), (torch.float8_e4m3fn, 0.15)], ids=str)
def test_narrow_formats_stay_near(cache_dtype, bound):
    """Rounding swaps keys at the cut, which moves single tokens far. So this bounds the median of those past k."""
    distances, _ = errors("deepseek_v32", torch.bfloat16, cache_dtype)
    assert distances[:K].max() < bound
    assert distances[K : LENGTHS[0]].median() < bound


def test_the_script_runs(monkeypatch, capsys):
    need("deepseek_v32")
    monkeypatch.setattr(sys, "argv", ["deepseek_attention.py", "--fp8"])
    example()["main"]()
    printed = capsys.readouterr().out
    assert "150 tokens" in printed
    assert "nan" not in printed
