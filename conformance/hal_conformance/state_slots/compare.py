"""Compares a kernel's output and states with the reference's."""

from collections.abc import Callable
from typing import Any

import torch

from hal_conformance.harness import agreement
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.tolerance import roundoff
from hal_conformance.state_slots.oracle import Answer


def compare_with(oracle: Callable[..., Answer], call: Any, got: Tensors, expected: Tensors) -> None:
    """Compare `out` and `state`. If any row differs, the oracle runs the whole call: tokens depend on earlier ones."""
    agreement.expect_equal("the state's null slot", got["state"][0], expected["state"][0])
    pairs = {name: agreement.specified(got[name], expected[name]) for name in got}
    suspects = {
        name: agreement.worst_rows(agreement.distance(*pair, roundoff(got[name].dtype))) for name, pair in pairs.items()
    }
    if any(suspects.values()):
        answer = oracle(**agreement.inputs_on_cpu(call))
        errors = {"out": answer.out.error, "state": torch.zeros(call.state.shape, dtype=torch.float64)}
        errors["state"][answer.slots] = answer.states.error
        for name, rows in suspects.items():
            agreement.expect_within(name, *pairs[name], rows, errors[name][rows])
