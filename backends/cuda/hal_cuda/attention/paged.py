"""`triton`: `chunked_prefill` and `decode` for any GPU from sm80 on.

Sequences with few queries are spread over the chip by their keys, and the others by their queries. A mixed batch
launches both kernels, and each picks its own sequences on the device.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.attention import tiling
from hal_cuda.attention.problem import Form, Problem, describe
from hal_cuda.jit.launch import Int32, Specialization, launcher

OPTIONS = (
    "unpaged",
    "table_rows",
    "fp8",
    "tensor_scale",
    "noncausal",
    "window",
    "softcap",
    "alibi_slopes",
    "sinks",
    "lse",
)
MAX_HEAD_SIZE = 256

# A sequence has few queries if it has at most this many rows per cache head: in a ragged batch, and in a decode.
RAGGED_ROWS, DECODE_ROWS = 16, 256

JOIN_ROWS, JOIN_PARTS = 4, 16  # rows that are joined side by side, and parts that are added in one step

Step = Callable[[Problem], None]
Compiler = Callable[[Specialization], Callable[..., None]]


class Parts(NamedTuple):
    """Scratch memory between `by_keys` and `join`."""

    sums: torch.Tensor
    cuts: torch.Tensor  # per share, of a sequence that starts there and is cut: first query, queries, later parts
    rows: Int32  # per part; 0 if no sequence may be cut


def plan(call: hal.AttentionCall, gpu: platform.Gpu, compiler: Compiler) -> list[Step]:
    """The launches for all calls like this one."""
    problem, form = describe(call), Form.of(call, gpu.arch)
    each, few = problem.each, max(1, RAGGED_ROWS // problem.group.value)
    some_many, some_few = (True, True) if call.batch.q_starts is not None else (each > few, each <= few)
    # With `batch_invariant`, a sequence's way and tiles must follow from its own length alone.
    if call.op == "decode" and each * problem.group.value <= DECODE_ROWS and not call.batch_invariant:
        unverified = call.batch.q_starts is not None and call.batch.host_q_lens is None
        few, some_many, some_few = max(each, 1), unverified, True
    ways = [way for way, needed in [(_by_queries, some_many), (_by_keys, some_few)] if needed]
    return [way(call, problem, form, few, gpu, compiler) for way in ways]


def _by_queries(
    call: hal.AttentionCall, problem: Problem, form: Form, few: int, gpu: platform.Gpu, compiler: Compiler
) -> Step:
    from hal_cuda.attention.triton_by_queries import by_queries

    tiles = tiling.for_many_queries(form, call.q.dtype, gpu)
    constants = {"M": tiles.rows, "N": tiles.keys, **form.constants()}
    launch = compiler(Specialization.of(by_queries, [problem, Int32(few)], constants, tiles.warps, tiles.stages))
    grid = (problem.tokens * problem.group.value // tiles.rows + problem.sequences) * problem.kv_heads, 1, 1
    return lambda problem: launch(grid, problem, few)


def _by_keys(
    call: hal.AttentionCall, problem: Problem, form: Form, few: int, gpu: platform.Gpu, compiler: Compiler
) -> Step:
    from hal_cuda.attention.triton_by_keys import by_keys, join

    tiles = tiling.for_few_queries(form, call.q.dtype, gpu, few * problem.group.value)
    lanes = problem.kv_heads * math.ceil(few * problem.group.value / tiles.rows)
    rows = min(few * problem.group.value, tiles.rows)
    floats = 2 * lanes * rows * (form.value_width + 4)  # per share
    most = min(tiling.RESIDENT * gpu.multiprocessors // lanes, call.workspace_bytes // (4 * floats + 12))
    shares = _shares(max(1, most), problem.sequences)
    if call.batch_invariant or shares == 1:
        rows = floats = 0
    device = call.device

    def allocate() -> Parts:
        sums = torch.empty(max(1, shares * floats), dtype=torch.float32, device=device)
        return Parts(sums, torch.empty(3 * shares, dtype=torch.int32, device=device), Int32(rows))

    overlap = {"OVERLAP": gpu.arch >= 90}
    constants = {"M": tiles.rows, "N": tiles.keys, **form.constants(), **overlap}
    split = compiler(
        Specialization.of(by_keys, [problem, Int32(few), allocate()], constants, tiles.warps, tiles.stages)
    )
    constants = {"M": tiles.rows, "PARTS": JOIN_PARTS, "DV": form.value_size, "ALIGNED": form.aligned, **overlap}
    finish = compiler(Specialization.of(join, [problem, allocate()], constants))

    def step(problem: Problem) -> None:
        parts = allocate()
        split((lanes, 1, shares), problem, few, parts)
        finish((lanes, JOIN_ROWS, shares), problem, parts)

    return step


def _shares(most: int, sequences: int) -> int:
    """Sequences of equal length are cut least if their number and that of the shares divide one another.

    That is worth leaving a tenth of the programs out, as the rest still saturate the memory.
    """
    near = range(most, math.ceil(0.9 * most) - 1, -1)
    return next((shares for shares in near if max(shares, sequences) % min(shares, sequences) == 0), most)


def _specialize(call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
    gpu = platform.gpu(call.device)
    steps = plan(call, gpu, functools.partial(launcher, device=call.device))

    def run(call: hal.AttentionCall) -> None:
        problem = describe(call)
        for step in steps:
            step(problem)

    return run


def _declines(call: hal.AttentionCall) -> Iterator[str]:
    if (size := max(call.cache.k.shape[-1], call.cache.v.shape[-1])) > MAX_HEAD_SIZE:
        yield f"needs head sizes of at most {MAX_HEAD_SIZE}, got {size}"


_declare = functools.partial(
    hal.kernel,
    backend="cuda",
    name="triton",
    options=OPTIONS,
    requires=platform.needs_triton,
    declines=_declines,
    specializes=True,
    graph_safe=True,
    batch_invariant=True,
)


@_declare("chunked_prefill")
def chunked_prefill(call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
    return _specialize(call)


@_declare("decode")
def decode(call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
    return _specialize(call)
