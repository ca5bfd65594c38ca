"""The cases of `attn_res`.

- `known/`: padded rows and strided blocks, with results that can be worked out by hand.
- `option/`, `weights/`: the delta, the block write and the output norm; weights of other dtypes.
- `blocks/`, `write/`: 0 to 21 blocks; a block that is written and then read. Unread blocks hold NaN.
- `size/`: 1 to 40000 channels, Kimi's sizes, and empty calls.
- `value/`: a sum that must be rounded, inputs near the epsilons, scores far from zero.
- `layout/`, `offset/`: padded, misaligned, strided and broadcast tensors; offsets past 2^31.
- `golden/`, `property/`: vLLM's results; small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`.
"""

import functools
from collections.abc import Iterator

import torch
from hypothesis import strategies as st

from hal_conformance.attn_res.problem import golden_attn_res
from hal_conformance.attn_res.recipe import Pattern, Recipe
from hal_conformance.harness import alone, clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, padded, spread, swapped

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
ROWS = ("prefix", "delta", "blocks")
WEIGHTS = ("norm_weight", "qk_weight", "output_norm_weight")
GOLDEN_PROFILES = {"attn_res": 9, "attn_res_7168": 2}


def small_integers(tensors: Tensors) -> None:
    """Blocks of 1, 2, 3 and a prefix of 4 + 2, all with the same score."""
    tensors["blocks"][:, :3] = torch.tensor([1.0, 2.0, 3.0])[:, None]
    for name, value in {"prefix": 4, "delta": 2, "qk_weight": 0}.items():
        tensors[name].fill_(value)


def cancelling(tensors: Tensors) -> None:
    """The first block cancels `prefix + delta` as it is rounded to bf16, so the mix is 0."""
    tensors["blocks"][:, 0] = -(tensors["prefix"].bfloat16() + tensors["delta"].bfloat16())
    tensors["qk_weight"].zero_()


def alike(sign: int) -> Pattern:
    """All scores are near `sign * 150`, beyond the range of fp32's exponential."""

    def pattern(tensors: Tensors) -> None:
        for name in ROWS:
            tensors[name].mul_(0.1).add_(1)
        tensors["qk_weight"].add_(sign * 150 / len(tensors["qk_weight"]))

    return pattern


def scaled(factor: float, *names: str) -> Pattern:
    return lambda tensors: [tensors[name].mul_(factor) for name in names]


