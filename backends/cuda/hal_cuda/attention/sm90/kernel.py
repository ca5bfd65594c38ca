"""One persistent, warp-specialized kernel for all attention on sm90.

The producer warpgroup (`producer`) takes work tiles from a scheduler (`cute.schedulers`), and loads their Q, K and V
into pipelines in shared memory (`common.sm90.pipeline`) with TMA or `cp.async`. One to three consumer warpgroups
(`consumer_dense`, `consumer_mla` or `consumer_transposed`) run the WGMMAs (`mma`), the masks and the softmax, and write
the output (`epilogue`). The producer is already loading the next work tile while the consumers finish one. After a
split-KV launch, `hal_combine` merges the partial results.
"""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from hal_cuda.attention.cute import combine, queueless, ragged_splits, schedulers, shared_prefixes
from hal_cuda.attention.cute.params import QueuelessParams, SplitKVParams, WorkQueue
from hal_cuda.attention.cute.schedulers import Load, Progress
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.sm90 import barriers, consumer_dense, consumer_mla, consumer_transposed, producer, prologue
from hal_cuda.attention.sm90.arguments import Arguments
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arguments import rebuilt
from hal_cuda.common.cute_block import thread


@cute.jit
def _run_either(
    load: Load, p: AttentionParams, queue: WorkQueue, params: QueuelessParams, config: Sm90Config
) -> Progress:
    """Choose the persistent scheduler at run time, so that short steps need no kernel of their own."""
    progress: Progress = Progress(Int32(0), Int32(0))
    if params.is_used != 0:
        progress = queueless.run(load, p, queue, params, config)
    else:
        progress = schedulers.run_persistent(load, queue, config)
    return progress


def _split_kv_of(config: Sm90Config) -> Callable[..., Progress]:
    run: Callable[..., Progress] = ragged_splits.run_split_kv if config.is_tall else schedulers.run_split_kv
    return shared_prefixes.run_split_kv if config.packs else run


def _run_scheduler(load: Load, arguments: Arguments, config: Sm90Config) -> Progress:
    p, schedule = arguments.params, arguments.schedule
    progress: Progress
    if isinstance(schedule, SplitKVParams):
        progress = _split_kv_of(config)(load, p, schedule, config)
    elif schedule.queueless:
        progress = _run_either(load, p, schedule, schedule.queueless, config)
    else:
        progress = schedulers.run_persistent(load, schedule, config)
    return progress


@cute.jit
def _producer(arguments: Arguments, descriptors: tuple[Any, ...], config: Sm90Config) -> None:
    if const_expr(config.consumers > 1):
        cute.arch.setmaxregister_decrease(config.registers[0])
    for descriptor in descriptors:
        cpasync.prefetch_descriptor(descriptor.atom)
    cute.arch.griddepcontrol_wait()  # the consumers wait for the producer, and so for this too
    cute.arch.griddepcontrol_launch_dependents()
    args = producer.ProducerArgs(arguments.params, arguments.load_policy, descriptors)
    load = functools.partial(producer.load, args, config=config)
    producer.finish(_run_scheduler(load, arguments, config), config)


@cute.jit
def _consumer(arguments: Arguments, consumer: Int32, config: Sm90Config) -> None:
    if const_expr(config.consumers > 1 and len(config.registers) == 2):
        cute.arch.setmaxregister_increase(config.registers[1])
    if const_expr(config.traits.keys == "compressed"):  # noqa: SIM102 - only the outer one is decided while compiling
        if consumer == 0:
            prologue.run(arguments.params, arguments.schedule, config)
    mainloop = (
        consumer_transposed
        if const_expr(config.transposed)
        else consumer_mla
        if const_expr(config.latent)
        else consumer_dense
    )
    mainloop.attend(arguments.params, arguments.schedule.partials, consumer, config)


@cute.kernel
def hal_attention(key: cutlass.Constexpr, scalars: Any, descriptors: tuple[Any, ...]) -> None:
    arguments, config = rebuilt(key.types, iter(scalars)), key.config
    if thread() == 0:
        barriers.init(config)
    cute.arch.sync_threads()
    consumer = (memory.uniform(thread()) >> 7) - 1
    if consumer < 0:
        _producer(arguments, descriptors, config)
    else:
        _consumer(arguments, consumer if const_expr(config.consumers > 1) else Int32(0), config)


@cute.kernel
def hal_clear_counter(counter: Int64) -> None:
    """Zero the counter of claimed tiles. The attention kernel may launch at once, since it waits for this one."""
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    memory.store(counter, [Int32(0)])


@cute.kernel
def hal_combine(key: cutlass.Constexpr, scalars: Any) -> None:
    arguments = rebuilt(key.types, iter(scalars))
    combine.run(arguments.params, arguments.schedule, key.config)
