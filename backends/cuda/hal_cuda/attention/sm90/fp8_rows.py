"""The producer's copy of `compressed_attention`'s FP8 latents, which have an exponent byte for each chunk.

As in `dequantize`, a warp that waits for a load converts nothing. These rows are narrower and leave shared memory to
spare, so a whole KV block can be in flight: `cp.async` brings its bytes into a staging buffer, and registers take the
chunks that do not fit there. Four threads share a row, and each has a row in either half of the block. A thread reads
back only what it has copied itself, so it needs no barrier.
"""

import torch
from cutlass import Float32, Int32, Int64, cute

from hal_cuda.attention.cute.compressed_rows import Found
from hal_cuda.attention.sm90 import copies
from hal_cuda.attention.sm90.configs import QUAD_ROWS, STAGED_CHUNK_BYTES, Sm90Config
from hal_cuda.attention.sm90.dequantize import Block, Row, to_fp32
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import thread
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import where
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, chunks


def row_of(found: Found) -> Row:
    """Start the load of a row's exponent bytes."""
    return Row(found.fp8_latent(), tuple(memory.load_or(0, found.exponents != 0, found.exponents, 2)))


def _slot(half: int, chunk: int, config: Sm90Config) -> Int32:
    """Return where this thread's 16 bytes of a chunk are staged."""
    return memory.shared(config.memory.staging + (2 * chunk + half) * STAGED_CHUNK_BYTES // 2) + 16 * thread()


def _load_half(row: Row, half: int, policy: Int64, config: Sm90Config) -> list[Int32]:
    """Start the loads of half a block, as one `cp.async` group. Return the words that come through registers."""
    address = copies.from_quad_owner(row.address, half)
    wanted, source = address != 0, address + Int64(16 * memory.lane_in_quad())
    for chunk in range(config.staged_chunks):
        copies.copy_piece(_slot(half, chunk, config), 0, source, chunk * CHUNK, where(wanted, Int32(16), 0), policy)
    cute.arch.cp_async_commit_group()
    others = range(config.staged_chunks, chunks(config.traits.listed_latent))
    return [word for chunk in others for word in memory.load_or(0, wanted, source + chunk * CHUNK, 4)]


def _scales(row: Row) -> list[Int32]:
    """Return a row's exponent bytes as pairs of bf16 scales. The byte 0 means 2^-127, a subnormal."""
    code = (
        "{ .reg .b32 bits, least; prmt.b32 bits, {$r0}, 0, {$r1}; shl.b32 bits, bits, 7;"
        "mov.b32 least, 0x400040; max.u16x2 {$w0}, bits, least; }"
    )
    return [
        cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[word, Int32(two_bytes)])
        for word in row.scales
        for two_bytes in (0x4140, 0x4342)
    ]


def _convert(word: Int32, scales: Int32, which: int, config: Sm90Config) -> list[Int32]:
    """Return four FP8 values times one of a pair of scales as two packed words, rounded once."""
    values = to_fp32(word)
    if config.dtype != torch.bfloat16:
        scale = (scales & -0x10000 if which else scales << 16).bitcast(Float32)
        return [pack(values[i] * scale, values[i + 1] * scale, config) for i in (0, 2)]
    code = (  # bf16 holds both factors exactly, so one instruction can scale two values
        "{ .reg .b16 s0, s1; .reg .b32 pair, both; prmt.b32 pair, {$r0}, {$r1}, 0x7632; mov.b32 { s0, s1 }, {$r2};"
        f"mov.b32 both, {{ s{which}, s{which} }}; mul.rn.bf16x2 {{$w0}}, pair, both; }}"
    )
    pairs = ([value.bitcast(Int32) for value in values[i : i + 2]] for i in (0, 2))
    return [cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[*pair, scales]) for pair in pairs]


def start(row: Row, policy: Int64, config: Sm90Config) -> Block:
    """Start the loads of a work tile's first block."""
    cute.arch.cp_async_wait_group(0)  # the previous tile's look-ahead has written zeros to the same slots
    return Block(row, tuple(word for half in (0, 1) for word in _load_half(row, half, policy, config)))


def store(target: Int32, block: Block, following: Row, policy: Int64, config: Sm90Config) -> Block:
    """Convert a block into shared memory, and start the loads of the one that follows it."""
    pieces = copies.quad_pieces(target)
    held, all_scales, loading = len(block.words) // 2, _scales(block.row), []
    for half in (0, 1):
        scales = [copies.from_quad_owner(pair, half) for pair in all_scales]
        cute.arch.cp_async_wait_group(1)
        words = [word for chunk in range(config.staged_chunks) for word in memory.load(_slot(half, chunk, config), 4)]
        words += block.words[half * held : (half + 1) * held]
        loading += _load_half(following, half, policy, config)
        for first in range(0, len(words), 2):
            chunk, piece = divmod(first // 2, 2)
            own = words[first : first + 2]
            pairs = [pair for word in own for pair in _convert(word, scales[chunk // 2], chunk % 2, config)]
            memory.store(pieces[piece] + (chunk * config.tile_n + half * QUAD_ROWS) * CHUNK_BYTES, pairs)
    return Block(following, tuple(loading))
