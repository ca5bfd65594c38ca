"""What this machine offers the CUDA backend: its GPUs and its compilers."""

import contextlib
import contextvars
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda import graphs, libraries


class Gpu(NamedTuple):
    arch: int  # 90 for sm90
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one CTA may have

    @property
    def has_fp8(self) -> bool:
        """Whether the GPU has instructions that convert and multiply FP8."""
        return self.arch >= 89

    @property
    def overlaps_launches(self) -> bool:
        """Whether the GPU has programmatic dependent launch (PDL): a kernel can start before the last one ends."""
        return self.arch >= 90


# The GPU that kernels plan for under Triton's interpreter: enough SMs to split sequences, and few enough to be quick.
INTERPRETER = Gpu(arch=80, multiprocessors=4, shared_bytes=227 << 10)

# The GPUs that `hal warmup --arch` plans for: the largest of each architecture. If a smaller GPU needs another kernel
# variant, its own warmup compiles that.
GPUS = {
    f"sm{arch}": Gpu(arch, multiprocessors, kib << 10)
    for arch, multiprocessors, kib in [
        (80, 108, 163),
        (86, 84, 99),
        (87, 16, 163),
        (89, 142, 99),
        (90, 132, 227),
        (100, 148, 227),
        (103, 148, 227),
        (110, 20, 227),
        (120, 188, 99),
        (121, 48, 99),
    ]
}

RUN_ON = (90,)  # the architectures that our own kernels are tested and tuned on; for the others they only compile

_target: contextvars.ContextVar[Gpu | None] = contextvars.ContextVar("hal_cuda.target", default=None)


@contextlib.contextmanager
def targeting(target: Gpu) -> Iterator[None]:
    """Make the meta device stand for the GPU `target`, so that kernels can be planned and compiled without it."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def gpu(device: torch.device) -> Gpu:
    return (device.type == "meta" and _target.get()) or _query_gpu(device)


@functools.cache
def _query_gpu(device: torch.device) -> Gpu:
    if interpreting():
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stub lacks the opt-in shared memory
    arch = 10 * properties.major + properties.minor
    return Gpu(arch, properties.multi_processor_count, properties.shared_memory_per_block_optin)


def interpreting() -> bool:
    """Return whether Triton's interpreter is on. The backend then takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _is_installed(module: str) -> bool:
    """Return whether `module` can be found. Cached, as a warmup asks thousands of times and a search reads the disk."""
    return importlib.util.find_spec(module) is not None


def needs_packages(extra: str, *modules: str) -> Iterator[str]:
    """Yield a reason if any of `modules` is not installed, without importing them."""
    absent = [name for name in modules if not (sys.modules[name] if name in sys.modules else _is_installed(name))]
    if absent:
        yield f"needs {', '.join(absent)}: install the `{extra}` extra of kernel-hal"


def needs_dsl() -> Iterator[str]:
    """Yield a reason if the CuTe DSL cannot be used."""
    yield from needs_packages("cuda", "cutlass", "quack", "tvm_ffi")


def needs_gpu(device: torch.device, least: int) -> Iterator[str]:
    """Yield a reason if `device` is not a GPU, or is older than the architecture `least`."""
    is_target = device.type == "meta" and _target.get() is not None and not interpreting()
    if device.type != "cuda" and not is_target:
        yield f"needs a GPU, got {device}"
    elif gpu(device).arch < least:
        yield f"needs sm{least} or later, got sm{gpu(device).arch}"


def needs_triton(device: torch.device) -> Iterator[str]:
    """Yield a reason unless Triton can use bf16 and the tensor cores on `device`, or its interpreter is on."""
    yield from needs_packages("cuda", "triton")
    if not interpreting():
        yield from list(needs_gpu(device, 80)) or needs_ptxas(gpu(device).arch)


def needs_hopper(device: torch.device) -> Iterator[str]:
    yield from needs_packages("cuda", "triton")
    yield from needs_dsl()
    yield from (reasons := list(needs_gpu(device, 90)))
    if not reasons and (arch := gpu(device).arch) != 90:
        yield f"needs sm90, got sm{arch}"


def needs_ptxas(arch: int) -> Iterator[str]:
    """Yield a reason if the assembler that Triton uses does not know `arch`."""
    is_old = (libraries.version("triton") or "").startswith("3.6.") and "TRITON_PTXAS_BLACKWELL_PATH" not in os.environ
    if arch == 110 and is_old:
        yield "needs Triton 3.7 or later for sm110, or CUDA 13's ptxas in TRITON_PTXAS_BLACKWELL_PATH"


def describe() -> hal.Platform:
    if interpreting():
        return hal.Platform(
            name="cuda",
            device_type="cpu",
            preference=hal.Preference.BY_NAME,
            missing=lambda: needs_packages("cuda", "triton"),
            execution="interpreted",
        )
    return hal.Platform(
        name="cuda",
        device_type="cuda",
        missing=_unavailable_reasons,
        device_name=torch.cuda.get_device_name,
        versions=libraries.versions,
        advice=_advice,
        is_capturing=torch.cuda.is_current_stream_capturing,
        capture=graphs.capture,
    )


def _advice(device: torch.device) -> Iterator[str]:
    if (arch := gpu(device).arch) in RUN_ON or arch < 80:
        return
    yield f"hal's own kernels have not run on sm{arch}: `hal tune MODEL` checks them, and picks the fastest installed"
    for library in libraries.ATTENTION:
        if not library.distributions(arch):
            continue
        steps = [] if library.is_installed(arch) else [library.advice]
        if library.binaries and not libraries.version(library.binaries):
            steps.append(f"install {library.binaries}")
        if steps:
            use = "through `hal tune`" if library.not_default(arch) else "by default"
            yield f"to run {library.title} {use} on sm{arch}, {', and '.join(steps)}"


def _unavailable_reasons() -> Iterator[str]:
    if torch.version.hip:  # ROCm presents AMD's GPUs as `cuda` devices, but our kernels contain PTX
        yield f"needs an NVIDIA GPU, but torch {torch.__version__} is a ROCm build"
    elif not torch.backends.cuda.is_built():
        yield f"torch {torch.__version__} is built without CUDA: install a CUDA build of torch"
    elif torch.cuda.device_count() == 0:  # unlike `is_available`, this lets a later fork initialize CUDA
        yield "no GPU is visible: check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
