"""The producer's copy of FP8 latents that have a scale for each tile of channels. They pass through its registers.

Each SM sub-partition has only one producer warp, so no other warp converts while it waits for a load. The copy is
therefore software-pipelined by groups of rows: while one group is converted, the loads of the next are in flight, also
across KV blocks.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from hal_cuda.attention.cute.config import GROUP
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.copies import from_owner, own_piece
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import thread
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, chunks

SCALED_CHUNKS = 2  # chunks that have one fp32 scale
GROUPS_IN_FLIGHT = 2  # with more, the producer spills registers


class Row(NamedTuple):
    """The row that one lane has looked up."""

    address: Int64  # 0 if the row is not wanted
    scales: tuple[Int32, ...]  # the bits of its fp32 scales, or in `fp8_rows` its exponent bytes


class Block(NamedTuple):
    """A KV block whose first groups are being loaded."""

    row: Row
    words: tuple[Int32, ...]  # this thread's eight bytes of each chunk, group after group


def _chunks(config: Sm90Config) -> int:
    return chunks(config.traits.key_size)


def with_scales_at(address: Int64, scales: Int64, config: Sm90Config) -> Row:
    """Start the loads of a row's fp32 scales."""
    count = _chunks(config) // SCALED_CHUNKS
    return Row(address, tuple(memory.load_or(0, address != 0, scales + 4 * i)[0] for i in range(count)))


def _load_group(row: Row, group: int, config: Sm90Config) -> list[Int32]:
    address = from_owner(row.address, group)
    wanted, source = address != 0, address + Int64(8 * (thread() & 7))
    return [word for chunk in range(_chunks(config)) for word in memory.load_or(0, wanted, source + chunk * CHUNK, 2)]


def _scales_of_chunks(row: Row, group: int, config: Sm90Config) -> list[Int32]:
    words = [from_owner(word, group) for word in row.scales]
    return [words[chunk // SCALED_CHUNKS] for chunk in range(_chunks(config))]


def to_fp32(word: Int32) -> tuple[Float32, ...]:
    """Return a word's four FP8 values."""
    values = cute.arch.inline_ptx(
        "{ .reg .b16 a, b, c, d; .reg .b32 x, y; mov.b32 { a, b }, {$r0};"
        "cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b; mov.b32 { a, b }, x; mov.b32 { c, d }, y;"
        "cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; cvt.f32.f16 {$w2}, c; cvt.f32.f16 {$w3}, d; }",
        write_only_types=[Float32] * 4,
        read_only_args=[word],
    )
    return tuple(values)


def _convert(word: Int32, scale: Float32, config: Sm90Config) -> list[Int32]:
    """Return four FP8 values times a scale as two packed words, rounded once."""
    values = to_fp32(word)
    return [pack(values[i] * scale, values[i + 1] * scale, config) for i in (0, 2)]


def start(row: Row, config: Sm90Config) -> Block:
    """Start the loads of a work tile's first block."""
    return Block(row, tuple(word for group in range(GROUPS_IN_FLIGHT) for word in _load_group(row, group, config)))


def store(target: Int32, block: Block, following: Row, config: Sm90Config) -> Block:
    """Convert a block into shared memory, and start the loads of the one that follows it."""
    target, groups, words = own_piece(target), config.tile_n // GROUP, list(block.words)
    for group in range(groups):
        later = group + GROUPS_IN_FLIGHT
        for chunk, scale in enumerate(_scales_of_chunks(block.row, group, config)):
            pairs = [pair for _ in range(2) for pair in _convert(words.pop(0), scale.bitcast(Float32), config)]
            memory.store(target + (chunk * config.tile_n + group * GROUP) * CHUNK_BYTES, pairs)
        words += _load_group(block.row if later < groups else following, later % groups, config)
    return Block(following, tuple(words))
