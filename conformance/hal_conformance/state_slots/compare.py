"""Compares a kernel's output and states with the reference's."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hal_conformance.harness import agreement
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.tolerance import roundoff
from hal_conformance.state_slots.oracle import Answer

# The oracle takes minutes for all heads of a long prompt. It gets this many for `out`, and as many for `state`.
MAX_HEADS = 2


def compare_with(
    oracle: Callable[..., Answer],
    call: Any,
    got: Tensors,
    expected: Tensors,
    with_heads: Callable[[Any, list[int]], Any] | None = None,
) -> None:
    """Compare `out` and `state`. If any row differs, the oracle runs all tokens, as they depend on earlier ones.

    `with_heads` narrows a call to some of its heads. The oracle then gets only those that differ most.
    """
    agreement.expect_equal("the state's null slot", got["state"][0], expected["state"][0])
    pairs = {name: agreement.specified(got[name], expected[name]) for name in got}
    distances = {name: agreement.distance(*pair, roundoff(got[name].dtype)) for name, pair in pairs.items()}
    if not any(map(agreement.worst_rows, distances.values())):
        return
    checked: tuple[slice | list[int], ...] = (slice(None),)
    if with_heads:
        heads = _worst_heads(distances.values())
        call, checked = with_heads(call, heads), (slice(None), heads)
    answer = oracle(**agreement.inputs_on_cpu(call))
    errors = {"out": answer.out.error, "state": torch.zeros(call.state.shape, dtype=torch.float64)}
    errors["state"][answer.slots] = answer.states.error
    for name, pair in pairs.items():
        rows = agreement.worst_rows(distances[name][checked])
        error = torch.full((len(rows), *got[name].shape[1:]), math.inf, dtype=torch.float64)
        error[checked] = errors[name][rows]
        agreement.expect_within(name, *pair, rows, error)


def _worst_heads(distances: Iterable[torch.Tensor]) -> list[int]:
    """Return the heads that differ most in each of `distances`, whose second axis is the head."""
    by_head = (each.transpose(0, 1).flatten(1).amax(1) for each in distances)
    return sorted({head for each in by_head for head in each.topk(min(MAX_HEADS, len(each))).indices.tolist()})
