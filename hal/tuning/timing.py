"""Times a kernel on any backend: as replays of a graph where it can be captured, and otherwise as eager calls."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hal.kernels import graphs
from hal.kernels.declarations import Kernel, Platform

CALLS = 8  # in one graph, which spreads the cost of a replay
SAMPLES = 7
SAMPLE_SECONDS = 0.002  # long enough to hide the sync at its end
BUDGET_SECONDS = 0.05

clock = time.perf_counter


def nanoseconds(platform: Platform, kernel: Kernel, calls: Sequence[Any]) -> int:
    """Return the median time of a call, rotating over `calls`. The kernel must have run on the first already."""
    device, launches = calls[0].device, [(kernel.bind(call), call) for call in calls]

    def seconds(run: Callable[[], object], repeats: int = 1) -> float:
        synchronize(device)
        start = clock()
        for _ in range(repeats):
            run()
        synchronize(device)
        return (clock() - start) / repeats

    def rotate(count: int = CALLS) -> None:
        for launch, call in itertools.islice(itertools.cycle(launches), count):
            launch(call)

    if (once := seconds(lambda: rotate(1))) * CALLS > BUDGET_SECONDS:  # the host's share of such a call is small
        samples = [once, *(seconds(lambda: rotate(1)) for _ in range(min(SAMPLES, int(BUDGET_SECONDS / once))))]
        return math.ceil(statistics.median(samples) * 1e9)
    run = captured(platform, kernel, calls[0], rotate) or rotate
    repeats = math.ceil(SAMPLE_SECONDS / seconds(run))
    return math.ceil(statistics.median(seconds(run, repeats) for _ in range(SAMPLES)) / CALLS * 1e9)


def captured(platform: Platform, kernel: Kernel, call: Any, step: Callable[[], None]) -> Callable[[], None] | None:
    """Capture `step`, which runs calls like `call`, and return what replays it. None if it cannot be captured."""
    with graphs.recording() as recording:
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
