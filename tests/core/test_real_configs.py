"""`ModelSpec.from_config` finds the layers that transformers builds from the same config."""

import json
import os
from pathlib import Path

import pytest
import torch

import hal

transformers = pytest.importorskip("transformers")

# Published configs are their publishers' work, so they lie beside the golden files and not in this tree.
GOLDEN = Path(os.environ.get("HAL_GOLDEN") or Path(__file__).parents[3] / "shared" / "golden")
PUBLISHED = sorted((GOLDEN.parent / "configs").glob("*.json"))
MODEL_TYPES = "mistral qwen2 qwen3_next qwen3_5_text llama4_text phi gemma "
MODEL_TYPES += "gemma3_text gemma3n_text gemma4_text granite_swa flint mimo_v2_flash"


def built_by_transformers(config):
    """Return the distinct attention and Gated DeltaNet layers, from the modules and their weights' shapes."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config.get_text_config())
    found = set()
    for module in model.modules():
        if hasattr(module, "k_proj") and hasattr(module, "scaling"):
            heads = module.k_proj.out_features // module.head_dim * module.num_key_value_groups
            layer = hal.Attention(
                heads,
                heads // module.num_key_value_groups,
                module.head_dim,
                module.scaling,
                window=getattr(module, "sliding_window", getattr(module.config, "sliding_window", None)),
                sinks=getattr(module, "sinks", None) is not None,
                causal=module.is_causal,
                value_size=getattr(module, "v_head_dim", None),
                key_ranges=bool(getattr(module.config, "attention_chunk_size", None))
                or getattr(module.config, "use_bidirectional_attention", None) == "vision",
            )
            found.add(layer)
        elif hasattr(module, "num_v_heads"):
            (channels, _, width), sizes = module.conv1d.weight.shape, (module.head_k_dim, module.head_v_dim)
            assert sizes == (128, 128)
            found.add(hal.KDA(len(module.A_log), 128, key_heads=module.key_dim // 128, head_gate=True))
            found.add(hal.Conv(channels, width))
    # A layer with a window stands for the same layer without it.
    return found - {layer._replace(window=None) for layer in found if getattr(layer, "window", None)}


def config_object(model_type, **fields):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **fields)


def layers_read(config):
    spec = hal.ModelSpec.from_config(config)
    return {layer for kind in (hal.Attention, hal.KDA, hal.Conv) for layer in spec.layers_of(kind)}


@pytest.mark.parametrize("model_type", MODEL_TYPES.split())
def test_the_default_config_of_a_model_type(model_type):
    config = config_object(model_type)
    assert layers_read(config) == built_by_transformers(config)


@pytest.mark.skipif(not PUBLISHED, reason="needs the folder `configs` beside HAL_GOLDEN")
@pytest.mark.parametrize("path", PUBLISHED, ids=[path.stem for path in PUBLISHED])
def test_a_published_config(path):
    fields = json.loads(path.read_bytes())
    if "compress_ratios" in fields:
        assert hal.ModelSpec.from_config(path) == hal.ModelSpec.from_config(config_object(**fields))
        assert [layer.ratio for layer in hal.ModelSpec.from_config(path).layers_of(hal.CompressedAttention)] == [
            None,
            4,
            128,
        ]
    else:
        config = config_object(**fields)
        assert layers_read(path) == layers_read(config) == built_by_transformers(config)
