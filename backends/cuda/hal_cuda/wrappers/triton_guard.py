"""The kernels that run before and after a library's. `guard` describes their arguments."""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import nan, steps
from hal_cuda.common.triton_sequences import inspect, lacks_page, pages_of, sequence_of, starts_ascend

STEP = tl.constexpr(1024)
NAN_BITS = tl.constexpr(0x7FFF)  # in both bf16 and fp16


@triton.jit
def _copy_pages(batch: tl.tuple, row: tl.tensor, keys: tl.tensor, target: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Write `count` pages: those of the first `keys` keys, and 0 for any other. Return whether one was missing."""
    missing = tl.full((), 0, tl.int32)
    for start in steps(0, count, STEP):
        columns = start + tl.arange(0, STEP)
        is_used = columns.to(tl.int64) * batch.page_size.value < keys
        firsts = tl.where(is_used, columns, 0) * batch.page_size.value
        is_missing = lacks_page(batch, row, firsts, is_used)
        tl.store(target + columns, pages_of(batch, row, firsts, is_used & ~is_missing, True), columns < count)
        missing |= tl.max(is_missing.to(tl.int32))
    return missing


@triton.jit
def stage_varlen(batch: tl.tuple, shape: tl.tuple, staged: tl.tuple, width: tl.tensor) -> None:
    """Describe one of the library's sequences, which is a token of ours or one of two parts of a sequence of ours.

    The first part has the queries without keys. They get as many dummy keys in page 0, because FlashAttention-2 writes
    the LSE of a tile without keys to the wrong address.
    """
    index = tl.program_id(0)
    b = index // 2
    if shape.per_token != 0:
        b = sequence_of(batch, index)
    q_start, q_len, kv_len, row, _ = inspect(batch, b)
    in_order = starts_ascend(batch)
    if shape.per_token != 0:
        first, count, marked = index, tl.full((), 1, tl.int32), index
        later = tl.where(shape.causal != 0, tl.maximum(q_start + q_len - 1 - index, 0), 0)
        keys = tl.where(in_order, tl.maximum(kv_len - later, 0), 0)
    else:
        keyless = tl.where((shape.causal != 0) | (kv_len == 0), tl.maximum(q_len - kv_len, 0), 0)
        is_second = index % 2 == 1
        first = tl.where(in_order, q_start + tl.where(is_second, keyless, 0), 0)
        count = tl.where(in_order, tl.where(is_second, q_len - keyless, keyless), 0)
        keys, marked = tl.where(is_second & (count > 0), kv_len, 0), tl.where(is_second, b, -1)
    missing = _copy_pages(batch, row, keys, staged.pages + index.to(tl.int64) * width, width)
    tl.store(staged.marks + marked, missing, marked >= 0)
    tl.store(staged.q_starts + index, first)
    tl.store(staged.q_starts + index + 1, first + count, index == tl.num_programs(0) - 1)
    tl.store(staged.q_lens + index, tl.where(keys > 0, count, 0))
    tl.store(staged.kv_lens + index, tl.where(keys > 0, keys, count))


@triton.jit
def stage_planned(batch: tl.tuple, staged: tl.tuple) -> None:
    """List one sequence's pages for a plan that was made from the host's lengths. Mark it if the device has others."""
    b = tl.program_id(0)
    q_start, q_len, kv_len, row, _ = inspect(batch, b)
    is_stale = (q_start != tl.load(staged.q_starts + b)) | (q_start + q_len != tl.load(staged.q_starts + b + 1))
    is_stale |= kv_len != tl.load(staged.kv_lens + b)
    first = tl.load(staged.page_starts + b)
    count = tl.load(staged.page_starts + b + 1) - first
    missing = _copy_pages(batch, row, tl.where(is_stale, 0, kv_len), staged.pages + first, count)
    tl.store(staged.marks + b, missing | is_stale.to(tl.int32))


@triton.jit
def finish_rows(batch: tl.tuple, shape: tl.tuple, marks: tl.tensor, result: tl.tuple) -> None:
    """Write one token's LSE, and its output if it is padding, sees no key, or belongs to a broken sequence."""
    token = tl.program_id(0)
    b = sequence_of(batch, token)
    q_start, q_len, kv_len, _, is_broken = inspect(batch, b)
    is_query = b < batch.size
    is_broken |= (tl.load(marks + tl.where(shape.per_token != 0, token, b), is_query, 0) != 0) | ~starts_ascend(batch)
    is_empty = (kv_len == 0) | ((shape.causal != 0) & (kv_len < q_start + q_len - token))
    size = result.heads * result.value_size
    out = (result.out + token.to(tl.int64) * size * 2).to(tl.pointer_type(tl.int16))
    for start in steps(0, tl.where(is_broken | is_empty, size, 0), STEP):
        at = start + tl.arange(0, STEP)
        tl.store(out + at, tl.where(is_broken, NAN_BITS, 0).to(tl.int16), at < size)
    for start in steps(0, tl.where(result.lse.address != 0, result.heads, 0), STEP):
        heads = (start + tl.arange(0, STEP)).to(tl.int64)
        is_head = heads < result.heads
        lse = tl.where(is_empty, float("-inf"), tl.load(result.library_lse + heads * batch.tokens + token, is_head))
        target = result.lse.address + token.to(tl.int64) * result.lse.row + heads * result.lse.column
        tl.store(target.to(tl.pointer_type(tl.float32)), tl.where(is_broken, nan(), lse), is_head)
