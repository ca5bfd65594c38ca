"""Each stand-in takes a call that keeps the vendor's limits, and refuses one that breaks any single limit.

They are called on CPU tensors with the defaults of the real operators, since torch-npu refuses a few faults itself.
"""

import math

import pytest
import torch

from ascend_simulator import stand_ins

pytestmark = pytest.mark.usefixtures("only_on_a2")

A5, P310 = "Ascend950PR_9599", "Ascend310P3"


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def both(tensor):
    return {"key": tensor, "value": tensor}


def retyped(call, dtype):
    return {name: x.to(dtype) for name, x in call.items() if torch.is_tensor(x) and x.dtype == torch.bfloat16}


TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
PAGED = {
    "query": half(3, 4, 128), **both(half(4, 16, 256)), "atten_mask": TRIANGLE, "block_table": ints([0, 1], [2, 3]),
    "actual_seq_qlen": [2, 3], "actual_seq_kvlen": [20, 0], "num_query_heads": 4, "num_key_value_heads": 2,
    "input_layout": "TND", "sparse_mode": 3, "block_size": 16, "return_softmax_lse": True,
}  # fmt: skip
UNPAGED = PAGED | {"block_table": None, "actual_seq_kvlen": [5, 7], **both(half(7, 2, 128))}
MLA = PAGED | {"query": half(3, 4, 512), "query_rope": half(3, 4, 64), "num_key_value_heads": 1}
MLA |= {**both(half(4, 1, 16, 512)), "key_rope": half(4, 1, 16, 64)}
SPARSE = {
    "query": half(2, 4, 512), **both(half(2, 16, 1, 512)), "sparse_indices": ints([[3, -1]], [[-1, -1]]),
    "scale_value": 1.0, "block_table": ints([0, 1]), "actual_seq_lengths_query": ints(2),
    "actual_seq_lengths_kv": ints(20), "query_rope": half(2, 4, 64), "key_rope": half(2, 16, 1, 64),
    "layout_query": "TND", "layout_kv": "PA_BSND", "attention_mode": 2,
}  # fmt: skip
INDEXER = {
    "query": half(2, 8, 128), "key": half(2, 16, 1, 128), "weights": torch.ones(2, 8), "block_table": ints([0, 1]),
    "actual_seq_lengths_query": ints(2), "actual_seq_lengths_key": ints(3), "layout_query": "TND",
    "layout_key": "PA_BSND", "sparse_count": 4,
}  # fmt: skip
SCATTER = {
    **both(half(2, 1, 8)), "key_cache": half(2, 4, 1, 8), "value_cache": half(2, 4, 1, 8), "slot_mapping": ints(-1, 7),
    "cache_mode": "Norm",
}  # fmt: skip
UPDATE = {"input": half(4, 8), "indices": ints([1], [1]), "updates": half(2, 8)}
MERGE = {"lse": [torch.zeros(3)] * 2, "local_out": [half(3, 8)] * 2, "update_type": 1}
INT8 = {
    "query": half(2, 4, 1, 128), **both(half(4, 32, 256).to(torch.int8)), "block_table": ints([0, 1], [2, 3]),
    "actual_seq_kvlen": [40, 0], "num_query_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD",
    "block_size": 32, "dequant_scale_key": half(1, 2, 1, 128), "dequant_scale_value": half(1, 2, 1, 128),
}  # fmt: skip
ROWS = {name: x for name, x in SPARSE.items() if "rope" not in name} | {"key_quant_mode": 2, "value_quant_mode": 2}
ROWS |= {"query": half(2, 4, 576), **both(half(2, 16, 1, 656).to(torch.int8))}
KDA = {
    **dict.fromkeys("qkvg", half(2, 1, 128)), "beta": half(2, 1), "initial_state": torch.ones(3, 1, 128, 128),
    "cu_seqlens": ints(0, 1, 2), "ssm_state_indices": ints(0, 1), "layout": "TND", "state_v_first": True,
}  # fmt: skip
GATED = KDA | {"use_gate_in_kernel": True, "A_log": torch.zeros(1)}
PROMPT = {
    "query": half(3, 1, 128), **both(half(3, 1, 128)), "beta": half(3, 1), "g": torch.zeros(3, 1), "scale": 1.0,
    "initial_state": half(2, 1, 128, 128), "actual_seq_lengths": ints(3, 0),
}  # fmt: skip


