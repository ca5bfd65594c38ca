"""The list of jobs for sequences with many queries, from the lengths on the device. `cute.jobs.Job` names the fields.

The longest sequence comes first, and within it the last tile, so that the jobs left at the end are short. A band of
cache heads passes all of a sequence's tiles before the next begins, so that its keys stay in L2.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton_keys import visible
from hal_cuda.attention.triton_results import fill_padding
from hal_cuda.attention.triton_sequences import SEARCH, locate
from hal_cuda.attention.ways import BAND as HEADS_OF_A_BAND
from hal_cuda.hopper.design import JOB_BYTES
from hal_cuda.jit.language import await_previous_kernel, divide, steps
from hal_cuda.mla.triton_prefill import round_keys

BAND, WORDS = tl.constexpr(HEADS_OF_A_BAND), tl.constexpr(JOB_BYTES // 4)
RUN = tl.constexpr(128)  # jobs written in one step


@triton.jit
def _tiles(p: tl.tuple, few: tl.tensor, count: tl.tensor, M: tl.constexpr) -> tl.tensor:
    return tl.where(count > few, tl.cdiv(count * p.group.value, M), 0)


@triton.jit
def list_jobs(
    p: tl.tuple,
    few: tl.tensor,
    listing: tl.tensor,
    room: tl.tensor,
    span: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    F: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A row of programs for each sequence. Expanded keys are those of a round, whose blocks are the `span`."""
    await_previous_kernel(OVERLAP)
    b = tl.program_id(0)
    first, count, length, home = locate(p.batch, b)
    tiles, before, total = _tiles(p, few, count, M), tl.zeros_like(b), tl.zeros_like(b)
    for start in steps(0, tl.where((tiles > 0) | (b == 0), p.batch.size, 0), SEARCH):
        others = start + tl.arange(0, SEARCH)
        _, counts, lengths, _ = locate(p.batch, others)
        jobs = _tiles(p, few, counts, M) * p.kv_heads
        before += tl.sum(tl.where((lengths > length) | ((lengths == length) & (others < b)), jobs, 0))
        total += tl.sum(jobs)
    if (b == 0) & (tl.program_id(1) == 0):
        tl.store(listing, 0)
        tl.store(listing + 1, tl.minimum(total, room))
    if F.keys == "expanded":
        if (span[0] == 0) & (p.batch.q_starts.kind != 0):
            fill_padding(p, F)
        origin, opens, closes = round_keys(p.batch, b, span[0], span[1])
        home = origin.to(tl.int32)

    for start in steps(tl.program_id(1) * RUN, tiles * p.kv_heads, tl.num_programs(1) * RUN):
        index = start + tl.arange(0, RUN)
        band = index // (tiles * BAND) * BAND
        heads, within = tl.maximum(tl.minimum(p.kv_heads - band, BAND), 1), index - band * tiles
        row, head = tl.maximum(tiles - 1 - within // heads, 0) * M, band + within % heads
        earliest = length - count + divide(row, p.group)
        low, high = visible(p, earliest, length - count + tl.minimum(divide(row + M - 1, p.group), count - 1), length)
        zero = tl.zeros_like(index)
        resumes, saves, is_due = zero, zero, zero == 0
        if F.keys == "expanded":
            resumes, saves = ((opens > 0) & (high > 0)).to(tl.int32), ((closes < high) & (high > 0)).to(tl.int32)
            is_due = (opens < tl.minimum(closes, high)) | ((high == 0) & (span[0] == 0))
            low, high = zero + opens.to(tl.int32), tl.minimum(tl.maximum(closes, 0), high).to(tl.int32)
        block = tl.where(high > low, low // N, 0)
        stop = tl.where(is_due, tl.where(high > low, (high - 1) // N + 1, 1), 0)
        # A tile that sees no key still has a block. Without a length, none of it is read.
        seen, part = tl.where(high > low, length, 0), head * p.batch.tokens + first + row
        fields = block, stop, seen, zero + count, zero + first, row, head, zero + home, part, resumes, saves, zero
        cells = listing + (before + index + 1).to(tl.int64) * WORDS
        for field in tl.static_range(len(fields)):
            tl.store(cells + field, fields[field], mask=(index < tiles * p.kv_heads) & (before + index < room))
