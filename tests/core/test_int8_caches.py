"""int8 KV caches beyond the conformance suite: their arguments, their option, warmup and `torch.compile`."""

import pytest
import torch

import hal

BACKEND = hal.get_backend("reference")


def new_cache():
    return BACKEND.new_kv_cache(16, 1, 8, dtype=torch.int8, k_scale=0.5, v_scale=torch.tensor([0.25]))


def test_what_is_written_is_read_back_to_the_nearest_step():
    cache, new = new_cache(), torch.tensor([0.1, 0.2, -0.375, 40, -40, torch.nan, 0, 1]).view(1, 1, 8)
    BACKEND.write_kv(cache, new, new, torch.tensor([0]))
    out = BACKEND.decode(torch.ones(1, 1, 8), cache, hal.Batch.from_lengths(torch.tensor([[0]]), [1]))
    assert out.flatten().tolist() == [0, 0.25, -0.5, 31.75, -32, 0, 0, 1]
    assert (cache.is_int8, cache.is_quantized, cache.is_fp8) == (True, True, False)


def test_it_needs_both_scales():
    with pytest.raises(hal.InvalidInput, match=r"v_scale must be given for a cache of torch\.int8"):
        BACKEND.new_kv_cache(16, 1, 8, dtype=torch.int8, k_scale=0.5)


def test_a_kernel_that_lists_only_fp8_does_not_get_it():
    older = hal.kernel("write_kv", backend="reference", name="older", options=["fp8"])(lambda call: None)
    rows = torch.ones(1, 1, 8)
    call = hal.WriteKVCall(new_cache(), rows, rows, torch.tensor([0]), 1 << 20)
    assert older.hal_kernel.refusals(call) == ["does not honour an int8 cache"]


def test_only_ordinary_attention_is_warmed_up_for_it():
    assert hal.ModelSpec.from_config("llama-3.1-8b", cache_dtype="int8").cache_dtype == torch.int8
    with pytest.raises(hal.InvalidInput, match="cache_dtype must be one of bfloat16, float8_e4m3fn, got 'int8'"):
        hal.ModelSpec.from_config("deepseek-v3.1", cache_dtype="int8")


def test_a_compiled_write_reaches_halves_of_one_buffer_and_is_refused_beside_a_read_of_them():
    def write(cache):
        BACKEND.write_kv(cache, new, new, torch.tensor([3]))

    def write_and_read(cache):
        write(cache)
        return cache.v.sum()

    pool, new = torch.zeros(2, 4, 1, 8, dtype=torch.int8), torch.ones(1, 1, 8)
    cache = hal.KVCache(*pool, 0.5, 0.25)
    torch.compile(write, fullgraph=True, backend="aot_eager", dynamic=True)(cache)
    assert pool[:, 3, 0].tolist() == [[2] * 8, [4] * 8]
    with pytest.raises(hal.InvalidInput, match="pass the buffer and make the views inside"):
        torch.compile(write_and_read, fullgraph=True, backend="aot_eager")(cache)
