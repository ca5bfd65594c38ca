"""Runs a call through a library with FlashAttention's interface: packed queries, and lengths on the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import hal
from hal_cuda.common.sequences import batch_sizes
from hal_cuda.compile.binding import Planner
from hal_cuda.wrappers.guard import Guard, Varlen


class Bounds(NamedTuple):
    """On any sequence. A sequence of ours that exceeds one is marked as broken."""

    queries: int
    keys: int


Attend = Callable[[hal.AttentionCall, Varlen, Bounds], torch.Tensor | None]
"""Runs the library into `call.out`. If the call has an LSE, it returns the library's, as `[H, T]`."""


def planner(first: hal.AttentionCall, attend: Attend) -> Planner[hal.AttentionCall]:
    guard = Guard(first, Varlen)

    def plan(call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
        batch, tokens = call.batch, len(call.q)
        queries = tokens // len(batch) if call.is_decode or batch.q_starts is None else batch.max_q_len or tokens
        bounds = Bounds(max(min(queries, tokens), 1), max(batch.most_keys(call.cache), 1))
        # Given a bound of one query, FlashAttention-2 takes row i for sequence i, whatever the starts say.
        per_token = bounds.queries == 1
        count = tokens if per_token else 2 * len(batch)
        width = -(-max(bounds.keys, 1 if per_token else tokens) // call.cache.page_size)  # with room for dummy keys
        sizes = batch_sizes(call, most_keys=bounds.keys)._replace(most_queries=bounds.queries)._asdict()
        guarded = guard.plan(count, sizes | {"per_token": per_token, "width": width})
        shapes = [(count,), (count, width), (count + 1,), (count,), (count,)]

        def run(call: hal.AttentionCall) -> None:
            with torch.cuda.device_of(call.q), torch.inference_mode():
                staged = Varlen._make(call.q.new_empty(shape, dtype=torch.int32) for shape in shapes)
                guarded(call, staged, lambda: attend(call, staged, bounds))

        return run

    return plan
