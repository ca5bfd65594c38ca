"""The contract's rules for sequences and slots, in plain Python."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hal_conformance.harness.tolerance import Bounded


class Answer(NamedTuple):
    out: Bounded  # NaN in the rows where the kernel must give NaN, as their sequence breaks a bound
    slots: list[int]  # the state slots that the call writes
    states: Bounded  # the values in those slots afterwards


class Prompt(NamedTuple):
    """A sequence of a prefill that is computed."""

    rows: range
    origin: int  # at or below 0 for zeros
    stores: dict[int, int]  # by slot, after how many tokens


def sequences_in_order(cu_seqlens: torch.Tensor | None, out: torch.Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield the number, first row and end of each sequence that is in order. Fill `out` with NaN, or 0 in padding.

    A sequence is in order if its tokens exist, after all earlier bounds and before all later ones.
    """
    bounds = list(range(len(out) + 1)) if cu_seqlens is None else cu_seqlens.tolist()
    in_order = [
        max(0, *bounds[: n + 1]) == first <= end == min(len(out), *bounds[n + 1 :]) and (n > 0 or first == 0)
        for n, (first, end) in enumerate(itertools.pairwise(bounds))
    ]
    out[:] = math.nan
    if in_order[-1] if in_order else bounds == [0]:
        out[bounds[-1] :] = 0
    return ((n, bounds[n], bounds[n + 1]) for n in itertools.compress(itertools.count(), in_order))


def prompts(indices: Mapping[str, Any], pool: int, out: torch.Tensor) -> Iterator[Prompt]:
    """Yield the sequences to compute, from a prefill's index tensors. All other rows of `out` get their 0 or NaN."""

    def entries(name: str, sequence: int) -> list[int]:
        return [] if indices.get(name) is None else indices[name][sequence].reshape(-1).tolist()

    for n, first, end in sequences_in_order(indices["cu_seqlens"], out):
        (final,), (origin,) = entries("state_indices", n), entries("initial_indices", n) or [0]
        checkpoints = zip(entries("checkpoint_indices", n), entries("checkpoint_offsets", n), strict=True)
        stores = {slot: offset for slot, offset in checkpoints if slot > 0 and 1 <= offset <= end - first}
        if final <= 0:
            out[first:end] = 0
        elif first < end and max(origin, final, *stores) < pool:
            yield Prompt(range(first, end), origin, stores | {final: end - first})


def stacked(written: Mapping[int, Sequence[torch.Tensor]], state: torch.Tensor) -> Bounded:
    """Return the value and the error of each written slot as two tensors."""
    states = Bounded(*torch.zeros(2, len(written), *state.shape[1:], dtype=torch.float64))
    for index, after in enumerate(written.values()):
        states.value[index], states.error[index] = after
    return states
