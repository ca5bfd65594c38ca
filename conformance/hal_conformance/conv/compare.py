"""Compares a kernel's results of the convolution with the reference's."""

import functools
from collections.abc import Callable
from typing import Any

from hal_conformance.conv import oracle
from hal_conformance.harness import agreement
from hal_conformance.harness.problem import Tensors
from hal_conformance.state_slots.compare import compare_with
from hal_conformance.state_slots.oracle import Answer


def _compare(answer: Callable[..., Answer], call: Any, got: Tensors, expected: Tensors) -> None:
    compare_with(answer, call, got, expected)
    agreement.expect_equal("state", got["state"], expected["state"])  # a state is a copy of inputs


chunked_conv = functools.partial(_compare, oracle.chunked)
recurrent_conv = functools.partial(_compare, oracle.recurrent)
