"""Reading configs as people have them. `test_real_configs.py` checks the reading against transformers."""

import dataclasses
import json

import pytest
import torch

import hal
from hal import KDA, MLA, Attention, AttnRes, Conv, Indexer
from hal.model.presets import PRESETS

read = hal.ModelSpec.from_config
LLAMA, DEEPSEEK, KIMI, GEMMA = (PRESETS[name] for name in ("llama-3-8b", "deepseek-v3", "kimi-k3", "gemma-2-9b"))
UNKNOWN = LLAMA | {"model_type": "unheard_of"}
QWEN = UNKNOWN | {"linear_num_key_heads": 8, "linear_num_value_heads": 24, "linear_conv_kernel_dim": 3}
QWEN |= {"linear_key_head_dim": 64, "linear_value_head_dim": 96}


def near(scale):
    return pytest.approx(scale, abs=1e-6)


def without(config, *fields):
    return {name: value for name, value in config.items() if name not in fields}


KINDS = ("attention", "mla", "indexer", "kda", "conv", "attn_res")
LAYERS = {
    "deepseek-v3": {"mla": MLA(16, 512, 64, 128, 128, near(0.135234))},
    "deepseek-v3.1": {"mla": MLA(16, 512, 64, 128, 128, near(0.135234))},
    "deepseek-v3.2": {"mla": MLA(16, 512, 64, 128, 128, near(0.135234)), "indexer": Indexer(64, 128, 2048)},
    "glm-5": {"mla": MLA(8, 512, 64, 192, 256, 0.0625), "indexer": Indexer(32, 128, 2048)},
    "kimi-k3": {
        "mla": MLA(12, 512, 64, 128, 128, near(0.072169)),
        "kda": KDA(12, 128, -5.0),
        "conv": Conv(4608, 4),
        "attn_res": AttnRes(8, 12, 1e-5),
    },
    "kimi-linear-48b-a3b": {
        "mla": MLA(4, 512, 64, 128, 128, near(0.072169)),
        "kda": KDA(4, 128, None),
        "conv": Conv(1536, 4),
    },
    "llama-3-8b": {"attention": Attention(4, 1, 128, near(0.088388), None, None, False)},
    "llama-3.1-8b": {"attention": Attention(4, 1, 128, near(0.088388), None, None, False)},
    "qwen3-32b": {"attention": Attention(8, 1, 128, near(0.088388), None, None, False)},
    "gpt-oss-20b": {"attention": Attention(8, 1, 64, 0.125, 128, None, True)},
    "gemma-2-9b": {"attention": Attention(2, 1, 256, 0.0625, 4096, 50.0, False)},
}


@pytest.mark.parametrize("preset", hal.ModelSpec.PRESETS)
def test_a_preset_has_these_layers_on_one_of_eight_ranks(preset):
    spec = read(preset, tp=8)
    assert {kind: getattr(spec, kind) for kind in KINDS if getattr(spec, kind)} == LAYERS[preset]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "config.json").write_text(json.dumps(KIMI, indent=2), encoding, newline="\r\n")
    assert read(path) == read(str(path)) == read(tmp_path) == read(KIMI) == read("Kimi-K3")


@pytest.mark.parametrize("preset", ["llama-3-8b", "qwen3-32b", "gpt-oss-20b", "gemma-2-9b", "deepseek-v3.2", "glm-5"])
def test_an_object_of_transformers_and_the_file_that_it_saves(preset, tmp_path):
    config = pytest.importorskip("transformers").AutoConfig.for_model(**json.loads(json.dumps(PRESETS[preset])))
    config.save_pretrained(tmp_path)
    assert read(config) == read(tmp_path) == read(preset)


def test_kimi_linear_as_transformers_spells_it(tmp_path):
    kind = pytest.importorskip("transformers").KimiLinearConfig
    kind().save_pretrained(tmp_path)
    assert read(kind()).kda == read(tmp_path).kda == read("kimi-linear-48b-a3b").kda
    assert read(kind()).mla == read("kimi-linear-48b-a3b").mla
    assert read(kind(num_hidden_layers=3)).mla is None


def test_a_home_that_does_not_exist():
    with pytest.raises(hal.InvalidInput, match="config starts with a home folder"):
        read("~nobody-at-all/config.json")


