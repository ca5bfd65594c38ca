"""The two schedules, as steps like those of `attention.ways`."""

import math
from collections.abc import Callable

import torch

from hal_cuda import platform
from hal_cuda.attention import ways
from hal_cuda.attention.problem import Form, Problem
from hal_cuda.hopper import launch
from hal_cuda.hopper.design import JOB_BYTES, JOINING_BLOCKS, TEAM_ROWS, Design
from hal_cuda.hopper.launch import Listing, Shares
from hal_cuda.jit.arguments import Int32
from hal_cuda.jit.launch import Specialization, launcher

HEAD_ROWS, LATENT_ROWS = (TEAM_ROWS, 2 * TEAM_ROWS), (16, 32, TEAM_ROWS)  # that a tile can have
JOINED_BY_ONE = 2048  # floats of a part, by a block of the join
LISTED_BY_ONE = 512  # jobs, by a program of `list_jobs`, if the sequences are alike


def _design(problem: Problem, form: Form, rows: int, listed: bool) -> Design:
    sharded = bool((problem.owners.batch if problem.owners else problem.batch).shard)
    return Design(
        form=form, dtype=problem.q.pointer.dtype, rows=rows, latent=not problem.v, listed=listed, sharded=sharded
    )


def by_keys(problem: Problem, form: Form, few: int, unpaged: bool, workspace_bytes: int) -> ways.Step:
    """For the sequences with at most `few` queries, and for the padding."""
    wanted, device = few * problem.group.value, problem.q.pointer.device
    sizes = HEAD_ROWS if problem.v else LATENT_ROWS
    design = _design(problem, form, next((size for size in sizes if size >= wanted), sizes[-1]), listed=False)
    lanes, rows = problem.kv_heads * math.ceil(wanted / design.rows), min(wanted, design.rows)
    floats = 2 * lanes * rows * form.part_width  # per share
    most = min(platform.gpu(device).multiprocessors // lanes, workspace_bytes // (4 * floats + 32))
    shares = ways.even_shares(max(1, most), problem.batch.size)
    grid = lanes, shares, min(math.ceil(rows * form.value_size / JOINED_BY_ONE), JOINING_BLOCKS)

    def allocate() -> Shares:
        sums = torch.empty(shares * floats if shares > 1 else 0, dtype=torch.float32, device=device)
        return Shares(sums, torch.empty(8 * shares, dtype=torch.int32, device=device), Int32(rows), Int32(few))

    attend = launch.launcher(problem, allocate(), design, unpaged, once=not _picks_overlap(problem))
    return lambda problem: attend(grid, problem, allocate())


def _picks_overlap(problem: Problem) -> bool:
    """Whether a sequence's queries pick more keys than it can have, so that later ones may find theirs in L2."""
    return problem.owners.batch.each * problem.batch.reach > problem.owners.batch.reach if problem.owners else False


def by_queries(problem: Problem, form: Form, few: int, unpaged: bool) -> Callable[..., None]:
    """For the sequences with more than `few` queries. For expanded keys, the result is a `prefill.Round`."""
    from hal_cuda.hopper.triton_jobs import list_jobs

    design, batch, device = _design(problem, form, HEAD_ROWS[-1], listed=True), problem.batch, problem.q.pointer.device
    tiles = batch.tokens * problem.group.value // design.rows + min(batch.size, batch.tokens // (few + 1))
    room = tiles * problem.kv_heads
    no_sums = torch.empty(0, dtype=torch.float32, device=device)

    def allocate() -> torch.Tensor:
        return torch.empty((1 + room) * JOB_BYTES // 4, dtype=torch.int32, device=device)

    arguments = problem, Int32(), allocate(), Int32(), (Int32(), Int32())
    constants = {"M": design.rows, "N": design.keys, "F": form, "OVERLAP": platform.gpu(device).overlaps_launches}
    write_list = launcher(Specialization.of(list_jobs, arguments, constants), device)
    attend = launch.launcher(problem, Listing(no_sums, allocate()), design, unpaged, once=False)
    programs = min(math.ceil((1 + room) / batch.size / LISTED_BY_ONE), 64)
    blocks = max(1, min(room, platform.gpu(device).multiprocessors))

    def step(problem: Problem, sums: torch.Tensor = no_sums, first_block: int = 0, block_count: int = 0) -> None:
        jobs = allocate()
        write_list((batch.size, programs, 1), problem, few, jobs, room, (first_block, block_count))
        attend((blocks, 1, 1), problem, Listing(sums, jobs))

    return step
