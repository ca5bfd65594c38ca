"""The arguments of DeepSeek-V4's calls: a batch's ratio, the 584-byte row, and what two batches must agree on."""

import copy
import pickle
import types

import pytest
import torch

import hal

BACKEND = hal.get_backend("reference")
FP8 = torch.float8_e4m3fn
TABLE = torch.arange(8, dtype=torch.int32).view(2, 4)


def rows(page_size=8, dtype=torch.float32):
    return hal.MLACache.from_packed(torch.randn(8, page_size, 24).to(dtype), latent_size=16, rope_size=8)


def lengths(kv_lens=(20, 9), q_lens=(2, 1), table=TABLE, **fields):
    return hal.Batch.from_lengths(table, kv_lens, q_lens, **fields)


def attention(**changes):
    """The entries' table reaches 4 entries, and so sequences of up to 19 tokens. The window's reaches 32."""
    caches = {"cache": rows(), "batch": lengths((19, 9)), "compressed": rows(1)}
    entries = {"compressed_batch": lengths((19, 9), ratio=4)}
    return {"q": torch.randn(3, 2, 24), **caches, **entries, "scale": 0.2, "window": 5} | changes


def pooling(**changes):
    new = {"kv": torch.randn(3, 8), "gates": torch.randn(3, 8), "bias": torch.randn(4, 8)}
    history = hal.KVCache(*torch.randn(2, 8, 8, 1, 8))
    return {**new, "history": history, "batch": lengths(), "ratio": 4, "overlap": True} | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.zeros(3, 2, 16)}, r"q must have shape \[T, H, 24\]"),
        ({"batch": lengths((19, 9), ratio=4)}, "batch must have a ratio of 1"),
        ({"batch": lengths((19, 9), shard=hal.Shard(0, 2))}, "batch must not be sharded"),
        ({"compressed": None}, "compressed must be a hal.MLACache"),
        ({"compressed_batch": None}, "compressed_batch must be a hal.Batch"),
        ({"compressed": None, "compressed_batch": None, "positions": TABLE}, "compressed must be a hal.MLACache"),
        ({"compressed": rows(dtype=torch.float16)}, "compressed must have the format of cache"),
        ({"compressed_batch": lengths((19,), (3,), ratio=4)}, r"compressed_batch.kv_lens must have shape \[2\]"),
        ({"compressed_batch": lengths((18, 9), ratio=4)}, "compressed_batch must have the kv_lens of batch"),
        ({"compressed_batch": lengths((19, 9), (1, 2), ratio=4)}, "compressed_batch must have the q_lens of batch"),
        ({"batch": lengths(), "compressed_batch": lengths(ratio=4)}, "must be at most 19"),
        ({"positions": torch.zeros(2, 4, dtype=torch.int32)}, r"positions must have shape \[3, k\]"),
        ({"window": 0}, "window must be at least 1"),
        ({"window": None}, "window must be an int"),
    ],
)
def test_bad_attention_is_refused_also_after_a_valid_call(changes, message):
    BACKEND.compressed_attention(**attention())
    out = torch.zeros(3, 2, 24)
    with pytest.raises(hal.InvalidInput, match=message):
        BACKEND.compressed_attention(**attention(**changes), out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gates": torch.zeros(3, 8).half()}, "gates must have dtype torch.float32"),
        ({"bias": torch.zeros(8, 8)}, r"bias must have shape \[4, 8\]"),
        ({"ratio": 0}, "ratio must be at least 1"),
        ({"kv": torch.zeros(3, 7)}, "even width"),
        ({"history": hal.KVCache(*torch.zeros(2, 8, 8, 2, 8))}, r"history.k must have shape \[8, 8, 1, 8\]"),
        ({"history": hal.KVCache(*torch.zeros(2, 8, 8, 1, 8).half())}, "history.k must have dtype"),
        ({"batch": lengths(ratio=4)}, "batch must have a ratio of 1"),
        ({"batch": lengths((33, 9))}, "must be at most 32"),
    ],
)
def test_bad_pooling_is_refused(changes, message):
    BACKEND.compress_kv(**pooling())
    with pytest.raises(hal.InvalidInput, match=message):
        BACKEND.compress_kv(**pooling(**changes))


