"""`hopper`: `chunked_kda` for sm90. It has the Triton kernel's schedule and chain, and prepares and scans in CuTe."""

from collections.abc import Iterator

import torch

import hal
from hal_cuda.common.arguments import types_of
from hal_cuda.common.declaring import hopper_kernel
from hal_cuda.common.sm90.layout import WGMMA_ROWS
from hal_cuda.compile import cute_cache, driver
from hal_cuda.compile.binding import BoundKernel, Planner
from hal_cuda.delta import chunked
from hal_cuda.delta.params import Preparation, Scan
from hal_cuda.delta.sm90.config import MOST_CONSUMERS, TOKENS, WIDTH, Config

TILING = chunked.Tiling(TOKENS, WIDTH, MOST_CONSUMERS * WGMMA_ROWS)


class Prefill(chunked.Prefill):
    def _bind(self, call: hal.ChunkedKDACall, preparation: Preparation, scan: Scan) -> tuple[BoundKernel, BoundKernel]:
        preparing = cute_cache.load(_compile_prepare, Config(self._has_factors, types=types_of(preparation)))
        scanning = cute_cache.load(_compile_scan, Config(self._has_factors, call.state.itemsize, types_of(scan)))
        return self._binder.bind(preparing, preparation), self._binder.bind(scanning, scan)

    def _tile_rows(self, rows: int) -> int:
        """A consumer that has an SM to itself is faster. Its bits are the same."""
        return WGMMA_ROWS if rows <= WGMMA_ROWS * self._gpu.multiprocessors else TILING.rows


def _compile_prepare(config: Config) -> driver.Submit:
    from hal_cuda.compile.cute_entry import compile_for_sm90
    from hal_cuda.delta.sm90.prepare import launch

    return compile_for_sm90(launch, config)


def _compile_scan(config: Config) -> driver.Submit:
    from hal_cuda.compile.cute_entry import compile_for_sm90
    from hal_cuda.delta.sm90.scan import launch

    return compile_for_sm90(launch, config)


def _declines(call: hal.ChunkedKDACall) -> Iterator[str]:
    if {call.q.dtype, call.raw_g.dtype} != {torch.bfloat16} or call.state.dtype == torch.float16:
        got = f"{call.q.dtype}, {call.raw_g.dtype} and {call.state.dtype}"
        yield f"needs q and raw_g in bf16, and a state in fp32 or bf16, got {got}"
    key_size, value_size = call.q.shape[2], call.v.shape[2]
    if key_size != WIDTH or value_size % TILING.rows:
        yield f"needs keys of {WIDTH} channels and values of a multiple of {TILING.rows}, got {key_size, value_size}"
    elif not chunked.is_dense(call, TILING):
        yield "needs rows of channels that are contiguous, and start at multiples of 16 bytes"


@hopper_kernel("chunked_kda", options=chunked.OPTIONS, declines=_declines)
def hopper_chunked_kda(call: hal.ChunkedKDACall) -> Planner[hal.ChunkedKDACall]:
    return Prefill(call, TILING).plan
