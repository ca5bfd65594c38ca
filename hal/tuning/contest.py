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
from hal.kernels.tuned import Measurements, Size, Timing, bucket, size_of
from hal.tuning import grid, samples, timing
from hal.tuning.grid import Point
from hal.tuning.samples import Sample
from hal.tuning.trial import Trial

MARGIN = 1.02  # the default stays unless it is this much slower, so that noise changes no kernel
HOPELESS = 4  # a kernel that is this much slower than the best at each of the extreme sizes is not timed further
SLOW_SECONDS = 1  # above this, noise is small enough that one run of the reference can rule it out at that size
EXTREMES = 3  # as `Sample.points` orders them
REFINEMENTS = 64  # the most sizes that are added to the coarse grid
ROUNDS = 4  # of samples, before the kernels are ranked
CONFIRMATIONS = 3  # the most times that those rounds are repeated
ROTATION_BYTES = 256 << 20  # more than any L2 cache, since a model reads each layer's tensors once in a step
# The contract has a score's bits depend on its query and key alone, so these get one winner for all sizes.
INVARIANT = ("indexer_scores", "indexer_topk")


class Contest:
    def __init__(self, sample: Sample, kernels: Sequence[Kernel], reference: Kernel, device: torch.device) -> None:
        self._sample, self._kernels, self._reference, self._device = sample, kernels, reference, device
        self._running = list(kernels)
        self._checked: dict[str, set[str]] = {}
        self._failed: dict[str, str] = {}
        self._times: dict[Size, dict[str, int]] = {}
        self._defaults: dict[Size, str | None] = {}
        self._sizes: dict[Point, Size] = {}

    def run(self, advance: Callable[[float], None]) -> Measurements:
        """`advance` is told each share of the work that has been done."""
        sample, points = self._sample, self._sample.points()
        work = len(sample.variants) + len(points) + 1
        for variant in sample.variants:
            self._check_edges(variant)
            advance(1 / work)
        for count, point in enumerate(points):
            if count == EXTREMES:
                self._running = [kernel for kernel in self._running if not self._is_hopeless(kernel)]
            if count < EXTREMES or len(self._running) > 1:
                self._time(point)
            advance(1 / work)
        if sample.op not in INVARIANT:
            self._refine()
        advance(1 / work)
        checked = {name: sorted(options) for name, options in self._checked.items() if name not in self._failed}
        return Measurements(sample.op, checked, self._failed, self._timings())

    def _check_edges(self, variant: samples.Variant) -> None:
        trial = Trial(*next(self._sample.calls(variant, self._sample.edge_step(), self._device)), self._reference)
        for kernel in self._accepting(trial.call):
            if self._check(kernel, trial):
                self._attempt(kernel, functools.partial(self._finding_in_graph, kernel, trial))

    def _finding_in_graph(self, kernel: Kernel, trial: Trial) -> str | None:
        step = functools.partial(kernel.bind(trial.call), trial.call)
        replay = timing.captured(self._sample.platform, kernel, trial.call, step)
        return replay and (finding := trial.finding(replay)) and f"in a graph, {finding}"

    def _time(self, point: Point) -> None:
        platform = self._sample.platform
        built = self._sample.calls(self._sample.variants[0], point.step(self._sample.spec), self._device)
        arguments, call = next(built)
        trial, size = Trial(arguments, call, self._reference), Size(*size_of(call))
        copies = min(timing.CALLS - 1, ROTATION_BYTES // samples.nbytes(arguments, call))
        calls = [call, *(copy for _, copy in itertools.islice(built, copies))]
        default = choose(call, platform.name, self._kernels, name=None, fallback=None, capturing=False).kernel
        self._sizes[point], self._defaults[size] = size, default
        self._times[size] = self._check_and_race(trial, calls, default)

    def _check_and_race(self, trial: Trial, calls: Sequence[Any], default: str | None) -> dict[str, int]:
        """Return the times of the kernels that are right.

        The reference has already run once, for the expected results. If that run was slow and far behind the fastest
        kernel, its time is used and the reference is not run again.
        """

        def timers_of(kernels: Sequence[Kernel]) -> list[timing.Timer]:
            right = [kernel for kernel in kernels if self._check(kernel, trial)]
            return [timing.Timer(self._sample.platform, kernel, calls) for kernel in right]

        kernels, name = self._accepting(trial.call), self._reference.name
        slow = [kernel for kernel in kernels if kernel.name == name and trial.reference_seconds > SLOW_SECONDS]
        timers = timers_of([kernel for kernel in kernels if kernel not in slow])
        times, nanoseconds = self._race(timers, default), math.ceil(trial.reference_seconds * 1e9)
        if not slow:
            return times
        if nanoseconds > HOPELESS * min(times.values(), default=math.inf):
            return times | {name: nanoseconds}
        return self._race(timers + timers_of(slow), default)

    def _race(self, timers: Sequence[timing.Timer], default: str | None) -> dict[str, int]:
        """Sample the kernels in turns. More rounds follow a change of the winner, or a disturbance."""
        winner = default
        for _ in range(1 + CONFIRMATIONS):
            for _, timer in itertools.product(range(ROUNDS), timers):
                if timer.kernel in self._running:
                    self._attempt(timer.kernel, timer.sample)
            timers = [timer for timer in timers if timer.kernel in self._running]
            times = {timer.kernel.name: timer.nanoseconds for timer in timers}
            previous, winner = winner, _winner(times, default)
            if winner == previous and all(timer.is_steady for timer in timers):
                break
        return times

    def _refine(self) -> None:
        """Time sizes between neighbours with different winners, first where the wrong one would lose the most."""
        tried: set[Point] = set()
        for _ in range(REFINEMENTS):
            losses = {mid: self._loss(low, high) for low, high, mid in grid.gaps(self._sizes) if mid not in tried}
            if max(losses.values(), default=0) <= MARGIN:
                return
            tried.add(point := max(losses, key=losses.__getitem__))
            if (size := self._sample.size_at(point)) is None:
                continue
            if same := [timed for timed in self._times if bucket(*timed) == bucket(*size)]:
                self._sizes[point] = same[0]
            else:
                self._time(point)

    def _loss(self, *ends: Point) -> float:
        """Return how much slower the winner at one end is at the other, in an eager call or in a graph."""
        right, losses = self._right(), [1.0]
        for names in ({k.name for k in self._kernels}, {k.name for k in self._kernels if k.graph_safe}):
            sides = [{n: t for n, t in right.get(self._sizes[end], {}).items() if n in names} for end in ends]
            if all(sides):
                for here, there in itertools.permutations(sides):
                    losses.append(there.get(min(here, key=here.__getitem__), math.inf) / min(there.values()))
        return max(losses)

    def _accepting(self, call: Any) -> list[Kernel]:
        return [kernel for kernel in self._running if not kernel.refusals(call)]

    def _check(self, kernel: Kernel, trial: Trial) -> bool:
        is_right = self._attempt(kernel, lambda: trial.finding(lambda: kernel.bind(trial.call)(trial.call)))
        if is_right:
            self._checked.setdefault(kernel.name, set()).update(trial.call.options())
        return is_right

    def _attempt(self, kernel: Kernel, action: Callable[[], str | None]) -> bool:
        """Return whether `action` went well. If it raises or returns a finding, the kernel is out for all sizes."""
        try:
            finding = action()
        except (CompileAfterWarmup, torch.OutOfMemoryError):  # which say nothing about the kernel
            raise
        except Exception as error:
            finding = f"raised {summarize(error)}"
            self._check_device(kernel, finding)
        if finding:
            self._failed[kernel.name] = finding.splitlines()[0]
            self._running.remove(kernel)
        return not finding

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
        was_timed = any(kernel.name in times for times in self._times.values())
        may_accept_other_sizes = not kernel.any_size or (kernel.max_keys and was_timed)
        declined = 0 if may_accept_other_sizes else math.inf
        slowdowns = (times.get(kernel.name, declined) / min(times.values()) for times in self._right().values())
        return kernel.name not in self._defaults.values() and min(slowdowns, default=0) > HOPELESS

    def _timings(self) -> list[Timing]:
        right = dict(sorted(self._right().items()))
        faster = {size: _faster(times, self._defaults[size]) for size, times in right.items()}
        if self._sample.op in INVARIANT and right:
            everywhere = set.intersection(*map(set, right.values()))
            means = {name: statistics.geometric_mean(times[name] for times in right.values()) for name in everywhere}
            # The default may change with the size, among kernels that give the same bits.
            defaults = (times.get(self._defaults[size] or "", math.inf) for size, times in right.items())
            faster = dict.fromkeys(right, _beating(means, statistics.geometric_mean(defaults)))
        return [Timing(size, times, self._defaults[size], faster[size]) for size, times in right.items()]


def _winner(times: Mapping[str, float], default: str | None) -> str | None:
    return next(iter(_faster(times, default)), default)


def _faster(times: Mapping[str, float], default: str | None) -> list[str]:
    """Return the kernels that beat the default, the fastest first. If it has no time, all do."""
    return _beating(times, times.get(default or "", math.inf))


def _beating(times: Mapping[str, float], bar: float) -> list[str]:
    return sorted((name for name in sorted(times) if times[name] < bar / MARGIN), key=times.__getitem__)
