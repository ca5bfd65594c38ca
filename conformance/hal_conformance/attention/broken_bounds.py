"""Cases in which the caller breaks a bound, such as a page outside the cache, for every operation on a batch.

Each batch has five sequences, with valid ones between the broken ones. Unused cache cells hold a finite number, so that
a kernel that reads the wrong page does not produce the required NaN by luck.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hal import Shard
from hal_conformance.attention import stale_lengths
from hal_conformance.attention.paging import BadPage, Paged, Unpaged
from hal_conformance.attention.recipe import Sequences
from hal_conformance.harness import clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.views import View, changed, stated

KEYS = [150, 37, 70, 200, 90]
INT32_MAX = 2**31 - 1
BAD_PAGES = (BadPage(0, -1, -1), BadPage(2, 0, "past the end"), BadPage(3, 100, INT32_MAX))
INEXACT_CAPTURE = functools.partial(clauses.capture, exact=False)


def sound(base: Sequences, queries: int, decode: bool) -> Sequences:
    """Return the valid batch that the cases then break. A sequence in it has up to `queries` queries."""
    q_lens = [queries, 1, 2, queries, 2]
    return base.but(kv_lens=KEYS, q_lens=q_lens, padding=5 * queries - sum(q_lens) if decode else 2, unused=0.5)


def cases(base: Sequences, decode: bool, variants: Mapping[str, Mapping[str, Any]]) -> Iterator[Case]:
    """Yield every case on `base`, which comes from `sound`, and the main ones again for each of the `variants`."""
    for name, recipe in (_pages(base) | _lengths(base) | _queries(base, decode)).items():
        yield Case(f"broken/{name}", [recipe], clauses.values)
    yield from _replays(base, decode, "broken/")
    yield from _stale(base, "stale/")
    yield Case("stale/host-length-beyond-the-table", [base], stale_lengths.refuses_long_sequences)
    yield Case("stale/host-length-beyond-the-cache", [base.but(paging=Unpaged())], stale_lengths.refuses_long_sequences)
    graph_limits = functools.partial(stale_lengths.refuses_updates_beyond_a_graph, decode=decode)
    yield Case("stale/update-beyond-a-graph", [base.but(q_lens=[2] * 5, padding=0)], graph_limits)
    yield Case("stale/result-of-a-capture", [base], stale_lengths.result_of_a_capture)
    for variant, fields in variants.items():
        other = base.but(**fields)
        table = _pages(other) | _lengths(other)
        for name in ("pages", "pages-long", "beyond-the-table", "above-max-kv-len"):
            yield Case(f"broken/{name}-{variant}", [table[name]], clauses.values)


def main_cases(base: Sequences, prefix: str, decode: bool = False) -> Iterator[Case]:
    """Yield one case for each way to break a bound."""
    table = _pages(base) | _lengths(base) | _queries(base, decode)
    names = "pages", "pages-long", "pages-int64", "table-rows", "beyond-the-table", "above-max-kv-len"
    for name in (*names, "unpaged-starts", "queries-past-the-end", "q-starts-descend"):
        yield Case(f"{prefix}{name}", [table[name]], clauses.values)


def unsharded_cases(base: Sequences) -> Iterator[Case]:
    """Yield the cases of `cases` for an operation that takes no shard."""
    return (case for case in cases(base, False, {}) if not case.name.endswith("-shard"))


def fused_cases(base: Sequences, decode: bool) -> Iterator[Case]:
    """Yield the cases that reach a kernel that reads its lengths on the host, and a few that reach only others."""
    yield from main_cases(base, "fused/broken-", decode)
    yield from _replays(base, decode, "fused/broken-")
    yield from _stale(base, "fused/stale-")


def _paged(base: Sequences, keys: int | None = None, **fields: Any) -> Paged:
    """Return the paging of `base` with those fields, and with a table that reaches `keys` keys or a few more."""
    assert isinstance(base.paging, Paged)
    return dataclasses.replace(base.paging, width=keys and -(-keys // base.paging.size), **fields)


def _q_lens(base: Sequences) -> list[int]:
    assert not isinstance(base.q_lens, int)
    return list(base.q_lens)


def _pages(base: Sequences) -> dict[str, Sequences]:
    """Return batches with pages or rows of the table that do not exist."""
    bad = base.but(paging=_paged(base, bad=BAD_PAGES))
    beyond_int32 = (BadPage(0, 20, "plus 2^32"), BadPage(2, -1, -(2**32)), BadPage(3, 0, 2**62))
    long = (BadPage(0, 1700, -1), BadPage(3, -1, -(2**31)), BadPage(4, 0, "past the end"))
    # the table has 8 rows, and the empty sequence 1 needs none
    rows = changed({0: -1, 1: INT32_MAX, 2: 8, 3: INT32_MAX})
    return {
        "pages": bad,
        "pages-no-hints": bad.but(hints="none", lse=False),
        "pages-one-query": bad.but(q_lens=1, padding=0),
        "pages-batch-invariant": bad.but(batch_invariant=True),
        "pages-among-nan": bad.but(unused=torch.nan),
        **{f"pages-of-{size}": base.but(paging=Paged(size, bad=BAD_PAGES)) for size in (1, 16, 64)},
        "pages-int64": base.but(paging=_paged(base, bad=beyond_int32), indices=torch.int64),
        "pages-long": base.but(kv_lens=[3000, 37, 1500, 1100, 700], paging=_paged(base, bad=long)),
        "pages-shard": bad.but(kv_lens=[2 * keys for keys in KEYS], shard=Shard(1, 2, 3)),
        "table-rows": base.but(
            kv_lens=[150, 0, 70, 200, 90], paging=_paged(base, table_rows=True), views={"batch.table_rows": rows}
        ),
    }


def _lengths(base: Sequences) -> dict[str, Sequences]:
    """Return batches whose keys exceed `max_kv_len`, the table's capacity or the ends of an unpaged cache."""
    base = base.but(hints="none")
    narrow = base.but(kv_lens=[257, 256, INT32_MAX, 200, 300], paging=_paged(base, 256))
    unpaged = base.but(paging=Unpaged())
    return {
        "beyond-the-table": narrow,
        "beyond-the-table-one-query": narrow.but(q_lens=1, padding=0, lse=False),
        "beyond-the-table-within-the-maximum": narrow.but(kv_lens=[257, 256, 300, 200, 90], max_kv_len=300),
        "beyond-the-table-int64": narrow.but(kv_lens=[2**32 + 5, 37, 2**31, 200, 2**62], indices=torch.int64),
        "beyond-the-table-long": narrow.but(kv_lens=[2049, 2048, 70, 5000, 900], paging=_paged(base, 2048)),
        "beyond-the-table-shard": narrow.but(kv_lens=[516, 515, INT32_MAX, -9, 90], shard=Shard(1, 2, 3)),
        "above-max-kv-len": base.but(kv_lens=[91, 37, 70, 200, 90], max_kv_len=90),
        "above-max-kv-len-long": base.but(kv_lens=[3000, 37, 600, 601, 90], max_kv_len=600),
        "above-max-kv-len-shard": base.but(max_kv_len=90, shard=Shard(1, 2, 3)),
        "above-max-kv-len-of-0": base.but(kv_lens=[150, 0, 1, 200, 0], max_kv_len=0),
        "no-table": base.but(kv_lens=[150, 0, 1, 200, 0], paging=_paged(base, 0)),
        "unpaged-end": base.but(kv_lens=[90, 37, 70, 96, 97], paging=Unpaged(longest=96)),
        "unpaged-end-shard": base.but(kv_lens=[60, 37, 1, 66, 500], paging=Unpaged(longest=33), shard=Shard(1, 2)),
        "unpaged-starts": unpaged.but(views={"batch.kv_starts": changed({0: -1, 2: INT32_MAX, 3: -(2**31)})}),
        "unpaged-starts-int64": unpaged.but(
            indices=torch.int64, views={"batch.kv_starts": changed({0: 2**32, 2: -(2**32), 3: 2**63 - 1})}
        ),
    }


