"""Calls for Hypothesis to draw: small, and free to combine whatever makes a kernel compile few forms."""

import torch
from hypothesis import strategies as st

import hal
from hal_conformance.attention.strategies import LENGTHS, PAGINGS
from hal_conformance.indexer.patterns import gaussian, tied, whole
from hal_conformance.indexer.recipe import Recipe


@st.composite
def shards(draw: st.DrawFn) -> hal.Shard:
    world_size = draw(st.integers(1, 4))
    return hal.Shard(draw(st.integers(0, world_size - 1)), world_size, draw(st.sampled_from([1, 3, 64])))


@st.composite
def recipes(draw: st.DrawFn, base: Recipe) -> Recipe:
    kv_lens = draw(st.lists(LENGTHS, min_size=1, max_size=4))
    ragged = st.lists(st.integers(0, 11) | st.just(1), min_size=len(kv_lens), max_size=len(kv_lens))
    q_lens = draw(st.integers(1, 5) | ragged)
    return base.but(
        kv_lens=kv_lens,
        q_lens=q_lens,
        padding=0 if isinstance(q_lens, int) else draw(st.integers(0, 3)),
        pattern=draw(st.sampled_from([gaussian, whole, tied])),
        paging=draw(PAGINGS),
        shard=draw(st.none() | shards()),
        indices=draw(st.sampled_from([torch.int32, torch.int64])),
        max_kv_len=draw(st.sampled_from([None, max(kv_lens), 1000])),
        k=base.k and draw(st.integers(1, 130)),
        stable=not draw(st.booleans()),
        order=draw(st.sampled_from(["any", "index"])),
        candidates=draw(st.booleans()),
    )
