"""The cases of `write_kv`.

- `size/`, `cache/`: odd and unequal head sizes, 0 to 70000 rows; pages of 1 to 544 tokens, and unpaged caches.
- `slots/`: padding, and slots outside the cache or beyond int32.
- `fp8/`, `int8/`: each form of scale; the rounding of every 16-bit number, and of fp32 numbers next to each tie.
- `value/`: every 16-bit number is copied unchanged.
- `layout/`, `offset/`: head-major, interleaved, misaligned and strided tensors; offsets past 2^31.
- `property/`: small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from hypothesis import strategies as st

from hal_conformance.harness import caches, clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, padded, spread, swapped
from hal_conformance.write_kv.oracle import MIDPOINTS
from hal_conformance.write_kv.recipe import Recipe

FP32, FP16 = torch.float32, torch.float16


def every_number(rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return every 16-bit pattern, with subnormal numbers, those beyond FP8's range, infinities and NaN."""
    return torch.arange(rows.numel()).to(torch.int16).view(rows.dtype).view(rows.shape)


def near_ties(rows: torch.Tensor, scale: torch.Tensor, midpoints: np.ndarray = MIDPOINTS) -> torch.Tensor:
    """Return values on and next to the midpoints of stored numbers, which expose a reciprocal or double rounding."""
    nudges = 1 + np.array([0, 2**-23, -(2**-23), 2**-12, -(2**-12)])
    ties = np.resize(np.outer(np.concatenate([midpoints, -midpoints]), nudges), rows.shape)
    return (torch.from_numpy(ties) * scale).to(rows.dtype)


