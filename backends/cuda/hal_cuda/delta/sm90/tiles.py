"""Tiles of a part's 64 tokens: their rows in global memory, their GEMMs, and their accumulators."""

from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from quack.sm90_utils import make_tiled_mma

from hal_cuda.common import cute_block
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arrays import Array
from hal_cuda.common.cute_block import lane, thread
from hal_cuda.common.cute_dtypes import element, pack
from hal_cuda.common.sm90 import wgmma
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES
from hal_cuda.common.sm90.wgmma import WGMMA_K
from hal_cuda.delta.params import Sizes
from hal_cuda.delta.records import Part
from hal_cuda.delta.sm90.config import TOKENS, Config

ROWS_AT_ONCE = 16  # that a warpgroup moves, with 16 bytes for each thread


def warp() -> Int32:
    """Return this warp's index in its warpgroup."""
    return cute_block.warp() & 3


def own_row() -> Int32:
    """Return the first of this thread's two rows in an accumulator. The other is 8 further."""
    return 16 * warp() + (lane() >> 2)


def row_address(array: Array, token: Int32, head: Int32) -> Int64:
    """Return the address of a row of a 16-bit `[T, H, channels]` array."""
    return array.start + 2 * (Int64(token) * array.strides[0] + Int64(head) * array.strides[1])


def scratch_address(buffer: Int64, sizes: Sizes, local_head: Int32, part: Part, channels: int) -> Int64:
    """Return the address of a part's first row in a scratch buffer."""
    return buffer + (Int64(local_head) * Int64(sizes.tokens) + Int64(part.first)) * (2 * channels)


def gemm(acc: cute.Tensor, a: cute.Tensor, b: Int32, config: Config, *, transposes_b: bool, adds: bool = False) -> None:
    """Issue `acc = a @ b`, or with `adds` `acc += a @ b`. `a` is in registers, and `b` is the address of a tile."""
    columns, depth = 2 * cute.size(acc), 4 * cute.size(a)
    mma = make_tiled_mma(element(config), "K", "K" if transposes_b else "MN", columns, "RS")
    tile = wgmma.tile(b, TOKENS, (depth if transposes_b else columns) // CHUNK, config)
    operand = wgmma.operand_b(mma, tile if transposes_b else wgmma.transposed(tile))
    warpgroup.fence()
    for step in range(depth // WGMMA_K):
        wgmma.issue(mma, acc, wgmma.from_registers(a, step, config), operand[None, None, step], adds or step > 0)
    warpgroup.commit_group()


def rounded(acc: cute.Tensor, config: Config) -> cute.Tensor:
    """Return an accumulator as an A operand."""
    words = wgmma.new_fragment_a(2 * cute.size(acc))
    for i in range(cute.size(words)):
        words[i] = pack(acc[2 * i], acc[2 * i + 1], config)
    return words


def load_floats(address: Int32, count: int = 1) -> list[Float32]:
    """Load consecutive floats from shared memory."""
    words = (word for start in range(0, count, 4) for word in memory.load(address + 4 * start, min(count, 4)))
    return [word.bitcast(Float32) for word in words]


def of_columns(floats: Int32, j: int) -> list[Float32]:
    """Return the floats of the two columns that this thread has among an accumulator's `[8j, 8j + 8)`."""
    return load_floats(floats + 8 * memory.lane_in_quad() + 32 * j, 2)


def scale_columns(acc: cute.Tensor, factors: Int32) -> None:
    """Multiply each column by its float in shared memory."""
    for j in range(cute.size(acc) // 4):
        for i, factor in enumerate(2 * of_columns(factors, j), 4 * j):
            acc[i] *= factor


def copy_out(tile: Int32, first: Int64, row_bytes: Int64 | int, rows: Int32) -> None:
    """Copy the first `rows` rows of a tile of 64 channels to global memory, with a warpgroup."""
    row, vector = (thread() >> 3) % ROWS_AT_ONCE, thread() & 7
    source, target = tile + memory.swizzled(row, vector), first + Int64(row) * row_bytes + Int64(16 * vector)
    loaded = {start: memory.load(source + start * CHUNK_BYTES, 4) for start in range(0, TOKENS, ROWS_AT_ONCE)}
    for start, words in loaded.items():
        memory.store(target + start * row_bytes, words, row + start < rows)
