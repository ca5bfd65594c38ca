"""Compares a kernel's results of MLA with the reference's."""

import functools
import math

import torch

import hal
from hal_conformance.attention.compare import options_of, out_and_lse
from hal_conformance.attention.oracle import Answer
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.tolerance import Bounded
from hal_conformance.mla import oracle
from hal_conformance.mla.verify import weight_of

MAX_HEADS = 4  # that go to the oracle of `mla_prefill`, where each costs an expansion of the whole context


def decode(call: hal.MLACall, got: Tensors, expected: Tensors) -> None:
    """Compare the results of `mla_decode` or `sparse_mla`."""

    def bounds(rows: list[int], _: object) -> Answer:
        return oracle.absorbed(call.q_latent, call.q_rope, call.cache, call.batch, rows, **options_of(call))

    out_and_lse(got, expected, bounds, rounds_keys=call.cache.is_quantized)


def prefill(call: hal.MLAPrefillCall, got: Tensors, expected: Tensors) -> None:
    out_and_lse(got, expected, functools.partial(_prefill_bounds, call), rounds_keys=True)


def _prefill_bounds(call: hal.MLAPrefillCall, rows: list[int], distances: torch.Tensor) -> Answer:
    """Return the oracle's answer for the heads with the largest `distances`, and infinite bounds for the others."""
    heads = distances.topk(min(MAX_HEADS, len(distances))).indices.tolist()
    weight = weight_of(call.kv_b_proj, call.q, call.cache).unflatten(0, (call.q.shape[1], -1))[heads].flatten(0, 1)

    def for_all_heads(part: Bounded) -> Bounded:
        both = torch.full((2, len(rows), call.q.shape[1], *part.value.shape[2:]), math.inf, dtype=torch.float64)
        both[:, :, heads] = torch.stack(part)
        return Bounded(*both)

    answer = oracle.expanded(call.q[:, heads], call.cache, weight, call.batch, rows, **options_of(call))
    return Answer(*map(for_all_heads, answer))