def _queries(base: Sequences, decode: bool) -> dict[str, Sequences]:
    """Return batches with too many queries, or with `q_starts` out of order."""
    base = base.but(hints="none")
    q_lens = _q_lens(base)
    tokens = sum(q_lens) + base.padding

    def starts(values: dict[int, int], **fields: Any) -> Sequences:
        return base.but(views={"batch.q_starts": changed(values)}, **fields)

    table = {
        "above-max-q-len": base.but(max_q_len=2),
        "above-max-q-len-of-1": base.but(max_q_len=1),
        "far-above-max-q-len": base.but(q_lens=[1, 2, 70, 1, 2], padding=274 if decode else 2, max_q_len=2),
        "queries-past-the-end": starts({5: tokens + 1}),
        "queries-far-past-the-end": starts({4: tokens + 500, 5: INT32_MAX}),
        "queries-past-the-end-int64": starts({5: 2**32 + sum(q_lens)}, indices=torch.int64),
        "q-starts-descend": starts({2: q_lens[0] - 1}),
        "q-starts-descend-at-the-end": starts({5: 0}),
        "q-starts-from-1": starts({0: 1}),
        "q-starts-from-below-0": starts({0: -(2**31)}),
    }
    if decode:
        table["above-the-decode-s-share"] = base.but(q_lens=[3, 1, 1, 3, 2], padding=0)
        table["far-above-the-decode-s-share"] = base.but(q_lens=[1, 0, 0, 4, 0], padding=0)
    return table


