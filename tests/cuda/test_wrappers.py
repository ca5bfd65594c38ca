"""The attention wrappers, on stand-ins for their libraries. Their own Triton kernels are interpreted, in a script."""

import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal_conformance.attention.verify import verify
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan
from hal_cuda import libraries, platform, wrappers
from tests.cuda import attention_libraries
from tests.cuda.compiling import keys_of

pytest.importorskip("triton")

CASES = {
    ("flash_attn_2", "decode"): [
        "broken/pages-one-query",
        "broken/pages-int64",
        "broken/table-rows",
        "broken/above-max-kv-len",
        "broken/above-max-q-len",
        "broken/above-max-q-len-of-1",
        "broken/queries-past-the-end",
        "broken/q-starts-descend",
        "length/negative",
    ],
    ("flash_attn_4", "decode"): ["broken/above-max-q-len", "broken/pages-among-nan"],
    ("flashinfer_paged", "decode"): [
        "broken/pages-of-16",
        "stale/kv-lens-shrink-uncounted",
        "stale/q-starts-grow-uncounted",
    ],
    ("flashinfer_mla", "mla_decode"): [
        "shape/real",
        "fused/drafts",
        "fused/padding",
        "fused/no-keys-at-all",
        "fused/broken-pages",
    ],
}


def test_they_keep_the_contract(interpreting_python):
    assert interpreting_python(__file__).split()[-1] == "done"


def conform():
    attention_libraries.install()
    registry = hal.Registry()
    for (kernel, op), cases in CASES.items():
        for job in plan(registry, Selection("cuda", op, kernel, cases, exact=True)):
            assert (outcome := job.judge()).status is Status.PASSED, f"{job}: {outcome}"

    # A prompt, no queries, more queries than keys, no keys, and a row of padding.
    backend, cache = registry.get_backend("cuda"), hal.KVCache(*torch.randn(2, 8, 16, 1, 64, dtype=torch.bfloat16))
    batch = hal.Batch.from_lengths(torch.randperm(8).view(4, 2), [20, 5, 2, 0], [3, 0, 4, 1])
    q, plans = torch.randn(9, 2, 64, dtype=torch.bfloat16), attention_libraries.Planning.plans
    calls = [
        ("flash_attn_2", {"softcap": 5.0}),
        ("flash_attn_2", {"causal": False}),
        ("flash_attn_4", {}),
        ("flashinfer_paged", {}),
        ("flashinfer_paged", {}),
    ]
    for kernel, options in calls:
        verify(
            backend.chunked_prefill(q, cache, batch, return_lse="attn" in kernel, kernel=kernel, **options),
            q,
            cache,
            batch,
            **options,
        )
        batch.page_table.copy_(batch.page_table.flip(0))  # as layers may differ in their pages, but not their lengths
    assert attention_libraries.Planning.plans == plans + 1, "the layers of a step share a plan"
    print("done")


def decode(heads=(128, 128), page=16, keys=4096, dtype=torch.bfloat16, **options):
    with torch.device("meta"):
        cache = hal.KVCache(*(torch.empty(8, page, 2, size, dtype=dtype) for size in heads))
        batch = hal.Batch.from_lengths(torch.empty(3, keys // page, dtype=torch.int32), [9] * 3)
        arguments = {"q": torch.empty(3, 8, heads[0], dtype=dtype), "cache": cache, "batch": batch, **options}
    return OPERATIONS["decode"].prepare(1 << 29, **OPERATIONS["decode"].defaults | arguments)


@pytest.fixture
def installed(monkeypatch):
    """The set of the installed distributions."""
    monkeypatch.setattr(libraries, "version", lambda name: "1.0" if name in names else None)
    names = {"vllm", "flash-attn-4", "flashinfer-python"}
    return names


def refusals(function, call, arch=90, capturing=False):
    with platform.targeting(platform.GPUS[f"sm{arch}"]):
        return "; ".join(function.hal_kernel.refusals(call, capturing=capturing))


@pytest.mark.parametrize(
    ("function", "call", "reason"),
    [
        (wrappers.flash_attn_2_decode, {"page": 8}, "multiple of 16, got 8"),
        (wrappers.flash_attn_2_decode, {"heads": (192, 128)}, "one head size"),
        (wrappers.flash_attn_2_decode, {"window": 128}, "does not honour window=128"),
        (wrappers.flash_attn_2_decode, {"keys": 65536}, "at most 32768 keys, got 65536"),
        (wrappers.flash_attn_4_decode, {"keys": 16384, "dtype": torch.float16}, "at most 8192 keys"),
        (wrappers.flash_attn_4_decode, {"page": 128}, "page size of at most 32"),
        (wrappers.flash_attn_4_decode, {"heads": (40, 40)}, "multiples of 16 up to 64"),
        (wrappers.flash_attn_4_decode, {"heads": (72, 72)}, "multiples of 16 up to 64"),
        (wrappers.flash_attn_4_decode, {"heads": (80, 80)}, "multiples of 16 up to 64"),
        (wrappers.flash_attn_4_decode, {"sinks": torch.empty(8, device="meta")}, "does not honour sinks"),
        (wrappers.flashinfer_decode, {"return_lse": True}, "does not honour return_lse"),
        (wrappers.flash_attn_4_decode, {"dtype": torch.float32}, "needs bf16 or fp16"),
        (wrappers.flashinfer_decode, {"heads": (96, 96)}, "among (64, 128, 256)"),
        (wrappers.flashinfer_decode, {"scale": -1.0}, "a scale above 0"),
        (wrappers.flashinfer_decode, {"batch_invariant": True}, "does not honour batch_invariant"),
    ],
)
def test_declines_with_the_reason(installed, function, call, reason):
    assert refusals(function, decode()) == ""
    assert reason in refusals(function, decode(**call))


def test_flashinfer_declines_a_capture(installed):
    assert "cannot be captured" in refusals(wrappers.flashinfer_decode, decode(), capturing=True)


def test_the_copy_of_flash_attention_4_in_vllm_has_fewer_architectures(installed):
    installed.remove("flash-attn-4")
    assert refusals(wrappers.flash_attn_4_decode, decode(), 100) == ""
    assert "install the `flash-attn` extra" in refusals(wrappers.flash_attn_4_decode, decode(), 120)


def test_none_slows_the_dispatch_of_new_sizes():
    assert all(getattr(wrappers, name).hal_kernel.any_size for name in wrappers.__all__)


def test_the_guards_compile_and_a_warmup_finds_them_without_the_libraries(assert_fits):
    keys = {*keys_of(wrappers.flash_attn_2_decode, decode(), 80), *keys_of(wrappers.flashinfer_decode, decode(), 80)}
    assert {key.function.fn.__name__ for key in keys} == {"stage_varlen", "stage_planned", "finish_rows"}
    assert set(keys_of(wrappers.flash_attn_4_decode, decode(dtype=torch.float16, return_lse=True), 80)) <= keys
    assert_fits(keys, 80)


if __name__ == "__main__":
    conform()