BASE = Recipe()
QUANTIZED = BASE.but(fp8="per-head")
ALL_BITS = BASE.but(slots=range(128), pages=(9, 16), kv_heads=4, sizes=(128, 128), pattern=every_number)
INT8 = BASE.but(int8="per-head")
INT8_TIES = BASE.but(slots=40, dtype=FP32, pattern=functools.partial(near_ties, midpoints=np.arange(130) + 0.5))
TABLE = {
    "size/plain": BASE,
    "size/fp32": BASE.but(dtype=FP32),
    "size/one-row": BASE.but(slots=[17], dtype=FP16),
    "size/192-128": BASE.but(sizes=(192, 128), kv_heads=3),
    "size/odd": QUANTIZED.but(sizes=(27, 81), kv_heads=7, dtype=FP16),
    "size/wide": BASE.but(sizes=(256, 256), kv_heads=40),
    "size/70000-rows": BASE.but(slots=70_000, pages=(4400, 16), kv_heads=1, sizes=(16, 16)),
    "size/no-rows": BASE.but(slots=[]),
    "size/no-pages": BASE.but(slots=[-1], pages=(0, 16)),
    **{f"cache/page-{size}": BASE.but(pages=(2 + 40 // size, size)) for size in (1, 48, 544)},
    "cache/unpaged": BASE.but(pages=(77,)),
    "cache/unpaged-fp8": QUANTIZED.but(pages=(77,)),
    "slots/int32": BASE.but(indices=torch.int32),
    "slots/first-and-last": BASE.but(slots=[79, 0, 15, 16]),
    "slots/only-padding": BASE.but(slots=[-1] * 4),
    "slots/outside": BASE.but(slots=[80, 3, -2, 95, -17, 2**31 - 1, -(2**31)], indices=torch.int32),
    "slots/beyond-int32": BASE.but(slots=[2**32 + 5, 3, 7 - 2**32, 2**63 - 1]),
    "slots/fewer-than-rows": BASE.but(spare_rows=11),
    **{f"fp8/{form}": BASE.but(fp8=form) for form in ("float", "tensor", "per-head")},
    "fp8/every-bf16": ALL_BITS.but(fp8="per-head"),
    "fp8/every-fp16": ALL_BITS.but(fp8=(1.0, 0.25), dtype=FP16),
    "fp8/ties": BASE.but(slots=40, fp8=(1.0, 0.25), dtype=FP32, pattern=near_ties),
    "fp8/near-ties": BASE.but(slots=40, fp8="float", dtype=FP32, pattern=near_ties),
    "fp8/near-ties-per-head": QUANTIZED.but(slots=40, dtype=FP32, pattern=near_ties),
    **{f"int8/{form}": BASE.but(int8=form) for form in ("float", "tensor", "per-head")},
    "int8/every-bf16": ALL_BITS.but(int8="per-head"),
    "int8/every-fp16": ALL_BITS.but(int8=(1.0, 0.25), dtype=FP16),
    "int8/ties": INT8_TIES.but(int8=(1.0, 0.25)),
    "int8/near-ties": INT8_TIES.but(int8="float"),
    "int8/near-ties-per-head": INT8_TIES.but(int8="per-head"),
    "int8/odd-sizes": INT8.but(sizes=(27, 81), kv_heads=7, dtype=FP16),
    "int8/unpaged": INT8.but(pages=(77,)),
    **{f"int8/{name}": INT8.but(views=caches.LAYOUTS[name]) for name in ("head-major", "interleaved-pages")},
    "value/every-bf16": ALL_BITS,
    "value/every-fp16": ALL_BITS.but(dtype=FP16),
    **{f"layout/{name}": BASE.but(views=views) for name, views in caches.LAYOUTS.items()},
    **{f"layout/{name}-fp8": QUANTIZED.but(views=views) for name, views in caches.LAYOUTS.items()},
    "layout/fused-qkv": BASE.but(views={"k": padded(4, 2, axis=1), "v": padded(6, 0, axis=1)}),
    "layout/misaligned-rows": BASE.but(views={"k": padded(1, 2), "v": swapped(0, 1)}),
    "layout/strided-rows": BASE.but(views={"k": STRIDED, "v": broadcast(0)}),
    "layout/strided-vectors": QUANTIZED.but(views=dict.fromkeys(["slots", "cache.k_scale", "cache.v_scale"], STRIDED)),
    # Each stride and slot fits 32 bits, and their product does not.
    "offset/pages": BASE.but(slots=[1_100_000 * 16 + 3, 5], pages=(2, 16), indices=torch.int32).but(
        views=caches.sparse(1_100_000)
    ),
    "offset/cache-heads": BASE.but(kv_heads=3, views={"cache.v": spread(1024, 64, 2**30 + 512, 1)}),
    "offset/rows": BASE.but(slots=[4, 70, 9], views={"k": spread(2**30 + 512, 64, 1)}),
}
SAMPLES = {"plain": BASE, "fp8": QUANTIZED, "int8": INT8}
FAR_ABOVE_WORKSPACE = BASE.but(pages=(2400, 16), views=caches.LAYOUTS["head-major"])
RECIPES = st.builds(
    BASE.but,
    slots=st.integers(1, 40) | st.lists(st.integers(-3, 60), min_size=1, max_size=20, unique=True),
    pages=st.tuples(st.integers(1, 50)) | st.tuples(st.integers(1, 5), st.sampled_from([1, 3, 16])),
    fp8=st.sampled_from([None, "float", "per-head"]),
    spare_rows=st.integers(0, 2),
    indices=st.sampled_from([torch.int32, torch.int64]),
    views=st.dictionaries(st.sampled_from(["k", "v", "cache.k", "cache.v"]), st.sampled_from([STRIDED, swapped(0, 1)])),
)


def _cases() -> Iterator[Case]:
    for name, recipe in TABLE.items():
        yield Case(name, [recipe], clauses.values)
    for name, sample in SAMPLES.items():
        yield from clauses.general_cases(name, sample, sample.but(slots=4000, pages=(300, 16)))
    yield Case("bounded-memory/head-major", [FAR_ABOVE_WORKSPACE], clauses.bounded_memory)
    yield property_case("property/bf16", RECIPES)


CASES = tuple(_cases())
