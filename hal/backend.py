"""The object that an engine calls. Each method validates, allocates and dispatches, the same way for all backends."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from hal import checking, tracing
from hal.choice import Explanation
from hal.declarations import Kernel, Platform
from hal.dispatch import Dispatcher
from hal.errors import InvalidInput
from hal.ops import topk
from hal.ops.catalogue import OPERATIONS
from hal.settings import Settings

is_checking = checking.active.get


class Backend:
    """The operations on one kind of hardware. Get one from `hal.get_backend`.

    Every operation takes `out=`, and `kernel=`: the name of a kernel that then runs or raises `hal.Unsupported`.
    """

    def __init__(
        self,
        platform: Platform,
        device: torch.device,
        kernels: Sequence[Kernel],
        reference: Sequence[Kernel],
        settings: Settings,
    ) -> None:
        self.name = platform.name
        self.platform = platform
        self.device = device  # where to allocate for it; a call runs wherever its tensors are
        self.kernels = kernels
        self._settings = settings
        self._dispatcher = Dispatcher(platform, kernels, reference, settings)
        self._routes: Mapping[Hashable, Callable[..., torch.Tensor]] = self._dispatcher.routes
        self._handle = tracing.enrol(self._dispatcher)

    @property
    def strict(self) -> bool:
        return self._settings.strict

    @property
    def workspace_bytes(self) -> int:
        return self._settings.workspace_bytes

    def __deepcopy__(self, memo: object) -> "Backend":
        return self

    def __reduce__(self) -> tuple[Callable[..., "Backend"], tuple[str]]:
        """A model that holds a backend can be pickled: it gets the one of that name where it is loaded."""
        from hal.registry import get_backend

        return functools.partial(get_backend, strict=self.strict, workspace_bytes=self.workspace_bytes), (self.name,)

    def __repr__(self) -> str:
        return f"<hal.Backend {self.name} on {self.device}>"

    def topk(
        self,
        scores: torch.Tensor,
        k: int,
        *,
        ends: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
        next_n: int = 1,
        stable: bool = True,
        order: topk.Order = "any",
        max_len: int | None = None,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The positions of the k largest scores in each row's window, then -1: `[R, C]` to int32 `[R, k]`.

        Args:
            ends: Where the windows end: R values in any shape, or R / `next_n` sequence lengths.
            starts: Where the windows start. Results are relative to it.
            next_n: The rows per sequence: one, plus its draft tokens. Each sees one column more than the one before.
            stable: Ties go to the lower position and NaN ranks as -inf, so the set is the same on every run.
            order: "index" sorts each row ascending, so that the bytes are the same too.
            max_len: An upper bound on the windows' lengths. It only guides the choice of kernel.
        """
        if is_dynamo_compiling() or is_exporting():  # `is_compiling` is also true while another thread compiles
            return tracing.topk(self._handle, kernel, scores, k, ends, starts, next_n, stable, order, max_len, out)
        try:
            route = self._routes[topk.signature(scores, k, ends, starts, next_n, stable, order, max_len, out), kernel]
        except Exception:  # new, or malformed in a way that validation will put into words
            route = None
        if route is not None and not is_checking():
            return route(scores, ends, starts, out)
        options = {"next_n": next_n, "stable": stable, "order": order, "max_len": max_len}
        result: torch.Tensor = self._dispatcher.run(
            topk.OPERATION, kernel, scores=scores, k=k, ends=ends, starts=starts, out=out, **options
        )
        return result

    def explain(self, op: str, /, *args: Any, **kwargs: Any) -> Explanation:
        """Which kernel `op` would run with these arguments, and why each other would not. Runs nothing."""
        if op not in OPERATIONS:
            raise InvalidInput(f"op must be one of {list(OPERATIONS)}, got {op!r}")
        try:
            bound = inspect.signature(getattr(self, op)).bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidInput(f"the arguments must be those of {op}: {error}") from None
        bound.apply_defaults()
        return self._dispatcher.explain(OPERATIONS[op], bound.arguments.pop("kernel"), **bound.arguments)
