"""The GEMMs of up to 64 rows on an FP8 cache with one scale for each head. K and V stay FP8 in shared memory.

In the transposed GEMMs they are the A operand, which WGMMA can take from registers. So a consumer loads them with
`ldmatrix`, widens them, and multiplies. Nothing is rounded on the way:

- They widen to fp16, which takes one instruction for two values, where bf16 would take four.
- Q must then be fp16 too. Each row is first scaled by a power of two, so that a bf16 row fits fp16's range.
- That power and the cache's scales are applied in fp32, to the scores and to the output.

`ldmatrix` moves pairs of bytes, so a thread gets other channels than an fp16 fragment would have. For K, the channels
of Q are permuted to match. For V, a thread ends up with two adjacent channels of O, which the epilogue knows.

If the caller's queries are FP8, S comes from `mma.gemm_qk_fp8` on the stored bytes, and only V is widened.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from cutlass import Float32, Int32, cute

from hal_cuda.attention.cute import output
from hal_cuda.attention.cute.numerics import magnitude
from hal_cuda.attention.cute.warpgroups import sync_consumer, warp_in_warpgroup
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.sm90 import mma
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax_transposed import own_rows
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import pack, unpack
from hal_cuda.common.ptx import maximum, where
from hal_cuda.common.sm90 import wgmma
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, WGMMA_ROWS, chunks

FP32_BIAS, FP32_MANTISSA = 127, 23
ROW_MAX_EXPONENT = 14  # of a row's largest element in fp16


def _power_of_two(biased_exponent: Int32) -> Float32:
    return (biased_exponent << FP32_MANTISSA).bitcast(Float32)


def _exponent_of_row(words: Iterable[Int32], config: Sm90Config) -> Int32:
    """Return the biased exponent of the largest magnitude in the quad's `words`, or one that is safe to invert."""
    largest = Float32(0)
    for word in words:
        for value in unpack(word, config):
            largest = cute.arch.fmax(largest, cute.math.absf(value))
    for distance in (1, 2):
        largest = cute.arch.fmax(largest, cute.arch.shuffle_sync_bfly(largest, distance))
    return maximum(largest.bitcast(Int32) >> FP32_MANTISSA, ROW_MAX_EXPONENT + 1)


def _convert_row(queries: Int32, row: Int32, scale: Float32, config: Sm90Config) -> None:
    """Convert one row of Q in place with a quad, and store the factor that its scores need."""
    pieces = [queries + memory.swizzled(row, 2 * memory.lane_in_quad() + half) for half in (0, 1)]
    offsets = [chunk * config.tile_m * CHUNK_BYTES for chunk in range(config.key_chunks)]
    loaded = [[word for piece in pieces for word in memory.load(piece + offset, 4)] for offset in offsets]
    exponent = _exponent_of_row(itertools.chain(*loaded), config)
    multiplier = _power_of_two(2 * FP32_BIAS + ROW_MAX_EXPONENT - exponent)
    multiplier = where(scale < 0, -multiplier, multiplier)
    for offset, words in zip(offsets, loaded, strict=True):
        pairs = [unpack(word, config) for word in words]
        converted = [pack(low * multiplier, high * multiplier, config.of_operands) for low, high in pairs]
        for half, piece in enumerate(pieces):
            memory.store(piece + offset, converted[half::2])
    factor = magnitude(scale * _power_of_two(exponent - ROW_MAX_EXPONENT))
    memory.store(memory.shared(config.memory.row_values) + 16 * row, [factor], memory.lane_in_quad() == 0)


@cute.jit
def _convert_rows(queries: Int32, scale: Float32, consumer: Int32, config: Sm90Config) -> None:
    first = 8 * warp_in_warpgroup()  # a consumer has at most 32 rows, one for each quad
    if first < config.consumer_rows:
        _convert_row(queries, consumer * config.consumer_rows + first + (lane() >> 2), scale, config)


def convert_queries(
    p: AttentionParams, kv_head: Int32, queries: Int32, scale: Float32, consumer: Int32, config: Sm90Config
) -> list[Float32]:
    """Make a consumer's rows of Q the fp16 operand. Return what to multiply the scores of this thread's rows by.

    That is `scale` times the keys' scale, over the row's power of two. Its sign goes into Q.
    """
    scale = scale * output.read_scale(p.k_scale, kv_head)
    sync_consumer(consumer)  # the last work tile's row sums have been read
    _convert_rows(queries, scale, consumer, config)
    cute.arch.fence_view_async_shared()
    sync_consumer(consumer)
    addresses = [memory.shared(config.memory.row_values) + 16 * row for row in own_rows(consumer, config)]
    return [memory.load(address)[0].bitcast(Float32) for address in addresses]


