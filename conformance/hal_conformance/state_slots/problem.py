"""A call that updates a pool of states, with its expected result."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch

from hal_conformance.harness.memory import bytes_of
from hal_conformance.harness.problem import Problem, Tensors, plain
from hal_conformance.harness.tolerance import Bounded
from hal_conformance.harness.violation import Violation
from hal_conformance.state_slots.oracle import Answer


class StateProblem(Problem):
    per_token: ClassVar[tuple[str, ...]]
    """The inputs that have a row for each token."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        """`parts` are the arguments of the `Backend` method."""
        self.outputs, self.updated = {"out": parts["out"]}, {"state": parts["state"]}
        self.inputs = {name: part for name, part in parts.items() if name not in ("out", "state")}
        self._plain = {name: plain(part) for name, part in parts.items() if name != "out"}
        self._out = plain(parts["out"])
        if self._out.ndim == 4:  # the leading axis of 1
            self._plain |= {name: self._plain[name][0] for name in self.per_token}
            self._out = self._out[0]
        tokens, sequences = len(self._out), len(self._plain["state_indices"])
        self.work, self.empty = self._work(tokens, sequences), not (tokens and sequences and len(self._plain["state"]))

    @classmethod
    def from_golden(cls, golden: Tensors, dtype: torch.dtype, **others: Any) -> Self:
        """Build a problem whose expected result comes from a golden file. `others` are the arguments that it lacks."""
        parts: dict[str, Any] = {name: x for name, x in golden.items() if name not in ("state_after", "silu")}
        problem = cls(parts | {name: golden[name].to(dtype) for name in (*cls.per_token, "out")} | others)
        out, slots, states = problem.expected
        problem.expected = Answer(out.around(golden["out"]), slots, states.around(golden["state_after"][slots]))
        return problem

    @abc.abstractmethod
    def _work(self, tokens: int, sequences: int) -> int: ...

    @abc.abstractmethod
    def _oracle(self, **arguments: Any) -> Answer: ...

    @property
    def written_bytes(self) -> int:
        return int(self._out.nbytes)

    @functools.cached_property
    def expected(self) -> Answer:
        return self._oracle(**self._plain)

    def check(self, results: Tensors) -> None:
        out, slots, states = self.expected
        state = results["state"].cpu()
        is_changed = (bytes_of(state) != bytes_of(self._plain["state"])).flatten(1).any(1)
        if others := set(is_changed.nonzero()[:, 0].tolist()) - set(slots):
            raise Violation("other slots", f"slot {min(others)} was written")
        got, is_marked = results["out"].cpu().reshape(out.value.shape), out.value.isnan()
        if len(unmarked := (is_marked & ~got.isnan()).nonzero()):
            raise Violation(
                "broken bounds", f"expected NaN at {unmarked[0].tolist()}, got {got[tuple(unmarked[0])]:.9g}"
            )
        Bounded(out.value.masked_fill(is_marked, 0), out.error).compare("out", got.masked_fill(is_marked, 0))
        is_kept = states.value.isnan() & state[slots].isnan()  # a row that is left alone may hold NaN
        states = Bounded(states.value.masked_fill(is_kept, 0), states.error)
        states.compare("state", state[slots].masked_fill(is_kept, 0), slots)