def test_a_ratio_is_refused_where_it_has_no_meaning():
    with pytest.raises(hal.InvalidInput, match="ratio must be 1 in a batch with a shard"):
        lengths(ratio=4, shard=hal.Shard(0, 2))
    with pytest.raises(hal.InvalidInput, match="ratio must be at least 1"):
        lengths(table=None, ratio=0)
    q, batch = torch.zeros(3, 2, 24), lengths()
    calls = [
        lambda: BACKEND.find_prefixes(batch),
        lambda: BACKEND.mla_decode(*q.split(16, 2), rows(), batch, scale=1.0),
        lambda: BACKEND.chunked_prefill(q, hal.KVCache(*torch.zeros(2, 8, 8, 1, 24)), batch),
    ]
    for call in calls:
        batch.ratio = 1
        call()
        batch.ratio = 4
        with pytest.raises(hal.InvalidInput, match="batch must have a ratio of 1"):
            call()


def test_a_kernel_that_does_not_list_the_new_options_never_gets_them():
    plugin = types.ModuleType("hal_old")
    plugin.hal_backend = hal.hookimpl(lambda: hal.Platform(name="old", device_type="cpu", preference=0))
    plugin.scores = hal.kernel("indexer_scores", backend="old", name="k", options=["fp8"])(lambda call: None)
    plugin.write = hal.kernel("write_mla", backend="old", name="k", options=["fp8", "fp8_tiles"])(lambda call: None)
    old = hal.Registry({"old": plugin}).get_backend("old", strict=True)
    inputs = torch.zeros(3, 2, 8), torch.zeros(3, 2), hal.IndexerCache(torch.zeros(8, 8, 8))
    old.indexer_scores(*inputs, lengths())
    with pytest.raises(hal.Unsupported, match="does not honour a batch with ratio=4"):
        old.indexer_scores(*inputs, lengths(ratio=4))
    with pytest.raises(hal.Unsupported, match="exponent bytes"):
        old.write_mla(old.new_mla_cache(8, 448, dtype=FP8), *torch.zeros(1, 512).split(448, 1), torch.tensor([0]))


def test_unpaged_entries_lie_end_to_end_and_copies_keep_the_ratio():
    batch = lengths((19, 9), table=None, ratio=4)
    assert (batch.host_kv_starts, batch.keys_overlap) == ((0, 4), False)
    assert [copy.deepcopy(batch).ratio, pickle.loads(pickle.dumps(batch)).ratio] == [4, 4]
    inputs = torch.zeros(3, 2, 8), torch.zeros(3, 2)
    assert BACKEND.indexer_scores(*inputs, hal.IndexerCache(torch.zeros(6, 8)), batch).shape == (3, 6)
    with pytest.raises(hal.InvalidInput, match="within the cache's 5"):
        BACKEND.indexer_scores(*inputs, hal.IndexerCache(torch.zeros(5, 8)), batch)


def test_a_graph_holds_both_batches_to_the_entries_table_and_to_each_other():
    arguments = attention()
    batches = arguments["batch"], arguments["compressed_batch"]
    with BACKEND.recording() as recording:
        BACKEND.compressed_attention(**arguments)
    for batch in batches:
        with pytest.raises(hal.InvalidInput, match=r"a graph that captured this batch .* at most 19"):
            batch.update_(kv_lens=[20, 9])
    batches[0].update_(kv_lens=[12, 16])
    with pytest.raises(hal.InvalidInput, match="compressed_batch must have the kv_lens of batch"):
        recording.update(batches[0])
    batches[1].update_(kv_lens=[12, 16])
    recording.update(batches[0])


def test_batches_that_share_their_lengths_need_one_update():
    batch = lengths((19, 9))
    arguments = attention(batch=batch, compressed_batch=hal.Batch(TABLE, batch.kv_lens, batch.q_starts, ratio=4))
    graph = BACKEND.capture(lambda: BACKEND.compressed_attention(**arguments), batch)
    batch.update_(kv_lens=[12, 16])
    assert graph.replay().equal(
        BACKEND.compressed_attention(**arguments | {"compressed_batch": lengths((12, 16), ratio=4)})
    )
    with pytest.raises(hal.InvalidInput, match="at most 19"):
        BACKEND.compressed_attention(**arguments | {"batch": lengths()})


def test_checked_calls_report_only_what_is_read():
    """The first sequence pools from position 12 on, and the second from 4. Their pages before those may be gone."""
    table, history = torch.arange(16).view(2, 8), hal.KVCache(*torch.randn(2, 16, 4, 1, 8))
    table[0, :3] = table[1, :1] = -1
    entries = TABLE.clone()
    entries[0, 0] = -1
    listed = attention(compressed_batch=lengths((19, 9), table=entries, ratio=4))
    with hal.checked():
        assert BACKEND.compress_kv(**pooling(history=history, batch=lengths(table=table))).isfinite().all()
        assert BACKEND.compressed_attention(**listed, positions=torch.tensor([[1, 7]] * 3)).isfinite().all()
        with pytest.raises(hal.InvalidInput, match="got -1 in column 0"):
            BACKEND.compressed_attention(**listed)
        table[0, 3] = -1
        with pytest.raises(hal.InvalidInput, match="got -1 in column 3"):
            BACKEND.compress_kv(**pooling(history=history, batch=lengths(table=table)))
        other = hal.Batch(TABLE, torch.tensor([19, 8]), torch.tensor([0, 2, 3]), ratio=4)
        with pytest.raises(hal.InvalidInput, match=r"compressed_batch.kv_lens\[1\] must be the same"):
            BACKEND.compressed_attention(**attention(compressed_batch=other))


