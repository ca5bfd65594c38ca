"""Which calls the fused kernels take, and their reasons against the others."""

import pytest
import torch

import hal
from hal_npu import fused, platform

pytestmark = pytest.mark.usefixtures("only_on_a2")

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
INT8 = {"dtype": torch.int8, "k_scale": 0.5, "v_scale": 0.5}


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="npu")


def batch(sequences=2, **fields):
    table = empty(sequences, 1, dtype=torch.int32)
    return hal.Batch(table, empty(sequences, dtype=torch.int32), **{"host_kv_lens": [1] * sequences} | fields)


def attention(backend, heads=8, kv_heads=2, size=128, tokens=2, new=None, view=None, **options):
    cache = backend.new_kv_cache(1, kv_heads, size, **new or {})
    cache = hal.KVCache(view(cache.k), view(cache.v)) if view else cache
    q = empty(tokens, heads, size, dtype=BF16 if cache.is_quantized else cache.dtype)
    return backend.explain("chunked_prefill", q, cache, **{"batch": batch()} | options)


def unpaged(backend, size=128, view=torch.clone, sequences=2, **host):
    keys, lengths = view(empty(8, 2, size)), empty(sequences, dtype=torch.int32)
    placed = hal.Batch(None, lengths, kv_starts=lengths, host_kv_lens=[3] * sequences, **host)
    return backend.explain("decode", empty(sequences, 8, size), hal.KVCache(keys, keys), placed)


def mla(backend, op="mla_decode", heads=16, cache=None, **options):
    cache = cache or backend.new_mla_cache(1)
    queries = empty(2, heads, cache.latent_size), empty(2, heads, cache.rope_size)
    options |= {"positions": empty(2, 4, dtype=torch.int32)} if op == "sparse_mla" else {}
    return backend.explain(op, *queries, cache, batch=batch(), scale=1.0, **options)


def sparse_unpaged(backend, k):
    cache, lengths = hal.MLACache(empty(8, 512), empty(8, 64)), empty(1, dtype=torch.int32)
    arguments = {"positions": empty(1, k, dtype=torch.int32), "batch": hal.Batch(None, lengths, kv_starts=lengths)}
    return backend.explain("sparse_mla", empty(1, 2, 512), empty(1, 2, 64), cache, scale=1.0, **arguments)


def mla_prefill(backend, nope_size=128):
    q, weight = empty(2, 4, nope_size + 64), empty(4 * (nope_size + 128), 512)
    return backend.explain("mla_prefill", q, backend.new_mla_cache(1), weight, batch(), scale=1.0)


def indexer(backend, heads=64, k=2048, new=None, **options):
    q, weights, cache = empty(2, heads, 128), empty(2, heads, dtype=torch.float32), new or {}
    cache = backend.new_indexer_cache(1, **cache)
    return backend.explain("indexer_topk", q, weights, cache, batch(), k, **{"stable": False} | options)


def write_kv(backend, cache, tokens=1):
    rows = empty(tokens, 2, 128, dtype=cache.dtype)
    return backend.explain("write_kv", cache, rows, rows, empty(tokens, dtype=torch.int32))


def write_mla(backend, cache):
    return backend.explain("write_mla", cache, empty(1, 512), empty(1, 64), empty(1, dtype=torch.int32))


def merge(backend, parts=2, size=128):
    return backend.explain("merge_attention", empty(parts, 1, 1, size), empty(parts, 1, 1, dtype=torch.float32))


def head_major(part):
    return part.transpose(-3, -2).contiguous().transpose(-3, -2)


def sharded_with_starts(**fields):
    return batch(q_starts=empty(3, dtype=torch.int32), host_q_lens=[1, 1], shard=hal.Shard(0, 2), **fields)


def packed():
    return hal.MLACache.from_packed(empty(1, 128, 576))


