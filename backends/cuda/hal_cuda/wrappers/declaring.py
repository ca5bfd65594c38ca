"""What the wrappers' declarations share: where they can run, when they go first, and what they all decline."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hal
from hal_cuda import libraries, platform
from hal_cuda.attention.params import MAX_SOFTCAP, keys_per_accumulator, needs_biased
from hal_cuda.common.arguments import is_aligned
from hal_cuda.libraries import Library

# No wrapper takes a window. The libraries mask a key by a weight of 0, so a NaN in a slot before the window would
# reach the result.
OPTIONS = ("table_rows", "noncausal")
# For the partial results of split-KV: up to two CTAs for each SM, each with 128 rows of 256 channels in fp32.
SPLIT_BYTES = 64 << 20


def kernel(library: Library, name: str, load: Callable[[], object] = tuple, **claims: Any) -> Any:
    """Return `hal.kernel` with all but the operation filled in. `load` imports a library that may go first."""
    return functools.partial(
        hal.kernel,
        backend="cuda",
        name=name,
        preference=hal.Preference.TUNED - 1 - libraries.ATTENTION.index(library),  # between `hopper` and `triton`
        only_by_name=functools.partial(_only_by_name, library, load),
        requires=functools.partial(_requires, library),
        slow_start=functools.partial(_slow_start, library),
        graph_safe=library.graph_safe,
        max_keys=_max_keys,
        specializes=True,
        any_size=True,
        **claims,
    )


def _only_by_name(library: Library, load: Callable[[], object], device: torch.device) -> list[str]:
    """A library goes first on a GPU that our own kernels have not run on, if it works and needs no long compile."""
    if not _is_gpu(device) or any(_requires(library, device)):
        return [f"{library.title} cannot run on {device}"]
    if (arch := platform.gpu(device).arch) in platform.RUN_ON:
        return [f"hal's own kernels go first on sm{arch}"]
    # The meta device stands for the GPU of another machine, so a library need not load on this one.
    return library.not_default(arch) or ([] if device.type == "meta" else _load_errors(load))


def _is_gpu(device: torch.device) -> bool:
    """Triton's interpreter runs our guard on CPU tensors, but a library cannot take those."""
    return device.type != "cpu"


@functools.cache
def _load_errors(load: Callable[[], object]) -> list[str]:
    """A library may be installed and still not load, such as one that was built for another torch."""
    try:
        load()
    except Exception as error:  # whatever its import raises, the calls must go to the next kernel
        return [str(error)]
    return []


def _slow_start(library: Library) -> list[str]:
    gpus = (platform.gpu(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
    return [reason for arch in sorted({gpu.arch for gpu in gpus}) for reason in library.compiles(arch)]


def _requires(library: Library, device: torch.device) -> Iterator[str]:
    if reasons := list(platform.needs_triton(device)):
        yield from reasons
    elif not library.distributions(arch := platform.gpu(device).arch):
        yield f"needs a GPU that {library.title} supports, got sm{arch}"
    elif not library.is_installed(arch):
        yield f"needs {library.title}: {library.advice}"


def _max_keys(call: Any) -> int:
    """The libraries sum all of a sequence's values in one accumulator, where small weights drop out of a longer sum."""
    return keys_per_accumulator(call.out.dtype == torch.float16)


def declines(call: Any, *inputs: torch.Tensor) -> Iterator[str]:
    """`inputs` are the queries and the parts of the cache."""
    out, (_, heads, size) = call.out, call.out.shape
    if out.itemsize != 2:
        yield f"needs bf16 or fp16 queries, got {out.dtype}"
    if not is_aligned(out, *inputs) or not all(0 < stride < 2**31 for part in inputs for stride in part.stride()):
        yield "needs rows of channels that are contiguous and start at multiples of 16 bytes, with strides below 2^31"
    if out.stride() != (heads * size, size, 1):
        yield f"needs a contiguous out, got strides {out.stride()}"
    if isinstance(call.scale, float) and needs_biased(call.scale):
        yield f"needs a scale above 0, got {call.scale}"
    if (getattr(call, "softcap", None) or 0) > MAX_SOFTCAP:
        yield f"needs a softcap of at most {MAX_SOFTCAP}, got {call.softcap}"
    if call.workspace_bytes < SPLIT_BYTES:
        yield f"needs workspace_bytes of at least {SPLIT_BYTES}, got {call.workspace_bytes}"
