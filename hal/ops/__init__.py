"""One module per operation: the record that its kernels receive, and the validation that makes it.

A module's `prepare` takes the arguments of the `Backend` method and returns the record with its signature: a hashable
summary of everything that the choice of a kernel may depend on.
"""

from collections.abc import Hashable
from typing import Protocol, TypeAlias

import torch

Signature: TypeAlias = Hashable


class Call(Protocol):
    """What dispatch needs from the record of any operation."""

    @property
    def op(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    def options(self) -> dict[str, str]:
        """The options that this call sets, each with the words for it in a refusal."""

    def check_values(self) -> None:
        """Validate what lies on the device, at the price of a sync."""

    def is_empty(self) -> bool:
        """Whether there is no input to read, so that `fill_empty` stands in for the kernel."""

    def fill_empty(self) -> None: ...
