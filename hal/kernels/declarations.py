"""How a plugin declares its backend and its kernels."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import pluggy
import torch

from hal.errors import summarize
from hal.kernels.graphs import Capture, Recording
from hal.ops import Call

CONTRACT_VERSION = 1
"""The version of the plugin API. A plugin states the one it needs in its attribute `HAL_CONTRACT`."""

BY_NAME = "runs only when asked for by name"

hookimpl = pluggy.HookimplMarker("hal")

Launch: TypeAlias = Callable[[Any], None]
Function = TypeVar("Function", bound=Callable[..., Any])


class Preference(enum.IntEnum):
    """Among those that can run, the highest is chosen. Any int will do; these are the landmarks."""

    BY_NAME = 0  # never chosen automatically
    REFERENCE = 10
    PORTABLE = 20
    TUNED = 30
    BEST = 40


def _nothing(*_: object) -> tuple[str, ...]:
    return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    """A kind of hardware, as the `hal_backend` hook describes it."""

    name: str
    device_type: str | None
    """The `torch.device.type` of its tensors, or None for any."""
    preference: int = Preference.TUNED
    missing: Callable[[], Iterable[str]] = _nothing
    """What this machine lacks, and how to get it. Must not start a device context."""
    device_name: Callable[[torch.device], str] = str
    details: Callable[[torch.device], Mapping[str, str]] = lambda device: {}
    """What else a conformance report should say about a device, such as its driver's version."""
    versions: Callable[[], Mapping[str, str]] = dict
    """The versions of its compilers and kernel libraries. When one changes, what `hal tune` stored is stale."""
    advice: Callable[[torch.device], Iterable[str]] = _nothing
    """What to install or run to make a device faster. `hal info` prints it."""
    is_capturing: Callable[[], bool] = lambda: False
    """Whether the current stream is being captured into a graph."""
    capture: Capture | None = None
    """What `Backend.capture` records with. Without it, a replay is an eager call."""
    page_size: int = 16
    """The page size that its attention runs fastest on."""
    mla_page_size: int = 64
    """The same for MLA and the indexer."""
    packs_mla_cache: bool = True
    """Whether a new MLA cache has each token's latent and rope part side by side, or in two tensors."""
    execution: Literal["native", "interpreted", "simulated"] = "native"
    caveat: str | None = None
    """What its users should know on any machine, such as that it has not met its hardware."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """One implementation of an operation. `hal.kernel` makes these, and documents the fields."""

    op: str
    backend: str
    name: str
    function: Callable[[Any], Any]
    specializes: bool
    preference: int | Callable[[Any], int]
    options: frozenset[str]
    requires: Callable[[torch.device], Iterable[str]]
    declines: Callable[[Any], Iterable[str]]
    slow_start: Callable[[], Iterable[str]]
    graph_safe: bool
    batch_invariant: bool
    needs_host_lengths: bool | Callable[[Any], bool]
    any_size: bool = False
    max_keys: Callable[[Any], int] | None = None
    only_by_name: Callable[[torch.device], Iterable[str]] | None = None

    @property
    def is_always_automatic(self) -> bool:
        """Whether it takes part in the automatic choice on every device where it can run."""
        return self.only_by_name is None and self._has_preference

    @property
    def _has_preference(self) -> bool:
        return callable(self.preference) or self.preference > Preference.BY_NAME

    def not_automatic(self, device: torch.device) -> list[str]:
        """Why it runs on `device` only by name or through tuning, whatever the call."""
        if not self._has_preference:
            return [BY_NAME]
        reasons = ask(self.only_by_name, device) if self.only_by_name else []
        return [f"{BY_NAME}: {reason}" for reason in reasons]

    def unavailable(self, device: torch.device) -> list[str]:
        """Why no call at all can run on `device`."""
        return ask(self.requires, device)

    def slow_to_start(self) -> list[str]:
        """Why its first call would take minutes."""
        return ask(self.slow_start)

    def refusals(self, call: Call, *, capturing: bool = False) -> list[str]:
        """Every reason why this kernel cannot take `call`, but for those of `declines` if it is unavailable."""
        reasons = self.unavailable(call.device)
        declined = [] if reasons else ask(self.declines, call)  # it may use what `requires` found missing
        honoured = self.options | {"batch_invariant"} if self.batch_invariant else self.options
        reasons += [f"does not honour {text}" for name, text in call.options().items() if name not in honoured]
        reasons += declined
        if self.max_keys:
            reasons += ask(self._exceeds_max_keys, call)
        if capturing and not self.graph_safe:
            reasons.append("cannot be captured in a graph")
        return reasons + ask(self._lacks_host_lengths, call, capturing)

    def key_limit(self, call: Call) -> float:
        """The most keys that a sequence may have: `max_keys` rounded down to a power of two, or 0 if that raises."""
        try:
            return 1 << (self.max_keys(call).bit_length() - 1) if self.max_keys else math.inf
        except Exception:  # so that it takes no other kernel down
            return 0

    def _exceeds_max_keys(self, call: Any) -> Iterator[str]:
        if (keys := call.batch.most_keys(call.cache)) > (limit := self.key_limit(call)):
            yield f"needs a max_kv_len or a page table that allows at most {limit} keys, got {keys}"

    def _lacks_host_lengths(self, call: Call, capturing: bool) -> Iterator[str]:
        batch, needs = getattr(call, "batch", None), self.needs_host_lengths
        if batch is None or not (needs(call) if callable(needs) else needs):
            return
        if batch.host_kv_lens is None or (batch.host_q_lens is None and batch.q_starts is not None):
            yield "needs the batch's lengths on the host: build it with Batch.from_lengths"
        if capturing and Recording.current() is None:
            yield "would replay stale lengths: capture it inside recording()"

    def bind(self, call: Call) -> Launch:
        """Return the function that runs `call`, and every other call with its dispatch key."""
        return self.planner(call)(call)

    def planner(self, call: Call) -> Callable[[Call], Launch]:
        """Return the function that does `bind`. With `any_size` it also serves calls that differ only in sizes."""
        if not self.specializes:
            return lambda call: self.function
        planner: Callable[[Call], Launch] = self.function(call) if self.any_size else self.function
        return planner

    def preference_for(self, call: Call) -> int:
        return self.preference(call) if callable(self.preference) else self.preference


def ask(question: Callable[..., Iterable[str]], *args: object) -> list[str]:
    """A plugin's reasons for saying no. A crash counts as one, so that it takes no other plugin down."""
    try:
        reasons = question(*args)
        return [reasons] if isinstance(reasons, str) else list(map(str, reasons))
    except Exception as error:
        return [f"its check raised {summarize(error)}"]


