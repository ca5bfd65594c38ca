"""Runs a warmup: calls each plugin's hook with the sample calls that dispatch would give that plugin's kernels."""

import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hal.kernels.choice import choose
from hal.kernels.declarations import Kernel, Platform, Preference
from hal.kernels.settings import Settings
from hal.model.choices import Choices
from hal.model.layers.base import Sampler
from hal.model.meta_inputs import MetaInputs
from hal.model.spec import ModelSpec
from hal.ops import OPERATIONS, Call
from hal.validation import as_path, check_instance, integer
from hal.warmup import search, watch
from hal.warmup.fingerprint import fingerprint
from hal.warmup.records import Key, Prepared, WarmupCall, WarmupReport


class Hook(NamedTuple):
    """A plugin's `warmup`, and that plugin's kernels for one backend."""

    function: Callable[[WarmupCall], Iterable[Prepared] | None]
    kernels: Sequence[Kernel]


@dataclasses.dataclass(frozen=True)
class WarmupRunner:
    """Warms up one backend."""

    platform: Platform
    kernels: Sequence[Kernel]
    hooks: Sequence[Hook]
    settings: Settings

    def run(
        self,
        spec: ModelSpec,
        *,
        device: torch.device | None = None,
        arch: str | None = None,
        cache_dir: str | os.PathLike[str] | None,
        jobs: int | None,
        progress: bool,
    ) -> WarmupReport:
        check_instance("spec", spec, ModelSpec)
        start, name = time.perf_counter(), self.platform.name
        folder = None if cache_dir is None else as_path("cache_dir", cache_dir).absolute()
        jobs = _cores() if jobs is None else integer("jobs", jobs, 1)
        named = functools.partial(self._fingerprint, spec, device)
        prepared: list[Prepared] = []
        with watch.warming(name, None if device is None else functools.partial(self._examples, spec)):
            for hook in self.hooks:
                reachable = functools.partial(self._reachable, spec, device, hook.kernels)
                with _progress_bar(f"Compiling for {spec.model_type}", progress) as advance:
                    settings = folder, jobs, self.settings.workspace_bytes
                    call = WarmupCall(name, spec, device, arch, *settings, reachable, advance, named)
                    prepared += hook.function(call) or ()
        compiled, loaded = (tuple(item for item in prepared if item.compiled == new) for new in (True, False))
        return WarmupReport(name, arch or str(device), spec.model_type, compiled, loaded, time.perf_counter() - start)

    def prepare(
        self, spec: ModelSpec, device: torch.device, calls: Sequence[tuple[Kernel, Call]], progress: bool
    ) -> None:
        """Compile in parallel what these kernels need for their calls, which are on the meta device."""
        for hook in self.hooks:
            if own := [(kernel, call) for kernel, call in calls if kernel in hook.kernels]:
                with _progress_bar(f"Compiling for {spec.model_type}", progress) as advance:
                    settings = None, _cores(), self.settings.workspace_bytes, functools.partial(_keys, own, device)
                    list(hook.function(WarmupCall(self.platform.name, spec, device, None, *settings, advance)) or ())

    def _reachable(
        self,
        spec: ModelSpec,
        device: torch.device | None,
        own: Sequence[Kernel],
        keys_of: Callable[[Kernel, Any], Iterable[Key]],
    ) -> list[Key]:
        numbers: dict[Key, int] = {}  # a number for each key, as numbers are quicker to compare

        def outcome(op: str, sampler: Sampler, kernels: Sequence[Kernel], choices: Choices) -> list[Hashable]:
            call = self._record(op, sampler(MetaInputs(spec, self.platform, choices)))
            choice = choose(call, self.platform.name, kernels, name=None, fallback=None, capturing=False)
            mine = [kernel for kernel in own if (kernel.op, kernel.name) == (op, choice.kernel) and not call.is_empty()]
            keys = (key for kernel in mine for key in keys_of(kernel, call))
            # A new count of reasons to decline is an outcome too: it leads the search to a kernel with several needs.
            refusals = ((op, name, len(reasons)) for name, reasons in choice.reasons.items())
            return [(op, choice.kernel), *refusals, *(numbers.setdefault(key, len(numbers)) for key in keys)]

        for samplers in spec.samplers():
            # A layer's operations share what they have seen, as one may run the kernels of another. Layers do not:
            # the search would stop at once on a layer that differs from an earlier one only in a few rare keys.
            seen: set[Hashable] = set()
            for op, sampler in samplers.items():
                if any(kernel.op == op for kernel in own):
                    for rivals in self._rivals(op, device):
                        kernels = [_with_requirements_of(device, kernel) for kernel in rivals]
                        search.explore(functools.partial(outcome, op, sampler, kernels), seen)
        return list(numbers)

    def _fingerprint(self, spec: ModelSpec, device: torch.device | None) -> str:
        kernels = [kernel for op in OPERATIONS for rivals in self._rivals(op, device) for kernel in rivals]
        return fingerprint(kernels, device or torch.device("meta"), spec, self.settings.workspace_bytes)

    def _rivals(self, op: str, device: torch.device | None) -> list[list[Kernel]]:
        """Return the groups of kernels that the search chooses among, one group at a time.

        A kernel that is automatic only on some devices is searched alone. The others are then ready for the calls that
        it leaves to them in a graph, and a cache folder also serves a machine that lacks its library.
        """
        kernels, device = [kernel for kernel in self.kernels if kernel.op == op], device or torch.device("meta")
        if forced := [kernel for kernel in kernels if (op, kernel.name) in self.settings.forced]:
            return [[_taking_every_call(kernel)] for kernel in forced]
        here = [kernel for kernel in kernels if kernel.only_by_name and not kernel.not_automatic(device)]
        always = [kernel for kernel in kernels if kernel.is_always_automatic]
        return [always, *([_taking_every_call(kernel)] for kernel in here)]

    def _examples(self, spec: ModelSpec, op: str) -> list[Call]:
        calls: list[Call] = []

        def note(sampler: Sampler, choices: Choices) -> list[str]:
            calls.append(self._record(op, sampler(MetaInputs(spec, self.platform, choices))))
            return [op]

        for samplers in spec.samplers():
            if op in samplers:
                search.explore(functools.partial(note, samplers[op]), set())
        return calls

    def _record(self, op: str, arguments: Mapping[str, Any]) -> Call:
        operation = OPERATIONS[op]
        call: Call = operation.prepare(self.settings.workspace_bytes, **{**operation.defaults, **arguments})
        return call


