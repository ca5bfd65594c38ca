"""Compares a kernel's results of the indexer with the reference's."""

import math

import torch

import hal
from hal_conformance.harness import agreement
from hal_conformance.harness.problem import Tensors
from hal_conformance.indexer.oracle import oracle
from hal_conformance.indexer.verify import compare_selection
from hal_conformance.topk.compare import canonical

FP8_ROUNDOFF = 2.0**-11  # of a sum on FP8 tensor cores


def scores(call: hal.IndexerScoresCall, got: Tensors, expected: Tensors) -> None:
    pair = agreement.specified(got["out"], expected["out"])
    if rows := agreement.worst_rows(agreement.distance(*pair, _roundoff(call))):
        answer = oracle(call.q, call.weights, call.cache, call.batch, rows)
        errors = torch.zeros(len(rows), call.out.shape[1], dtype=torch.float64)
        for error, exact in zip(errors, answer.values(), strict=True):
            error[: len(exact.positions)] = exact.scores.error
        agreement.expect_within("out", *pair, rows, errors)


def topk(call: hal.IndexerTopkCall, got: Tensors, expected: Tensors) -> None:
    """Send the rows that differ most to the oracle, since a score near the k-th may or may not be selected."""
    ours, theirs = canonical(got["out"], call.order), canonical(expected["out"], call.order)
    distances = torch.zeros(len(ours))
    if call.return_candidates:
        pair = agreement.specified(ours[..., 0], theirs[..., 0], keep=-math.inf)
        distances = agreement.distance(*pair, _roundoff(call)).clamp(max=2)
        ours, theirs = ours[..., 1], theirs[..., 1]
    differences = 2 * (ours != theirs).any(1) + _count_missing(theirs, ours)
    if rows := agreement.worst_rows(distances.maximum(differences.cpu())):
        answer = oracle(call.q, call.weights, call.cache, call.batch, rows)
        finite = {row: exact for row, exact in answer.items() if exact.scores.error.isfinite().all()}
        compare_selection(got["out"], finite, stable=call.stable, order=call.order)


def _count_missing(wanted: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """Return for each row how many of the `wanted` positions are not among those `found`."""
    ordered = found.contiguous().sort(1).values
    places = torch.searchsorted(ordered, wanted.contiguous()).clamp(max=found.shape[1] - 1)
    return (ordered.gather(1, places) != wanted).sum(1)


def _roundoff(call: hal.IndexerScoresCall | hal.IndexerTopkCall) -> float:
    return FP8_ROUNDOFF if call.q.itemsize == 1 and call.cache.is_fp8 else 0
