"""Building the two records that an engine hands to attention."""

import contextlib

import numpy as np
import pytest
import torch

import hal

FP8 = torch.float8_e4m3fn
TABLE, LENGTHS, KEYS = torch.arange(6).view(3, 2), torch.tensor([5, 0, 3]), torch.zeros(4, 2, 3, 8)


def test_from_lengths_fills_the_device_and_the_host():
    batch = hal.Batch.from_lengths(TABLE, np.array([5, 3]), [2, 1], table_rows=[2, 0])
    assert (batch.kv_lens.tolist(), batch.q_starts.tolist(), batch.table_rows.tolist()) == ([5, 3], [0, 2, 3], [2, 0])
    assert (len(batch), batch.host_kv_lens, batch.host_q_lens) == (2, (5, 3), (2, 1))


def test_without_a_table_the_sequences_lie_end_to_end():
    batch = hal.Batch.from_lengths(None, [5, 0, 3])
    assert (batch.kv_starts.tolist(), batch.host_kv_starts) == ([0, 5, 5, 8], (0, 5, 5))


def test_keys_move_only_when_their_starts_are_updated():
    batch = hal.Batch(None, LENGTHS.clone(), kv_starts=torch.tensor([0, 5, 5]), host_kv_starts=[0, 5, 5, 8])
    assert batch.update_(kv_lens=[1, 1, 1]).kv_starts.tolist() == [0, 5, 5]
    batch.update_(kv_starts=[2**32, 0, 7])
    assert (batch.kv_starts.tolist(), batch.host_kv_starts) == ([2**32, 0, 7], (2**32, 0, 7))
    batch.kv_starts[0] = 3
    with pytest.raises(hal.InvalidInput, match="kv_starts of sequence 0 must be the same as in host_kv_starts"):
        batch.check_values(3, 9, 1)


def test_a_batch_knows_whether_its_keys_overlap():
    batch = hal.Batch.from_lengths(None, [5, 0, 3])
    apart = batch.dispatch_key()
    assert batch.update_(kv_starts=[3, 4, 0]).keys_overlap is False
    assert batch.dispatch_key() == apart
    assert batch.update_(kv_lens=[5, 0, 4]).keys_overlap is True
    assert batch.dispatch_key() != apart
    assert hal.Batch.from_lengths(None, [6, 6], shard=hal.Shard(0, 2)).keys_overlap is False
    assert hal.Batch(None, LENGTHS, kv_starts=LENGTHS, host_kv_lens=[5, 0, 3]).keys_overlap is None


def test_update_rewrites_in_place_also_what_inference_mode_made():
    with torch.inference_mode():
        batch = hal.Batch.from_lengths(TABLE, [5, 3], [2, 1])
    kv_lens, q_starts = batch.kv_lens, batch.q_starts
    batch.update_(kv_lens=[6, 4], q_lens=[1, 1])
    assert (kv_lens.tolist(), q_starts.tolist()) == ([6, 4], [0, 1, 2])
    assert (batch.host_kv_lens, batch.host_q_lens) == ((6, 4), (1, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lens": [1, 2]}, "kv_lens must hold a value for each of 3 sequences, got 2"),
        ({"kv_lens": [1, 9, 1]}, r"kv_lens\[1\] must be at most 8, got 9"),
        ({"kv_lens": [1, 1, 1], "kv_starts": [0, 1, 2]}, "kv_starts must be None for a batch with a page_table"),
        ({"kv_lens": [1, 1, 1], "q_lens": [1, 1, 1]}, "only in a batch that was built with them"),
    ],
)
def test_a_bad_update_changes_nothing(changes, message):
    batch = hal.Batch(TABLE, LENGTHS.clone(), max_kv_len=8)
    with pytest.raises(hal.InvalidInput, match=message):
        batch.update_(**changes)
    assert batch.kv_lens.equal(LENGTHS)
    assert batch.host_kv_lens is None