def _keys(
    calls: Sequence[tuple[Kernel, Call]], device: torch.device, keys_of: Callable[[Kernel, Any], Iterable[Key]]
) -> list[Key]:
    """Return the keys of the calls that their kernels accept, each once."""
    accepted = ((kernel, call) for kernel, call in calls if not _with_requirements_of(device, kernel).refusals(call))
    return list(dict.fromkeys(key for kernel, call in accepted for key in keys_of(kernel, call)))


def _taking_every_call(kernel: Kernel) -> Kernel:
    """Return the kernel as one that is chosen for each call that it accepts."""
    return dataclasses.replace(kernel, preference=Preference.BEST, only_by_name=None)


def _with_requirements_of(device: torch.device | None, kernel: Kernel) -> Kernel:
    """Return the kernel with its `requires` answered for the real device, as sample calls are on the meta device."""
    lacks = kernel.unavailable(device or torch.device("meta"))
    return dataclasses.replace(kernel, requires=lambda _: lacks)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def _progress_bar(title: str, wanted: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that advances a progress bar, which appears on first use. A log gets one line at the end."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def bar() -> Any:
            from rich import console, progress

            columns = title, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
            made = progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False)
            made.add_task(title)
            return stack.enter_context(made)

        yield lambda done, total: bar().update(0, completed=done, total=total) if wanted and total else None
