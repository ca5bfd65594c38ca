"""The DeepSelect wrapper, on a stand-in that enforces the library's signatures, alignments and NaN behaviour."""

import math
import sys

import pytest
import torch

import hal
from hal_conformance.topk.verify import verify
from hal_cuda.topk import deep_select

SCHEMA = (
    "topk(Tensor input, int topk, Tensor? begin, Tensor? end, bool sorted_value, bool sorted_index, "
    "Tensor(a!)? output_value, Tensor(b!) output_index, Tensor? output_idx_offset, int idx_oob_fill_value, "
    "float value_oob_fill_value, bool return_value, bool abort_when_nan_found) -> ()"
)


def native_topk(input, k, begin, end, by_value, by_index, values, indices, offset, fill, _, return_value, abort):
    assert (begin, values, offset, by_value, return_value) == (None, None, None, False, False)
    assert input.dtype in (torch.float32, torch.bfloat16) and input.shape[1] < 2**23 and 0 < k <= 4096
    assert input.stride(1) == 1 and input.stride(0) * input.itemsize % 1024 == 0
    assert indices.shape == (len(input), k) and indices.stride(1) == 1
    assert indices.stride(0) * indices.itemsize % 32 == 0
    assert end.dtype == torch.int32 and end.shape == (len(input),) and end.is_contiguous()
    for scores, length, out in zip(input, end.tolist(), indices, strict=True):
        assert 0 <= length <= len(scores), "it clamps nothing"
        if length > k and scores[:length].isnan().any():
            assert not abort, "the kernel traps"
            out.fill_(1)  # for whatever the memory held
            out[0] = 0x3F3F3F3F
        else:
            best = scores[:length].sort(stable=True).indices[-k:]  # ties go to the higher position
            out.fill_(fill)
            out[: len(best)] = best.sort().values if by_index else best


def package_topk(
    input,
    topk,
    sorted=False,
    begin=None,
    end=None,
    indices_type=torch.int64,
    sorted_index=False,
    hint=None,
    output_idx=None,
    output_idx_offset=None,
    idx_oob_fill_value=2147483647,
    value_oob_fill_value=-math.inf,
    return_value=True,
    abort_when_nan_found=True,
):
    assert hint is None and output_idx is None
    indices = torch.empty(len(input), topk + -topk % 8, dtype=indices_type)[:, :topk]
    options = output_idx_offset, idx_oob_fill_value, value_oob_fill_value, return_value, abort_when_nan_found
    native_topk(input, topk, begin, end, sorted, sorted_index, None, indices, *options)
    return None, indices


@pytest.fixture(autouse=True)
def nothing_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_select", None)
    monkeypatch.setitem(sys.modules, "vllm", None)
    deep_select._select.cache_clear()
    yield
    deep_select._select.cache_clear()


@pytest.fixture
def package(provide):
    provide("deep_select", topk=package_topk)


@pytest.fixture
def vllm(provide, tmp_path):
    (tmp_path / "_deepselect_C.py").touch()
    provide("vllm", path=tmp_path)
    with torch.library._scoped_library("deep_select", "DEF") as library:
        library.define(SCHEMA)
        library.impl("topk", native_topk, "CPU")
        yield tmp_path / "_deepselect_C.py"
    sys.modules.pop("vllm._deepselect_C", None)


@pytest.fixture(params=["package", "vllm"])
def either(request):
    request.getfixturevalue(request.param)


def refusal(registry, scores, k=8, **options):
    with pytest.raises(hal.Unsupported) as caught:
        registry.get_backend("cuda").topk(scores, k, kernel="deep_select", **{"stable": False} | options)
    return str(caught.value)


def test_conforms(either, pretend_gpu, conform):
    passed = conform(pretend_gpu(100), "deep_select")
    assert {"known/nan-unstable", "size/k-near-window-fp32-unstable", "window/next-n-clamped-unstable"} <= passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sorts_by_index_in_blocks_of_rows(either, pretend_gpu, dtype):
    scores, options = torch.randn(5, 512).to(dtype), {"ends": torch.tensor([512, 50, 300, -1, 900]), "order": "index"}
    scores[2, 7] = math.nan
    backend = pretend_gpu(103).get_backend("cuda", workspace_bytes=1000)
    out = backend.topk(scores, 99, stable=False, kernel="deep_select", **options)
    verify(out, scores, 99, stable=False, **options)
    assert (out[2] == -1).all()


@pytest.mark.parametrize(
    ("scores", "options", "reason"),
    [
        (torch.empty(2, 512), {"stable": True}, "does not honour stable=True"),
        (torch.empty(2, 512), {"starts": torch.tensor([0, 1])}, "does not honour starts"),
        (torch.empty(2, 512), {"k": 4097}, "at most 4096, got 4097"),
        (torch.empty(2, 512).half(), {}, "got torch.float16"),
        (torch.empty(1, 1).expand(1, 2**23), {}, "at most 8388607 columns, got 8388608"),
        (torch.empty(2, 500), {}, "multiple of 1024 bytes, got 2000"),
        (torch.empty(2, 512)[:, ::2], {}, "got strides (512, 2)"),
        (torch.empty(512).expand(2, 512), {}, "got strides (0, 1)"),
        (torch.empty(2, 512)[:, 1:], {}, "needs scores aligned to"),
    ],
)
def test_declines(package, pretend_gpu, scores, options, reason):
    assert reason in refusal(pretend_gpu(100), scores, **options)


def test_declines_on_hopper(package, pretend_gpu):
    assert "Blackwell code only, got sm90" in refusal(pretend_gpu(90), torch.empty(2, 512))


def test_says_what_to_install(pretend_gpu, provide, tmp_path):
    provide("vllm", path=tmp_path)  # a build without the extension
    assert "needs DeepSelect: install" in refusal(pretend_gpu(100), torch.empty(2, 512))


def test_reports_an_extension_that_does_not_load(vllm, pretend_gpu):
    vllm.write_text("raise OSError('undefined symbol')")
    assert "does not import (undefined symbol)" in refusal(pretend_gpu(100), torch.randn(2, 512))
