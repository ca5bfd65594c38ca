"""ACL Graph, and the launches in it that take their lengths from the host.

A graph freezes a launch's host arguments. So each such launch is captured as a task group, behind an event. Before a
replay it is made again with the new lengths, as an update of that group, and its event is set.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import hal
from hal_npu import platform

Lengths = Callable[[hal.Batch], Mapping[str, Any]]
"""From a batch to those of a launch's arguments that follow its host lists."""


def capture(step: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    """`Backend.capture`."""
    npu = platform.npu()
    with npu.device(device):
        stream, graph = npu.Stream(), npu.NPUGraph()
        stream.wait_stream(npu.current_stream())
        with npu.stream(stream):
            step()  # builds the mask, and loads the kernels
        with npu.stream(stream), npu.graph(graph, stream=stream):  # the outer one survives a failed capture
            result = step()
    return result, graph.replay


class _Task(NamedTuple):
    launch: Callable[..., object]
    lengths: Lengths
    batch: hal.Batch
    group: Any
    event: Any


class Tasks:
    """Those of one recording."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = platform.npu().Stream(device)
        self._tasks: list[_Task] = []
        self._checks: list[tuple[Lengths, hal.Batch]] = []
        self._workspaces: dict[Any, torch.Tensor] = {}

    def workspace(self, fresh: torch.Tensor) -> torch.Tensor:
        """One that is as large as `fresh`. A stream's launches share it, and the first takes that of the warmup."""
        stream = platform.npu().current_stream()
        held = self._workspaces[stream] if stream in self._workspaces else spare_workspaces.pop(self._device, fresh)
        self._workspaces[stream] = max(held, fresh, key=torch.numel)
        return self._workspaces[stream]

    def add(self, launch: Callable[..., object], lengths: Lengths, batch: hal.Batch) -> None:
        npu, arguments = platform.npu(), lengths(batch)
        stream, event = npu.current_stream(), npu.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        npu.graph_task_group_begin(stream)
        try:
            launch(**arguments)
        finally:
            group = npu.graph_task_group_end(stream)
        self._tasks.append(_Task(launch, lengths, batch, group, event))

    def check(self, lengths: Lengths, batch: hal.Batch) -> None:
        """For a launch that reads its lengths on the device, but cannot take those that `lengths` refuses."""
        self._checks.append((lengths, batch))

    def update(self, batch: hal.Batch) -> None:
        """A graph may have several batches. Each takes from `batch` the host lists of the tensors that they share."""
        npu, captured = platform.npu(), [task.batch for task in self._tasks] + [own for _, own in self._checks]
        is_known = any(_same(batch.kv_lens, own.kv_lens) for own in captured)
        if not is_known and any(_same(_homes(batch), _homes(own)) for own in captured):
            raise hal.InvalidInput("batch must hold the kv_lens tensor that was captured: change it with update_")
        for lengths, own in self._checks:
            lengths(_follow(own, batch))
        arguments = [task.lengths(_follow(task.batch, batch)) for task in self._tasks]  # so a bad batch changes no task
        if not self._tasks:
            return
        npu.current_stream(self._device).synchronize()  # the last replay must be over
        with torch.inference_mode(), npu.device(self._device), npu.stream(self._stream):
            for task, new in zip(self._tasks, arguments, strict=True):
                npu.graph_task_update_begin(self._stream, task.group)
                try:
                    task.launch(**new)
                finally:
                    npu.graph_task_update_end(self._stream)
                task.event.record(self._stream)


def _homes(batch: hal.Batch) -> torch.Tensor | None:
    return batch.kv_starts if batch.page_table is None else batch.page_table


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is not None and other is not None and one.data_ptr() == other.data_ptr()


def _follow(captured: hal.Batch, new: hal.Batch) -> hal.Batch:
    batch = copy.copy(captured)
    if _same(captured.kv_lens, new.kv_lens):
        batch.host_kv_lens = new.host_kv_lens
    if _same(captured.q_starts, new.q_starts):
        batch.host_q_lens = new.host_q_lens
    if _same(captured.kv_starts, new.kv_starts):
        batch.host_kv_starts = new.host_kv_starts
    return batch


spare_workspaces: dict[torch.device, torch.Tensor] = {}
_tasks: weakref.WeakKeyDictionary[hal.Recording, Tasks] = weakref.WeakKeyDictionary()


def tasks(device: torch.device) -> Tasks:
    """Those of the current recording. Without one, hal has declined for the kernel."""
    recording = hal.Recording.current()
    assert recording is not None
    if recording not in _tasks:
        _tasks[recording] = Tasks(device)
        recording.on_update(_tasks[recording].update)
    return _tasks[recording]
