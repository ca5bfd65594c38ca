"""The progress of a run, and the table that ends it."""

import collections
import re
import textwrap
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from hal_conformance.outcome import Outcome, Status
from hal_conformance.worker import Entry, Plan

FAILURES_SHOWN = 10  # per kernel, in full; the rest by name
REASONS_SHOWN = 6  # per kernel and status
STYLES = {Status.PASSED: "green", Status.FAILED: "bold red"}


class Report:
    def __init__(self, plan: Plan, console: Console) -> None:
        self._plan = plan
        self._console = console
        self._reasons: dict[tuple[str, ...], dict[Status, list[str]]] = {
            entry[:4]: {status: [] for status in Status} for entry in plan.entries
        }

    def count(self, status: Status) -> int:
        return sum(len(reasons[status]) for reasons in self._reasons.values())

    def follow(self, outcomes: Iterator[Outcome]) -> None:
        """Take in the outcomes, and show each failure at once. A log gets a line for every tenth of the way."""
        entries, live = self._plan.entries, self._console.is_terminal
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=self._console, transient=True, disable=not live) as progress:
            task = progress.add_task("", total=len(entries))
            for done, entry in enumerate(entries):
                progress.update(task, completed=done, description=f"{entry.kernel} {entry.case}")
                self._add(entry, next(outcomes))
                if not live and 10 * (done + 1) // len(entries) > 10 * done // len(entries):
                    self._say(f"[{done + 1}/{len(entries)}] {progress.tasks[0].elapsed:.0f} s, {entry.case}")

    def conclude(self) -> None:
        for omission in self._plan.omissions:
            self._say(omission, "yellow")
        table = Table("backend", "op", "kernel", "device", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for status in Status:
            table.add_column(status, justify="right", style=STYLES.get(status))
        for row, reasons in self._reasons.items():
            table.add_row(*row, *(str(len(reasons[status])) for status in Status))
            for status in (Status.DECLINED, Status.FELL_BACK, Status.NOT_RUN):
                if reasons[status]:
                    self._say(f"{' '.join(row[:3])}, {status}:", "bold")
                    self._say("\n".join(_tally(reasons[status])))
        for column in table.columns:
            column.overflow = "fold"  # a narrow terminal must not cut a name short
        self._console.print(table)
        for caveat in self._plan.caveats:
            self._say(caveat, "yellow")

    def _add(self, entry: Entry, outcome: Outcome) -> None:
        reasons = self._reasons[entry[:4]][outcome.status]
        reasons.append(outcome.reason)
        if outcome.status is Status.FAILED:
            self._say(f"FAILED {entry.backend} {entry.op} {entry.kernel} {entry.case}", STYLES[Status.FAILED])
            if len(reasons) <= FAILURES_SHOWN or outcome.reason.startswith(("timeout", "crash")):
                self._say(textwrap.indent(outcome.reason, "    "))

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, markup=False, soft_wrap=True)


def _tally(reasons: list[str]) -> Iterator[str]:
    """The commonest reasons with their counts. One example stands for all that differ only in their numbers."""
    groups = collections.defaultdict(list)
    for reason in reasons:
        groups[re.sub(r"\d+", "", reason)].append(reason)
    ranked = sorted(groups.values(), key=len, reverse=True)
    for group in ranked[:REASONS_SHOWN]:
        yield f"{len(group):6}  {group[0]}{' (and the like)' if len(set(group)) > 1 else ''}"
    if rest := sum(map(len, ranked[REASONS_SHOWN:])):
        yield f"{rest:6}  for other reasons"
