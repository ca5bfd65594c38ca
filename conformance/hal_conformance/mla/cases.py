"""The cases of `mla_prefill`, `mla_decode` and `sparse_mla`. Most serve all three, with fewer queries in the last two.

The groups are those of `attention.cases`, without windows and with 1 to 128 heads, and these:

- `fp8/`: 656-byte rows, with scales that are powers of two or not; one scale, with an FP8 or a float rope part.
- `fp8-q/` (decode): FP8 queries.
- `int8/`: latents of int8, in Ascend's 656-byte rows and in separate tensors.
- `positions/` (sparse): holes, repeats, entries outside the sequence or beyond int32; k from 0 to 300, and up to 4096
  under `split/`.
- `projection/` (prefill): `kv_b_proj` as a weight in any strides, as a layer, and as a layer that one NaN row would
  spoil.
- `chunks/` (prefill): a workspace so small that the context is expanded in rounds, within and between sequences.
- `golden/`: FlashMLA's and vllm-ascend's results.

A kernel is compiled for each dtype, set of sizes, cache format and alignment, and with or without a shard. So most
cases keep to a latent of 128, and a few take DeepSeek's and GLM-5's sizes.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hal import Shard
from hal_conformance.attention import batches, broken_bounds, invariance, patterns
from hal_conformance.attention.paging import Paged, Unpaged
from hal_conformance.attention.patterns import counting, rising, tally
from hal_conformance.harness import clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, padded, sparse_rows, spread, swapped, transposed
from hal_conformance.harness.workspace import within
from hal_conformance.mla import golden, known_faults, picks
from hal_conformance.mla.layers import Linear, Quantized
from hal_conformance.mla.recipe import REAL, Recipe
from hal_conformance.mla.strategies import recipes

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
BASE = Recipe([150, 37, 70], [40, 1, 5], heads=2)  # a chunk, a decode and a short run
SHORT = BASE.but(kv_lens=[130, 37], q_lens=[40, 3])  # small enough for an interpreter, even as a prefill
FULL = SHORT.but(**REAL)
SEPARATE = BASE.but(packed=False)
TILES = FULL.but(fp8="ue8m0", paging=Paged(64))
ONE_SCALE = SHORT.but(fp8="float", fp8_rope=True)
SHARDED = BASE.but(shard=Shard(1, 3, 2))

OPTIONS = {
    "none": SHORT.but(lse=False),
    "lse": SHORT,
    "fp32": SHORT.but(dtype=FP32),
    "fp16": SHORT.but(dtype=FP16),
    "scale": BASE.but(scale=0.31),
    "scale-negative": BASE.but(scale=-0.2),
    "scale-0": BASE.but(scale=0.0),
    "scale-tensor": SHORT.but(scale=torch.tensor(0.135)),
    "noncausal": SHORT.but(causal=False),
    "batch-invariant": SHORT.but(batch_invariant=True),
}
FEW = FULL.but(kv_lens=[70, 9], q_lens=[3, 1], paging=Paged(64))
SHAPES = {
    **{f"heads-{heads}": FEW.but(heads=heads) for heads in (1, 8, 12, 16, 128)},
    **{f"heads-{heads}": SHORT.but(kv_lens=[70], q_lens=[3], heads=heads) for heads in (71, 96)},
    "real": FULL,
    "no-rope": SHORT.but(sizes=(128, 0)),
    "odd": SHORT.but(sizes=(75, 11), head_sizes=(27, 41), heads=3, dtype=FP32, fp8="tensor", packed=False),
}
CACHES = {
    "separate": SHORT.but(packed=False),
    "separate-real": FULL.but(packed=False),
    "token-table": SHORT.but(paging=Paged(1, table_rows=True)),
    **{f"page-{size}": BASE.but(kv_lens=[200, 37, 128], paging=Paged(size)) for size in (3, 64, 544)},
    "table-rows": BASE.but(paging=Paged(table_rows=True)),
    "garbage-entries": BASE.but(kv_lens=[128, 0, 70], paging=Paged(3, garbage=True), hints="none"),
    "shared-pages": BASE.but(views={"batch.page_table": broadcast(0)}, unused=0.0),
    "unpaged": SHORT.but(paging=Unpaged()),
    "unpaged-gaps": SEPARATE.but(paging=Unpaged(gaps=True), indices=torch.int64),
}
FP8 = {
    "exponents": TILES.but(fp8="exponents", packed=False, sizes=(128, 32)),
    "656-bytes": TILES,
    "656-bytes-full-range": TILES.but(gain=128, heads=16, paging=Paged(1, table_rows=True)),
    "656-bytes-any-scale": TILES.but(fp8="fp32", gain=128, paging=Paged(3)),
    "656-bytes-fp16": TILES.but(dtype=FP16, fp8="fp32", gain=128),
    "656-bytes-every-value": TILES.but(pattern=patterns.every_fp8),
    "656-bytes-scales-last": TILES.but(scales_last=True),
    "656-bytes-subnormal": TILES.but(gain=2**-8),
    "656-bytes-unpaged": TILES.but(paging=Unpaged(gaps=True), unused=math.inf),
    "tiles-separate": SHORT.but(sizes=(256, 32), dtype=FP32, fp8="fp32", packed=False),
    "one-scale": ONE_SCALE,
    "one-scale-tensor": ONE_SCALE.but(fp8="tensor", packed=False, gain=64),
    "one-scale-every-value": ONE_SCALE.but(pattern=patterns.every_fp8),
    "one-scale-16-heads": ONE_SCALE.but(**REAL, heads=16, paging=Paged(64), pattern=rising),
    "one-scale-24-heads": ONE_SCALE.but(**REAL, heads=24, q_lens=[3, 1], dtype=FP16),
    "one-scale-128-heads": FEW.but(heads=128, fp8="tensor", fp8_rope=True),
    "one-scale-float-rope": ONE_SCALE.but(fp8_rope=False, packed=False, dtype=FP16),
}
INT8 = {
    "656-bytes": TILES.but(int8=True),
    "656-bytes-any-scale": TILES.but(int8=True, fp8="fp32", pattern=patterns.every_int8, paging=Paged(3)),
    "tiles-separate": FP8["tiles-separate"].but(int8=True),
}
VECTORS = ("batch.kv_lens", "batch.page_table", "batch.table_rows", "batch.q_starts", "positions")
QUERIES = ("q", "q_latent", "q_rope")  # `_fit` drops the views of parts that an operation lacks
LAYOUTS = {
    "padded-rows": BASE.but(views={"cache.packed": padded(0, 32)}),
    "interleaved-pages": BASE.but(views={"cache.packed": padded(1, 0, step=2, axis=0)}),
    "unlike-strides": SEPARATE.but(views={"cache.latent": padded(0, 16), "cache.rope": swapped(0, 1)}),
    "misaligned-cache": SHORT.but(views={"cache.packed": padded(1, 2)}),
    "channel-stride": SEPARATE.but(views={"cache.latent": padded(0, 0, step=2), "cache.rope": swapped(1, 2)}),
    "strided-scales": FP8["tiles-separate"].but(views={"cache.scales": swapped(0, 2)}),
    "fused-q": BASE.but(views={"q": padded(0, 16), "q_latent": padded(0, 32), "q_rope": padded(64, 0)}),
    "head-major": BASE.but(views=dict.fromkeys(["q", "q_latent", "out.0", "out.1"], swapped(0, 1))),
    "misaligned-q": BASE.but(views={"q": padded(1, 2), "q_rope": padded(1, 2)}),
    "misaligned-out": BASE.but(views={"out.0": padded(3, 0), "out.1": padded(1, 2)}),
    "strided-q": BASE.but(views=dict.fromkeys([*QUERIES, "out.0", "out.1"], STRIDED)),
    "stride-0": BASE.but(views={"q": broadcast(1), "q_rope": broadcast(1)}),
    "strided-indices": BASE.but(paging=Paged(table_rows=True), views=dict.fromkeys(VECTORS, STRIDED)),
    "transposed-indices": BASE.but(views=dict.fromkeys(["batch.page_table", "positions"], transposed)),
    "int64": BASE.but(paging=Paged(table_rows=True), indices=torch.int64),
}
# Each stride fits 32 bits, and its product with an index does not.
FAR = Recipe([40], [3], heads=2)
OFFSETS = {
    "token-table": FAR.but(paging=Paged(1, every=400_000), views={"cache.packed": sparse_rows(400_000)}),
    "656-bytes": FAR.but(
        **REAL, fp8="ue8m0", paging=Paged(every=300_000), views={"cache.packed": sparse_rows(300_000)}
    ),
    "unpaged": FAR.but(paging=Unpaged(), views={"cache.packed": spread(2**26, 1)}),
    "q": BASE.but(q_lens=[1, 1, 1], views=dict.fromkeys(["q", "q_latent"], spread(2**30 + 512, 128, 1))),
    "out": BASE.but(q_lens=[1, 1, 1], views={"out.0": spread(2**30 + 512, 128, 1)}),
}
EDGES = [1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]
LENGTHS = {
    "tile-edges": BASE.but(kv_lens=EDGES, q_lens=EDGES, pattern=counting),
    "tile-edges-after-context": BASE.but(kv_lens=[n + 127 for n in EDGES], q_lens=EDGES[::-1], pattern=tally),
    "maxima": BASE.but(hints="maxima"),
    "no-hints": SHORT.but(hints="none"),
    "more-queries-than-keys": BASE.but(kv_lens=[30, 0, 2], q_lens=[100, 1, 5]),
    **batches.lengths(BASE),
    "no-table": BASE.but(kv_lens=[0, 0, 0], paging=Paged(width=0)),
}
VALUES = {
    "rising": BASE.but(kv_lens=[600, 300, 70], pattern=rising, dtype=FP32, k=300),
    "rising-bf16": BASE.but(kv_lens=[600, 300, 70], pattern=rising, k=300),
    "far-below-zero": BASE.but(pattern=patterns.far_below_zero),
    "far-above-zero": BASE.but(pattern=patterns.far_above_zero),
}
SHARDS = {**batches.shards(BASE), "656-bytes": TILES.but(kv_lens=[330, 64], heads=16, shard=Shard(1, 2, 64))}
SHARED = {
    "option": OPTIONS,
    "shape": SHAPES,
    "cache": CACHES,
    "fp8": FP8,
    "int8": INT8,
    "layout": LAYOUTS,
    "offset": OFFSETS,
    "length": LENGTHS,
    "value": VALUES,
    "shard": SHARDS,
}

LARGE_FP16 = BASE.but(kv_lens=[600, 300, 70], q_lens=1, dtype=FP16, pattern=patterns.large_values, scale=0.0, k=300)
DRAFTS = Recipe([200, 3, 65, 0], 4)
GAPPED = Recipe([0, 1500, 0, 0, 1, 700, 0, 65, 0], 2, hints="none")
LONG = Recipe([20_000, *range(0, 240, 8)])
DECODES = {
    "tokens/2": DRAFTS.but(q_lens=2, heads=7),
    "tokens/4": DRAFTS.but(pattern=tally),
    "tokens/4-noncausal": DRAFTS.but(causal=False),
    "tokens/2-of-16-heads": DRAFTS.but(**REAL, q_lens=2, heads=16),
    "tokens/3-of-96-heads": DRAFTS.but(**REAL, q_lens=3, heads=96, fp8="ue8m0"),
    "fp8/656-bytes-128-heads": FEW.but(q_lens=1, fp8="ue8m0", heads=128),
    "tokens/4-split": DRAFTS.but(kv_lens=[1025, 2, 514], pattern=tally),
    "tokens/40": DRAFTS.but(q_lens=40, heads=3),
    "tokens/ragged": DRAFTS.but(q_lens=[4, 1, 0, 2], padding=9),
    "tokens/ragged-noncausal": DRAFTS.but(q_lens=[17, 1, 2, 0], padding=48, causal=False, hints="none"),
    "length/padding": DRAFTS.but(q_lens=[1, 1, 0, 0], padding=5),
    "length/only-padding": DRAFTS.but(q_lens=[0] * 4, padding=4),
    "value/large-fp16": LARGE_FP16,
    "split/small": Recipe([0, 330, 70], 2),
    "split/empty-between-long": GAPPED,
    "split/tally": GAPPED.but(pattern=tally, lse=False),
    "split/rising": GAPPED.but(pattern=rising, dtype=FP32),
    "split/rising-40-heads": GAPPED.but(kv_lens=[20_000, 70], q_lens=1, pattern=rising, heads=40),
    "split/rising-long": GAPPED.but(kv_lens=[20_000, 70], pattern=rising),
    "split/656-bytes": GAPPED.but(**REAL, fp8="ue8m0", heads=16, paging=Paged(64)),
    "split/128-heads": Recipe([1100, 70], heads=128, **REAL),
    "split/one-scale": GAPPED.but(**REAL, fp8="tensor", fp8_rope=True, heads=16, paging=Paged(64)),
    "split/batch-invariant": GAPPED.but(batch_invariant=True),
    "split/one-long-many-short": LONG,
    "split/long-last": LONG.but(kv_lens=LONG.kv_lens[::-1], pattern=tally, hints="maxima"),
    "split/equal-runs": Recipe([512] * 33, 1, tally),
    "split/1100-sequences": Recipe([b * 7 % 23 for b in range(1100)], [0, 0, 0, 1] * 275, heads=1, padding=825),
}

SPARSE = BASE.but(q_lens=[3, 1, 2], heads=4, k=77)
ASSORTED = SPARSE.but(picks=[picks.holes, picks.outside, picks.repeats, picks.only_last, picks.stated()])
TOP_2048 = Recipe([5000, 300], [2, 1], heads=16, k=2048, paging=Paged(64), **REAL)
# The queries select each key so often that a kernel may widen the keys first.
REREAD = TILES.but(
    kv_lens=[190, 0, 70], q_lens=[30, 1, 4], padding=2, heads=16, k=256, picks=ASSORTED.picks, hints="maxima"
)
SPARSES = {
    **{f"positions/k-{k}": SPARSE.but(k=k) for k in (0, 1, 63, 64, 65, 129)},
    "positions/holes": SPARSE.but(picks=[picks.holes]),
    "positions/only-last": SPARSE.but(picks=[picks.only_last], k=300),
    "positions/repeats": SPARSE.but(picks=[picks.repeats]),
    "positions/outside": SPARSE.but(picks=[picks.outside]),
    "positions/outside-unpaged": SPARSE.but(picks=[picks.outside], paging=Unpaged(), k=200),
    "positions/stale-keys": SPARSE.but(picks=[picks.outside], unused=3.0),
    "positions/beyond-int32": SPARSE.but(picks=[picks.beyond_int32], indices=torch.int64),
    "positions/int64": ASSORTED.but(views={"positions": torch.Tensor.long}),
    "positions/shared-by-all": SPARSE.but(kv_lens=[150], q_lens=5, views={"positions": broadcast(0)}),
    "positions/garbage-in-other-pages": ASSORTED.but(k=9, paging=Paged(3, garbage=True)),
    "option/sinks": ASSORTED.but(sinks=FP32, dtype=FP32),
    "option/sinks-bf16": SPARSE.but(sinks=BF16, lse=False, views={"sinks": STRIDED}),
    "option/sinks-huge": SPARSE.but(sinks=200.0),
    "option/sinks-minus-inf": ASSORTED.but(sinks=-math.inf),
    "length/equal-queries": ASSORTED.but(q_lens=2, hints="none"),
    "length/no-queries": SPARSE.but(q_lens=[0, 5, 0]),
    "length/padding": SPARSE.but(q_lens=[2, 0, 1], padding=3, sinks=FP32, hints="none"),
    "length/only-padding": SPARSE.but(q_lens=[0, 0, 0], padding=5, sinks=FP32),
    "length/no-keys-with-sinks": SPARSE.but(kv_lens=[0, 37, 0], sinks=FP32),
    "value/large-fp16": LARGE_FP16,
    "mixed/chunks-and-decodes": ASSORTED.but(kv_lens=[300, 90, 0, 700, 17], q_lens=[130, 1, 0, 1, 17], padding=3),
    "mixed/1100-sequences": ASSORTED.but(kv_lens=[20, 9, 5, 0] * 275, q_lens=[1, 0, 0, 0] * 274 + [3, 1, 2, 1], k=9),
    "split/small": ASSORTED.but(kv_lens=[700], q_lens=2, k=330, sinks=FP32),
    "split/rising-40-heads": SPARSE.but(kv_lens=[900], q_lens=70, k=600, pattern=rising, heads=40),
    "split/2048": TOP_2048,
    "split/2048-656-bytes": TOP_2048.but(fp8="ue8m0", sinks=FP32, picks=ASSORTED.picks),
    "split/2048-of-128-heads": TOP_2048.but(kv_lens=[2500], q_lens=1, heads=128),
    "fp8/656-bytes-chunks": REREAD,
    "fp8/656-bytes-chunks-shard": REREAD.but(shard=Shard(1, 2, 64), hints="none"),
    "fp8/656-bytes-96-heads": FEW.but(fp8="ue8m0", heads=96),
    "fp8/656-bytes-128-heads": FEW.but(fp8="ue8m0", heads=128),
    "split/sink-counts-once": SPARSE.but(kv_lens=[4096], q_lens=1, k=4096, pattern=tally, sinks=math.log(4096)),
    "shard/assorted": ASSORTED.but(shard=Shard(1, 3, 2), sinks=FP32, paging=Paged(3, garbage=True)),
    "shard/beyond-int32": SPARSE.but(shard=Shard(1, 2), picks=[picks.beyond_int32], indices=torch.int64),
}

MIXED = Recipe([300, 90, 0, 700, 17, 260, 64], [130, 1, 0, 1, 17, 4, 1], heads=2, padding=3)
PREFILLS = {
    "shape/glm-5": FULL.but(head_sizes=(192, 256)),
    "projection/53-heads": BASE.but(kv_lens=[140], q_lens=[2], heads=53),
    "projection/rounded": BASE.but(coarse=False),
    "projection/rounded-real": FULL.but(coarse=False),
    "projection/rounded-fp16": BASE.but(coarse=False, dtype=FP16),
    "projection/transposed": SHORT.but(views={"kv_b_proj": transposed}),
    "projection/padded": BASE.but(views={"kv_b_proj": padded(0, 16)}),
    "projection/misaligned": BASE.but(views={"kv_b_proj": STRIDED}),
    "projection/layer": SHORT.but(layer=Linear),
    "projection/layer-fp32": BASE.but(layer=Linear, dtype=FP32),
    "projection/pair": BASE.but(layer=Quantized, kv_lens=[150, 0, 70], hints="none"),
    "projection/pair-656-bytes": TILES.but(layer=Quantized, paging=Paged(garbage=True)),
    "projection/pair-no-queries": BASE.but(layer=Quantized, q_lens=[0, 20, 0]),
    "projection/pair-shard": SHARDED.but(layer=Quantized),
    "mixed/chunks-and-decodes": MIXED,
    "mixed/no-hints": MIXED.but(hints="none", pattern=tally),
    "mixed/noncausal": MIXED.but(causal=False, hints="maxima"),
    "mixed/1100-sequences": Recipe([20, 9, 5, 0] * 275, [1, 0, 0, 0] * 274 + [20, 1, 2, 1], heads=1, paging=Paged(3)),
    "length/equal-queries": BASE.but(q_lens=33, hints="none"),
    "length/long-prompt": Recipe([1100], [1100], heads=1, dtype=FP32),
    "length/no-queries": BASE.but(q_lens=[0, 20, 0]),
    "length/padding": BASE.but(padding=150, hints="none"),
    "length/only-padding": BASE.but(q_lens=[0, 0, 0], padding=5),
}
# A key of two heads expands to 320 bytes or more, so this workspace holds 800 at most.
CHUNKED_WORKSPACE = 256 << 10
CUT = Recipe([1900, 0, 40, 300, 1100, 7], [70, 1, 40, 0, 3, 9], heads=2, padding=2)
CHUNKS = {
    "one-sequence": CUT.but(kv_lens=[2100], q_lens=[9]),
    "within-and-between-sequences": CUT,
    "many-short": CUT.but(kv_lens=range(90, 130), q_lens=[1, 5] * 20, pattern=tally),
    "within-the-queries": CUT.but(kv_lens=[1000], q_lens=[300], pattern=tally),
    "no-hints": CUT.but(hints="none", pattern=tally),
    "maxima": CUT.but(hints="maxima", lse=False),
    "noncausal": CUT.but(causal=False),
    "rising": CUT.but(pattern=rising, dtype=FP32),
    "rising-bf16": CUT.but(pattern=rising),
    "unpaged": CUT.but(paging=Unpaged(gaps=True)),
    "pair": CUT.but(layer=Quantized, paging=Paged(3, garbage=True)),
    "one-scale": CUT.but(fp8="tensor", fp8_rope=True),
    "shard": CUT.but(shard=Shard(1, 2, 64), pattern=tally),
}
# So many keys per round, and so few query tiles, that a kernel may also use split-KV within a round.
FEW_TILES = CUT.but(kv_lens=[1300, 0, 9000], q_lens=[3, 1, 140], heads=1, pattern=rising)
SPLIT_KV = {
    "few-tiles": FEW_TILES,
    "few-tiles-shard": FEW_TILES.but(kv_lens=[2600, 0, 18_000], shard=Shard(1, 2, 64), pattern=tally, hints="none"),
}
BROKEN_IN_ROUNDS = ("pages-long", "beyond-the-table-long", "above-max-kv-len-long", "stale/kv-lens-grow-uncounted")
RAGGED = Recipe([150, 37, 0, 70, 300], [20, 1, 0, 5, 1], heads=16, padding=2)
RAGGED_DECODES = {
    "ragged/chunks-and-decodes": RAGGED,
    "ragged/maxima": RAGGED.but(hints="maxima", pattern=tally),
    "ragged/noncausal": RAGGED.but(causal=False, heads=24),
    "ragged/more-queries-than-keys": RAGGED.but(kv_lens=[7, 0, 0, 5, 1]),
    "ragged/shard": RAGGED.but(shard=Shard(1, 3, 2), pattern=tally),
    "ragged/token-table": RAGGED.but(paging=Paged(1, table_rows=True, garbage=True), indices=torch.int64),
    "ragged/unpaged": RAGGED.but(paging=Unpaged(gaps=True)),
    "ragged/batch-invariant": RAGGED.but(batch_invariant=True),
    "ragged/1100-sequences": RAGGED.but(kv_lens=[20, 9, 5, 0] * 275, q_lens=[1, 0, 0, 0] * 274 + [9, 1, 2, 1]),
    "ragged/long-chunk": RAGGED.but(kv_lens=[700, 9], q_lens=[600, 1], pattern=tally),
    "ragged/long-context": RAGGED.but(kv_lens=[9000, 3000], q_lens=[1, 64], paging=Paged(64), **REAL),
    "ragged/128-heads": FEW.but(heads=128),
    "ragged/656-bytes": FEW.but(heads=16, fp8="ue8m0", q_lens=[9, 1]),
}
SHARING = batches.shared_prefixes(BASE.but(heads=4))
PREFIXES = {
    **{f"prefix/{name}": recipe for name, recipe in SHARING.items()},
    "prefix/16-heads": SHARING["one-group"].but(**REAL, heads=16),
    "prefix/one-scale": SHARING["one-group"].but(**REAL, heads=16, fp8="float", fp8_rope=True),
    "prefix/656-bytes": SHARING["two-groups"].but(**REAL, heads=16, fp8="ue8m0"),
}
DRAFT_TREE = BASE.but(kv_lens=[300, 7, 129, 5], q_lens=7, tree_width=7, pattern=tally)
TREES = {
    "tree/7": DRAFT_TREE,
    "tree/16-heads": DRAFT_TREE.but(heads=16, kv_lens=[2051, 7], **REAL),
    "tree/one-scale": DRAFT_TREE.but(fp8="float", fp8_rope=True),
    "tree/shard": DRAFT_TREE.but(shard=Shard(1, 3, 2)),
    "tree/padded": DRAFT_TREE.but(q_lens=[7, 1, 0, 3], padding=17),
    "tree/ragged": DRAFT_TREE.but(q_lens=[40, 7, 1, 3], tree_width=40),
}
FP8_Q = DRAFTS.but(fp8="float", fp8_rope=True, fp8_q=True, q_lens=2)
FP8_QUERIES = {
    "fp8-q/small": FP8_Q,
    "fp8-q/tally": FP8_Q.but(pattern=tally),
    "fp8-q/every-value": FP8_Q.but(pattern=patterns.every_fp8),
    "fp8-q/rising": FP8_Q.but(kv_lens=[3000], pattern=rising),
    "fp8-q/16-heads": FP8_Q.but(**REAL, heads=16, paging=Paged(64), fp8="tensor"),
    "fp8-q/128-heads": FP8_Q.but(**REAL, heads=128, kv_lens=[1100, 70]),
    "fp8-q/fused": FP8_Q.but(views={"q_latent": padded(0, 32), "q_rope": padded(128, 0)}),
    "fp8-q/misaligned": FP8_Q.but(views={"q_latent": padded(8, 0), "q_rope": padded(1, 2)}),
    "fp8-q/ragged": FP8_Q.but(q_lens=[20, 1, 5, 0], heads=16, padding=2),
    "fp8-q/shard": FP8_Q.but(shard=Shard(1, 3, 2), pattern=tally),
    "fp8-q/prefix": SHARING["one-group"].but(fp8="float", fp8_rope=True, fp8_q=True),
}
OWN = {
    "mla_decode": DECODES | RAGGED_DECODES | PREFIXES | TREES | FP8_QUERIES,
    "sparse_mla": SPARSES,
    "mla_prefill": PREFILLS,
}

# Sample calls for the clauses that every operation shares.
SAMPLES = {
    "short": SHORT.but(varied=True),
    "split": SHARDED.but(kv_lens=[400, 0, 3000], scale=torch.tensor(0.1), k=600, varied=True),
    "fp8": TILES.but(varied=True, paging=Paged(1, table_rows=True)),
}
FAR_ABOVE_WORKSPACE = Recipe([30_000, 100], [32, 1], heads=2, paging=Paged(64), k=10_000)
MANY_PARTS = Recipe([600] * 8, [1] * 8, heads=16, k=600, fp8="ue8m0", **REAL)
PROMPTS = {
    "cuts": Recipe([300], [24], heads=16),
    "cuts-128-heads": Recipe([300], [12], heads=128, **REAL),
    "cuts-one-scale": Recipe([300], [24], heads=16, fp8="float", fp8_rope=True, **REAL),
}
LARGE_WEIGHT = Recipe([100], [2], heads=16, **REAL)


def _fit(op: str, recipe: Recipe) -> Recipe:
    """Adapt a shared recipe to the query counts and the arguments of `op`."""
    absent = {"q", "positions"} if op == "mla_decode" else {"q"} if op == "sparse_mla" else {"positions", *QUERIES[1:]}
    recipe = recipe.but(op=op, views={part: view for part, view in recipe.views.items() if part not in absent})
    if op == "sparse_mla" and not isinstance(recipe.q_lens, int):
        return recipe.but(q_lens=[min(queries, 2) for queries in recipe.q_lens])
    return batches.as_decode(recipe) if op == "mla_decode" else recipe


def _table(op: str, group: str, table: Mapping[str, Recipe]) -> Iterator[Case]:
    for name, recipe in table.items():
        if recipe.causal or op != "sparse_mla":
            yield Case(f"{group}/{name}", [_fit(op, recipe)], clauses.values)


def _clauses(op: str) -> Iterator[Case]:
    fit, decode, prefill = functools.partial(_fit, op), op == "mla_decode", op == "mla_prefill"
    for name, sample in SAMPLES.items():
        yield from clauses.general_cases(name, fit(sample), known_faults.FAR_LARGER.but(op=op))
    regrouped = batches.regrouped(BASE.but(heads=16, hints="none", max_q_len=100) if decode else BASE)
    regrouped = [recipe.but(op=op) for recipe in (*regrouped, MIXED)]
    yield Case("capture/new-query-lengths", regrouped, functools.partial(clauses.capture, exact=False))
    for name, alone, queries in [
        ("one-query", BASE.but(kv_lens=[5000], k=2048), 1),
        ("short-run", SHARDED.but(kv_lens=[330]), 4),
        *([] if decode else [("chunk", BASE.but(kv_lens=[1000], heads=1), 300 if prefill else 20)]),
    ]:
        yield Case(
            f"batch-invariance/{name}", batches.neighbours(fit(alone), queries, not prefill), clauses.batch_invariance
        )
    if decode:
        for name, prompt in PROMPTS.items():
            yield Case(f"batch-invariance/{name}", batches.cuts(prompt, decode=False), invariance.same_in_any_cut)
    own = {"large-weight": LARGE_WEIGHT} if prefill else {"many-parts": MANY_PARTS}
    for name, recipe in {"long": FAR_ABOVE_WORKSPACE, **own}.items():
        yield Case(f"bounded-memory/{name}", [fit(recipe)], clauses.bounded_memory)
    yield property_case("property/bf16", recipes(BASE.but(op=op)))


def _chunks() -> Iterator[Case]:
    fit = functools.partial(_fit, "mla_prefill")
    for name, recipe in CHUNKS.items():
        yield Case(f"chunks/{name}", [fit(recipe)], within(CHUNKED_WORKSPACE))
    for name, recipe in SPLIT_KV.items():
        yield Case(f"chunks/{name}", [fit(recipe)], within(8 * CHUNKED_WORKSPACE))
    replays = [fit(CUT.but(kv_lens=[1900, 0, 1100], q_lens=[9, 1, 3], varied=True))] * 3
    yield Case("chunks/capture", replays, within(CHUNKED_WORKSPACE, functools.partial(clauses.capture, exact=False)))
    alike = batches.neighbours(fit(BASE.but(kv_lens=[1000])), 9, decode=False)
    yield Case("chunks/batch-invariance", alike, within(CHUNKED_WORKSPACE, clauses.batch_invariance))
    yield Case(
        "bounded-memory/layer",
        [fit(FAR_ABOVE_WORKSPACE.but(kv_lens=[20_000], q_lens=[2], layer=Linear))],
        clauses.bounded_memory,
    )
    yield Case("autograd/layer", [fit(SHORT.but(layer=Linear))], clauses.autograd)


def _broken(op: str) -> Iterator[Case]:
    decode, prefill = op == "mla_decode", op == "mla_prefill"
    # A sparse query selects all keys of a short sequence, and some also select keys just past the table's capacity.
    base = broken_bounds.sound(BASE.but(op=op, k=260, picks=[picks.top, picks.outside]), 40 if prefill else 3, decode)
    variants: dict[str, dict[str, Any]] = {
        "real": {**REAL, "heads": 2 if prefill else 16, "paging": Paged(64)},
        "656-bytes": {**REAL, "fp8": "ue8m0", "paging": Paged(64)},
        "int8": {**REAL, "fp8": "ue8m0", "int8": True, "paging": Paged(64)},
        "one-scale": {"fp8": "float", "fp8_rope": True},
        "fp32": {"dtype": FP32},
    }
    if prefill:
        variants["layer"] = {"layer": Quantized, "unused": math.nan}  # a broken sequence must not feed NaN to the layer
    else:
        variants["128-heads"] = {**REAL, "heads": 128, "q_lens": 1, "padding": 0, "paging": Paged(64)}
    if decode:
        variants["fp8-q"] = variants["one-scale"] | {"fp8_q": True}
    if op == "sparse_mla":
        variants["656-bytes-chunks"] = variants["656-bytes"] | {"q_lens": 40, "padding": 0}
    variants |= {"sinks": {"sinks": FP32}} if op == "sparse_mla" else {"noncausal": {"causal": False}}
    for case in broken_bounds.cases(base, decode, variants):
        yield case
        if prefill and case.name.removeprefix("broken/") in BROKEN_IN_ROUNDS:
            yield Case(f"{case.name}-in-rounds", case.builders, within(CHUNKED_WORKSPACE, case.clause))
    if decode:
        yield from broken_bounds.main_cases(broken_bounds.sound(RAGGED.but(max_q_len=9), 9, False), "broken/ragged-")


def _cases(op: str) -> Iterator[Case]:
    yield from known_faults.cases(op)
    for group, table in SHARED.items():
        yield from _table(op, group, table)
    drafts = {f"shard/{name}": recipe for name, recipe in batches.sharded_drafts(BASE).items()}
    for name, recipe in (drafts | OWN[op]).items():
        yield Case(name, [recipe.but(op=op)], clauses.values)
    yield from golden.cases(op)
    yield from _broken(op)
    yield from _clauses(op)


MLA_PREFILL = (*_cases("mla_prefill"), *_chunks())
MLA_DECODE, SPARSE_MLA = tuple(_cases("mla_decode")), tuple(_cases("sparse_mla"))
