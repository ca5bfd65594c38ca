"""Files that the released hal wrote still load, and give the same values. README.md says how they were made."""

import dataclasses
import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

import hal
from hal import cli
from tests.stored import make

HERE = Path(__file__).parent


@pytest.fixture
def expected():
    return torch.load(HERE / "expected.pt", weights_only=True)


@pytest.mark.parametrize("op", ["chunked_prefill", "mla_prefill", "topk", "recurrent_kda"])
def test_a_replay_archive_gives_the_released_result(op, capsys):
    saved = hal.load_call(HERE / f"{op}.zip")
    assert (saved.op, saved.backend, saved.kernel) == (op, "wrong", "negated")
    torch.testing.assert_close(getattr(hal.get_backend("reference"), op)(**saved.arguments), -saved.result)
    assert cli.main(["replay", str(HERE / f"{op}.zip"), "--backend", "reference"]) == 0
    assert f"{op}, saved from kernel negated on wrong" in capsys.readouterr().out


def test_a_replay_archive_keeps_its_host_lengths():
    batch = hal.load_call(HERE / "chunked_prefill.zip").arguments["batch"]
    assert (batch.host_kv_lens, batch.host_q_lens) == ((7, 5), (3, 1))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved them, and an older one need not read them")
@pytest.mark.parametrize("name", ["prefill.pt2", "sparse_decode.pt2"])
def test_an_exported_program_gives_the_released_results_and_updates_its_cache(name, expected):
    inputs, result, updated = expected[name]
    assert not torch.equal(inputs[0], updated[0])
    torch.testing.assert_close([torch.export.load(HERE / name).module()(*inputs), inputs], [result, updated])


def test_a_pickled_engine_gives_the_released_results(expected):
    engine = pickle.loads((HERE / "engine.pickle").read_bytes())
    assert (engine.backend.name, engine.backend.strict, engine.backend.workspace_bytes) == ("reference", True, 1 << 20)
    assert engine.shard == engine.batch.shard == hal.Shard(1, 2, 2)
    specs = {name: hal.ModelSpec.from_config(name, tp=8) for name in engine.specs}
    assert engine.specs == {name: dataclasses.replace(spec, conv=None) for name, spec in specs.items()}  # a newer field
    torch.testing.assert_close(make.use(engine), expected["engine.pickle"])
    assert engine.batch.host_kv_lens == (3, 16)


def typed_paths(value, path=""):
    """Return the path and the type of each value in a JSON document. All items of a list share one path."""
    found = {(path, type(value))}
    if isinstance(value, dict):
        found.update(*(typed_paths(item, f"{path}.{key}") for key, item in value.items()))
    elif isinstance(value, list):
        found.update(*(typed_paths(item, f"{path}[]") for item in value))
    return found


def test_a_report_has_the_released_keys_with_their_types(tmp_path):
    assert cli.main(["conformance", *make.REPORT_ARGUMENTS, "--report", str(tmp_path / "report.json")]) == 0
    stored, new = (json.loads((folder / "report.json").read_text()) for folder in (HERE, tmp_path))
    stored["versions"] = {name: stored["versions"][name] for name in ("hal", "python", "torch")}  # others are optional
    assert typed_paths(stored) - typed_paths(new) == set()
    assert new["format_version"] == stored["format_version"]


def test_the_released_plugin_template_loads_and_passes_its_own_tests(tmp_path, monkeypatch, install, fresh_python):
    project = tmp_path / "project"
    with zipfile.ZipFile(HERE / "plugin.zip") as archive:
        archive.extractall(project)
    install("released", None)  # only the entry point: the new process imports the package itself
    monkeypatch.syspath_prepend(project / "src")
    monkeypatch.chdir(project)
    printed = fresh_python("-m", "pytest", "-rp", "tests")
    assert "PASSED tests/test_kernels.py::test_parts_are_weighed_by_their_keys" in printed
    assert "PASSED tests/test_kernels.py::test_it_conforms[" in printed
