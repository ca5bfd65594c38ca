"""Converts the values of an attention mask to lengths, a window and `causal`, or else to `key_ranges`.

A mask is reduced to a range of keys for each query, and compared with the ranges of each pattern that hal has. So no
mask is taken on trust, whichever model made it.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hal.batch import Batch
from hal.errors import Unsupported

BLOCK_CELLS = 1 << 24  # a mask is read in blocks of this many cells, to bound the memory that it takes
ADVICE = 'use attn_implementation="eager"'


class Span(NamedTuple):
    """A number of consecutive queries of one row, which attend to that row's keys `[first, end)`."""

    row: int
    first: int
    end: int
    queries: int


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """A mask in hal's terms. Queries are numbered through all the rows.

    Attributes:
        spans: All the queries in order, as the sequences of a call with `causal` and `window`.
        padding: The queries that see other keys than `spans` gives them, as those at padding positions may.
        padding_spans: Those queries in order, as the sequences of a call that is not causal and has no window.
        fully_masked: The queries that see no key.
        key_ranges: Each query's keys, for a mask that has no other form. Each span then has all keys of its row.
        batches: The `Batch` objects made from the spans, kept for the next layer.
    """

    spans: list[Span]
    causal: bool = False
    window: int | None = None
    padding: torch.Tensor | None = None
    padding_spans: list[Span] = dataclasses.field(default_factory=list)
    fully_masked: torch.Tensor | None = None
    key_ranges: torch.Tensor | None = None
    batches: dict[object, Batch] = dataclasses.field(default_factory=dict, repr=False)


def block_height(cells_per_query: int) -> int:
    """Return how many queries of a mask to read at once."""
    return max(1, BLOCK_CELLS // cells_per_query)


def pattern_of_tensor(mask: torch.Tensor, shape: tuple[int, int, int, int]) -> Pattern:
    """Return the pattern of an additive mask that broadcasts to scores of `shape`: `[rows, heads, queries, keys]`."""
    rows, _, queries, keys = shape
    if not mask.is_floating_point():  # "eager" adds such a mask to the scores, and "sdpa" selects by it
        raise Unsupported(f"hal takes a ready-made attention mask only in floating point, got {mask.dtype}; {ADVICE}")
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise Unsupported(f"hal cannot apply an attention mask of shape {tuple(mask.shape)} to {shape}; {ADVICE}")
    mask = mask[(None,) * (4 - mask.ndim)].expand(rows, -1, queries, keys)
    blocks = mask.split(block_height(rows * mask.shape[1] * keys), dim=2)
    return find_pattern(map(_visible, blocks))


def _visible(mask: torch.Tensor) -> torch.Tensor:
    """Convert an additive `[rows, heads, queries, keys]` to a boolean `[rows, queries, keys]`."""
    visible, lowest = mask == 0, torch.finfo(mask.dtype).min
    hidden = mask <= lowest
    if not (visible | hidden).all():
        value = mask[~(visible | hidden)][0].item()
        raise Unsupported(f"hal cannot add a bias to the scores, and this attention mask holds {value:.4g}; {ADVICE}")
    if (mask.isneginf().any(-1) & ~visible.any(-1)).any():  # eager's weights are then NaN, or not all equal
        raise Unsupported(f"hal cannot express an attention mask with -inf for a query that sees no key; {ADVICE}")
    if (visible != visible[:, :1]).any():
        raise Unsupported(f"hal cannot express an attention mask that differs between heads; {ADVICE}")
    return visible[:, 0]


def find_pattern(blocks: Iterable[torch.Tensor], offset: int | None = None, local_size: int | None = None) -> Pattern:
    """Return the pattern of a boolean `[rows, queries, keys]`, given in blocks of queries.

    `offset` is the first query's position among the keys, and `local_size` how far a query sees to either side if
    the mask is not causal. Both only suggest a pattern, which is then checked against the mask.
    """
    ranges = torch.cat([_ranges(block) for block in blocks], -1)
    firsts, ends, counts = ranges.cpu()
    _refuse_holes((ends - firsts).clamp(min=0) != counts)
    queries = counts.shape[1]

    def numbers(chosen: torch.Tensor) -> torch.Tensor | None:
        return chosen.flatten().nonzero().flatten().to(ranges.device) if chosen.any() else None

    end = ends.amax(1, keepdim=True)
    first = firsts.amin(1, keepdim=True).minimum(end)
    rows = [Span(row, start, stop, queries) for row, (start, stop) in enumerate(torch.cat([first, end], 1).tolist())]
    if ((counts == end - first) | (counts == 0)).all():  # an encoder, cross-attention, or a single query
        return Pattern(rows, fully_masked=numbers(counts == 0))

    index = torch.arange(queries, device="cpu")
    if offset is None:  # in a causal mask, a token's last key is its own
        offset = int((ends - 1 - index)[counts > 0].max())
    positions = index + offset
    causal, window = bool((ends <= positions + 1).all()), None
    if causal and ((firsts > first) & (counts > 0)).any():
        window = int(counts.max())
    elif not causal and local_size is not None:
        window = local_size + 1  # transformers does not count the query's own key
    extent = int(end.max()) + abs(offset) + queries if window is None else window
    wanted_firsts, wanted_ends = (
        first.maximum(positions - extent + 1),
        end.minimum(positions + (1 if causal else extent)),
    )
    differs = (firsts != wanted_firsts) | (ends != wanted_ends) | (positions >= end) | (end > positions[-1] + 1)
    # A query at a padding position does not see itself. Such queries may take a sequence each, which is too slow for
    # the tokens of a whole prompt.
    sees_itself = (firsts <= positions) & (positions < ends)
    if (differs & sees_itself).any():  # chunked-local attention, images in a causal prompt, or packed sequences
        whole_rows = [span._replace(first=0) for span in rows]
        return Pattern(whole_rows, fully_masked=numbers(counts == 0), key_ranges=ranges[:2].flatten(1).T)

    # hal takes a sequence's queries to be its last tokens, so padding on the right is a sequence of its own.
    spans = []
    for row, start, stop, _ in rows:
        tokens = min(max(stop - offset, 0), queries)
        parts = Span(row, start, stop, tokens), Span(row, 0, 0, queries - tokens)
        spans += [span for span in parts if span.queries]
    padding = differs & (counts > 0)
    seen = torch.stack([padding.nonzero()[:, 0], firsts[padding], ends[padding]], 1).tolist()
    padding_spans = [Span(row, start, stop, len(list(run))) for (row, start, stop), run in itertools.groupby(seen)]
    return Pattern(spans, causal, window, numbers(padding), padding_spans, numbers(counts == 0))


def _ranges(mask: torch.Tensor) -> torch.Tensor:
    """Return each query's first key, the end of its keys, and their number, from a mask `[rows, queries, keys]`."""
    keys = mask.shape[-1]
    index = torch.arange(keys, dtype=torch.int32, device=mask.device)
    return torch.stack([index.where(mask, keys).amin(-1), (index + 1).where(mask, 0).amax(-1), mask.sum(-1)])


def _refuse_holes(has_hole: torch.Tensor) -> None:
    if has_hole.any():
        row, query = has_hole.nonzero()[0].tolist()
        raise Unsupported(
            f"hal cannot express this attention mask: at row {row}, query {query}, it has a hole, "
            f"as it has when tokens follow padding on the right; {ADVICE}"
        )
