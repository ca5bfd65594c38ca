"""The cases of `chunked_prefill` and `decode`. Most serve both: a decode takes the same keys with one query each.

- `known/`: faults that have hurt users, on inputs whose answers can be worked out by hand.
- `option/`, `window/`: each option alone and with the others; windows with garbage in the table before them.
- `shape/`: 1 to 130 query heads per KV head; head sizes from 16 to 512, odd and unequal ones too.
- `cache/`: pages of 1 to 544 tokens, `table_rows`, unpaged keys, FP8 with each form of scale.
- `fp8/`: FP8 caches with each tile height and head size, and queries and scales that 16 bits could not hold together.
- `int8/`: each form of scale and each number, with the options, layouts and schedules.
- `layout/`, `offset/`: head-major, interleaved, misaligned and strided tensors; int64 indices; offsets past 2^31 and
  2^32.
- `length/`: tile edges, no keys, more queries than keys, padding.
- `value/`: scores that rise along the keys or lie far from zero; values near the limit of fp16.
- `split/`: split-KV, with long sequences among short and empty ones, sinks and windows; 1100 sequences.
- `shard/`: one rank's keys, with interleaves of 1 to 64, an empty rank, draft tokens, windows and ALiBi.
- `prefix/`: sequences that share their first pages, with `prefix_lens`.
- `ranges/`, `tree/`: `key_ranges` and `tree_mask`, in `mask_cases`.
- `chunk/`, `mixed/` (prefill): chunks of several tiles; chunks, short runs and decodes in one batch.
- `short-step/` (prefill): short prompts and chunks: even, uneven, padded, and beside a long decode.
- `tokens/` (decode): 2 to 40 tokens per sequence.
- `broken/`, `stale/`: pages, lengths and query starts out of bounds; host lengths that differ from the device's.
- `golden/`, `property/`: vLLM's and SGLang's results; small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`. Cache cells that no query sees, and padding rows, hold NaN.

A kernel is compiled for each dtype, head size and alignment, and with or without a soft cap and ALiBi. So the cases
keep to a few such specializations, and vary the rest freely.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hal import Shard
from hal_conformance.attention import batches, broken_bounds, golden, invariance, known_faults, mask_cases, patterns
from hal_conformance.attention.paging import BadPage, Paged, Unpaged
from hal_conformance.attention.patterns import counting, rising, tally
from hal_conformance.attention.recipe import Recipe
from hal_conformance.attention.strategies import recipes
from hal_conformance.harness import caches, clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, padded, spread, swapped

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
BASE = Recipe([150, 37, 70], [40, 1, 5])  # a chunk, a decode and a short run
LEAN = BASE.but(heads=(2, 1))
EXACT = LEAN.but(dtype=FP32)
FP8 = BASE.but(size=128, fp8="float")
INT8 = BASE.but(size=128, int8="per-head")
EVERYTHING: dict[str, Any] = {"scale": 0.2, "window": 50, "softcap": 5.0, "alibi": FP32, "sinks": FP32}

OPTIONS = {
    "none": BASE.but(lse=False),
    "lse": BASE,
    "fp32": BASE.but(dtype=FP32),
    "scale": EXACT.but(scale=0.31),
    "scale-negative": LEAN.but(scale=-0.2),
    "scale-0": LEAN.but(scale=0.0),
    "scale-tensor": LEAN.but(scale=torch.tensor(0.31)),
    "softcap": EXACT.but(softcap=4.0),
    "softcap-bf16": LEAN.but(softcap=4.0, window=100, sinks=FP32),
    "softcap-wide": EXACT.but(softcap=50.0),
    "softcap-0": LEAN.but(softcap=0.0),
    "alibi": BASE.but(dtype=FP32, alibi=FP32),
    "alibi-bf16": BASE.but(alibi=BF16),
    "sinks": BASE.but(dtype=FP32, sinks=FP32),
    "sinks-bf16": BASE.but(sinks=BF16, lse=False),
    "sinks-huge": LEAN.but(sinks=200.0),
    "sinks-minus-inf": LEAN.but(kv_lens=[150, 0, 70], sinks=-math.inf),
    "batch-invariant": LEAN.but(batch_invariant=True),
    "noncausal": LEAN.but(causal=False),
    "noncausal-window": EXACT.but(causal=False, window=4),
    "noncausal-alibi": EXACT.but(causal=False, alibi=FP32),
    "noncausal-alibi-window": BASE.but(causal=False, alibi=BF16, window=20),
    "alibi-sinks": EXACT.but(alibi=FP32, sinks=FP16),
    "all": BASE.but(**EVERYTHING),
    "all-fp32": EXACT.but(**EVERYTHING, paging=Paged(1, table_rows=True), batch_invariant=True),
    "all-fp8": BASE.but(**EVERYTHING, dtype=FP16, fp8="per-head").but(scale=torch.tensor(0.2)),
    "all-noncausal": LEAN.but(**EVERYTHING, causal=False, paging=Unpaged()).but(window=20),
}
WINDOWS = {
    **{str(window): LEAN.but(pattern=tally, window=window) for window in (1, 2, 16, 64, 65)},
    "huge": LEAN.but(window=2**31 - 1),
    "huge-noncausal": LEAN.but(window=2**31 - 1, causal=False),
    "garbage-behind": LEAN.but(kv_lens=[700, 300, 90], window=33, paging=Paged(garbage=True)),
    "garbage-behind-tokens": LEAN.but(window=20, paging=Paged(1, table_rows=True, garbage=True), unused=math.inf),
    "within-a-page": LEAN.but(kv_lens=[700, 300, 90], window=33, paging=Paged(544)),
    "unpaged": LEAN.but(window=20, paging=Unpaged(gaps=True)),
    "long-chunk": Recipe([900, 400], [300, 400], tally, heads=(2, 1), window=130),
    "long-chunk-noncausal": Recipe([900, 400], [300, 400], tally, heads=(2, 1), window=130, causal=False),
}
SHAPES = {
    **{f"group-{group}": BASE.but(heads=(2 * group, 2), q_lens=[20, 1, 2]) for group in (1, 4, 6, 7, 16)},
    "group-24": BASE.but(heads=(24, 1), q_lens=[7, 1, 2]),
    "group-71": BASE.but(heads=(71, 1), q_lens=[3, 1, 2], sinks=FP32),
    "group-130": BASE.but(heads=(260, 2), q_lens=[2, 1, 1]),
    "size-16": LEAN.but(size=16),
    "size-80": LEAN.but(size=80, dtype=FP16),
    "size-96": LEAN.but(size=96),
    "size-128": BASE.but(size=128, heads=(8, 2)),
    "size-192-128": LEAN.but(size=192, value_size=128),
    "size-256": LEAN.but(size=256),
    "size-256-fp32": EXACT.but(size=256),
    "size-512": LEAN.but(size=512, heads=(8, 1)),
    "size-odd": EXACT.but(size=27, value_size=41, fp8="tensor"),
}
CACHES = {
    "token-table": LEAN.but(paging=Paged(1, table_rows=True)),
    **{f"page-{size}": LEAN.but(kv_lens=[600, 37, 96], paging=Paged(size)) for size in (3, 48, 544)},
    "table-rows": LEAN.but(paging=Paged(table_rows=True)),
    "garbage-entries": LEAN.but(kv_lens=[128, 0, 70], paging=Paged(garbage=True), hints="none"),
    "shared-pages": LEAN.but(kv_lens=[150, 37, 70], views={"batch.page_table": broadcast(0)}),
    "unpaged": BASE.but(paging=Unpaged()),
    "unpaged-gaps": LEAN.but(paging=Unpaged(gaps=True), indices=torch.int64),
    **{f"fp8-{form}": FP8.but(fp8=form) for form in ("float", "tensor", "per-head")},
    "fp8-every-value": FP8.but(pattern=patterns.every_fp8, heads=(2, 1)),
    "fp8-unpaged": FP8.but(paging=Unpaged(), heads=(2, 1)),
}
# Kernels may multiply FP8 keys in fp16, on other tiles than 16-bit keys, or widen a long chunk's keys first.
LONGER = FP8.but(kv_lens=[700, 37, 300], fp8="per-head")
FP8S = {
    "group-24": LONGER.but(heads=(48, 2), pattern=rising, sinks=FP32),
    "group-40": LONGER.but(heads=(40, 1), window=200, paging=Paged(3, garbage=True)),
    "group-130": LONGER.but(heads=(130, 1), q_lens=[3, 1, 5]),
    "size-64": LONGER.but(size=64, heads=(16, 2), q_lens=[70, 1, 9]),
    "size-208-80": LONGER.but(size=208, value_size=80, dtype=FP16, softcap=4.0, heads=(16, 2), q_lens=[70, 1, 9]),
    "size-256": LONGER.but(size=256, heads=(16, 2), q_lens=[70, 1, 9]),
    "uneven-queries": LONGER.but(pattern=patterns.uneven_queries, fp8=(1e-6, 1.3), heads=(16, 2), q_lens=[70, 1, 9]),
    "long": FP8.but(kv_lens=[20_000, 9000], q_lens=[9, 1], heads=(16, 1), pattern=tally),
}
VECTORS = ("batch.kv_lens", "batch.page_table", "batch.table_rows", "batch.q_starts")
LAYOUTS = {
    **{name: BASE.but(views=views) for name, views in caches.LAYOUTS.items()},
    "fused-qkv": BASE.but(views={"q": padded(0, 4, axis=1), "out.0": padded(1, 1, axis=1), "out.1": padded(1, 2)}),
    "head-major-q": BASE.but(views=dict.fromkeys(["q", "out.0", "out.1"], swapped(0, 1))),
    "misaligned-q": LEAN.but(views={"q": padded(1, 2)}),
    "misaligned-out": LEAN.but(views={"out.0": padded(3, 0)}),
    "strided-q": LEAN.but(views=dict.fromkeys(["q", "out.0", "out.1"], STRIDED)),
    "stride-0": BASE.but(views={"q": broadcast(1), "cache.v": broadcast(2)}),
    "strided-indices": LEAN.but(paging=Paged(table_rows=True), views=dict.fromkeys(VECTORS, STRIDED)),
    "transposed-table": LEAN.but(views={"batch.page_table": swapped(0, 1)}),
    "int64": LEAN.but(paging=Paged(table_rows=True), indices=torch.int64),
    "int64-table": LEAN.but(views={"batch.page_table": torch.Tensor.long}),
    "strided-per-head": OPTIONS["all-fp8"].but(
        views=dict.fromkeys(["sinks", "alibi_slopes", "cache.k_scale", "cache.v_scale"], STRIDED)
    ),
}
# Each stride fits 32 bits, and its product with an index does not.
FAR = Recipe([40], [3], heads=(3, 3))
OFFSETS = {
    "cache-heads": FAR.but(views={"cache.k": spread(1024, 64, 2**30 + 512, 1)}),
    "pages-past-2^32": FAR.but(views={"cache.v": spread(3 * 2**29 - 1024, 192, 64, 1)}),
    "token-table": FAR.but(heads=(2, 1), paging=Paged(1, every=900_000), views=caches.sparse(900_000)),
    "unpaged": FAR.but(paging=Unpaged(), views={"cache.k": spread(2**26, 64, 1)}),
    "q": LEAN.but(q_lens=[1, 1, 1], views={"q": spread(2**30 + 512, 64, 1)}),
    "out": LEAN.but(q_lens=[1, 1, 1], views={"out.0": spread(2**30 + 512, 64, 1)}),
}
EDGES = [1, 15, 16, 17, 63, 64, 65, 127, 128, 129]
LENGTHS = {
    "tile-edges": LEAN.but(kv_lens=EDGES, q_lens=EDGES, pattern=counting),
    "tile-edges-after-context": LEAN.but(kv_lens=[n + 127 for n in EDGES], q_lens=EDGES[::-1], pattern=tally),
    "equal-queries": LEAN.but(q_lens=33, hints="none"),
    "maxima": LEAN.but(hints="maxima"),
    "no-hints": LEAN.but(hints="none"),
    "no-keys-with-sinks": BASE.but(kv_lens=[0, 37, 0], sinks=FP32),
    "more-queries-than-keys": LEAN.but(kv_lens=[30, 0, 2], q_lens=[100, 1, 5], sinks=FP32),
    "more-queries-noncausal": LEAN.but(kv_lens=[30, 0, 2], q_lens=[100, 1, 5], causal=False, window=9),
    **batches.lengths(LEAN),
    "no-table": LEAN.but(kv_lens=[0, 0, 0], paging=Paged(width=0), sinks=FP32),
}
VALUES = {
    "rising": EXACT.but(kv_lens=[600, 300, 70], pattern=rising),
    "far-below-zero": LEAN.but(pattern=patterns.far_below_zero),
    "far-above-zero": LEAN.but(pattern=patterns.far_above_zero, sinks=FP32),
    "large-fp16": LEAN.but(kv_lens=[600, 300, 70], size=80, dtype=FP16, pattern=patterns.large_values),
}
# Split-KV: kernels divide a batch's keys among CTAs, across sequences too, and combine the partial results.
GAPPED = Recipe([0, 1500, 0, 0, 1, 700, 0, 65, 0], [1, 2, 0, 1, 1, 3, 1, 1, 1], heads=(2, 1), hints="none")
LONG = Recipe([20_000, *range(0, 240, 8)], [1] * 31, heads=(4, 1))
SPLITS = {
    "small": Recipe([0, 330, 0, 70], [1, 2, 0, 1], heads=(2, 1), window=290, sinks=FP32),
    "empty-between-long": GAPPED,
    "tally": GAPPED.but(pattern=tally, heads=(4, 2), lse=False),
    "sinks": GAPPED.but(sinks=FP32, dtype=FP32),
    "window": GAPPED.but(window=515, pattern=tally, paging=Paged(garbage=True)),
    "rising": GAPPED.but(pattern=rising),
    "all": GAPPED.but(**EVERYTHING).but(window=515),
    "fp8": GAPPED.but(size=128, fp8="per-head", heads=(4, 2)),
    "batch-invariant": GAPPED.but(batch_invariant=True, sinks=FP32),
    "one-long-many-short": LONG,
    "long-last": LONG.but(kv_lens=LONG.kv_lens[::-1], pattern=tally, sinks=FP32, hints="maxima"),
    "long-window": LONG.but(window=4099, pattern=tally),
    "long-token-table": Recipe([6000, 3], [2, 1], heads=(8, 2), paging=Paged(1, table_rows=True)),
    "longest": Recipe([70_001], [1], tally, heads=(1, 1), size=16, paging=Paged(128)),
    "equal-runs": Recipe([512] * 33, [1] * 33, tally, heads=(8, 4), size=16),
    "1100-sequences": Recipe([b * 7 % 23 for b in range(1100)], [1] * 1100, heads=(2, 1), size=16),
}
SHARDED = LEAN.but(shard=Shard(1, 3, 2))
SHARDS = {
    **batches.shards(LEAN),
    "window": SHARDED.but(window=20, pattern=tally, paging=Paged(1, garbage=True)),
    "window-within-a-run": SHARDED.but(window=2, pattern=counting),
    "window-noncausal": SHARDED.but(window=9, causal=False),
    "window-64": SHARDED.but(kv_lens=[700, 300, 90], window=130, shard=Shard(0, 2, 64), paging=Paged(garbage=True)),
    "alibi": SHARDED.but(alibi=FP32),
    "alibi-noncausal": SHARDED.but(alibi=FP32, causal=False),
    "empty-rank-with-sinks": SHARDED.but(kv_lens=[2, 37, 0], sinks=FP32),
    "all": SHARDED.but(**EVERYTHING, heads=(4, 2), batch_invariant=True),
}
INT8_CACHES = {
    **{form: INT8.but(int8=form) for form in ("float", "tensor", "per-head")},
    "every-value": INT8.but(pattern=patterns.every_int8, heads=(2, 1)),
    "all-options": BASE.but(**EVERYTHING, dtype=FP16, int8="per-head").but(scale=torch.tensor(0.2)),
    "fp32-odd-sizes": EXACT.but(size=27, value_size=41, int8="tensor"),
    "unpaged": INT8.but(paging=Unpaged(), heads=(2, 1)),
    "head-major": INT8.but(views=caches.LAYOUTS["head-major"]),
    "garbage-behind-window": INT8.but(kv_lens=[700, 300, 90], window=33, paging=Paged(garbage=True)),
    "split": GAPPED.but(size=128, int8="per-head", heads=(4, 2)),
    "shard": INT8.but(shard=Shard(1, 3, 2)),
}

RUNS = list(range(2, 21))
MIXED = Recipe([300, 90, 0, 700, 17, 260, 64], [130, 1, 0, 1, 17, 4, 1], heads=(4, 1), padding=3)
# Enough rows and keys for several of the largest tiles, and for whole blocks between the masked ones.
CHUNK = Recipe([600, 40, 170], [280, 1, 30], heads=(2, 2))
# So few query tiles over so many keys that a prefill kernel may use split-KV.
SHORT = Recipe([1100, 90, 4500, 1300], [40, 1, 35, 90], heads=(2, 1), padding=2)
# Short steps, which a backend may run without a scheduling kernel. `UNEVEN` has more tiles than a GPU has SMs.
UNEVEN = Recipe([b * 53 % 400 for b in range(70)], [b * 37 % 110 for b in range(70)], tally, heads=(9, 3), size=16)
EVEN = Recipe([300, 130, 700], [130] * 3, heads=(32, 8), size=128, hints="maxima")
LOPSIDED = Recipe([3000, 200, 1, 0, 700, 150], [1, 200, 1, 0, 40, 260], tally, heads=(14, 2), hints="maxima", padding=3)
# A backend that cannot see the lengths may expect the table to be full, and so widen these FP8 keys first.
WIDE_TABLE = CHUNK.but(fp8="per-head", size=128, heads=(16, 2), hints="none", paging=Paged(width=4096))
MANY_ROWS = Recipe([500], [460], heads=(32, 1), size=128, fp8="float", hints="none", paging=Paged(width=256))
PREFILLS = {
    "short-step/lopsided": LOPSIDED,
    "short-step/lopsided-fp8": LOPSIDED.but(fp8="per-head", size=128, pattern=rising, sinks=FP32),
    "short-step/lopsided-window": LOPSIDED.but(window=1500, paging=Paged(garbage=True)),
    "short-step/lopsided-shard": LOPSIDED.but(shard=Shard(1, 2, 64)),
    "short-step/many-rows-fp8": MANY_ROWS,
    "short-step/many-rows-fp8-and-decodes": MANY_ROWS.but(kv_lens=[500, 90, 300], q_lens=[480, 1, 450], padding=2),
    "short-step/uneven": UNEVEN.but(padding=2),
    "short-step/few-tiles": SHORT.but(
        kv_lens=[1100, 90, 3000, 1300], q_lens=[80, 90, 85, 90], hints="maxima", pattern=tally
    ),
    "short-step/even": EVEN,
    "short-step/even-fp8": EVEN.but(fp8="per-head"),
    "short-step/fp8-and-decodes": EVEN.but(fp8="float", kv_lens=[1400, 130, 1200, 9], q_lens=[1, 130, 300, 2]),
    "short-step/padded-fp8": EVEN.but(fp8="float", q_lens=[130, 0, 1], padding=259),
    "short-step/padded-prompt": LEAN.but(kv_lens=[900], q_lens=[1], padding=300, sinks=FP32),
    "short-step/window-128": Recipe([1000, 130], [490, 130], tally, heads=(8, 1), window=128, sinks=FP32),
    "short-step/window-far-along": CHUNK.but(kv_lens=[20_000, 17_000, 170], pattern=tally, window=100, padding=1),
    "chunk/rising": CHUNK.but(pattern=rising, heads=(4, 2)),
    "chunk/rising-fp16": CHUNK.but(pattern=rising, dtype=FP16, size=80, causal=False),
    "chunk/short-over-long": Recipe([3000], [70], rising, heads=(4, 2), size=128, sinks=FP32),
    "chunk/one-tile-over-long": Recipe([1300, 20], [20, 1], rising, heads=(1, 1), size=16, sinks=FP32),
    "chunk/several-short": SHORT.but(pattern=rising, size=128, sinks=FP32),
    "chunk/several-short-window": SHORT.but(pattern=tally, window=1050, paging=Paged(garbage=True)),
    "chunk/several-short-shard": SHORT.but(pattern=tally, shard=Shard(1, 2, 64), causal=False),
    "chunk/several-short-size-200": SHORT.but(size=200, dtype=FP16, heads=(6, 2), softcap=4.0, lse=False),
    "chunk/one-head": Recipe([1200, 3], [1250, 1], heads=(1, 1)),
    "chunk/alibi-noncausal": CHUNK.but(alibi=FP32, causal=False),
    "chunk/softcap": CHUNK.but(softcap=4.0, sinks=FP32),
    "chunk/softcap-wide": CHUNK.but(softcap=50.0),
    "chunk/size-128": CHUNK.but(size=128, heads=(10, 10), kv_lens=[400, 40, 170], q_lens=[150, 1, 2]),
    "chunk/int8": CHUNK.but(size=128, int8="per-head"),
    "chunk/size-192-128": CHUNK.but(size=192, value_size=128, paging=Unpaged(gaps=True)),
    "chunk/size-256": CHUNK.but(size=256, window=290, paging=Paged(48, garbage=True)),
    "chunk/token-table": CHUNK.but(paging=Paged(1, table_rows=True), pattern=tally),
    "chunk/shard": CHUNK.but(kv_lens=[900, 40, 170], shard=Shard(1, 2, 64), pattern=tally),
    "chunk/head-major": CHUNK.but(views=dict.fromkeys(["cache.k", "cache.v"], swapped(1, 2))),
    "offset/chunk-heads": CHUNK.but(views={"cache.k": spread(1024, 64, 2**31 + 512, 1)}),
    "chunk/fp8": SHORT.but(fp8="per-head", size=128, heads=(16, 2), pattern=rising, sinks=FP32),
    "chunk/fp8-size-64": CHUNK.but(fp8="per-head", heads=(8, 2), sinks=FP32),
    "chunk/fp8-window": CHUNK.but(fp8="float", size=128, heads=(8, 2), window=290, paging=Paged(48, garbage=True)),
    "chunk/fp8-shard": CHUNK.but(fp8="float", size=128, heads=(8, 2), shard=Shard(1, 2, 64), paging=Unpaged(gaps=True)),
    "chunk/fp8-size-256": CHUNK.but(fp8="per-head", size=256, kv_lens=[500, 40, 170], causal=False),
    "chunk/fp8-wide-table": WIDE_TABLE,
    "chunk/fp8-wide-table-size-64": WIDE_TABLE.but(size=64, sinks=FP32),
    "chunk/fp8-wide-table-window": WIDE_TABLE.but(
        kv_lens=[3300, 40, 170], q_lens=[20, 1, 30], padding=280, window=3000, heads=(128, 2), pattern=tally
    ),
    "chunk/fp8-wide-table-shard": WIDE_TABLE.but(shard=Shard(1, 2, 64)),
    "broken/pages-fp8-wide-table": WIDE_TABLE.but(paging=Paged(width=4096, bad=[BadPage(0, 500, -1)]), unused=0.5),
    "broken/above-max-kv-len-many-rows-fp8": MANY_ROWS.but(
        kv_lens=[4096, 500], q_lens=[500, 500], max_kv_len=2000, max_q_len=500, unused=0.5
    ),
    "chunk/stride-0": CHUNK.but(views={"cache.v": broadcast(2)}),
    "mixed/chunks-and-decodes": MIXED,
    "mixed/no-hints": MIXED.but(hints="none", pattern=tally),
    "mixed/all": MIXED.but(**EVERYTHING, hints="maxima"),
    "mixed/noncausal": MIXED.but(causal=False),
    "mixed/short-runs": Recipe([n * 11 for n in RUNS], RUNS, heads=(1, 1)),
    "mixed/short-runs-grouped": Recipe([n * 37 for n in RUNS], RUNS, heads=(14, 2), window=200, sinks=FP32),
    "mixed/chunk-among-64-decodes": Recipe([500] * 65, [1] * 30 + [400] + [1] * 34, heads=(4, 1), size=128),
    "mixed/1100-sequences": Recipe([70, 9, 5, 0] * 275, [1, 9, 0, 1] * 274 + [70, 1, 2, 1], heads=(2, 1), size=16),
    "length/long-prompt": Recipe([1100], [1100], heads=(2, 1), dtype=FP32),
    "length/no-queries": LEAN.but(q_lens=[0, 20, 0]),
    "length/padding": LEAN.but(padding=150, sinks=FP32, hints="none"),
    "length/only-padding": LEAN.but(q_lens=[0, 0, 0], padding=5, sinks=FP32),
}
DRAFTS = Recipe([300, 3, 65, 0, 129], 4, heads=(4, 1))
DECODES = {
    "tokens/2": DRAFTS.but(q_lens=2, heads=(14, 2)),
    "tokens/4": DRAFTS.but(pattern=tally),
    "tokens/4-window": DRAFTS.but(window=2, paging=Paged(1, garbage=True)),
    "tokens/4-group-7": DRAFTS.but(heads=(14, 2), sinks=FP32),
    "tokens/4-fp8": DRAFTS.but(heads=(8, 1), size=128, fp8="tensor"),
    "tokens/4-int8": DRAFTS.but(heads=(8, 1), size=128, int8="tensor"),
    "tokens/4-split": DRAFTS.but(kv_lens=[1025, 2, 514], window=700, pattern=tally),
    "tokens/40": DRAFTS.but(q_lens=40, heads=(3, 1)),
    "tokens/40-group-7": DRAFTS.but(kv_lens=[130, 3, 50], q_lens=[40, 1, 2], padding=77, heads=(7, 1)),
    "tokens/40-all": DRAFTS.but(q_lens=40, heads=(2, 1), **EVERYTHING).but(window=9),
    "tokens/40-size-256": DRAFTS.but(kv_lens=[300, 3], q_lens=40, heads=(2, 1), size=256),
    "tokens/ragged": DRAFTS.but(q_lens=[4, 1, 0, 2, 3], padding=10),
    "tokens/ragged-40": DRAFTS.but(q_lens=[40, 1, 0, 2, 17], padding=140, heads=(2, 1), hints="none"),
    "length/padding": DRAFTS.but(q_lens=[1, 1, 1, 0, 0], padding=4, sinks=FP32),
    "length/only-padding": DRAFTS.but(q_lens=[0] * 5, padding=5, sinks=FP32),
}
SHARING = batches.shared_prefixes(BASE.but(heads=(8, 2), size=128, sinks=FP32))
PREFIXES = SHARING | {
    "fp8": SHARING["one-group"].but(fp8="per-head"),
    "group-7": SHARING["drafts"].but(heads=(7, 1), pattern=rising),
    "window": SHARING["two-groups"].but(window=100),
}

# Sample calls for the clauses that every operation shares.
SAMPLES = {
    "short": LEAN.but(varied=True),
    "split": MIXED.but(**EVERYTHING, kv_lens=[400, 90, 0, 3000, 60, 900, 64], varied=True).but(window=1000),
    "fp8": FP8.but(fp8="per-head", scale=torch.tensor(0.1), paging=Paged(1, table_rows=True), varied=True),
    "int8": INT8.but(varied=True),
}
FAR_ABOVE_WORKSPACE = Recipe([36_000, 100], [32, 1], heads=(4, 2), paging=Paged(64))
MANY_PARTS = Recipe([600] * 16, [2] * 16, heads=(32, 2), size=128)
TOO_LONG_TO_WIDEN = FP8.but(kv_lens=[200, 36_000, 100], q_lens=[160, 40, 1], heads=(32, 1), paging=Paged(64))
PROMPTS = {
    "cuts": Recipe([1500], [1500], heads=(8, 2), size=128),
    "cuts-small": Recipe([200], [40], heads=(2, 1)),
    "cuts-size-64": Recipe([1100], [300], heads=(4, 1), window=600),
    "cuts-window": Recipe([8400], [400], heads=(2, 1), size=80, dtype=FP16, window=600, sinks=FP32),
    "cuts-fp8": FP8.but(kv_lens=[700], q_lens=[300], heads=(4, 1)),
}
PROPERTIES = {"bf16": SHARDED, "fp32-softcap-alibi": EXACT.but(softcap=6.0, alibi=FP32)}


def _table(group: str, table: Mapping[str, Recipe], decode: bool) -> Iterator[Case]:
    for name, recipe in table.items():
        if recipe.causal or not decode:
            yield Case(f"{group}/{name}", [batches.as_decode(recipe) if decode else recipe], clauses.values)


def _broken(decode: bool) -> Iterator[Case]:
    variants: dict[str, dict[str, Any]] = {
        "window": {"window": 60, "sinks": FP32},  # a bad page outside the window is harmless
        "fp8": {"size": 128, "fp8": "per-head", "heads": (4, 2)},
        "int8": {"size": 128, "int8": "per-head", "heads": (4, 2)},  # which has no NaN to read for a missing page
        "fp32": {"dtype": FP32},
        "size-128": {"size": 128, "heads": (8, 2), "paging": Paged(64)},
    }
    if decode:
        variants["40-queries"] = {"q_lens": 40, "padding": 0}
    else:
        variants["noncausal"] = {"causal": False}
        variants["short-runs"] = {"q_lens": [3, 1, 2, 4, 1]}
        variants["chunks"] = {"q_lens": [150, 1, 70, 200, 2], "size": 128, "heads": (8, 2)}
        variants["fp8-chunks"] = variants["chunks"] | {"fp8": "per-head"}
        variants["few-tiles"] = {"q_lens": [70, 1, 40, 50, 2], "max_q_len": 70}
        variants["even-fp8-chunks"] = variants["fp8-chunks"] | {"q_lens": [130] * 5, "padding": 0, "max_q_len": 130}
    return broken_bounds.cases(
        broken_bounds.sound(LEAN.but(decode=decode), 3 if decode else 40, decode), decode, variants
    )


def _cases(decode: bool) -> Iterator[Case]:
    yield from known_faults.cases(decode)
    groups = {"option": OPTIONS, "window": WINDOWS, "shape": SHAPES, "cache": CACHES, "fp8": FP8S, "layout": LAYOUTS}
    for group, table in (groups | {"offset": OFFSETS, "length": LENGTHS, "value": VALUES, "split": SPLITS}).items():
        yield from _table(group, table, decode)
    yield from _table("shard", SHARDS, decode)
    yield from _table("int8", INT8_CACHES, decode)
    for name, recipe in batches.sharded_drafts(LEAN).items():
        yield Case(f"shard/{name}", [recipe], clauses.values)
    for name, recipe in (DECODES if decode else PREFILLS).items():
        yield Case(name, [recipe], clauses.values)
    for name, recipe in PREFIXES.items():
        yield Case(f"prefix/{name}", [recipe.but(decode=decode)], clauses.values)
    yield Case("capture/prefix", [PREFIXES["two-groups"]] * 4, clauses.capture)
    yield from golden.cases(decode)
    yield from mask_cases.cases(decode)
    yield from _broken(decode)

    fit = batches.as_decode if decode else Recipe.but
    for name, sample in SAMPLES.items():
        larger = known_faults.FAR_LARGER.but(dtype=BF16) if name not in ("fp8", "int8") else None
        yield from clauses.general_cases(name, fit(sample), larger)
    yield Case("capture/shard", [fit(SHARDED.but(varied=True))] * 4, clauses.capture)
    if not decode:
        regrouping = functools.partial(clauses.capture, exact=False)
        yield Case("capture/new-query-lengths", [*batches.regrouped(LEAN), MIXED], regrouping)
    for name, alone, queries in [
        ("one-query", LEAN.but(kv_lens=[5000]), 1),
        ("short-run", EXACT.but(kv_lens=[330], window=300, sinks=FP32), 4),
        ("shard", SHARDED.but(kv_lens=[990]), 2),
        *([] if decode else [("chunk", LEAN.but(kv_lens=[5000], heads=(1, 1)), 300)]),
    ]:
        yield Case(f"batch-invariance/{name}", batches.neighbours(alone, queries, decode), clauses.batch_invariance)
    for name, prompt in PROMPTS.items():
        yield Case(f"batch-invariance/{name}", batches.cuts(prompt, decode), invariance.same_in_any_cut)
    if not decode:
        yield Case("bounded-memory/fp8-chunks", [TOO_LONG_TO_WIDEN], clauses.bounded_memory)
    for name, recipe in {"long": FAR_ABOVE_WORKSPACE, "many-parts": MANY_PARTS}.items():
        yield Case(f"bounded-memory/{name}", [fit(recipe)], clauses.bounded_memory)
    for name, base in PROPERTIES.items():
        yield property_case(f"property/{name}", recipes(base, decode))


CHUNKED_PREFILL, DECODE = tuple(_cases(decode=False)), tuple(_cases(decode=True))
