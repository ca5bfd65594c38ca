"""`hal warmup`."""

import json

import pytest
import torch

import hal
from hal.model.presets import PRESETS


@pytest.fixture
def calls(acme):
    """The calls that acme's `warmup` hook has received."""
    seen = []

    @hal.hookimpl
    def warmup(call):
        seen.append(call)
        call.progress(1, 1)
        return [hal.Prepared("scan", "wide", True, 2.5), hal.Prepared("scan", "narrow", False)]

    acme.plugin.warmup = warmup
    return seen


def test_it_passes_on_the_settings_and_shows_what_was_done(calls, hal_command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["kimi-k3"]))
    settings = "--tp 8 --dcp 2 --speculative-tokens 3 --page-size 32 --state-dtype bf16 --max-batch 9 --max-context 99"
    status, out, err = hal_command(f"warmup {tmp_path} {settings} --backend acme --cache-dir {tmp_path} --jobs 3")
    (call,) = calls
    assert call.spec == hal.ModelSpec.from_config(
        "kimi-k3", tp=8, dcp=2, speculative_tokens=3, page_size=32, state_dtype="bf16", max_batch=9, max_context=99
    )
    assert (status, call.device, call.cache_dir, call.jobs) == (0, torch.device("cpu"), tmp_path, 3)
    assert "scan 1 1 2.5" in " ".join(out.split())
    assert "kimi_linear on acme (cpu): compiled 1 and loaded 1" in out
    assert "1/1" in err


def test_with_an_arch_the_backend_need_not_be_available(calls, acme, hal_command):
    acme.platform(missing=lambda: ["no card"])
    report = hal_command("warmup llama-3-8b --backend acme --arch mk2 --json").json
    assert (report["format_version"], report["target"], report["loaded"][0]["key"]) == (1, "mk2", "narrow")
    assert calls[0].device is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama-3-8b --tp 3", "num_attention_heads must be a multiple of tp=3"),
        ("llama-3-8b --arch sm12", "arch must be one of sm80, "),
        ("llama-3-8b --arch sm90 --backend tpu", "there is no backend 'tpu'"),
        ("llama-9", "config must be a config.json"),
    ],
)
def test_errors(hal_command, arguments, message):
    status, _, err = hal_command(f"warmup {arguments}")
    assert status == 2
    assert message in err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_build_machine_that_names_no_arch_is_told_to(hal_command, acme):
    acme.platform(missing=lambda: ["no card"])
    status, _, err = hal_command("warmup llama-3-8b")
    assert status == 2
    assert "--arch sm90" in err


def test_sm110_needs_a_triton_whose_assembler_knows_it(hal_command, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("hal_cuda.libraries.version", lambda name: "3.6.0")
    monkeypatch.delenv("TRITON_PTXAS_BLACKWELL_PATH", raising=False)
    status, _, err = hal_command("warmup llama-3-8b --arch sm110")
    assert status == 2
    assert "needs Triton 3.7 or later for sm110" in err
