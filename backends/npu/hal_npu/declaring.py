"""The decorator of the plugin's own kernels, and the checks with which several of them decline a call."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch

import hal
from hal import Cache
from hal_npu import platform

HALVES = (torch.float16, torch.bfloat16)
NEEDS_DISJOINT_KEYS = (
    "needs sequences whose unpaged keys do not overlap, as the vendor's kernel takes them as running totals"
)

Function = Callable[[Any], None]


def aclnn(op: str, *, chips: Sequence[str] = ("A2", "A3", "A5"), **declaration: Any) -> Callable[[Function], Function]:
    """Declare a kernel, like `hal.kernel`. It runs in inference mode, with its tensors' device as the current one."""

    def requires(device: torch.device) -> Iterator[str]:
        if platform.family() not in chips:
            yield f"needs a chip of the family {' or '.join(chips)}, got {platform.family()}"

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def guarded(call: Any) -> None:
            with torch.inference_mode(), platform.npu().device(call.device):
                function(call)

        defaults: dict[str, Any] = {"name": "aclnn", "preference": hal.Preference.TUNED, "graph_safe": True}
        return hal.kernel(op, backend="npu", requires=requires, **defaults | declaration)(guarded)

    return declare


def needs(what: str, value: object, allowed: Container[Any], words: str) -> Iterator[str]:
    if value not in allowed:
        yield f"needs {what} {words}, got {value}"


def needs_at_most(what: str, value: int, most: int) -> Iterator[str]:
    if value > most:
        yield f"needs at most {most} {what}, got {value}"


def needs_half(tensor: torch.Tensor) -> Iterator[str]:
    yield from needs("the dtype", tensor.dtype, HALVES, "fp16 or bf16")


def needs_head_sizes(sizes: tuple[int, int], is_paged: bool) -> Iterator[str]:
    """Check the head sizes of keys and values. Which other sizes CANN takes depends on its version."""
    allowed, words = [(64, 64), (128, 128), (256, 256)], "of 64, 128 or 256, both alike"
    if not is_paged:
        allowed, words = [*allowed, (192, 128)], f"{words}, or of 192 and 128"
    yield from needs("head sizes", sizes, allowed, words)


def needs_pages(cache: Cache) -> Iterator[str]:
    if cache.is_paged:
        yield from needs("a page size", cache.page_size, range(16, 1025, 16), "that is a multiple of 16 up to 1024")


def needs_host_starts(batch: hal.Batch) -> Iterator[str]:
    if batch.page_table is None and batch.keys_overlap is None:
        yield "needs the starts of unpaged keys on the host: pass host_kv_starts, or use Batch.from_lengths"


def needs_disjoint_keys(batch: hal.Batch) -> Iterator[str]:
    yield from needs_host_starts(batch)
    if batch.keys_overlap:
        yield NEEDS_DISJOINT_KEYS


def needs_contiguous(**parts: torch.Tensor) -> Iterator[str]:
    """Check that the engine's caches or states are contiguous, as they are never copied."""
    for name, part in parts.items():
        if not part.is_contiguous():
            yield f"needs a contiguous {name}, got strides {part.stride()} for {list(part.shape)}"


def parts_of(cache: Cache) -> dict[str, torch.Tensor]:
    """Return the cache's tensors, by their names in a refusal."""
    return {f"cache.{name}": part for name, part in cache.stored().items()}


def needs_contiguous_pages(cache: Cache) -> Iterator[str]:
    """Check a cache for the fused attention or the paired write, which from CANN 9.2 on take a stride between pages."""
    for name, part in parts_of(cache).items():
        if part.is_contiguous():
            continue
        if not (cache.is_paged and part[0].is_contiguous() and part.stride(0) >= part[0].numel()):
            yield from needs_contiguous(**{name: part})
        elif platform.cann_version() < (9, 2):
            yield f"needs CANN 9.2 or later for gaps between the pages of {name}"


def needs_unsharded_or_one_query(batch: hal.Batch, tokens: int, decode: bool = False) -> Iterator[str]:
    """Check that a causal call on a sharded batch has one query per sequence.

    The vendor's masks count a rank's keys as if they were consecutive, which is right only for the last query.
    """
    most = tokens // len(batch) if len(batch) and (decode or batch.q_starts is None) else tokens
    if batch.q_starts is not None:  # without them each sequence has T / B queries, whatever `max_q_len` claims
        most = min(most, batch.max_q_len or most)
    if batch.is_sharded and most > 1:
        yield "needs one query per sequence for a causal mask on a sharded batch: with q_starts, pass max_q_len=1"
