"""Each deliberately wrong kernel fails the case meant for it, for the right reason, and the reference does not."""

import pytest

import hal
from hal_conformance.outcome import Status
from hal_conformance.topk import wrong

REGISTRY = hal.Registry(extra={"wrong": wrong})

CAUGHT = [
    ("compares_in_bf16", "known/clustered-1-row", "selection"),
    ("ties_go_high", "known/ties-rerun", "ties"),
    ("nan_wins", "known/nan", "selection"),
    ("negative_zero_loses", "value/zeros-fp16-any", "ties"),
    ("flushes_denormals", "value/denormals-bf16-any", "selection"),
    ("skips_masked_scores", "known/masked", "count"),
    ("trusts_its_sample", "medium/few-values-fp32-any", "selection"),
    ("gives_each_slice_a_quota", "long/packed-fp32-any", "selection"),
    ("reads_whole_vectors", "known/short-rows", "range"),
    ("absolute_positions", "window/starts-only-any", "range"),
    ("unsigned_lengths", "known/negative-lengths", "range"),
    ("truncates_lengths", "window/beyond-int32-any", "count"),
    ("ignores_next_n", "window/next-n-any", "range"),
    ("ignores_next_n", "property/fp32-stable", ""),
    ("ignores_order", "short/gaussian-fp32-index", "order"),
    ("trusts_max_len", "window/max-len-too-small-any", "count"),
    ("stops_at_k_4096", "size/k-4097-fp32-any", "count"),
    ("leaves_padding_unwritten", "known/short-rows", "output written"),
    ("stores_whole_vectors", "size/k-odd-fp32-any", "guard bytes"),
    ("cleans_scores_in_place", "known/nan", "inputs unchanged"),
    ("takes_width_for_stride", "known/misaligned", "selection"),
    ("aligns_its_pointer", "layout/misaligned-bf16-any", "selection"),
    ("wraps_offsets", "offset/rows-any", "selection"),
    ("ignores_workspace", "bounded-memory/stable", "bounded memory"),
    ("ties_vary_by_run", "reruns/medium", ""),
    ("ties_vary_by_batch", "batch-invariance/unstable", "batch invariance"),
    ("shares_scratch", "threads/short", "threads"),
    ("cannot_take_parameters", "autograd/short", "raised"),
]


@pytest.mark.parametrize(("kernel", "case", "clause"), CAUGHT)
def test_it_is_caught(judge, kernel, case, clause):
    right = judge(REGISTRY, "reference", "torch", case)
    if right.status is Status.NOT_RUN:
        pytest.skip(right.reason)
    assert right.status is Status.PASSED
    status, reason = judge(REGISTRY, "wrong", kernel, case)
    assert status is Status.FAILED
    assert reason.startswith(clause)
    assert reason.startswith("raised") == (clause == "raised")


@pytest.mark.parametrize("kernel", sorted({kernel for kernel, *_ in CAUGHT} - {"compares_in_bf16"}))
def test_it_passes_on_plain_input(judge, kernel):
    """So what catches it is the case, and not a kernel that is simply broken."""
    assert judge(REGISTRY, "wrong", kernel, "value/negative-fp32-unstable").status is Status.PASSED


def test_none_is_left_out():
    assert {kernel.name for kernel in REGISTRY.get_backend("wrong").kernels} == {kernel for kernel, *_ in CAUGHT}