def kernel(
    op: str,
    *,
    backend: str,
    name: str,
    preference: int | Callable[[Any], int] = Preference.PORTABLE,
    options: Iterable[str] = (),
    requires: Callable[[torch.device], Iterable[str]] = _nothing,
    declines: Callable[[Any], Iterable[str]] = _nothing,
    slow_start: Callable[[], Iterable[str]] = _nothing,
    specializes: bool = False,
    graph_safe: bool = False,
    batch_invariant: bool = False,
    needs_host_lengths: bool | Callable[[Any], bool] = False,
    any_size: bool = False,
    max_keys: Callable[[Any], int] | None = None,
    only_by_name: Callable[[torch.device], Iterable[str]] | None = None,
) -> Callable[[Function], Function]:
    """Declare a function of one argument, `call`, as an implementation of the hook `op`.

    The answers of `preference` and `declines` are cached, and so is the function's if it `specializes`. They may depend
    on the record's scalars, on its tensors' shapes, strides, dtypes and device, and on the alignment of those that hold
    scores, activations or results, up to 128 bytes. They may depend on nothing else.

    Args:
        preference: A `Preference`, or a function from the call to one.
        options: The options it honours. `hal` declines on its behalf when a call sets any other.
        requires: Yields what a device, or the installation, lacks for it to run at all.
        declines: Yields its reasons against a call, each with the actual and the accepted value. It is asked only where
            `requires` yields nothing.
        slow_start: Yields why its first call would take minutes. The suite and the benchmark then run it only by name.
        specializes: The function does not run the call, but returns a function that runs all calls like it. That takes
            planning and compiling off the hot path. The result must not keep the call's tensors.
        graph_safe: Claims that it can be captured in a graph and replayed with new lengths.
        batch_invariant: Claims that a row's result does not depend on the rest of the batch, when that is asked for.
        needs_host_lengths: It reads the batch's host lists, or a function from the call to whether it does. During a
            capture it must then register with `Recording.current()`, and `hal` declines for it if there is none.
        any_size: Its `declines` does not depend on sizes that change from step to step: the first axis of a tensor,
            and the batch's sizes, maxima and lengths. If all kernels of an operation say so, new sizes keep the choice
            as long as no `preference` changes. A kernel that `specializes` then does so in two steps: its function is
            called once for all sizes, and returns a planner, which is called for each new size and returns what runs
            the call.
        max_keys: From a call to the most keys that a sequence may have, a power of two. `hal` declines on its behalf
            when the batch allows more, so that a kernel with such a limit can still be `any_size`.
        only_by_name: Yields why it should run on a device only by name or through tuning, whatever its `preference`.
            A warmup compiles the other kernels as if this one were absent, so that they can take any call.
    """

    def declare(function: Function) -> Function:
        if hasattr(function, "hal_kernel"):  # another kernel's function, which must stay that kernel
            function = _twin(function)
        vars(function)["hal_kernel"] = Kernel(
            op=op,
            backend=backend,
            name=name,
            function=function,
            specializes=specializes,
            preference=preference,
            options=frozenset([options] if isinstance(options, str) else options),
            requires=requires,
            declines=declines,
            slow_start=slow_start,
            graph_safe=graph_safe,
            batch_invariant=batch_invariant,
            needs_host_lengths=needs_host_lengths,
            any_size=any_size,
            max_keys=max_keys,
            only_by_name=only_by_name,
        )
        return hookimpl(specname=op)(function)

    return declare


def _twin(function: Function) -> Any:
    return functools.wraps(function)(lambda call: function(call))
