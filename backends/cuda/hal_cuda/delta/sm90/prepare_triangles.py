"""A part's two triangles: their products, their tiles in shared memory, and the inverse that becomes the solver."""

import dataclasses

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup
from quack.sm90_utils import make_tiled_mma

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_dtypes import element, pack, unpack
from hal_cuda.common.ptx import where
from hal_cuda.common.sm90 import wgmma
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES
from hal_cuda.delta.sm90 import tiles
from hal_cuda.delta.sm90.config import NARROW, TOKENS, WIDE, WIDTH, Config

TOP_LEVEL = TOKENS.bit_length() - 1  # a block of level n has 2^n tokens

# Shared memory. `LOWER` has minus the triangle to invert. The operands come last, as only KDA has a third.
LOWER, SCORES, BETAS = 0, NARROW, 2 * NARROW
FLOATS = BETAS + 4 * TOKENS  # for the gates and the norms
KEYS = BETAS + (6 << 10)
LEFT_Q, LEFT_K = KEYS + WIDE, KEYS + 2 * WIDE
SOLVER = LEFT_Q  # once the products are done


def _in_fp16(config: Config) -> Config:
    """The inverse's entries are at most 1, so it can have fp16's three more bits."""
    return dataclasses.replace(config, dtype=torch.float16)


def publish() -> None:
    """Make all threads' stores to shared memory visible to WGMMA."""
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()


def product(left: int, config: Config) -> cute.Tensor:
    """Issue the product of the tile at `left` with the transposed `KEYS`, and return it."""
    mma, acc = make_tiled_mma(element(config), "K", "K", TOKENS), wgmma.new_fragment_c(TOKENS)
    a, b = (wgmma.tile(memory.shared(offset), TOKENS, WIDTH // CHUNK, config) for offset in (left, KEYS))
    a, b = wgmma.operand_a(mma, a), wgmma.operand_b(mma, b)
    warpgroup.fence()
    for step in range(WIDTH // wgmma.WGMMA_K):
        wgmma.issue(mma, acc, a[None, None, step], b[None, None, step], step > 0)
    warpgroup.commit_group()
    return acc


def _coordinates(word: int) -> tuple[Int32, Int32]:
    """Return the row and the first column of a pair in this thread's fragment."""
    return tiles.own_row() + 8 * (word % 2), 8 * (word // 2) + 2 * memory.lane_in_quad()


def _address(tile: Int32 | int, word: int) -> Int32:
    own = memory.swizzled(tiles.own_row(), word // 2) + 4 * memory.lane_in_quad()
    return memory.shared(tile) + own + 8 * (word % 2) * CHUNK_BYTES


def _store(tile: Int32 | int, words: cute.Tensor) -> None:
    for word in range(cute.size(words)):
        memory.store(_address(tile, word), [words[word]])


def store(overlaps: cute.Tensor, scores: cute.Tensor, level: Int32 | None, config: Config) -> None:
    """Store the triangles, from the products of k with k and of q with k. With a level, store only its blocks."""
    betas = [-tiles.load_floats(memory.shared(BETAS) + 4 * tiles.own_row() + 32 * half)[0] for half in (0, 1)]
    for word in range(cute.size(scores) // 2):
        row, column = _coordinates(word)
        lower = [where(column + e < row, overlaps[2 * word + e] * betas[word % 2], 0) for e in (0, 1)]
        seen = [where(column + e <= row, scores[2 * word + e], 0) for e in (0, 1)]
        wanted: Boolean | None = None if level is None else (row ^ column) >> level == 0
        memory.store(_address(LOWER, word), [pack(lower[0], lower[1], _in_fp16(config))], wanted)
        memory.store(_address(SCORES, word), [pack(seen[0], seen[1], config)], wanted)


def _inverse_of_pairs(config: Config) -> cute.Tensor:
    """Return the inverses of the diagonal's blocks of 2, which are the identity plus those blocks of `LOWER`."""
    inverse = wgmma.new_fragment_c(TOKENS)
    for half in (0, 1):
        row = tiles.own_row() + 8 * half
        address = memory.shared(LOWER) + memory.swizzled(row, row >> 3) + 2 * (row & 6)
        is_odd, below = row & 1 != 0, unpack(memory.load(address)[0], _in_fp16(config))[0]
        pair = where(is_odd, below, 1), where(is_odd, Float32(1), 0)
        for word in range(half, cute.size(inverse) // 2, 2):
            for e in (0, 1):
                inverse[2 * word + e] = where(_coordinates(word)[1] == row & ~1, pair[e], 0)
    return inverse


def _join(inverse: cute.Tensor, level: Int32, fp16: Config) -> None:
    """Turn the inverse X of a level's diagonal blocks into that of blocks twice their size, `X + J @ X`.

    J is `X @ LOWER` in the blocks that join them. A power series would cancel for repeated keys.
    """
    words, joins = tiles.rounded(inverse, fp16), wgmma.new_fragment_c(TOKENS)
    tile = KEYS + NARROW * (level & 1)  # in turn, as another warp may still read the last one
    _store(tile, words)
    tiles.gemm(joins, words, memory.shared(LOWER), fp16, transposes_b=False)
    publish()
    wgmma.wait_wgmma()
    left = tiles.rounded(joins, fp16)
    for word in range(cute.size(left)):
        row, column = _coordinates(word)
        left[word] = where((row ^ column) >> level == 1, left[word], 0)
    tiles.gemm(inverse, left, memory.shared(tile), fp16, transposes_b=False, adds=True)
    wgmma.wait_wgmma()


@cute.jit
def solve(config: Config) -> None:
    """Invert the published `I - LOWER`, and leave that at `SOLVER`, with its columns multiplied by beta."""
    inverse = _inverse_of_pairs(config)
    for level in cutlass.range(1, TOP_LEVEL, unroll=1):
        _join(inverse, level, _in_fp16(config))
    tiles.scale_columns(inverse, memory.shared(BETAS))
    _store(SOLVER, tiles.rounded(inverse, config))
    cute.arch.sync_threads()
