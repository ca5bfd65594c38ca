"""A bad call of latent attention names its argument and writes nothing, whether or not a good one came before."""

import dataclasses
import math

import pytest
import torch

import hal

FP8 = torch.float8_e4m3fn
OPS = ("mla_prefill", "mla_decode", "sparse_mla")


@pytest.fixture
def backend():
    return hal.Registry().get_backend("reference")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def cache(*shape, **keywords):
    return hal.MLACache(*torch.ones(*(shape or (4, 4)), 12, **keywords).split([8, 4], -1))


def batch(kv_lens=(5, 3), table=((0, 1), (2, 3)), **more):
    return hal.Batch(ints(*table), ints(*kv_lens), **more)


def call(op):
    """Three heads, with Dc = 8, Dr = 4, Dn = 2 and Dv = 8."""
    common = {"cache": cache(), "batch": batch(), "scale": 0.5, "out": torch.full((2, 3, 8), 7.0)}
    if op == "mla_prefill":
        return common | {"q": torch.ones(2, 3, 6), "kv_b_proj": torch.ones(30, 8)}
    common |= {"q_latent": torch.ones(2, 3, 8), "q_rope": torch.ones(2, 3, 4)}
    return common | ({"positions": ints((0, 4, 9), (2, -1, -1))} if op == "sparse_mla" else {})


