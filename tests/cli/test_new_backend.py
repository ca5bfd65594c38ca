"""`hal new-backend`. CI also installs what it writes with pip, and runs the suite on it."""

import importlib
import runpy
import sys
import tomllib

import pytest

import hal


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def test_it_writes_a_plugin_whose_tests_pass(hal_command, elsewhere, monkeypatch, install):
    status, shown, _ = hal_command("new-backend big-chip")
    assert status == 0
    assert "pip install --editable ./big-chip" in shown
    project = tomllib.loads((elsewhere / "big-chip/pyproject.toml").read_text())["project"]
    assert (project["name"], project["entry-points"]) == ("hal-big-chip", {"hal": {"big-chip": "hal_big_chip"}})

    monkeypatch.syspath_prepend(elsewhere / "big-chip/src")
    install("big_chip", importlib.import_module("hal_big_chip"))
    tests = runpy.run_path(str(elsewhere / "big-chip/tests/test_kernels.py"))
    tests["test_parts_are_weighed_by_their_keys"]()
    tests["test_it_conforms"](tests["JOBS"][0])
    assert hal.get_backend().name != "big-chip"
    del sys.modules["hal_big_chip.merge_attention"]


@pytest.mark.parametrize("name", ["Acme", "9lives", "a/b", "a.b", "chip-", "reference", "conformance", "cpu", "acme"])
def test_a_bad_or_taken_name_is_refused(hal_command, elsewhere, name):
    status, _, message = hal_command(f"new-backend {name}")
    assert (status, list(elsewhere.iterdir())) == (2, [])
    assert repr(name) in message


def test_it_overwrites_nothing(hal_command, elsewhere):
    (elsewhere / "README.md").write_text("mine")
    for folder in (".", "README.md", "README.md/below"):
        assert hal_command(f"new-backend chip --dir {folder}").status == 2
    assert [path.read_text() for path in elsewhere.iterdir()] == ["mine"]
