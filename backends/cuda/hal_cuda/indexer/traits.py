"""The indexer kernel's compile-time traits, and how many of its programs fit on an SM. Tuned on an H100."""

import math
from typing import NamedTuple

import torch

from hal_cuda import platform
from hal_cuda.common.arguments import ELEMENTS, is_aligned, power_of_two
from hal_cuda.indexer.params import Call

KEYS, WARPS = 64, 4  # keys per MMA tile, and warps per program
MAX_TILE_QUERIES, MAX_TILE_HEADS = 8, 64
REGISTERS_PER_SM = 1 << 16
EXTRA_SHARED_BYTES = 4096  # per program, for its reductions and for what the driver reserves


class ArchLimits(NamedTuple):
    """The limits that depend on the GPU's architecture."""

    max_mma_n: int  # the most columns (queries times heads) in one MMA tile
    max_resident: int  # the most programs per SM


# Keyed by the major compute capability.
ARCH_LIMITS = {
    8: ArchLimits(max_mma_n=128, max_resident=2),
    9: ArchLimits(max_mma_n=256, max_resident=4),
}
DEFAULT_LIMITS = ArchLimits(max_mma_n=64, max_resident=2)


class Traits(NamedTuple):
    """The kernel's compile-time constants. An MMA tile is `tile_keys` by `tile_queries * tile_heads`."""

    head_size: int  # D
    block_d: int  # D rounded up to a power of two
    num_heads: int
    tile_heads: int
    tile_queries: int
    tile_keys: int
    mma_dtype: str  # Triton's name for the dtype that both operands are converted to
    native_fp8: bool  # the GPU has FP8 instructions
    dense: bool  # pages, queries and rows of scores are contiguous, and pages and queries are aligned
    tile_in_one_page: bool  # so a tile of keys needs only one lookup in the page table
    whole_tiles: bool  # and all of its rows lie in the cache, even past the sequence's last key


class Plan(NamedTuple):
    traits: Traits
    stages: int
    resident: int  # programs per SM: one sums over its heads while another runs its MMA

    @property
    def registers(self) -> int:
        """The most registers per thread that still let `resident` programs share an SM."""
        return min(255, REGISTERS_PER_SM // (32 * WARPS * self.resident) // 8 * 8)


def heads_in_tile(num_heads: int) -> int:
    return min(power_of_two(num_heads, 16), MAX_TILE_HEADS)


def plan(call: Call, gpu: platform.Gpu) -> Plan:
    """Choose the traits, the pipeline stages and the occupancy for a call.

    The order in which a score is summed depends only on the dtypes and the heads, which keeps it batch-invariant.
    """
    (tokens, num_heads, head_size), cache = call.q.shape, call.cache
    limits = ARCH_LIMITS.get(gpu.arch // 10, DEFAULT_LIMITS)
    native_fp8, dense = gpu.has_fp8, is_dense(call)
    tile_in_one_page = not cache.is_paged or cache.page_size % KEYS == 0
    wider = call.q.dtype if cache.is_fp8 else cache.dtype
    mma_dtype = ELEMENTS.get(wider, "fp8e4nv" if native_fp8 else "fp16")
    block_d = power_of_two(head_size, 32)
    row_bytes = block_d * (2 if mma_dtype == "fp16" else wider.itemsize)
    tile_heads = 16 if wider == torch.float32 else heads_in_tile(num_heads)

    # With fp32 (no tensor cores) or strided data (no vector loads), large tiles would only spill registers.
    fast = dense and wider != torch.float32
    stages = 1 if not fast else 3 if row_bytes <= 256 else 2

    def programs_that_fit(tile_queries: int) -> int:
        shared_rows = tile_queries * tile_heads + max(stages - 1, 1) * KEYS
        return gpu.shared_bytes // (shared_rows * row_bytes + EXTRA_SHARED_BYTES)

    tile_queries = 1
    # FP8 queries on a wider cache are too rare to be worth more compiled variants.
    if fast and call.q.itemsize >= cache.keys.itemsize:
        mean_queries = math.ceil(tokens / len(call.batch))
        tile_queries = min(power_of_two(mean_queries), limits.max_mma_n // tile_heads, MAX_TILE_QUERIES)
    while tile_queries > 1 and programs_that_fit(tile_queries) < 2:
        tile_queries //= 2

    # A thread holds its fragments of the accumulator, the weights and the keys, and some addresses.
    registers = tile_queries * tile_heads * 3 // 4 + row_bytes // 8 + (16 if tile_in_one_page else 40)
    resident = min(REGISTERS_PER_SM // (32 * WARPS * registers), limits.max_resident) if fast else 2
    traits = Traits(
        head_size,
        block_d,
        num_heads,
        tile_heads,
        tile_queries,
        KEYS,
        mma_dtype,
        native_fp8,
        dense,
        tile_in_one_page,
        tile_in_one_page and cache.is_paged,
    )
    return Plan(traits, stages, max(1, min(resident, programs_that_fit(tile_queries))))


def is_dense(call: Call) -> bool:
    """Return whether the call has the layout that `Traits.dense` describes."""
    cache = call.cache
    parts = [cache.keys] if cache.scales is None else [cache.keys, cache.scales]
    pieces = [call.q[0], call.weights[0], *(part[0] if cache.is_paged else part for part in parts)]
    if call.op == "indexer_scores":
        pieces.append(call.out[0])
    strides_fit_32_bits = all(part.stride(0) < 2**32 for part in parts)
    return strides_fit_32_bits and all(piece.is_contiguous() for piece in pieces) and is_aligned(call.q, cache.keys)
