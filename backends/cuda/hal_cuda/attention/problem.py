"""An attention call as the Triton kernels see it. Nearly all of it is a run-time value, and so compiles nothing."""

import math
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda.jit.launch import Divisor, Int32, Vector, divisor, is_aligned, vector

UNBOUNDED = 2**31 - 1


class Rows(NamedTuple):
    """`[T, H, D]`, with its strides."""

    pointer: torch.Tensor
    token: int
    head: int
    channel: int


class Pages(NamedTuple):
    """`[pages, page_size, kv_heads, D]`, with its strides and its scale: a number times a vector, if there is one."""

    pointer: torch.Tensor
    page: int
    token: int
    head: int
    channel: int
    scale: float
    scales: Vector


class Matrix(NamedTuple):
    """Two axes of 32-bit values, or none. Of an int64, that is the low half."""

    address: int  # 0 if there is none
    row: int  # strides in bytes
    column: int


class Problem(NamedTuple):
    q: Rows
    k: Pages
    v: Pages
    out: Rows
    lse: Matrix
    tokens: Int32
    kv_heads: Int32
    group: Divisor  # query heads per cache head

    sequences: Int32
    each: Int32  # the queries of every sequence, if there are no `q_starts`
    q_starts: Vector
    kv_lens: Vector
    homes: Vector  # `table_rows`, or `kv_starts` if there is no table
    home_count: Int32
    table: Matrix
    reach: Int32  # of the table, or of a cache without one
    page_size: Divisor

    scale: float
    scales: Vector
    behind: Int32  # a query sees this many keys before its own
    ahead: Int32  # and this many after it
    softcap: float  # 0 for none
    slopes: Vector
    sinks: Vector


def describe(call: hal.AttentionCall) -> Problem:
    cache, batch, table = call.cache, call.batch, call.batch.page_table
    k, v = cache.paged()
    behind = UNBOUNDED if call.window is None else call.window - 1
    scale, scales = _scale(call.scale)
    return Problem(
        q=Rows(call.q, *call.q.stride()),
        k=_pages(k, cache.k_scale),
        v=_pages(v, cache.v_scale),
        out=Rows(call.out, *call.out.stride()),
        lse=_matrix(call.lse),
        tokens=Int32(call.q.shape[0]),
        kv_heads=Int32(cache.kv_heads),
        group=divisor(call.q.shape[1] // cache.kv_heads),
        sequences=Int32(len(batch)),
        each=Int32(call.q.shape[0] // len(batch)),
        q_starts=vector(batch.q_starts),
        kv_lens=vector(batch.kv_lens),
        homes=vector(batch.kv_starts if table is None else batch.table_rows),
        home_count=Int32(min(UNBOUNDED, cache.pages if table is None else table.shape[0])),
        table=_matrix(table),
        reach=Int32(min(UNBOUNDED, cache.pages if table is None else table.shape[1] * cache.page_size)),
        page_size=divisor(cache.page_size),
        scale=scale,
        scales=scales,
        behind=Int32(behind),
        ahead=Int32(0 if call.causal else behind),
        softcap=call.softcap or 0.0,
        slopes=vector(call.alibi_slopes),
        sinks=vector(call.sinks),
    )


class Form(NamedTuple):
    """The part of a call that is compiled in, beside its dtypes."""

    key_size: int
    value_size: int
    aligned: bool
    biased: bool  # there is a soft cap or ALiBi, or a scale that may not be above 0
    fp8: bool
    native_fp8: bool  # and the GPU can convert it

    @classmethod
    def of(cls, call: hal.AttentionCall, arch: int) -> "Form":
        cache = call.cache
        aligned = is_aligned(call.q, cache.k, cache.v, call.out)
        aligned &= max(stride for pages in cache.paged() for stride in pages.stride()[:2]) < 2**32
        biased = call.softcap is not None or call.alibi_slopes is not None
        biased |= isinstance(call.scale, torch.Tensor) or call.scale < 1e-20
        return cls(cache.k.shape[-1], cache.v.shape[-1], aligned, biased, cache.is_fp8, cache.is_fp8 and arch >= 89)

    @property
    def key_width(self) -> int:
        return _padded(self.key_size)

    @property
    def value_width(self) -> int:
        return _padded(self.value_size)

    @property
    def widest(self) -> int:
        return max(self.key_width, self.value_width)

    def constants(self) -> dict[str, Any]:
        return {
            "DK": self.key_size,
            "DV": self.value_size,
            "ALIGNED": self.aligned,
            "BIASED": self.biased,
            "NATIVE_FP8": self.native_fp8,
        }


def _padded(size: int) -> int:
    return max(16, 2 ** math.ceil(math.log2(size)))


def _pages(pages: torch.Tensor, scale: float | torch.Tensor | None) -> Pages:
    """FP8 travels as bytes, since Triton has no such type before sm89."""
    page, token, head, channel = pages.stride()
    return Pages(pages.view(torch.uint8) if pages.itemsize == 1 else pages, page, token, head, channel, *_scale(scale))


def _scale(scale: float | torch.Tensor | None) -> tuple[float, Vector]:
    if isinstance(scale, torch.Tensor):
        return 1.0, vector(scale)
    return 1.0 if scale is None else float(scale), vector(None)


def _matrix(values: torch.Tensor | None) -> Matrix:
    if values is None:
        return Matrix(0, 0, 0)
    row, column = values.stride()
    return Matrix(values.data_ptr(), row * values.itemsize, column * values.itemsize)
