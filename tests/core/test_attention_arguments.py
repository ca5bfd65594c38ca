"""A bad call of an attention operation names its argument and writes nothing, whether or not a good one came before."""

import pytest
import torch

import hal


@pytest.fixture
def backend():
    return hal.Registry().get_backend("reference")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def cache(*shape, **keywords):
    return hal.KVCache(*torch.ones(2, *(shape or (4, 4, 2, 8)), **keywords))


def batch(kv_lens=(5, 3), table=((0, 1), (2, 3)), **more):
    return hal.Batch(ints(*table), ints(*kv_lens), **more)


def attention():
    return {"q": torch.ones(2, 4, 8), "cache": cache(), "batch": batch(), "out": torch.full((2, 4, 8), 7.0)}


BAD_ATTENTION = {
    "heads that do not divide": ({"q": torch.ones(2, 7, 8)}, "q must have a multiple of the cache's 2 heads, got 7"),
    "another head size": ({"q": torch.ones(2, 4, 16)}, r"q must have shape \[T, H, 8\], got \[2, 4, 16\]"),
    "q in fp64": ({"q": torch.ones(2, 4, 8).double()}, "q must have dtype .* got torch.float64"),
    "uneven queries": ({"q": torch.ones(3, 4, 8)}, "q must have as many tokens for each of 2 sequences, got 3"),
    "too few queries": (
        {"batch": hal.Batch.from_lengths(ints((0, 1), (2, 3)), [5, 3], [2, 2])},
        "q must have the batch's 4 tokens",
    ),
    "cache in another dtype": ({"cache": cache(dtype=torch.half)}, "cache must have dtype torch.float32"),
    "cache elsewhere": ({"cache": cache(device="meta")}, "cache must be on cpu"),
    "cache as a pair": ({"cache": (1, 2)}, "cache must be a hal.KVCache, got tuple"),
    "cache without pages": ({"cache": cache(16, 2, 8)}, "cache must have 4 axes"),
    "batch elsewhere": ({"batch": hal.Batch.from_lengths(None, [1, 1], device="meta")}, "batch must be on cpu"),
    "ranges of floats": ({"key_ranges": torch.ones(2, 2)}, "key_ranges must have dtype"),
    "a range too many": ({"key_ranges": torch.ones(3, 2).int()}, r"key_ranges must have shape \[2, 2\]"),
    "additive tree": ({"tree_mask": torch.zeros(2, 1)}, "tree_mask must have dtype torch.bool"),
    "tree per sequence": ({"tree_mask": torch.ones(2, 1, 1).bool()}, r"tree_mask must have shape \[2, Q\]"),
    "tree and window": ({"tree_mask": torch.ones(2, 1).bool(), "window": 4}, "window cannot go with a tree_mask"),
    "tree and ALiBi": (
        {"tree_mask": torch.ones(2, 1).bool(), "alibi_slopes": torch.ones(4)},
        "alibi_slopes cannot go with a tree_mask",
    ),
    "window of zero": ({"window": 0}, "window must be at least 1, got 0"),
    "window as a float": ({"window": 2.0}, "window must be an int"),
    "negative cap": ({"softcap": -1.0}, "softcap must be at least 0"),
    "scale of NaN": ({"scale": float("nan")}, "scale must be a finite float"),
    "scale per head": ({"scale": torch.ones(4)}, r"scale must have shape \[\]"),
    "sinks per kv head": ({"sinks": torch.ones(2)}, r"sinks must have shape \[4\], got \[2\]"),
    "slopes in a list": ({"alibi_slopes": [1.0] * 4}, "alibi_slopes must be a tensor"),
    "one out for two results": ({"return_lse": True}, "out must be a pair"),
    "out in another dtype": ({"out": torch.full((2, 4, 8), 7.0).half()}, "out must have dtype torch.float32"),
    "out that overlaps": ({"out": torch.tensor(7.0).expand(2, 4, 8)}, "out must not overlap itself"),
}


@pytest.mark.parametrize("op", ["chunked_prefill", "decode"])
@pytest.mark.parametrize("name", BAD_ATTENTION)
def test_bad_attention(backend, op, name):
    changes, message = BAD_ATTENTION[name]
    getattr(backend, op)(**attention())
    arguments = attention() | changes
    with pytest.raises(hal.InvalidInput, match=message):
        getattr(backend, op)(**arguments)
    assert (arguments["out"] == 7).all()


