"""The cases of `indexer_scores` and `indexer_topk`.

- `known/`: draft tokens on a sharded cache.
- `dtype/`, `shape/` (scores): each pair of query and key dtypes; 1 to 130 heads of 16 to 256 channels.
- `cache/`, `shard/`, `length/`: page sizes and unpaged keys; one rank's keys; tile edges, padding and empty sequences.
- `ratio/`: keys that are entries, each for several tokens.
- `value/` (scores): products of one sign, scores of zero and below, large products, every FP8 number.
- `layout/`, `offset/`: misaligned, strided and broadcast tensors; offsets past 2^31.
- `broken/`, `stale/`: pages, lengths and query starts out of bounds; host lengths that differ from the device's.
- `same-scores/` (scores): a score's bits do not depend on the batch, the column or the shard.
- `selection/` (top-k): ties, both orders, candidates, and k from 1 to above the table's capacity.
- `workspace/` (top-k): the scores do not fit in the workspace at once.
- `same-selection/` (top-k): the ranks' candidates merge into the set that one device selects.
- `golden/`, `property/`: vLLM's scores; small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`. A kernel may be compiled for each pair of dtypes, head
count and head size, so the cases keep to a few such specializations, and test most of them on the scores only.
"""

from collections.abc import Iterator, Mapping

import torch

import hal
from hal_conformance.attention import broken_bounds
from hal_conformance.attention.paging import BadPage, Paged, Unpaged
from hal_conformance.harness import clauses
from hal_conformance.harness.caches import FP8
from hal_conformance.harness.case import Case
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, padded, sparse_rows, spread, swapped
from hal_conformance.harness.workspace import within
from hal_conformance.indexer import golden, invariance, patterns
from hal_conformance.indexer.patterns import rising, tied, whole
from hal_conformance.indexer.recipe import Recipe
from hal_conformance.indexer.strategies import recipes

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
PLAIN = Recipe([100, 37, 64], [5, 1, 2])  # a chunk, a decode and a short run
BASE = PLAIN.but(pattern=whole)
MODEL = PLAIN.but(heads=64)
SMALL = Recipe([70, 9], [5, 1], whole)  # quick enough for an interpreter

