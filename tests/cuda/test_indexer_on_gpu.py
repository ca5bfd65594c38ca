"""The Hopper indexer on a GPU: beside the Triton kernel, and under compute-sanitizer, which runs this as a script."""

import pytest
import torch

import hal
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")

CASES = ["length/mixed", "shape/32-heads", "cache/garbage-tokens", "cache/unpaged", "broken/pages-model-chunk"]


@pytest.mark.parametrize("heads", [7, 32, 48, 64])
def test_both_kernels_give_the_same_bits(heads):
    backend, generator = hal.get_backend("cuda", strict=True), torch.Generator("cuda").manual_seed(0)
    keys, q, weights = (
        torch.randn(shape, generator=generator, device="cuda") for shape in [(6144, 128), (80, heads, 128), (80, heads)]
    )
    cache = backend.new_indexer_cache(len(keys), page_size=64, dtype=torch.float8_e4m3fn)
    backend.write_indexer(cache, keys, torch.arange(len(keys), device="cuda"))
    batch = hal.Batch.from_lengths(torch.arange(96, device="cuda").view(3, 32), [2000, 1900, 2048], [1, 76, 3])
    hopper, triton = (
        backend.indexer_scores(q.to(torch.float8_e4m3fn), weights, cache, batch, kernel=name)[:, :1800]
        for name in ("hopper", "triton")
    )
    assert torch.equal(hopper, triton)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_sanitizer_finds_nothing(assert_sanitized, tool):
    assert_sanitized(tool, __file__)


if __name__ == "__main__":
    jobs = plan(hal.default_registry(), Selection("cuda", "indexer_scores", "hopper", CASES, exact=True))
    outcomes = [job.judge() for job in jobs]
    assert [outcome.status for outcome in outcomes] == [Status.PASSED] * len(CASES), outcomes
