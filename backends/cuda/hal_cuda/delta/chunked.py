"""The launches of `chunked_kda`, and its `triton` kernel.

`triton_schedule` cuts the sequences into parts, `triton_prepare` does each part's work that needs no state, and a scan
carries the states through them. For long prompts the scan runs twice, with `triton_chain` in between. They pass their
work through scratch memory. If that of all heads does not fit the workspace, they take the heads in rounds.

They are specialized on the dtypes of `q`, `raw_g` and the state, on K rounded up to a power of two, on whether a head
has one gate, and on whether the call is dense. All else is a run-time value.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.common import state_slots
from hal_cuda.common.arguments import Int32, field, int32, is_aligned, pointer_to, power_of_two, vector_of
from hal_cuda.common.arrays import array_of, matrix_of
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, BoundKernel, Launch, Plan, Planner, Stage
from hal_cuda.delta.params import Gate, Grid, Inputs, Preparation, Scan, Schedule, Scratch, Sizes
from hal_cuda.delta.records import RECORD_WORDS

MAX_KEY_SIZE = 256
MAX_CHAINED_WIDTH = 128  # a wider transition would not fit shared memory, so such prompts are not split
CHAINED_ROWS = 16  # of the state, in a program of the chain
SHORTEST_PIECE = 4  # in parts: a shorter piece would not pay for its step of the chain
OPTIONS = ("dt_bias", "lower_bound", "grouped", "head_gate", "initial_indices", "checkpoints")


class Tiling(NamedTuple):
    chunk: int  # tokens
    width: int  # K, padded
    rows: int  # of the state, in a program of the scan


def _tiling(call: hal.ChunkedKDACall) -> Tiling:
    width = power_of_two(call.q.shape[2], 16)
    if call.q.dtype == torch.float32:  # its products do not run on the tensor cores
        return Tiling(16, width, 16)
    return Tiling(16, width, 32) if width > 128 else Tiling(32, width, min(width, 64))


def is_dense(call: hal.ChunkedKDACall, tiling: Tiling) -> bool:
    """Return whether the fast kernels, with vector loads and no masks on channels, can take the call."""
    gates = [] if "head_gate" in call.options() else [call.raw_g]
    has_whole_tiles = call.q.shape[2] == tiling.width and call.v.shape[2] % tiling.rows == 0
    return has_whole_tiles and is_aligned(call.q, call.k, call.v, call.state, call.out, *gates)


class Prefill:
    """Plans the calls of one layout, with all kernels in Triton."""

    def __init__(self, call: hal.ChunkedKDACall, tiling: Tiling) -> None:
        from hal_cuda.delta.triton_chain import kda_chain
        from hal_cuda.delta.triton_schedule import kda_schedule

        _, self._heads, values, keys = call.state.shape
        self._gpu, self._tiling = platform.gpu(call.device), tiling
        self._padded_values = values + -values % tiling.rows
        # Raw keys need bf16's range, and the differences of running sums of gates are only as exact as bf16 needs.
        self._has_factors = "head_gate" in call.options() and call.q.dtype == torch.bfloat16

        q, k, v, raw_g, state, out = (array_of(field(call, name)) for name in ("q", "k", "v", "raw_g", "state", "out"))
        parameters = vector_of(field(call, "A_log")), matrix_of(field(call, "dt_bias")), call.lower_bound or 0.0
        gate, slots = Gate(raw_g, matrix_of(field(call, "raw_beta")), *parameters), state_slots.slots_of(call)
        parts, pieces = (pointer_to(name, torch.int32) for name in ("parts", "pieces"))
        schedule, in_fp32 = Schedule(parts, pieces, int32("part_count"), int32("length")), ("decays", "summaries")
        scratch = Scratch._make(pointer_to(n, torch.float32 if n in in_fp32 else call.q.dtype) for n in Scratch._fields)
        counts = self._heads // call.q.shape[1], keys, values, self._padded_values
        sizes = Sizes._make([*map(int32, Sizes._fields[:4]), *map(Int32, counts), keys**-0.5])
        scan = Scan(Inputs(q, k, v), state, out, schedule, scratch, sizes, Grid._make(map(int32, Grid._fields)))
        self._binder = binder = Binder(call.device, (scan, gate, slots), ("parts", "pieces", *Scratch._fields))

        overlap = {"OVERLAP": self._gpu.overlaps_launches}
        constants: dict[str, Any] = {"CHUNK": tiling.chunk, **overlap}
        self._schedule = launch.bind(binder, kda_schedule, (out, slots, schedule, sizes), constants, warps=2)
        self._prepare, self._scan = self._bind(call, Preparation(scan.inputs, gate, schedule, scratch, sizes), scan)
        if tiling.width <= MAX_CHAINED_WIDTH:
            # A plain `tl.dot` would round the fp32 state. These modes split each operand into a high and a low half,
            # and add up three products.
            precision = "bf16x3" if call.q.dtype == torch.bfloat16 and not platform.interpreting() else "tf32x3"
            constants = {"WIDTH": tiling.width, "ROWS": CHAINED_ROWS, "PRECISION": precision, **overlap}
            self._chain = launch.bind(binder, kda_chain, (schedule, scratch, sizes, scan.grid), constants, warps=8)

    def _bind(self, call: hal.ChunkedKDACall, preparation: Preparation, scan: Scan) -> tuple[BoundKernel, BoundKernel]:
        from hal_cuda.delta.triton_prepare import kda_prepare
        from hal_cuda.delta.triton_scan import kda_scan

        chunk, width, rows = self._tiling
        constants = {"CHUNK": chunk, "WIDTH": width, "FACTORS": self._has_factors}
        constants |= {"DENSE": is_dense(call, self._tiling), "OVERLAP": self._gpu.overlaps_launches}
        return (
            launch.bind(
                self._binder, kda_prepare, preparation, constants | {"HEAD_GATE": "head_gate" in call.options()}
            ),
            launch.bind(self._binder, kda_scan, (scan,), constants | {"ROWS": rows}),
        )

    def _tile_rows(self, rows: int) -> int:
        """Return the state rows for each program of a scan whose programs cover `rows` in total."""
        return self._tiling.rows

    def plan(self, call: hal.ChunkedKDACall) -> Callable[[hal.ChunkedKDACall], None]:
        tokens, sequences, (chunk, width, _) = len(call.q), len(call.state_indices), self._tiling
        parts = (
            tokens // chunk + sequences + (0 if call.checkpoint_offsets is None else call.checkpoint_offsets.numel())
        )
        head_bytes = self._head_bytes(call, parts)
        scratch = {"parts": 4 * RECORD_WORDS * parts, "pieces": 4 * RECORD_WORDS * (sequences + parts)}
        spare = call.workspace_bytes - sum(scratch.values())
        heads = math.ceil(self._heads / math.ceil(self._heads / max(1, spare // sum(head_bytes.values()))))
        scratch |= {name: heads * size for name, size in head_bytes.items()}
        summary_bytes = 4 * heads * (self._padded_values + width) * width
        # With `batch_invariant` no prompt is split, as the pieces' length follows the batch.
        spare = 0 if call.batch_invariant or width > MAX_CHAINED_WIDTH else call.workspace_bytes - sum(scratch.values())
        length = self._piece_length(tokens // chunk, parts, heads, spare // summary_bytes)
        later = (parts - 1) // length
        scratch["summaries"] = later * summary_bytes

        values = state_slots.counts(call) | {"part_count": parts, "length": length}
        # The programs that divide a sequence's heads among them, to write its rows of padding or NaN.
        programs_per_sequence = max(1, min(self._heads, self._gpu.multiprocessors // sequences))
        grid = parts + later + sequences * programs_per_sequence, 1, 1
        launches = [self._schedule.at(grid, values | {"first_head": 0, "heads": self._heads})]
        for first in range(0, self._heads, heads):
            values |= {"first_head": first, "heads": min(heads, self._heads - first)}
            launches += self._prepare.at((parts * values["heads"], 1, 1), values), *self._scans(values, later)
        return Plan(self._binder, Stage(launches, scratch)).run

    def _head_bytes(self, call: hal.ChunkedKDACall, parts: int) -> dict[str, int]:
        """Return the bytes that one head takes in each scratch buffer but the summaries."""
        tokens, (chunk, width, _), itemsize = len(call.q), self._tiling, call.q.itemsize
        widths = dict.fromkeys(["solvers", "scores"], chunk)
        widths |= dict.fromkeys(["decayed_k", "decayed_q", "last_k"], 0 if self._has_factors else width)
        decay_bytes = 4 * parts * (4 * chunk if self._has_factors else width)
        return {name: tokens * size * itemsize for name, size in widths.items()} | {"decays": decay_bytes}

    def _piece_length(self, chunks: int, parts: int, heads: int, most_summaries: int) -> int:
        """Return the length of the pieces with which one prompt of all the chunks would just fill the SMs.

        The first launch has a program for each tile of the first piece, and for each tile of B and A of those in the
        middle. As the scan runs twice, two pieces would take as long as one.
        """
        _, width, rows = self._tiling
        idle = self._gpu.multiprocessors - heads * self._padded_values // rows
        pieces = min(2 + idle // (heads * (self._padded_values + width) // rows), chunks // SHORTEST_PIECE)
        # One summary is reserved for every `length` part numbers, used or not, so the workspace sets a least length.
        length = max(math.ceil((chunks + 1) / max(pieces, 1)), math.ceil(parts / (max(most_summaries, 0) + 1)))
        return length if chunks > 2 * length else parts

    def _scans(self, values: dict[str, int], later: int) -> Iterator[Launch]:
        sequences, heads, state_rows = values["sequences"], values["heads"], self._padded_values
        first_rows = state_rows + (self._tiling.width if later else 0)
        launches = [(self._scan, 0, first_rows, self._tile_rows((sequences + later) * heads * first_rows))]
        if later:
            launches.append((self._chain, sequences, state_rows, CHAINED_ROWS))
            launches.append((self._scan, sequences, state_rows, self._tile_rows(later * heads * state_rows)))
        for kernel, first, all_rows, rows in launches:
            grid = (sequences + later - first) * heads * all_rows // rows, 1, 1
            yield kernel.at(grid, values | {"first": first, "tiles": all_rows // rows, "rows": rows})


def _declines(call: hal.ChunkedKDACall) -> Iterator[str]:
    if (size := call.q.shape[2]) > MAX_KEY_SIZE:
        yield f"needs keys of at most {MAX_KEY_SIZE} channels, got {size}"


@triton_kernel("chunked_kda", options=OPTIONS, declines=_declines, any_size=True)
def chunked_kda(call: hal.ChunkedKDACall) -> Planner[hal.ChunkedKDACall]:
    return Prefill(call, _tiling(call)).plan
