"""What the clauses need from a device beyond plain torch. A clause that a device cannot support is not run."""

import contextlib
import itertools
from collections.abc import Callable
from typing import TypeAlias

import torch

from hal_conformance.outcome import NotRun

Stream: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]
"""Makes a stream the current one, for the length of a `with` block."""


class Device:
    """A device without streams or graphs."""

    def __init__(self, where: torch.device) -> None:
        self.where = where

    def synchronize(self) -> None:
        """Wait for every stream. Raises if a kernel has left the device unusable."""

    def new_stream(self) -> Stream:
        raise self._lacks("streams")

    def stall(self, milliseconds: int) -> Callable[[], bool]:
        """Keep the current stream busy for about that long. The result tells whether it still is."""
        raise self._lacks("streams")

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record `work` in a graph. The result replays it."""
        raise self._lacks("graphs")

    def sibling(self) -> "Device":
        """A device of the same kind that is not the current one."""
        raise NotRun("needs a second device")

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory that `work` holds at once, of what torch allocates."""
        raise self._lacks("memory statistics")

    def release(self) -> None:
        """Give back the memory that a large case has left cached, which other processes may need."""

    def _lacks(self, feature: str) -> NotRun:
        return NotRun(f"no {feature} on {self.where.type}")


class Cpu(Device):
    def peak_bytes(self, work: Callable[[], object]) -> int:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            work()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = [event.nbytes() for event in events if event.name() == "[memory]"]
        return max(itertools.accumulate(changes, initial=0))


class Cuda(Device):
    CYCLES_PER_MILLISECOND = 2_000_000

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)

    def new_stream(self) -> Stream:
        stream = torch.cuda.Stream(self.where)
        return lambda: torch.cuda.stream(stream)

    def stall(self, milliseconds: int) -> Callable[[], bool]:
        torch.cuda._sleep(milliseconds * self.CYCLES_PER_MILLISECOND)
        over = torch.cuda.current_stream().record_event()
        return lambda: not over.query()

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.where)
        # The outer context restores the stream, which `graph` does not do after a failed capture.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
            work()
        return graph.replay

    def sibling(self) -> Device:
        if torch.cuda.device_count() < 2:
            return super().sibling()
        return Cuda(torch.device("cuda", (torch.cuda.current_device() + 1) % torch.cuda.device_count()))

    def peak_bytes(self, work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats(self.where)
        before = torch.cuda.memory_stats(self.where)["requested_bytes.all.current"]
        work()
        return int(torch.cuda.memory_stats(self.where)["requested_bytes.all.peak"] - before)

    def release(self) -> None:
        if torch.cuda.memory_reserved(self.where) > 2 << 30:
            with contextlib.suppress(RuntimeError):  # a kernel may have left the device unusable
                torch.cuda.empty_cache()


def device_for(where: torch.device) -> Device:
    return {"cpu": Cpu, "cuda": Cuda}.get(where.type, Device)(where)
