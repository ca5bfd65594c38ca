"""The records that one attention kernel writes for another. This module imports neither Triton nor the CuTe DSL."""

from typing import NamedTuple

from hal_cuda.common.arguments import Word

AFTER_SEGMENT, BEFORE_SEGMENT = 1, 2  # the work tile comes after, or before, another segment of the same rows
USES_TMA = 4  # as in `LoadPolicy`


class WorkTile(NamedTuple):
    """A tile of one sequence's rows for one KV head, and the KV blocks that it attends to.

    Triton's `build_work_queue` writes these into a queue, and Hopper's other schedulers make their own. In
    `cute.shared_prefixes`, the queries are a whole pack's, and `kv_len` is set so that the causal mask is right.
    """

    block_begin: Word
    block_end: Word  # exclusive. A published tile without blocks tells the consumers to exit
    kv_len: Word  # of the sequence
    q_len: Word
    q_start: Word  # the token index of the sequence's first query
    first_row: Word  # of the tile, among the sequence's rows
    kv_head: Word
    table_row: Word  # without a page table, the index of the sequence's first key
    partial_row: Word  # the first scratch row for its partial results, or -1 if it writes the output
    resume_row: Word  # 1 + the first scratch row of an earlier MLA round's partial results, or 0 if there are none
    flags: Word  # `AFTER_SEGMENT`, `BEFORE_SEGMENT` and `USES_TMA`
    only_queries: Word  # a bit for each query that this segment counts for, or 0 for all; see `cute.shared_prefixes`


WORK_TILE_BYTES = 4 * len(WorkTile._fields)  # a multiple of 16, as it moves in vectors
SPLIT_RECORD_WORDS = 7  # in the record of one KV split of a tile; see `triton.combine_tiles`


class QueryRecord(NamedTuple):
    """What `locate_queries` writes for a query of `compressed_attention`. Each field is an array over the queries."""

    keys: Word  # its window's tokens and its entries
    sequence: Word
    window_origin: Word  # the row of the widened copy that the token at position 0 would have
    entries_origin: Word  # the row that entry 0 has there, or -1 if the sequence is not widened
