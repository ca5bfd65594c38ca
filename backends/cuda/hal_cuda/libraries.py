"""The outside libraries that have attention kernels: where they run, how to get them, and what is installed."""

import functools
import importlib.metadata
from collections.abc import Mapping
from typing import NamedTuple

COMPILERS = ("triton", "nvidia-cutlass-dsl", "quack-kernels")
FROM_AMPERE = (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)


class Library(NamedTuple):
    title: str
    extra: str  # of kernel-hal
    architectures: Mapping[str, tuple[int, ...]]  # by each distribution that has a copy, where that takes paged keys
    # Whether it goes before our Triton kernels on the architectures that those have not run on. If not, it runs only by
    # name or through `hal tune`.
    goes_first: bool = False

    @property
    def advice(self) -> str:
        return f"install the `{self.extra}` extra of kernel-hal"

    def distributions(self, arch: int) -> list[str]:
        """Return those whose copy supports `arch`, installed or not."""
        return [name for name, supported in self.architectures.items() if arch in supported]

    def is_installed(self, arch: int) -> bool:
        return any(map(version, self.distributions(arch)))


FLASH_ATTN_4 = Library("FlashAttention-4", "flash-attn", {"flash-attn-4": FROM_AMPERE, "vllm": (90, 100, 103, 110)})
# vLLM builds it for sm80, with PTX that the driver compiles for later GPUs.
FLASH_ATTN_2 = Library("FlashAttention-2", "vllm", {"vllm": FROM_AMPERE})
FLASHINFER = Library("FlashInfer", "flashinfer", {"flashinfer-python": FROM_AMPERE})

ATTENTION = (FLASH_ATTN_4, FLASH_ATTN_2, FLASHINFER)
"""In order of preference."""


@functools.cache
def version(distribution: str) -> str | None:
    """Return the version of an installed distribution, without importing it."""
    return next((found.version for found in importlib.metadata.distributions(name=distribution)), None)


def versions() -> dict[str, str]:
    names = [*COMPILERS, "deep-select", *(name for library in ATTENTION for name in library.architectures)]
    return {name: found for name in names if (found := version(name))}
