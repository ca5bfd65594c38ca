"""Choosing a kernel for a call and running it, with two caches in front of the choice.

A repeated call finds its launcher by its dispatch key: the shapes, strides and options of its arguments. That happens
in the method that `hal.ops.declare` generates, and skips this module. A call with new sizes is validated again. It
keeps the kernel and the planner of earlier calls with its layout, if the kernels are declared `any_size`. Where
`hal tune`, a `preference` or a `max_keys` divides a layout's sizes among kernels, the layout has a planner for each.
"""

import bisect
import collections
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from hal import checking, plugins
from hal.autograd import GradientGuard
from hal.compile import operators
from hal.errors import InvalidInput, Unsupported
from hal.kernels import graphs
from hal.kernels.choice import Explanation, choose, rank
from hal.kernels.declarations import Kernel, Launch, Platform
from hal.kernels.settings import Settings
from hal.kernels.tuned import UNTUNED, Bucket, Measurements, bucket, size_of
from hal.model.spec import ModelSpec
from hal.ops import Call, Context, Operation
from hal.ops.overlap import OverlapGuard
from hal.tuning.report import TuneReport
from hal.tuning.run import Tuner
from hal.tuning.store import Store
from hal.validation import is_tracing, layout_of
from hal.warmup import watch
from hal.warmup.run import WarmupRunner

logger = logging.getLogger("hal")
is_checking = checking.active.get

CACHE_SIZE = 4096  # prefill brings new shapes for as long as a server runs, so the least recently used entries go
PLAIN = {type(None), bool, int, float}  # an argument of these types is its own layout


class Bound(NamedTuple):
    """A kernel, and what the calls of one layout share."""

    kernel: Kernel
    plan: Callable[[Call], Launch]
    gradients: GradientGuard
    overlap: OverlapGuard | None  # None unless the calls pass `out`
    plan_for_graphs: Callable[[Call], Launch] | None  # that of the kernel which takes this one's place in a capture


class Slot:
    """An entry of either cache. It is empty until a call has succeeded."""

    launch: Launch | None = None
    bound: Bound | None = None
    # Takes the place of `bound` in a layout whose kernel depends on the sizes.
    by_size: "Callable[[Call], Slot] | None" = None


def _new_cache() -> "functools._lru_cache_wrapper[Slot]":
    """Return a function from the parts of a key to its slot."""

    def new_slot(*key: Hashable) -> Slot:
        return Slot()

    return functools.lru_cache(CACHE_SIZE)(new_slot)


