"""The plugin does nothing until it is chosen, and then refuses what it cannot serve."""

import functools
import pickle
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.models.config import DeepseekV4ForCausalLMConfig
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

import hal_vllm
from hal_vllm import dense, indexer, mla
from tests.vllm_plugin import models

ONLY_INSTALLED = """
import os, pickle, sys
import vllm.model_executor.models.config  # slow, and both processes need it
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

if os.fork() == 0:  # like a spawned worker, which gets its config before it loads the plugins
    print("SENT", pickle.loads(bytes.fromhex(sys.argv[1])) is Backends["HAL_MLA"], flush=True)
    os._exit(0)
os.wait()

before = {backend.name: backend.value for backend in Backends}
load_general_plugins()
sys.modules["hal_vllm"].register()
after = {backend.name: backend.value for backend in Backends}
assert list(after.items())[: len(before)] == list(before.items())
print("RESULT", list(after)[len(before) :], [name for name in sys.modules if name.split("_")[0].split(".")[0] == "hal"])
"""


def test_being_installed_adds_three_names_and_imports_one_module(fresh_python):
    hal_vllm.register()
    printed = fresh_python("-c", ONLY_INSTALLED, pickle.dumps(AttentionBackendEnum["HAL_MLA"]).hex())
    assert "SENT True" in printed
    assert "RESULT ['HAL', 'HAL_MLA', 'HAL_MLA_SPARSE'] ['hal_vllm']" in printed


def reasons(name, capability=(9, 0), **layer):
    hal_vllm.register()
    layer = {"use_mla": "MLA" in name, "use_sparse": "SPARSE" in name, "kv_cache_dtype": "auto", **layer}
    selector = AttentionSelectorConfig(head_size=576, dtype=torch.bfloat16, block_size=None, **layer)
    backend = AttentionBackendEnum[name].get_class()
    return backend.validate_configuration(device_capability=DeviceCapability(*capability), **selector._asdict())


@pytest.mark.parametrize("name", hal_vllm.BACKENDS)
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"use_pcp": True}, "PCP"),
        ({"use_adaptive_verification": True}, "adaptive verification"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"capability": (7, 5)}, "compute capability"),
    ],
)
def test_all_backends_refuse(name, layer, reason):
    assert reasons(name) == []
    assert reason in " ".join(reasons(name, **layer))


@pytest.mark.parametrize("layer", ["has_sliding_window", "has_sink", "use_non_causal", "use_mm_prefix"])
def test_only_the_dense_backend_takes(layer):
    assert [name for name in hal_vllm.BACKENDS if not reasons(name, **{layer: True})] == ["HAL"]


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    assert reasons("HAL") == ["hal supports vLLM 0.35 and 0.36, and this is 0.37.0"]


def test_settings_of_vllms_own_indexer_are_refused():
    with set_current_vllm_config(VllmConfig(attention_config={"indexer_logits_dtype": "bfloat16"})):
        assert "indexer_logits_dtype" in " ".join(reasons("HAL_MLA_SPARSE"))


@pytest.mark.parametrize("name", hal_vllm.BACKENDS)
def test_batch_invariance_and_context_parallelism_are_refused_together(monkeypatch, name):
    config = VllmConfig()
    config.parallel_config.decode_context_parallel_size = 2
    with set_current_vllm_config(config):
        assert reasons(name, use_dcp=True) == []
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert "not supported with DCP" in " ".join(reasons(name, use_dcp=True, use_batch_invariant=True))


def test_an_unknown_option_or_indexer_is_refused():
    with pytest.raises(ValueError, match="needs chunk_lookback"):
        dense.DenseImpl(2, 16, 0.25, 1, None, None, "auto", chunk_lookback=1)
    with pytest.raises(ValueError, match="not Identity"):
        indexer.take_over(torch.nn.Identity())


