"""Cases in the few shapes that a vendor's fused kernels accept, such as Ascend's. They run on every backend.

- `fused/`: 16-bit heads of a real model's sizes, caches in separate tensors, and lengths on the host. Most other cases
  use shapes that such kernels decline.
- `known/`: faults of the plain-torch fallbacks that ship beside such kernels.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hal import Shard
from hal_conformance.attention import batches, broken_bounds, recipe
from hal_conformance.attention.known_faults import unused_cells
from hal_conformance.attention.paging import Paged, Placement, Unpaged
from hal_conformance.attention.patterns import Tokens, counting, every_int8, tally
from hal_conformance.chunked_kda import cases as chunked
from hal_conformance.harness import clauses
from hal_conformance.harness.caches import FP8
from hal_conformance.harness.case import Builder, Case
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.views import padded, swapped
from hal_conformance.harness.workspace import within
from hal_conformance.indexer import patterns as indexer_patterns
from hal_conformance.indexer import recipe as indexer
from hal_conformance.mla import picks
from hal_conformance.mla import recipe as mla
from hal_conformance.mla.layers import Quantized
from hal_conformance.recurrent_kda import cases as kda
from hal_conformance.state_slots.cases import PROMPTS
from hal_conformance.write_latent import cases as writes
from hal_conformance.write_latent.recipe import Recipe as WriteRecipe

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
PAGES = Paged(128)
PAGE_STRIDE = padded(0, 0, step=2, axis=0)  # as where each page holds its keys and then its values
REPLAYED_LENGTHS = [[16, 16, 16], [257, 1, 0], [0, 0, 0], [129, 500, 3], [500, 500, 200]]
INEXACT_CAPTURE = functools.partial(clauses.capture, exact=False)


@dataclasses.dataclass(frozen=True)
class SharedPrefix(Paged):
    """Every sequence is a prefix of the first, so the batch refers to more pages than the cache has."""

    def place(self, rng: np.random.Generator, seen: Sequence[Any], room: Sequence[int]) -> Placement:
        shape, [slots], indices = super().place(rng, seen[:1], room[:1])
        row = indices["page_table"]
        assert row is not None
        return Placement(shape, [slots[: len(keys)] for keys in seen], {"page_table": row.repeat(len(seen), 1)})


@dataclasses.dataclass(frozen=True)
class Repeating(Paged):
    """The cache has three pages, and each sequence's table cycles through them."""

    def place(self, rng: np.random.Generator, seen: Sequence[Any], room: Sequence[int]) -> Placement:
        table = (torch.arange(len(seen))[:, None] + torch.arange(-(-max(room) // self.size))) % 3
        cells = (table[..., None] * self.size + torch.arange(self.size)).flatten(1)
        slots = [own[keys.start : keys.stop] for own, keys in zip(cells, seen, strict=True)]
        return Placement((3, self.size), slots, {"page_table": table})


@dataclasses.dataclass(frozen=True)
class Slabs(Unpaged):
    """An unpaged cache cut into equal slabs. Each sequence starts at a random one, or with `shared` at the first."""

    shared: bool = False

    def place(self, rng: np.random.Generator, seen: Sequence[Any], room: Sequence[int]) -> Placement:
        starts = torch.from_numpy(rng.permutation(len(seen)) * max(room) * (not self.shared))
        slots = [start + torch.arange(keys.start, keys.stop) for start, keys in zip(starts, seen, strict=True)]
        return Placement((len(seen) * max(room),), slots, {"page_table": None, "kv_starts": starts})


def large_products(tokens: Tokens) -> None:
    """Make q . k about 90000, which overflows fp16. The scaled scores still differ by only a few units."""
    tokens.q[..., 0] = tokens.k[..., 0] = 300


def huge_reset(tensors: Tensors) -> None:
    """Let one token wipe the state, with a gate so large that a running sum in fp32 loses the later ones."""
    tensors["raw_g"].fill_(0)[3] = 1e9


def slow_decay(tensors: Tensors) -> None:
    """Let a state of ones only decay, by less than half a step of bf16 in each 64 tokens."""
    for name, value in {"state": 1, "v": 0, "raw_beta": -30, "raw_g": -10.4375, "A_log": 0, "dt_bias": 0}.items():
        tensors[name].fill_(value)
    for name in "qk":
        tensors[name].zero_()[..., 0] = 1


def _one_page(*parts: str) -> dict[str, Any]:
    """Return the recipe fields for a cache of a single page, which holds the one sequence."""
    views = {**dict.fromkeys(parts, lambda pages: pages[1:2].clone()), "batch.page_table": torch.zeros_like}
    return {"kv_lens": [11], "q_lens": [3], "paging": Paged(16, pages=3), "views": views}


def _unpaged(base: batches.Kind) -> dict[str, batches.Kind]:
    scattered = base.but(kv_lens=[150, 0, 37, 129, 20], q_lens=[9, 1, 2, 1, 0], padding=2, paging=Slabs())
    return {
        "fused/unpaged": base.but(paging=Unpaged()),
        "fused/unpaged-out-of-order": scattered,
        "fused/unpaged-overlapping": base.but(paging=Slabs(shared=True)),
        "fused/unpaged-shard": base.but(q_lens=1, kv_lens=[60, 1, 67], paging=Unpaged(), shard=Shard(1, 2)),
        "fused/unpaged-no-keys": scattered.but(kv_lens=[0, 0, 0, 0, 20], q_lens=[1, 1, 1, 1, 0]),
    }


def _unpaged_replays(base: batches.Kind) -> Iterator[Case]:
    """Yield a graph case in which the sequences' positions and order in the cache change between replays."""
    base = base.but(kv_lens=[150, 0, 37, 129], q_lens=[2, 1, 0, 2], padding=3, paging=Slabs(), varied=True)
    yield Case("fused/unpaged-replay", [base] * 4, INEXACT_CAPTURE)


ATTENTION = recipe.Recipe([300, 37, 129], [40, 1, 5], heads=(8, 2), size=128, paging=PAGES)
REPEATING = ATTENTION.but(kv_lens=[40, 150, 0, 97], q_lens=[2, 70, 1, 1], paging=Repeating(16))
ATTENTIONS = {
    "known/fp16-products": ATTENTION.but(dtype=FP16, pattern=large_products),
    "known/bf16-products": ATTENTION.but(scale=4.0),
    "known/one-page": ATTENTION.but(**_one_page("cache.k", "cache.v")),
    **{f"fused/page-{size}": ATTENTION.but(paging=Paged(size)) for size in (32, 64, 128, 1024)},
    "fused/one-head-each": ATTENTION.but(heads=(2, 2)),
    "fused/heads-of-256": ATTENTION.but(size=256, kv_lens=[300, 37, 3]),
    "fused/page-stride": ATTENTION.but(views=dict.fromkeys(["cache.k", "cache.v"], PAGE_STRIDE)),
    "fused/window": ATTENTION.but(window=8, pattern=tally, unused=0.0),
    "fused/noncausal": ATTENTION.but(causal=False),
    "fused/noncausal-window": ATTENTION.but(causal=False, window=8, pattern=tally, unused=0.0),
    "fused/sinks": ATTENTION.but(kv_lens=[300, 0, 2], sinks=FP32, window=128),
    "fused/sinks-bf16": ATTENTION.but(kv_lens=[300, 0, 2], sinks=BF16, lse=False),
    "fused/sinks-bf16-window": ATTENTION.but(size=64, sinks=BF16, window=128, lse=False),
    "fused/sinks-bf16-repeated-pages": REPEATING.but(sinks=BF16, lse=False),
    "fused/shared-prefix": ATTENTION.but(kv_lens=[300, 290, 0, 260], q_lens=[4, 1, 1, 5], paging=SharedPrefix(128)),
    "fused/repeated-pages": REPEATING.but(sinks=FP32),
    "fused/repeated-pages-window": REPEATING.but(window=55),
    "fused/repeated-pages-noncausal": REPEATING.but(causal=False),
    "fused/repeated-pages-noncausal-window": REPEATING.but(causal=False, window=9),
    **_unpaged(ATTENTION),
    "fused/unpaged-window": ATTENTION.but(paging=Slabs(), window=8, sinks=FP32),
    "fused/unpaged-192-128": ATTENTION.but(paging=Unpaged(), size=192, value_size=128),
    "fused/unpaged-head-major": ATTENTION.but(
        paging=Slabs(), views=dict.fromkeys(["cache.k", "cache.v"], swapped(0, 1))
    ),
}
INT8 = ATTENTION.but(int8="float")
ONE_QUERY = INT8.but(kv_lens=[300, 0, 129], q_lens=1)  # and no `q_starts`
INT8S = {
    "fused/int8": INT8,
    "fused/int8-one-query": ONE_QUERY.but(lse=False),
    "fused/int8-one-query-lse": ONE_QUERY.but(pattern=every_int8, sinks=BF16),
    "fused/int8-one-query-fp16": ONE_QUERY.but(dtype=FP16, size=64, paging=Paged(32)),
    "fused/int8-one-query-per-head": ONE_QUERY.but(int8="per-head", paging=Paged(128, table_rows=True)),
    "fused/int8-one-query-page-stride": ONE_QUERY.but(views=dict.fromkeys(["cache.k", "cache.v"], PAGE_STRIDE)),
    "fused/int8-one-query-repeated-pages": ONE_QUERY.but(int8="tensor", paging=Repeating(32)),
    "fused/int8-one-query-shard": ONE_QUERY.but(shard=Shard(1, 2, 3)),
    "fused/int8-sinks": INT8.but(kv_lens=[30, 0, 2], sinks=FP32, padding=2),
    "fused/int8-noncausal": INT8.but(causal=False),
    "fused/int8-unpaged": INT8.but(paging=Slabs()),
}
CAPPED = ATTENTION.but(q_lens=1, heads=(4, 2), size=64, softcap=4.0, paging=Paged(128, garbage=True))
CAPPEDS = {
    "fused/softcap": CAPPED.but(lse=False),
    "fused/softcap-drafts": CAPPED.but(kv_lens=[180, 0, 2], q_lens=3, window=50, sinks=FP32),
    "fused/softcap-bad-pages": CAPPED.but(kv_lens=broken_bounds.KEYS, paging=Paged(128, bad=broken_bounds.BAD_PAGES)),
}

MLA = mla.Recipe([300, 37, 129], [9, 1, 2], heads=2, packed=False, paging=PAGES, k=77, **mla.REAL)
MLAS = {
    "known/fp16-products": MLA.but(dtype=FP16, pattern=large_products),
    "known/bf16-products": MLA.but(scale=4.0),
    "known/one-page": MLA.but(**_one_page("cache.latent", "cache.rope")),
    **{f"fused/heads-{heads}": MLA.but(heads=heads, lse=False) for heads in (12, 16)},
    "fused/page-16": MLA.but(paging=Paged(16, table_rows=True, garbage=True), indices=torch.int64),
    "fused/page-stride": MLA.but(views=dict.fromkeys(["cache.latent", "cache.rope"], PAGE_STRIDE)),
    "fused/no-keys": MLA.but(kv_lens=[130, 0, 1], pattern=tally),
    "fused/no-keys-at-all": MLA.but(kv_lens=[0, 0, 0]),
    "fused/noncausal": MLA.but(causal=False),
    "fused/shard": MLA.but(q_lens=1, kv_lens=[300, 1, 129], shard=Shard(1, 2, 3)),
    "fused/strided": MLA.but(views={"out.0": swapped(0, 1), "out": swapped(0, 1)}),
    "fused/repeated-pages": MLA.but(kv_lens=[40, 150, 97], paging=Repeating(16)),
    **_unpaged(MLA),
}
ASSORTED = [picks.holes, picks.outside, picks.only_last, picks.stated()]
INT8_ROWS = MLA.but(fp8="fp32", int8=True, packed=True)
OWN_MLAS = {
    "mla_prefill": {
        "fused/padding": MLA.but(q_lens=[9, 0, 2], padding=3),
        "fused/fp16": MLA.but(dtype=FP16, coarse=False),
        "fused/heads-of-64": MLA.but(sizes=(128, 32), head_sizes=(32, 64)),
        "fused/heads-of-256": MLA.but(head_sizes=(192, 256)),
        "fused/int8": INT8_ROWS,
        "fused/no-rope": MLA.but(sizes=(128, 0)),
    },
    "mla_decode": {
        "fused/heads-12-one-query": MLA.but(heads=12, q_lens=1, kv_lens=[300, 0, 129]),
        "fused/heads-12-repeated-pages": MLA.but(heads=12, q_lens=1, kv_lens=[40, 150, 97], paging=Repeating(16)),
        "fused/drafts": MLA.but(q_lens=4, kv_lens=[300, 3, 129], pattern=counting),
        "fused/padding": MLA.but(q_lens=[2, 0, 1], padding=3),
    },
    "sparse_mla": {
        "fused/holes": MLA.but(picks=ASSORTED, q_lens=[5, 0, 4], padding=3),
        "fused/repeats": MLA.but(picks=[picks.repeats]),
        "fused/beyond-int32": MLA.but(picks=[picks.beyond_int32], indices=torch.int64),
        "fused/sinks": MLA.but(picks=ASSORTED, sinks=FP32),
        "fused/int8": INT8_ROWS.but(picks=ASSORTED, q_lens=[5, 0, 4], padding=3, heads=12),
        "fused/int8-repeats": INT8_ROWS.but(picks=[picks.repeats]),
        "fused/fp8-scales-last": INT8_ROWS.but(int8=False, scales_last=True),
        "fused/fp8-scales-first": INT8_ROWS.but(int8=False),
        "fused/k-2048": MLA.but(kv_lens=[2500, 300], q_lens=1, heads=16, k=2048),
    },
}
ROUNDS = MLA.but(op="mla_prefill", kv_lens=[500, 0, 40, 200, 3], q_lens=[9, 1, 40, 0, 5], padding=2)
SMALL_WORKSPACE = 2 << 20  # holds about 150 expanded keys

INDEXER = indexer.Recipe([300, 37, 129], [5, 1, 2], dtypes=(BF16, BF16), paging=PAGES, k=40, stable=False)
INDEXERS = {
    **{name.removeprefix("fused/"): base for name, base in _unpaged(INDEXER).items()},
    "plain": INDEXER,
    "ties-in-order": INDEXER.but(pattern=indexer_patterns.tied, order="index"),
    "below-zero": INDEXER.but(pattern=indexer_patterns.below_zero),
    "short-rows": INDEXER.but(kv_lens=[3, 0, 41], q_lens=[6, 1, 0], padding=2, order="index"),
    "page-16": INDEXER.but(paging=Paged(16, table_rows=True, garbage=True), indices=torch.int64, hints="none"),
    "maximum": INDEXER.but(max_kv_len=300, hints="none"),
    "shard": INDEXER.but(q_lens=1, shard=Shard(1, 2, 3), order="index"),
    "strided": INDEXER.but(views={"q": swapped(0, 1), "weights": padded(1, 2), "out": padded(3, 0)}),
    "model": INDEXER.but(kv_lens=[2500, 2047], q_lens=2, heads=64, k=2048),
    "stable-all-keys": INDEXER.but(k=300, max_kv_len=300, stable=True, order="index", padding=1),
    "fp8": INDEXER.but(dtypes=(FP8, FP8)),
    "fp8-model": INDEXER.but(kv_lens=[2500, 2047], q_lens=2, heads=64, k=2048, dtypes=(FP8, FP8), order="index"),
    "fp8-page-stride": INDEXER.but(dtypes=(FP8, FP8), views=dict.fromkeys(["cache.keys", "cache.scales"], PAGE_STRIDE)),
}

NO_ROPE = WriteRecipe({"latent": 128, "rope": 0})

KDA_SIZES: dict[str, Any] = {"sizes": (128, 128), "dtype": BF16}
KDA = kda.PLAIN.but(**KDA_SIZES, dtypes={"state": BF16}, pool=11)
DRAFT = KDA.but(lengths=[2, 1, 0, 2], steps=2, bounds=True, padding=1)
TWO_DRAFTS = DRAFT.but(lengths=[3, 1, 0, 2, 3], steps=3, pool=17, heads=3)
GDN = kda.GDN.but(**KDA_SIZES)
KDAS = {
    "plain": KDA,
    "softplus": KDA.but(lower_bound=None, bias=False, heads=3, fused=True),
    "null-slots": KDA.but(lengths=[1] * 5, slots=[3, -1, 6, 11, 0]),
    "with-bounds": KDA.but(lengths=[1, 0, 1], steps=1, bounds=True, padding=2),
    "one-token-after-drafts": KDA.but(steps=3, accepted=[3, 1, 2]),
    "one-draft": DRAFT,
    "one-draft-null-slots": DRAFT.but(slots=[4, 0, 0, 3, 5, 6, 7, 7], accepted=[1, 1, 2, 2]),
    "one-draft-extreme-gates": DRAFT.but(pattern=kda.extreme_gates, heads=3),
    "one-draft-near-the-epsilon": DRAFT.but(pattern=kda.near_the_epsilon),
    "two-drafts": TWO_DRAFTS,
    "two-drafts-spikes": TWO_DRAFTS.but(pattern=kda.spikes),
    "near-the-epsilon": KDA.but(pattern=kda.near_the_epsilon),
    "extreme-gates": KDA.but(pattern=kda.extreme_gates),
    "extreme-softplus": KDA.but(pattern=kda.extreme_gates, lower_bound=None, dtypes={}),
    "halving": KDA.but(pattern=kda.halving, lower_bound=None),
    "low-bound": KDA.but(lower_bound=-8.0),
    "gdn": GDN.but(lengths=[1] * 3, steps=None, bounds=False, slots=[3, 0, 1], lower_bound=-5.0),
    "gdn-drafts": GDN.but(lengths=[2, 0, 1], steps=2, padding=1),
    "values-of-256": TWO_DRAFTS.but(sizes=(128, 256), dtypes={}),
    # Every edge of the slots and the bounds, in the sizes that such a kernel takes.
    **{
        name.replace("/", "-"): base.but(**KDA_SIZES)
        for name, base in kda.TABLE.items()
        if name.startswith(("known/", "rollback/", "slots/", "bounds/", "length/"))
    },
}
# In one chunk and with a bf16 state, as some chips' kernels carry no state in fp32.
SHORT_GDN = chunked.GDN.but(**KDA_SIZES, lengths=[5, 2], heads=1, group=1, dtypes={"state": BF16})
LONG_GDN = SHORT_GDN.but(lengths=[70, 3], dtypes={})
EDGES = "slots/null", "slots/past-the-end", "length/empty-sequences", "bounds/late-start", "bounds/descending"
GDN_PROMPTS = {
    "grouped": SHORT_GDN.but(heads=4, group=2, fused=True, padding=2, initial=[0, 1], slots=[2, 1]),
    "one-reset": SHORT_GDN.but(lengths=[20], pattern=huge_reset),
    "strong-decay": SHORT_GDN.but(lengths=[60], slowness=-8.0),
    "one-key": SHORT_GDN.but(lengths=[60], pattern=kda.one_slow_key),
    "fp32-state": LONG_GDN,
    "slow-decay": LONG_GDN.but(lengths=[1600], pattern=slow_decay),
    **{name.replace("/", "-"): SHORT_GDN.but(**PROMPTS[name]) for name in EDGES},
}


def _writes(base: WriteRecipe) -> dict[str, Builder]:
    return {
        "padding": base.but(slots=[-1, 79, 80, 0, -2, 2**32 + 5], spare_rows=2),
        "only-padding": base.but(slots=[-1] * 4, indices=torch.int32),
        "unpaged": base.but(pages=(77,)),
    }


def _values(table: Mapping[str, Builder], group: str = "") -> Iterator[Case]:
    for name, builder in table.items():
        yield Case(group + name, [builder], clauses.values)


def _replays(base: batches.Kind, decode: bool) -> Iterator[Case]:
    """Yield graph cases in which a kernel that reads its lengths on the host must pick up new ones, even all zero."""
    base = base.but(paging=Paged(128, width=4, pages=12), pattern=tally)
    replays = [base.but(kv_lens=kv_lens, q_lens=1) for kv_lens in REPLAYED_LENGTHS]
    yield Case("fused/replay", replays, clauses.capture)
    yield Case("fused/replay-in-a-recording", replays[:-1], clauses.graph_replay)
    queries = [[1, 1, 1], [0, 4, 0], [4, 4, 4], [2, 0, 3], [1, 1, 1]] if decode else [[1, 1, 1], [0, 12, 0], [7, 1, 2]]
    regrouped = [
        base.but(kv_lens=kv_lens, q_lens=q_lens, padding=12 - sum(q_lens))
        for kv_lens, q_lens in zip(REPLAYED_LENGTHS, queries, strict=False)
    ]
    yield Case("fused/replay-with-padding", [*regrouped, replays[-1]], INEXACT_CAPTURE)


def _broken(base: recipe.Sequences, decode: bool = False) -> Iterator[Case]:
    return broken_bounds.fused_cases(broken_bounds.sound(base, 3 if decode else 9, decode), decode)


def _attention(decode: bool) -> Iterator[Case]:
    fit = batches.as_decode if decode else recipe.Recipe.but
    yield from _values({name: fit(base) for name, base in ATTENTIONS.items() if base.causal or not decode})
    yield from _replays(ATTENTION.but(window=200, sinks=FP32), decode)
    yield from _unpaged_replays(ATTENTION.but(window=50))
    yield from _broken(ATTENTION.but(decode=decode), decode)
    yield from _values({name: base for name, base in INT8S.items() if not decode or base.q_lens == 1})
    drafts = INT8.but(kv_lens=[3000, 0, 1900], q_lens=2, heads=(8, 8))
    yield Case("fused/int8-rounds", [drafts], within(SMALL_WORKSPACE))
    yield Case("fused/int8-bounded-memory", [drafts.but(kv_lens=[8000, 0, 5])], clauses.bounded_memory)
    for name, base in {"": ONE_QUERY, "-per-head": ONE_QUERY.but(int8="per-head"), "-drafts": drafts}.items():
        replays = [base.but(kv_lens=keys, paging=Paged(128, width=4, pages=12)) for keys in REPLAYED_LENGTHS]
        yield Case(f"fused/int8-replay{name}", replays, INEXACT_CAPTURE)
    if decode:
        yield from _values(CAPPEDS)
        capped = CAPPED.but(window=200, paging=Paged(128, width=4, pages=12))
        yield Case("fused/softcap-replay", [capped.but(kv_lens=keys) for keys in REPLAYED_LENGTHS], INEXACT_CAPTURE)
        yield Case("fused/softcap-bounded-memory", [CAPPED.but(kv_lens=[1000] * 6)], clauses.bounded_memory)


def _mla(op: str) -> Iterator[Case]:
    def fit(base: mla.Recipe) -> mla.Recipe:
        lse = base.lse and op != "sparse_mla"  # the vendor's sparse kernel returns no LSE
        views = {part: view for part, view in base.views.items() if part != ("out" if lse else "out.0")}
        return base.but(op=op, lse=lse, views=views)

    shared = batches.as_decode if op == "mla_decode" else mla.Recipe.but
    yield from _values({name: fit(shared(base)) for name, base in MLAS.items() if base.causal or op != "sparse_mla"})
    yield from _values({name: fit(base) for name, base in OWN_MLAS[op].items()})
    yield unused_cells("fused/unused-cells", fit(shared(MLA)))
    yield Case("fused/no-host-sync", [fit(shared(MLA))], clauses.no_host_sync)
    yield from _unpaged_replays(fit(MLA))
    yield from _broken(fit(MLA.but(k=260)), decode=op == "mla_decode")
    if op == "mla_decode":
        twelve = MLA.but(heads=12, q_lens=[1, 0, 1], padding=1, paging=Paged(128, width=4, pages=12, garbage=True))
        for name, base in {"": twelve.but(q_lens=1, padding=0), "-with-padding": twelve}.items():
            yield Case(f"fused/heads-12-replay{name}", [base.but(kv_lens=n) for n in REPLAYED_LENGTHS], INEXACT_CAPTURE)
    if op != "mla_prefill":
        yield from _replays(fit(MLA), decode=op == "mla_decode")
        return
    for case in _replays(fit(MLA), decode=False):  # a replay may split the context differently from an eager call
        if case.clause is not clauses.graph_replay:
            yield Case(case.name, case.builders, within(SMALL_WORKSPACE, INEXACT_CAPTURE))
    rounds = {"": ROUNDS, "-noncausal": ROUNDS.but(causal=False), "-of-a-layer": ROUNDS.but(layer=Quantized)}
    for name, base in rounds.items():
        yield Case(f"fused/rounds{name}", [base], within(SMALL_WORKSPACE))
    yield Case("fused/bounded-memory", [ROUNDS.but(kv_lens=[8000], q_lens=[2])], clauses.bounded_memory)


def _with_replay(table: Mapping[str, Builder], sample: Builder) -> Iterator[Case]:
    yield from _values(table, "fused/")
    yield Case("fused/replay", [sample] * 3, clauses.capture)
    yield Case("fused/no-host-sync", [sample], clauses.no_host_sync)


CASES: Mapping[str, Sequence[Case]] = {
    "chunked_prefill": tuple(_attention(decode=False)),
    "decode": tuple(_attention(decode=True)),
    **{op: tuple(_mla(op)) for op in OWN_MLAS},
    "indexer_topk": (*_with_replay(INDEXERS, INDEXER.but(varied=True)), *_unpaged_replays(INDEXER), *_broken(INDEXER)),
    "write_mla": tuple(_with_replay(_writes(writes.DEEPSEEK) | {"no-rope": NO_ROPE}, writes.DEEPSEEK)),
    "write_indexer": tuple(_with_replay(_writes(writes.INDEXER), writes.INDEXER)),
    "chunked_kda": tuple(_with_replay(GDN_PROMPTS, SHORT_GDN.but(lengths=2))),
    "recurrent_kda": (
        *_with_replay(KDAS, DRAFT),
        Case("fused/replay-plain", [KDA, KDA.but(slots=[0, 0, 0]), KDA.but(slots=[-1, 4, 11])], clauses.capture),
    ),
}