def test_a_nested_config_takes_what_it_lacks_from_outside():
    outer = {"model_type": "kimi_k3", "dtype": "float16", "hidden_size": 1}
    assert read(outer | {"text_config": KIMI}) == read(KIMI, dtype="fp16")
    assert read(outer | {"text_config": without(KIMI, "model_type")}).kda == read(KIMI).kda
    assert read(outer | {"text_config": KIMI | {"torch_dtype": "bfloat16"}}).dtype == torch.bfloat16
    assert read(LLAMA | {"text_config": None}) == read(LLAMA | {"text_config": {}}) == read(LLAMA)
    assert read(outer | {"text_config": KIMI | {"model_type": "kimi_k3_text"}}).kda == read(KIMI).kda
    inner = without(KIMI, "max_position_embeddings")
    assert read(outer | {"text_config": inner, "max_position_embeddings": 99}).max_context == 99


def test_an_indexer_is_found_under_the_model_type_of_v3():
    assert read(PRESETS["deepseek-v3.2"] | {"model_type": "deepseek_v3"}).indexer == Indexer(64, 128, 2048)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        (LLAMA, LLAMA | {"head_dim": None, "rope_scaling": None, "dtype": None, "torch_dtype": None}),
        (GEMMA, GEMMA | {"sliding_window_size": 4096}),
        (LLAMA, LLAMA | {"window_of_another_tool": 3}),
        (LLAMA, LLAMA | {"hidden_size": 4096.0}),
        (LLAMA | {"num_key_value_heads": 32}, LLAMA | {"num_key_value_heads": None}),
        (LLAMA | {"dtype": "float16"}, LLAMA | {"dtype": None, "torch_dtype": torch.float16}),
        (DEEPSEEK, DEEPSEEK | {"rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1}}),
        (DEEPSEEK, DEEPSEEK | {"rope_scaling": None, "rope_parameters": DEEPSEEK["rope_scaling"]}),
        (DEEPSEEK, DEEPSEEK | {"rope_scaling": {}, "rope_parameters": DEEPSEEK["rope_scaling"]}),
        (DEEPSEEK, DEEPSEEK | {"head_dim": 72, "num_key_value_heads": 3, "q_lora_rank": None}),
        (KIMI, without(KIMI, "max_position_embeddings") | {"model_max_length": 1 << 20}),
        (GEMMA, without(GEMMA, "head_dim", "sliding_window", "attn_logit_softcapping", "query_pre_attn_scalar")),
        (PRESETS["qwen3-32b"], PRESETS["qwen3-32b"] | {"sliding_window": 4096, "use_sliding_window": False}),
    ],
)
def test_two_spellings_mean_the_same(usual, other):
    assert read(other) == read(usual)


@pytest.mark.parametrize("model_type", ["derived", None])
def test_a_derived_model_is_read_as_its_architecture(model_type):
    spec = read(PRESETS["gpt-oss-20b"] | {"model_type": model_type, "architectures": ["GptOssForCausalLM"]})
    assert spec == dataclasses.replace(read("gpt-oss-20b"), model_type=model_type or "model")


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({}, {}),
        ({"sliding_window": 99}, {"window": 99}),
        ({"sliding_window": 99, "use_sliding_window": False}, {}),
        ({"layer_types": ["linear_attention", "full_attention"], "sliding_window": 99}, {}),
        ({"attention_multiplier": 0.5}, {"scale": 0.5}),
        ({"multi_query_attention": True, "multi_query_group_num": 2}, {"kv_heads": 2}),
        ({"attn_config": {"alibi": True, "kv_n_heads": 4}}, {"alibi": True, "kv_heads": 4}),
        ({"model_type": "bloom"}, {"alibi": True}),
        ({"type_vocab_size": 2}, {"causal": False, "paged": False}),
        ({"type_vocab_size": 2, "is_decoder": True}, {}),
        ({"model_type": "modernbert", "local_attention": 128}, {"causal": False, "paged": False, "window": 65}),
    ],
)
def test_any_model_type_is_read_by_its_fields(fields, changes):
    assert read(UNKNOWN | fields).layers_of(Attention) == [read(LLAMA).attention._replace(**changes)]


def test_a_nested_gemma_3_omits_the_defaults_of_its_class():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    spec = read({"model_type": "gemma3", "text_config": text})
    assert (spec.layers_of(Attention), spec.max_context) == ([Attention(8, 4, 256, 0.0625, 1024)], 131072)
    assert read({"model_type": "gemma3", "text_config": text, "vision_config": {}}).attention.key_ranges


def test_gated_delta_net_and_its_convolution():
    spec = read(QWEN, tp=2)
    assert (spec.kda, spec.conv) == (KDA(12, 64, key_heads=4, value_size=96, head_gate=True), Conv(1664, 3))
    assert read(QWEN | {"linear_allow_neg_eigval": True}).kda is None
    assert read(QWEN | {"layer_types": ["full_attention"] * 32}).conv is None


def test_a_convolution_alone():
    assert read(UNKNOWN | {"layer_types": ["conv", "full_attention"], "conv_L_cache": 3}, tp=2).conv == Conv(2048, 3)