BAD_VALUES = {
    "page past the cache": (batch(table=((0, 1), (4, 3))), "page_table of sequence 1 .* got 4 in column 0"),
    "negative page": (batch(table=((0, -1), (2, 3))), "page_table of sequence 0 .* got -1 in column 1"),
    "length past the table": (batch((5, 9)), "kv_lens of sequence 1 must be at most 8, .* got 9"),
    "negative length": (batch((-1, 3)), "kv_lens of sequence 0 must be at least 0"),
    "length past its maximum": (batch(max_kv_len=4), "kv_lens of sequence 0 .* maximum of 4, got 5"),
    "stale host lengths": (batch(host_kv_lens=[5, 2]), "kv_lens of sequence 1 must be the same as in host_kv_lens"),
    "row past the table": (batch(table_rows=ints(0, 2)), "table_rows of sequence 1 .* got 2"),
    "descending starts": (batch(q_starts=ints(0, 2, 1)), "q_lens of sequence 1 must be at least 0"),
    "starts past the queries": (batch(q_starts=ints(0, 1, 3)), r"q_starts\[2\] must be at most 2"),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_checked_names_the_sequence(backend, name):
    wrong, message = BAD_VALUES[name]
    unchecked = backend.chunked_prefill(**attention() | {"batch": wrong}).flatten(1)
    assert (unchecked.isnan().all(1) | (unchecked == 1).all(1) | (unchecked == 0).all(1)).all()
    arguments = attention() | {"batch": wrong}
    with hal.checked(), pytest.raises(hal.InvalidInput, match=message):
        backend.chunked_prefill(**arguments)
    assert (arguments["out"] == 7).all()


def test_checked_allows_anything_where_no_query_looks(backend):
    with hal.checked():
        out = backend.decode(**attention() | {"batch": batch((6, 3), ((-9, 1), (2, 99)))}, window=2)
    assert (out == 1).all()


def test_decode_refuses_a_prompt_chunk(backend):
    with pytest.raises(hal.InvalidInput, match="use chunked_prefill"):
        backend.decode(**attention() | {"batch": hal.Batch.from_lengths(ints((0, 1), (2, 3)), [5, 3], [2, 0])})
    with hal.checked(), pytest.raises(hal.InvalidInput, match="q_lens of sequence 0 must be at most T // B = 1"):
        backend.decode(**attention() | {"batch": batch(q_starts=ints(0, 2, 2))})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": torch.zeros(2)}, "slots must have dtype"),
        ({"slots": ints(0, 1, 2)}, "k must have a row for each of 3 slots, got 2"),
        ({"k": torch.zeros(2, 2, 8).half()}, "k must have dtype torch.float32"),
        ({"v": torch.zeros(2, 3, 8)}, r"v must have shape \[tokens, 2, 8\]"),
        ({"slots": ints(0, 16)}, r"slots\[1\] must be below 16"),
        ({"slots": ints(3, 3)}, r"slots\[1\] must be different"),
    ],
)
def test_bad_write(backend, changes, message):
    target = cache()
    with hal.checked(), pytest.raises(hal.InvalidInput, match=message):
        backend.write_kv(
            target, **{"k": torch.zeros(2, 2, 8), "v": torch.zeros(2, 2, 8), "slots": ints(0, 1)} | changes
        )
    assert (target.k == 1).all()
    assert (target.v == 1).all()


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least one"),
        (torch.ones(2, 3, 4, 8), torch.ones(3, 3, 4), "as many parts"),
        (torch.ones(2, 3, 4, 8), torch.ones(2, 4, 3), r"lses\[0\] must have shape \[3, 4\]"),
        (torch.ones(2, 3, 4, 8), torch.ones(2, 3, 4).half(), r"lses\[0\] must have dtype torch.float32"),
        ([torch.ones(3, 4, 8), torch.ones(3, 4, 9)], torch.ones(2, 3, 4), r"outs\[1\] must have shape"),
    ],
)
def test_bad_merge(backend, outs, lses, message):
    with pytest.raises(hal.InvalidInput, match=message):
        backend.merge_attention(outs, lses)


def test_a_repeated_call_reads_its_own_arguments(backend):
    for value, kv_lens in [(1.0, (5, 0)), (2.0, (0, 3))]:
        arguments = attention() | {"batch": batch(kv_lens), "out": None}
        arguments["cache"].v.fill_(value)
        assert backend.decode(**arguments)[:, 0, 0].tolist() == [value * (length > 0) for length in kv_lens]


def test_a_batch_of_no_sequences(backend):
    empty = hal.Batch.from_lengths(torch.empty(0, 2, dtype=torch.int32), [], [])
    with hal.checked():
        out, lse = backend.chunked_prefill(torch.ones(0, 4, 8), cache(), empty, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 4, 8), (0, 4))


def test_checked_accepts_freed_pages_below_the_least_start_only(backend):
    arguments = attention() | {"batch": batch(table=((-1, 1), (2, 3)))}
    with hal.checked(compare=True):
        assert backend.decode(**arguments, key_ranges=ints((4, 5), (0, 3))).eq(1).all()
        with pytest.raises(hal.InvalidInput, match="page_table of sequence 0"):
            backend.decode(**arguments, key_ranges=ints((3, 5), (0, 3)))