TAKEN = {
    "the allocator's KV cache": attention,
    "a head-major cache": lambda b: attention(b, view=head_major),
    "heads of 256": lambda b: attention(b, size=256),
    "an fp32 write": lambda b: write_kv(b, b.new_kv_cache(1, 2, 128, dtype=torch.float32)),
    "a window and sinks": lambda b: attention(b, size=64, window=128, sinks=empty(8, dtype=torch.float32)),
    "unpaged keys, out of order": lambda b: unpaged(b, host_kv_starts=[5, 1]),
    "unpaged keys, head-major": lambda b: unpaged(b, view=head_major, host_kv_starts=[0, 3]),
    "a shard with one query each": lambda b: attention(b, batch=sharded_with_starts(max_q_len=1)),
    "the allocator's MLA cache": mla,
    "96 heads": lambda b: mla(b, heads=96),
    "sparse MLA": lambda b: mla(b, "sparse_mla"),
    "sparse MLA, unpaged": lambda b: sparse_unpaged(b, k=8),
    "MLA prefill": mla_prefill,
    "the allocator's indexer cache": indexer,
    "a stable top-k of all keys": lambda b: indexer(b, k=128, stable=True),
    "an int8 cache": lambda b: attention(b, tokens=4, new=INT8),
    "an int8 decode with scales on the device": lambda b: attention(
        b, new=INT8 | {"k_scale": empty(2, dtype=torch.float32)}
    ),
    "the allocator's int8 latents": lambda b: mla(b, "sparse_mla", cache=b.new_mla_cache(1, dtype=torch.int8)),
    "k=8192": lambda b: indexer(b, k=8192),
    "an MLA write": lambda b: write_mla(b, b.new_mla_cache(1)),
    "16 parts": lambda b: merge(b, parts=16),
}
DECLINED = {
    "fp16 or bf16, got torch.float32": lambda b: attention(b, new={"dtype": torch.float32}),
    "an FP8 cache": lambda b: attention(b, new={"dtype": FP8, "k_scale": 1.0, "v_scale": 1.0}),
    "64, 128 or 256, both alike, got (512, 512)": lambda b: attention(b, size=512),
    "at most 512, for heads of 256": lambda b: attention(b, size=256, new={"page_size": 1024}),
    "a token-major cache": lambda b: attention(b, size=256, view=head_major),
    "at most 16 rows, the cache's slots, got 17": lambda b: write_kv(b, b.new_kv_cache(1, 2, 128, page_size=16), 17),
    "multiple of 16 up to 1024, got 8": lambda b: attention(b, new={"page_size": 8}),
    "multiple of 16 up to 1024, got 2048": lambda b: attention(b, new={"page_size": 2048}),
    "at most 256 heads, got 264": lambda b: attention(b, heads=264, kv_heads=8),
    "at most 64 heads for each of the cache's, got 65": lambda b: attention(b, heads=130),
    "at most 4095 sequences, got 4096": lambda b: attention(b, heads=2, tokens=4096, batch=batch(4096)),
    "softcap=30.0": lambda b: attention(b, softcap=30.0),
    "alibi_slopes": lambda b: attention(b, alibi_slopes=empty(8)),
    "a contiguous cache.k": lambda b: attention(b, view=lambda part: part.repeat(1, 1, 2, 1)[:, :, :2]),
    "fewer heads in a head-major cache": lambda b: attention(b, heads=2, view=head_major),
    "lengths on the host": lambda b: attention(b, batch=batch(host_kv_lens=None)),
    "one query per sequence": lambda b: attention(b, tokens=4, batch=batch(shard=hal.Shard(0, 2))),
    "on a sharded batch": lambda b: attention(b, tokens=4, batch=batch(shard=hal.Shard(0, 2), max_q_len=1)),
    "pass max_q_len=1": lambda b: attention(b, batch=sharded_with_starts()),
    "pass host_kv_starts": unpaged,
    "do not overlap": lambda b: unpaged(b, host_kv_starts=[0, 2]),
    "at most 2047 sequences, got 2048": lambda b: unpaged(b, sequences=2048),
    "values of 128 in a head-major cache": lambda b: unpaged(b, size=64, view=head_major, host_kv_starts=[0, 3]),
    "a contiguous cache.latent": lambda b: mla(b, cache=packed()),
    "of 512 and 64, got (512, 0)": lambda b: mla(b, cache=b.new_mla_cache(1, rope_size=0)),
    "at most 128 heads, got 129": lambda b: mla(b, heads=129),
    "return_lse=True": lambda b: mla(b, "sparse_mla", return_lse=True),
    "the unpaged cache's tokens, got 9": lambda b: sparse_unpaged(b, k=9),
    "A5 for sinks, got A2": lambda b: mla(b, "sparse_mla", sinks=empty(16)),
    "or of 192 and 128, got (256, 128)": lambda b: mla_prefill(b, nope_size=192),
    "stable=True with more than k keys, got up to 128": lambda b: indexer(b, k=127, stable=True),
    "no window on an int8 cache": lambda b: attention(b, new=INT8, window=8),
    "a float for the k_scale": lambda b: attention(b, tokens=4, new=INT8 | {"k_scale": empty(dtype=torch.float32)}),
    "A5 for FP8, got A2": lambda b: mla(b, "sparse_mla", cache=b.new_mla_cache(1, dtype=FP8)),
    "return_candidates=True": lambda b: indexer(b, return_candidates=True),
    "up to 8192, got 3000": lambda b: indexer(b, k=3000),
    "at most 64 heads, got 65": lambda b: indexer(b, heads=65),
    "a contiguous cache.rope": lambda b: write_mla(b, packed()),
    "at most 16 parts, got 17": lambda b: merge(b, parts=17),
    "up to 512, got 12": lambda b: merge(b, size=12),
}


