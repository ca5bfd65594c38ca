"""What the plugin says, and what its page promises, on a machine that cannot run it."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

import hal
from hal.ops import OPERATIONS
from hal_conformance.plan import CASES

PAGE = Path(__file__).parents[2] / "docs" / "ascend.md"


@pytest.fixture
def npu():
    return next(info for info in hal.list_backends() if info.name == "npu")


@pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch-npu is installed")
def test_it_says_what_to_install(npu):
    assert not npu.available
    assert npu.caveat == "so far only simulated; not yet run on Ascend hardware"
    with pytest.raises(hal.BackendUnavailable, match="needs torch-npu: install the `npu` extra"):
        hal.get_backend("npu")


def test_vanilla_offers_every_operation_in_a_graph(npu):
    assert {kernel.op for kernel in npu.kernels if kernel.name == "vanilla" and kernel.graph_safe} == set(OPERATIONS)


def test_only_the_fp8_indexer_must_be_asked_for(npu):
    by_name = [(kernel.op, kernel.name) for kernel in npu.kernels if kernel.preference == hal.Preference.BY_NAME]
    assert by_name == [("indexer_topk", "aclnn_fp8")]


def test_torchs_extensions_load_and_a_broken_one_does_not_stop_hal(fresh_python, tmp_path, monkeypatch):
    (metadata := tmp_path / "vendors-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vendors\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nbroken = vendors:fail\nsound = vendors:load\n")
    (tmp_path / "vendors.py").write_text("def fail(): raise ImportError('libhccl.so')\ndef load(): print('loaded')\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    assert fresh_python("-c", "import hal; print(hal.get_backend('reference').name)").split() == ["loaded", "reference"]


def test_each_open_point_names_cases_that_exist():
    named = re.findall(r"`(\w+) ([\w-]+/[\w^-]+)`", PAGE.read_text())
    assert len(named) > 15
    assert [(op, name) for op, name in named if name not in {case.name for case in CASES[op]}] == []
