"""Capturing calls in a graph, and keeping them right when it is replayed with new lengths.

Most kernels read lengths on the device and need nothing. One that takes them from the host would replay stale ones, so
during a recording it leaves a function that hands it the new ones.
"""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hal.batch import Batch
from hal.errors import InvalidInput
from hal.ops.arguments import check_instance

Capture = Callable[[Callable[[], Any], torch.device], tuple[Any, Callable[[], None]]]
"""Records a function's work on a device. Returns the function's result, and what replays the work into that result."""

_current: contextvars.ContextVar["Recording | None"] = contextvars.ContextVar("hal.recording", default=None)


class Recording:
    """What the calls in one graph need before each replay. Get one from `Backend.recording`."""

    def __init__(self) -> None:
        self._updates: list[Callable[[Batch], None]] = []

    @staticmethod
    def current() -> "Recording | None":
        """For kernels: the recording that this thread is in."""
        return _current.get()

    def on_update(self, update: Callable[[Batch], None]) -> None:
        """For kernels: have `update` called with the batch before each replay."""
        self._updates.append(update)

    def update(self, batch: Batch) -> None:
        """Call this before each replay, once `batch` holds the new lengths."""
        check_instance("batch", batch, Batch)
        for update in self._updates:
            update(batch)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    token = _current.set(recorded := Recording())
    try:
        yield recorded
    finally:
        _current.reset(token)


class Graph:
    """A captured step. Get one from `Backend.capture`."""

    def __init__(self, function: Callable[..., Any], batch: Batch, capture: Capture | None) -> None:
        check_instance("batch", batch, Batch)
        if not callable(function):
            raise InvalidInput(f"function must be callable, got {type(function).__name__}")
        step = (lambda: function(batch)) if _needs_argument(function) else function
        self._batch, self._step = batch, step  # the step keeps alive the tensors that the graph points at
        with recording() as self._recording:
            self.result, self._replay = (capture or _eagerly)(step, batch.device)

    def replay(self) -> Any:
        """Run the step on what its tensors hold now. Returns `result`, whose tensors are the same ones every time."""
        self._recording.update(self._batch)
        self._replay()
        return self.result


def _needs_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _eagerly(step: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    """Where there are no graphs, a replay is a new call."""
    result = step()

    def replay() -> None:
        fresh = step()
        with torch.inference_mode():
            for kept, new in zip(_tensors(result), _tensors(fresh), strict=True):
                if kept is not new:
                    kept.copy_(new)

    return result, replay


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    """Those in any nest of lists, tuples, dicts and dataclasses."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
