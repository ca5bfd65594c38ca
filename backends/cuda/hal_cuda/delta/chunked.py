"""The `triton` kernel of `chunked_kda`: `triton_prepare` and `triton_scan`, and for long prompts `triton_chain`.

They pass their work through scratch memory. If that of all heads does not fit the workspace, they take the heads in
rounds. They are specialized on the dtypes of `q`, `raw_g` and the state, on K rounded up to a power of two, on whether
a head has one gate, and on whether the call is dense. All else is a run-time value.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.common import state_slots
from hal_cuda.common.arguments import Int32, Vector, field, int32, is_aligned, pointer_to, power_of_two, vector_of
from hal_cuda.common.arrays import Array, Matrix, array_of, matrix_of
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Launch, Plan, Planner, Stage

MAX_KEY_SIZE = 256
LONGEST_CHUNK = 64  # the rows of a WGMMA
CHAINED_ROWS, CHAINED_KEYS = 16, 32  # of the state, that a program of the chain multiplies at a time
SHORTEST_PIECE = 4  # in chunks: a shorter piece would not pay for its step of the chain
PIPELINED_BYTES = 227 << 10  # the shared memory with which the scan holds three chunks: with two, no load would overlap


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array


class Gate(NamedTuple):
    raw_g: Array
    raw_beta: Matrix
    A_log: Vector
    dt_bias: Matrix
    lower_bound: float  # 0 if there is none, which selects the softplus gate


class Scratch(NamedTuple):
    """The buffers of one round of heads.

    A gate per head in bf16 sets the kernels' `FACTORS`. The scan then reads q and k where they lie and scales each
    token by a stored factor, so their decayed copies are not stored.
    """

    solvers: torch.Tensor  # [heads, T, CHUNK], in q's dtype
    scores: torch.Tensor  # [heads, T, CHUNK], likewise
    decayed_k: torch.Tensor  # [heads, T, WIDTH], likewise. With FACTORS, this and the next two are empty
    decayed_q: torch.Tensor
    last_k: torch.Tensor
    # [heads, chunks + checkpoints, WIDTH] in fp32. With FACTORS a row is [4, CHUNK]: what makes k * F, q * F and k * E
    # of the raw k and q, and then the one decay.
    decays: torch.Tensor
    summaries: torch.Tensor  # [pieces, heads, padded_values + WIDTH, WIDTH] in fp32


class Sizes(NamedTuple):
    first_head: Int32  # of this round
    heads: Int32  # in this round
    group: Int32  # how many heads share q and k
    key_size: Int32
    value_size: Int32
    padded_values: Int32  # V, in whole tiles of rows
    scale: float


class Pieces(NamedTuple):
    """What one launch of the scan or the chain runs."""

    length: Int32  # in tokens
    first: Int32  # 0 in the first launch. The others skip each sequence's first piece
    tiles: Int32  # of rows, for each head of a piece


class Tiling(NamedTuple):
    chunk: int  # tokens
    width: int  # K, padded
    rows: int  # of the state, in a program of the scan


def _tiling(call: hal.ChunkedKDACall, gpu: platform.Gpu) -> Tiling:
    width = power_of_two(call.q.shape[2], 16)
    if call.q.dtype == torch.float32:  # its products do not run on the tensor cores
        return Tiling(16, width, 16)
    if width > 128:
        return Tiling(16, width, 32)
    if gpu.shared_bytes < PIPELINED_BYTES:  # these GPUs also keep both operands of a product in registers
        return Tiling(32, width, min(width, 64))
    return Tiling(LONGEST_CHUNK, width, width)


def _is_dense(call: hal.ChunkedKDACall, tiling: Tiling) -> bool:
    """Return whether the fast kernels, with vector loads and no masks on channels, can take the call."""
    gates = [] if "head_gate" in call.options() else [call.raw_g]
    has_whole_tiles = call.q.shape[2] == tiling.width and call.v.shape[2] % tiling.rows == 0
    return has_whole_tiles and is_aligned(call.q, call.k, call.v, call.state, call.out, *gates)


class Prefill:
    """Plans the calls of one layout."""

    def __init__(self, call: hal.ChunkedKDACall) -> None:
        from hal_cuda.delta.triton_chain import kda_chain
        from hal_cuda.delta.triton_prepare import kda_prepare
        from hal_cuda.delta.triton_scan import kda_scan

        _, self._heads, values, keys = call.state.shape
        self._gpu = gpu = platform.gpu(call.device)
        self._tiling = tiling = _tiling(call, gpu)
        self._value_tiles, head_gate = math.ceil(values / tiling.rows), "head_gate" in call.options()
        # Raw keys need bf16's range, and the differences of running sums of gates are only as exact as bf16 needs.
        self._has_factors = head_gate and call.q.dtype == torch.bfloat16

        q, k, v, raw_g, state, out = (array_of(field(call, name)) for name in ("q", "k", "v", "raw_g", "state", "out"))
        inputs, slots = Inputs(q, k, v), state_slots.slots_of(call)
        parameters = vector_of(field(call, "A_log")), matrix_of(field(call, "dt_bias")), call.lower_bound or 0.0
        gate = Gate(raw_g, matrix_of(field(call, "raw_beta")), *parameters)
        in_fp32 = "decays", "summaries"
        scratch = Scratch._make(pointer_to(n, torch.float32 if n in in_fp32 else call.q.dtype) for n in Scratch._fields)
        counts = self._heads // call.q.shape[1], keys, values, self._value_tiles * tiling.rows
        sizes = Sizes._make([int32("first_head"), int32("heads"), *map(Int32, counts), keys**-0.5])
        preparing = inputs, gate, slots, scratch, sizes
        chaining = slots, scratch, sizes, Pieces._make(map(int32, Pieces._fields))
        scanning = inputs, state, out, *chaining

        self._binder = Binder(call.device, (preparing, scanning), Scratch._fields)
        shared = {"CHUNK": tiling.chunk, "WIDTH": tiling.width, "FACTORS": self._has_factors}
        shared |= {"DENSE": _is_dense(call, tiling), "OVERLAP": gpu.overlaps_launches}
        constants = shared | {"HEAD_GATE": head_gate}
        self._prepare = launch.bind(self._binder, kda_prepare, preparing, constants)
        stages = 3 if shared["DENSE"] and tiling.chunk == LONGEST_CHUNK else 1
        constants = shared | {"ROWS": tiling.rows, "STAGES": stages}
        self._scan = launch.bind(self._binder, kda_scan, scanning, constants, warps=max(4, tiling.rows // 16))
        constants = {"WIDTH": tiling.width, "ROWS": CHAINED_ROWS, "SLICE": min(tiling.width, CHAINED_KEYS)}
        self._chain = launch.bind(self._binder, kda_chain, chaining, constants | {"OVERLAP": gpu.overlaps_launches})

    def plan(self, call: hal.ChunkedKDACall) -> Callable[[hal.ChunkedKDACall], None]:
        tokens, head_bytes = len(call.q), self._head_bytes(call)
        rounds = math.ceil(self._heads / max(1, call.workspace_bytes // sum(head_bytes.values())))
        heads = math.ceil(self._heads / rounds)
        scratch = {name: heads * size for name, size in head_bytes.items()}
        summary_bytes = 4 * heads * (self._value_tiles * self._tiling.rows + self._tiling.width) * self._tiling.width
        # With `batch_invariant` no prompt is split, as the pieces' length follows the batch.
        spare = 0 if call.batch_invariant else call.workspace_bytes - sum(scratch.values())
        length = self._piece_length(tokens, heads, spare // summary_bytes)
        scratch["summaries"] = state_slots.later_spans(tokens, length) * summary_bytes
        launches: list[Launch] = []
        for first in range(0, self._heads, heads):
            sizes = state_slots.counts(call) | {"first_head": first, "heads": min(heads, self._heads - first)}
            launches.append(self._prepare.at((self._parts(call) * sizes["heads"], 1, 1), sizes))
            launches += self._scans(sizes, length)
        return Plan(self._binder, Stage(launches, scratch)).run

    def _head_bytes(self, call: hal.ChunkedKDACall) -> dict[str, int]:
        """Return the bytes that one head takes in each scratch buffer but the summaries."""
        tokens, (chunk, width, _), itemsize = len(call.q), self._tiling, call.q.itemsize
        widths = dict.fromkeys(["solvers", "scores"], chunk)
        widths |= dict.fromkeys(["decayed_k", "decayed_q", "last_k"], 0 if self._has_factors else width)
        decay_bytes = 4 * self._parts(call) * (4 * chunk if self._has_factors else width)
        return {name: tokens * size * itemsize for name, size in widths.items()} | {"decays": decay_bytes}

    def _parts(self, call: hal.ChunkedKDACall) -> int:
        """Return the most chunks that the call can have, where each checkpoint may cut one in two."""
        checkpoints = 0 if call.checkpoint_offsets is None else call.checkpoint_offsets.numel()
        return len(call.state_indices) + state_slots.later_spans(len(call.q), self._tiling.chunk) + checkpoints

    def _piece_length(self, tokens: int, heads: int, most_summaries: int) -> int:
        """Return the length of the pieces with which one prompt of all the tokens would just fill the SMs.

        The first launch has a program for each tile of the first piece, and for each tile of B and A of those in the
        middle. As the scan runs twice, two pieces would take as long as one.
        """
        chunk, width, rows = self._tiling
        chunks, idle = math.ceil(tokens / chunk), self._gpu.multiprocessors - heads * self._value_tiles
        pieces = 2 + idle // (heads * (self._value_tiles + width // rows))
        pieces = min(pieces, chunks // SHORTEST_PIECE, most_summaries + 1)
        return math.ceil(chunks / (pieces if pieces > 2 else 1)) * chunk

    def _scans(self, sizes: dict[str, int], length: int) -> Iterator[Launch]:
        (_, width, rows), sequences, heads = self._tiling, sizes["sequences"], sizes["heads"]
        later = state_slots.later_spans(sizes["tokens"], length)
        launches = [(self._scan, 0, self._value_tiles + (width // rows if later else 0))]
        if later:
            launches.append((self._chain, sequences, self._value_tiles * rows // CHAINED_ROWS))
            launches.append((self._scan, sequences, self._value_tiles))
        for kernel, first, tiles in launches:
            grid = (sequences + later - first) * heads * tiles, 1, 1
            yield kernel.at(grid, sizes | {"length": length, "first": first, "tiles": tiles})


def _declines(call: hal.ChunkedKDACall) -> Iterator[str]:
    if (size := call.q.shape[2]) > MAX_KEY_SIZE:
        yield f"needs keys of at most {MAX_KEY_SIZE} channels, got {size}"


@triton_kernel(
    "chunked_kda",
    options=("dt_bias", "lower_bound", "grouped", "head_gate", "initial_indices", "checkpoints"),
    declines=_declines,
    any_size=True,
)
def chunked_kda(call: hal.ChunkedKDACall) -> Planner[hal.ChunkedKDACall]:
    return Prefill(call).plan
