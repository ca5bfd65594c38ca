"""The cases of `write_mla` and `write_indexer`. Most are the same for both.

- `size/`, `cache/`: DeepSeek's and odd sizes; vLLM's packed bytes, page sizes and unpaged caches.
- `slots/`: padding, and slots outside the cache or beyond int32.
- `scale/`: both scale formats, at powers of two, around their lower limits, and for huge values.
- `one-scale/` (MLA): one scale for the whole cache, with an FP8 or a float rope part.
- `int8/` (MLA): latents of int8.
- `exponents/` (MLA): scales that are exponent bytes, as in DeepSeek-V4's 584-byte row.
- `value/`: fp16 inputs, ties between FP8 numbers, and tiles that are not finite.
- `layout/`, `offset/`: misaligned, strided and broadcast tensors; offsets past 2^31.
- `golden/`, `property/`: the cache bytes that other projects write; small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`.
"""

from collections.abc import Iterator, Mapping

import torch
from hypothesis import strategies as st

from hal_conformance.harness import clauses
from hal_conformance.harness.caches import FP8
from hal_conformance.harness.case import Builder, Case
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, padded, padded_pages, sparse_rows, spread, swapped
from hal_conformance.write_latent.problem import PACKED, golden_indexer, golden_mla, golden_v4
from hal_conformance.write_latent.recipe import Recipe, around_the_floors, at_powers_of_two, huge, not_finite, ties

FP32, FP16 = torch.float32, torch.float16

MLA = Recipe({"latent": 256, "rope": 64})
DEEPSEEK = Recipe({"latent": 512, "rope": 64})
V4 = Recipe({"latent": 448, "rope": 64}, "packed", exponents=True)
INDEXER = Recipe({"keys": 128})

ONLY_MLA = {
    "size/deepseek": DEEPSEEK,
    "size/odd": Recipe({"latent": 77, "rope": 131}, dtype=FP16),
    "size/no-rope": Recipe({"latent": 128, "rope": 0}, "own"),
    "size/rope-wider-than-latent": Recipe({"latent": 128, "rope": 264}, "own"),
    "one-scale/float": MLA.but(fp8="float", rope_dtype=FP8),
    "one-scale/tensor": MLA.but(fp8="tensor", rope_dtype=FP8),
    "one-scale/rope-in-fp16": MLA.but(fp8="float", rope_dtype=FP16),
    "int8/packed": DEEPSEEK.but(fp8="packed", int8=True),
    "int8/fp32-scales": MLA.but(fp8="own", int8=True, scale_format="fp32"),
    "int8/around-the-floor": MLA.but(fp8="own", int8=True, scale_format="fp32", pattern=around_the_floors),
    "exponents/packed": V4.but(slots=[79, -1, 0, 15, 16, 80, 33, 34, 2]),
    "exponents/padded-pages": V4.but(pages=(9, 2), views={PACKED: padded_pages(560)}),
    "exponents/misaligned-pages": V4.but(pages=(9, 3), dtype=FP16),
    "exponents/powers-of-two": V4.but(pattern=at_powers_of_two, dtype=FP32),
    "exponents/floor": V4.but(pattern=around_the_floors),
    "exponents/huge": V4.but(pattern=huge),
    "exponents/not-finite": V4.but(pattern=not_finite),
    "exponents/one-tile": V4.but(sizes={"latent": 64, "rope": 0}, fp8="own", pages=(77,)),
    "exponents/nine-tiles": V4.but(sizes={"latent": 576, "rope": 64}, fp8="own"),
    "layout/576-wide": DEEPSEEK.but(views={"cache.latent": padded(0, 64), "cache.rope": padded(512, 0)}),
    "layout/fused-rows": DEEPSEEK.but(fp8="packed", views={"latent": padded(0, 64), "rope": padded(512, 0)}),
}
ONLY_INDEXER = {
    "size/odd": Recipe({"keys": 77}, "own"),
    "size/three-tiles": Recipe({"keys": 328}, "own"),
    "cache/packed-page-3": INDEXER.but(fp8="packed", pages=(9, 3)),  # pages of 3 tokens are misaligned
}


