"""What the wrappers' declarations share: where they can run, when they go first, and what they all decline."""

import functools
from collections.abc import Callable, Iterable, Iterator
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


def kernel(library: Library, name: str, slow_start: Callable[[], Iterable[str]] = tuple, **claims: Any) -> Any:
    """Return `hal.kernel` with all but the operation filled in."""
    return functools.partial(
        hal.kernel,
        backend="cuda",
        name=name,
        preference=functools.partial(_preference, library, slow_start)
        if library.goes_first
        else hal.Preference.BY_NAME,
        requires=functools.partial(_requires, library),
        slow_start=slow_start,
        max_keys=_max_keys,
        specializes=True,
        any_size=True,
        **claims,
    )


def _preference(library: Library, slow_start: Callable[[], Iterable[str]], call: Any) -> int:
    if any(_requires(library, call.device)) or any(slow_start()):
        return hal.Preference.BY_NAME
    if platform.gpu(call.device).arch in platform.RUN_ON:
        return hal.Preference.BY_NAME
    return hal.Preference.TUNED - 1 - [known.title for known in libraries.ATTENTION].index(library.title)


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
