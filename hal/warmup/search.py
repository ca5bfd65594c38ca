"""Finding all that an operation's calls compile to, without making each of millions.

A call is a series of choices. Only a few of them reach a compile key, but only the kernel knows which. So the search
starts from the corners of the sizes and from a few scattered calls. For each call that compiles to something new, it
makes every choice in every other way, one choice at a time. Its cost grows with the number of keys, not of calls.
"""

import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

SCATTERED = 16
SIZES = ("sequences", "tokens", "context")

Value = TypeVar("Value")


class Choices:
    """Those that make one call. What is not `fixed` is up to `otherwise`, which takes the number of ways."""

    def __init__(self, fixed: Mapping[str, int], otherwise: Callable[[int], int] = lambda ways: 0) -> None:
        self._fixed, self._otherwise = fixed, otherwise
        self._made: dict[str, int] = {}
        self._ways: dict[str, int] = {}

    def of(self, name: str, values: Sequence[Value]) -> Value:
        """One of `values`, of which the usual one comes first."""
        if name not in self._made:
            at = self._fixed[name] if name in self._fixed else self._otherwise(len(values))
            self._made[name], self._ways[name] = min(at, len(values) - 1), len(values)
        return values[self._made[name]]

    def neighbours(self) -> Iterator[dict[str, int]]:
        for name, ways in self._ways.items():
            yield from (self._made | {name: at} for at in range(ways) if at != self._made[name])


def explore(outcome: Callable[[Choices], Hashable]) -> None:
    """Call `outcome` with enough choices to see each value that it has."""
    pending, outcomes, queued = list(_seeds()), set(), set()
    for choices in pending:  # which grows
        if (found := outcome(choices)) not in outcomes:
            outcomes.add(found)
            for neighbour in choices.neighbours():
                if (point := frozenset(neighbour.items())) not in queued:
                    queued.add(point)
                    pending.append(Choices(neighbour))


def _seeds() -> Iterator[Choices]:
    for corner in itertools.product((0, 1 << 30), repeat=len(SIZES)):
        sizes = dict(zip(SIZES, corner, strict=True))
        yield Choices(sizes)
        yield Choices(sizes, lambda ways: ways - 1)
    scatter = random.Random(0).randrange
    for _ in range(SCATTERED):
        yield Choices({}, scatter)
