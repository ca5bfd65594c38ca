"""The Triton kernels that keep a state, under compute-sanitizer, which runs this file as a script."""

import pytest
import torch

import hal
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BROKEN_SLOTS = ["slots/past-the-end", "bounds/descending", "bounds/past-the-tokens"]
CASES = {
    "chunked_kda": [*BROKEN_SLOTS, "checkpoint/any-order", "split/many-empty", "split/gdn"],
    "recurrent_kda": ["gdn/qwen", "size/kimi"],
    "chunked_conv": [*BROKEN_SLOTS, "checkpoint/any-order"],
    "recurrent_conv": BROKEN_SLOTS,
    "compress_kv": ["model/ratio-4", "model/ratio-128", "broken/pages", "broken/q-starts-descend"],
}


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_finds_nothing(assert_sanitized, tool):
    assert_sanitized(tool, __file__)


if __name__ == "__main__":
    for op, names in CASES.items():
        outcomes = [
            job.judge() for job in plan(hal.default_registry(), Selection("cuda", op, "triton", names, exact=True))
        ]
        assert [outcome.status for outcome in outcomes] == [Status.PASSED] * len(names), (op, outcomes)
