"""A sample call as a series of named choices, which a search can vary one by one."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

LAYOUT = "layout of "
OPTION = "with "
SIZES = ("sequences", "tokens", "context", "heads")

Value = TypeVar("Value")


class Choices:
    """The choices that make one sample call.

    `fixed` gives the index to take for a choice, by its name. For any other choice, `otherwise` returns the index,
    given the name and the number of values.
    """

    def __init__(self, fixed: Mapping[str, int], otherwise: Callable[[str, int], int] = lambda *_: 0) -> None:
        self._fixed, self._otherwise = fixed, otherwise
        self._made: dict[str, int] = {}
        self._counts: dict[str, int] = {}

    def of(self, name: str, values: Sequence[Value]) -> Value:
        """Return the chosen one of `values`. List the usual value first, and sizes in ascending order."""
        if name not in self._made:
            at = self._fixed[name] if name in self._fixed else self._otherwise(name, len(values))
            self._made[name], self._counts[name] = min(at, len(values) - 1), len(values)
        return values[self._made[name]]

    def option_combinations(self) -> Iterator["Choices"]:
        """Yield the usual call with each combination of this call's options on and off."""
        options = [name for name in self._counts if name.startswith(OPTION)]
        for combination in itertools.product((0, 1), repeat=len(options)):
            yield Choices(dict(zip(options, combination, strict=True)))

    def neighbours(self) -> Iterator[dict[str, int]]:
        sizes = [name for name in SIZES if name in self._counts]
        for corner in itertools.product(*((0, self._counts[name] - 1) for name in sizes)):
            yield self._made | dict(zip(sizes, corner, strict=True))
        for name, count in self._counts.items():
            yield from (self._made | {name: at} for at in range(count) if at != self._made[name])
