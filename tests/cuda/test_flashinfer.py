"""The FlashInfer wrapper, on a stand-in with the limits and the ranking of its filtered kernel."""

import sys
from types import SimpleNamespace

import pytest
import torch

import hal
from hal_conformance.topk.verify import verify
from hal_cuda.topk import flashinfer


def top_k_ragged_transform(
    input, offsets, lengths, k, deterministic=False, tie_break=0, dsa_graph_safe=False, row_starts=None
):
    assert (deterministic, tie_break) == (True, 1), "the other paths are not modelled"
    assert k <= 2048
    assert input.is_contiguous() and not input.requires_grad
    assert input.data_ptr() % 16 == 0 or input.shape[1] * input.itemsize % 16, "a misaligned vector load"
    starts = torch.zeros_like(lengths) if row_starts is None else row_starts
    for values in (offsets, lengths, starts):
        assert values.dtype == torch.int32 and values.shape == (len(input),) and values.is_contiguous()

    # By bit pattern: NaN lies beyond the infinities, and -0.0 below 0.0.
    bits = input.view(torch.int32 if input.itemsize == 4 else torch.int16)
    keys = torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
    out = torch.full((len(input), k), -1, dtype=torch.int32)
    for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        assert 0 <= start <= start + length <= input.shape[1], "it clamps nothing"
        best = keys[row, start : start + length].sort(descending=True, stable=True).indices[:k]
        out[row, : len(best)] = best.sort().values + offsets[row]
    return out


@pytest.fixture(autouse=True)
def stand_in(provide):
    provide("flashinfer", top_k_ragged_transform=top_k_ragged_transform)
    flashinfer._transform.cache_clear()
    yield
    flashinfer._transform.cache_clear()


@pytest.fixture
def backend(pretend_gpu):
    return pretend_gpu(90).get_backend("cuda")


def test_conforms(pretend_gpu, conform, provide):
    provide("flashinfer.jit.topk", gen_topk_module=lambda: SimpleNamespace(is_compiled=True))
    passed = conform(pretend_gpu(90), "flashinfer")
    assert {"known/nan", "known/misaligned", "window/beyond-int32-any", "layout/transposed-bf16-index"} <= passed


def test_copies_no_more_rows_than_the_workspace_holds(pretend_gpu, provide):
    heights = []

    def spy(input, *args, **kwargs):
        heights.append(len(input))
        return top_k_ragged_transform(input, *args, **kwargs)

    provide("flashinfer", top_k_ragged_transform=spy)
    scores, windows = torch.randn(5, 100_000), {"starts": torch.arange(5), "ends": torch.arange(5) * 20_000}
    backend = pretend_gpu(90).get_backend("cuda", workspace_bytes=2 << 20)
    verify(backend.topk(scores, 64, kernel="flashinfer", **windows), scores, 64, **windows)
    assert heights == [2, 2, 1]


def test_is_never_chosen_automatically(backend):
    assert backend.explain("topk", torch.randn(2, 64), 8).reasons["flashinfer"] == ["runs only when asked for by name"]


def test_lists_every_reason_to_decline(pretend_gpu):
    for arch, reasons in {89: "which sm89 lacks", 90: r"2048, got 2049; .*workspace_bytes .* got 1048576"}.items():
        backend = pretend_gpu(arch).get_backend("cuda", workspace_bytes=1 << 20)
        with pytest.raises(hal.Unsupported, match=reasons):
            backend.topk(torch.randn(1, 4096), 2049, kernel="flashinfer")


def test_says_what_to_install(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(hal.Unsupported, match="install the `flashinfer` extra of kernel-hal"):
        backend.topk(torch.randn(2, 64), 8, kernel="flashinfer")


def test_a_version_without_the_function_writes_nothing(backend, provide):
    provide("flashinfer")
    out = torch.full((2, 8), 7, dtype=torch.int32)
    with pytest.raises(hal.Unsupported, match="flashinfer has no top_k_ragged_transform"):
        backend.topk(torch.randn(2, 64), 8, kernel="flashinfer", out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("built", [False, True])
def test_starts_slowly_until_built(backend, provide, built):
    provide("flashinfer.jit.topk", gen_topk_module=lambda: SimpleNamespace(is_compiled=built))
    (kernel,) = (kernel for kernel in backend.kernels if kernel.name == "flashinfer")
    assert any("compiles" in reason for reason in kernel.slow_start()) != built