def heads(count, size=128):
    return {"query": half(3, count, size), "num_query_heads": count}


HUGE = torch.empty(2**19, 16, 256, dtype=torch.bfloat16, device="meta")
FIA = "npu_fused_infer_attention_score_v2"
# An operator, a call that it takes, and by the words of each refusal the changes that bring it about.
LIMITS = [
    (FIA, PAGED, {
        "the chip": P310,
        "only the layouts TND": {"input_layout": "BSH"},
        "no pse_shift": {"pse_shift": half(1)},
        "not simulated": {"quant_scale_out": half(4)},
        "includes a sink": {"learnable_sink": half(4)},
        "learnable_sink must have a dtype": {"learnable_sink": torch.zeros(4)},
        "query must have a dtype": retyped(PAGED, torch.float32),
        "must have one dtype": {"query": half(3, 4, 128).half()},
        "query must be contiguous": {"query": strided(half(3, 4, 128))},
        "key must be contiguous": both(half(4, 16, 2, 256)[:, :, 0]),
        "both lists": {"actual_seq_kvlen": None},
        "the batch sizes": {"actual_seq_kvlen": [20]},
        "sizes must agree": {"block_table": ints([0, 1])},
        "at most 4096": {"actual_seq_qlen": [3] * 4097, "actual_seq_kvlen": [1] * 4097},
        "some sequence": {"actual_seq_kvlen": [0, 0]},
        "must end at T": {"actual_seq_qlen": [1, 2]},
        "running totals": {"actual_seq_qlen": [4, 3]},
        "num_query_heads": {"num_query_heads": 1},
        "a multiple of the KV heads": heads(3),
        "at most 256 heads": heads(258),
        "at most 64 heads": heads(130),
        "head sizes must be among": {**heads(4, 512), **both(half(4, 16, 1024))},
        "sizes must be among": {**heads(4, 256), **both(half(4, 1024, 512)), "block_size": 1024},
        "the head sizes must": {**heads(4, 256), **both(half(4, 2, 16, 256))},
        "one shape": {"value": half(4, 16, 128)},
        "2\\^31": {**both(HUGE), "query": half(2, 4, 128), "actual_seq_qlen": [1, 2]},
        "a multiple of 16": {**both(half(4, 8, 256)), "block_size": 8},
        "at most 1024": {**both(half(4, 2048, 256)), "block_size": 2048},
        "a 3-D cache": {"block_size": 32},
        "a 4-D cache": both(half(4, 16, 2, 128)),
        "must be 3-D": {**heads(2), **both(half(4, 2, 16, 128))},
        "65535": both(half(1, 16, 65536)),
        "block_table must have a dtype": {"block_table": ints([0, 1], [2, 3]).long()},
        "must reach": {"actual_seq_kvlen": [33, 0]},
        "a block id": {"block_table": ints([0, -1], [2, 3])},
        "as many blocks": {**both(half(2, 16, 256)), "block_table": ints([0, 1], [0, 1]), "actual_seq_kvlen": [20, 1]},
        "the modes 0, 3 and 4": {"sparse_mode": 2},
        "no mask in mode 0": {"sparse_mode": 0},
        "2048 x 2048": {"atten_mask": TRIANGLE[:9, :9].contiguous()},
        "atten_mask must have a dtype": {"atten_mask": TRIANGLE.half()},
        "a negative pre_tokens": {"sparse_mode": 4, "pre_tokens": -2},
        "above the diagonal": {"atten_mask": 1 - TRIANGLE},
    }),
    (FIA, UNPAGED, {
        "actual_seq_kvlen must be running totals": {"actual_seq_kvlen": [5, 2]},
        "values of 128": {"input_layout": "NTD_TND", "query": half(4, 3, 64), **both(half(2, 7, 64))},
        "keys must be": both(half(7, 4, 128)),
        "head sizes": {**heads(4, 192), **both(half(7, 2, 192))},
    }),
    (FIA, MLA, {
        "come together": {"key_rope": None},
        "key_rope must be contiguous": {"key_rope": half(4, 1, 16, 576)[..., 512:]},
        "query_rope must be": {"query_rope": half(3, 4, 32)},
        "with rope": {**heads(4, 256), **both(half(4, 1, 16, 256))},
        "a power of two": {**heads(12, 512), "query_rope": half(3, 12, 64)},
    }),
    ("npu_sparse_flash_attention", SPARSE, {
        "the chip": P310,
        "only TND": {"layout_kv": "BSND"},
        "attention_mode": {"attention_mode": 0},
        "sparse_mode": {"sparse_mode": 4},
        "no LSE": {"return_softmax_lse": True},
        "an A5": {"sinks": torch.zeros(4)},
        "both lengths": {"actual_seq_lengths_kv": None},
        "query must have a dtype": retyped(SPARSE, torch.float32),
        "key must be contiguous": both(half(2, 16, 1, 576)[..., :512]),
        "indices must have a dtype": {"sparse_indices": SPARSE["sparse_indices"].long()},
        "no block_table": {"layout_kv": "TND"},
        "that many heads": {"query": half(2, 12, 512), "query_rope": half(2, 12, 64)},
        "queries must be": {"query": half(2, 4, 256)},
        "must be the keys": {"value": half(2, 16, 1, 512)},
        "block size": {**both(half(2, 8, 1, 512)), "key_rope": half(2, 8, 1, 64)},
        "sparse_indices must be": {"sparse_indices": ints([3], [3])},
        "come first": {"sparse_indices": ints([[-1, 3]], [[-1, -1]])},
        "a position in its sequence": {"sparse_indices": ints([[20]], [[0]])},
        "must end at T": {"actual_seq_lengths_query": ints(1)},
        "a block id": {"block_table": ints([0, 2])},
    }),
    ("npu_lightning_indexer", INDEXER, {
        "the chip": P310,
        "weights must have a dtype": A5,
        "only TND": {"layout_key": "BSND"},
        "no values": {"return_value": True},
        "query must have a dtype": retyped(INDEXER, torch.float8_e4m3fn),
        "key must be contiguous": {"key": strided(half(2, 16, 1, 128))},
        "lens must have a dtype": {"actual_seq_lengths_key": ints(3).long()},
        "that many heads": {"query": half(2, 65, 128)},
        "128 wide": {"query": half(2, 8, 64)},
        "weights must be": {"weights": torch.ones(2, 4)},
        "sparse_count": {"sparse_count": 2049},
        "block size": {"key": half(2, 24, 1, 128)},
        "must reach": {"actual_seq_lengths_key": ints(33)},
        "lengths must end at T": {"layout_key": "TND", "key": half(4, 1, 128), "block_table": None},
    }),
    ("npu_scatter_pa_kv_cache", SCATTER, {
        "the chip": P310,
        "Norm": {"cache_mode": "PA_NZ"},
        "one dtype": {"key": half(2, 1, 8).half()},
        "key_cache must be contiguous": {"key_cache": strided(half(2, 4, 1, 8))},
        "key must have a dtype": retyped(SCATTER, torch.float32),
        "no more rows than slots": {**both(half(9, 1, 8)), "slot_mapping": ints(*[-1] * 9)},
        "a slot for each": {"slot_mapping": ints(1)},
        "lie in the cache": {"slot_mapping": ints(0, 8)},
        "must differ": {"slot_mapping": ints(1, 1)},
        "a cache must be": {"value_cache": half(2, 4, 8)},
    }),
    ("npu_scatter_nd_update_", UPDATE, {
        "lie in the input": {"indices": ints([1], [-1])},
        "would race": {"updates": torch.eye(2, 8).bfloat16()},
        "a row for each": {"updates": half(3, 8)},
    }),
    ("npu_attention_update", MERGE, {
        "the chip": P310,
        "update_type": {"update_type": 2},
        "1 to 16": {"lse": [torch.zeros(3)] * 17, "local_out": [half(3, 8)] * 17},
        "must have a dtype": {"lse": [half(3)] * 2},
        "the parts must be": {"lse": [torch.zeros(3, 1)] * 2},
        "a multiple of 8": {"local_out": [half(3, 12)] * 2},
        "at most 512": {"local_out": [half(3, 520)] * 2},
        "not finite": {"lse": [torch.full((3,), -math.inf)] * 2},
    }),
    (FIA, INT8, {
        "BNSD with one query": {"input_layout": "TND"},
        "with one query": {"query": half(2, 4, 2, 128)},
        "a multiple of 32": {**both(half(4, 16, 256).to(torch.int8)), "block_size": 16},
        "scales must have a dtype": {"dequant_scale_key": torch.ones(1, 2, 1, 128)},
        "must agree": {"key_quant_mode": 3},
        "as far as the table": {
            **dict.fromkeys(["key_quant_mode", "value_quant_mode"], 3),
            **dict.fromkeys(["dequant_scale_key", "dequant_scale_value"], torch.ones(2, 2, 40)),
        },
    }),
    ("npu_kv_quant_sparse_flash_attention", ROWS, {
        "key must have a dtype": both(half(2, 16, 1, 656).to(torch.float8_e4m3fn)),
        "key must be contiguous": both(half(2, 16, 1, 672).to(torch.int8)[..., :656]),
        "576 wide": {"query": half(2, 4, 512)},
        "both modes": {"key_quant_mode": 0},
    }),
    ("recurrent_kda", GATED, {
        "the chip": P310,
        "must be bf16": {"v": half(2, 1, 128).half()},
        "bf16 or fp32": {"initial_state": half(3, 1, 128, 128).half()},
        "V 128 or 256": {"v": half(2, 1, 64)},
        "must be contiguous": {"initial_state": torch.ones(3, 1, 128, 128).mT},
        "must be fp32": {"A_log": half(1)},
        "lower_bound must be": {"safe_gate": True, "lower_bound": -6.0},
        "at most 256 heads": {"v": half(2, 257, 128)},
        "a gate for each channel": {"g": half(2, 1, 1)},
    }),
    ("npu_chunk_gated_delta_rule", PROMPT, {
        "the chip": P310,
        "is missing": {"scale": None},
        "beta must have a dtype": {"beta": torch.zeros(3, 1)},
        "initial_state must have a dtype": {"initial_state": torch.zeros(2, 1, 128, 128)},
        "at most 64 heads": {"value": half(3, 65, 128)},
        "at most 128": {"value": half(3, 1, 256)},
        "must agree": {"g": torch.zeros(3, 1, 128)},
        "must end at T": {"actual_seq_lengths": ints(2, 0)},
        "the state must be": {"initial_state": half(5, 1, 128, 128)},
        "normalized": {"key": half(3, 1, 128) + 2},
        "activated": {"g": torch.ones(3, 1)},
    }),
]  # fmt: skip


