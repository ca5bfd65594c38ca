"""The kernels of `chunked_kda` and the convolution without a GPU: they compile, fit, and split long prompts."""

import math

import pytest
import torch

import hal
import hal_cuda
from hal.ops import OPERATIONS
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan
from hal_cuda import platform
from hal_cuda.compile import binding, cute_cache, launch
from hal_cuda.compile.cute_cache import CuteTask
from hal_cuda.warmup import required_kernels
from tests.cuda.compiling import disassembled, keys_of

pytest.importorskip("triton")

HOPPER, TRITON = hal_cuda.hopper_chunked_kda.hal_kernel, hal_cuda.chunked_kda.hal_kernel


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def prompts(count):
    starts, slots = empty(count + 1, dtype=torch.int32), empty(count, dtype=torch.int32)
    return {"cu_seqlens": starts, "state_indices": slots}


def delta(tokens=8192, heads=12, key_heads=None, workspace_bytes=512 << 20):
    """Return a call on one prompt: of KDA, or with `key_heads` of Gated DeltaNet."""
    q, v, scalars = empty(tokens, key_heads or heads, 128), empty(tokens, heads, 128), empty(tokens, heads)
    gate = {"raw_g": scalars if key_heads else v, "raw_beta": scalars, "A_log": empty(heads), "dt_bias": None}
    others = {"lower_bound": None, "state": empty(2, heads, 128, 128, dtype=torch.float32), "initial_indices": None}
    return OPERATIONS["chunked_kda"].prepare(workspace_bytes, q=q, k=q, v=v, **gate, **others, **prompts(1))


def conv(op, **others):
    tensors = {"x": empty(8, 1024), "weight": empty(1024, 4), "bias": None, "state": empty(3, 6, 1024)}
    return OPERATIONS[op].prepare(1, **tensors, **prompts(2), **others)


CALLS = {
    "kda": delta(),
    "gdn": delta(key_heads=4),
    "conv-prefill": conv("chunked_conv", initial_indices=None),
    "conv-decode": conv("recurrent_conv"),
}


@pytest.mark.parametrize(("name", "arch"), [("kda", 90), ("gdn", 86), ("conv-prefill", 90), ("conv-decode", 100)])
def test_compiles_and_fits(name, arch):
    from triton.backends.compiler import GPUTarget

    for key in keys_of(getattr(hal_cuda, CALLS[name].op), CALLS[name], arch):
        compiled = key.compile(GPUTarget("cuda", arch, 32))
        assert compiled.metadata.shared <= platform.GPUS[f"sm{arch}"].shared_bytes
        assert ".v4.b32" in compiled.asm["ptx"] or compiled.name == "kda_schedule"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (CALLS["kda"], None),
        (CALLS["gdn"]._replace(state=CALLS["gdn"].state.bfloat16()), None),
        (CALLS["kda"]._replace(raw_g=CALLS["kda"].raw_g.float()), "needs q and raw_g in bf16"),
        (CALLS["kda"]._replace(v=CALLS["kda"].v[..., :64]), "values of a multiple of 128, got (128, 64)"),
        (CALLS["kda"]._replace(state=CALLS["kda"].state.mT), "contiguous"),
    ],
)
def test_hopper_declines_with_the_reason(call, reason):
    pytest.importorskip("cutlass")
    with platform.targeting(platform.GPUS["sm90"]):
        reasons = HOPPER.refusals(call)
    assert any(reason in text for text in reasons) if reason else not reasons


def test_hopper_compiles_to_wgmmas_that_overlap(tmp_path, monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    with platform.targeting(platform.GPUS["sm90"]):
        prepare, scan = (task for task, _ in required_kernels(HOPPER, CALLS["kda"]) if isinstance(task, CuteTask))
    for task in (prepare, scan):
        code = disassembled(task, tmp_path)
        assert code.count("HGMMA") >= 4 * code.count("WARPGROUP.DEPBAR") > 0


@pytest.fixture
def planned(monkeypatch):
    """Returns the grids of a call's launches on an H100, and its bytes of scratch."""
    monkeypatch.setattr(launch, "load", lambda *_: None)
    monkeypatch.setattr(cute_cache, "load", lambda *_: None)
    monkeypatch.setattr(binding.driver, "runtime", lambda _: None)

    def launches(call, kernel=HOPPER):
        with platform.targeting(platform.GPUS["sm90"]):
            made = kernel.bind(call).__self__
        return [math.prod(grid) for _, grid, _ in made._launches], made._scratch_bytes

    return launches


def test_a_long_prompt_is_split_if_its_heads_leave_sms_idle(planned):
    (_schedule, _prepare, _first_scan, _chain, second_scan), _ = planned(delta(heads=12))
    assert second_scan == 6 * 12  # so the first has 12 + 5 * 24 = 132 programs with work
    assert planned(delta(heads=96, key_heads=24))[0][1:] == [129 * 96, 96]
    assert planned(delta(tokens=512))[0][1:] == [9 * 12, 2 * 12]  # with SMs to spare, a program takes half a state


@pytest.mark.parametrize("workspace_bytes", [512 << 20, 64 << 20, 9 << 20])
@pytest.mark.parametrize("kernel", [HOPPER, TRITON], ids=lambda kernel: kernel.name)
def test_heads_take_turns_within_the_workspace(planned, kernel, workspace_bytes):
    grids, scratch_bytes = planned(delta(heads=96, workspace_bytes=workspace_bytes), kernel)
    assert len(grids) > 3
    assert workspace_bytes // 2 < scratch_bytes <= workspace_bytes


def test_a_prompt_in_four_pieces_conforms(interpreting_python):
    assert interpreting_python(__file__).split()[-1] == "2"


if __name__ == "__main__":
    platform.INTERPRETER = platform.INTERPRETER._replace(multiprocessors=5)
    jobs = plan(hal.default_registry(), Selection("cuda", "chunked_kda", "triton", ["split/kda", "split/gdn"]))
    outcomes = [job.judge() for job in jobs]
    print(outcomes, sum(outcome.status is Status.PASSED for outcome in outcomes))
