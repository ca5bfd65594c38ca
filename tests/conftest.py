"""What the tests share: plugins made as a vendor would make them, and ways to run programs."""

import contextlib
import os
import subprocess
import sys
import types

import pytest
import torch

import hal
import hal_reference
from hal_bench import timing
from tests import interpreting

ALL_OPTIONS = ("ends", "starts", "next_n", "stable", "order")


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.delenv("HAL_KERNELS", raising=False)
    monkeypatch.delenv("HAL_CHECK", raising=False)
    monkeypatch.setenv("HAL_TUNING", "0")  # or the tests would follow what this machine's user has tuned


@pytest.fixture
def scores():
    """Their two best are at [[1, 3], [0, 4]]."""
    return torch.tensor([[1.0, 9.0, 3.0, 7.0, 5.0], [8.0, 2.0, 4.0, 0.0, 6.0]])


class Vendor:
    """Builds the plugin of a backend `acme`, for CPU tensors."""

    def __init__(self):
        self.plugin = types.ModuleType("hal_acme")
        self.ran = []  # the kernels' names, in the order of their calls
        self.platform()

    def platform(self, **fields):
        fields = {"name": "acme", "device_type": "cpu", **fields}
        self.plugin.hal_backend = hal.hookimpl(lambda: hal.Platform(**fields))

    def kernel(self, name, work=hal_reference.topk, **declaration):
        @hal.kernel("topk", name=name, **{"backend": "acme", "options": ALL_OPTIONS, **declaration})
        def function(call):
            self.ran.append(name)
            work(call)

        setattr(self.plugin, f"kernel_{len(vars(self.plugin))}", function)

    def registry(self):
        return hal.Registry({"acme": self.plugin})

    def backend(self, **settings):
        return self.registry().get_backend("acme", **settings)


@pytest.fixture
def acme():
    return Vendor()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a plugin, a module or its source, under the entry-point group `hal`."""

    def install(name, plugin):
        module = f"hal_{name}"
        metadata = tmp_path / f"{module}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[hal]\n{name} = {module}\n")
        monkeypatch.setitem(sys.modules, module, plugin)  # also has whatever is imported removed afterwards
        if isinstance(plugin, str):
            del sys.modules[module]
            (tmp_path / f"{module}.py").write_text(plugin)
        monkeypatch.syspath_prepend(tmp_path)
        hal.default_registry.cache_clear()

    yield install
    hal.default_registry.cache_clear()


@pytest.fixture
def short_timings(monkeypatch):
    monkeypatch.setattr(timing, "EAGER_SECONDS", 0.001)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 1 << 16)


@pytest.fixture
def without_workers(monkeypatch):
    """Has `hal conformance` run its jobs in this process, on the plugins of what `registry()` gives."""
    from hal_conformance.harness import tolerance  # here, as most runs of pytest need none of the cases
    from hal_conformance.plan import plan
    from hal_conformance.runner import supervisor, worker
    from hal_conformance.runner.messages import Result

    def results(jobs):
        for number, job in enumerate(jobs):
            with tolerance.measuring() as margins:
                outcome = job.judge()
            yield number, Result(*outcome, margins=margins)

    def without_workers(registry):
        @contextlib.contextmanager
        def start(selection, *_):
            jobs = plan(plugins := registry(), selection)
            yield types.SimpleNamespace(plan=worker.describe(plugins, selection, jobs), results=lambda: results(jobs))

        monkeypatch.setattr(supervisor, "start", start)

    return without_workers


@pytest.fixture
def fresh_python():
    """Run a new interpreter with these arguments and environment variables, and return what it printed."""

    def run(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def interpreting_python(tmp_path_factory):
    """As `fresh_python` with `TRITON_INTERPRET=1`, and several seconds quicker. The result includes stderr."""
    pytest.importorskip("triton")

    def run(*arguments):
        log = tmp_path_factory.mktemp("interpreting") / "log"
        status = interpreting.run(arguments, dict(os.environ), log)
        assert status == 0, log.read_text()
        return log.read_text()

    return run