def to_fp16(word: Int32) -> list[Int32]:
    """Return four FP8 values as two words of fp16."""
    code = "{ .reg .b16 a, b; mov.b32 { a, b }, {$r0}; cvt.rn.f16x2.e4m3x2 {$w0}, a; cvt.rn.f16x2.e4m3x2 {$w1}, b; }"
    return list(cute.arch.inline_ptx(code, write_only_types=[Int32] * 2, read_only_args=[word]))


def _key_fragments(words: list[Int32]) -> list[Int32]:
    """Return 32 channels of this warp's 16 keys as the A fragments of two WGMMAs."""
    pairs = zip(map(to_fp16, words[::2]), map(to_fp16, words[1::2]), strict=True)
    return [word for upper, lower in pairs for word in (upper[0], lower[0], upper[1], lower[1])]


def _value_fragments(words: list[Int32]) -> list[Int32]:
    """Return this warp's 16 channels of 32 keys, loaded transposed, as the A fragments of two WGMMAs."""
    return [half for word in words for half in to_fp16(Int32(cute.arch.prmt(word, word, 0x3120)))]


def _key_columns(config: Sm90Config) -> list[tuple[int, int]]:
    """Return the chunk and the first 16-byte piece of each 32 channels of a key in shared memory."""
    sizes = config.traits.key_size, config.traits.rope_size
    first_chunks = 0, config.stored_chunks(sizes[0])
    return [
        (first + channel // CHUNK_BYTES, channel % CHUNK_BYTES // 16)
        for size, first in zip(sizes, first_chunks, strict=True)
        for channel in range(0, chunks(size) * CHUNK, 32)
    ]


def _qk_steps(keys: Int32, partials: Sequence[cute.Tensor], config: Sm90Config) -> Iterator[mma.StepPair]:
    row = 16 * warp_in_warpgroup() + (lane() & 15)
    for column, (chunk, piece) in enumerate(_key_columns(config)):
        for m in range(config.tile_n // WGMMA_ROWS):
            start = (chunk * config.tile_n + m * WGMMA_ROWS) * CHUNK_BYTES
            words = memory.load_fragment(keys + memory.swizzled(row, piece + (lane() >> 4)) + start)
            both = 2 * column, 2 * column + 1
            yield words, [mma.Step(partials[k % len(partials)], m, k, k >= len(partials)) for k in both]


def _pv_steps(values: Int32, acc_o: cute.Tensor, config: Sm90Config) -> Iterator[mma.StepPair]:
    for key in range(0, config.tile_n, 32):
        for m in range(config.value_chunks):
            own = memory.swizzled(lane(), 4 * (m % 2) + warp_in_warpgroup())
            words = memory.load_fragment(values + own + (m // 2 * config.tile_n + key) * CHUNK_BYTES, transposed=True)
            yield words, [mma.Step(acc_o, m, key // wgmma.WGMMA_K + i, True) for i in (0, 1)]


def gemm_qk(queries: Int32, keys: Int32, config: Sm90Config) -> cute.Tensor:
    """Compute `K @ Q.T`, wait for it, and return it. As in `mma.gemm_qk_transposed`, it uses several accumulators."""
    tiles = config.tile_n // WGMMA_ROWS
    count = max(1, 4 // (tiles * config.consumers * config.consumer_rows // 16))
    scores, *others = partials = [mma.new_transposed_fragment(tiles, config) for _ in range(count)]
    mma.gemm_from_registers(_qk_steps(keys, partials, config), _key_fragments, queries, config.key_chunks, config)
    for other in others:
        scores.store(scores.load() + other.load())
    return scores


def gemm_pv(acc_o: cute.Tensor, probs: Int32, values: Int32, config: Sm90Config) -> None:
    """Compute `acc_o += V.T @ P.T`, and wait for it."""
    mma.gemm_from_registers(_pv_steps(values, acc_o, config), _value_fragments, probs, config.tile_n // CHUNK, config)
