"""Batch invariance outside attention: a sequence has the same bits in a batch as in a call of its own."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from hal_conformance.harness.case import Builder, Case
from hal_conformance.harness.clauses import needs_batch_invariance
from hal_conformance.harness.context import RunContext
from hal_conformance.harness.memory import bytes_of, difference
from hal_conformance.harness.problem import Problem, Tensors
from hal_conformance.harness.violation import Violation

STARTS = ("cu_seqlens", "batch.q_starts")  # without either, each token is a sequence
PER_SEQUENCE = {"state_indices", "initial_indices", "checkpoint_offsets", "checkpoint_indices", "num_accepted_tokens"}
PER_SEQUENCE |= {"batch.kv_lens", "batch.page_table"}


def case(name: str, batch: Builder, per_token: Collection[str]) -> Case:
    """Return the case for the first and the last sequence of `batch`. `per_token` are the parts with a row for each."""
    return Case(f"batch-invariance/{name}", [batch], functools.partial(_same_alone, per_token={*per_token, "out"}))


def _same_alone(ctx: RunContext, problems: Sequence[Problem], per_token: Collection[str]) -> None:
    needs_batch_invariance(ctx)
    (batch,) = problems
    parts: dict[str, Any] = {**batch.inputs, **batch.outputs, **batch.updated}
    given = [parts[name] for name in STARTS if parts.get(name) is not None]
    starts = given[0] if given else torch.arange(len(parts["out"]) + 1)
    together = _run(ctx, batch)
    for number in (0, len(starts) - 2):
        rows = slice(int(starts[number]), int(starts[number + 1]))
        own = dict.fromkeys(per_token, rows) | dict.fromkeys(PER_SEQUENCE, slice(number, number + 1))
        changes = {name: parts[name][own[name]].clone() for name in own if parts.get(name) is not None}
        changes |= {name: starts[number : number + 2] - rows.start for name in STARTS if parts.get(name) is not None}
        alone = dict(_run(ctx, type(batch)(parts | changes)))  # type: ignore[call-arg]
        among = {name: together[name][rows] for name in alone if name in per_token}
        if "state" in alone:  # only the sequence's own slots
            is_written = (bytes_of(alone["state"].cpu()) != bytes_of(parts["state"])).flatten(1).any(1)
            alone["state"], among["state"] = alone["state"].cpu()[is_written], together["state"].cpu()[is_written]
        if how := difference(alone, among):
            raise Violation("batch invariance", f"sequence {number} changes with the rest of its batch: {how}")


def _run(ctx: RunContext, problem: Problem) -> Tensors:
    problem = copy.copy(problem)  # the next kernel gets the same problem
    problem.inputs = {**problem.inputs, "batch_invariant": True}
    return ctx.guarded_call(problem).run()
