"""DeepSeek-V4's Triton kernels without a GPU: attention, pooling, the indexer and the 584-byte row compile."""

import pytest
import torch

import hal
import hal_cuda
from hal.ops import OPERATIONS
from tests.cuda.compiling import keys_of

pytest.importorskip("triton")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def batch(**fields):
    return hal.Batch(empty(4, 9, dtype=torch.int32), empty(4, dtype=torch.int32), **fields)


def pooling(ratio, overlap, step=1):
    """Return a call on the halves of one projection, and of one pool, as vLLM has them."""
    width = 512 * (1 + overlap)
    kv, gates = empty(8, 2 * width * step)[:, ::step].chunk(2, 1)
    history = hal.KVCache(*empty(9, 4, 1, 2 * width).chunk(2, -1))
    options = {"bias": empty(ratio, width), "ratio": ratio, "overlap": overlap}
    return OPERATIONS["compress_kv"].prepare(1, kv=kv, gates=gates, history=history, batch=batch(), **options)


def attention(fp8, heads):
    rows = empty(9, 64, 584, dtype=torch.uint8) if fp8 else empty(9, 64, 512, dtype=torch.bfloat16)
    cache, q = hal.MLACache.from_packed(rows, latent_size=448), empty(8, heads, 512, dtype=torch.bfloat16)
    entries = {"compressed": cache, "compressed_batch": batch(ratio=4), "positions": empty(8, 512, dtype=torch.int32)}
    return OPERATIONS["compressed_attention"].prepare(
        1 << 29, q=q, cache=cache, batch=batch(), **entries, scale=0.04, window=128
    )


def scores(ratio):
    q, cache = empty(8, 64, 128, dtype=torch.float8_e4m3fn), empty(9, 64, 132, dtype=torch.uint8)
    inputs = {"q": q, "weights": empty(8, 64), "cache": hal.IndexerCache.from_packed(cache)}
    return OPERATIONS["indexer_scores"].prepare(1, **inputs, batch=batch(ratio=ratio))


def write():
    cache = hal.MLACache.from_packed(empty(9, 2, 584, dtype=torch.uint8))
    latent, rope = empty(3, 512).split([448, 64], 1)
    return OPERATIONS["write_mla"].prepare(1, cache=cache, latent=latent, rope=rope, slots=empty(3, dtype=torch.int64))


def keys(call, arch=90):
    return keys_of(getattr(hal_cuda, call.op), call, arch)


CALLS = {"ratio-4": pooling(4, True), "ratio-128": pooling(128, False), "scores": scores(4), "write": write()}


@pytest.mark.parametrize(("name", "arch"), [("ratio-4", 90), ("ratio-128", 80), ("scores", 90), ("write", 80)])
def test_compiles_with_vector_accesses(name, arch):
    from triton.backends.compiler import GPUTarget

    [key] = keys(CALLS[name], arch)
    ptx = key.compile(GPUTarget("cuda", arch, 32)).asm["ptx"]
    assert "ld.global.v4.b32" in ptx
    assert "st.global.v4.b32" in ptx or name == "scores"


@pytest.mark.parametrize(("fp8", "heads", "arch"), [(True, 64, 86), (False, 16, 90)])
def test_attention_compiles_and_fits(assert_fits, fp8, heads, arch):
    assert_fits(keys(attention(fp8, heads), arch), arch)


def test_strided_pooling_has_a_kernel_of_its_own():
    assert keys(pooling(4, True, step=2)) != keys(CALLS["ratio-4"])


def test_all_ratios_above_1_share_the_indexer_s_kernel():
    assert keys(scores(4)) == keys(scores(128)) != keys(scores(1))
