"""The producer's lookups where keys are listed by their addresses.

`attention.compressed` describes the lists. `list_rows` has already checked every page, so no lookup can fail.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32

from hal_cuda.attention.cute import lookups
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WIDENED, WorkTile
from hal_cuda.common.cute_memory import load_or, uniform
from hal_cuda.common.ptx import below, minimum, where

LATENT, ROPE, EXPONENTS = range(3)  # a key's three words in the lists


class Source(NamedTuple):
    words: Int64  # the address of the query's lists
    high: Int32  # where the work tile's keys end


class Cursor(NamedTuple):
    """One lane's key of a KV block. Its words stay in halves, so that nothing waits for them until they are used."""

    halves: tuple[Int32, ...]  # 0 if the key is not wanted
    index: Int32  # of this lane's key in the next block; negative if the lane has none

    def word(self, which: int) -> Int64:
        return Int64(self.halves[2 * which + 1]) << 32 | Int64(Uint32(self.halves[2 * which]))

    def is_widened(self) -> Boolean:
        """Return whether the key is a 16-bit copy. It has only its first word then, as do all keys of its list."""
        return self.halves[0] & WIDENED != 0

    def widened_row(self) -> Int64:
        return self.word(LATENT) & ~WIDENED

    def fp8_row(self) -> tuple[Int64, tuple[Int32, ...]]:
        """Return the latent's address and its exponent bytes. They are 0 for a key that is widened or not wanted."""
        exponents = tuple(where(self.is_widened(), Int32(0), half) for half in self.halves[2 * EXPONENTS :])
        return where(self.is_widened(), Int64(0), self.word(LATENT)), exponents


def start(p: AttentionParams, work: WorkTile, config: CuteConfig) -> tuple[Source, Cursor]:
    """Return a work tile's source, and the cursor to pass to `look_ahead` for its first block."""
    high = minimum(work.kv_len, work.block_end * config.tile_n)
    source = Source(lookups.row_address(p.batch, work.table_row), uniform(high))
    return source, Cursor((), lookups.first_index(work, config))


def look_ahead(p: AttentionParams, source: Source, cursor: Cursor, config: CuteConfig) -> Cursor:
    wanted, address = below(cursor.index, source.high), lookups.entry_address(p.batch, source.words, cursor.index)
    planes = [address + Int64(p.batch.capacity) * (8 * which) for which in range(2 + config.traits.fp8)]
    halves = [half for plane in planes for half in load_or(0, wanted, plane, 2)]
    return Cursor(tuple(halves), cursor.index + config.tile_n)
