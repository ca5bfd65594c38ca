"""`per_row`: a radix select for any GPU that Triton supports. `triton_radix` has the device code."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.topk import ALL_OPTIONS

VECTOR_BYTES = 16
POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}

_interpreter_lock = threading.Lock()  # it keeps the program's id in a global


class Specialization(NamedTuple):
    """All that a compiled kernel depends on, beside its GPU."""

    dtype: torch.dtype
    aligned: bool
    warps: int = 8
    pivots: int = 8  # comparisons per score and pass

    def constants(self) -> dict[str, int]:
        vector = VECTOR_BYTES // self.dtype.itemsize if self.aligned else 1
        return {"VECTOR": vector, "PIVOTS": self.pivots, "THREADS": 32 * self.warps}


def specialization(call: hal.TopkCall) -> Specialization:
    scores = call.scores
    row_stride, column_stride = scores.stride()
    aligned = column_stride == 1 and (scores.data_ptr() | row_stride * scores.itemsize) % VECTOR_BYTES == 0
    return Specialization(scores.dtype, aligned)


def compile_for(key: Specialization, target: object = None) -> Any:
    """Compile for a `GPUTarget`, or else for the current device.

    Unlike a launch of the JIT function, this looks at no argument, so nothing but `key` can cause a compile.
    """
    import triton

    from hal_cuda.topk.triton_radix import radix_select

    types = {p.name: "constexpr" if p.is_constexpr else p.annotation for p in radix_select.params}
    types |= {"scores": POINTERS[key.dtype], "starts": "*i32", "ends": "*i32", "out": "*i32"}
    hints = {(0,): [["tt.divisibility", VECTOR_BYTES]]} if key.aligned else {}
    source = triton.compiler.ASTSource(radix_select, types, key.constants(), hints)
    return triton.compile(source, target=target, options={"num_warps": key.warps})


@functools.cache
def _launcher(key: Specialization, device: torch.device) -> Callable[..., None]:
    constants = key.constants().values()
    if platform.interpreting():
        from hal_cuda.topk.triton_radix import radix_select

        def interpret(rows: int, *arguments: object) -> None:
            with _interpreter_lock:
                radix_select[(rows,)](*arguments, *constants)

        return interpret

    with torch.cuda.device(device):
        kernel = compile_for(key)

    def launch(rows: int, *arguments: object) -> None:
        with torch.cuda.device(device.index):
            kernel[rows, 1, 1](*arguments, *constants)

    return launch


def _bounds(values: torch.Tensor | None, absent: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    """The pointer, stride and itemsize of `starts` or `ends`."""
    return (absent, 0, 0) if values is None else (values, values.stride(0), values.itemsize)


@hal.kernel(
    "topk",
    backend="cuda",
    name="per_row",
    preference=hal.Preference.PORTABLE,
    options=ALL_OPTIONS,
    requires=lambda device: platform.needs_packages("cuda", "triton"),
    graph_safe=True,
    batch_invariant=True,
)
def per_row(call: hal.TopkCall) -> None:
    scores, out = call.scores, call.out
    rows, columns = scores.shape
    windows = *_bounds(call.starts, out), *_bounds(call.ends, out), call.next_n
    launch = _launcher(specialization(call), scores.device)
    launch(rows, scores, *scores.stride(), columns, *windows, out, *out.stride(), call.k)