BAD_RECORDS = {
    "page_table must have dtype .* got torch.float32": lambda: hal.Batch(TABLE.float(), LENGTHS),
    "page_table must be on cpu": lambda: hal.Batch(TABLE.to("meta"), LENGTHS),
    "page_table must have a row for each of 3 sequences": lambda: hal.Batch(TABLE[:2], LENGTHS),
    "kv_lens must be a tensor, got list": lambda: hal.Batch(TABLE, [5, 0, 3]),
    r"q_starts must have shape \[4\], got \[3\]": lambda: hal.Batch(TABLE, LENGTHS, LENGTHS),
    "either page_table or": lambda: hal.Batch(None, LENGTHS),
    "host_kv_starts must hold a value": lambda: hal.Batch(None, LENGTHS, kv_starts=LENGTHS, host_kv_starts=[0]),
    "kv_lens must be a list of ints, got Tensor": lambda: hal.Batch.from_lengths(TABLE, LENGTHS),
    "kv_lens must be a list of ints, got NoneType": lambda: hal.Batch.from_lengths(TABLE, None),
    r"q_lens\[1\] must be at least 0": lambda: hal.Batch.from_lengths(TABLE, [1, 1], [1, -1]),
    "v must have dtype torch.float32": lambda: hal.KVCache(KEYS, KEYS.half()),
    r"v must have shape \[4, 2, 3, Dv\]": lambda: hal.KVCache(KEYS, KEYS[:2]),
    "k_scale must be None": lambda: hal.KVCache(KEYS, KEYS, 1.0, 1.0),
    "v_scale must be given": lambda: hal.KVCache(KEYS.to(FP8), KEYS.to(FP8), 1.0),
    "k_scale must be above 0": lambda: hal.KVCache(KEYS.to(FP8), KEYS.to(FP8), 0.0, 1.0),
    r"v_scale must have shape \[\] or \[3\]": lambda: hal.KVCache(KEYS.to(FP8), KEYS.to(FP8), 1.0, torch.ones(2)),
    "page_size must be at least 1": lambda: hal.get_backend("reference").new_kv_cache(8, 1, 8, page_size=0),
    "dtype must be .* got 'bf16'": lambda: hal.get_backend("reference").new_kv_cache(8, 1, 8, dtype="bf16"),
}


@pytest.mark.parametrize("message", BAD_RECORDS)
def test_bad_records(message):
    with pytest.raises(hal.InvalidInput, match=message):
        BAD_RECORDS[message]()


def test_a_new_cache_has_whole_pages_of_the_backend_s_size(acme):
    acme.platform(page_size=128)
    cache = acme.backend().new_kv_cache(129, 2, 192, value_size=128)
    assert (cache.k.shape, cache.v.shape, cache.k.dtype) == ((2, 128, 2, 192), (2, 128, 2, 128), torch.bfloat16)
    assert not cache.k.any()
    assert not cache.v.any()


def test_a_new_fp8_cache_stores_scaled_and_clamped_values():
    backend = hal.get_backend("reference")
    cache = backend.new_kv_cache(4, 2, 1, dtype=FP8, page_size=1, k_scale=0.5, v_scale=torch.tensor([2.0, 4.0]))
    rows = torch.tensor([[[8.0], [-1024.0]]])
    backend.write_kv(cache, rows, rows, torch.tensor([3]))
    assert (cache.k[3].float().flatten().tolist(), cache.v[3].float().flatten().tolist()) == ([16, -448], [4, -256])


@pytest.mark.parametrize(
    ("prefix_lens", "message"),
    [
        ([8, 8, 8], None),
        ([8, 0, 8], None),
        ([12, 12, 4], "pages that they share"),
        ([8, 4, 0], "the same"),
        ([13, 0, 0], "at most"),
    ],
)
def test_checked_calls_test_the_claim_of_a_shared_prefix(prefix_lens, message):
    table, cache = torch.tensor([[1, 2, 3], [1, 2, 4], [5, 6, 7]]), hal.KVCache(*torch.zeros(2, 8, 4, 1, 8))
    batch = hal.Batch.from_lengths(table, [12] * 3, prefix_lens=prefix_lens)
    outcome = pytest.raises(hal.InvalidInput, match=f"prefix_lens.*{message}") if message else contextlib.nullcontext()
    with hal.checked(), outcome:
        assert not hal.get_backend("reference").decode(torch.ones(3, 1, 8), cache, batch).any()
