"""Planted kernels, whose times come from a clock that only they and its readers advance."""

import types

import pytest
import torch

import hal
import hal_reference
from hal.tuning import contest, grid, timing


class Planted:
    """Adds kernels to the reference backend. Its own kernel, `torch`, takes one second."""

    layer = hal.Attention(heads=2, kv_heads=1, head_size=16, scale=0.25)
    spec = hal.ModelSpec.from_layers([layer], max_batch=8, max_tokens=8, max_context=64)

    def __init__(self):
        self.plugin, self.now, self.ran = types.ModuleType("hal_planted"), 0.0, []

    def clock(self):
        self.now += 1
        return self.now

    def kernel(self, name, seconds, work=None, op="decode", **declaration):
        """`seconds` is a number, or a function of the call."""
        right = getattr(hal_reference, op)
        claims = {"options": right.hal_kernel.options, "any_size": True, "graph_safe": True, "batch_invariant": True}

        def run(call):
            self.ran.append(name)
            self.now += (seconds(call) if callable(seconds) else seconds) - 1
            (work or right)(call)

        function = (lambda call: declaration["specializes"](call, run)) if "specializes" in declaration else run
        declare = hal.kernel(op, name=name, **{"backend": "reference", "preference": 0, **claims, **declaration})
        setattr(self.plugin, f"{op}_{name}", declare(function))

    def pair(self, **declaration):
        """Plant `small`, which wins with one sequence, and `large`, which wins with eight."""
        self.kernel("small", lambda call: 0.1 * len(call.batch), **declaration)
        self.kernel("large", 0.4, **declaration)

    def backend(self, name="reference", **settings):
        """Return a backend that has read no file yet, as in a new process."""
        return hal.Registry({"planted": self.plugin}).get_backend(name, **settings)

    def tuned(self, name="reference", spec=None, kernels=None):
        backend = self.backend(name)
        self.report = backend.tune(spec or self.spec, kernels=kernels, progress=False)
        self.ran.clear()
        return backend

    @property
    def measured(self):
        """The measurements of the one signature that has no shared prefix."""
        (found,) = (measured for name, measured in self.report.calls.items() if "prefix_lens" not in name)
        return found

    @staticmethod
    def decode(sequences, heads=2, **batch):
        cache = hal.KVCache(*torch.randn(2, 4, 16, 1, 16, dtype=torch.bfloat16))
        batch = hal.Batch.from_lengths(torch.arange(4).repeat(sequences, 1), [50] * sequences, **batch)
        return torch.randn(sequences, heads, 16, dtype=torch.bfloat16), cache, batch


@pytest.fixture
def planted(monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_TUNING", "1")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(grid, "CHUNKS", (4,))
    monkeypatch.setattr(contest, "ROTATION_BYTES", 0)
    monkeypatch.setattr(timing, "clock", (planted := Planted()).clock)
    return planted
