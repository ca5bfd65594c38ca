"""The comparisons in benchmarks/, run small on a CPU. No test here depends on how fast anything is."""

import json
import sys
import types

import pytest
import torch

from benchmarks import driver, real_scores, report
from benchmarks.attention.__main__ import main as attention_main
from benchmarks.topk import host, window
from benchmarks.topk.__main__ import main
from hal.bench import attention, topk

pytestmark = pytest.mark.usefixtures("short_timings")


@pytest.fixture
def benchmark_acme(acme, install, monkeypatch, tmp_path):
    monkeypatch.setattr(topk, "CPU_GRID", [topk.Shape(2, 64, 8), topk.Shape(1, 256, 8)])
    monkeypatch.setattr(window, "BUFFER", 2 * window.WINDOW)
    monkeypatch.setattr(host, "BURST", 1)
    install("acme", acme.plugin)

    def run(*arguments):
        status = main(["--backend", "acme", "--json", str(tmp_path / "out.json"), *map(str, arguments)])
        return status, json.loads((tmp_path / "out.json").read_text())

    return run


def test_every_section_runs_and_an_absent_peer_leaves_its_floors_open(benchmark_acme, acme, tmp_path, capsys):
    acme.kernel("per_row")
    saved = {"format_version": real_scores.FORMAT_VERSION, "context": 32, "rope_theta": 1e4}
    torch.save(saved | {"queries": torch.ones(2, 3, 1, 4), "keys": torch.ones(2, 100, 4)}, tmp_path / "real.pt")
    status, results = benchmark_acme("--real", tmp_path / "real.pt", "--vllm", tmp_path)
    assert (status, results["format_version"], results["failures"]) == (0, 1, [])
    versus, _, ours, _, inputs, _, _, _ = results["tables"]
    assert [floor["verdict"] for floor in versus["floors"]] == ["not measured"] * 2
    assert all(row["per_row µs"] > 0 for row in ours["rows"])
    assert [row["real"] is None for row in inputs["rows"]] == [False, True]
    assert all(floor["verdict"] in ("met", "missed") for floor in inputs["floors"])
    assert "- vLLM was not timed: OSError" in capsys.readouterr().out


def test_the_merge_is_timed_step_by_step_and_checked(benchmark_acme):
    status, results = benchmark_acme("merge", "--backend", "reference")
    ((row,),) = (table["rows"] for table in results["tables"])
    assert (status, results["failures"]) == (0, [])
    assert all(row[heading] > 0 for heading in ("both µs", "pack µs", "merge µs", "top-k µs"))


def test_a_wrong_answer_fails_the_run_and_gets_no_time(benchmark_acme, acme):
    acme.kernel("ties_go_last", lambda call: call.out.copy_(call.scores.argsort(stable=True)[:, -call.k :]))
    status, results = benchmark_acme("inputs")
    (table,) = results["tables"]
    assert status == 1
    assert "ties_go_last on all equal" in results["failures"][0]
    assert [(row["all equal"], row["ascending"] > 0) for row in table["rows"]] == [(None, True)] * 2


@pytest.fixture
def benchmark_attention(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "CPU_DIVISOR", 128)
    monkeypatch.setattr("benchmarks.attention.peers.FLASHINFER_WORKSPACE_BYTES", 1)
    monkeypatch.setitem(attention.Decode.grids, "cpu", [attention.Shape(2, 20, page=page) for page in (1, 16)])
    monkeypatch.setitem(attention.ChunkedPrefill.grids, "cpu", [attention.Shape(2, 20, 4)])
    monkeypatch.setitem(sys.modules, "flashinfer", None)

    def run(*arguments):
        status = attention_main(["--backend", "reference", "--json", str(tmp_path / "out.json"), *arguments])
        return status, json.loads((tmp_path / "out.json").read_text())

    return run


def test_every_section_of_attention_runs_without_its_peers(benchmark_attention):
    status, results = benchmark_attention()
    assert (status, results["failures"]) == (0, [])
    decode, prefill, beyond, mixed, uneven, window, fp8, memory = results["tables"]
    assert {floor["verdict"] for table in (decode, prefill, memory) for floor in table["floors"]} == {"not measured"}
    figures = [
        (decode, "hal µs"),
        (prefill, "hal µs"),
        (beyond, "hal µs"),
        (mixed, "ratio"),
        (uneven, "ratio"),
        (window, "with µs"),
    ]
    assert all(row[heading] > 0 for table, heading in [*figures, (fp8, "speed-up")] for row in table["rows"])
    assert [note.partition(":")[0] for note in results["notes"]] == ["FA3 was not timed", "FlashInfer was not timed"]
    assert attention_main(["--backend", "reference", "--prepare"]) == 1


def test_a_peer_that_fails_on_one_shape_leaves_a_note_and_an_open_floor(benchmark_attention, monkeypatch):
    def wrapper(*_, **__):
        return types.SimpleNamespace(plan=lambda *_, **__: None, run=lambda q, cache: 1 / (cache[0].shape[1] - 1))

    monkeypatch.setitem(sys.modules, "flashinfer", types.SimpleNamespace(BatchDecodeWithPagedKVCacheWrapper=wrapper))
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    monkeypatch.setattr(torch.ops._vllm_fa3_C, "fwd", lambda *_: None, raising=False)
    status, results = benchmark_attention("decode", "--vllm", "folder")
    (table,), (note,) = results["tables"], results["notes"]
    failed, timed = table["rows"]
    assert (status, failed["FlashInfer µs"], failed["speed-up"]) == (0, None, None)
    assert timed["speed-up"] == min(timed["FA3 µs"], timed["FlashInfer µs"]) / timed["hal µs"]
    assert note.startswith("FlashInfer failed on")
    assert [floor["verdict"] for floor in table["floors"]] == ["not measured"] * 2
    assert attention_main(["--backend", "reference", "--prepare"]) == 0


def test_floors_are_judged_on_every_shape():
    assert report.mean_at_least("Speed-up", [1.0, 4.0], 1.9)[1:] == (pytest.approx(2.0), "met")
    assert report.at_least("Speed-up", [0.8, 4.0], 0.85)[1:] == (0.8, "missed")
    assert report.at_most("Ratio", [1.0, 1.6], 1.5)[1:] == (1.6, "missed")
    assert report.at_most("Ratio", [1.0, None], 1.5)[1:] == (None, "not measured")


def test_a_table_is_markdown_without_its_empty_columns():
    rows = [{"rows": 1, "hal µs": 4.26, "real": None, "kernel": "a"}, {"rows": 16, "hal µs": None, "kernel": "b"}]
    assert report.Table("Times", rows, [report.at_most("Ratio", [1.234], 1.5)]).markdown().splitlines() == [
        "### Times",
        "",
        "| rows | hal µs | kernel |",
        "| ---: | ---: | --- |",
        "| 1 | 4.3 | a |",
        "| 16 | - | b |",
        "",
        "- Ratio, the largest (at most 1.5): 1.23, **met**",
    ]
