"""Times kernels on any backend: as replays of a graph where they can be captured, and otherwise as eager calls.

Whatever disturbs a sample, such as another process on the device, makes it longer. So a kernel's time is its least
sample, and the kernels take turns, so that a disturbance cannot hit all the samples of one and spare the others.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hal.kernels import graphs
from hal.kernels.declarations import Kernel, Launch, Platform

CALLS = 8  # the most in one graph, which spreads the cost of a replay
SAMPLE_SECONDS = 0.002  # long enough to hide the sync at its end
EAGER_SECONDS = 0.01  # the host's share of a call this long is small, so it needs no graph
BUDGET_SECONDS = 0.2  # a kernel that has taken this long in two or more samples gets no further one
STEADY = 1.03

clock = time.perf_counter


class Timer:
    """Samples one kernel, rotating over `calls`. The kernel must have run on the first already."""

    def __init__(self, platform: Platform, kernel: Kernel, calls: Sequence[Any]) -> None:
        self.kernel, self._platform, self._calls = kernel, platform, calls
        self._runs: dict[int, Callable[[], None]] = {}  # by their number of calls
        self._samples: list[float] = []  # the seconds of one call
        self._spent = 0.0

    @property
    def nanoseconds(self) -> int:
        return math.ceil(self._least * 1e9)

    @property
    def is_steady(self) -> bool:
        """Whether a second sample is close to the least. If not, the device was disturbed for most of the time."""
        return sum(sample <= STEADY * self._least for sample in self._samples) > 1

    @property
    def _least(self) -> float:
        return min(self._samples, default=math.inf)

    def sample(self) -> None:
        """The least time so far sets the number of calls, so a disturbed sample does not spoil the later ones."""
        if len(self._samples) > 1 and self._spent > BUDGET_SECONDS:
            return
        needed = max(1, math.ceil(SAMPLE_SECONDS / self._least))
        count = min(CALLS, 1 << (needed - 1).bit_length())
        run = self._rotation(1) if self._least > EAGER_SECONDS else self._run_of(count)
        repeats, device = math.ceil(needed / count), self._calls[0].device
        synchronize(device)
        start = clock()
        for _ in range(repeats):
            run()
        synchronize(device)
        self._spent += (seconds := clock() - start)
        self._samples.append(seconds / (repeats * count))

    @functools.cached_property
    def _launches(self) -> list[tuple[Launch, Any]]:
        return [(self.kernel.bind(call), call) for call in self._calls]

    def _run_of(self, count: int) -> Callable[[], None]:
        if count not in self._runs:
            rotate = self._rotation(count)
            self._runs[count] = captured(self._platform, self.kernel, self._calls[0], rotate) or rotate
        return self._runs[count]

    def _rotation(self, count: int) -> Callable[[], None]:
        launches = list(itertools.islice(itertools.cycle(self._launches), count))

        def rotate() -> None:
            for launch, call in launches:
                launch(call)

        return rotate


def captured(platform: Platform, kernel: Kernel, call: Any, step: Callable[[], None]) -> Callable[[], None] | None:
    """Capture `step`, which runs calls like `call`, and return what replays it. None if it cannot be captured."""
    with graphs.recording() as recording, graphs.without_garbage_collection():
        if platform.capture is None or kernel.refusals(call, capturing=True):
            return None
        _, replay = platform.capture(step, call.device)

    def update_and_replay() -> None:
        recording.update(call.batch)
        replay()

    return update_and_replay if kernel.needs_host_lengths and hasattr(call, "batch") else replay


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
