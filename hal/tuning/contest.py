"""Checks and times the kernels on the calls of one signature, and picks a winner for each size."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hal.errors import BackendUnavailable, CompileAfterWarmup, summarize
from hal.kernels.choice import choose
from hal.kernels.declarations import Kernel
from hal.kernels.tuned import Measurements, Size, Timing
from hal.tuning import samples, timing
from hal.tuning.inputs import Step
from hal.tuning.samples import Sample
from hal.tuning.trial import Trial

MARGIN = 1.02  # the default stays unless it is this much slower, so that noise changes no kernel
HOPELESS = 4  # a kernel that is this much slower than the best at each of the extreme sizes is not timed further
EXTREMES = 3  # as `Sample.timed_steps` orders them
ROTATION_BYTES = 256 << 20  # more than any L2 cache, since a model reads each layer's tensors once in a step
# The contract has a score's bits depend on its query and key alone, so these keep one kernel for all sizes.
INVARIANT = ("indexer_scores", "indexer_topk")


class Contest:
    def __init__(self, sample: Sample, kernels: Sequence[Kernel], reference: Kernel, device: torch.device) -> None:
        self._sample, self._kernels, self._reference, self._device = sample, kernels, reference, device
        self._running = list(kernels)
        self._checked: dict[str, set[str]] = {}
        self._failed: dict[str, str] = {}
        self._times: dict[Size, dict[str, int]] = {}
        self._defaults: dict[Size, str | None] = {}

    def run(self, advance: Callable[[float], None]) -> Measurements:
        """`advance` is told each share of the work that has been done."""
        sample, steps = self._sample, self._sample.timed_steps()
        work = len(sample.variants) + len(steps)
        for variant in sample.variants:
            self._check_edges(variant)
            advance(1 / work)
        for count, (size, step) in enumerate(steps.items()):
            if count == EXTREMES:
                self._running = [kernel for kernel in self._running if not self._is_hopeless(kernel)]
            if count < EXTREMES or len(self._running) > 1:
                self._time(size, step)
            advance(1 / work)
        checked = {name: sorted(options) for name, options in self._checked.items() if name not in self._failed}
        return Measurements(sample.op, checked, self._failed, self._timings())

    def _check_edges(self, variant: samples.Variant) -> None:
        trial = Trial(*next(self._sample.calls(variant, self._sample.edge_step(), self._device)), self._reference)
        for kernel in self._accepting(trial.call):
            self._attempt(kernel, trial, functools.partial(self._finding_in_graph, kernel, trial))

    def _finding_in_graph(self, kernel: Kernel, trial: Trial) -> str | None:
        step = functools.partial(kernel.bind(trial.call), trial.call)
        replay = timing.captured(self._sample.platform, kernel, trial.call, step)
        return replay and (finding := trial.finding(replay)) and f"in a graph, {finding}"

    def _time(self, size: Size, step: Step) -> None:
        built = self._sample.calls(self._sample.variants[0], step, self._device)
        arguments, call = next(built)
        trial, times = Trial(arguments, call, self._reference), self._times.setdefault(size, {})
        copies = min(timing.CALLS - 1, ROTATION_BYTES // samples.nbytes(arguments, call))
        calls = [call, *(copy for _, copy in itertools.islice(built, copies))]

        def measure(kernel: Kernel) -> None:
            times[kernel.name] = timing.nanoseconds(self._sample.platform, kernel, calls)

        backend = self._sample.platform.name
        self._defaults[size] = choose(call, backend, self._kernels, name=None, fallback=None, capturing=False).kernel
        for kernel in self._accepting(call):
            self._attempt(kernel, trial, functools.partial(measure, kernel))

    def _accepting(self, call: Any) -> list[Kernel]:
        return [kernel for kernel in self._running if not kernel.refusals(call)]

    def _attempt(self, kernel: Kernel, trial: Trial, then: Callable[[], str | None]) -> None:
        """Check the kernel, and if it is right, call `then`. A kernel that is wrong or raises is out for all sizes."""
        try:
            finding = trial.finding(lambda: kernel.bind(trial.call)(trial.call)) or then()
        except (CompileAfterWarmup, torch.OutOfMemoryError):  # which say nothing about the kernel
            raise
        except Exception as error:
            finding = f"raised {summarize(error)}"
            self._check_device(kernel, finding)
        if finding:
            self._failed[kernel.name] = finding.splitlines()[0]
            self._running.remove(kernel)
        else:
            self._checked.setdefault(kernel.name, set()).update(trial.call.options())

    def _check_device(self, kernel: Kernel, finding: str) -> None:
        """After a fault such as an illegal address, every later kernel of the process would fail too."""
        try:
            timing.synchronize(self._device)
        except RuntimeError as error:
            what = f"{kernel.op} kernel {kernel.name} left {self._device} unusable, and {finding}"
            raise BackendUnavailable(f"{what}\nNothing was stored. To leave it out, name the others.") from error

    def _right(self) -> dict[Size, dict[str, int]]:
        """Return the times of the kernels that have failed at no size."""
        kept = ({n: time for n, time in times.items() if n not in self._failed} for times in self._times.values())
        return {size: times for size, times in zip(self._times, kept, strict=True) if times}

    def _is_hopeless(self, kernel: Kernel) -> bool:
        declined = math.inf if kernel.any_size else 0  # without `any_size`, it may accept other sizes
        slowdowns = (times.get(kernel.name, declined) / min(times.values()) for times in self._right().values())
        return kernel.name not in self._defaults.values() and min(slowdowns, default=0) > HOPELESS

    def _timings(self) -> list[Timing]:
        right = dict(sorted(self._right().items()))
        faster = {size: _faster(times, self._defaults[size]) for size, times in right.items()}
        if self._sample.op in INVARIANT and right:
            everywhere = set.intersection(*map(set, right.values()))
            means = {name: statistics.geometric_mean(times[name] for times in right.values()) for name in everywhere}
            faster = dict.fromkeys(right, _faster(means, self._defaults[min(right)]))
        return [Timing(size, times, self._defaults[size], faster[size]) for size, times in right.items()]


def _faster(times: Mapping[str, float], default: str | None) -> list[str]:
    """Return the kernels that beat the default, the fastest first. If it has no time, all do."""
    bar = times.get(default or "", math.inf) / MARGIN
    return sorted((name for name in sorted(times) if times[name] < bar), key=times.__getitem__)
