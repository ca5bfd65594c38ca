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
    prebuilt_for: tuple[int, ...] = ()  # the architectures on which its first call needs no long compile
    binaries: str | None = None  # the distribution that has the compiled kernels, if they come apart
    graph_safe: bool = True

    @property
    def advice(self) -> str:
        return f"install the `{self.extra}` extra of kernel-hal"

    def distributions(self, arch: int) -> list[str]:
        """Return those whose copy supports `arch`, installed or not."""
        return [name for name, supported in self.architectures.items() if arch in supported]

    def is_installed(self, arch: int) -> bool:
        return any(map(version, self.distributions(arch)))

    def compiles(self, arch: int) -> list[str]:
        """Return why its first call on `arch` takes long. A warmup does not cover a library's own compiler."""
        if arch not in self.prebuilt_for:
            return [f"{self.title} is not built for sm{arch}, so its first calls compile for long"]
        if self.binaries and not version(self.binaries):
            return [f"without {self.binaries}, {self.title} compiles for minutes on its first call"]
        return []

    def not_default(self, arch: int) -> list[str]:
        """Return why it must not go before our Triton kernels on `arch`, even where it is installed."""
        if not self.graph_safe:  # the contract gives a replay the bits of an eager call
            return [f"{self.title} cannot be captured, so a graph would give other bits than an eager call"]
        return self.compiles(arch)


FLASH_ATTN_4 = Library("FlashAttention-4", "flash-attn", {"flash-attn-4": FROM_AMPERE, "vllm": (90, 100, 103, 110)})
# vLLM builds it for sm80, whose code also runs on sm86 and sm89. For the other GPUs the driver compiles its PTX.
FLASH_ATTN_2 = Library("FlashAttention-2", "vllm", {"vllm": FROM_AMPERE}, (80, 86, 89))
FLASHINFER = Library(
    "FlashInfer",
    "flashinfer",
    {"flashinfer-python": FROM_AMPERE},
    FROM_AMPERE,
    "flashinfer-jit-cache",
    graph_safe=False,
)

ATTENTION = (FLASH_ATTN_4, FLASH_ATTN_2, FLASHINFER)
"""In order of preference."""


@functools.cache
def version(distribution: str) -> str | None:
    """Return the version of an installed distribution, without importing it."""
    return next((found.version for found in importlib.metadata.distributions(name=distribution)), None)


def versions() -> dict[str, str]:
    names = [*COMPILERS, "deep-select", *(name for library in ATTENTION for name in library.architectures)]
    return {name: found for name in names if (found := version(name))}
