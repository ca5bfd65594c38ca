"""The checks that apply to every operation, one for each clause of the contract.

Each takes a `RunContext` and the problems of a case, and raises a `Violation` if the kernel breaks the clause.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

import hal
from hal_conformance.harness.case import Builder, Case
from hal_conformance.harness.context import RunContext
from hal_conformance.harness.devices import Stream
from hal_conformance.harness.guarded_call import GuardedCall
from hal_conformance.harness.memory import canaries, difference, is_poison
from hal_conformance.harness.problem import Problem, Tensors
from hal_conformance.harness.violation import Violation
from hal_conformance.outcome import Declined, NotRun

SMALL_WORKSPACE = 4 << 20
OUTPUT_COPIES = 8  # the contract's "a few times the output": two copies of values and int64 positions, and some slack


def general_cases(name: str, sample: Builder, larger: Builder | None = None) -> Iterator[Case]:
    """Yield the cases that every operation gets: reruns, autograd, host syncs, streams, threads, graphs and devices.

    `sample` must build calls of one layout, with new values and lengths each time. `larger` builds a far larger call,
    and adds the `capture/` case.
    """
    if larger:
        yield Case(f"capture/{name}", [sample, sample, sample, larger], capture)
    for clause, problems in [
        (reruns, 1),
        (autograd, 1),
        (no_host_sync, 1),
        (current_stream, 2),
        (two_streams, 4),
        (threads, 4),
        (graph_replay, 4),
        (device_guard, 1),
    ]:
        yield Case(f"{clause.__name__.replace('_', '-')}/{name}", [sample] * problems, clause)


def values(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check the result. On a real accelerator, where calls are quick and races likely, also check a second call."""
    reruns(ctx, problems, times=0 if ctx.device.where.type == "cpu" or _is_simulated(ctx) else 1)


def reruns(ctx: RunContext, problems: Sequence[Problem], times: int = 20) -> None:
    """Check the result, and that `times` more calls give the same one."""
    for problem in problems:
        call = ctx.guarded_call(problem)
        first = call.run()
        with _under("reruns"):
            for _ in range(min(times, 1) if ctx.interpreted or _is_simulated(ctx) else times):
                call.launch()
                call.expect_again(call.collect(), first)