BAD_ANYWHERE = {
    "a KV cache": ({"cache": hal.KVCache(*torch.ones(2, 4, 4, 1, 8))}, "cache must be a hal.MLACache, got KVCache"),
    "a bare tensor": ({"cache": torch.ones(4, 4, 12)}, "cache must be a hal.MLACache, got Tensor"),
    "cache in another dtype": ({"cache": cache(dtype=torch.half)}, "must have dtype torch.float16, got torch.float32"),
    "cache elsewhere": ({"cache": cache(device="meta")}, "cache must be on cpu"),
    "cache without pages": ({"cache": cache(16)}, "cache must have 3 axes for a batch with a page_table"),
    "batch without a table": ({"batch": hal.Batch.from_lengths(None, [1, 1])}, "cache must have 2 axes"),
    "no batch": ({"batch": None}, "batch must be a hal.Batch, got NoneType"),
    "uneven queries": ({"batch": batch((1, 1, 1), ((0,),) * 3)}, "as many tokens for each of 3 sequences, got 2"),
    "no scale": ({"scale": None}, "scale must be"),
    "scale of inf": ({"scale": math.inf}, "scale must be a finite float"),
    "scale per head": ({"scale": torch.ones(3)}, r"scale must have shape \[\]"),
    "flag as a string": ({"batch_invariant": "no"}, "batch_invariant must be"),
    "one out for two results": ({"return_lse": True}, "out must be a pair"),
    "out as wide as a row": ({"out": torch.full((2, 3, 12), 7.0)}, r"out must have shape \[2, 3, 8\]"),
}
BAD_ABSORBED = {
    "queries in one piece": ({"q_latent": torch.ones(2, 3, 12)}, r"q_latent must have shape \[T, H, 8\]"),
    "queries by sequence": ({"q_latent": torch.ones(2, 1, 3, 8)}, "q_latent must have shape"),
    "no heads": ({"q_latent": torch.ones(2, 0, 8)}, "heads in q_latent must be at least 1"),
    "another rope size": ({"q_rope": torch.ones(2, 3, 2)}, r"q_rope must have shape \[2, 3, 4\]"),
    "rope in another dtype": ({"q_rope": torch.ones(2, 3, 4).half()}, "q_rope must have dtype torch.float32"),
    "no rope": ({"q_rope": None}, "q_rope must be a tensor"),
}
FP8_Q = {
    "q_latent": torch.ones(2, 3, 8).to(FP8),
    "q_rope": torch.ones(2, 3, 4).to(FP8),
    "cache": hal.MLACache(*torch.ones(4, 4, 12).to(FP8).split([8, 4], -1), 0.5),
}
FLOAT_ROPE = hal.MLACache(torch.ones(4, 4, 8).to(FP8), torch.ones(4, 4, 4), 0.5)
BAD = {
    "mla_prefill": {
        "only a rope part": ({"q": torch.ones(2, 3, 4)}, "q must be wider than the cache's 4 rope channels, got 4"),
        "weight for other heads": ({"kv_b_proj": torch.ones(40, 8)}, r"\[3 \* \(2 \+ Dv\), 8\] .* got \[40, 8\]"),
        "weight without values": ({"kv_b_proj": torch.ones(6, 8)}, r"kv_b_proj must have shape .* got \[6, 8\]"),
        "weight for another cache": ({"kv_b_proj": torch.ones(30, 12)}, r"kv_b_proj must have shape .* \[30, 12\]"),
        "weight by head": ({"kv_b_proj": torch.ones(3, 10, 8)}, "kv_b_proj must have shape"),
        "weight in another dtype": ({"kv_b_proj": torch.ones(30, 8).half()}, "kv_b_proj must have dtype"),
        "weight elsewhere": ({"kv_b_proj": torch.ones(30, 8, device="meta")}, "kv_b_proj must be on cpu"),
        "no weight": ({"kv_b_proj": None}, "kv_b_proj must be a tensor"),
        "layer for other heads": ({"kv_b_proj": torch.nn.Linear(8, 40)}, r"kv_b_proj must have shape .* \[40, 8\]"),
        "function that fails": ({"kv_b_proj": lambda x: x @ torch.ones(9, 30)}, r"must take torch.float32 \[n, 8\]"),
        "function without a result": ({"kv_b_proj": lambda x: None}, "kv_b_proj must take"),
        "causal as a number": ({"causal": 2}, "causal must be"),
    },
    "mla_decode": {
        **BAD_ABSORBED,
        "FP8 queries on a float cache": (FP8_Q | {"cache": cache()}, "q_latent can be FP8 only if"),
        "FP8 queries on a float rope part": (FP8_Q | {"cache": FLOAT_ROPE}, "q_latent can be FP8 only if"),
        "half of the queries in FP8": (FP8_Q | {"q_rope": torch.ones(2, 3, 4)}, "q_rope must have dtype torch.float8"),
        "FP8 queries and an fp32 out": (FP8_Q, "out must have dtype torch.bfloat16"),
    },
    "sparse_mla": {
        **BAD_ABSORBED,
        "FP8 queries": (FP8_Q, "q_latent must have dtype"),
        "no positions": ({"positions": None}, "positions must be a tensor"),
        "positions as floats": ({"positions": torch.ones(2, 2)}, "positions must have dtype"),
        "positions by head": ({"positions": ints((0, 1), (0, 1))[:, None]}, r"positions must have shape \[2, k\]"),
        "sinks for other heads": ({"sinks": torch.ones(2)}, r"sinks must have shape \[3\], got \[2\]"),
    },
}


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in OPS for name in BAD_ANYWHERE | BAD[op]])
def test_bad_arguments(backend, op, name):
    changes, message = (BAD_ANYWHERE | BAD[op])[name]
    getattr(backend, op)(**call(op))
    arguments = call(op) | changes
    with pytest.raises(hal.InvalidInput, match=message):
        getattr(backend, op)(**arguments)
    assert (arguments["out"] == 7).all()


@pytest.mark.parametrize("compiles", [False, True])
def test_fp8_queries_give_bf16(backend, compiles):
    def attend(**arguments):
        return backend.mla_decode(**arguments) * 2

    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiles else attend
    assert function(**FP8_Q, batch=batch(), scale=0.5).equal(torch.ones(2, 3, 8, dtype=torch.bfloat16))


def test_a_linear_layer_in_another_dtype(backend):
    with pytest.raises(hal.InvalidInput, match="kv_b_proj must"):
        backend.mla_prefill(**call("mla_prefill") | {"kv_b_proj": torch.nn.Linear(8, 30).half()})


