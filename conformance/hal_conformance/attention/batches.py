"""Batches that every kind of attention is tested on. Each function returns variants of a recipe of that kind."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from hal import Shard
from hal_conformance.attention.paging import BadPage, Paged, Unpaged
from hal_conformance.attention.patterns import by_position, counting, tally
from hal_conformance.attention.recipe import Sequences

Kind = TypeVar("Kind", bound=Sequences)


def as_decode(recipe: Kind) -> Kind:
    """Return the recipe with the same keys and one query per sequence."""
    q_lens = [1] * len(recipe.kv_lens) if "batch.q_starts" in recipe.views else 1
    return recipe.but(q_lens=q_lens, padding=0)


def lengths(base: Kind) -> dict[str, Kind]:
    """Return a batch with a negative length, which counts as 0, and an empty batch. `base` has three sequences."""
    return {
        "negative": base.but(kv_lens=[150, -1000, 70], hints="none"),
        "no-sequences": base.but(kv_lens=[], q_lens=[]),
    }


def shards(base: Kind) -> dict[str, Kind]:
    """Return batches that hold one rank's shard of the keys. `base` has three sequences."""
    base = base.but(shard=Shard(3, 4, 2))
    return {
        "interleave-1": base.but(shard=Shard(1, 2)),
        "interleave-2": base,
        "interleave-3": base.but(shard=Shard(0, 3, 3), pattern=tally),
        "interleave-64": base.but(kv_lens=[330, 64, 70], shard=Shard(1, 3, 64)),
        "one-rank": base.but(shard=Shard(0, 1, 64)),
        "empty-rank": base.but(kv_lens=[5, 0, 6]),
        "noncausal": base.but(causal=False),
        "token-table": base.but(paging=Paged(1, table_rows=True, garbage=True), hints="none"),
        "unpaged": base.but(paging=Unpaged()),
        "unpaged-gaps": base.but(paging=Unpaged(gaps=True), indices=torch.int64, hints="none"),
        "maxima": base.but(hints="maxima"),
        "longer-than-the-table": base.but(kv_lens=[128, 127, 70], paging=Paged(width=2), hints="none"),
        "negative": base.but(kv_lens=[128, 70, -9], paging=Paged(width=2), hints="none"),
        "split": base.but(kv_lens=[9000, 3, 1500], pattern=tally),
    }


def shared_prefixes(base: Kind) -> dict[str, Kind]:
    """Return batches whose sequences share their first pages, and say so in `prefix_lens`."""

    def sharing(members: Sequence[tuple[int, int, int]], page_size: int = 16, **paging: Any) -> Kind:
        """Each member is a group, its shared tokens, and the sequence's own tokens."""
        prefixes = [(group, shared) for group, shared, _ in members]
        lengths = [shared + own for _, shared, own in members]
        return base.but(kv_lens=lengths, q_lens=1, paging=Paged(page_size, prefixes=prefixes, **paging))

    one_group = [(0, 2064, 4 + 37 * b % 150) for b in range(21)]
    two_groups = [(0, 0, 300), *[(1, 256, 9)] * 3, *[(2, 256, 70)] * 5, (1, 256, 200), (0, 0, 5), (2, 256, 4)]
    return {
        "small": sharing([(0, 128, 5), (0, 128, 20)]),
        "one-group": sharing(one_group, garbage=True),
        "two-groups": sharing(two_groups, table_rows=True).but(indices=torch.int64),
        "token-table": sharing([(0, 333, 4 + b) for b in range(6)], 1),
        "drafts": sharing(one_group).but(q_lens=2, pattern=tally),
        "ragged": sharing(two_groups).but(q_lens=[1, 2, 1, 3, 1, 0, 1, 2, 1, 1, 3, 1], padding=25),
        "queries-in-the-prefix": sharing([(0, 256, own) for own in (9, 0, 1, 2, 3)]).but(q_lens=2),
        "long": sharing([(0, 33_024, own) for own in (4, 9000, 70)], 128).but(pattern=tally),
        "300-sequences": sharing([(b // 7, 128, 1 + b % 5) for b in range(300)]),
        "bad-page": sharing(two_groups, bad=[BadPage(2, -1, -1)]).but(hints="none"),
    }


def sharded_drafts(base: Kind) -> dict[str, Kind]:
    """Return sharded batches with draft tokens. A query's causal limit must be found globally, then made local."""
    base = base.but(kv_lens=[14, 13, 2], q_lens=3, pattern=counting)
    return {
        **{f"drafts-rank-{rank}": base.but(shard=Shard(rank, 2)) for rank in range(2)},
        "drafts-across-runs": base.but(kv_lens=[65, 129, 194], shard=Shard(1, 2, 64)),
    }


def neighbours(alone: Kind, queries: int, decode: bool) -> list[Kind]:
    """Return batches for batch invariance: a sequence alone, around short sequences, and around a longer one."""
    [keys] = alone.kv_lens
    alone = alone.but(q_lens=queries, batch_invariant=True)
    others = 62 if keys > 1000 else 2
    short = [queries] * others if decode else list(itertools.islice(itertools.cycle([1, 3, 25]), others))
    return [
        alone,
        alone.but(kv_lens=[keys, *range(30, 30 + others), keys], q_lens=[queries, *short, queries], hints="none"),
        alone.but(kv_lens=[keys, 2 * keys, keys], q_lens=[queries, short[0], queries], hints="maxima"),
    ]


def cuts(prompt: Kind, decode: bool) -> list[Kind]:
    """Return a sequence, and batches in which some of its queries come as chunks, as decodes and with draft tokens."""
    [keys], [queries] = prompt.kv_lens, cast(list[int], prompt.q_lens)
    prompt, first = prompt.but(pattern=by_position, batch_invariant=True), keys - queries
    ends = [keys, first + queries // 2, first + 5]
    chunks = [] if decode else [prompt.but(kv_lens=ends, q_lens=[queries // 3, queries // 4, 1], padding=2)]
    return [prompt, prompt.but(kv_lens=ends, q_lens=1), prompt.but(kv_lens=ends, q_lens=3, hints="none"), *chunks]


def regrouped(base: Kind) -> list[Kind]:
    """Return batches of one layout, whose 100 query rows are divided among the sequences differently in each."""
    return [
        base.but(kv_lens=kv_lens, q_lens=q_lens, padding=100 - sum(q_lens), paging=Paged(width=16, pages=32))
        for q_lens, kv_lens in [([1, 1, 1], [9, 9, 9]), ([0, 100, 0], [0, 250, 5]), ([30, 1, 9], [30, 200, 70])]
    ]
