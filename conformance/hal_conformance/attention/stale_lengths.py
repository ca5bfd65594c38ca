"""Clauses on a batch's lengths on the host: lists that go stale, and lengths that exceed a cache or a graph."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

import hal
from hal_conformance.harness.clauses import needs_graph_safety
from hal_conformance.harness.context import RunContext
from hal_conformance.harness.guarded_call import GuardedCall
from hal_conformance.harness.problem import Problem
from hal_conformance.harness.violation import Violation
from hal_conformance.outcome import Declined


def written(ctx: RunContext, problems: Sequence[Problem], replay: bool = False) -> None:
    """Write the second problem's lengths into a batch's tensors. The call must use them, or raise an error."""
    call, later = map(ctx.guarded_call, problems)
    old, new = call.arguments["batch"], later.arguments["batch"]
    batch = hal.Batch.from_lengths(old.page_table, old.host_kv_lens, old.host_q_lens, device=old.device)
    call.arguments["batch"] = batch
    graph = _capture(ctx, call) if replay else None
    call.run()
    call.load(later)
    call.arguments["batch"] = batch
    for name in ("kv_lens", "q_starts", "kv_starts"):
        if (tensor := getattr(batch, name)) is not None and not torch.equal(tensor, getattr(new, name)):
            tensor.copy_(getattr(new, name))
    try:
        graph.replay() if graph else call.launch()
    except (hal.Unsupported, hal.InvalidInput) as error:
        raise Declined(f"refuses stale lists: {error}") from None
    ctx.check_dispatch(call)
    call.verify()


def written_in_inference_mode(ctx: RunContext, problems: Sequence[Problem]) -> None:
    with torch.inference_mode():
        written(ctx, problems)


def written_uncounted(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Write new lengths through another view of inference-mode tensors, so that no version counter shows it.

    The second problem keeps the first one's host lists, and so allows NaN in the sequences that have changed.
    """
    with torch.inference_mode():
        call, later = map(ctx.guarded_call, problems)
        batch = call.arguments["batch"]
        call.run()
        call.load(later)
        call.arguments["batch"] = batch
        call.run()


def refuses_long_sequences(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check that a host length beyond the table or the cache raises, even after a valid call of the same shapes."""
    call = ctx.guarded_call(problems[0])
    call.run()
    batch = call.arguments["batch"]
    too_long = [*batch.host_kv_lens[:-1], _reach(call) + 1]
    with _refused("a length from from_lengths that the cache has no room for"):
        made = hal.Batch.from_lengths(batch.page_table, too_long, batch.host_q_lens, device=batch.device)
        call.operation(**call.arguments | {"batch": made})
    with _refused("a length from update_ that the cache has no room for"):
        batch.update_(kv_lens=too_long)
        call.launch()


def refuses_updates_beyond_a_graph(ctx: RunContext, problems: Sequence[Problem], decode: bool) -> None:
    """Check that `update_` rejects lengths that a live graph has no room for, and then changes nothing.

    All sequences of the problem must have the same number of queries.
    """
    call = ctx.guarded_call(problems[0])
    graph, batch = _capture(ctx, call), call.arguments["batch"]
    call.collect()
    first, second, *others = batch.host_q_lens
    with _refused("more keys than a graph's table reaches"):
        batch.update_(kv_lens=[_reach(call) + 1] * len(batch))
    with _refused("more queries than a graph has rows"):
        batch.update_(q_lens=[first + 1, second, *others])
    if decode:
        with _refused("more than T // B queries in a captured decode"):
            batch.update_(q_lens=[first + 1, second - 1, *others])
    graph.replay()
    call.verify()


def result_of_a_capture(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check that the output that a capture allocates is right before the first replay."""
    call = ctx.guarded_call(problems[0])
    call.arguments["out"] = None
    result = _capture(ctx, call).result
    call.problem.check({"out.0": result[0], "out.1": result[1]} if isinstance(result, tuple) else {"out": result})


def _reach(call: GuardedCall) -> int:
    """Return how many keys the call's first cache has room for in one sequence."""
    reach: int = call.arguments["batch"].reach(next(a for a in call.arguments.values() if isinstance(a, hal.Cache)))
    return reach


def _capture(ctx: RunContext, call: GuardedCall) -> hal.Graph:
    needs_graph_safety(ctx)
    arguments = call.arguments

    def step() -> object:
        ctx.check_dispatch(call)  # the automatic choice may differ during a capture
        return call.operation(**arguments)

    return ctx.backend.capture(step, arguments["batch"])


@contextlib.contextmanager
def _refused(what: str) -> Iterator[None]:
    try:
        yield
    except hal.InvalidInput:
        return
    raise Violation("refusal", f"expected InvalidInput for {what}, got no error")
