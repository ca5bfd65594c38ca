"""A `recurrent_kda` call with its expected result."""

import math
from typing import Any

import numpy as np
import torch

from hal_conformance.harness.golden import load_golden
from hal_conformance.recurrent_kda.oracle import oracle
from hal_conformance.state_slots.oracle import Answer
from hal_conformance.state_slots.problem import StateProblem

PER_TOKEN = ("q", "k", "v", "raw_g", "raw_beta")
STEP_ROWS, STEP_WORK = 8, 4000  # STEP_WORK is the cost of loading STEP_ROWS rows of a state, or updating them once


class KDAProblem(StateProblem):
    per_token = PER_TOKEN

    def _work(self, tokens: int, sequences: int) -> int:
        _, heads, size = self._out.shape
        return int((tokens + sequences) * heads * math.ceil(size / STEP_ROWS) * STEP_WORK)

    def _oracle(self, **arguments: Any) -> Answer:
        arguments.setdefault("num_accepted_tokens", None)
        return oracle(**arguments)


def golden_kda(
    _: np.random.Generator, *, name: str, dtype: torch.dtype, kind: type[StateProblem] = KDAProblem
) -> StateProblem:
    """Build a problem whose expected result comes from a golden file instead of the oracle."""
    golden = load_golden(f"{name}.npz")
    absent = dict.fromkeys({"dt_bias", "cu_seqlens"} - golden.keys())
    bound = float(golden["lower_bound"]) if "lower_bound" in golden else None
    return kind.from_golden(golden, dtype, **absent, lower_bound=bound)
