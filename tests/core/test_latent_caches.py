"""`MLACache` and `IndexerCache`: what they accept, which bytes they view, and what the allocators make."""

import struct

import pytest
import torch

import hal

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
REFERENCE = hal.get_backend("reference")
LATENT, ROPE, SCALES = torch.zeros(2, 4, 256), torch.zeros(2, 4, 8), torch.ones(2, 4, 2)
BYTES = LATENT.to(FP8)


def raw(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize("shape", [(2, 4), (2, 4, 1), (8,)])
def test_a_packed_row_is_the_latent_and_then_the_rope_part(shape):
    packed = torch.zeros(*shape, 576, dtype=BF16)
    cache = hal.MLACache.from_packed(packed)
    cache.latent.fill_(1)
    cache.rope.fill_(2)
    assert packed.view(8, 576).tolist() == [[1] * 512 + [2] * 64] * 8
    assert (cache.is_paged, cache.pages * cache.page_size, cache.scales) == (len(shape) > 1, 8, None)


@pytest.mark.parametrize("dtype", [torch.uint8, FP8])
def test_the_656_bytes_of_a_token(dtype):
    packed = raw(2, 4, 656)
    cache = hal.MLACache.from_packed(packed.view(dtype))
    cache.latent[1, 2], cache.scales[1, 2], cache.rope[1, 2] = 1.0, torch.tensor([1.0, 2.0, 3.0, 4.0]), -2.0
    assert bytes(packed[1, 2].tolist()) == b"\x38" * 512 + struct.pack("<4f", 1, 2, 3, 4) + b"\x00\xc0" * 64
    assert packed.any(2).sum() == 1


def test_576_bytes_are_fp8_throughout_with_one_scale():
    cache = hal.MLACache.from_packed(raw(2, 4, 576), 0.5)
    assert (cache.latent.dtype, cache.rope.dtype, cache.scales, cache.tile_scales) == (FP8, FP8, 0.5, None)


def test_an_indexer_page_holds_all_its_keys_and_then_their_scales():
    packed = raw(4, 3, 132)
    cache = hal.IndexerCache.from_packed(packed[::2])
    cache.keys[1, 2], cache.scales[1] = 1.0, torch.tensor([1.0, 2.0, 3.0])
    assert bytes(packed[2].flatten().tolist()) == bytes(256) + b"\x38" * 128 + struct.pack("<3f", 1, 2, 3)
    assert packed.flatten(1).any(1).sum() == 1


@pytest.mark.parametrize("packs", [False, True])
def test_new_caches_are_zero_and_share_the_backend_s_page_size(acme, packs):
    acme.platform(mla_page_size=32, packs_mla_cache=packs)
    cache, keys = acme.backend().new_mla_cache(33), acme.backend().new_indexer_cache(33).keys
    assert (cache.latent.shape, cache.rope.shape, keys.shape) == ((2, 32, 512), (2, 32, 64), (2, 32, 128))
    assert cache.latent.stride(1) == (576 if packs else 512)
    assert all(part.dtype == BF16 and not part.any() for part in (cache.latent, cache.rope, keys))


def test_new_fp8_caches_have_vllm_s_sizes():
    cache = REFERENCE.new_mla_cache(8, dtype=FP8, page_size=4)
    assert (cache.latent.untyped_storage().nbytes(), cache.scales.shape, cache.rope.dtype) == (8 * 656, (2, 4, 4), BF16)
    indexer = REFERENCE.new_indexer_cache(8, dtype=FP8, page_size=4)
    assert (indexer.keys.untyped_storage().nbytes(), indexer.scales.shape) == (8 * 132, (2, 4))
    assert REFERENCE.new_mla_cache(8, dtype=FP8, scale=0.5).rope.dtype == FP8


@pytest.mark.parametrize("dtype", [BF16, FP8])
@pytest.mark.parametrize(("tokens", "rope_size"), [(0, 64), (5, 0), (5, 3)])
def test_new_caches_of_odd_sizes(dtype, tokens, rope_size):
    cache = REFERENCE.new_mla_cache(tokens, 128, rope_size, dtype=dtype, page_size=5)
    indexer = REFERENCE.new_indexer_cache(tokens, rope_size + 8, dtype=dtype, page_size=5)
    assert (cache.rope.shape, indexer.keys.shape) == ((tokens // 5, 5, rope_size), (tokens // 5, 5, rope_size + 8))


BAD = {
    "latent must be a tensor, got NoneType": lambda: hal.MLACache(None, ROPE),
    "latent must have dtype": lambda: hal.MLACache(LATENT.double(), ROPE.double()),
    r"latent must have shape \[pages, page_size, Dc\] or \[tokens, Dc\]": lambda: hal.MLACache(LATENT[None], ROPE),
    "rope must have dtype torch.float32": lambda: hal.MLACache(LATENT, ROPE.half()),
    r"rope must have shape \[2, 4, Dr\]": lambda: hal.MLACache(LATENT, ROPE[:1]),
    "rope must be on cpu": lambda: hal.MLACache(LATENT, ROPE.to("meta")),
    "rope must have dtype .* got torch.float8_e4m3fn": lambda: hal.MLACache(BYTES, ROPE.to(FP8), SCALES),
    "scales must be given for a cache of torch.float8_e4m3fn": lambda: hal.MLACache(BYTES, ROPE),
    "scales must be None for a cache of torch.float32": lambda: hal.MLACache(LATENT, ROPE, 1.0),
    "scales must be above 0": lambda: hal.MLACache(BYTES, ROPE, -1.0),
    "scales must have dtype torch.float32": lambda: hal.MLACache(BYTES, ROPE, SCALES.half()),
    r"scales must have shape \[2, 4, 2\]": lambda: hal.MLACache(BYTES, ROPE, SCALES[..., :1]),
    "must be a multiple of 128 wide, got 200": lambda: hal.MLACache(BYTES[..., :200], ROPE, SCALES),
    "must be 576 wide, or 656 in uint8, got 512": lambda: hal.MLACache.from_packed(torch.zeros(2, 4, 512)),
    "got 656 in torch.bfloat16": lambda: hal.MLACache.from_packed(torch.zeros(2, 4, 656, dtype=BF16)),
    r"must have shape \[pages, page_size, width\]": lambda: hal.MLACache.from_packed(torch.zeros(2, 4, 2, 576)),
    "scales must be given": lambda: hal.MLACache.from_packed(raw(2, 4, 576)),
    "scales must be None for rows of 656 bytes": lambda: hal.MLACache.from_packed(raw(2, 4, 656), 1.0),
    "start at multiples of 4 bytes": lambda: hal.MLACache.from_packed(raw(2, 4, 660)[..., 2:658]),
    r"keys must have shape \[pages, page_size, D\]": lambda: hal.IndexerCache(LATENT[0, 0]),
    "scales must be given for": lambda: hal.IndexerCache(BYTES),
    "scales must be a tensor, got float": lambda: hal.IndexerCache(BYTES, 1.0),
    r"scales must have shape \[2, 4\]": lambda: hal.IndexerCache(BYTES, SCALES),
    r"must have shape \[pages, page_size, 132\]": lambda: hal.IndexerCache.from_packed(raw(2, 4, 128)),
    "the packed cache must have dtype": lambda: hal.IndexerCache.from_packed(torch.zeros(2, 4, 132)),
    "must have contiguous pages": lambda: hal.IndexerCache.from_packed(raw(2, 4, 132)[:, ::2]),
    "tokens must be at least 0": lambda: REFERENCE.new_mla_cache(-1),
    "latent_size must be at least 1": lambda: REFERENCE.new_mla_cache(8, 0),
    "a multiple of 128 wide, got 64": lambda: REFERENCE.new_mla_cache(8, 64, dtype=FP8),
    "must be None for a cache of torch.bfloat16": lambda: REFERENCE.new_mla_cache(8, scale=0.5),
    "dtype must be .* got torch.uint8": lambda: REFERENCE.new_indexer_cache(8, dtype=torch.uint8),
    "page_size must be at least 1": lambda: REFERENCE.new_indexer_cache(8, page_size=0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_caches(message):
    with pytest.raises(hal.InvalidInput, match=message):
        BAD[message]()
