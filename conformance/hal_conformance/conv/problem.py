"""A call of the convolution with its expected result."""

import math
from typing import Any

import numpy as np
import torch

from hal_conformance.conv import oracle
from hal_conformance.harness.golden import load_golden
from hal_conformance.state_slots.oracle import Answer
from hal_conformance.state_slots.problem import StateProblem

TILE_TOKENS, TILE_CHANNELS, TILE_WORK = 32, 128, 5000


class ConvProblem(StateProblem):
    """A problem of `chunked_conv` if it has the argument `initial_indices`, and else one of `recurrent_conv`."""

    per_token = ("x",)

    def _work(self, tokens: int, sequences: int) -> int:
        return int((tokens // TILE_TOKENS + sequences) * math.ceil(self._out.shape[1] / TILE_CHANNELS) * TILE_WORK)

    def _oracle(self, **arguments: Any) -> Answer:
        return (oracle.chunked if "initial_indices" in arguments else oracle.recurrent)(**arguments)


def golden_conv(_: np.random.Generator, *, name: str, dtype: torch.dtype) -> ConvProblem:
    """Build a problem whose expected result comes from a golden file instead of the oracle."""
    golden = load_golden(f"next/conv_{name}.npz")
    absent = dict.fromkeys({"bias", "cu_seqlens"} - golden.keys())
    return ConvProblem.from_golden(golden, dtype, **absent, activation="silu" if golden["silu"] else None)