def test_what_a_config_turns_off_is_gone():
    attention = read(GEMMA | {"attn_logit_softcapping": None, "layer_types": ["full_attention"] * 42}).attention
    assert (attention.softcap, attention.window) == (None, None)
    assert read(DEEPSEEK | {"rope_scaling": None}).mla.scale == 192**-0.5
    assert read(KIMI | {"attn_res_block_size": None}).attn_res is None
    assert read(KIMI | {"num_hidden_layers": 3}).mla is None


def test_serving_settings():
    spec = read(LLAMA, tp=16, dtype="half", cache_dtype="fp8", speculative_tokens=3, max_batch=64, max_tokens=8)
    assert (spec.attention.heads, spec.attention.kv_heads) == (2, 1)
    assert (spec.dtype, spec.cache_dtype) == (torch.float16, torch.float8_e4m3fn)
    assert (spec.max_tokens, spec.max_context) == (256, 8192)
    assert read(DEEPSEEK, cache_dtype="fp8_e4m3", state_dtype="auto") == read(DEEPSEEK, cache_dtype="fp8")


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (UNKNOWN | {"attention_sinks": 4}, {}, "attention_sinks is 4, and only the model's code .*from_layers"),
        (UNKNOWN | {"is_encoder_decoder": True}, {}, "is_encoder_decoder is True"),
        (UNKNOWN | {"index_topk": 512}, {}, "index_topk is 512"),
        (UNKNOWN | {"compress_ratios": [0, 4]}, {}, "compress_ratios .* only the model's code says"),
        (UNKNOWN | {"layer_types": ["dilated"]}, {}, "does not know the layer type 'dilated'"),
        (UNKNOWN | {"layer_types": ["mamba"]}, {}, "must have an attention, MLA or KDA layer"),
        (UNKNOWN | {"is_causal": False, "sliding_window": 8}, {}, "sliding_window is 8, .* one side of the query"),
        (UNKNOWN | {"sliding_window": 8, "use_sliding_window": "false"}, {}, "use_sliding_window must be True or"),
        (QWEN | {"linear_num_key_heads": 16}, {}, "linear_num_key_heads must divide the 24 of"),
        (QWEN | {"linear_conv_kernel_dim": 1}, {}, "linear_conv_kernel_dim must be at least 2"),
        (DEEPSEEK | {"layer_types": ["sliding_attention"]}, {}, "MLA has no sliding window"),
        (without(LLAMA, "max_position_embeddings"), {}, "max_position_embeddings must be .* or pass max_context"),
        ({}, {}, "num_attention_heads must be in the config"),
        (LLAMA, {"tp": 3}, "num_attention_heads must be a multiple of tp=3, got 32"),
        (LLAMA | {"num_key_value_heads": 5}, {}, "num_key_value_heads must divide the 32"),
        (LLAMA | {"num_attention_heads": 48}, {"tp": 6}, "num_key_value_heads must be a multiple or a divisor of tp=6"),
        (LLAMA | {"hidden_size": 100}, {}, "hidden_size must be a multiple of the 32"),
        (
            {"text_config": KIMI | {"linear_attn_config": {"num_heads": 12, "head_dim": 128}}},
            {"tp": 8},
            "text_config.linear_attn_config.num_heads must be a multiple of tp=8, got 12",
        ),
        (without(DEEPSEEK, "kv_lora_rank"), {}, "kv_lora_rank must be in the config"),
        (LLAMA | {"num_attention_heads": "32"}, {}, "num_attention_heads must be an int, got str"),
        (DEEPSEEK | {"rope_scaling": "yarn"}, {}, "rope_scaling must hold named fields"),
        (LLAMA | {"torch_dtype": "int8"}, {}, "torch_dtype must be one of bfloat16, float16, float32, got 'int8'"),
        (LLAMA, {"cache_dtype": "fp16"}, "cache_dtype must be one of bfloat16, float8_e4m3fn"),
        (LLAMA, {"tp": 0}, "tp must be at least 1"),
        (LLAMA, {"speculative_tokens": -1}, "speculative_tokens must be at least 0"),
        ("no/such/model", {}, "config must be a config.json, its folder, or one of deepseek-v3, "),
        (7, {}, "config must hold named fields"),
    ],
)
def test_an_error_names_the_field(config, settings, message):
    with pytest.raises(hal.InvalidInput, match=message):
        read(config, **settings)


def test_a_broken_file_is_named_with_the_place(tmp_path):
    (tmp_path / "config.json").write_text('{\n"model_type": "llama",\n')
    with pytest.raises(hal.InvalidInput, match=r"config\.json must hold JSON: .*line 3"):
        read(tmp_path)