def _replays(base: Sequences, decode: bool, prefix: str) -> Iterator[Case]:
    """Yield cases that capture a valid batch, replay broken ones, then replay the valid one, which must have no NaN."""
    room = {"keys": 256, "pages": 1300 // _paged(base).size + 7}
    base = base.but(paging=_paged(base, **room))
    bad_pages = base.but(paging=_paged(base, **room, bad=BAD_PAGES))
    yield Case(f"{prefix}replay-pages", [base, bad_pages, base, base], INEXACT_CAPTURE)

    base = base.but(hints="none")
    queries = _queries(base, decode)
    broken = [base.but(kv_lens=[257, 256, INT32_MAX, 200, 90]), queries["queries-past-the-end"]]
    yield Case(f"{prefix}replay-lengths", [base, *broken, queries["q-starts-descend"], base, base], INEXACT_CAPTURE)

    even = base.but(q_lens=[2] * 5, padding=0, max_q_len=2, max_kv_len=200)
    broken = [even.but(kv_lens=[201, 37, 256, 200, 90]), even.but(q_lens=[3, 1, 1, 3, 2])]
    yield Case(f"{prefix}replay-maxima", [even, *broken, even, even], INEXACT_CAPTURE)
    if decode:
        even = even.but(max_q_len=None)
        yield Case(f"{prefix}replay-queries", [even, even.but(q_lens=[3, 1, 1, 3, 2]), even, even], INEXACT_CAPTURE)


def _stale(base: Sequences, prefix: str) -> Iterator[Case]:
    """Yield cases that write to a batch's device tensors, so that its lists on the host go stale.

    Only the last sequence changes, since a kernel that plans on the host may have to give NaN for all sequences after a
    stale one.
    """
    paged = base.but(paging=_paged(base, 3072, pages=3600 // _paged(base).size + 7))
    unpaged, q_lens = base.but(paging=Unpaged()), _q_lens(base)
    moved: dict[str, View] = {"batch.kv_starts": changed({4: 3})}
    fewer = paged.but(q_lens=[*q_lens[:-1], 1], padding=base.padding + 1)
    writes: dict[str, tuple[Sequences, Sequences, dict[str, object]]] = {
        "kv-lens-grow": (paged, paged.but(kv_lens=[*KEYS[:-1], 3000]), {"batch.host_kv_lens": KEYS}),
        "kv-lens-grow-by-1": (paged, paged.but(kv_lens=[*KEYS[:-1], 91]), {"batch.host_kv_lens": KEYS}),
        "kv-lens-shrink": (paged, paged.but(kv_lens=[*KEYS[:-1], 20]), {"batch.host_kv_lens": KEYS}),
        "q-starts-grow": (fewer, paged, {"batch.host_q_lens": fewer.q_lens}),
        "q-starts-shrink": (paged, fewer, {"batch.host_q_lens": q_lens}),
        "kv-starts": (unpaged, unpaged.but(views=moved), {}),
    }
    for name, (before, after, old_list) in writes.items():
        noticed = [before, after.but(hints="none")]
        unnoticed = after.but(views={**after.views, **{part: stated(old) for part, old in old_list.items()}})
        yield Case(f"{prefix}{name}", noticed, stale_lengths.written)
        yield Case(f"{prefix}{name}-uncounted", [before, unnoticed], stale_lengths.written_uncounted)
        if name == "kv-lens-grow":
            yield Case(f"{prefix}{name}-in-inference-mode", noticed, stale_lengths.written_in_inference_mode)
            yield Case(
                f"{prefix}{name}-before-a-replay", noticed, functools.partial(stale_lengths.written, replay=True)
            )
