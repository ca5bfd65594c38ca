"""A bad call gets an error that names the argument, with nothing written; an unusual one works."""

import numpy as np
import pytest
import torch

import hal


def ints(*shape, **keywords):
    return torch.full(shape, 7, **{"dtype": torch.int32, **keywords})


BAD_CALLS = {
    "scores in a list": ({"scores": [[1.0]]}, "scores must be a tensor, got list"),
    "scores in fp64": ({"scores": torch.zeros(2, 5).double()}, "scores must have dtype .*float32.* got torch.float64"),
    "scores of one axis": ({"scores": torch.zeros(5)}, r"scores must have shape \[rows, columns\].* got \[5\]"),
    "scores too wide": ({"scores": torch.zeros(1).expand(2, 2**31)}, r"columns below 2\^31"),
    "sparse scores": ({"scores": torch.zeros(2, 5).to_sparse()}, "scores must be a dense tensor"),
    "k of zero": ({"k": 0}, "k must be at least 1.* got 0"),
    "k too large": ({"k": 2**31}, "k must be at most 2147483647"),
    "k as a float": ({"k": 2.0}, "k must be an int, got float"),
    "k as a bool": ({"k": True}, "k must be an int, got bool"),
    "k as a tensor": ({"k": torch.tensor(2)}, "k must be an int, got Tensor"),
    "k as an array": ({"k": np.array([2, 2])}, "k must be an int, got ndarray"),
    "ends in a list": ({"ends": [5, 5]}, "ends must be a tensor, got list"),
    "ends as floats": ({"ends": torch.zeros(2)}, "ends must have dtype .*int32.* got torch.float32"),
    "too many ends": ({"ends": ints(3)}, "ends must hold one end per row.* got 3 for 2 rows"),
    "lengths without next_n": ({"ends": ints(1)}, "got 1 for 2 rows and next_n=1"),
    "ends elsewhere": ({"ends": ints(2, device="meta")}, "ends must be on cpu .* got meta"),
    "too few starts": ({"starts": ints(1)}, "starts must hold one value per row, got 1 for 2 rows"),
    "starts elsewhere": ({"starts": ints(2, device="meta")}, "starts must be on cpu"),
    "next_n of zero": ({"next_n": 0}, "next_n must be at least 1"),
    "negative max_len": ({"max_len": -1}, "max_len must be at least 0"),
    "stable as a word": ({"stable": "no"}, "stable must be True or False, got 'no'"),
    "unknown order": ({"order": "score"}, "order must be 'any' or 'index', got 'score'"),
    "unknown kernel": ({"kernel": "fast"}, r"kernel must be one of \['only'\] .* got 'fast'"),
    "kernels in a list": ({"kernel": ["only"]}, "kernel must be one of"),
    "out in int64": ({"out": ints(2, 2, dtype=torch.int64)}, "out must have dtype torch.int32, got torch.int64"),
    "out too wide": ({"out": ints(2, 3)}, r"out must have shape \[2, 2\], got \[2, 3\]"),
    "out overlapping": ({"out": ints(1, 2).expand(2, 2)}, "out must not overlap itself"),
    "scores elsewhere": ({"scores": torch.zeros(2, 5, device="meta")}, "out must be on meta .* got cpu"),
}


@pytest.mark.parametrize(("change", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_writes_nothing(acme, scores, change, message):
    acme.kernel("only")
    backend = acme.backend()
    backend.topk(scores, 2, out=ints(2, 2))  # a remembered choice must not skip a check
    arguments = {"scores": scores, "k": 2, "out": ints(2, 2), **change}
    with pytest.raises(hal.InvalidInput, match=message):
        backend.topk(**arguments)
    with pytest.raises(hal.InvalidInput, match=message):
        backend.explain("topk", **arguments)
    assert (arguments["out"] == 7).all()
    assert acme.ran == ["only"]


def test_tensors_must_be_on_the_backends_device(acme, scores):
    with pytest.raises(hal.InvalidInput, match="must be on a cpu device for backend acme, got meta"):
        acme.backend().topk(scores.to("meta"), 2)


def test_out_is_filled_and_returned(scores):
    buffer = ints(2, 3)
    out = buffer[:, :2]
    assert hal.get_backend("reference").topk(scores, 2, order="index", out=out) is out
    assert buffer.tolist() == [[1, 3, 7], [0, 4, 7]]


def test_numpy_integers_are_integers(scores):
    assert hal.get_backend("reference").topk(scores, np.int64(1), max_len=np.int32(5)).tolist() == [[1], [0]]


def test_a_kernel_receives_one_plain_form_of_the_call(acme, scores):
    calls = []
    acme.kernel("only", calls.append)
    acme.backend(workspace_bytes=1024).topk(scores, 2, ends=ints(1, 2), starts=ints(2, 1), next_n=2, max_len=99)
    (call,) = calls
    assert (call.ends.shape, call.starts.shape, call.out.shape) == ((2,), (2,), (2, 2))
    assert (call.next_n, call.max_len, call.workspace_bytes) == (1, 5, 1024)
    with pytest.raises(AttributeError):
        call.k = 3


@pytest.mark.parametrize(("columns", "expected"), [(5, [[1], [0]]), (0, [[-1], [-1]])])
def test_an_out_from_inference_mode_may_be_used_outside_it(scores, columns, expected):
    with torch.inference_mode():
        out = ints(2, 1)
    assert hal.get_backend("reference").topk(scores[:, :columns], 1, out=out).tolist() == expected
