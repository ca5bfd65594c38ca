"""A named, seeded test of one operation."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from hal_conformance.harness.context import RunContext
from hal_conformance.harness.problem import Problem

Builder: TypeAlias = Callable[[np.random.Generator], Problem]
Clause: TypeAlias = Callable[[RunContext, Sequence[Problem]], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    name: str
    builders: Sequence[Builder]
    clause: Clause
    """The check to run on the problems that the builders make."""

    def run(self, ctx: RunContext) -> None:
        lacks_lse = (kernel := ctx.target.kernel) is not None and "lse" not in kernel.options
        self.clause(ctx, [problem.without_lse() if lacks_lse else problem for problem in _problems(self)])


def seed_of(name: str) -> int:
    """Return a case's seed. It depends only on the name, so adding a case changes no other."""
    return zlib.crc32(name.encode())


@functools.lru_cache(maxsize=1)  # all kernels run a case in turn, and share its inputs and oracle result
def _problems(case: Case) -> list[Problem]:
    rng = np.random.default_rng(seed_of(case.name))
    return [build(rng) for build in case.builders]