# Draft tokens that see 12, 13 and 14 tokens: counting back from the local length would drop the newest.
KNOWN = {f"drafts-on-rank-{rank}": Recipe([14], 3, rising, shard=hal.Shard(rank, 2)) for rank in range(2)}
NAMES = {FP8: "fp8", BF16: "bf16", FP16: "fp16", FP32: "fp32"}
PAIRS = [(FP8, FP8), *(pair for dtype in (BF16, FP16, FP32) for pair in [(dtype, dtype), (dtype, FP8), (FP8, dtype)])]
DTYPES = {f"{NAMES[q]}-on-{NAMES[keys]}": PLAIN.but(dtypes=(q, keys)) for q, keys in PAIRS}
SHAPES = {
    **{f"{heads}-heads": BASE.but(heads=heads) for heads in (1, 7, 32, 48, 64)},
    "130-heads": SMALL.but(kv_lens=[9, 5], heads=130),
    **{f"{count}-queries-of-64-heads": MODEL.but(q_lens=count) for count in (1, 2, 3)},
    "64-heads-bf16": MODEL.but(dtypes=(BF16, BF16)),
    **{f"size-{size}": BASE.but(size=size) for size in (16, 80)},
    "size-256-fp32": PLAIN.but(size=256, heads=64, dtypes=(FP32, FP32)),
    "size-odd": SMALL.but(pattern=patterns.gaussian, size=27, heads=3, dtypes=(BF16, FP8)),
}
CACHES = {
    "token-table": SMALL.but(kv_lens=[60, 9, 20], q_lens=[5, 1, 1], paging=Paged(1, table_rows=True)),
    **{f"page-{size}": BASE.but(kv_lens=[200, 37, 96], paging=Paged(size)) for size in (3, 16, 48, 192)},
    "table-rows": BASE.but(paging=Paged(64, table_rows=True)),
    "garbage-entries": BASE.but(kv_lens=[128, 0, 70], paging=Paged(64, garbage=True), hints="none"),
    "garbage-tokens": BASE.but(kv_lens=[128, 0, 70], paging=Paged(1, garbage=True), hints="none"),
    "wide-table": BASE.but(paging=Paged(64, width=128)),
    "unpaged": BASE.but(paging=Unpaged()),
    "unpaged-gaps": SMALL.but(paging=Unpaged(gaps=True), indices=torch.int64),
}
SHARDS = {
    "interleave-1": BASE.but(shard=hal.Shard(1, 3)),
    "interleave-3": BASE.but(shard=hal.Shard(3, 4, 3), q_lens=5, paging=Paged(3)),
    "interleave-64": BASE.but(shard=hal.Shard(1, 2, 64), kv_lens=[195, 64, 65]),
    "empty-rank": BASE.but(shard=hal.Shard(2, 3, 64)),
    "unpaged": BASE.but(shard=hal.Shard(0, 2, 5), paging=Unpaged()),
    "maximum": BASE.but(shard=hal.Shard(0, 4), max_kv_len=100),
}
EDGES = [1, 63, 64, 65, 129]
LENGTHS = {
    "tile-edges": BASE.but(kv_lens=EDGES, q_lens=[1, 3, 4, 5, 2]),
    "whole-prompt": BASE.but(kv_lens=[70], q_lens=[70]),
    "more-queries-than-keys": BASE.but(kv_lens=[3, 0, 2], q_lens=[6, 1, 2]),
    "no-queries": BASE.but(q_lens=[0, 9, 0]),
    "padding": BASE.but(q_lens=[2, 1, 0], padding=4, hints="none"),
    "only-padding": BASE.but(q_lens=[0, 0, 0], padding=3),
    "maximum": BASE.but(max_kv_len=100),
    "maximum-beyond-the-table": BASE.but(max_kv_len=301),
    "negative": BASE.but(kv_lens=[100, -1000, 70], hints="none"),
    "no-sequences": BASE.but(kv_lens=[], q_lens=[]),
    "no-table": BASE.but(kv_lens=[0, 0, 0], paging=Paged(64, width=0)),
    "mixed": Recipe([700, 90, 0, 1500, 17], [70, 1, 0, 1, 17], whole, heads=64, padding=3),
    "one-long-many-short": Recipe([9000, *range(0, 240, 8)], 1, whole),
    "300-sequences": Recipe([70, 9, 5, 0] * 75, [1, 5, 0, 1] * 75, whole),
}
VALUES = {
    "one-sign": MODEL.but(pattern=patterns.one_sign),
    "inactive": PLAIN.but(pattern=patterns.inactive),
    "below-zero": PLAIN.but(pattern=patterns.below_zero),
    "large": PLAIN.but(pattern=patterns.large),
    "large-fp16": PLAIN.but(pattern=patterns.large, dtypes=(FP16, FP8)),
    **{
        f"every-fp8-{name}": Recipe([256], 3, patterns.every_fp8, dtypes=dtypes)
        for name, dtypes in {"key": (BF16, FP8), "query": (FP8, BF16), "pair": (FP8, FP8)}.items()
    },
}
VECTORS = ("batch.kv_lens", "batch.page_table", "batch.table_rows", "batch.q_starts")
LAYOUTS = {
    "padded-rows": BASE.but(views={"q": padded(16, 0), "cache.keys": padded(0, 16), "weights": padded(1, 2)}),
    "head-major": BASE.but(views=dict.fromkeys(["q", "weights"], swapped(0, 1))),
    "token-major-cache": BASE.but(views=dict.fromkeys(["cache.keys", "cache.scales"], swapped(0, 1))),
    "misaligned-q": BASE.but(views={"q": padded(1, 2)}),
    "misaligned-cache": BASE.but(views={"cache.keys": padded(0, 4), "cache.scales": padded(1, 0)}),
    "strided": SMALL.but(views=dict.fromkeys(["q", "weights", "cache.keys", "cache.scales"], STRIDED)),
    "stride-0": BASE.but(views={"q": broadcast(1), "weights": broadcast(1)}),
    "strided-indices": BASE.but(paging=Paged(64, table_rows=True), views=dict.fromkeys(VECTORS, STRIDED)),
    "int64": BASE.but(paging=Paged(64, table_rows=True), indices=torch.int64),
    "misaligned-out": BASE.but(views={"out": padded(3, 0)}),
    "transposed-out": BASE.but(views={"out": swapped(0, 1)}),
}

# Each stride fits 32 bits, and its product with an index does not.
EVERY = 270_000
SPARSE = dict.fromkeys(["cache.keys", "cache.scales"], sparse_rows(EVERY))
OFFSETS = {
    "pages": Recipe([100], [3], whole, paging=Paged(64, every=EVERY), views=SPARSE),
    "unpaged": Recipe([40], [3], whole, paging=Unpaged(), views={"cache.keys": spread(2**26, 1)}),
    "q": BASE.but(q_lens=[1, 1, 1], views={"q": spread(2**30 + 512, 128, 1)}),
    "out": BASE.but(q_lens=[1, 1, 1], views={"out": spread(2**30 + 512, 1)}),
}

