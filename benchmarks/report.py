"""Results as Markdown tables, with the floors that they are held to."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

Row: TypeAlias = dict[str, str | float | None]
"""Cells by heading. None stands for what was not measured."""


class Floor(NamedTuple):
    claim: str
    value: float | None
    verdict: Literal["met", "missed", "not measured"]


@dataclasses.dataclass
class Table:
    title: str
    rows: list[Row]
    floors: list[Floor] = dataclasses.field(default_factory=list)

    def headings(self) -> list[str]:
        """Those of the columns that hold anything."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def markdown(self) -> str:
        headings = self.headings()
        words = {name for row in self.rows for name in row if isinstance(row[name], str)}
        lines = [headings, ["---" if name in words else "---:" for name in headings]]
        lines += [[_cell(name, row.get(name)) for name in headings] for row in self.rows]
        floors = [f"- {claim}: {_cell('ratio', value)}, **{verdict}**" for claim, value, verdict in self.floors]
        parts = [f"### {self.title}", "\n".join(f"| {' | '.join(line)} |" for line in lines), "\n".join(floors)]
        return "\n\n".join(filter(None, parts)) + "\n"


def _cell(heading: str, value: str | float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, str | int):
        return str(value)
    return f"{value:.1f}" if heading.endswith("µs") else f"{value:.2f}"


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None else above / below


def column(rows: Iterable[Row], heading: str) -> list[float | None]:
    return [value if isinstance(value := row.get(heading), float) else None for row in rows]


def at_most(what: str, values: Sequence[float | None], bound: float) -> Floor:
    return _judge(f"{what}, the largest (at most {bound})", values, max, lambda value: value <= bound)


def at_least(what: str, values: Sequence[float | None], bound: float) -> Floor:
    return _judge(f"{what}, the smallest (at least {bound})", values, min, lambda value: value >= bound)


def mean_at_least(what: str, values: Sequence[float | None], bound: float) -> Floor:
    claim = f"{what}, geometric mean (at least {bound})"
    return _judge(claim, values, statistics.geometric_mean, lambda value: value >= bound)


def _judge(
    claim: str, values: Sequence[float | None], summary: Callable[[list[float]], float], holds: Callable[[float], bool]
) -> Floor:
    """A floor is a claim about every shape, so one that is absent leaves it open."""
    known = [value for value in values if value is not None and value >= 0]
    if not known or len(known) < len(values):
        return Floor(claim, None, "not measured")
    value = summary(known)
    return Floor(claim, value, "met" if holds(value) else "missed")
