"""The workloads of `attn_res`, the delta rule and the convolution, and the comparison with vLLM, run small on a CPU."""

import json
import sys

import pytest
import torch

import hal
from benchmarks.kimi.__main__ import main
from hal_bench.hybrid import ChunkedConv, ChunkedKDA, ConvShape, PrefillShape, RecurrentConv
from hal_bench.kimi import AttnRes, KDAShape, RecurrentKDA, ResidualShape
from hal_conformance.harness.violation import Violation

SHAPES = {AttnRes: ResidualShape(3, 2, 64), RecurrentKDA: KDAShape(2, 3, 2, 16)}
SHAPES |= {ChunkedKDA: PrefillShape(4, 2, 9, 16, key_heads=2), ChunkedConv: ConvShape(72, 2, 5)}
SHAPES |= {RecurrentConv: ConvShape(72, 3, 2)}
PEER = """
from vllm.platforms import current_platform
from vllm.triton_utils import tl, triton

def attn_res(prefix, delta, blocks, **others):
    return prefix + delta
"""


@pytest.fixture(autouse=True)
def small(short_timings, monkeypatch):
    for kind, shape in SHAPES.items():
        monkeypatch.setitem(kind.grids, "cpu", [shape])


def test_a_peer_is_timed_from_its_file_and_a_missing_one_gives_no_speed_up(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "attn_res.py").write_text(PEER)
    assert main(["--backend", "reference", "--vllm", str(tmp_path), "--json", str(tmp_path / "out.json")]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    residual, kda = results["tables"]
    assert residual["rows"][0]["speed-up"] > 0
    assert kda["rows"][0]["speed-up"] is None
    assert kda["rows"][0]["hal µs"] > 0
    assert [note.partition(":")[0] for note in results["notes"]] == ["vLLM's fused_recurrent was not timed"]
    assert "vllm.platforms" not in sys.modules


@pytest.mark.parametrize("kind", SHAPES)
def test_a_kernel_that_skips_its_update_fails_the_check(kind):
    updated = "prefix" if kind is AttnRes else "state"

    class Forgetful:
        def __getattr__(self, op):
            right = getattr(hal.get_backend("reference"), op)
            return lambda **arguments: right(**arguments | {updated: arguments[updated].clone()})

    workload = kind.random(SHAPES[kind], torch.device("cpu"))
    workload.calls(hal.get_backend("reference"))[-1]()
    workload.check()
    workload.calls(Forgetful())[-1]()
    with pytest.raises(Violation, match=updated):
        workload.check()


@pytest.mark.parametrize("kind", SHAPES)
def test_the_example_is_a_shape_of_the_grid(kind):
    assert kind.parse(dict(field.split("=") for field in kind.example.split(","))) in kind.grids["accelerator"]
