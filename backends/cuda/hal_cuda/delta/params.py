"""A call of `chunked_kda` as its kernels see it."""

from typing import NamedTuple

import torch

from hal_cuda.common.arguments import Int32, Vector
from hal_cuda.common.arrays import Array, Matrix

NORM_EPS = 1e-6
LINEAR_SOFTPLUS = 20.0  # above this, softplus(x) equals x in fp32
LOWEST_GATE = -48.0  # in base 2. A lower one wipes the state no better, and would swamp the others in a sum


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


class Schedule(NamedTuple):
    """The tables of `records`, which serve all rounds."""

    parts: torch.Tensor
    pieces: torch.Tensor
    part_count: Int32
    length: Int32  # of a piece, in parts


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
    # [heads, parts, WIDTH] in fp32. With FACTORS a row is [4, CHUNK]: what makes k * F, q * F and k * E of the raw k
    # and q, and then the one decay, repeated.
    decays: torch.Tensor
    summaries: torch.Tensor  # [later pieces, heads, padded_values + WIDTH, WIDTH] in fp32


class Sizes(NamedTuple):
    tokens: Int32
    sequences: Int32
    first_head: Int32  # of this round
    heads: Int32  # in this round
    group: Int32  # how many heads share q and k
    key_size: Int32
    value_size: Int32
    padded_values: Int32  # V, in whole tiles of rows
    scale: float


class Grid(NamedTuple):
    """What one launch of the scan or the chain runs. Its programs are ordered by piece, then by head, then by tile."""

    first: Int32  # its first piece: 0, or N to skip each sequence's first
    tiles: Int32  # for each head of a piece
    rows: Int32  # of the state, in a tile


class Preparation(NamedTuple):
    """The arguments of the kernel that prepares the parts."""

    inputs: Inputs
    gate: Gate
    schedule: Schedule
    scratch: Scratch
    sizes: Sizes


class Scan(NamedTuple):
    """The arguments of a scan."""

    inputs: Inputs
    state: Array
    out: Array
    schedule: Schedule
    scratch: Scratch
    sizes: Sizes
    grid: Grid