BASE = Recipe()
WRITING = BASE.but(write=3)
EXACT = BASE.but(dtype=FP32)
ODD = WRITING.but(size=301)
KIMI = BASE.but(tokens=1, size=7168, num_blocks=7, write=7)
KNOWN = BASE.but(tokens=3, size=7168, norm=False, pattern=small_integers, views={"prefix": padded(0, 9)})
FAR = 2**30 + 1024
TABLE = {
    "known/padded-rows": KNOWN,
    "known/no-blocks": KNOWN.but(tokens=1, num_blocks=0),
    "known/strided-bank": KNOWN.but(write=3, views={"prefix": padded(0, 9), "blocks": padded(0, 9)}),
    "option/none": EXACT.but(delta=False, norm=False, epsilons=(1e-5, None)),
    "option/delta": BASE.but(norm=False),
    "option/output-norm": BASE.but(delta=False),
    "option/write": WRITING.but(delta=False, norm=False),
    "option/all": WRITING,
    "option/all-fp32": WRITING.but(dtype=FP32),
    "option/all-fp16": WRITING.but(dtype=FP16),
    "option/none-odd-size": ODD.but(write=-1, delta=False, norm=False),
    **{f"blocks/{count}": BASE.but(num_blocks=count) for count in (1, 2, 8)},
    "blocks/first-layer": BASE.but(num_blocks=0, write=0, delta=False),
    **{f"blocks/{count}-300-tokens": BASE.but(tokens=300, num_blocks=count) for count in (0, 8)},
    "blocks/no-room": BASE.but(num_blocks=0, capacity=0),
    "blocks/21": BASE.but(tokens=1, num_blocks=21, capacity=21),
    "blocks/16-odd-size": ODD.but(tokens=1, num_blocks=16, capacity=18, write=17),
    **{f"write/then-read-{index}": BASE.but(write=index) for index in (0, 2)},
    "write/then-read-odd-size": ODD.but(write=1),
    "write/then-read-6-tokens": BASE.but(tokens=6, write=1),
    "write/then-read-300-tokens": BASE.but(tokens=300, write=1),
    "write/beyond-the-next": BASE.but(write=7),
    "size/kimi": KIMI,
    "size/kimi-fp32": KIMI.but(dtype=FP32),
    "size/kimi-140-tokens": KIMI.but(tokens=140, num_blocks=3, capacity=3, write=-1),
    **{f"size/{size}": WRITING.but(size=size) for size in (1, 8, 301, 1024, 2304, 16384)},
    "size/40000": WRITING.but(tokens=1, size=40_000, num_blocks=8, capacity=9, write=8),
    "size/no-tokens": WRITING.but(tokens=0),
    "size/no-channels": WRITING.but(size=0, norm=False),
    "weights/fp32": WRITING.but(weights=dict.fromkeys(WEIGHTS, FP32)),
    "weights/mixed": WRITING.but(weights={"qk_weight": FP32, "output_norm_weight": FP16}),
    "value/sum-is-rounded": BASE.but(num_blocks=1, norm=False, pattern=cancelling),
    "value/sum-is-rounded-odd-size": ODD.but(num_blocks=1, norm=False, pattern=cancelling),
    "value/near-the-epsilons": EXACT.but(epsilons=(1e-5, 3e-6), pattern=scaled(2e-3, *ROWS)),
    "value/near-the-epsilons-odd-size": ODD.but(epsilons=(1e-5, 3e-6), pattern=scaled(2e-3, *ROWS)),
    "value/no-epsilons": BASE.but(epsilons=(0.0, 0.0)),
    "value/no-epsilons-odd-size": ODD.but(epsilons=(0.0, 0.0)),
    "value/zeros": BASE.but(pattern=scaled(0, *ROWS)),
    "value/large-fp16": BASE.but(dtype=FP16, pattern=scaled(1000, *ROWS)),
    "value/scores-far-apart": EXACT.but(num_blocks=8, pattern=scaled(100, "qk_weight")),
    "value/scores-far-above-zero": EXACT.but(pattern=alike(1)),
    "value/scores-far-below-zero": EXACT.but(pattern=alike(-1)),
    "layout/padded": WRITING.but(views={name: padded(8, 8 * n) for n, name in enumerate([*ROWS, "out"])}),
    "layout/blocks-outside": WRITING.but(views={"blocks": swapped(0, 1)}),
    "layout/misaligned": WRITING.but(views={"prefix": padded(1, 7), "blocks": padded(3, 0), "out": padded(2, 6)}),
    "layout/misaligned-weight": WRITING.but(views={"output_norm_weight": padded(1, 0)}),
    "layout/strided": WRITING.but(views=dict.fromkeys([*ROWS, *WEIGHTS, "out"], STRIDED)),
    "layout/channels-outside": WRITING.but(views={"prefix": swapped(0, 1), "blocks": swapped(0, 2)}),
    "layout/stride-0": BASE.but(views={"delta": broadcast(0), "blocks": broadcast(0)}),
    # Each stride fits 32 bits, and its product with an index does not.
    "offset/tokens": BASE.but(tokens=3, write=3, views={"blocks": spread(FAR, 200, 1)}),
    "offset/blocks": BASE.but(capacity=4, write=3, views={"blocks": spread(200, FAR * 3 // 4 + 512, 1)}),
    "offset/blocks-odd-size": ODD.but(capacity=4, views={"blocks": spread(301, FAR + 1, 1)}),
    "offset/prefix": BASE.but(tokens=3, views={"prefix": spread(FAR, 1)}),
    "offset/out-channels": BASE.but(size=3, views={"out": spread(1, FAR)}),
}
FAR_ABOVE_WORKSPACE = BASE.but(tokens=40, size=7168, num_blocks=15, capacity=15)


@st.composite
def _recipes(draw: st.DrawFn) -> Recipe:
    capacity = draw(st.integers(0, 6))
    layouts = st.sampled_from([STRIDED, padded(8, 16), swapped(0, 1)])
    return Recipe(
        tokens=draw(st.integers(1, 6)),
        size=draw(st.integers(1, 60)) * draw(st.sampled_from([8, 1])),
        num_blocks=draw(st.integers(0, capacity)),
        capacity=capacity,
        write=draw(st.integers(-1, capacity - 1)),
        delta=draw(st.booleans()),
        norm=draw(st.booleans()),
        views=draw(st.dictionaries(st.sampled_from([*ROWS, "out"]), layouts, max_size=2)),
    )


def _cases() -> Iterator[Case]:
    for name, recipe in TABLE.items():
        yield Case(name, [recipe], clauses.values)
    for file, profiles in GOLDEN_PROFILES.items():
        for name, dtype in {"fp32": FP32, "bf16": BF16}.items():
            builders = [functools.partial(golden_attn_res, name=file, profile=n, dtype=dtype) for n in range(profiles)]
            yield Case(f"golden/{file.replace('_', '-')}-{name}", builders, clauses.values)
    yield from clauses.general_cases("all", WRITING.but(num_blocks=2, write=2), WRITING.but(tokens=200))
    yield alone.case("more-tokens-than-sms", WRITING.but(tokens=150, dtype=FP32), ROWS)
    yield Case("bounded-memory/15-blocks", [FAR_ABOVE_WORKSPACE], clauses.bounded_memory)
    yield property_case("property/bf16", _recipes())


CASES = tuple(_cases())