def test_a_backward_pass_through_the_entries_or_the_history_raises():
    weight, slots = torch.ones(24, requires_grad=True), torch.tensor([0])
    attending, pooled = attention(), pooling()
    BACKEND.write_mla(attending["compressed"], *weight[None].split(16, 1), slots)
    BACKEND.write_kv(pooled["history"], weight[None, None, :8], weight[None, None, :8], slots)
    for result in BACKEND.compressed_attention(**attending), BACKEND.compress_kv(**pooled):
        with pytest.raises(hal.Unsupported, match="no gradients"):
            result.sum().backward()


def test_the_584_byte_row():
    cache = BACKEND.new_mla_cache(9, 448, dtype=FP8, page_size=3)
    assert [list(part.shape) for part in cache.stored().values()] == [[3, 3, 448], [3, 3, 64], [3, 3, 8]]
    assert cache.latent.stride() == (1760, 576, 1)  # 3 * 584 bytes, padded to a multiple of 16
    new = *torch.ones(1, 512).split(448, 1), torch.tensor([4])
    with pytest.raises(hal.InvalidInput, match="scale_format must be 'ue8m0'"):
        BACKEND.write_mla(cache, *new, scale_format="fp32")
    packed = torch.zeros(3, 4, 584, dtype=torch.uint8)
    for bad, message in [
        ((packed[:, ::2],), "contiguous pages"),
        ((packed, 0.5), "neither scales"),
        ((packed[0],), "shape"),
    ]:
        with pytest.raises(hal.InvalidInput, match=message):
            hal.MLACache.from_packed(*bad)


def test_a_compiled_step_writes_and_reads_584_byte_rows_in_a_raw_pool():
    def step(pool, new, q, batch):
        cache = hal.MLACache.from_packed(pool)
        BACKEND.write_mla(cache, *new.split(448, 1), torch.arange(3))
        entries = hal.Batch(batch.page_table, batch.kv_lens, batch.q_starts, ratio=2)
        return BACKEND.compressed_attention(q, cache, batch, cache, entries, scale=0.05, window=2)

    pools, inputs = torch.zeros(2, 8, 4, 584, dtype=torch.uint8), (torch.randn(3, 512), torch.randn(3, 2, 512))
    compiled, batch = torch.compile(step, fullgraph=True, backend="aot_eager"), lengths((3,), (3,))
    pool, expected = pools[0].clone(), step(pools[1], *inputs, batch)
    assert compiled(pool, *inputs, batch).equal(expected)
    assert pool.equal(pools[1])
    assert expected.any()


PRO = {
    "model_type": "deepseek_v4",
    "hidden_size": 7168,
    "num_hidden_layers": 4,
    "num_attention_heads": 128,
    "index_topk": 1024,
    "compress_ratios": [128, 128, 4, 128, 0],
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1 << 20,
}


def test_a_config_with_the_sizes_of_v4_pro():
    spec, layer = hal.ModelSpec.from_config(PRO, tp=8), hal.CompressedAttention(16, 448, 64, 512**-0.5, 128)
    assert spec.layers_of(hal.CompressedAttention) == [
        layer._replace(ratio=128),
        layer._replace(ratio=4, topk=1024),
        layer,
    ]
    assert spec.layers_of(hal.Compressor) == [(512, 128, False, None), (512, 4, True, None), (128, 4, True, None)]
    assert (spec.indexer, spec.attention, spec.mla) == (hal.Indexer(64, 128, 1024, ratio=4), None, None)


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"compress_ratios": [4, 16]}, {}, "must list 0, 4 or 128"),
        ({"qk_rope_head_dim": 512}, {}, "must be below the head_dim"),
        ({}, {"dcp": 2}, "dcp must be 1"),
        ({}, {"cache_dtype": "int8"}, "cache_dtype of compressed attention"),
        ({}, {"cache_dtype": "fp8_per_tensor"}, "a scale for each 64 channels"),
    ],
)
def test_a_v4_model_that_cannot_be_served_is_refused(fields, settings, message):
    with pytest.raises(hal.InvalidInput, match=message):
        hal.ModelSpec.from_config(PRO | fields, **settings)
