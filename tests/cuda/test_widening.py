"""Widening FP8 keys into scratch memory, in the interpreter, for which this file runs as a script.

The Triton attention kernels stand in for Hopper's, and read the widened copy.
"""

import ctypes
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal_conformance.attention.paging import Paged
from hal_conformance.attention.recipe import Recipe
from hal_conformance.compressed_attention.cases import BYTES
from hal_conformance.mla import recipe as latent
from hal_cuda.attention import compressed, mla, paged, records, widening
from hal_cuda.attention.triton import schedules, tiling
from hal_cuda.common.sequences import batch_sizes
from hal_cuda.compile.binding import Plan, Stage

pytest.importorskip("triton")


def test_attention_on_the_widened_keys(interpreting_python):
    assert interpreting_python(Path(__file__)).split() == ["selected", "missing", "sparse", "listed"]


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


def attend_to_widened_lists(call):
    """Return the results of the queries whose lists point to widened rows, by their tokens. Torch computes them."""
    results, first = {}, [0]

    def schedule(layout, batch_invariant):
        def attend(grid, stream, values, sizes):
            scratch = dict(zip(reversed(layout.binder.per_call), reversed(values), strict=False))
            for query, length in enumerate(read(scratch["kv_lens"], sizes.sequences, torch.int32).tolist()):
                words = read(scratch["words"] + query * sizes.table_stride, max(length, 1), torch.int64)[:length]
                if length and (words & records.WIDENED).all():
                    rows = torch.stack([read(word - 1, 512, torch.bfloat16) for word in words.tolist()]).float()
                    token = first[0] + query
                    results[token] = (call.q[token].float() @ rows.T * call.scale).softmax(1) @ rows
            first[0] += sizes.sequences

        return lambda sizes, spare: Stage([(types.SimpleNamespace(launch=attend), None, sizes)], {})

    compressed.Compressed(call, schedule, may_widen=True).plan(call)(call)
    return results


def check_listed():
    """The second sequence has too few queries, the third too many rows, and the last starts with keyless queries."""
    recipe = BYTES.but(kv_lens=[200, 90, 900, 9], q_lens=[14, 1, 8, 11], heads=2, sinks=None, listed=True, k=24)
    problem, call = prepare("compressed_attention", recipe)
    expected = hal.get_backend("reference").compressed_attention(**problem.arguments | {"out": None})
    results = attend_to_widened_lists(call)
    assert [*results] == [*range(14), *range(25, 34)]
    torch.testing.assert_close(torch.stack([*results.values()]), expected[[*results]].float(), atol=0.02, rtol=0.01)
    return "listed"


if __name__ == "__main__":
    with np.errstate(all="ignore"):  # the interpreter computes masked rows too
        print(check_selection(), check_missing_page(), check_sparse(), check_listed())
