"""Capturing calls in a graph, and keeping them right when it is replayed with new lengths.

Most kernels read lengths on the device and need nothing. One that takes them from the host would replay stale ones, so
during a recording it leaves a function that hands it the new ones.
"""

import contextlib
import contextvars
import dataclasses
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves

from hal.batch import Batch
from hal.errors import InvalidInput
from hal.host_lengths import Limits
from hal.validation import check_instance

Capture = Callable[[Callable[[], Any], torch.device], tuple[Any, Callable[[], None]]]
"""Records a function's work on a device. Returns the function's result, and what replays the work into that result."""

_current: contextvars.ContextVar["Recording | None"] = contextvars.ContextVar("hal.recording", default=None)


class Replayable(Protocol):
    """A captured graph, such as a `torch.cuda.CUDAGraph` or a `torch.npu.NPUGraph`."""

    def replay(self) -> object: ...


class Recording:
    """What the calls in one graph need before each replay. Get one from `Backend.recording`."""

    def __init__(self) -> None:
        self._updates: list[Callable[[Batch], None]] = []
        self._limits: dict[Batch, set[Limits]] = {}
        self._same_lengths: set[tuple[Batch, Batch, str]] = set()  # the arguments of `Batch.check_same_lengths`

    @staticmethod
    def current() -> "Recording | None":
        """For kernels: the recording that this thread is in."""
        return _current.get()

    def on_update(self, update: Callable[[Batch], None]) -> None:
        """For kernels: have `update` called with the batch before each replay."""
        self._updates.append(update)

    def replay(self, graph: Replayable, batch: Batch) -> None:
        """Replay the graph that was captured in this recording, with the lengths that `batch` holds now."""
        if not callable(getattr(graph, "replay", None)):
            raise InvalidInput(f"graph must have a replay method, got {type(graph).__name__}")
        self.update(batch)
        graph.replay()

    def update(self, batch: Batch) -> None:
        """The first half of `replay`, for an engine that cannot hand over its graph. Exactly one replay must follow."""
        check_instance("batch", batch, Batch)
        if self._updates and (written := batch.stale_tensors()):
            raise InvalidInput(
                f"this graph needs the batch's lengths on the host, which are stale after a write to {written[0]}: "
                "change them with Batch.update_"
            )
        batch.check_unchanged()
        for limits in self._limits_on(batch):
            batch.check_limits(limits)
        for first, second, name in self._same_lengths:
            first.check_unchanged()
            second.check_unchanged()
            first.check_same_lengths(second, name)
        for update in self._updates:
            update(batch)

    def _limits_on(self, batch: Batch) -> set[Limits]:
        """Return the limits of the captured calls that read `batch`'s lengths, through whichever `Batch` object."""
        address = batch.kv_lens.data_ptr(), len(batch)
        same = (limits for own, limits in self._limits.items() if (own.kv_lens.data_ptr(), len(own)) == address)
        return set().union(*same)

    def _rely_on(self, batch: Batch, limits: set[Limits]) -> None:
        if batch not in self._limits:
            self._limits[batch] = set()
            batch.hold_to(self._limits[batch])
        self._limits[batch] |= limits


def note_limits(batch: Batch, limits: Limits, is_capturing: Callable[[], bool]) -> None:
    """If a graph is capturing a call with these limits, have `batch.update_` keep to them."""
    if (recorded := _current.get()) is not None:
        recorded._rely_on(batch.original, {limits})
    elif is_capturing():
        batch.original.lasting_limits.add(limits)


def note_same_lengths(batch: Batch, other: Batch, name: str) -> None:
    """If a recording has a call with two batches, have each replay check that both got the new lengths."""
    if (recorded := _current.get()) is not None:
        recorded._same_lengths.add((batch.original, other.original, name))


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    token = _current.set(recorded := Recording())
    try:
        yield recorded
    finally:
        _current.reset(token)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Put this around a capture. The collector could free another graph, and a capture forbids those driver calls."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    """A captured step. Get one from `Backend.capture`."""

    def __init__(self, function: Callable[..., Any], batch: Batch, capture: Capture | None) -> None:
        check_instance("batch", batch, Batch)
        if not callable(function):
            raise InvalidInput(f"function must be callable, got {type(function).__name__}")
        step = (lambda: function(batch)) if _needs_argument(function) else function
        self._batch, self._step = batch, step  # the step keeps alive the tensors that the graph points at
        with recording() as self._recording:
            self.result, self._replay = _captured(step, batch.device, capture) if capture else _eagerly(step)
        # The step may have made a `Batch` of its own on the same tensors, as a compiled function's operators do.
        self._recording._rely_on(batch, self._recording._limits_on(batch))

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


def _captured(step: Callable[[], Any], device: torch.device, capture: Capture) -> tuple[Any, Callable[[], None]]:
    """A capture computes nothing, so its result gets the values of the eager run before it.

    A first replay would do too, but would advance a recurrent state twice.
    """
    results = []

    def keeping_result() -> Any:
        results.append(step())
        if len(results) == 1:  # the eager run may compile, which leaves much garbage, so the pause begins after it
            stack.enter_context(without_garbage_collection())
        return results[-1]

    with contextlib.ExitStack() as stack:
        result, replay = capture(keeping_result, device)
    if len(results) > 1:
        _copy(result, results[-2])
        torch.get_device_module(device).synchronize(device)  # the eager result's memory belongs to another stream
    results.clear()
    return result, replay


def _eagerly(step: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    """Stand in for a capture on a device without graphs: a replay calls the step again."""
    result = step()
    return result, lambda: _copy(result, step())


def _copy(result: Any, fresh: Any) -> None:
    with torch.inference_mode():
        for kept, new in zip(_tensors(result), _tensors(fresh), strict=True):
            if kept.data_ptr() != new.data_ptr():
                # Along an expanded axis, all elements are one, and `copy_` refuses to write them all.
                once = tuple(slice(None if stride else 1) for stride in kept.stride())
                kept[once].copy_(new[once])


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in any nest of lists, tuples, dicts and dataclasses."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
