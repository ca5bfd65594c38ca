"""One call, run by a kernel and by the reference."""

import math
import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from hal.errors import Mismatch, summarize
from hal.kernels.declarations import Kernel, Platform
from hal.ops import Operation
from hal.replay import archive, compact
from hal_conformance.harness.op_info import OpInfo
from hal_conformance.harness.violation import Violation


class Comparison:
    """Runs the reference on a copy of a call. Create it before the kernel runs, and `conclude` it afterwards."""

    def __init__(
        self, info: OpInfo, operation: Operation, arguments: Mapping[str, Any], call: Any, reference: Kernel
    ) -> None:
        self._info = info
        self._call, self._originals, self._updated = call, arguments, operation.updates(call)
        with torch.inference_mode(), torch.device("cpu"):
            self._arguments, self._kept = compact.compact(call, arguments, self._updated)
            self._before = operation.prepare(**self._arguments, workspace_bytes=call.workspace_bytes)
            copies = {name: compact.copy(self._arguments[name]) for name in self._updated}
            for_reference: Any = operation.prepare(**self._arguments | copies, workspace_bytes=call.workspace_bytes)
            if info.ragged_output:
                for_reference.out.fill_(-math.inf)  # what stays -inf lies past a row's end, and is not compared
        reference.bind(for_reference)(for_reference)
        self._expected = _results(for_reference, self._updated, lambda pool: pool)

    def conclude(self, platform: Platform, kernel: Kernel, directory: Path | None) -> None:
        """Save the call and raise `hal.Mismatch` if the kernel's results are wrong."""
        if (finding := self.finding()) is None:
            return
        call = self._call
        with torch.inference_mode(), torch.device("cpu"):
            result = self._got()["out"] if self._info.ragged_output else call.result
            device = device_name(platform, call.device)
            saved = archive.SavedCall(
                call.op, self._arguments, result, platform.name, kernel.name, device, call.workspace_bytes, finding
            )
            message = f"{call.op} kernel {kernel.name} on {platform.name} disagrees with the reference: {finding}"
            try:
                path = archive.save(saved, self._originals, directory)
            except OSError as error:
                raise Mismatch(f"{message}\nThe call could not be saved: {summarize(error)}", finding) from error
        command = shlex.join(["hal", "replay", str(path), "--backend", platform.name])
        raise Mismatch(f"{message}\nTo run it again: {command}", finding, path)

    def finding(self) -> str | None:
        """Return what is wrong with the results that the call holds now, or None. Kernels may take turns on it."""
        assert self._info.compare is not None
        try:
            with torch.inference_mode(), torch.device("cpu"):
                self._info.compare(self._before, self._got(), self._expected)
        except Violation as violation:
            return str(violation)
        return None

    def _got(self) -> dict[str, torch.Tensor]:
        kept = self._kept
        got = _results(self._call, self._updated, lambda pool: pool if kept is None else compact.take(pool, kept))
        if self._info.ragged_output:  # `out` can be as wide as an unpaged cache, which compacting has shrunk
            got["out"] = got["out"][:, : self._expected["out"].shape[1]]
        return got


def device_name(platform: Platform, device: torch.device) -> str:
    """Return the name of the device, or "interpreted" or "simulated" if no real one runs the kernels."""
    return platform.device_name(device) if platform.execution == "native" else platform.execution


def _results(
    call: Any, updated: Collection[str], of_pool: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return all that a call has written, by name. `of_pool` selects the pages or slots of a cache or a state."""
    if "cache" in updated:
        return {f"cache.{name}": of_pool(part) for name, part in call.cache.stored().items()}
    outputs = {name: tensor for name in ("out", "lse") if (tensor := getattr(call, name, None)) is not None}
    return outputs | {name: of_pool(getattr(call, name)) for name in updated}
