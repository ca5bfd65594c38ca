"""The short run for each family of chips: which fused kernels it has, and that passing cases really launch them."""

import pytest
import torch

import hal
from ascend_simulator import runtime
from ascend_simulator.stand_ins.limits import chip
from hal.ops import OPERATIONS
from hal_conformance.outcome import Outcome, Status
from hal_conformance.plan import Selection, plan

ATTENTION = "aclnnFusedInferAttentionScore"
FUSED = {  # the vendor's kernel, and cases that reach it
    "chunked_prefill": (
        ATTENTION,
        ["fused/sinks", "fused/replay-with-padding", "fused/unpaged-head-major", "fused/int8"],
    ),
    "decode": (
        ATTENTION,
        ["fused/window", "fused/replay", "fused/heads-of-256", "fused/page-stride", "fused/int8-one-query"],
    ),
    "mla_prefill": (ATTENTION, ["fused/padding", "fused/unpaged-replay"]),
    "mla_decode": (ATTENTION, ["fused/heads-12", "fused/replay-in-a-recording", "fused/page-stride"]),
    "sparse_mla": ("aclnnSparseFlashAttention", ["fused/heads-12", "fused/holes", "fused/unpaged"]),
    "indexer_topk": ("aclnnLightningIndexer", ["fused/short-rows", "fused/unpaged-out-of-order"]),
    "write_kv": ("aclnnScatterPaKvCache", ["slots/outside", "int8/ties"]),
    "write_mla": ("aclnnScatterPaKvCache", ["fused/padding"]),
    "write_indexer": ("aclnnScatterNdUpdate", ["fused/padding"]),
    "merge_attention": ("aclnnAttentionUpdate", ["value/plus-inf"]),
    "recurrent_kda": ("aclnnRecurrentKda", ["fused/null-slots", "fused/one-draft-null-slots", "fused/gdn-drafts"]),
    "chunked_kda": ("aclnnChunkGatedDeltaRule", ["fused/grouped"]),
}
LACKS = {"A2": [], "A3": [], "A5": ["indexer_topk"], "310P": list(FUSED)}[chip()]
REACHING = [(op, case) for op, (_, cases) in FUSED.items() for case in cases]


@pytest.fixture(autouse=True)
def internal_formats():
    """Allow torch-npu's internal formats, as some engines do. An operator with such an input falls back to aclop."""
    if chip() == "A3":
        torch.npu.config.allow_internal_format = True


def run(op, kernel, case):
    """Run a case, and return its outcome and everything that it launched."""
    jobs = plan(hal.default_registry(), Selection("npu", op, kernel, case))
    with runtime.tracing() as trace:
        outcome = next(job for job in jobs if job.case.name == case).judge()
    return outcome, " ".join(trace)


def test_these_are_all_the_fused_kernels(backend):
    assert {kernel.op for kernel in backend.kernels if kernel.name == "aclnn"} == set(FUSED)


@pytest.mark.parametrize(("op", "case"), REACHING)
def test_the_fused_kernel_runs_if_the_chip_has_it(op, case):
    outcome, launched = run(op, "automatic", case)
    assert outcome == Outcome(Status.PASSED)
    assert (FUSED[op][0] in launched) == (op not in LACKS)
    assert "aiCpu" not in launched


def test_an_fp8_cache_is_read_on_every_chip():
    assert run("decode", "automatic", "cache/fp8-every-value")[0] == Outcome(Status.PASSED)


def test_a_kernel_that_the_chip_lacks_names_the_family(backend):
    reasons = {kernel.op: kernel.unavailable(backend.device) for kernel in backend.kernels if kernel.name == "aclnn"}
    assert sorted(op for op in reasons if reasons[op]) == sorted(LACKS)
    assert all(reasons[op][0].endswith(f"got {chip()}") for op in LACKS)


def test_sparse_sinks_are_fused_on_an_a5_alone():
    outcome, launched = run("sparse_mla", "automatic", "fused/sinks")
    assert outcome == Outcome(Status.PASSED)
    assert (FUSED["sparse_mla"][0] in launched) == (chip() == "A5")


@pytest.mark.parametrize(
    ("case", "chips"), [("fused/int8", "A2 A3 A5"), ("fused/fp8-scales-last", "A5"), ("fused/fp8-scales-first", "")]
)
def test_quantized_sparse_attention_is_fused_on_rows_with_their_scales_last(case, chips):
    outcome, launched = run("sparse_mla", "automatic", case)
    assert outcome == Outcome(Status.PASSED)
    assert ("aclnnKvQuantSparseFlashAttention" in launched) == (chip() in chips.split())


def test_only_an_a5_gets_a_prompt_whose_state_is_carried():
    outcome, launched = run("chunked_kda", "automatic", "fused/fp32-state")
    assert outcome == Outcome(Status.PASSED)
    assert (FUSED["chunked_kda"][0] in launched) == (chip() == "A5")


@pytest.mark.skipif(chip() != "A5", reason="the other chips decline it")
def test_a_slow_decay_outlasts_many_chunks():
    assert run("chunked_kda", "aclnn", "fused/slow-decay")[0] == Outcome(Status.PASSED)


@pytest.mark.skipif(chip() != "A5", reason="only an A5 takes FP8")
@pytest.mark.parametrize("kernel", ["automatic", "aclnn_fp8"])
def test_the_fp8_indexer_runs_only_by_name(kernel):
    outcome, launched = run("indexer_topk", kernel, "fused/fp8-page-stride")
    assert outcome == Outcome(Status.PASSED)
    assert ("aclnnQuantLightningIndexer" in launched) == (kernel == "aclnn_fp8")


@pytest.mark.skipif(chip() == "A2", reason="it runs the whole suite")
@pytest.mark.parametrize("op", OPERATIONS)
def test_vanilla_runs_without_a_sync_or_the_ai_cpu(op):
    jobs = plan(hal.default_registry(), Selection("npu", op, "vanilla", "no-host-sync/"))
    with runtime.tracing() as trace:
        assert jobs[0].judge() == Outcome(Status.PASSED)
    assert not any(name.startswith("aiCpu") for name in trace)


@pytest.mark.skipif(chip() != "310P", reason="the other chips have CANN's KDA")
def test_choosing_a_kernel_launches_none_that_the_chip_lacks(backend):
    x, bounds = torch.zeros(9, 1, 128).bfloat16().npu(), torch.tensor([0, 9]).npu()
    arguments = x, x, x, x, x[..., 0], x[0, 0, :1], None, None, x.new_zeros(2, 1, 128, 128), bounds, bounds[:1]
    with runtime.tracing() as trace:
        choice = backend.explain("recurrent_kda", *arguments)
    assert choice.reasons["aclnn"] == ["needs a chip of the family A2 or A3 or A5, got 310P"]
    assert "aclnnRecurrentKda" not in trace
