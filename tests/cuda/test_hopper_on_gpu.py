"""The Hopper kernels under compute-sanitizer, for which this file runs as a script."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import hal
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan

pytestmark = [
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm90"
    ),
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

# Between them: every team, schedule and way to load a key, cut sequences, padding, and tops that rise.
CASES = {
    "chunked_prefill": ["chunk/rising", "chunk/size-256", "chunk/token-table", "mixed/chunks-and-decodes"],
    "decode": ["split/window", "length/padding", "split/long-token-table", "tokens/40-group-7"],
    "mla_prefill": ["chunks/within-and-between-sequences", "chunks/rising-bf16"],
    "mla_decode": ["split/128-heads", "split/656-bytes", "tokens/2-of-16-heads", "fp8/656-bytes-128-heads"],
    "sparse_mla": ["split/2048", "split/2048-of-128-heads", "positions/outside"],
}


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_sanitizer_finds_nothing(tool, op):
    # Without torch's allocator, every tensor ends where its allocation does.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    run = subprocess.run([*sanitizer, sys.executable, __file__, op], env=env, text=True, capture_output=True)
    assert run.returncode == 0, run.stdout[:4000] + run.stderr[-2000:]
    assert " 0 errors" in run.stdout or "(0 errors, 0 warnings)" in run.stdout


if __name__ == "__main__":
    names = CASES[sys.argv[1]]
    jobs = plan(hal.default_registry(), Selection("cuda", sys.argv[1], "hopper", names, exact=True))
    outcomes = [job.judge() for job in jobs]
    assert [outcome.status for outcome in outcomes] == [Status.PASSED] * len(names), outcomes