def test_a_models_own_mla_layer_is_refused():
    config = VllmConfig()
    config.compilation_config.static_forward_context["0"] = torch.nn.Identity()
    with pytest.raises(ValueError, match="MLAAttention layer and Kimi's, not Identity"):
        mla.MLABuilder(None, ["0"], config, torch.device("cpu"))


def test_an_engine_stops_with_the_reason(engine):
    with pytest.raises(ValueError, match="MLA not supported"), engine(models.deepseek(), "HAL"):
        pass


@pytest.fixture
def verify_v4(monkeypatch):
    """Run vLLM's checks of a V4's config, with some fields changed. Return the classes that the config then names."""
    hal_vllm.register()
    checked = []
    monkeypatch.setattr(DeepseekV4ForCausalLMConfig, "verify_and_update_config", checked.append)

    def verify(backend, changes=()):
        config = VllmConfig()
        config.attention_config.backend = backend and AttentionBackendEnum[backend]
        config.model_config = SimpleNamespace(
            architecture=hal_vllm.V4, is_hybrid=False, convert_type="none", model_class_overrides={}
        )
        for path, value in dict(changes).items():
            *owners, name = path.split(".")
            setattr(functools.reduce(getattr, owners, config), name, value)
        config.try_verify_and_update_config()
        assert checked.pop() is config
        return config.model_config.model_class_overrides

    return verify


def test_deepseek_v4_changes_only_on_our_backend(verify_v4):
    assert verify_v4("HAL_MLA_SPARSE") == {hal_vllm.V4: hal_vllm.OUR_V4}
    for architecture in hal_vllm.V4_ARCHITECTURES:
        for backend in (None, "FLASHMLA_SPARSE"):
            assert verify_v4(backend, {"model_config.architecture": architecture}) == {}
    for backend in ("HAL", "HAL_MLA"):
        with pytest.raises(ValueError, match="needs --attention-backend HAL_MLA_SPARSE"):
            verify_v4(backend)
    with pytest.raises(ValueError, match="its drafts use the same backend"):
        verify_v4(None, drafts("mtp", backend=AttentionBackendEnum["HAL_MLA_SPARSE"]))


def drafts(method, adaptive=False, backend=None):
    config = SimpleNamespace(method=method, enable_adaptive_verification=adaptive, attention_backend=backend)
    return {"speculative_config": config}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        *(({"model_config.architecture": name}, f"this is {name}") for name in hal_vllm.V4_ARCHITECTURES[1:]),
        ({"model_config.model_class_overrides": {hal_vllm.V4: "own:Model"}}, "another class"),
        ({"cache_config.cache_dtype": "fp8_e5m2"}, "kv_cache_dtype is fp8_e5m2"),
        ({"cache_config.user_specified_block_size": True, "cache_config.block_size": 512}, "block_size is 512"),
        ({"parallel_config.decode_context_parallel_size": 2}, "context parallelism"),
        ({"parallel_config.prefill_context_parallel_size": 2}, "context parallelism"),
        ({"parallel_config.enable_dbo": True}, "microbatching"),
        ({"kv_transfer_config": object()}, "KV connector"),
        ({"lora_config": object()}, "LoRA"),
        ({"attention_config.hisparse_config": object()}, "HiSparse"),
        ({"attention_config.indexer_kv_dtype": "mxfp4"}, "indexer_kv_dtype is mxfp4"),
        (drafts("dspark"), "the method is dspark"),
        (drafts("mtp", adaptive=True), "adaptive verification"),
    ],
)
def test_deepseek_v4_is_refused_with(verify_v4, changes, reason):
    with pytest.raises(ValueError, match=reason):
        verify_v4("HAL_MLA_SPARSE", changes)


def test_deepseek_v4_is_refused_with_batch_invariance_or_another_release(verify_v4, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="batch invariance"):
        verify_v4("HAL_MLA_SPARSE")
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with pytest.raises(ValueError, match=r"this is 0\.37"):
        verify_v4("HAL_MLA_SPARSE")
