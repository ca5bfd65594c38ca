"""The operands and accumulators of WGMMA.

Of each 8 columns of an accumulator, a thread has two in each of its two rows: element `4j + 2h + e` is column `8j + 2 *
lane_in_quad + e` of its row h. Packed in pairs, that is also the register layout of an A operand.
"""

from cutlass import AddressSpace, Float8E4M3FN, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from hal_cuda.common.cute_dtypes import Typed, element
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES

SWIZZLE = 3, 4, 3
WGMMA_K, FP8_K = 16, 32  # K of one WGMMA, for 16-bit operands and for FP8


def tile(address: Int32, rows: int, chunks: int, config: Typed, stored_rows: int | None = None) -> cute.Tensor:
    """Return a swizzled `[rows, channels]` tensor in shared memory."""
    pointer = cute.make_ptr(element(config), address, AddressSpace.smem, assumed_align=1024)
    pointer = cute.recast_ptr(pointer, cute.make_swizzle(*SWIZZLE), dtype=element(config))
    shape, stride = ((CHUNK, chunks), (1, (stored_rows or rows) * CHUNK)) if chunks > 1 else (CHUNK, 1)
    return cute.make_tensor(pointer, cute.make_layout((rows, shape), stride=(CHUNK, stride)))


def fp8_tile(address: Int32, rows: int, chunks: int, stored_rows: int) -> cute.Tensor:
    """Return a swizzled `[rows, channels]` tensor of FP8 in shared memory."""
    pointer = cute.make_ptr(Float8E4M3FN, address, AddressSpace.smem, assumed_align=1024)
    pointer = cute.recast_ptr(pointer, cute.make_swizzle(*SWIZZLE), dtype=Float8E4M3FN)
    layout = cute.make_layout((rows, (CHUNK_BYTES, chunks)), stride=(CHUNK_BYTES, (1, stored_rows * CHUNK_BYTES)))
    return cute.make_tensor(pointer, layout)


def transposed(operand: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(operand.iterator, cute.select(operand.layout, [1, 0]))


def new_fragment_c(columns: int) -> cute.Tensor:
    """Return registers for an fp32 accumulator of 64 rows."""
    return cute.make_rmem_tensor(((2, 2, columns // 8), 1, 1), Float32)


def new_fragment_a(columns: int) -> cute.Tensor:
    """Return registers for an A operand of 64 rows, with two elements packed in each word."""
    return cute.make_rmem_tensor(columns // 4, Int32)


def from_registers(words: cute.Tensor, step: int, config: Typed) -> cute.Tensor:
    return cute.make_tensor(cute.recast_ptr(words.iterator + 4 * step, dtype=element(config)), ((2, 2, 2), 1))


def operand_a(mma: cute.TiledMma, operand: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_A(mma.get_slice(0).partition_A(operand))


def operand_b(mma: cute.TiledMma, operand: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_B(mma.get_slice(0).partition_B(operand))


def issue(mma: cute.TiledMma, fragment: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: bool) -> None:
    atom = cute.make_mma_atom(mma.op)
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    cute.gemm(atom, fragment, a, b, fragment)


def wait_wgmma(pending: int = 0) -> None:
    """Wait until at most `pending` of the issued GEMMs are still running."""
    warpgroup.wait_group(pending)
