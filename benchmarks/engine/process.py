"""An engine in a process of its own, as vLLM allows only one in a process."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, cast

from benchmarks.engine import models

PROCESSES = multiprocessing.get_context("spawn")  # CUDA does not survive a fork

Result = TypeVar("Result")


class EngineFailed(Exception):
    """The engine's process has ended, and has printed why."""


class Engine:
    """Starts in the background, so that several engines can load and compile at once."""

    def __init__(self, model: models.Model, cache: str, backend: str | None) -> None:
        self._name, self._folder = backend or "vLLM's default", tempfile.TemporaryDirectory()
        self._pipe, far_end = PROCESSES.Pipe()
        arguments = far_end, model, cache, backend, Path(self._folder.name)
        self._process = PROCESSES.Process(target=_serve, args=arguments)
        self._process.start()
        far_end.close()

    def run(self, function: Callable[[Any], Result]) -> Result:
        """Wait until the engine is up, and return `function(llm)` from its process."""
        try:
            self._pipe.send(function)
            return cast(Result, self._pipe.recv())
        except (EOFError, ConnectionError):
            raise EngineFailed(f"the engine on {self._name} ended with an error") from None

    def close(self) -> None:
        self._process.kill()  # an orderly exit takes seconds
        self._process.join()
        self._pipe.close()
        self._folder.cleanup()


def describe(llm: Any) -> dict[str, str]:
    """Return what an engine runs on."""
    import vllm
    from vllm.platforms import current_platform

    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    attention = [layer for layer in layers if hasattr(layer, "impl") or hasattr(layer, "swa_cache_layer")]  # or V4's
    backends = {layer.get_attn_backend().get_name() for layer in attention}
    return {
        "device": current_platform.get_device_name(),
        "vllm": vllm.__version__,
        "backend": ", ".join(sorted(backends)),
    }


def _serve(pipe: Connection, model: models.Model, cache: str, backend: str | None, folder: Path) -> None:
    os.dup2(2, 1)  # vLLM logs to stdout, where the tables go
    sys.stdout = sys.stderr
    llm = models.start(model, cache, backend, folder)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(pipe.recv()(llm))