def call(name, arguments):
    return stand_ins.find(stand_ins.operator(name).default)(**arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "words", "change"),
    [pytest.param(*case, *fault, id=f"{case[0]}-{fault[0]}") for *case, faults in LIMITS for fault in faults.items()],
)
def test_a_limit_is_enforced(name, arguments, words, change, monkeypatch):
    call(name, arguments)
    if isinstance(change, str):
        monkeypatch.setenv("SIMULATED_SOC", change)
    with pytest.raises(stand_ins.Refused, match=words):
        call(name, arguments if isinstance(change, str) else arguments | change)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (FIA, PAGED | both(half(4, 2, 16, 256)[:, 0])),
        ("npu_scatter_pa_kv_cache", SCATTER | {"key_cache": half(2, 2, 4, 1, 8)[:, 0]}),
    ],
)
def test_a_page_stride_needs_cann_9_2(name, arguments, monkeypatch):
    call(name, arguments)
    monkeypatch.setenv("SIMULATED_CANN", "9.1.0")
    with pytest.raises(stand_ins.Refused, match="must be contiguous"):
        call(name, arguments)


def test_a_refusal_reaches_the_caller_through_torch_npu():
    arguments = {name: x.npu() if torch.is_tensor(x) else x for name, x in (PAGED | {"block_size": 1}).items()}
    with pytest.raises(stand_ins.Refused, match="a multiple of 16"):
        torch.ops.npu.npu_fused_infer_attention_score_v2(**arguments)


