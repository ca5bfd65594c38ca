"""Runs a call through one of FlashInfer's wrappers, which plan on the host from the batch's lengths.

The layers of a step share one plan. Each plan gets a new wrapper: planning again in the same one would have to wait
until the device has copied the last plan from pinned memory. A graph would replay a stale plan, so none is captured.

Neither kernel offers the LSE. FlashInfer sums the probabilities after rounding them, which puts it off by about 1e-3.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from hal_cuda.common.sequences import batch_sizes
from hal_cuda.compile.binding import Planner
from hal_cuda.wrappers.declaring import SPLIT_BYTES
from hal_cuda.wrappers.guard import Guard, Planned

KEPT_PLANS = 4  # for the kinds of layer in a step


class Lengths(NamedTuple):
    """int32 tensors on the CPU."""

    q_starts: torch.Tensor
    page_starts: torch.Tensor
    kv_lens: torch.Tensor


class Layer(Protocol):
    """All that a plan depends on beside the lengths. Equal ones share a plan."""

    def plan(self, workspace: torch.Tensor, lengths: Lengths, staged: Planned) -> Any:
        """Return a planned wrapper that reads its pages from `staged.pages`, which are written later."""

    def run(self, wrapper: Any, call: Any, rows: slice) -> None:
        """Attend for these rows of the call, into `call.out`."""


class _Plan(NamedTuple):
    key: object
    wrapper: Any
    staged: Planned
    copied: Any  # the event after which its pinned memory may be freed


_plans: collections.deque[_Plan] = collections.deque()
_lock = threading.Lock()  # the calls on one stream share their staged pages and their workspace


def planner(first: Any, layer: Layer) -> Planner[Any]:
    guard = Guard(first, Planned)

    def plan(call: Any) -> Callable[[Any], None]:
        tokens, count = len(call.out), len(call.batch)
        sizes = batch_sizes(call)._asdict() | {"per_token": False}
        guarded = guard.plan(count, sizes)

        def run(call: Any) -> None:
            q_lens = call.batch.host_q_lens or (tokens // count,) * count
            with _lock, torch.cuda.device_of(call.out), torch.inference_mode():
                planned, rows = _find_plan(layer, call, q_lens), slice(sum(q_lens))

                def attend() -> None:
                    if planned.wrapper is not None:
                        layer.run(planned.wrapper, call, rows)

                guarded(call, planned.staged, attend)

        return run

    return plan


def _find_plan(layer: Layer, call: Any, q_lens: Sequence[int]) -> _Plan:
    device, kv_lens, runtime = call.device, call.batch.host_kv_lens, torch.get_device_module(call.device)
    stream = runtime.current_stream(device)
    key = type(layer), layer, device, stream, q_lens, kv_lens
    if found := [plan for plan in _plans if plan.key == key]:
        return found[0]
    while len(_plans) >= KEPT_PLANS and _plans[0].copied.query():
        _plans.popleft()
    page_starts = [0, *itertools.accumulate(-(-keys // call.cache.page_size) for keys in kv_lens)]
    lists = [0, *itertools.accumulate(q_lens)], page_starts, kv_lens
    lengths = Lengths._make(torch.tensor(values, dtype=torch.int32, device="cpu") for values in lists)
    staged = Planned(
        marks=torch.empty(len(kv_lens), dtype=torch.int32, device=device),
        pages=torch.empty(max(page_starts[-1], 1), dtype=torch.int32, device=device),
        **{name: values.to(device, non_blocking=True, copy=True) for name, values in lengths._asdict().items()},
    )
    wrapper = layer.plan(_workspace(device, stream), lengths, staged) if any(q_lens) and any(kv_lens) else None
    _plans.append(plan := _Plan(key, wrapper, staged, runtime.Event()))
    plan.copied.record()
    return plan


@functools.lru_cache(KEPT_PLANS)  # so that the workspace of a stream that has ended is freed
def _workspace(device: torch.device, stream: object) -> torch.Tensor:
    return torch.empty(SPLIT_BYTES, dtype=torch.uint8, device=device)
