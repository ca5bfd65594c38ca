"""Checks kernels on one call. The conformance suite judges the results, through the hook `hal_compare`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hal import plugins
from hal.caches import Cache
from hal.kernels.declarations import Kernel
from hal.ops import OPERATIONS
from hal.replay.compact import tensors_in
from hal.tuning import timing


class Trial:
    """A call and its expected results. The reference runs once, for all kernels."""

    def __init__(self, arguments: Mapping[str, Any], call: Any, reference: Kernel) -> None:
        operation, self.call = OPERATIONS[call.op], call
        compare, start = plugins.comparer(), timing.clock()
        self._comparison = compare(operation=operation, arguments=arguments, call=call, reference=reference)
        timing.synchronize(call.device)
        self.reference_seconds = timing.clock() - start
        updated = [arguments[name] for name in operation.updates(call)]
        tensors = [value.stored().values() if isinstance(value, Cache) else [value] for value in updated]
        self._initial = [(tensor, tensor.clone()) for group in tensors for tensor in group]

    def finding(self, run: Callable[[], object]) -> str | None:
        """Return what is wrong with the results that `run` writes, or None."""
        for tensor, initial in self._initial:
            tensor.copy_(initial)
        for result in tensors_in(self.call.result):  # or a kernel could pass on the results of the one before it
            result.fill_(torch.nan if result.is_floating_point() else -2)
        run()
        finding: str | None = self._comparison.finding()
        return finding