class Dispatcher:
    """Chooses among one backend's kernels, and remembers each choice."""

    def __init__(
        self,
        platform: Platform,
        kernels: Sequence[Kernel],
        reference: Sequence[Kernel],
        settings: Settings,
        handle: str,
    ) -> None:
        self._handle = handle  # a compiled graph finds the backend by this
        self._platform = platform
        self._kernels = kernels
        self._reference = {kernel.op: kernel for kernel in reference}
        self._fallbacks = {} if settings.strict else self._reference
        self._forced = {k.op: k.name for k in kernels if (k.op, k.name) in settings.forced}
        self._depend_on_sizes = {kernel.op for kernel in (*kernels, *self._fallbacks.values()) if not kernel.any_size}
        self._always_check, self._always_compare = settings.always_check, settings.always_compare
        self._context = Context(True, settings.workspace_bytes)
        self.tuning = Store(platform, kernels, settings.follows_tuning)
        self._tuner = Tuner(platform, kernels, self._reference, settings, self.tuning)
        self._warned: set[str] = set()
        self.by_dispatch_key, self._by_layout = _new_cache(), _new_cache()

    def run(self, operation: Operation, name: str | None, arguments: dict[str, Any], slot: Slot | None) -> Any:
        """Run a call that is new, is being traced or has its values checked. `slot` gets its launcher."""
        if is_tracing():
            return operators.trace(self._handle, operation, name, arguments)
        call = operation.function(self._context, **arguments)
        is_reusable = slot is not None and operation.name not in self._depend_on_sizes and not call.is_empty()
        shared = self._by_layout(operation.name, name, *_layout_key(call, arguments)) if is_reusable else Slot()
        if shared.bound is None and is_reusable:
            shared = self._slot_for_size(shared, call, name)
        kernel = shared.bound.kernel if shared.bound else self._choose_or_raise(call, name, capturing=False)
        token = watch.serving.set((kernel.name, call))
        try:
            bound = shared.bound or self._bind(operation, kernel, call, name, has_out=arguments.get("out") is not None)
            launch = self._plan(bound, call, name)
            if (self._always_check or is_checking()) and not self._platform.is_capturing():
                self._run_checked(operation, arguments, call, kernel, launch)
            else:
                launch(call)
        finally:
            watch.serving.reset(token)
        shared.bound = bound
        if slot is not None and not self._always_check:
            slot.launch = launch
        return call.result

    def explain(self, operation: Operation, name: str | None, arguments: dict[str, Any]) -> Explanation:
        return self._choose(operation.function(self._context, **arguments), name, self._platform.is_capturing())

    def tune(
        self, spec: ModelSpec, device: torch.device, names: Collection[str] | None, warmup: WarmupRunner, progress: bool
    ) -> TuneReport:
        report = self._tuner.run(spec, device, names, warmup, progress)
        for cache in (self.by_dispatch_key, self._by_layout):
            cache.cache_clear()
        return report

    def _slot_for_size(self, layout: Slot, call: Call, name: str | None) -> Slot:
        """Return the slot that `call` shares with the calls of its layout that get the same kernel."""
        if layout.by_size is None:
            asked = name or self._forced.get(call.op)
            measured = None if asked else self.tuning.measurements(call)
            rankings = measured.rankings if measured else set()
            named = {asked, *itertools.chain(*rankings)}
            own = [kernel for kernel in self._kernels if kernel.op == call.op]
            in_play = [kernel for kernel in own if kernel.name in named or not kernel.not_automatic(call.device)]
            limits = [kernel.key_limit(call) for kernel in in_play if kernel.max_keys]
            ranked = [] if asked else [kernel for kernel in in_play if callable(kernel.preference)]
            if len(rankings) < 2 and not limits and not ranked:
                return layout
            layout.by_size = _slots_by_size(measured if rankings else None, sorted(limits), ranked)
        return layout.by_size(call)

    def _run_checked(
        self, operation: Operation, arguments: dict[str, Any], call: Call, kernel: Kernel, launch: Launch
    ) -> None:
        call.check_values()
        checks, reference = is_checking() or checking.Checks(), self._reference.get(call.op, kernel)
        if not (checks.compare or self._always_compare) or kernel is reference or call.is_empty():
            launch(call)
            return
        comparison = plugins.comparer()(operation=operation, arguments=arguments, call=call, reference=reference)
        launch(call)
        comparison.conclude(self._platform, kernel, checks.directory)

    def _choose(self, call: Call, name: str | None, capturing: bool) -> Explanation:
        backend, device_type = self._platform.name, self._platform.device_type
        if device_type not in (None, call.device.type):
            raise InvalidInput(f"tensors must be on a {device_type} device for backend {backend}, got {call.device}")
        return choose(
            call,
            backend,
            [kernel for kernel in self._kernels if kernel.op == call.op],
            name=self._forced.get(call.op) if name is None else name,
            fallback=self._fallbacks.get(call.op),
            capturing=capturing,
            verdict=self.tuning.verdict(call),
        )

    def _choose_or_raise(self, call: Call, name: str | None, capturing: bool) -> Kernel:
        choice = self._choose(call, name, capturing)
        if choice.chosen is None:
            asked = name or self._forced.get(call.op)
            if asked is None:
                fallback = "the reference declines too" if self._fallbacks else "strict=True forbids the fallback"
                raise Unsupported(f"{fallback}, and {choice}")
            raise Unsupported(f"{call.op} kernel {asked} on {choice.backend}: {'; '.join(choice.reasons[asked])}")
        if choice.fell_back and call.op not in self._warned:
            self._warned.add(call.op)
            logger.warning("%s", choice)
        return choice.chosen

    def _bind(self, operation: Operation, kernel: Kernel, call: Call, name: str | None, has_out: bool) -> Bound:
        plan = (lambda call: type(call).fill_empty) if call.is_empty() else kernel.planner(call)
        guards = GradientGuard(operation, call), OverlapGuard(call) if has_out else None
        is_replaced = not (kernel.graph_safe or kernel.is_always_automatic or call.is_empty())
        in_graphs = self._choose(call, name, capturing=True).chosen if is_replaced else None
        return Bound(kernel, plan, *guards, in_graphs.planner(call) if in_graphs else None)

    def _plan(self, bound: Bound, call: Call, name: str | None) -> Launch:
        """Return the function for every call with this dispatch key, with the checks that each of them needs."""
        launch = bound.plan(call)
        if bound.plan_for_graphs:  # a capture relies on the eager call before it to compile and load its kernels
            bound.plan_for_graphs(call)
        if (bound.kernel.needs_host_lengths or not bound.kernel.graph_safe) and not call.is_empty():
            launch = functools.partial(self._launch_unless_capturing, launch, name)
        launch = bound.gradients.around(launch)
        if hasattr(call, "batch") and hasattr(call, "cache"):
            launch = self._within_limits(call, launch)
            for cache, batch in getattr(call, "other_caches", ()):
                launch = self._within_other_limits(call, cache, batch, launch)
        return bound.overlap.around(call, launch) if bound.overlap else launch

    def _launch_unless_capturing(self, launch: Launch, name: str | None, call: Call) -> None:
        """Choose again during a capture, for a kernel that may decline it."""
        if self._platform.is_capturing():
            launch = self._choose_or_raise(call, name, capturing=True).bind(call)
        launch(call)

    def _within_limits(self, first: Any, launch: Launch) -> Launch:
        """Have each call check the lengths on the host, which are not part of the dispatch key."""
        limits = first.batch.limits(first.out.shape[0], first.cache, getattr(first, "is_decode", False))
        is_capturing = self._platform.is_capturing

        def checked(call: Any) -> None:
            call.batch.check_limits(limits)
            graphs.note_limits(call.batch, limits, is_capturing)
            launch(call)

        return checked

    def _within_other_limits(self, first: Any, cache: str, name: str, launch: Launch) -> Launch:
        """Do the same for a further cache and its batch. That has the lengths of `call.batch`, so both must fit."""
        limits = getattr(first, name).limits(first.out.shape[0], getattr(first, cache), False)
        is_capturing = self._platform.is_capturing

        def checked(call: Any) -> None:
            call.batch.check_same_lengths(other := getattr(call, name), name)
            for batch in (other, call.batch):
                batch.check_limits(limits)
                graphs.note_limits(batch, limits, is_capturing)
            graphs.note_same_lengths(call.batch, other, name)
            launch(call)

        return checked


def _slots_by_size(
    measured: Measurements | None, key_limits: Sequence[float], ranked: Sequence[Kernel]
) -> Callable[[Call], Slot]:
    """Return a function from a call to a slot. Calls that must get the same kernel share one.

    `ranked` has the kernels whose preference is a function of the call.
    """
    slots: dict[Hashable, Slot] = collections.defaultdict(Slot)

    @functools.cache
    def slot(where: Bucket, *preferences: float) -> Slot:
        ranking = tuple(measured.nearest(where).faster) if measured else ()
        return slots[ranking, bisect.bisect_left(key_limits, 1 << where[2]), preferences]

    return lambda call: slot(bucket(*size_of(call)), *[rank(kernel, call, UNTUNED)[1] for kernel in ranked])


def _layout_key(call: Call, arguments: dict[str, Any]) -> list[Any]:
    """Return the arguments' dispatch keys without the sizes that change from step to step."""
    key = [value if type(value) in PLAIN else layout_of(value) for value in arguments.values()]
    if "kv_b_proj" in arguments:  # its first axis counts no tokens, and alone gives the value size
        key.append(arguments["kv_b_proj"].shape)
    key.append(getattr(call, "is_decode", False))  # it follows from the sizes, and can change the kernel
    return key
