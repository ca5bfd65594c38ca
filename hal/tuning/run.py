"""Tunes one backend for one model."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch

from hal.errors import BackendUnavailable, InvalidInput, Unsupported
from hal.kernels.declarations import Kernel, Platform
from hal.kernels.settings import Settings
from hal.kernels.tuned import Measurements
from hal.model.spec import ModelSpec
from hal.tuning import samples
from hal.tuning.contest import Contest
from hal.tuning.report import TuneReport
from hal.tuning.store import Store
from hal.validation import check_instance
from hal.warmup import watch
from hal.warmup.run import WarmupRunner


@dataclasses.dataclass(frozen=True)
class Tuner:
    platform: Platform
    kernels: Sequence[Kernel]
    reference: Mapping[str, Kernel]  # by operation
    settings: Settings
    store: Store

    def run(
        self, spec: ModelSpec, device: torch.device, names: Collection[str] | None, warmup: WarmupRunner, progress: bool
    ) -> TuneReport:
        check_instance("spec", spec, ModelSpec)
        self._check_names(names)
        start = time.perf_counter()
        calls = samples.of_model(spec, self.platform, self.settings.workspace_bytes)
        used = [kernel for kernel in self.kernels if any(sample.op == kernel.op for sample in calls)]
        reasons = [(kernel, _reasons_to_skip(kernel, device, names)) for kernel in used]
        skipped = {f"{kernel.op} {kernel.name}": "; ".join(why) for kernel, why in reasons if why}
        tried = [kernel for kernel, why in reasons if not why]
        ops = {kernel.op for kernel in tried if kernel is not self.reference[kernel.op]}
        if not ops:
            lines = [f"backend {self.platform.name} has only the reference's kernels to try for this model"]
            raise Unsupported("\n".join([*lines, *(f"  {kernel}: {why}" for kernel, why in skipped.items())]))
        self.store.check_writable(device)
        calls = [sample for sample in calls if sample.op in ops]
        with watch.warming(self.platform.name, None):
            _compile_ahead(warmup, spec, calls, tried, device, progress)
            measured = self._measure(calls, tried, device, progress)
        path, name = self.store.add(device, measured), self.platform.device_name(device)
        return TuneReport(
            self.platform.name, name, spec.model_type, measured, skipped, path, time.perf_counter() - start
        )

    def _measure(
        self, calls: Sequence[samples.Sample], kernels: Sequence[Kernel], device: torch.device, progress: bool
    ) -> dict[str, Measurements]:
        measured = {}
        with torch.no_grad(), _progress_bar(len(calls), progress) as advance:
            for sample in calls:
                rivals = [kernel for kernel in kernels if kernel.op == sample.op]
                contest = Contest(sample, rivals, self.reference[sample.op], device)
                try:
                    measured[sample.signature] = contest.run(functools.partial(advance, sample.op))
                except torch.OutOfMemoryError as error:
                    advice = "tune before the model is loaded, or with a lower max_batch, max_tokens or max_context"
                    raise BackendUnavailable(f"{device} has no room for {sample.signature}: {advice}") from error
        return measured

    def _check_names(self, names: Collection[str] | None) -> None:
        known = sorted({kernel.name for kernel in self.kernels})
        is_list = isinstance(names, Collection) and not isinstance(names, str)
        if names is not None and not (is_list and all(name in known for name in names)):
            raise InvalidInput(f"kernels must list some of {known} on {self.platform.name}, got {names!r}")


def _compile_ahead(
    warmup: WarmupRunner,
    spec: ModelSpec,
    calls: Sequence[samples.Sample],
    kernels: Sequence[Kernel],
    device: torch.device,
    progress: bool,
) -> None:
    """Have the plugins compile on all cores. Compiling each kernel on its first call would take most of the time."""
    pairs = [
        (kernel, call) for sample in calls for call in sample.on_meta() for kernel in kernels if kernel.op == call.op
    ]
    with contextlib.suppress(Exception):  # the kernel's first call raises it again, and is reported as failed
        warmup.prepare(spec, device, pairs, progress)


def _reasons_to_skip(kernel: Kernel, device: torch.device, names: Collection[str] | None) -> list[str]:
    """A kernel that can run without tuning is always tried, as the others must beat it."""
    if reasons := kernel.unavailable(device):
        return reasons
    if not kernel.not_automatic(device):
        return []
    if names is not None:
        return [] if kernel.name in names else ["was not named"]
    return [*slow, "name it to try it"] if (slow := kernel.slow_to_start()) else []


@contextlib.contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Callable[[str, float], None]]:
    """Yield a function that takes the current operation, and how much of `total` has just been done."""
    from rich import console, progress

    columns = (
        "Tuning {task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    stderr = console.Console(stderr=True)
    with progress.Progress(*columns, console=stderr, redirect_stdout=False, disable=not (wanted and total)) as bar:
        task = bar.add_task("", total=total)
        yield lambda op, share: bar.update(task, advance=share, description=op)
