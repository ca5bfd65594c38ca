"""Compiling the Hopper kernel for a layout, and binding it to its arguments."""

from hal_cuda.attention.cute.params import SplitKVParams, WorkQueue
from hal_cuda.attention.layout import Layout
from hal_cuda.attention.sm90.arguments import Arguments, Key
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.load_policy import LoadPolicy, allows_tma
from hal_cuda.common.arguments import Int32, int64, types_of
from hal_cuda.compile import cute_cache, driver
from hal_cuda.compile.binding import BoundKernel


def bind(layout: Layout, tile_m: int, schedule: SplitKVParams | WorkQueue) -> tuple[BoundKernel, Sm90Config]:
    """Return the bound kernel, which needs `l2_policy` too, and its config.

    Split-KV's grid is (head tiles, KV splits, combine CTAs for each). The persistent grid is (CTAs, 1, z), where a z
    of 1 first launches the kernel that zeroes the tile counter.
    """
    params = layout.params
    config = Sm90Config(
        traits=layout.traits,
        dtype=layout.dtype,
        tile_m=tile_m,
        latent=not params.v,
        persistent=isinstance(schedule, WorkQueue),
        sharded=bool((params.sparse_batch or params.batch).shard),
        packs=isinstance(schedule, SplitKVParams) and bool(schedule.prefixes),
        scaled=layout.scaled,
    )
    arguments = Arguments(params, schedule, LoadPolicy(Int32(allows_tma(params, layout.traits)), int64("l2_policy")))
    return layout.binder.bind(cute_cache.load(_compile, Key(config, types_of(arguments))), arguments), config


def _compile(key: Key) -> driver.Submit:
    from hal_cuda.attention.sm90.entry import launch
    from hal_cuda.compile.cute_entry import compile_for_sm90

    return compile_for_sm90(launch, key)
