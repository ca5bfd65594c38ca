"""Finding all that an operation's calls compile to, without making each of millions.

A call is a series of choices. Only a few of them reach a compile key, but only the kernel knows which. So the search
starts from a few scattered calls. From each call that compiles to something new, it goes on to those that differ in
one choice, and to those with the sizes at their extremes, since kernels look at products and ratios of sizes. Its cost
grows with the number of keys, not of calls.
"""

import itertools
import random
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

SCATTERED = 40
LAYOUT = "layout of "
SIZES = ("sequences", "tokens", "context", "heads")

Value = TypeVar("Value")


class Choices:
    """Those that make one call. What is not `fixed` is up to `otherwise`, which takes a name and its number of ways."""

    def __init__(self, fixed: Mapping[str, int], otherwise: Callable[[str, int], int] = lambda *_: 0) -> None:
        self._fixed, self._otherwise = fixed, otherwise
        self._made: dict[str, int] = {}
        self._ways: dict[str, int] = {}

    def of(self, name: str, values: Sequence[Value]) -> Value:
        """One of `values`. The usual one comes first, and sizes ascend."""
        if name not in self._made:
            at = self._fixed[name] if name in self._fixed else self._otherwise(name, len(values))
            self._made[name], self._ways[name] = min(at, len(values) - 1), len(values)
        return values[self._made[name]]

    def neighbours(self) -> Iterator[dict[str, int]]:
        sizes = [name for name in SIZES if name in self._ways]
        for corner in itertools.product(*((0, self._ways[name] - 1) for name in sizes)):
            yield self._made | dict(zip(sizes, corner, strict=True))
        for name, ways in self._ways.items():
            yield from (self._made | {name: at} for at in range(ways) if at != self._made[name])


def explore(keys_of: Callable[[Choices], Collection[Hashable]], seen: set[Hashable]) -> None:
    """Call `keys_of` with enough choices to see each key that it has, and add those to `seen`."""
    pending, queued = list(_seeds()), set()
    for choices in pending:  # which grows
        if not seen.issuperset(keys := keys_of(choices)):
            seen.update(keys)
            for neighbour in choices.neighbours():
                if (point := frozenset(neighbour.items())) not in queued:
                    queued.add(point)
                    pending.append(Choices(neighbour))


def _seeds() -> Iterator[Choices]:
    rng = random.Random(0)

    def aligned(name: str, ways: int) -> int:
        """One odd tensor among many makes a call general, so chance alone would hardly give another kind."""
        return 0 if name.startswith(LAYOUT) else rng.randrange(ways)

    yield Choices({})
    for _ in range(SCATTERED):
        yield Choices({}, aligned)
    for _ in range(SCATTERED // 2):
        yield Choices({}, lambda name, ways: rng.randrange(ways))
