"""From a mask of transformers to lengths, a window and `causal`.

transformers describes a mask by a function. Its values are reduced to a range of keys for each query, and compared with
the ranges of each pattern that hal has. So no mask is taken on trust, whichever model made it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from hal.batch import Batch
from hal.errors import Unsupported

BLOCK_CELLS = 1 << 24  # of the mask, which is never held whole
ADVICE = 'use attn_implementation="eager"'


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """Row b's first `queries[b]` queries attend to its keys `[first[b], end[b])`. Its other queries are padding.

    This is no tensor, so a model that computes attention itself fails on it and cannot ignore it.
    """

    shape: tuple[int, int, int, int]  # rows, 1, queries, keys
    first: list[int]
    end: list[int]
    queries: list[int]
    causal: bool
    window: int | None
    batches: dict[object, Batch] = dataclasses.field(default_factory=dict, repr=False)  # shared by the layers
    ndim = 4  # tells transformers that it is not a padding mask


def read_mask(
    build: Callable[..., torch.Tensor],
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    attention_mask: torch.Tensor | Mask | None = None,
    **options: Any,
) -> Mask:
    """A function for `AttentionMaskInterface`, once it is given `build`: the one that makes boolean masks."""
    if isinstance(attention_mask, Mask):  # `generate` made it ahead of the forward pass
        return attention_mask
    q_offset, kv_offset = int(q_offset), int(kv_offset)
    options |= {"batch_size": batch_size, "kv_length": kv_length, "kv_offset": kv_offset}
    options |= {"attention_mask": attention_mask, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    height = max(1, BLOCK_CELLS // (batch_size * kv_length))
    blocks = (
        _ranges(build(q_length=min(height, q_length - row), q_offset=q_offset + row, **options))
        for row in range(0, q_length, height)
    )
    firsts, ends, counts = torch.cat(list(blocks), -1).cpu()
    _refuse((ends - firsts).clamp(min=0) != counts, "has a hole, as it has when tokens follow padding on the right")

    end = ends.amax(1, keepdim=True)
    first = firsts.amin(1, keepdim=True).minimum(end)
    shape, keys = (batch_size, 1, q_length, kv_length), (first.flatten().tolist(), end.flatten().tolist())
    if (counts == end - first).all():  # an encoder, cross-attention, or a single query
        return Mask(shape, *keys, [q_length] * batch_size, causal=False, window=None)

    positions = torch.arange(q_length, device="cpu") + q_offset - kv_offset
    causal = bool((ends <= positions + 1).all())
    window = options.get("local_size")
    if window is not None and not causal:
        window += 1  # there, transformers does not count the query's own key
    reach = kv_length + q_length if window is None else window
    wanted_firsts, wanted_ends = first.maximum(positions - reach + 1), end.minimum(positions + (1 if causal else reach))
    is_token = torch.ones_like(counts, dtype=torch.bool)
    if attention_mask is not None and attention_mask.shape[1] >= q_offset + q_length:
        is_token = attention_mask[:, q_offset : q_offset + q_length].bool().cpu()
    differs = (firsts != wanted_firsts) | (ends != wanted_ends) | (positions >= end) | (end > positions[-1] + 1)
    _refuse(differs & is_token, "is not causal, full or a sliding window (are sequences packed into one row?)")
    return Mask(shape, *keys, (end.flatten() - positions[0]).clamp(0, q_length).tolist(), causal, window)


def _ranges(mask: torch.Tensor) -> torch.Tensor:
    """From `[rows, 1, queries, keys]` to each query's first key, the end of its keys, and their number."""
    mask = mask.squeeze(1)
    keys = mask.shape[-1]
    index = torch.arange(keys, dtype=torch.int32, device=mask.device)
    return torch.stack([index.where(mask, keys).amin(-1), (index + 1).where(mask, 0).amax(-1), mask.sum(-1)])


def _refuse(wrong: torch.Tensor, problem: str) -> None:
    if wrong.any():
        row, query = wrong.nonzero()[0].tolist()
        raise Unsupported(
            f"hal cannot express this attention mask: at row {row}, query {query}, it {problem}; {ADVICE}"
        )
