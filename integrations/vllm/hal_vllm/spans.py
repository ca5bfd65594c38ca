"""Spans of a prompt whose tokens see each other, such as Gemma's images, as hal's `key_ranges`."""

from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

import hal


def spans_of(step: Any) -> torch.Tensor | None:
    """Return the first and last position of each query's span, or -1 for both. Return None if no query is in one."""
    if not step.mm_req_doc_ranges:
        return None
    spans = np.empty((int(step.query_start_loc_cpu[-1]), 2), np.int32)
    lengths = step.seq_lens_cpu_upper_bound  # exact for prompts, which alone have spans
    if not fill_mm_prefix_query_ranges(spans, step.mm_req_doc_ranges, step.query_start_loc_cpu, lengths):
        return None
    return torch.from_numpy(spans).to(step.seq_lens.device, non_blocking=True)


def key_ranges(
    spans: torch.Tensor, batch: hal.Batch, tokens: int, window: int | None, window_limits_spans: bool
) -> torch.Tensor:
    """Return `[tokens, 2]`: each query's causal window, widened to its span. A window never limits the span's end."""
    assert batch.q_starts is not None
    first, last = torch.nn.functional.pad(spans, (0, 0, 0, tokens - len(spans)), value=-1).unbind(1)
    owners = hal.sequence_of_rows(batch.q_starts[1:], tokens).clamp(max=len(batch) - 1)
    positions = torch.arange(tokens, device=spans.device) + (batch.kv_lens - batch.q_starts[1:])[owners]
    starts = torch.zeros_like(positions) if window is None else positions - window + 1
    if not window_limits_spans:
        starts = starts.minimum(first.where(first >= 0, starts))
    return torch.stack([starts, positions.maximum(last) + 1], 1)
