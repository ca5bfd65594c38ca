"""Which launches a step of `chunked_prefill` gets on sm90. Nothing is compiled or run."""

import pytest
import torch

import hal
from hal_cuda import platform
from hal_cuda.attention.sm90.paged_planner import Paged
from hal_cuda.compile import tasks
from tests.cuda.test_hopper import make_call

pytest.importorskip("triton")
pytest.importorskip("cutlass")

HEADS = 32


def launches(q_lens, keys, *, prefixes=False, **options):
    """Return the kind of each launch, for 32 heads on 8 and a batch that declares its maxima."""

    def indices(*shape):
        return torch.empty(shape, dtype=torch.int32, device="meta")

    count = len(q_lens)
    hints = {"max_q_len": max(q_lens), "max_kv_len": keys, "prefix_lens": indices(count) if prefixes else None}
    batch = hal.Batch(indices(count, 1024), indices(count), indices(count + 1), **hints)
    call = make_call("chunked_prefill", tokens=sum(q_lens), heads=HEADS, **options)._replace(batch=batch)
    with platform.targeting(platform.GPUS["sm90"]), tasks.collecting():
        plan = Paged(call).plan(call).__self__
    return [kind_of(dict(zip(kernel.sizes, sizes, strict=True)), grid) for kernel, grid, sizes in plan._launches]


def kind_of(variables, grid):
    if "rows" in variables and grid[0] * variables["rows"] < HEADS * variables["max_short"]:
        return "slices"  # split-KV with too few head tiles for a sequence's rows
    if variables.get("is_queueless"):
        return "claiming" if variables["claims"] else "queueless"
    kinds = {"wide_capacity": "widen", "queue_size": "build", "slots": "combine", "rows": "split-kv"}
    return next((kind for name, kind in kinds.items() if name in variables), "persistent")


QUEUE = ["build", "persistent", "combine"]


@pytest.mark.parametrize(
    ("q_lens", "keys", "options", "expected"),
    [
        ([128], 128, {}, ["queueless"]),
        ([1024] * 4, 1024, {}, ["queueless"]),
        ([512], 50_000, {"window": 128}, ["queueless"]),
        ([1] * 30 + [1024], 2000, {}, ["claiming"]),
        ([1] * 4 + [1024], 2000, {"prefixes": True}, ["claiming"]),
        ([1] * 60 + [1024], 2000, {"prefixes": True}, ["claiming", "split-kv"]),
        ([1] * 200 + [1024], 2000, {}, [*QUEUE, "split-kv"]),
        ([1] * 30 + [1024], 50_000, {}, [*QUEUE, "split-kv"]),
        ([64, 48], 4000, {}, ["split-kv"]),
        ([63, 1], 50_000, {}, [*QUEUE, "split-kv"]),
        ([1, 127], 4000, {}, ["slices"]),
        ([32, 512], 4000, {"workspace_bytes": 1 << 20}, ["build", "persistent", "split-kv"]),
        ([32, 512], 4000, {"fp8": True}, ["slices"]),
        ([1, 127], 4000, {"causal": False}, ["split-kv"]),
        ([1024], 1024, {"fp8": True}, ["queueless"]),
        ([128], 50_000, {"fp8": True}, ["split-kv"]),
        ([4096], 4096, {"fp8": True}, ["widen", "queueless"]),
        ([1] * 30 + [1024], 2000, {"fp8": True}, ["claiming"]),
        ([1] * 8 + [4096], 4096, {"fp8": True}, ["widen", "claiming", "split-kv"]),
        ([1024], 50_000, {"fp8": True}, ["widen", *QUEUE, *QUEUE, "split-kv"]),
        ([1] * 8, 2000, {"batch_invariant": True}, ["queueless"]),
    ],
)
def test_the_launches_of_a_step(q_lens, keys, options, expected):
    assert launches(q_lens, keys, **options) == expected
