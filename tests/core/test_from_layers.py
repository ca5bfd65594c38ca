"""An engine's own description of its layers, and the calls that a warmup makes of it."""

import pickle
import types

import pytest
import torch

import hal
from hal.ops import OPERATIONS

FP8 = torch.float8_e4m3fn
FULL = hal.Attention(4, 2, 64, 0.125)
MLA = hal.MLA(4, 512, 64, 128, 128, 0.1)


def describe(*layers, **settings):
    return hal.ModelSpec.from_layers(layers, **{"max_context": 64, "max_batch": 2, "max_tokens": 8} | settings)


def reached(spec, op, key_of):
    """Return the keys that a warmup finds for a kernel of `op` that compiles once for each `key_of(call)`."""
    found = set()
    plugin = types.SimpleNamespace(
        hal_backend=hal.hookimpl(lambda: hal.Platform(name="acme", device_type="cpu")),
        run=hal.kernel(op, backend="acme", name="any", options=OPERATIONS[op].options)(lambda call: None),
        warmup=hal.hookimpl(lambda call: found.update(call.reachable(lambda _, record: [key_of(record)]))),
    )
    hal.Registry({"acme": plugin}).precompile(spec, "mk1", backend="acme")
    return found


def test_equal_layers_are_kept_once():
    local = FULL._replace(window=8)
    spec = describe(FULL, local, MLA, FULL._replace(value_size=64, softcap=0), local)
    assert (spec.attention, spec.layers_of(hal.Attention), spec.layers_of(hal.MLA)) == (FULL, [FULL, local], [MLA])
    assert (spec.layers, spec.layers_of(hal.KDA)) == (5, [])
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_each_layer_is_warmed_up_with_its_own_cache_alone():
    own = FULL._replace(value_size=32, page_size=8, cache_dtype="auto")
    spec = describe(FULL, own, FULL._replace(paged=False), page_size=32, cache_dtype="fp8")
    paged = {(FP8, 32, 64), (torch.bfloat16, 8, 32)}

    def key_of(call):
        return call.cache.dtype, call.cache.is_paged and call.cache.page_size, call.cache.v.shape[-1]

    assert reached(spec, "write_kv", key_of) == reached(spec, "decode", key_of) == paged
    assert reached(spec, "chunked_prefill", key_of) == paged | {(torch.bfloat16, False, 64)}


def test_the_options_of_two_layers_are_not_mixed():
    spec = describe(FULL._replace(alibi=True), FULL._replace(causal=False))
    keys = reached(spec, "chunked_prefill", lambda call: (call.alibi_slopes is not None, call.causal))
    assert keys == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize(
    ("cache_dtype", "has_tile_scales"), [("fp8", {True, False}), ("fp8_ds_mla", {True}), ("fp8_per_tensor", {False})]
)
def test_only_the_named_fp8_format_is_warmed_up(cache_dtype, has_tile_scales):
    for spec in (
        describe(MLA, cache_dtype=cache_dtype),
        describe(MLA._replace(cache_dtype=cache_dtype)),
        hal.ModelSpec.from_config("deepseek-v3", cache_dtype=cache_dtype),
    ):
        keys = reached(spec, "mla_decode", lambda call: (call.cache.dtype, call.cache.tile_scales is not None))
        assert keys == {(FP8, tiled) for tiled in has_tile_scales}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "at least one layer"),
        (FULL, "layers must be a list of layers, got Attention"),
        ([tuple(FULL)], r"layers\[0\] must be a hal.Attention, .* got tuple"),
        ([FULL, FULL._replace(kv_heads=3)], r"layers\[1\].kv_heads must divide the layer's 4 heads"),
        ([FULL._replace(window=-1)], "window must be at least 1"),
        ([FULL._replace(scale=None)], "scale must be a finite float"),
        ([FULL._replace(softcap=-1)], "softcap must be at least 0"),
        ([FULL._replace(sinks=torch.ones(4))], "sinks must be True or False"),
        ([FULL._replace(cache_dtype="fp16")], "cache_dtype must be one of bfloat16, float8_e4m3fn"),
        ([MLA._replace(fp8_format="e5m2")], "fp8_format must be fp8_ds_mla or fp8_per_tensor"),
        ([MLA._replace(latent_size=96, cache_dtype="fp8_ds_mla")], "multiple of 128, got 96"),
        ([hal.KDA(4, 128, key_heads=3)], "key_heads must divide the layer's 4 heads"),
        ([hal.Conv(64, 1)], "width must be at least 2"),
        ([hal.KDA(4, 128, 1.0)], "lower_bound must be below 0"),
        ([hal.AttnRes(2, 4, 1e-5)], "hidden_size must be at least 1"),
    ],
)
def test_an_error_names_the_layer_and_its_field(layers, message):
    with pytest.raises(hal.InvalidInput, match=message):
        hal.ModelSpec.from_layers(layers, max_context=64)
