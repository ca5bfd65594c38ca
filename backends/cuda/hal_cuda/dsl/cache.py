"""A kernel of the CuTe DSL as a unit of compilation, kept in our store as an object file."""

import functools
import hashlib
import importlib.metadata
import platform
import sys
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from hal_cuda.compiling import units
from hal_cuda.compiling.store import Store

Key = TypeVar("Key", bound=Hashable)

SYMBOL, FILE = "kernel", "kernel.o"
COMPILERS = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "quack-kernels")


def load(compiler: Callable[[Key], units.Launch], key: Key) -> units.Launch:
    """`compiler(key)`, which must depend on nothing but the source of its package and the `repr` of `key`.

    It is not called if the result is stored, so let it do the importing of the device code.
    """
    return units.obtain(CuteUnit(compiler, key), None)


class CuteUnit(NamedTuple):
    compiler: Callable[[Any], Any]
    key: Hashable

    @property
    def name(self) -> str:
        return self.compiler.__module__.removeprefix("hal_cuda.").rsplit(".", 1)[0]

    @property
    def details(self) -> str:
        return repr(self.key).removeprefix(f"{type(self.key).__name__}(").removesuffix(")")

    def is_stored(self, disk: Store) -> bool:
        return disk.find(self._entry(), FILE) is not None

    def build(self, disk: Store) -> None:
        self._object_file(disk)

    def load(self, disk: Store, device: torch.device | None) -> units.Launch:
        from cutlass import cute

        launch: units.Launch = cute.runtime.load_module(str(self._object_file(disk)), enable_tvm_ffi=True)[SYMBOL]
        return launch

    def _object_file(self, disk: Store) -> Path:
        if stored := disk.find(self._entry(), FILE):
            return stored
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, FILE)
            self.compiler(self.key).export_to_c(object_file_path=str(draft), function_name=SYMBOL)
            return disk.add(self._entry(), FILE, draft.read_bytes())

    def _entry(self) -> str:
        module = self.compiler.__module__
        parts = _versions(), _source_digest(module.partition(".")[0]), module, self.compiler.__qualname__, self.key
        return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _versions() -> tuple[str, ...]:
    import cutlass  # which has a build for each major version of CUDA, and takes the one that fits the driver

    return platform.machine(), str(cutlass.CUDA_VERSION), *map(importlib.metadata.version, COMPILERS)


@functools.cache
def _source_digest(package: str) -> str:
    main = Path(str(sys.modules[package].__file__))
    sources = sorted(main.parent.rglob("*.py")) if main.name == "__init__.py" else [main]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
