"""Widening FP8 keys into scratch memory, in the interpreter, for which this file runs as a script.

The Triton attention kernels stand in for Hopper's, and read the widened copy. For `compressed_attention`, torch does.
"""

import ctypes
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal_conformance.attention.paging import Paged
from hal_conformance.attention.recipe import Recipe
from hal_conformance.compressed_attention.cases import BYTES
from hal_conformance.mla import recipe as latent
from hal_cuda.attention import mla, paged, widening
from hal_cuda.attention.records import QueryRecord
from hal_cuda.attention.sm90 import compressed
from hal_cuda.attention.triton import schedules, tiling
from hal_cuda.common.sequences import batch_sizes
from hal_cuda.compile.binding import Plan, Stage

pytest.importorskip("triton")


def test_attention_on_the_widened_keys(interpreting_python):
    assert interpreting_python(Path(__file__)).split() == ["selected", "missing", "sparse", "compressed"]


def prepare(op, recipe):
    problem = recipe(np.random.default_rng(0))
    absent = {"alibi_slopes": None, "causal": True} if op == "chunked_prefill" else {}
    return problem, OPERATIONS[op].prepare(**absent | {"sinks": None} | problem.arguments, workspace_bytes=1 << 29)


def run_dense(call, min_queries, capacity):
    """Return for each row whether it is NaN, as those of a sequence that was not widened are."""
    layout = widening.layout_for(call, paged.describe(call), paged.traits_of(call))
    planner = widening.Widening(call, layout)
    widen, sizes = planner.plan(batch_sizes(call), min_queries, capacity)
    Plan(layout.binder, widen, schedules.QTiled(planner.wide_layout).plan(sizes, 0)).run(call)
    return call.out.isnan().flatten(1).any(1)


def check_selection():
    """The second sequence has too few queries, and the last does not fit."""
    recipe = Recipe([150, 37, 90, 200], [9, 1, 5, 6], fp8="per-head", size=48, value_size=16, shard=hal.Shard(1, 2, 8))
    problem, call = prepare("chunked_prefill", recipe.but(window=70, paging=Paged(3, garbage=True)))
    is_nan = run_dense(call, 5, 150)
    assert is_nan.tolist() == [False] * 9 + [True] + [False] * 5 + [True] * 6
    expected, _ = hal.get_backend("reference").chunked_prefill(**problem.arguments | {"out": None})
    torch.testing.assert_close(call.out[~is_nan], expected[~is_nan], atol=0.02, rtol=0.01)
    return "selected"


def check_missing_page():
    _, call = prepare("chunked_prefill", Recipe([40], [20], fp8="float", size=16))
    call.batch.page_table[0, 2] = -1
    assert run_dense(call, 1, 40).tolist() == [False] * 12 + [True] * 8
    return "missing"


def check_sparse():
    recipe = latent.Recipe([70, 0, 30], [3, 1, 2], op="sparse_mla", k=40, sizes=(256, 32), fp8="fp32", packed=False)
    problem, call = prepare("sparse_mla", recipe)
    layout = widening.layout_for(call, mla.describe(call), mla.traits_of(call))
    planner = widening.Widening(call, layout)
    (widen, sizes), wide = planner.plan(batch_sizes(call), 1, 100), planner.wide_layout
    tiles = tiling.for_latents(wide.traits, wide.dtype, wide.gpu, wide.group)
    Plan(layout.binder, widen, schedules.SplitKV(wide, may_split=True).plan(sizes, sizes.tokens, 1, tiles)).run(call)
    problem.check({"out.0": call.out, "out.1": call.lse})
    return "sparse"


def read(address, count, dtype):
    return torch.frombuffer(bytearray(ctypes.string_at(address, count * dtype.itemsize)), dtype=dtype)


def locate_queries(call):
    """Return each query's `QueryRecord`, and the widened rows. A stand-in for Hopper's split-KV reads them."""
    found = []

    def stand_in(layout, **options):
        def read_scratch(grid, stream, values, rows):
            scratch = dict(zip(reversed(layout.binder.per_call), reversed(values), strict=False))
            fields = read(scratch["located"], len(QueryRecord._fields) * len(call.q), torch.int32).view(-1, len(call.q))
            found.append([*map(QueryRecord._make, fields.T.tolist())])
            found.append(read(scratch["widened"], rows * 512, torch.bfloat16).view(rows, 512).float())

        def plan(sizes, tokens, *_, variables, **options):
            return Stage([(types.SimpleNamespace(launch=read_scratch), None, tokens * variables["room"])], {})

        return types.SimpleNamespace(plan=plan)

    with mock.patch.object(compressed, "SplitKV", stand_in):
        compressed.Compressed(call).plan(call)(call)
    return found


def check_compressed():
    """The second sequence has too few queries, the third too many rows, and the last starts with keyless queries."""
    sizes = {"kv_lens": [200, 90, 900, 9], "q_lens": [14, 1, 8, 11], "padding": 100}
    problem, call = prepare("compressed_attention", BYTES.but(**sizes, heads=2, sinks=None, listed=True, k=24))
    expected = hal.get_backend("reference").compressed_attention(**problem.arguments | {"out": None})
    records, rows = locate_queries(call)
    assert [record.sequence for record in records] == [0] * 14 + [1] + [2] * 8 + [3] * 11 + [4] * 100
    ends = [*range(187, 201), 90, *range(893, 901), 0, 0, *range(1, 10), *[0] * 100]
    assert [record.keys for record in records] == [min(end, 128) + min(end // 4, 24) for end in ends]
    widened = [token for token, record in enumerate(records) if record.entries_origin >= 0]
    assert widened == [*range(14), *range(25, 34)]
    for token in widened:
        record, end, positions = records[token], ends[token], call.positions[token]
        entries = positions[(positions >= 0) & (positions < end // 4)] + record.entries_origin
        seen = rows[torch.cat([torch.arange(max(end - 128, 0), end) + record.window_origin, entries])]
        out = (call.q[token].float() @ seen.T * call.scale).softmax(1) @ seen
        torch.testing.assert_close(out, expected[token].float(), atol=0.02, rtol=0.01)

    call.batch.page_table[0, 2] = -1
    records, rows = locate_queries(call)
    tokens = rows[records[0].window_origin + 59 :][: 200 - 59]
    assert tokens.isnan().all(1).tolist() == [128 <= position < 192 for position in range(59, 200)]
    return "compressed"


if __name__ == "__main__":
    with np.errstate(all="ignore"):  # the interpreter computes masked rows too
        print(check_selection(), check_missing_page(), check_sparse(), check_compressed())
