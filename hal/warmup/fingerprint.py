"""A name for all that a warmup's search depends on, under which a plugin may keep its result."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from hal.declarations import Kernel


def fingerprint(kernels: Iterable[Kernel], device: torch.device, *facts: object) -> str:
    """It covers the source of `hal` and of the kernels' packages, and so is empty if one of those has none."""
    kernels = list(kernels)
    packages = sorted({"hal", *(kernel.function.__module__.partition(".")[0] for kernel in kernels)})
    sources = [getattr(sys.modules.get(package), "__file__", None) for package in packages]
    if not all(sources):
        return ""
    offers = [(kernel.op, kernel.name, kernel.unavailable(device)) for kernel in kernels]
    digests = [_digest(Path(str(source))) for source in sources]
    return hashlib.sha256(repr((facts, offers, digests, torch.__version__)).encode()).hexdigest()


@functools.cache
def _digest(main: Path) -> str:
    files = sorted(main.parent.rglob("*.py")) if main.name == "__init__.py" else [main]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
