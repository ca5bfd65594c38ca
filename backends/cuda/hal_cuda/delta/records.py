"""The records that `triton_schedule` writes for the other kernels of the prefill. This module imports no compiler.

A *part* is a run of one sequence's tokens that the scan handles in one step: a whole chunk, or less where a checkpoint
or the sequence's end cuts it. Parts are numbered in order. A *piece* is a run of one sequence's parts that one program
of the scan goes through. A long prompt has several pieces, so that more SMs can work on it.

The other kernels read only these records, so only the schedule deals with `cu_seqlens` and broken bounds.
"""

from typing import NamedTuple

from hal_cuda.common.arguments import Word

RECORD_WORDS = 4


class Part(NamedTuple):
    """Up to a chunk of a sequence's tokens. A number that no sequence uses has no tokens and no slot."""

    first: Word  # its first row in the call's tensors
    count: Word  # 0 for one that only stores the state again, after a checkpoint
    slot: Word  # for the state after it, or 0


class Piece(NamedTuple):
    """The parts `[begin, end)`. Piece n is the first of sequence n, and the later pieces follow those of all N."""

    begin: Word
    end: Word
    origin: Word  # of a first piece: the slot that it starts from, which may be null. Of a later one: its index
    later: Word  # how many pieces of its sequence follow it