def _shared(plain: Recipe, packed: Recipe) -> dict[str, Recipe]:
    own, first = plain.but(fp8="own"), next(iter(plain.sizes))
    pools = [*(f"cache.{name}" for name in plain.sizes), "cache.scales"]
    far = 2**31 // (16 * 128) + 9 if first == "keys" else 2**31 // (16 * 512) + 9
    return {
        "size/plain": plain,
        "size/one-row": own.but(slots=[17]),
        "size/3000-rows": packed.but(slots=3000, pages=(60, 64)),
        "size/no-rows": own.but(slots=[]),
        "size/no-pages": plain.but(slots=[-1], pages=(0, 16)),
        "cache/packed": packed.but(slots=12),
        "cache/packed-fp32-scales": packed.but(scale_format="fp32"),
        "cache/page-1": own.but(pages=(40, 1)),
        "cache/page-48": own.but(pages=(3, 48)),
        "cache/unpaged": own.but(pages=(77,)),
        "slots/first-and-last": own.but(slots=[79, 0, 15, 16], indices=torch.int32),
        "slots/only-padding": own.but(slots=[-1] * 4),
        "slots/outside": own.but(slots=[80, 3, -2, 2**32 + 5, 7 - 2**32, 2**63 - 1]),
        "slots/fewer-than-rows": own.but(spare_rows=11),
        "scale/powers-of-two-bf16": own.but(pattern=at_powers_of_two, slots=range(8)),
        "scale/powers-of-two-fp32": own.but(pattern=at_powers_of_two, slots=range(16), dtype=FP32),
        "scale/floors": own.but(pattern=around_the_floors, slots=range(8)),
        "scale/floors-not-rounded": own.but(pattern=around_the_floors, slots=range(8), scale_format="fp32"),
        "scale/huge": own.but(pattern=huge),
        "value/fp16": own.but(dtype=FP16),
        "value/ties": own.but(pattern=ties, dtype=FP32, scale_format="fp32"),
        "value/not-finite": own.but(pattern=not_finite),
        "layout/places-first": own.but(views=dict.fromkeys(pools, swapped(0, 1))),
        "layout/strided": own.but(views=dict.fromkeys([*pools, *plain.sizes, "slots"], STRIDED)),
        "layout/misaligned": own.but(views={first: padded(1, 2), pools[0]: padded(3, 0)}),
        "layout/stride-0": own.but(views={first: broadcast(0)}),
        # Each stride and slot fits 32 bits, and their product does not.
        "offset/pages": packed.but(
            slots=[far * 16 + 3, 5], pages=(2, 16), indices=torch.int32, views={PACKED: sparse_rows(far)}
        ),
        "offset/rows": own.but(slots=[4, 70, 9], views={first: spread(2**30 + 512, 1)}),
    }


def _cases(plain: Recipe, packed: Recipe, more: Mapping[str, Recipe], golden: Builder) -> Iterator[Case]:
    for name, recipe in (_shared(plain, packed) | dict(more)).items():
        yield Case(name, [recipe], clauses.values)
    yield Case("golden/bytes", [golden], clauses.values)
    yield from clauses.general_cases("packed", packed, packed.but(slots=1000, pages=(80, 16)))
    larger_than_workspace = packed.but(pages=(1100 if "keys" in packed.sizes else 220, 64))
    yield Case("bounded-memory/packed", [larger_than_workspace], clauses.bounded_memory)
    recipes = st.builds(
        plain.but,
        fp8=st.sampled_from([None, "own"]),
        slots=st.integers(1, 12) | st.lists(st.integers(-3, 60), min_size=1, max_size=12, unique=True),
        pages=st.tuples(st.integers(1, 50)) | st.tuples(st.integers(1, 5), st.sampled_from([1, 3, 16])),
        scale_format=st.sampled_from(["ue8m0", "fp32"]),
        indices=st.sampled_from([torch.int32, torch.int64]),
    )
    yield property_case("property/bf16", recipes)


WRITE_MLA = (
    *_cases(MLA, DEEPSEEK.but(fp8="packed"), ONLY_MLA, golden_mla),
    Case("golden/584-bytes", [golden_v4], clauses.values),
    Case("graph-replay/exponents", [V4] * 2, clauses.graph_replay),
)
WRITE_INDEXER = tuple(_cases(INDEXER, INDEXER.but(fp8="packed"), ONLY_INDEXER, golden_indexer))
