"""The cases of `key_ranges` and `tree_mask`. Cells and table entries below a sequence's least start hold garbage."""

import functools
from collections.abc import Iterator

import torch

from hal import Shard
from hal_conformance.attention import batches, golden, invariance, masks
from hal_conformance.attention.paging import BadPage, Paged, Unpaged
from hal_conformance.attention.patterns import rising, tally
from hal_conformance.attention.recipe import Recipe
from hal_conformance.harness import clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.views import STRIDED, transposed

BASE = Recipe([300, 37, 70], [40, 1, 5], tally, heads=(2, 1), paging=Paged(garbage=True))
CHUNKS = BASE.but(key_ranges=masks.chunks(24))
SCATTERED = BASE.but(key_ranges=masks.scattered, pattern=rising)
RANGES = {
    "chunks": CHUNKS,
    "scattered": SCATTERED.but(sinks=torch.float32),
    "empty": BASE.but(key_ranges=masks.empty, sinks=torch.float32),
    "far-outside": BASE.but(key_ranges=masks.far_outside()),
    "beyond-int32": BASE.but(key_ranges=masks.far_outside(2**32 + 20), indices=torch.int64),
    "strided": SCATTERED.but(views={"key_ranges": STRIDED}),
    "transposed": SCATTERED.but(views={"key_ranges": transposed}),
    "window": SCATTERED.but(window=100),
    "softcap": SCATTERED.but(softcap=4.0),
    "unpaged": CHUNKS.but(paging=Unpaged(gaps=True)),
    "token-table": CHUNKS.but(paging=Paged(1, table_rows=True, garbage=True), hints="none"),
    "shard": SCATTERED.but(shard=Shard(1, 3, 2)),
    "fp8": SCATTERED.but(size=128, fp8="per-head", heads=(16, 1)),
    "split": BASE.but(kv_lens=[9000, 3, 4100], key_ranges=masks.chunks(4096)),
    "bad-page": CHUNKS.but(paging=Paged(bad=[BadPage(0, -1, -1)]), hints="none"),
    "prefix": batches.shared_prefixes(BASE.but(key_ranges=masks.images(50, 9)))["two-groups"],
}
PROMPT = BASE.but(kv_lens=[900, 400, 70], q_lens=[500, 400, 1], padding=3)
PROMPT_RANGES = {
    "chunks-in-a-prompt": PROMPT.but(key_ranges=masks.chunks(192)),
    "scattered-in-a-prompt": PROMPT.but(key_ranges=masks.scattered, causal=False),
    "fp8-prompt": PROMPT.but(key_ranges=masks.chunks(192), size=128, fp8="float"),
    "short-over-long": BASE.but(kv_lens=[5000, 3, 70], q_lens=[90, 1, 5], key_ranges=masks.chunks(2475)),
    "images": BASE.but(key_ranges=masks.images(20, 9), causal=False),
    "touching-images": PROMPT.but(key_ranges=masks.images(100, 100), causal=False),
    "images-in-a-window": BASE.but(key_ranges=masks.images(20, 9, window=6), causal=False),
    "images-past-a-window": BASE.but(key_ranges=masks.images(20, 9, window=6, overrides_window=True), causal=False),
    "more-queries-than-keys": SCATTERED.but(kv_lens=[30, 0, 2], causal=False),
}
DRAFTS = BASE.but(kv_lens=[300, 7, 129, 5], q_lens=7, tree_width=7)
TREES = {
    "7": DRAFTS,
    "64": DRAFTS.but(q_lens=64, tree_width=64, heads=(4, 1)),
    "ragged": DRAFTS.but(q_lens=[7, 1, 0, 3], padding=17, sinks=torch.float32),
    "narrower-than-the-step": DRAFTS.but(tree_width=3),
    "wider-than-the-step": DRAFTS.but(tree_width=200),
    "no-columns": DRAFTS.but(tree_width=0),
    "strided": DRAFTS.but(views={"tree_mask": STRIDED}),
    "with-ranges": DRAFTS.but(key_ranges=masks.scattered),
    "shard": DRAFTS.but(shard=Shard(1, 3, 2)),
    "fp8": DRAFTS.but(size=128, fp8="per-head"),
    "split": DRAFTS.but(kv_lens=[4099, 7, 1027, 5]),
}
PROMPT_TREES = {
    "beside-a-prompt": DRAFTS.but(q_lens=[290, 7, 1, 4]),
    "in-a-prompt": DRAFTS.but(q_lens=[290, 7, 1, 4], tree_width=290),
    "noncausal": DRAFTS.but(causal=False),
}


def cases(decode: bool) -> Iterator[Case]:
    fit = batches.as_decode if decode else Recipe.but
    ranges = {name: fit(recipe) for name, recipe in RANGES.items()} | {"drafts": SCATTERED.but(q_lens=5)}
    trees = TREES if decode else TREES | PROMPT_TREES
    for group, table in {"ranges": ranges if decode else ranges | PROMPT_RANGES, "tree": trees}.items():
        for name, recipe in table.items():
            yield Case(f"{group}/{name}", [recipe], clauses.values)
    yield Case("capture/masks", [TREES["with-ranges"].but(varied=True)] * 4, clauses.capture)
    yield Case(
        "batch-invariance/ranges",
        batches.cuts(CHUNKS.but(kv_lens=[700], q_lens=[90]), decode),
        invariance.same_in_any_cut,
    )
    for name in () if decode else ("chunk", "spans", "spans_window", "spans_past_window"):
        yield Case(f"golden/ranges-{name.replace('_', '-')}", [functools.partial(golden.ranges, name)], clauses.values)
    for name in ("plain", "window"):
        yield Case(f"golden/tree-{name}", [functools.partial(golden.tree, name)], clauses.values)
