"""HAL_MLA_SPARSE runs the model that vLLM uses on NVIDIA GPUs, with vLLM's fused Triton kernels interpreted.

vLLM's indexer works in FP8 and transformers' does not, so they may differ in a key near the threshold. Hence two
checks: the selections mostly agree, and with our selections transformers gives our tokens.
"""

import collections

import pytest
import torch
from vllm import ModelRegistry

import hal
from hal_vllm import indexer
from tests.vllm_plugin import models, rounding

K = 8
SIZES = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 64, "index_topk": K, "index_n_heads": 8}


@pytest.fixture(autouse=True)
def model_for_gpus(exact_casts):
    for name in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"):
        ModelRegistry.register_model(name, "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM")


@pytest.fixture
def selections(monkeypatch):
    """The positions of every query, by its sequence's first page and then by indexer."""
    found, select = collections.defaultdict(lambda: collections.defaultdict(list)), indexer.Selector.__call__

    def recording(self, q, weights, cache, step):
        select(self, q, weights, cache, step)
        starts = step.batch.q_starts.tolist()
        for b in range(len(step.batch)):
            found[int(step.batch.page_table[b, 0])][self] += self.positions[starts[b] : starts[b + 1]].tolist()

    monkeypatch.setattr(indexer.Selector, "__call__", recording)
    return found


def substitute(rows, agreement):
    """Return a hook that notes how far an indexer of transformers agrees with `rows`, and then returns those."""

    def hook(module, arguments, theirs):
        for position, (row, wanted) in enumerate(zip(rows, theirs[0].tolist(), strict=True)):
            if position < K:
                assert sorted(key for key in row if key >= 0) == list(range(position + 1))
            else:
                agreement.append(len(set(row) & set(wanted)) / K)
        return torch.tensor([rows], dtype=theirs.dtype).clamp(min=0)  # the early queries see key 0 anyway

    return hook


def assert_agrees(model, outputs, selections, **tolerance):
    indexers = [module for module in model.modules() if type(module).__name__.endswith("Indexer")]
    agreement = []
    for output, layers in zip(outputs, selections.values(), strict=True):
        pairs = zip(indexers, layers.values(), strict=True)
        hooks = [module.register_forward_hook(substitute(rows, agreement)) for module, rows in pairs]
        models.assert_same(model, [output], **tolerance)
        for hook in hooks:
            hook.remove()
    assert sum(agreement) / len(agreement) > 0.9


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("deepseek_v32", {}),
        # In the pattern, S is a layer that reuses the last selection.
        ("glm_moe_dsa", {"index_topk_pattern": "FS", "indexer_rope_interleave": True}),
    ],
)
def test_a_model(engine, selections, model_type, fields):
    model = models.tiny(model_type, **SIZES, **fields)
    with engine(model, "HAL_MLA_SPARSE", max_num_batched_tokens=16) as llm:
        outputs = models.generate(llm, models.prompts([3, 27]))
    assert_agrees(model, outputs, selections)


def test_batch_invariance(engine, monkeypatch, selections, batch_invariant):
    model = models.tiny("deepseek_v32", **SIZES, num_hidden_layers=1)
    selects, attends = (models.spy(monkeypatch, hal.Backend, name) for name in ("indexer_topk", "sparse_mla"))
    with engine(model, "HAL_MLA_SPARSE") as llm:
        outputs = models.generate(llm, models.prompts([12]))
    assert_agrees(model, outputs, selections)
    assert {options["order"] for _, options in selects} == {"index"}
    assert {options["batch_invariant"] for _, options in attends} == {True}


def test_context_parallelism(engine, two_ranks):
    """The ranks' candidates merge into the selection of one device, so its results are the reference."""
    model, prompts = models.tiny("deepseek_v32", **SIZES, num_hidden_layers=1), models.prompts([1, 20])
    results = []
    for settings in (two_ranks, {}):
        with engine(model, "HAL_MLA_SPARSE", **settings) as llm:
            results.append(models.generate(llm, prompts))
    models.assert_alike(*results)


@pytest.mark.parametrize("cache_dtype", ["fp8", "fp8_ds_mla"])
def test_an_fp8_cache(engine, monkeypatch, selections, cache_dtype):
    """vLLM's kernel writes the cache and hal reads it, so the two must agree on its format."""
    model = models.tiny("deepseek_v32", **SIZES)
    with engine(model, "HAL_MLA_SPARSE", kv_cache_dtype=cache_dtype) as llm:
        rounding.set_mla_scales(models.attention_layers(llm))
        outputs = models.generate(llm, models.prompts([14]))
    rounding.round_latents(monkeypatch, model, cache_dtype)
    assert_agrees(model, outputs, selections, tolerance=rounding.TOLERANCE)
