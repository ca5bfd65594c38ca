"""Fixtures that run the CUDA backend on stand-ins, compile it without a GPU, or sanitize it on one."""

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

import hal
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan
from hal_cuda import platform


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Makes a registry whose CUDA backend takes the CPU for a GPU of the given architecture."""

    def pretend(arch):
        monkeypatch.setattr(platform, "interpreting", lambda: True)
        monkeypatch.setattr(platform, "needs_gpu", lambda device, least: ())
        monkeypatch.setattr(platform, "gpu", lambda device: platform.Gpu(arch, 132, 227 << 10))
        return hal.Registry()

    return pretend


@pytest.fixture
def provide(monkeypatch):
    """Puts a module with the given attributes in the place of any real one."""

    def provide(name, path=None, **attributes):
        spec = importlib.machinery.ModuleSpec(name, None)
        spec.submodule_search_locations = path and [str(path)]
        module = importlib.util.module_from_spec(spec)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)

    return provide


@pytest.fixture
def conform():
    """Runs the suite on a CUDA kernel, fails on any failure, and returns the names of the cases that passed."""

    def conform(registry, kernel):
        outcomes = {job.case.name: job.judge() for job in plan(registry, Selection("cuda", "topk", kernel))}
        assert not {name: outcome.reason for name, outcome in outcomes.items() if outcome.status is Status.FAILED}
        return {name for name, outcome in outcomes.items() if outcome.status is Status.PASSED}

    return conform


@pytest.fixture
def assert_fits():
    """Compiles them, and checks their shared memory and their columns of tensor memory."""

    def assert_fits(keys, arch):
        from triton.backends.compiler import GPUTarget

        for reason in platform.needs_ptxas(arch):
            pytest.skip(reason)
        for key in keys:
            needs = key.compile(GPUTarget("cuda", arch, 32)).metadata
            assert needs.shared <= platform.GPUS[f"sm{arch}"].shared_bytes, key.describe()
            assert (needs.tmem_size or 0) <= (512 if arch in (100, 103, 110) else 0), key.describe()

    return assert_fits


@pytest.fixture
def assert_sanitized():
    """Runs a script under one of compute-sanitizer's tools, which must find nothing."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")

    def assert_sanitized(tool, *script):
        # Without torch's allocator, every tensor ends where its allocation does.
        env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        run = subprocess.run([*sanitizer, sys.executable, *script], env=env, text=True, capture_output=True)
        assert run.returncode == 0, run.stdout[:4000] + run.stderr[-2000:]
        assert " 0 errors" in run.stdout or "(0 errors, 0 warnings)" in run.stdout

    return assert_sanitized
