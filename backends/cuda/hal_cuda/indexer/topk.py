"""`indexer_topk` scores as many rows as the workspace holds, and runs the best top-k kernel on them.

If not even one row fits, its columns are taken in pieces.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch

import hal
from hal import UNSHARDED
from hal_cuda.compile.binding import Planner
from hal_cuda.indexer.scorer import Scorer
from hal_cuda.indexer.scores import OPTIONS, TritonScorer, declare
from hal_cuda.indexer.traits import KEYS
from hal_cuda.topk.cooperative import cooperative
from hal_cuda.topk.pack import pack_topk
from hal_cuda.topk.per_row import per_row
from hal_cuda.topk.persistent import persistent

Run: TypeAlias = Callable[[hal.IndexerTopkCall], None]

SELECTORS: list[hal.Kernel] = [vars(function)["hal_kernel"] for function in (cooperative, persistent, per_row)]
TOPK_OPTIONS = (*OPTIONS, "stable", "order", "candidates")
SCORE_BYTES = 4
KEPT_COPIES = 16  # of the best k between pieces: their scores, their columns and what moves them


@declare("indexer_topk", options=TOPK_OPTIONS)
def indexer_topk(call: hal.IndexerTopkCall) -> Planner[hal.IndexerTopkCall]:
    return functools.partial(plan_topk, TritonScorer(call))


def plan_topk(scorer: Scorer, call: hal.IndexerTopkCall) -> Run:
    width = _whole_blocks(call.batch.most_keys(call.cache))
    rows = call.workspace_bytes // (SCORE_BYTES * width)
    return InChunks(scorer, call, rows, width).run if rows else _in_pieces(scorer, call, width)


class InChunks:
    """Scores a chunk of rows and selects from it, one chunk after another in the same memory."""

    def __init__(self, scorer: Scorer, call: hal.IndexerTopkCall, most_rows: int, width: int) -> None:
        self._fill, self._width, tokens = scorer.plan(call), width, len(call.q)
        self._rows = math.ceil(tokens / math.ceil(tokens / most_rows))  # a small last chunk would leave the chip idle
        self._short = 0 if call.return_candidates else call.k  # such a row takes all its keys, whatever they score
        self._is_one_chunk = self._rows == tokens
        self._needs_global = call.batch.is_sharded and not call.return_candidates
        self._kernels = [(_bind(topk), pack and pack_topk(pack)) for topk, pack in self._records(call)]

    def run(self, call: hal.IndexerTopkCall) -> None:
        row = 0
        for (topk, packing), (select, pack) in zip(self._records(call), self._kernels, strict=True):
            assert topk.ends is not None
            self._fill(call, topk.scores, row, 0, topk.ends.data_ptr(), self._short)
            select(topk)
            if pack and packing:
                pack(packing)
            row += self._rows
        if self._needs_global:
            with torch.inference_mode():
                call.out.copy_((call.batch.shard or UNSHARDED).to_global(call.out))

    def _records(self, call: hal.IndexerTopkCall) -> list[tuple[hal.TopkCall, hal.PackTopkCall | None]]:
        """Allocate the scratch memory, and return each chunk's calls."""
        rows, shard = self._rows, call.batch.shard or UNSHARDED
        scores, ends = call.weights.new_empty(rows, self._width), call.weights.new_empty(rows, dtype=torch.int32)
        if self._is_one_chunk and not call.return_candidates:  # the usual case needs no slicing, which is slow
            return [(_selection(scores, ends, call.order, call.out), None)]
        indices = ends.new_empty(rows, call.k) if call.return_candidates else None
        records = []
        for out in call.out.split(rows):
            part, own = scores[: len(out)], out if indices is None else indices[: len(out)]
            packing = None if indices is None else hal.PackTopkCall(part, own, shard, None, out, 0)
            records.append((_selection(part, ends[: len(out)], call.order, own), packing))
        return records


def _in_pieces(scorer: Scorer, call: hal.IndexerTopkCall, width: int) -> Run:
    """Each piece goes behind the best k so far, which are in order, so a stable top-k of both breaks ties rightly."""
    fill, k, shard = scorer.plan(call), call.k, call.batch.shard or UNSHARDED
    room = _whole_blocks(k)
    piece = max(room, call.workspace_bytes // SCORE_BYTES // KEYS * KEYS - KEPT_COPIES * room)

    def allocate(call: hal.IndexerTopkCall) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        picks = call.weights.new_empty(1, k, dtype=torch.int32)
        return call.weights.new_empty(1, room + piece), picks.new_empty(1), picks

    scores, end, picks = allocate(call)
    select = _bind(_selection(scores, end, "index", picks))

    @torch.inference_mode()
    def run(call: hal.IndexerTopkCall) -> None:
        scores, end, picks = allocate(call)
        for row, out in enumerate(call.out.split(1)):
            kept, columns = 0, torch.zeros_like(picks)
            for first in range(0, width, piece):
                fill(call, scores[:, kept : kept + piece], row, first, end.data_ptr())
                select(_selection(scores, end.clamp(max=kept) + (end - first).clamp(0, piece), "index", picks))
                cells = picks.clamp(min=0).long()
                columns = torch.where(picks < kept, columns.gather(1, cells.clamp(max=k - 1)), picks - kept + first)
                kept, scores[:, :k] = k, scores.gather(1, cells)
            positions = shard.to_global(columns.masked_fill(picks < 0, -1))
            best = scores[:, :k].masked_fill(picks < 0, -math.inf)
            out.copy_(torch.stack([best, positions.float()], -1) if call.return_candidates else positions)

    return run


def _selection(
    scores: torch.Tensor, ends: torch.Tensor, order: Literal["any", "index"], out: torch.Tensor
) -> hal.TopkCall:
    """Return a stable top-k. That costs our kernels nothing, and lets a short row's unwritten scores be anything."""
    return hal.TopkCall(scores, out.shape[1], ends, None, 1, True, order, scores.shape[1], out, 0)


def _bind(selection: hal.TopkCall) -> Callable[[hal.TopkCall], None]:
    willing = (kernel for kernel in SELECTORS if not kernel.refusals(selection))
    return max(willing, key=lambda kernel: kernel.preference_for(selection)).bind(selection)


def _whole_blocks(columns: int) -> int:
    return columns + -columns % KEYS
