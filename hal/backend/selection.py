"""The methods that select the k best, on one device or over several."""

from collections.abc import Callable, Hashable, Mapping

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from hal import checking
from hal.backend.base import Family
from hal.ops import topk
from hal.ops.candidates import MERGE, PACK
from hal.ops.topk import Order
from hal.shard import Shard

is_checking = checking.active.get


class Selection(Family):
    _routes: Mapping[Hashable, Callable[..., torch.Tensor]]  # the dispatcher's

    def topk(
        self,
        scores: torch.Tensor,
        k: int,
        *,
        ends: torch.Tensor | None = None,
        starts: torch.Tensor | None = None,
        next_n: int = 1,
        stable: bool = True,
        order: Order = "any",
        max_len: int | None = None,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The positions of the k largest scores in each row's window, then -1: `[R, C]` to int32 `[R, k]`.

        Args:
            ends: Where the windows end: R values in any shape, or R / `next_n` sequence lengths.
            starts: Where the windows start. Results are relative to it.
            next_n: The rows per sequence: one, plus its draft tokens. Each sees one column more than the one before.
            stable: Ties go to the lower position and NaN ranks as -inf, so the set is the same on every run.
            order: "index" sorts each row ascending, so that the bytes are the same too.
            max_len: An upper bound on the windows' lengths. It only guides the choice of kernel.
        """
        if not (is_dynamo_compiling() or is_exporting() or is_checking()):
            try:  # `Dispatcher.call`, spelled out: this kernel is so quick that its host time counts
                signature = topk.signature(scores, k, ends, starts, next_n, stable, order, max_len, out)
                route = self._routes[signature, kernel]
            except Exception:
                pass
            else:
                return route(scores, ends, starts, out)
        result: torch.Tensor = self._dispatcher.run(
            topk.OPERATION, kernel, scores=scores, k=k, ends=ends, starts=starts, next_n=next_n, stable=stable,
            order=order, max_len=max_len, out=out,
        )  # fmt: skip
        return result

    def pack_topk(
        self,
        scores: torch.Tensor,
        indices: torch.Tensor,
        shard: Shard,
        *,
        starts: torch.Tensor | None = None,
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One rank's `topk` as candidates for `merge_topk`: fp32 `[R, k, 2]`, a score and its global position."""
        result: torch.Tensor = self._dispatcher.call(
            PACK, kernel, scores=scores, indices=indices, shard=shard, starts=starts, out=out
        )
        return result

    def merge_topk(
        self,
        candidates: torch.Tensor,
        k: int,
        *,
        order: Order = "any",
        kernel: str | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The positions of the k best candidates, then -1: `[R, count, 2]` or `[ranks, R, count, 2]` to int32 `[R, k]`.

        Ties go to the lower position, so every rank gets the set that a stable `topk` on one device would.
        """
        result: torch.Tensor = self._dispatcher.call(MERGE, kernel, candidates=candidates, k=k, order=order, out=out)
        return result
