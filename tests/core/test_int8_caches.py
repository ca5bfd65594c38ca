"""int8 caches beyond the conformance suite: their arguments, their option, warmup and `torch.compile`."""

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


def test_a_model_may_have_it_but_not_in_its_indexer():
    assert hal.ModelSpec.from_config("deepseek-v3.2", cache_dtype="int8").cache_dtype == torch.int8
    with pytest.raises(hal.InvalidInput, match="indexer_dtype must be one of bfloat16, float8_e4m3fn, got 'int8'"):
        hal.ModelSpec.from_config("deepseek-v3.2", indexer_dtype="int8")


def test_packed_latents_are_followed_by_their_rope_parts_and_then_their_scales():
    rows = torch.zeros(1, 2, 656, dtype=torch.int8)
    latent = torch.tensor([127.0, 254, -508, 63.5]).repeat_interleave(128)[None]
    write = torch.compile(BACKEND.write_mla, fullgraph=True, backend="aot_eager")
    write(hal.MLACache.from_packed(rows), latent, torch.full((1, 64), 3.0), torch.tensor([1]))
    assert rows[0, 1, :512:128].tolist() == [127, 127, -127, 127]
    assert rows[0, 1, 512:640].view(torch.bfloat16).unique().tolist() == [3]
    assert rows[0, 1, 640:].view(torch.float32).tolist() == [1, 2, 4, 0.5]


def test_the_order_of_a_packed_row_is_part_of_the_dispatch_key():
    rows = torch.zeros(1, 2, 656, dtype=torch.uint8)
    usual, last = (hal.MLACache.from_packed(rows, scales_last=order) for order in (False, True))
    apart = hal.MLACache(last.latent, hal.MLACache.from_packed(rows.clone(), scales_last=True).rope, last.scales)
    assert [cache.has_scales_last for cache in (usual, last, apart)] == [False, True, False]
    assert apart.dispatch_key() != last.dispatch_key()


def test_int8_latents_need_scales_for_each_token():
    latent = torch.zeros(2, 128, dtype=torch.int8)
    with pytest.raises(hal.InvalidInput, match=r"scales must have shape \[2, 1\] for a latent of int8"):
        hal.MLACache(latent, torch.zeros(2, 8), 0.5)
    with pytest.raises(hal.InvalidInput, match="must be 656 bytes wide, got 576"):
        hal.MLACache.from_packed(latent.new_zeros(2, 576))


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
