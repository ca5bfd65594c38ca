"""The clause that a token's bits are the same in a whole prompt, after a prefix hit, and in a decode."""

from collections.abc import Sequence
from typing import cast

from hal_conformance.attention.problem import SoftmaxProblem
from hal_conformance.harness import clauses
from hal_conformance.harness.context import RunContext
from hal_conformance.harness.memory import difference
from hal_conformance.harness.problem import Problem
from hal_conformance.harness.violation import Violation


def same_in_any_cut(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """The first problem is one sequence. Every sequence of the others is a prefix of it, with some of its queries."""
    clauses.needs_batch_invariance(ctx)
    prompt, *cuts = cast(Sequence[SoftmaxProblem], problems)
    [whole], expected = prompt.spans, prompt.canonical(ctx.guarded_call(prompt).run())
    for cut in cuts:
        results = cut.canonical(ctx.guarded_call(cut).run())
        for span in cut.spans:
            count, stop = len(span.queries), len(whole.queries) - whole.length + span.length
            wanted = {name: out[stop - count : stop] for name, out in expected.items()}
            got = {name: out[span.queries.start : span.queries.stop] for name, out in results.items()}
            if how := difference(wanted, got):
                raise Violation(
                    "batch invariance",
                    f"the last {count} of {span.length} tokens differ from the whole prompt's: {how}",
                )
