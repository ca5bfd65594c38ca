"""The Triton kernels pass the suite's small cases in Triton's interpreter, for which this file runs as a script."""

import sys

import pytest

import hal
from hal_conformance.outcome import Status
from hal_conformance.plan import CASES, Selection, plan

pytest.importorskip("triton")

# All small cases would take half an hour, so each operation takes one in so many.
USUAL_STRIDE = 3
STRIDES = {"topk": 7, "chunked_prefill": 13, "decode": 13, "mla_prefill": 11, "mla_decode": 19, "sparse_mla": 19}
STRIDES |= {"compressed_attention": 11, "compress_kv": 7}
# A window shorter than a tile, both masks, a tile whose keys are split, FP8 queries, and DeepSeek-V4's rows and groups.
ALWAYS = {"window/2", "tree/with-ranges", "chunk/one-tile-over-long"}
ALWAYS |= {"fp8-q/small", "exponents/packed", "known/drafts-across-a-group", "ratio/drafts-across-a-group"}


@pytest.mark.parametrize("op", [op for op in CASES if op != "warmup"])
def test_conforms(interpreting_python, op):
    assert int(interpreting_python(__file__, op).split()[-1]) >= 3


def passes(op):
    jobs = plan(hal.default_registry(), Selection("cuda", op, "per_row" if op == "topk" else "triton"))
    stride = STRIDES.get(op, USUAL_STRIDE)
    jobs = [job for index, job in enumerate(jobs) if index % stride == 0 or job.case.name in ALWAYS]
    outcomes = {job.case.name: job.judge() for job in jobs}
    failed = [f"{name}: {outcome.reason}" for name, outcome in outcomes.items() if outcome.status is Status.FAILED]
    assert not failed, "\n".join(failed)
    return sum(outcome.status is Status.PASSED for outcome in outcomes.values())


if __name__ == "__main__":
    print(passes(sys.argv[1]))
