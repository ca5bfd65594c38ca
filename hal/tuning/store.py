"""The files in which `hal tune` keeps its measurements: one for each backend, model of device, and set of versions."""

import dataclasses
import functools
import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hal.errors import InvalidInput, summarize
from hal.kernels.declarations import Kernel, Platform
from hal.kernels.tuned import UNTUNED, Measurements, Size, Timing, Verdict, signature
from hal.ops import Call
from hal.warmup.fingerprint import source_digest

FORMAT_VERSION = 1
DIGITS = 12  # of a digest that a person may read

logger = logging.getLogger("hal")

Table = Mapping[str, Measurements]
"""By signature."""


def folder() -> Path:
    """Unlike the compiled kernels' folder, this ignores `TRITON_CACHE_DIR`, which vLLM changes as it runs."""
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111, as Path's can raise
    return Path(os.environ.get("HAL_CACHE_DIR") or Path(user, "hal"), "tuning").absolute()


class Store:
    """One backend's measurements. A file is read once, so that the choice cannot change after a warmup."""

    def __init__(self, platform: Platform, kernels: Sequence[Kernel], is_followed: bool) -> None:
        self._platform, self._kernels, self._is_followed = platform, kernels, is_followed
        self._by_device: dict[torch.device, Table] = {}
        self._by_path: dict[Path, Table] = {}

    def verdict(self, call: Call) -> Verdict:
        return measured.verdict(call) if (measured := self.measurements(call)) else UNTUNED

    def measurements(self, call: Call) -> Measurements | None:
        return table.get(signature(call)) if (table := self.table(call.device)) else None

    def table(self, device: torch.device) -> Table:
        if device not in self._by_device:
            is_tuned = self._is_followed and device.type != "meta" and self._files
            self._by_device[device] = self._load(self.path(device)) if is_tuned else {}
        return self._by_device[device]

    def path(self, device: torch.device) -> Path:
        name = self._platform.device_name(torch.empty(0, device=device).device)  # a tensor's device has an index
        return folder() / f"{_slug(self._platform.name)}-{_slug(name)}.{_digest(self._versions)[:DIGITS]}.json"

    def check_writable(self, device: torch.device) -> None:
        probe = self.path(device).with_suffix(f".{uuid.uuid4().hex}")
        _write(probe, "probe")
        probe.unlink()

    def add(self, device: torch.device, new: Table) -> Path:
        """Store `new` beside what other models have left in the file, and follow it from now on."""
        path = self.path(device)
        table = {**(self._read(path) if path.exists() else {}), **new}
        calls = {name: encoded(measured) for name, measured in table.items()}
        content = {"format_version": FORMAT_VERSION, "versions": self._versions, "calls": calls}
        _write(path, json.dumps({**content, "sha256": _digest(content)}, indent=1))
        self._files, self._by_path[path] = [*self._files, path], table
        self._by_device.clear()
        return path

    @functools.cached_property
    def _files(self) -> list[Path]:
        try:
            return sorted(folder().glob(f"{_slug(self._platform.name)}-*.json"))
        except OSError:  # a home that this process may not read
            return []

    @functools.cached_property
    def _versions(self) -> dict[str, str]:
        packages = {"hal", *(kernel.function.__module__.partition(".")[0] for kernel in self._kernels)}
        return {
            "torch": str(torch.__version__),
            **self._platform.versions(),
            **{f"the source of {package}": source_digest(package)[:DIGITS] for package in sorted(packages)},
            "the list of kernels": _digest(sorted((kernel.op, kernel.name) for kernel in self._kernels))[:DIGITS],
        }

    def _load(self, path: Path) -> Table:
        """Read `path`. Without it, read a file for the same device and other versions, to report what has changed."""
        if path not in self._by_path:
            stem = path.name.partition(".")[0]
            found = [file for file in self._files if file.name.partition(".")[0] == stem]
            self._by_path[path] = self._read(path if path in found else found[0]) if found else {}
        return self._by_path[path]

    def _read(self, path: Path) -> Table:
        try:
            content = json.loads(path.read_bytes())
            if (fault := self._fault(content)) is None:
                return {name: _decoded(**fields) for name, fields in content["calls"].items()}
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            fault = f"it is damaged or unreadable ({summarize(error)})"
        logger.warning("%s is not used, as %s: run `hal tune` again, or delete it", path, fault)
        return {}

    def _fault(self, content: dict[str, Any]) -> str | None:
        if content["format_version"] != FORMAT_VERSION:
            return f"it has format version {content['format_version']!r}, and this hal reads {FORMAT_VERSION}"
        if content.pop("sha256") != _digest(content):
            return "it is damaged or was edited (its checksum is wrong)"
        then, now = content["versions"], self._versions
        names = [name for name in {**then, **now} if then.get(name) != now.get(name)]
        changes = [f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}" for name in names]
        return f"it is stale ({'; '.join(changes)})" if changes else None


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name, flags=re.ASCII)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encoded(measured: Measurements) -> dict[str, Any]:
    timings = [timing._asdict() | {"size": timing.size._asdict()} for timing in measured.timings]
    return dataclasses.asdict(measured) | {"timings": timings}


def _decoded(timings: Sequence[Any], **fields: Any) -> Measurements:
    return Measurements(**fields, timings=[Timing(**timing | {"size": Size(**timing["size"])}) for timing in timings])


def _write(path: Path, text: str) -> None:
    """Write under another name and then rename, so that a reader sees the old file or the whole new one."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"{path.parent} cannot be written ({error.strerror}): set HAL_CACHE_DIR") from None
