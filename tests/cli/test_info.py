import torch

import hal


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
    assert "topk ready yes" in lines
    assert "topk unfit no needs firmware 2, got 1" in lines
    assert "topk slow yes runs only by name; compiles for an hour" in lines
    assert "plugin bad did not load: OSError: libbad.so is missing" in lines
    assert acme.ran == []


def test_an_unavailable_backend_still_lists_its_kernels(hal_command, acme):
    acme.platform(missing=lambda: ["no driver: install acme-driver"])
    acme.kernel("ready")
    backend = named(hal_command("info --json").json["backends"])["acme"]
    assert (backend["available"], backend["devices"], backend["kernels"][0]["runs_on"]) == (False, {}, [])
    assert "acme: unavailable: no driver: install acme-driver" in hal_command("info").out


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