def test_a_row_without_keys_has_an_lse_of_plus_infinity():
    out, lse = call(FIA, PAGED)
    assert lse[:, 0, 0].tolist() == pytest.approx([math.log(19), math.log(20), math.inf])
    assert out.isnan().all(2)[:, 0].tolist() == [False, False, True]


def test_a_band_keeps_pre_tokens_keys_before_the_querys_own():
    _, lse = call(FIA, PAGED | {"sparse_mode": 4, "pre_tokens": 7, "next_tokens": 0})
    assert lse[:2].exp().round().unique().tolist() == [8]


def test_only_the_band_mode_masks_more_queries_than_keys_rightly():
    surplus = PAGED | {"actual_seq_qlen": [3, 3], "actual_seq_kvlen": [2, 0]}
    band = {"sparse_mode": 4, "pre_tokens": 2**31 - 1, "next_tokens": 0}
    assert call(FIA, surplus)[1][:, 0, 0].exp().round().tolist() == [2, 2, 2]
    assert call(FIA, surplus | band)[1][:, 0, 0].exp().round().tolist() == [math.inf, 1, 2]


def test_sparse_attention_reads_no_more_positions_than_there_are_keys():
    latent = half(2, 16, 1, 512)
    latent[0, 1] = 1
    repeats = {**both(latent), "sparse_indices": ints([[0, 1, 1, 1]], [[0, 1, 1, 1]]), "sparse_mode": 0}
    for keys, mean in [(2, 0.5), (4, 0.75)]:
        out = call("npu_sparse_flash_attention", SPARSE | repeats | {"actual_seq_lengths_kv": ints(keys)})[0]
        assert out.unique().tolist() == [mean]