def autograd(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check calls whose inputs are parameters, require grad or come from inference mode, and a call in that mode."""
    call = ctx.guarded_call(problems[0])
    floats = {name: tensor for name, tensor in call.inputs.items() if tensor.is_floating_point()}
    parameters = {name: torch.nn.Parameter(tensor) for name, tensor in floats.items()}
    with _under("autograd"):
        for instead in (parameters, {name: parameter.clone() for name, parameter in parameters.items()}):
            call.launch(**instead)
            with torch.no_grad():
                call.verify()
        with torch.inference_mode():
            call.run(**parameters)
            inferred = ctx.guarded_call(problems[0])
            inferred.run()
        call.launch(**inferred.inputs)
        with torch.no_grad():
            call.verify()


def no_host_sync(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check that the call returns while earlier work still occupies its stream.

    If the device's runtime can detect a sync itself, that is used instead.
    """
    if (forbidding := ctx.device.forbidding_syncs()) is not None:
        call = ctx.guarded_call(problems[0])
        with forbidding:
            call.launch()
        call.verify()
        return
    ctx.device.stall(0)
    call = ctx.guarded_call(problems[0])
    call.run()
    for milliseconds in (20, 200, 2000):  # a slow host can outlast a short stall, but only a sync outlasts them all
        busy = ctx.device.stall(milliseconds)
        launches_block = not busy()
        call.launch()
        returned_early = busy()
        call.verify()
        if returned_early:
            return
    if launches_block:
        raise NotRun("every launch blocks, as under a debugger")
    raise Violation("no host sync", "the call waited for the device")


def current_stream(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check that the kernel runs on the current stream: the inputs arrive late on it, so any other reads old ones."""
    _needs_real_streams(ctx)
    side = ctx.device.new_stream()
    call, late = map(ctx.guarded_call, problems)
    call.run()
    ctx.device.synchronize()
    with side(), _under("current stream"):
        call.run()  # a stream's first allocations may wait for the device, which would hide the fault
        ctx.device.stall(20)
        call.load(late)
        call.run()


def two_streams(ctx: RunContext, problems: Sequence[Problem], launches: int = 50) -> None:
    """Check that calls overlapping on two streams give the serial results. Each stream takes two of four problems."""
    _needs_real_streams(ctx)
    streams = [ctx.device.new_stream() for _ in range(2)]
    calls, firsts = _run_serially(ctx, problems)
    results: list[list[Tensors]] = [[] for _ in calls]
    for launch in range(launches):
        for number, stream in enumerate(streams):
            index = 2 * number + launch % 2
            with stream():
                if launch % 100 == 0:  # queue calls up, or the host would launch them too slowly to overlap
                    ctx.device.stall(10)
                results[index].append(calls[index].launch_into_new())
    _expect_serial_results("two streams", ctx, calls, firsts, results)


def threads(ctx: RunContext, problems: Sequence[Problem], launches: int = 10) -> None:
    """Check that concurrent calls give the serial results. Each problem gets a thread, and a stream if possible."""
    if ctx.interpreted:
        raise NotRun("an interpreter has one state for all threads")
    calls, firsts = _run_serially(ctx, problems)
    start = threading.Barrier(len(calls))

    def work(call: GuardedCall) -> list[Tensors]:
        start.wait()
        stream: Stream = contextlib.nullcontext
        with contextlib.suppress(NotRun):
            stream = ctx.device.new_stream()
        with stream():
            return [call.launch_into_new() for _ in range(2 if _is_simulated(ctx) else launches)]

    with ThreadPoolExecutor(len(calls)) as pool:
        _expect_serial_results("threads", ctx, calls, firsts, list(pool.map(work, calls)))


def graph_replay(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Capture a device graph on the first problem, then copy each problem into its tensors and check the replay."""
    needs_graph_safety(ctx)
    if ctx.interpreted:
        raise NotRun("an interpreter has no graphs")
    calls, firsts = _run_serially(ctx, problems)
    captured = ctx.guarded_call(problems[0])

    def record() -> None:
        ctx.check_dispatch(captured)  # the automatic choice may differ during a capture
        captured.launch()

    with ctx.backend.recording() as recording:
        replay = ctx.device.capture(record)
    with _under("graph replay"):
        for call, first in reversed(list(zip(calls, firsts, strict=True))):
            captured.load(call)
            if "batch" in captured.arguments:
                recording.update(captured.arguments["batch"])
            replay()
            captured.expect_again(captured.collect(), first)
            call.run()  # an eager call must not disturb what the graph holds


def capture(ctx: RunContext, problems: Sequence[Problem], exact: bool = True) -> None:
    """Check graph replays through `Backend.capture` and `Batch.update_`, before and after a far larger eager call.

    The larger call is the last problem. A kernel that grows a buffer for it must not free memory that the graph still
    uses. With `exact=False` a replay need only be within tolerance, and may round differently from an eager call.
    """
    needs_graph_safety(ctx)
    *problems, larger = problems
    captured = ctx.guarded_call(problems[0])
    arguments = captured.arguments
    batch = arguments.get("batch", hal.Batch.from_lengths(None, [], device=ctx.device.where))

    def step() -> None:
        ctx.check_dispatch(captured)
        captured.operation(**arguments)

    graph = ctx.backend.capture(step, batch)
    calls, firsts = _run_serially(ctx, problems)

    def replay(call: GuardedCall, first: Tensors) -> None:
        captured.load(call)
        for name, new in call.arguments.items():
            if isinstance(new, hal.Batch):
                arguments[name].update_(kv_lens=new.host_kv_lens, q_lens=new.host_q_lens, kv_starts=new.host_kv_starts)
        graph.replay()
        results = captured.collect()
        captured.expect_again(results, first) if exact else captured.problem.check(results)

    with _under("graph replay"):
        for call, first in zip(calls, firsts, strict=True):
            replay(call, first)
        if ctx.interpreted:  # an interpreter captures nothing
            return
        ctx.guarded_call(larger).run()
        blocks = canaries(ctx.device.where)
        replay(calls[-1], firsts[-1])
        if not all(map(is_poison, blocks)):
            raise Violation("canaries", "the graph wrote to memory that a later call had freed")


def device_guard(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check a call whose tensors are on a device other than the current one."""
    ctx.device = ctx.device.sibling()
    with _under("device guard"):
        values(ctx, problems)


def batch_invariance(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check that a sequence's result has the same bits in any batch.

    The first problem is that sequence alone. Each other problem begins and ends with it.
    """
    needs_batch_invariance(ctx)
    alone, *batches = (problem.canonical(ctx.guarded_call(problem).run()) for problem in problems)
    for batch in batches:
        first = {name: batch[name][: len(out)] for name, out in alone.items()}
        last = {name: batch[name][-len(out) :] for name, out in alone.items()}
        if how := difference(alone, first) or difference(alone, last):
            raise Violation("batch invariance", f"a sequence's result changes with the rest of its batch: {how}")


def bounded_memory(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check that temporary memory stays within the workspace. Inputs over twice its size leave no room for a copy."""
    ctx.limit_workspace(SMALL_WORKSPACE)
    call = ctx.guarded_call(problems[0])
    call.run()  # memory that the first call allocates for good does not count as temporary
    used = ctx.device.peak_bytes(call.launch)
    call.verify()
    allowed = SMALL_WORKSPACE + OUTPUT_COPIES * call.problem.written_bytes
    if used > allowed:
        raise Violation("bounded memory", f"expected at most {allowed} temporary bytes, got {used}")


def _is_simulated(ctx: RunContext) -> bool:
    return ctx.target.hardware.execution == "simulated"


def _needs_real_streams(ctx: RunContext) -> None:
    if _is_simulated(ctx):
        raise NotRun("a simulated device does all work at once, whatever its stream")


def needs_batch_invariance(ctx: RunContext) -> None:
    if ctx.target.kernel is None:
        raise NotRun("only a named kernel claims batch invariance")
    if not ctx.target.kernel.batch_invariant:
        raise Declined("does not claim to be batch-invariant")


def needs_graph_safety(ctx: RunContext) -> None:
    if ctx.target.kernel and not ctx.target.kernel.graph_safe:
        raise Declined("does not claim to be graph-safe")


def _run_serially(ctx: RunContext, problems: Sequence[Problem]) -> tuple[list[GuardedCall], list[Tensors]]:
    calls = [ctx.guarded_call(problem) for problem in problems]
    firsts = [call.run() for call in calls]
    ctx.device.synchronize()
    return calls, firsts


def _expect_serial_results(
    clause: str, ctx: RunContext, calls: list[GuardedCall], firsts: list[Tensors], results: list[list[Tensors]]
) -> None:
    ctx.device.synchronize()
    with _under(clause):
        for call, first, later in zip(calls, firsts, results, strict=True):
            for result in later:
                call.expect_again(result, first)


@contextlib.contextmanager
def _under(clause: str) -> Iterator[None]:
    """Report any violation inside the block as one of `clause`."""
    try:
        yield
    except Violation as violation:
        raise Violation(clause, str(violation)) from None
