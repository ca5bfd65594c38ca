"""The producer's lookups for `compressed_attention`. `compressed_queries` says which keys a query has.

A lane looks its key up with the functions of `lookups`, in whichever of the two caches holds it. The widened copy of a
prompt's rows counts as an unpaged cache.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from hal_cuda.attention.cute import lookups
from hal_cuda.attention.cute.compressed_queries import caches_of, describe, positions_of, read_position, read_record
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.sequences import read_index, room_in
from hal_cuda.attention.cute.work_tiles import report_fault
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.common.cute_memory import mul_wide, uniform
from hal_cuda.common.ptx import below, minimum, where
from hal_cuda.common.sequences import Sequences


class Source(NamedTuple):
    """What a work tile's lookups share. The fields are uniform, as in `lookups.Source`."""

    window: lookups.Table
    entries: lookups.Table
    end: Int32
    tokens: Int32
    complete: Int32
    room: Int32  # the entries that the table can name
    positions: Int64  # the address of the query's row
    high: Int32  # where the work tile's keys end
    is_widened: Boolean


class Cursor(NamedTuple):
    """One lane's key of a KV block, while its page is being loaded."""

    place: lookups.Cursor  # its `position` is the next block's key: a token's position, or an entry
    in_window: Boolean
    is_widened: Boolean


class Found(NamedTuple):
    """A `Cursor` whose page has arrived."""

    place: lookups.Cursor
    latent: Int64  # these addresses are 0 for a key that is not wanted
    rope: Int64
    exponents: Int64
    is_widened: Boolean  # `latent` is then the address of the whole row in 16 bits, and the other two are 0

    def fp8_latent(self) -> Int64:
        return where(self.is_widened, Int64(0), self.latent)


def _either(condition: Boolean, yes: Any, no: Any) -> Any:
    """Do what `where` does, for each field of two records."""
    if not isinstance(yes, tuple):
        return where(condition, yes, no)
    return yes and type(yes)(*(_either(condition, *pair) for pair in zip(yes, no, strict=True)))


def _next_key(p: AttentionParams, source: Source, index: Int32) -> tuple[Int32, Int32]:
    """Return the halves of the position or the entry at an index among the query's keys, or -1 if it is not wanted."""
    entries, column, wanted = caches_of(p).entries, index - source.tokens, below(index, source.high)
    known = where(wanted, where(column < 0, source.end + column, column), -1)
    return read_position(entries, source.positions, column, wanted & (column >= 0), known)


def _open_table(batch: Sequences, table_row: Int32, is_widened: Boolean, origin: Int32) -> lookups.Table:
    table = lookups.open_table(batch, table_row)
    page_size, first_token = where(is_widened, Int32(0), table.page_size), where(is_widened, origin, table.first_token)
    return lookups.Table(table.address, uniform(page_size), uniform(first_token))


def start(p: AttentionParams, work: WorkTile, work_index: Int32, config: CuteConfig) -> tuple[Source, Cursor]:
    """Return a work tile's source, and the cursor to pass to `look_ahead` for its first block."""
    caches, entries = caches_of(p), caches_of(p).entries
    b, record = work.table_row, read_record(p, work.q_start)
    query, batch = describe(p, b, work.q_start)[0], entries.cache.batch
    report_fault(work_index, query.is_broken, config)
    table_row = read_index(batch.table_rows, b, b < batch.size, b)
    columns = where((entries.kind == 0) | (query.complete == 0), query.complete, entries.k)
    is_widened = uniform(record.entries_origin) >= 0
    source = Source(
        _open_table(caches.recent.batch, query.table_row, is_widened, record.window_origin),
        _open_table(batch, table_row, is_widened, record.entries_origin),
        uniform(query.end),
        uniform(query.tokens),
        uniform(query.complete),
        uniform(room_in(batch, table_row)),
        positions_of(entries, work.q_start),
        uniform(minimum(query.tokens + columns, work.block_end * config.tile_n)),
        is_widened,
    )
    index = lookups.first_index(work, config)
    place = lookups.Cursor(Int32(0), Int32(0), Int32(0), index, *_next_key(p, source, index))
    return source, Cursor(place, Boolean(False), is_widened)


def look_ahead(p: AttentionParams, source: Source, cursor: Cursor | Found, config: CuteConfig) -> Cursor:
    """Start the lookups for the block after `cursor`'s, and return its cursor."""
    caches, entries, last = caches_of(p), caches_of(p).entries, cursor.place
    in_window = last.index < source.tokens
    is_seen = (last.upper == 0) & below(last.position, where(in_window, source.end, source.complete))
    is_beyond = is_seen & ~in_window & (last.position >= source.room)
    batch = _either(in_window, caches.recent.batch, entries.cache.batch)
    key = where(is_seen & ~is_beyond, last.position, -1)
    page, offset, upper = lookups.find(batch, _either(in_window, source.window, source.entries), key, config)
    offset, index = where(is_beyond, Int32(0), offset), last.index + config.tile_n  # so `check_page` reports it
    place = lookups.Cursor(page, offset, upper, index, *_next_key(p, source, index))
    return Cursor(place, in_window, source.is_widened)


def check_page(p: AttentionParams, cursor: Cursor, work_index: Int32, config: CuteConfig) -> Found:
    """Wait for a cursor's page, check it as `lookups` does, and work out the row's addresses."""
    caches, entries = caches_of(p), caches_of(p).entries
    cache = _either(cursor.in_window, caches.recent, entries.cache)
    place = lookups.checked(cache.batch, cursor.place, work_index, config)
    if not cache.exponents:
        latent, rope = (lookups.key_address(part, Int32(0), place) for part in (cache.latent, cache.rope))
        return Found(place, latent, rope, Int64(0), Boolean(False))
    in_cache = place._replace(page=where(cursor.is_widened, Int32(-1), place.page))
    parts = (cache.latent, 1), (cache.rope, 2), (cache.exponents, 1)
    latent, rope, exponents = (lookups.key_address(part, Int32(0), in_cache, itemsize) for part, itemsize in parts)
    copy = caches.widened + mul_wide(place.offset, Int32(2 * config.traits.key_size))
    return Found(place, where(cursor.is_widened & (place.page >= 0), copy, latent), rope, exponents, cursor.is_widened)
