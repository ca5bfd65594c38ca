"""The producer's three copies into shared memory: by TMA, by `cp.async`, and through registers to dequantize FP8."""

import math
from collections.abc import Callable
from typing import NamedTuple

from cutlass import AddressSpace, Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from hal_cuda.attention.cute import memory
from hal_cuda.attention.cute.config import GROUP
from hal_cuda.attention.cute.numerics import element, pack
from hal_cuda.attention.params import Pages
from hal_cuda.attention.sm90 import pipeline
from hal_cuda.attention.sm90.configs import CHUNK, CHUNK_BYTES, Sm90Config, chunks
from hal_cuda.attention.sm90.mma import SWIZZLE, tile
from hal_cuda.common.cute_block import lane, thread
from hal_cuda.common.ptx import maximum, where
from hal_cuda.common.sequences import UNBOUNDED

SCALED_CHUNKS = 2  # chunks of an FP8 latent that have one scale


class TmaDescriptor(NamedTuple):
    """The TMA copy atom for one tensor of the cache, and its coordinate tensor."""

    atom: cute.CopyAtom
    tensor: cute.Tensor


def make_tma_descriptor(pages: Pages, size: int, heads: Int32, config: Sm90Config) -> TmaDescriptor:
    """Make a descriptor on the host. Only keys that were looked up are copied, so tokens and pages need no bounds."""
    pointer = cute.make_ptr(element(config), pages.pointer, AddressSpace.gmem, assumed_align=16)
    strides = [cute.assume(where(stride > 0, stride, 8), divby=8) for stride in (pages.token, pages.head, pages.page)]
    unbounded = where(heads > 0, Int32(UNBOUNDED), 1)  # as a constant, the DSL would multiply it out
    tensor = cute.make_tensor(
        pointer, cute.make_layout((unbounded, size, heads, unbounded), stride=(strides[0], 1, *strides[1:]))
    )
    smem_layout = cute.make_composed_layout(
        cute.make_swizzle(*SWIZZLE), 0, cute.make_layout((GROUP, CHUNK), stride=(CHUNK, 1))
    )
    return TmaDescriptor(
        *cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), tensor, smem_layout, (GROUP, CHUNK))
    )


def copy_tma(
    target: Int32,
    descriptor: TmaDescriptor,
    coordinates: tuple[Int32, Int32, Int32],
    size: int,
    barrier: Int32,
    policy: Int64,
    config: Sm90Config,
) -> None:
    """Copy all chunks of the `GROUP` keys that start at (offset in page, head, page). One warp calls this."""
    offset, head, page = coordinates
    tensor = cute.domain_offset((offset, 0), descriptor.tensor[None, None, head, page])
    for chunk in range(chunks(size)):
        gmem_tile = cute.group_modes(cute.local_tile(tensor, (GROUP, CHUNK), (0, chunk)), 0, 2)
        smem_tile = cute.group_modes(tile(target + chunk * config.tile_n * CHUNK_BYTES, GROUP, 1, config), 0, 2)
        smem_tile, gmem_tile = cpasync.tma_partition(descriptor.atom, 0, cute.make_layout(1), smem_tile, gmem_tile)
        cute.copy(descriptor.atom, gmem_tile, smem_tile, tma_bar_ptr=pipeline.as_barrier(barrier), cache_policy=policy)


def _from_owner(address: Int64, group: int) -> Int64:
    """Return the address of the row that this thread copies with seven others, from the lane that looked it up."""
    return memory.shuffle(address, 4 * group + (lane() >> 3))


def _own_piece(target: Int32) -> Int32:
    return target + memory.swizzled(thread() >> 3, thread() & 7)


def copy_cp_async(target: Int32, address: Int64, rows: int, size: int, policy: Int64) -> None:
    """Gather rows of `size` bytes with `cp.async`. One with the address 0 becomes zeros, as does a chunk's rest."""
    target, own = _own_piece(target), 16 * (thread() & 7)
    for group in range(rows // GROUP):
        row = _from_owner(address, group)
        count, source = where(row != 0, Int32(16), 0), row + Int64(own)
        for chunk in range(math.ceil(size / CHUNK_BYTES)):
            left, offset = size - chunk * CHUNK_BYTES, (chunk * rows + group * GROUP) * CHUNK_BYTES
            cute.arch.inline_ptx(
                "cp.async.cg.shared.global.L2::cache_hint.L2::128B "
                f"[{{$r0}} + {offset}], [{{$r1}} + {chunk * CHUNK_BYTES}], 16, {{$r2}}, {{$r3}};",
                read_only_args=[target, source, count if left >= CHUNK_BYTES else where(own < left, count, 0), policy],
            )


def prefetch_row(address: Int64, count: int) -> None:
    """Prefetch `count` bytes of a row into L2, unless its address is 0."""
    for start in sorted({*range(0, count, CHUNK_BYTES), count - 1}):
        memory.run_if(address != 0, f"prefetch.global.L2 [{{$r0}} + {start}];", address)


def _dequantize(word: Int32, scale: Float32, config: Sm90Config) -> list[Int32]:
    """Return four FP8 values times a scale as two packed words, rounded once."""
    values = cute.arch.inline_ptx(
        "{ .reg .b16 a, b, c, d; .reg .b32 x, y; mov.b32 { a, b }, {$r0};"
        "cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b; mov.b32 { a, b }, x; mov.b32 { c, d }, y;"
        "cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; cvt.f32.f16 {$w2}, c; cvt.f32.f16 {$w3}, d; }",
        write_only_types=[Float32] * 4,
        read_only_args=[word],
    )
    return [pack(values[i] * scale, values[i + 1] * scale, config) for i in (0, 2)]


ReadScales = Callable[[Int64, Boolean], list[Int32]]
"""From a row's word for its scales, and whether the row is wanted, to the bits of each chunk's fp32 scale."""


def load_scales(count: int) -> ReadScales:
    """Read fp32 scales from their address."""

    def read(address: Int64, wanted: Boolean) -> list[Int32]:
        scales = [memory.load_or(0, wanted, address + 4 * i)[0] for i in range(count // SCALED_CHUNKS)]
        return [scales[chunk // SCALED_CHUNKS] for chunk in range(count)]

    return read


def decode_exponents(count: int) -> ReadScales:
    """Make a scale from each byte of a word. That of the byte 0, 2^-127, is subnormal."""
    return lambda word, _: [maximum((Int32(word >> 8 * chunk) & 0xFF) << 23, 1 << 22) for chunk in range(count)]


def copy_dequantized(target: Int32, address: Int64, scales: Int64, read_scales: ReadScales, config: Sm90Config) -> None:
    """Load FP8 rows, scale them and store them, as many groups at a time as the producer has registers for."""
    target, at_once = _own_piece(target), 2 if config.consumers == 2 else 4
    for first in range(0, config.tile_n // GROUP, at_once):
        fetched = []
        for group in range(first, first + at_once):
            row, row_scales = _from_owner(address, group), _from_owner(scales, group)
            wanted, source = row != 0, row + Int64(8 * (thread() & 7))
            for chunk, factor in enumerate(read_scales(row_scales, wanted)):
                words = memory.load_or(0, wanted, source + chunk * CHUNK, 2)
                fetched.append(((chunk * config.tile_n + group * GROUP) * CHUNK_BYTES, words, factor))
        for offset, words, factor in fetched:
            scale = factor.bitcast(Float32)
            memory.store(target + offset, [pair for word in words for pair in _dequantize(word, scale, config)])
