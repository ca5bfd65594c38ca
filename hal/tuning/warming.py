"""Has a warmup compile the kernels that tuning can give a call to.

Each is warmed up for all sizes, as if `HAL_KERNELS` forced it. The warmup's search moves in small steps, and could miss
a variant that is needed only in the few sizes where a kernel wins.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from hal.kernels.declarations import Kernel
from hal.tuning import samples
from hal.tuning.store import Store
from hal.warmup.records import Prepared, WarmupCall
from hal.warmup.run import Hook, WarmupRunner


def hook(runner: WarmupRunner, store: Store) -> Hook:
    """Return a hook to run after those of `runner`, which cover the kernels that run without tuning."""
    return Hook(functools.partial(_warm_up, runner, store), ())


def _warm_up(runner: WarmupRunner, store: Store, call: WarmupCall) -> Iterator[Prepared]:
    if call.device is None or not (table := store.table(call.device)):
        return
    names: dict[str, set[str]] = {}
    for sample in samples.of_model(call.spec, runner.platform, call.workspace_bytes):
        if measured := table.get(sample.signature):
            wanted = names.setdefault(sample.op, set())
            wanted.update(*measured.rankings)
            if measured.failed:  # its calls go to the next in the order of preference
                automatic = (k for k in runner.kernels if k.op == sample.op and not k.not_automatic(call.device))
                wanted.update(kernel.name for kernel in automatic if kernel.name not in measured.failed)
    forced = {kernel.op for kernel in runner.kernels if (kernel.op, kernel.name) in runner.settings.forced}
    by_op = [[(op, name) for name in sorted(names[op])] for op in names if op not in forced]
    for pairs in itertools.zip_longest(*by_op):  # one warmup can force one kernel of each operation
        only = _forcing(runner, tuple(filter(None, pairs)), call)
        report = only.run(call.spec, device=call.device, cache_dir=call.cache_dir, jobs=call.jobs, progress=False)
        yield from (*report.compiled, *report.loaded)


def _forcing(runner: WarmupRunner, forced: tuple[tuple[str, str], ...], outer: WarmupCall) -> WarmupRunner:
    """Return a runner for these kernels alone, which reports to the progress bar of `outer`."""

    def among(kernels: Sequence[Kernel]) -> list[Kernel]:
        return [kernel for kernel in kernels if (kernel.op, kernel.name) in forced]

    def narrowed(hook: Hook) -> Hook:
        return Hook(lambda call: hook.function(call._replace(progress=outer.progress)), among(hook.kernels))

    hooks = [narrowed(hook) for hook in runner.hooks if among(hook.kernels)]
    settings = runner.settings._replace(forced=forced)
    return dataclasses.replace(runner, kernels=among(runner.kernels), hooks=hooks, settings=settings)