SELECTION = Recipe([100, 37, 64], [2, 1, 1], tied, k=40)
SELECTIONS = {
    "plain": PLAIN.but(k=40),
    "ties": SELECTION,
    "ties-in-order": SELECTION.but(order="index"),
    "ties-unstable": SELECTION.but(stable=False),
    "all-zero": PLAIN.but(k=40, pattern=patterns.inactive, dtypes=(BF16, BF16)),
    "below-zero": SELECTION.but(pattern=patterns.below_zero),
    "k-1": SELECTION.but(k=1),
    "k-above-the-table": SELECTION.but(k=300, order="index"),
    "candidates": SELECTION.but(candidates=True),
    "candidates-in-order": SELECTION.but(candidates=True, order="index", shard=hal.Shard(1, 2, 3)),
    "candidates-above-the-table": SELECTION.but(candidates=True, k=300),
    "strided-candidates": SELECTION.but(candidates=True, views={"out": STRIDED}),
    "strided-out": SELECTION.but(shard=hal.Shard(1, 2), views={"out": STRIDED}),
    "model-decode": Recipe([9000, 2047, 2049], 2, heads=64, k=2048),
    "model-chunk": Recipe([2070], [40], whole, heads=64, k=2048, order="index"),
    "long-row": Recipe([70_000], 1, tied, k=2048, size=16),
}
# Each workspace below holds only a few rows of scores, or a part of one row.
CHUNKS = Recipe([63, 9], [3, 1], tied, padding=1, k=20)
PIECES = Recipe([150], [1], tied, k=20, paging=Paged(64, width=3))
WORKSPACES = {
    "chunks": (CHUNKS.but(order="index"), 1100),
    "chunks-of-candidates": (CHUNKS.but(candidates=True, shard=hal.Shard(0, 2)), 1600),
    "pieces": (PIECES, 600),
    "pieces-of-candidates": (
        PIECES.but(kv_lens=[330], pattern=rising, candidates=True, order="index", shard=hal.Shard(1, 2)),
        600,
    ),
    "pieces-of-padding": (PIECES.but(kv_lens=[3, 330], q_lens=[1, 2], padding=1, k=65, shard=hal.Shard(0, 2)), 1),
    "many-chunks": (Recipe([1000, 500, 900], [70, 1, 31], whole, k=100, size=16, padding=5), 1 << 17),
}
PIECES_WORKSPACE = 600
# In these three, the keys, all rows of scores, and a single row of scores take twice the workspace.
MANY_KEYS = Recipe([36_000], 1, dtypes=(BF16, BF16))
MANY_ROWS = Recipe([700], [64], size=16, k=16, paging=Paged(64, width=512))
LONG_ROW = MANY_ROWS.but(q_lens=1, paging=Paged(64, width=2**15))

# A query's entries must be counted from its own position: 14 and 15 tokens have 3 entries, and 16 have 4.
POOLED = BASE.but(ratio=4)
RATIOS = {
    "drafts-across-a-group": POOLED.but(kv_lens=[17, 259, 4], q_lens=4, pattern=rising),
    "prompts": POOLED.but(kv_lens=[3, 4, 21], q_lens=[3, 4, 21], padding=2),
    "128": POOLED.but(kv_lens=[127, 128, 9000], q_lens=[1, 2, 3], ratio=128, paging=Paged(2, garbage=True)),
    "3-with-maxima": POOLED.but(kv_lens=[200, 2, 100], ratio=3, hints="maxima"),
    "unpaged": POOLED.but(paging=Unpaged(gaps=True)),
    "no-entries": POOLED.but(kv_lens=[3, 2, 2], q_lens=1, hints="maxima"),
    "model": MODEL.but(kv_lens=[3000, 700], q_lens=[9, 1], ratio=4),
    "full-table": POOLED.but(kv_lens=[259, 256, 9], paging=Paged(64, width=1)),
    "beyond-the-table": POOLED.but(kv_lens=[262, 259, 2**31 - 1], paging=Paged(64, width=1), hints="none"),
    "above-max-kv-len": POOLED.but(kv_lens=[91, 90, 300], max_kv_len=90, hints="none"),
    "bad-page": POOLED.but(paging=Paged(8, bad=[BadPage(0, -1, -1)]), unused=0.5),
}

# Sample calls for the clauses that every operation shares.
SAMPLE = BASE.but(kv_lens=[700, 260, 500], q_lens=[9, 1, 5], varied=True)
LARGER = Recipe([3000, 900], [50, 1], whole)


def _alike(base: Recipe, keys: int) -> list[Recipe]:
    """Return calls that end in the same query and keys: alone, as a draft token, in a chunk, and on two shards."""
    base = base.but(kv_lens=[keys], q_lens=1, shared=True)
    return [
        base,
        base.but(q_lens=2, paging=Unpaged()),
        base.but(kv_lens=[9, keys], q_lens=[1, 7], paging=Paged(3)),
        base.but(q_lens=4, shard=hal.Shard(1, 2)),
        base.but(q_lens=5, shard=hal.Shard(2, 3, 5)),
    ]


