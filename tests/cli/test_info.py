import json

import pytest
import torch

import hal
from hal.cli import info, main


def named(entries):
    return {entry["name"]: entry for entry in entries}


def test_the_report_says_what_runs_and_why_the_rest_does_not(hal_command, acme, install):
    acme.platform(device_name=lambda device: "Acme 9000", execution="simulated")
    acme.kernel("ready", graph_safe=True)
    acme.kernel("unfit", requires=lambda device: ["needs firmware 2, got 1"])
    acme.kernel("slow", preference=hal.Preference.BY_NAME, slow_start=lambda: ["compiles for an hour"])
    install("bad", "raise OSError('libbad.so is missing')")

    report = hal_command("info --json").json
    assert report["format_version"] == 1
    assert (report["versions"]["hal"], report["versions"]["torch"]) == (hal.__version__, torch.__version__)
    assert report["plugin_failures"] == [{"plugin": "bad", "reason": "OSError: libbad.so is missing"}]
    backend = named(report["backends"])["acme"]
    assert (backend["available"], backend["execution"], backend["devices"]) == (True, "simulated", {"cpu": "Acme 9000"})
    ready, unfit, slow = (named(backend["kernels"])[name] for name in ("ready", "unfit", "slow"))
    assert (ready["runs_on"], ready["automatic"], ready["graph_safe"]) == (["cpu"], True, True)
    assert (unfit["runs_on"], unfit["unavailable"]) == ([], {"cpu": ["needs firmware 2, got 1"]})
    assert (slow["automatic"], slow["slow_start"]) == (False, ["compiles for an hour"])

    status, shown, _ = hal_command("info")
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert status == 0
    assert "acme: simulated on cpu (Acme 9000)" in lines
    assert "topk torch ready slow*" in lines
    assert any(line.startswith("attn_res ") and line.endswith(" torch -") for line in lines)
    assert "acme unfit: unavailable: needs firmware 2, got 1" in lines
    assert "acme slow: compiles for an hour" in lines
    assert "plugin bad did not load: OSError: libbad.so is missing" in lines
    assert acme.ran == []


def test_an_unavailable_backend_gets_one_line_and_its_kernels_stay_in_the_json(hal_command, acme):
    acme.platform(missing=lambda: ["no driver: install acme-driver"])
    acme.kernel("ready")
    backend = named(hal_command("info --json").json["backends"])["acme"]
    assert (backend["available"], backend["devices"], backend["kernels"][0]["runs_on"]) == (False, {}, [])
    lines = [line for line in hal_command("info").out.splitlines() if "acme:" in line or "ready" in line]
    assert lines == ["acme: unavailable: no driver: install acme-driver"]


def test_a_backend_that_crashes_hides_no_other(hal_command, acme):
    acme.platform(device_name=lambda device: 1 / 0)
    backends = named(hal_command("info --json").json["backends"])
    assert "ZeroDivisionError" in backends["acme"]["reason"]
    assert backends["reference"]["available"]


def test_text_from_a_plugin_stays_text(hal_command, acme):
    acme.platform(device_name=lambda device: "[/bold] :fire:")
    acme.kernel("[red]name", requires=lambda device: ["install acme[cuda]\x1b[2J"])
    shown = hal_command("info").out
    assert all(text in shown for text in ("[/bold] :fire:", "[red]name", r"install acme[cuda]\x1b[2J"))
    assert "\x1b" not in shown


def test_a_reason_is_given_once_with_the_kernels_that_it_rules_out(hal_command, acme):
    for name in ("one", "two"):
        acme.kernel(name, requires=lambda device: ["needs firmware 2"])
    acme.plugin.decode = hal.kernel("decode", backend="acme", name="two")(lambda call: None)
    lines = [line for line in hal_command("info").out.splitlines() if "firmware" in line]
    assert lines == ["acme one, two (topk): unavailable: needs firmware 2"]


@pytest.mark.parametrize("with_gpu", [False, True])
def test_the_built_in_backends_fit_one_screen(with_gpu, monkeypatch, capsys):
    """The GPU is pretended in the report: an H100 on which only the optional top-k kernels are missing."""
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    if with_gpu:
        cuda = named(report["backends"])["cuda"]
        cuda |= {"available": True, "execution": "native", "devices": {f"cuda:{n}": "NVIDIA H100" for n in range(8)}}
        for kernel in cuda["kernels"]:
            is_missing = kernel["name"] in ("deep_select", "flashinfer")
            kernel["runs_on"], kernel["slow_start"] = [] if is_missing else list(cuda["devices"]), []
            kernel["unavailable"] = {device: [f"needs {kernel['name']}"] for device in cuda["devices"] if is_missing}
    info.show(report)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert {kernel.op for kernel in hal.get_backend("reference").kernels} <= set(" ".join(lines).split())
    assert not with_gpu or "cuda: available on cuda:0 to cuda:7 (NVIDIA H100)" in lines


def test_marks_a_kernel_that_runs_only_by_name_on_this_device(hal_command, acme):
    acme.kernel("first", only_by_name=lambda device: [])
    acme.kernel("second", only_by_name=lambda device: ["not on this card"])
    assert "topk torch first second*" in [" ".join(line.split()) for line in hal_command("info").out.splitlines()]


def test_shows_a_platforms_advice(hal_command, acme):
    acme.platform(advice=lambda device: [f"install acme-blas for {device}"])
    acme.kernel("ready")
    assert named(hal_command("info --json").json["backends"])["acme"]["advice"] == ["install acme-blas for cpu"]
    assert "acme: install acme-blas for cpu" in hal_command("info")[1]