def test_the_indexer_is_causal_and_gives_ties_to_the_later_key():
    assert call("npu_lightning_indexer", INDEXER)[0].tolist() == [[[1, 0, -1, -1]], [[2, 1, 0, -1]]]


def test_kda_stops_silently_at_a_slot_outside_the_state():
    for slots, is_written in [((0, 1), [True, True]), ((0, -1), [True, False]), ((3, 1), [False, False])]:
        out, _ = call("recurrent_kda", KDA | {"ssm_state_indices": ints(*slots)})
        assert out.isfinite().all(2)[:, 0].tolist() == is_written


def test_kdas_own_softplus_overflows():
    slow = {"g": half(2, 1, 128) + 100, "A_log": torch.tensor([-20.0]), "initial_state": torch.ones(3, 1, 128, 128)}
    call("recurrent_kda", GATED | slow)
    assert slow["initial_state"][0].unique().tolist() == [0]  # the decay should be nearly 1


def test_kda_skips_a_long_sequence_on_an_a5(monkeypatch):
    long = {**dict.fromkeys("qkvg", half(9, 1, 128)), "beta": half(9, 1), "cu_seqlens": ints(0, 9)}
    long |= {"ssm_state_indices": ints(*[0] * 9)}
    assert call("recurrent_kda", KDA | long)[0].isfinite().all()
    monkeypatch.setenv("SIMULATED_SOC", A5)
    assert call("recurrent_kda", KDA | long)[0].isnan().all()


@pytest.mark.parametrize(("dtype", "left"), [(torch.bfloat16, 1), (torch.float32, math.exp(-640 * 2**-16))])
def test_a_prefill_loses_a_slow_decay_unless_its_state_is_fp32(monkeypatch, dtype, left):
    monkeypatch.setenv("SIMULATED_SOC", A5)
    slow = {"query": half(640, 1, 16), **both(half(640, 1, 16)), "beta": half(640, 1), "actual_seq_lengths": ints(640)}
    slow |= {"g": torch.full((640, 1), -(2**-16)), "initial_state": torch.ones(1, 1, 16, 16, dtype=dtype)}
    assert call("npu_chunk_gated_delta_rule", PROMPT | slow)[1].unique().tolist() == pytest.approx([left], rel=1e-5)


def test_the_fp8_indexer_ranks_scores_in_bf16(monkeypatch):
    monkeypatch.setenv("SIMULATED_SOC", A5)
    ones = {name: (INDEXER[name] + 1).to(torch.float8_e4m3fn) for name in ("query", "key")}
    ones |= {"weights": half(2, 8) + 1, "query_dequant_scale": torch.ones(2, 8)}
    for lead, best in [(2**-6, 0), (2**-10, 2)]:
        scales = torch.ones(2, 16, 1)
        scales[0, 0] += lead
        modes = {"query_quant_mode": 0, "key_quant_mode": 0, "key_dequant_scale": scales}
        assert call("npu_quant_lightning_indexer", INDEXER | ones | modes)[1, 0, 0] == best
