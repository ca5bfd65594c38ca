"""Where an attention library goes before our own kernels without tuning, on stand-ins for the libraries."""

import collections
import sys

import pytest
import torch

import hal
import hal_cuda
from hal.kernels.choice import choose
from hal.kernels.settings import read_settings
from hal.warmup import watch
from hal.warmup.run import Hook
from hal_conformance.attention.verify import verify
from hal_cuda import libraries, platform
from hal_cuda.warmup import required_kernels
from hal_cuda.wrappers import declaring, flash_attn_2
from tests.cuda import attention_libraries
from tests.cuda.test_wrappers import decode

pytest.importorskip("triton")

KERNELS = [function.hal_kernel for function in vars(hal_cuda).values() if hasattr(function, "hal_kernel")]


@pytest.fixture
def installed(monkeypatch):
    """The set of the installed distributions. At first it has every library."""
    names = {"vllm", "flash-attn-4", "flashinfer-python", "flashinfer-jit-cache"}
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(libraries, "version", lambda name: "1.0" if name in names else None)
    return names


def explain(gpu, capturing=False, **call):
    kernels = [kernel for kernel in KERNELS if kernel.op == "decode"]
    with platform.targeting(platform.GPUS[gpu]):
        return choose(decode(**call), "cuda", kernels, name=None, fallback=None, capturing=capturing)


@pytest.mark.parametrize("gpu", platform.GPUS)
def test_the_default_of_each_gpu_is_the_same_in_a_graph(installed, gpu):
    expected = "flash_attn_2" if gpu in ("sm80", "sm86", "sm89") else "hopper" if gpu == "sm90" else "triton"
    assert explain(gpu).kernel == explain(gpu, capturing=True).kernel == expected


@pytest.mark.parametrize(
    ("gpu", "kernel", "reason"),
    [
        ("sm90", "flash_attn_2", "hal's own kernels go first on sm90"),
        ("sm120", "flash_attn_2", "FlashAttention-2 is not built for sm120"),
        ("sm100", "flash_attn_4", "FlashAttention-4 is not built for sm100"),
        ("sm80", "flashinfer_paged", "FlashInfer cannot be captured"),
    ],
)
def test_explain_says_why_a_library_does_not_go_first(installed, gpu, kernel, reason):
    (given,) = explain(gpu).reasons[kernel]
    assert given.startswith(f"runs only when asked for by name: {reason}")


@pytest.mark.parametrize("call", [{"batch_invariant": True}, {"window": 128}, {"keys": 65536}, {"page": 8}])
def test_a_call_that_the_library_declines_goes_to_triton(installed, call):
    assert explain("sm80", **call).kernel == "triton"


def test_without_the_library_explain_says_once_what_to_install(installed):
    installed.remove("vllm")
    explanation = explain("sm80")
    assert explanation.kernel == "triton"
    assert "; ".join(explanation.reasons["flash_attn_2"]).count("install the `vllm` extra") == 1


@pytest.mark.parametrize("fault", [None, "does not import", "does not load"])
def test_only_a_library_that_loads_goes_first(installed, monkeypatch, fault):
    module = attention_libraries.modules()["vllm.vllm_flash_attn"]
    module.FA2_AVAILABLE = fault is None
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", None if fault == "does not import" else module)
    monkeypatch.setattr(platform, "gpu", lambda device: platform.GPUS["sm80"])
    kernel = declaring.kernel(libraries.FLASH_ATTN_2, "fresh", flash_attn_2._forward.__wrapped__)("decode")
    declaring._load_errors.cache_clear()
    reasons = kernel(lambda call: None).hal_kernel.not_automatic(torch.device("cuda", 0))
    assert [fault in reason for reason in reasons] == [True] * bool(fault)


@pytest.mark.parametrize(
    ("arch", "absent", "is_slow"),
    [(80, "", (False, True, False)), (90, "flashinfer-jit-cache", (True, True, True))],
)
def test_what_compiles_for_long_is_slow_to_start(installed, monkeypatch, arch, absent, is_slow):
    installed.discard(absent)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(platform, "gpu", lambda device: platform.GPUS[f"sm{arch}"])
    functions = hal_cuda.flash_attn_2_decode, hal_cuda.flash_attn_4_decode, hal_cuda.flashinfer_decode
    assert tuple(bool(function.hal_kernel.slow_to_start()) for function in functions) == is_slow


def test_the_advice_names_what_this_card_lacks(installed):
    def advice(gpu):
        with platform.targeting(platform.GPUS[gpu]):
            return list(platform.describe().advice(torch.device("meta")))

    assert ["`hal tune MODEL`" in line for line in advice("sm100")] == [True]
    installed.clear()
    assert advice("sm90") == []
    assert advice("sm89")[1:] == [
        "to run FlashAttention-4 through `hal tune` on sm89, install the `flash-attn` extra of kernel-hal",
        "to run FlashAttention-2 by default on sm89, install the `vllm` extra of kernel-hal",
        "to run FlashInfer through `hal tune` on sm89, install the `flashinfer` extra of kernel-hal, "
        "and install flashinfer-jit-cache",
    ]
    assert "FlashAttention-2 through `hal tune` on sm120" in advice("sm120")[2]


def test_a_warmup_finds_the_same_own_kernels_with_and_without_the_library(installed, monkeypatch):
    def reachable(gpu):
        found = []
        hook = Hook(lambda call: found.extend(call.reachable(required_kernels)), KERNELS)
        settings = read_settings(strict=True, workspace_bytes=1 << 29)
        backend = hal.Backend(hal.Platform(name="cuda", device_type="meta"), meta, KERNELS, [], settings, [hook])
        with platform.targeting(platform.GPUS[gpu]):
            backend.warmup(spec)
        return {task for task, _ in found}

    monkeypatch.setattr(watch, "_states", collections.defaultdict(watch._State))
    meta, layer = torch.device("meta"), hal.Attention(8, 2, 128, 1.0)
    spec = hal.ModelSpec.from_layers([layer], max_batch=4, max_tokens=64, max_context=256)
    with_library = reachable("sm80")
    installed.clear()
    without = reachable("sm80")
    assert without < with_library
    assert {task.name for task in with_library - without} == {"stage_varlen", "finish_rows"}


def test_calls_of_one_layout_move_between_the_library_and_triton(interpreting_python):
    assert interpreting_python(__file__).split()[-1] == "done"


def serve():
    """The interpreter plans for sm80."""
    attention_libraries.install()
    assert all(kernel.not_automatic(torch.device("cpu")) for kernel in KERNELS if kernel.only_by_name)
    declaring._is_gpu = lambda device: True
    ran, library = [], sys.modules["vllm.vllm_flash_attn"]
    attend = library.flash_attn_varlen_func
    library.flash_attn_varlen_func = lambda *args, **kwargs: ran.append(True) or attend(*args, **kwargs)
    backend, cache = hal.Registry().get_backend("cuda"), hal.KVCache(*torch.randn(2, 4, 16, 1, 16, dtype=torch.float16))
    q, table = torch.randn(2, 2, 16, dtype=torch.float16), torch.arange(2048).view(2, -1) % 4
    for max_kv_len, expected in [(32, "flash_attn_2"), (8193, "triton"), (8192, "flash_attn_2")]:
        batch = hal.Batch(table, torch.tensor([20, 5]), max_kv_len=max_kv_len)  # as vLLM's, without host lengths
        ran.clear()
        verify(backend.decode(q, cache, batch), q, cache, batch)
        assert (backend.explain("decode", q, cache, batch).kernel, bool(ran)) == (expected, expected != "triton")
    print("done")


if __name__ == "__main__":
    serve()