@pytest.mark.parametrize("name", TAKEN)
def test_the_fused_kernel_is_chosen(backend, name):
    assert TAKEN[name](backend).kernel == "aclnn"


@pytest.mark.parametrize("reason", DECLINED)
def test_vanilla_takes_what_it_declines(backend, reason):
    choice = DECLINED[reason](backend)
    assert choice.kernel == "vanilla"
    assert reason in "; ".join(choice.reasons["aclnn"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"batch": lambda: batch(q_starts=empty(3, dtype=torch.int32), host_q_lens=[1, 1])}, "without q_starts"),
        ({"view": head_major}, "a contiguous cache.k"),
        ({"workspace_bytes": 2**18}, "or a smaller max_kv_len, got 262144"),
    ],
)
def test_a_soft_capped_decode_has_a_kernel_of_its_own(changes, reason):
    backend = hal.get_backend("npu", workspace_bytes=changes.get("workspace_bytes", 2**20))
    keys = changes.get("view", torch.clone)(empty(1, 128, 2, 128))
    choice = backend.explain(
        "decode", empty(2, 8, 128), hal.KVCache(keys, keys), changes.get("batch", batch)(), softcap=9.0
    )
    assert choice.kernel == ("capped" if reason is None else "vanilla")
    assert reason is None or reason in choice.reasons["capped"][0]


@pytest.mark.parametrize("is_head_major", [False, True])
@pytest.mark.parametrize("is_paged", [True, False])
def test_no_cache_is_copied(backend, is_paged, is_head_major):
    shape = (256, 128, 2, 128) if is_paged else (256 * 128, 2, 128)
    keys = empty(*shape[:-3], 2, shape[-3], 128).transpose(-3, -2) if is_head_major else empty(*shape)
    cache, q = hal.KVCache(keys, keys), empty(1, 8, 128).zero_()
    lengths = hal.Batch.from_lengths(torch.tensor([[3, 250]]).npu() if is_paged else None, [200], device="npu")
    backend.decode(q, cache, lengths, kernel="aclnn")
    torch.npu.reset_peak_memory_stats()
    backend.decode(q, cache, lengths, kernel="aclnn")
    assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < keys.nbytes // 100


def test_an_int8_decode_reads_the_cache_where_it_lies(backend):
    cache, q = backend.new_kv_cache(2**14, 2, 128, **INT8), empty(1, 8, 128).zero_()
    cache.v.fill_(6)
    lengths = hal.Batch.from_lengths(torch.arange(128, dtype=torch.int32)[None].npu(), [2**14])
    torch.npu.reset_peak_memory_stats()
    out = backend.decode(q, cache, lengths)
    assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < cache.k.nbytes // 100
    assert out.cpu().unique().tolist() == [3]


def test_pages_that_hold_keys_and_then_values_are_used_in_place(backend):
    pages = empty(256, 2, 128, 2, 128).zero_()
    cache, q, v = hal.KVCache(pages[:, 0], pages[:, 1]), empty(1, 8, 128).zero_(), empty(1, 2, 128).fill_(4)
    lengths, slots = hal.Batch.from_lengths(torch.tensor([[3]]).npu(), [2]), torch.tensor([3 * 128 + 1]).npu()
    torch.npu.reset_peak_memory_stats()
    backend.write_kv(cache, v * 0, v, slots, kernel="aclnn")
    out = backend.decode(q, cache, lengths, kernel="aclnn")
    assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < pages.nbytes // 100
    assert out.cpu().unique().tolist() == [2]


def test_an_older_cann_is_named_as_the_reason_against_them(backend, monkeypatch):
    assert platform.cann_version() == (9, 2)
    monkeypatch.setattr(platform, "cann_version", lambda: (9, 1))
    pages = empty(3, 2, 128, 2, 128)
    choice = write_kv(backend, hal.KVCache(pages[:, 0], pages[:, 1]))
    assert choice.kernel == "vanilla"
    assert "needs CANN 9.2 or later" in choice.reasons["aclnn"][0]


@pytest.mark.parametrize("return_lse", [False, True])
def test_a_decode_graph_keeps_the_conditions_of_canns_fast_paths(backend, monkeypatch, return_lse):
    launches, launch = [], fused.launch
    monkeypatch.setattr(fused, "launch", lambda **arguments: (launches.append(arguments), launch(**arguments)))
    cache, q = backend.new_kv_cache(512, 2, 128), empty(2, 8, 128).zero_()
    lengths = hal.Batch.from_lengths(torch.arange(4).view(2, 2).npu(), [200, 7])
    with backend.recording(), torch.npu.graph(torch.npu.NPUGraph()):
        backend.decode(q, cache, lengths, return_lse=return_lse)
    [given] = launches
    assert (given["sparse_mode"], given["atten_mask"], given["return_softmax_lse"]) == (0, None, return_lse)
    assert given["actual_seq_qlen"] == [1, 2]  # every sequence has a query
