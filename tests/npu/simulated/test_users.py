"""What a user sees: the commands' words, a machine without CANN, and the example engine."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_simulator import runtime
from hal import cli

pytestmark = pytest.mark.usefixtures("only_on_a2")

LABEL = "simulated; not yet run on Ascend hardware"


def test_info_says_that_it_is_simulated(capsys):
    assert cli.main(["info"]) == 0
    assert f"npu: {LABEL}" in " ".join(capsys.readouterr().out.split())


def test_a_report_names_the_chip_and_cann(tmp_path):
    files = [tmp_path / f"report.{kind}" for kind in ("json", "html", "xml")]
    selection = ["--backend", "npu", "--op", "write_kv", "--case", "size/plain", "--jobs", "1"]
    assert cli.main(["conformance", *selection, "--report", *map(str, files)]) == 0
    report = json.loads(files[0].read_text())
    [details] = (backend["details"] for backend in report["backends"])
    assert (details["CANN"], details["CANN's recurrent_kda"]) == (os.environ["SIMULATED_CANN"], "imports")
    assert "torch-npu" in report["versions"]
    assert all("Ascend910B3, SoC version 223, family A2" in file.read_text() for file in files)


def test_without_cann_hal_says_what_is_missing():
    environment = {name: value for name, value in os.environ.items() if name not in ("LD_LIBRARY_PATH", "PYTHONPATH")}
    del environment["TORCH_DEVICE_BACKEND_AUTOLOAD"]  # which torch-npu sets
    done = subprocess.run([sys.executable, "-m", "hal", "info"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = " ".join(done.stdout.split())
    assert "npu: unavailable: torch-npu does not load, as happens without CANN" in said
    assert "not yet run on Ascend hardware" in said
    assert "reference: available" in said


def test_the_example_answers_through_the_fused_kernels(monkeypatch, capsys):
    pytest.importorskip("transformers")
    question = ["What is the capital of France?", "--max-new-tokens", "7", "--dtype", "bfloat16"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *question])
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "generate.py"))
    try:
        with runtime.tracing() as trace:
            example["main"]()
    except OSError as error:
        pytest.skip(f"{example['MODEL']} is neither cached nor in reach: {error}")
    said, launched = capsys.readouterr().out, " ".join(trace)
    assert "on npu" in said
    assert "Paris" in said
    assert "aclnnFusedInferAttentionScore" in launched
    assert "aclnnScatterPaKvCache" in launched
