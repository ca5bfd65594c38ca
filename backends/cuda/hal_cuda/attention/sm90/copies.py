"""The producer's asynchronous copies into shared memory: by TMA, and by `cp.async`."""

import math
from typing import NamedTuple

from cutlass import AddressSpace, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from hal_cuda.attention.cute.config import GROUP
from hal_cuda.attention.cute.warpgroups import warp_in_warpgroup
from hal_cuda.attention.params import Pages
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane, thread
from hal_cuda.common.cute_dtypes import element
from hal_cuda.common.ptx import where
from hal_cuda.common.sequences import UNBOUNDED
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, chunks
from hal_cuda.common.sm90.wgmma import SWIZZLE, tile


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


def from_owner(value: Int32 | Int64, group: int) -> Int32 | Int64:
    """Return a value of the row that this thread copies with seven others, from the lane that looked it up."""
    return memory.shuffle(value, 4 * group + (lane() >> 3))


def own_piece(target: Int32) -> Int32:
    """Return the address of the 16 bytes that this thread writes in a tile's first chunk and group."""
    return target + memory.swizzled(thread() >> 3, thread() & 7)


def from_quad_owner(value: Int32 | Int64, part: int) -> Int32 | Int64:
    """Like `from_owner`, when four threads share a row. `part` counts the block's runs of `QUAD_ROWS` rows."""
    return memory.shuffle(value, 8 * part + (lane() >> 2))


def quad_pieces(target: Int32) -> list[Int32]:
    """Like `own_piece`, when four threads share a row. Each writes two pieces of 16 bytes."""
    row = GROUP * (lane() >> 4) + 4 * warp_in_warpgroup() + (lane() >> 2 & 3)  # see `lookups.own_row`
    return [target + memory.swizzled(row, 2 * memory.lane_in_quad() + i) for i in (0, 1)]


def copy_piece(target: Int32, target_offset: int, source: Int64, offset: int, count: Int32, policy: Int64) -> None:
    """Copy 16 bytes with `cp.async`, or write zeros if `count` is 0."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B "
        f"[{{$r0}} + {target_offset}], [{{$r1}} + {offset}], 16, {{$r2}}, {{$r3}};",
        read_only_args=[target, source, count, policy],
    )


def copy_cp_async(target: Int32, address: Int64, rows: int, size: int, policy: Int64) -> None:
    """Gather rows of `size` bytes with `cp.async`. One with the address 0 becomes zeros, as does a chunk's rest."""
    target, own = own_piece(target), 16 * (thread() & 7)
    for group in range(rows // GROUP):
        row = from_owner(address, group)
        count, source = where(row != 0, Int32(16), 0), row + Int64(own)
        for chunk in range(math.ceil(size / CHUNK_BYTES)):
            left, offset = size - chunk * CHUNK_BYTES, (chunk * rows + group * GROUP) * CHUNK_BYTES
            wanted = count if left >= CHUNK_BYTES else where(own < left, count, 0)
            copy_piece(target, offset, source, chunk * CHUNK_BYTES, wanted, policy)


def prefetch_row(address: Int64, count: int) -> None:
    """Prefetch `count` bytes of a row into L2, unless its address is 0."""
    for start in sorted({*range(0, count, CHUNK_BYTES), count - 1}):
        memory.run_if(address != 0, f"prefetch.global.L2 [{{$r0}} + {start}];", address)