def _ranks(base: Recipe, world_size: int, interleave: int) -> list[Recipe]:
    base = base.but(shared=True, candidates=True, order="index")
    return [base, *(base.but(shard=hal.Shard(rank, world_size, interleave)) for rank in range(world_size))]


def _tables(groups: Mapping[str, Mapping[str, Recipe]], **changes: object) -> Iterator[Case]:
    for group, table in groups.items():
        for name, recipe in table.items():
            yield Case(f"{group}/{name}", [recipe.but(**changes)], clauses.values)


def _broken(base: Recipe, variants: Mapping[str, Mapping[str, object]]) -> Iterator[Case]:
    shared: dict[str, Mapping[str, object]] = {
        "bf16": {"dtypes": (BF16, BF16)},
        "model-decode": {"heads": 64, "q_lens": 2, "padding": 0},
        "model-chunk": {"heads": 64, "q_lens": [70, 1, 2, 40, 2]},
    }
    return broken_bounds.cases(broken_bounds.sound(base, 5, decode=False), False, {**shared, **variants})


def _scores() -> Iterator[Case]:
    yield from _tables({"known": KNOWN, "dtype": DTYPES, "shape": SHAPES, "cache": CACHES, "shard": SHARDS})
    yield from _tables({"length": LENGTHS, "value": VALUES, "layout": LAYOUTS, "offset": OFFSETS})
    yield from _tables({"ratio": RATIOS})
    yield Case("ratio/capture", [SAMPLE.but(ratio=4)] * 3, clauses.capture)
    yield from golden.cases(k=None)
    yield from _broken(BASE, {})
    for name, problems in {
        "short": _alike(PLAIN, 330),
        "fp8": _alike(MODEL, 1500),
        "32-heads": _alike(PLAIN.but(heads=32), 1500),
        "bf16": _alike(MODEL.but(dtypes=(BF16, BF16)), 1500),
        "fp32": _alike(PLAIN.but(dtypes=(FP32, FP32)), 1500),
    }.items():
        yield Case(f"same-scores/{name}", problems, invariance.same_scores)
    yield from clauses.general_cases("scores", SAMPLE, LARGER)
    yield Case("bounded-memory/keys", [MANY_KEYS], clauses.bounded_memory)
    yield property_case("property/fp8", recipes(PLAIN))


def _topk() -> Iterator[Case]:
    yield from _tables({"known": KNOWN}, k=2, order="index")
    yield from _tables({"selection": SELECTIONS})
    caches = {name: CACHES[name] for name in ("token-table", "garbage-entries", "wide-table", "unpaged")}
    yield from _tables({"cache": caches, "shard": SHARDS, "length": LENGTHS}, k=20)
    yield from _tables({"offset": {"out": OFFSETS["out"]}}, k=20)
    yield from _tables({"ratio": RATIOS}, k=5)
    yield Case(
        "ratio/pieces", [PIECES.but(kv_lens=[1322], q_lens=3, ratio=4, paging=Paged(64))], within(PIECES_WORKSPACE)
    )
    yield from golden.cases(k=8)
    for case in _broken(BASE.but(k=20), {"candidates": {"candidates": True}, "k-300": {"k": 300, "order": "index"}}):
        yield case
        if case.name in ("broken/pages", "broken/beyond-the-table", "broken/pages-candidates"):
            yield Case(f"{case.name}-in-pieces", case.builders, within(PIECES_WORKSPACE))
    for name, (recipe, workspace_bytes) in WORKSPACES.items():
        yield Case(f"workspace/{name}", [recipe], within(workspace_bytes))
    for name, problems in {
        "drafts": _ranks(Recipe([14, 131], 3, rising, k=2), 2, 1),
        "ties": _ranks(Recipe([900, 70, 5], 3, tied, k=64), 3, 64),
        "model": _ranks(Recipe([3000, 300], [9, 1], heads=64, k=512), 4, 1),
    }.items():
        yield Case(f"same-selection/{name}", problems, invariance.same_selection)
    sample = SAMPLE.but(k=20, candidates=True, shard=hal.Shard(1, 2))
    yield from clauses.general_cases("candidates", sample, LARGER.but(k=20))
    for name, recipe in {"rows": MANY_ROWS, "one-row": LONG_ROW}.items():
        yield Case(f"bounded-memory/{name}", [recipe], clauses.bounded_memory)
    yield property_case("property/fp8", recipes(PLAIN.but(k=1)))


INDEXER_SCORES, INDEXER_TOPK = tuple(_scores()), tuple(_topk())
