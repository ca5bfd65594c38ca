"""Tuning on the simulated card. Its times mean nothing, so the clock is a counter that makes all kernels equal."""

import itertools
import json

import pytest
import torch

import hal
from hal.tuning import contest, samples, timing

pytestmark = pytest.mark.usefixtures("only_on_a2")


def test_checks_and_times_the_fused_kernels_in_graphs(monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_TUNING", "1")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "clock", itertools.count(step=2**-8).__next__)
    for module, name, value in [(timing, "CALLS", 1), (contest, "ROUNDS", 3), (contest, "ROTATION_BYTES", 0)]:
        monkeypatch.setattr(module, name, value)
    of_model = samples.of_model
    monkeypatch.setattr(samples, "of_model", lambda *args: [s for s in of_model(*args) if s.op == "decode"][:1])
    layer = hal.Attention(heads=2, kv_heads=1, head_size=128, scale=0.1)
    spec = hal.ModelSpec.from_layers([layer], max_batch=1, max_tokens=1, max_context=128)
    report = hal.Registry().get_backend("npu").tune(spec, progress=False)
    (measured,) = report.calls.values()
    assert not measured.failed
    assert measured.checked == {"aclnn": ["lse", "table_rows"], "vanilla": ["lse", "table_rows"]}
    assert report.path.name.startswith("npu-Ascend910B3.")
    assert {"torch-npu", "CANN", "DRIVER"} <= json.loads(report.path.read_text())["versions"].keys()

    later = hal.Registry().get_backend("npu")
    batch = hal.Batch.from_lengths(torch.zeros(1, 1, dtype=torch.int32, device="npu"), [100])
    q = torch.zeros(1, 2, 128, dtype=torch.bfloat16, device="npu")
    explanation = later.explain("decode", q, later.new_kv_cache(128, 1, 128), batch)
    assert (explanation.kernel, set(explanation.tuned.nanoseconds)) == ("aclnn", {"aclnn", "vanilla"})
