"""Timing kernels, for `hal bench` and the comparisons in benchmarks/. Not a public API.

To add an operation, subclass `Workload` and list the subclass in `hal_bench.runner.WORKLOADS`.
"""

import abc
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch

import hal
from hal.validation import integer


class Workload(abc.ABC):
    """One shape of an operation, with enough copies of its inputs that rotating over them keeps the L2 cache cold."""

    shape: Any
    device: torch.device
    nbytes: int
    """The bytes that one call must read and write."""
    flops: int = 0
    """The FLOPs of one call's matrix products."""
    fp8: bool = False
    """Whether both operands of those products are FP8."""
    example: ClassVar[str]
    """A shape, as `--shape` takes it."""

    @classmethod
    @abc.abstractmethod
    def grid(cls, device: torch.device) -> Sequence[Any]:
        """Return the default shapes to time, as named tuples."""

    @classmethod
    @abc.abstractmethod
    def parse(cls, fields: Mapping[str, str]) -> Any:
        """Parse a shape from the command line. Raises `ValueError` or `TypeError` for a wrong one."""

    @classmethod
    def random(cls, shape: Any, device: torch.device) -> Self:
        """Make the workload of that shape, on seeded random inputs. By default the constructor does this."""
        make: Callable[..., Self] = cls
        return make(shape, device)

    def relaxed_options(self, kernel: hal.Kernel) -> dict[str, Any]:
        """Return the options that must be relaxed for `kernel` to accept the call, such as `stable=False`."""
        return {}

    @abc.abstractmethod
    def explain(self, backend: hal.Backend, **options: Any) -> hal.Explanation: ...

    @abc.abstractmethod
    def calls(self, backend: hal.Backend, **options: Any) -> Sequence[Callable[[], object]]:
        """Return one call per copy of the inputs. Poisons the output, so that `check` cannot pass on a stale answer."""

    @abc.abstractmethod
    def check(self, **options: Any) -> None:
        """Raise a `Violation` of the conformance suite unless the output is the answer to the last of `calls`."""


class KeywordWorkload(Workload):
    """A workload that keeps the keyword arguments of each copy, and one output for all."""

    op: ClassVar[str]
    grids: ClassVar[Mapping[str, Sequence[Any]]]
    inputs: list[dict[str, Any]]
    """The arguments of each copy."""
    out: torch.Tensor

    def __init__(self, shape: Any, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self._generator = torch.Generator(device).manual_seed(0)

    @classmethod
    def grid(cls, device: torch.device) -> Sequence[Any]:
        return cls.grids["cpu" if device.type == "cpu" else "accelerator"]

    def explain(self, backend: hal.Backend, **options: Any) -> hal.Explanation:
        return backend.explain(self.op, **self.inputs[0], out=self.out, **options)

    def calls(self, backend: hal.Backend, **options: Any) -> Sequence[Callable[[], object]]:
        self.out.fill_(math.nan)
        self._call = functools.partial(getattr(backend, self.op), out=self.out, **options)
        return [functools.partial(self._call, **arguments) for arguments in self.inputs]


def parse_fields(fields: Mapping[str, str], shape: Any, dtypes: Collection[str]) -> dict[str, Any]:
    """Parse the fields of `shape`, which is a named tuple of sizes and a `dtype`."""
    needed = [name for name in shape._fields if name not in shape._field_defaults]
    if not set(needed) <= fields.keys() <= set(shape._fields):
        raise ValueError(f"it needs {' and '.join(needed)}, and may have {', '.join(shape._field_defaults)}")
    if "dtype" in fields and fields["dtype"] not in dtypes:
        raise ValueError(f"dtype must be one of {list(dtypes)}")
    return {name: text if name == "dtype" else integer(name, int(text), 1) for name, text in fields.items()}
