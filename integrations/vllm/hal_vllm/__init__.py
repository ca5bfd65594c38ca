"""hal as vLLM's attention: `vllm serve MODEL --attention-backend HAL`.

vLLM calls `register` in every process, whether or not one of these backends is chosen. So this module imports neither
hal nor torch, and vLLM imports a backend's module only when it needs that backend.

Each backend has the three classes that vLLM asks for. The *backend* says what is supported. The *builder* runs once per
step, and describes the step's sequences in a `hal.Batch`. The *impl* belongs to one layer, and calls hal's operations.

    dense.py          HAL: multi-head and grouped-query attention. Read this one first.
    mla.py            HAL_MLA: DeepSeek's latent attention.
    sparse.py         HAL_MLA_SPARSE: latent attention to the tokens that an indexer selects.
    indexer.py        That indexer.
    deepseek_v4.py    DeepSeek-V4's attention layer, also on HAL_MLA_SPARSE.
    pooling.py        Its compressors.
    compressed.py     The metadata of its caches.
    kimi.py           Kimi's MLA layer and residuals.
    delta_rule.py     The convolution and the delta rule of a hybrid model's linear layers.
    linear_layers.py  Which layers those are. This, kimi.py, indexer.py and deepseek_v4.py replace names inside vLLM.
    prefixes.py       Finding the prefixes that requests share.
    sharding.py       Decode context parallelism.
    base.py           What the backends and builders share.
    refusals.py       The settings that are refused at start-up, with the reasons.
    caches.py         vLLM's cache tensors as hal's caches, without a copy.
    warmup.py         Compiling the kernels at start-up.
    runtime.py        The `hal.Backend` of this process, and its workspace.
"""

import sys
from collections.abc import Iterator
from typing import Any

BACKENDS = {
    "HAL": "hal_vllm.dense.DenseBackend",
    "HAL_MLA": "hal_vllm.mla.MLABackend",
    "HAL_MLA_SPARSE": "hal_vllm.sparse.SparseBackend",
}
V4 = "DeepseekV4ForCausalLM"
OUR_V4 = f"hal_vllm.deepseek_v4:{V4}"
V4_ARCHITECTURES = (V4, "DeepseekV4ForConditionalGeneration", "DeepseekV41ForCausalLM")


def register() -> None:
    """Add our names to those that `--attention-backend` accepts."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not hasattr(AttentionBackendEnum, "register"):  # an old vLLM takes no new names, but must still start
        return
    if BACKENDS.keys() <= AttentionBackendEnum.__members__.keys():  # vLLM may load a plugin twice
        return
    for name, path in BACKENDS.items():
        register_backend(name, path)
        # vLLM pickles its config for the processes that it spawns, and they load it before they load plugins.
        AttentionBackendEnum[name].__reduce_ex__ = lambda protocol, name=name: (_unpickle, (name,))
    _watch_for_v4()


def _watch_for_v4() -> None:
    """Extend vLLM's check of DeepSeek-V4's config. That model never asks the chosen backend, and would ignore ours."""
    try:
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    except ImportError:  # another release of vLLM must still start
        return

    def extended(checks: Any) -> type:
        def verify_and_update_config(config: Any) -> None:
            chosen = config.attention_config.backend, getattr(config.speculative_config, "attention_backend", None)
            if any(getattr(backend, "name", None) in BACKENDS for backend in chosen):
                _choose_our_v4(config)
            checks.verify_and_update_config(config)

        return type(checks.__name__, (checks,), {"verify_and_update_config": staticmethod(verify_and_update_config)})

    for architecture in MODELS_CONFIG_MAP.keys() & V4_ARCHITECTURES:
        MODELS_CONFIG_MAP[architecture] = extended(MODELS_CONFIG_MAP[architecture])


def _choose_our_v4(config: Any) -> None:
    """Name our model class in the config, which every worker gets, or raise with the reasons."""
    from hal_vllm import refusals

    if reasons := list(refusals.of_installation()) or [*_other_class(config.model_config), *refusals.of_v4(config)]:
        raise ValueError(f"hal cannot serve this DeepSeek-V4: {'; '.join(reasons)}")
    config.model_config.model_class_overrides = config.model_config.model_class_overrides | {V4: OUR_V4}
    if loader := sys.modules.get("vllm.model_executor.model_loader.utils"):
        loader._MODEL_ARCH_BY_HASH.clear()  # or it would reuse the class of an earlier engine in this process


def _other_class(model: Any) -> Iterator[str]:
    if model.architecture != V4:
        yield f"hal has the layers of {V4}, and this is {model.architecture}"
    if model.model_class_overrides.get(V4, OUR_V4) != OUR_V4:
        yield "model_class_overrides names another class than hal's"


def _unpickle(name: str) -> object:
    """Return vLLM's enum member for one of our backends, in a process that may not have registered it yet."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[name]