ZERO_SCALE = hal.MLACache(torch.ones(4, 4, 8).to(FP8), torch.ones(4, 4, 4), torch.tensor(0.0))
BAD_VALUES = {
    "page_table of sequence 1 .* got 4 in column 0": {"batch": batch(table=((0, 1), (4, 3)))},
    "kv_lens .* at most 8": {"batch": batch((9, 3))},
    "kv_lens .* at most 17": {"batch": batch((18, 3), shard=hal.Shard(1, 2))},
    "page_table of sequence 0 .* in column 1": {"batch": batch((10, 3), ((0, -1), (2, 3)), shard=hal.Shard(1, 2))},
    "scales must be finite and above 0": {"cache": ZERO_SCALE},
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values_are_marked_unless_checked(backend, op, message):
    arguments = call(op) | BAD_VALUES[message]
    with hal.checked(), pytest.raises(hal.InvalidInput, match=message):
        getattr(backend, op)(**arguments)
    assert (arguments["out"] == 7).all()
    is_marked = getattr(backend, op)(**arguments).flatten(1).isnan().all(1).any()
    assert is_marked == ("scales" not in message)  # a key is the stored value times its scale, whatever that is


@pytest.mark.parametrize("op", OPS)
def test_a_rank_needs_only_the_pages_of_its_own_tokens(backend, op):
    sharded = batch((9, 1), ((0, -1), (-1, -1)), shard=hal.Shard(1, 2))
    with hal.checked():
        out = getattr(backend, op)(**call(op) | {"batch": sharded})
    assert not out[1].any()


def test_checked_allows_garbage_in_pages_that_no_position_names(backend):
    arguments = call("sparse_mla") | {"batch": batch(table=((-1, 1), (2, 3))), "positions": ints((4, 9), (2, -1))}
    with hal.checked():
        assert (backend.sparse_mla(**arguments) == 1).all()


@pytest.mark.parametrize("op", OPS)
def test_explain_runs_nothing(backend, op):
    arguments = call(op)
    assert backend.explain(op, **arguments).chosen.name == "torch"
    assert (arguments["out"] == 7).all()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"batch": batch(shard=hal.Shard(0, 2))}, "does not honour a sharded batch"),
        ({"cache": ZERO_SCALE}, "does not honour an FP8 cache with one scale"),
        ({"kv_b_proj": torch.nn.Linear(8, 30)}, "does not honour a layer as kv_b_proj"),
    ],
)
def test_a_kernel_gets_no_option_that_it_does_not_list(acme, changes, reason):
    acme.plugin.plain = hal.kernel("mla_prefill", backend="acme", name="plain")(lambda call: None)
    one_rank = {"batch": batch(shard=hal.Shard(0, 1))}
    assert acme.backend().explain("mla_prefill", **call("mla_prefill") | one_rank).chosen.name == "plain"
    assert list(acme.backend().explain("mla_prefill", **call("mla_prefill") | changes).reasons["plain"]) == [reason]


def test_the_reference_cannot_promise_batch_invariance_with_a_layer(backend):
    arguments = call("mla_prefill") | {"kv_b_proj": torch.nn.Linear(8, 30), "batch_invariant": True}
    with pytest.raises(hal.Unsupported, match="cannot be batch-invariant with a layer"):
        backend.mla_prefill(**arguments)
    assert (arguments["out"] == 7).all()


def test_a_layer_that_misstates_its_width(backend):
    layer = torch.nn.Linear(8, 15)
    layer.out_features = 30  # as that of all ranks
    arguments = call("mla_prefill") | {"kv_b_proj": layer}
    with pytest.raises(hal.InvalidInput, match=r"result of kv_b_proj must have shape \[\d+, 30\]"):
        backend.mla_prefill(**arguments)
    assert (arguments["out"] == 7).all()


def test_a_subclass_of_a_cache_may_hold_anything(backend):
    @dataclasses.dataclass(frozen=True, eq=False)
    class Annotated(hal.MLACache):
        notes: dict = dataclasses.field(default_factory=dict)

    arguments = call("mla_decode") | {"cache": Annotated(cache().latent, cache().rope)}
    assert (backend.mla_decode(**arguments) == 1).all()
