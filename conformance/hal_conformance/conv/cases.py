"""The cases of `chunked_conv` and `recurrent_conv`. Those about slots and bounds are in `state_slots.cases`.

- `known/`: chunks shorter than the history, and rollbacks that engines have got wrong.
- `option/`, `dtype/`: the bias and the activation; mixed dtypes.
- `rollback/`, `length/`: accepted counts and lengths, within the state's rows and beyond; prompts of many tiles.
- `size/`, `value/`: real and odd widths and channel counts; sums beyond the range of the exponential.
- `layout/`, `offset/`: slices of wider rows, strided and transposed tensors; offsets past 2^31.
- `golden/`, `property/`: other projects' results; small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from hypothesis import strategies as st

from hal_conformance.conv.problem import golden_conv
from hal_conformance.conv.recipe import DecodeRecipe, Recipe
from hal_conformance.harness import alone, clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, padded, spread, transposed
from hal_conformance.state_slots.cases import PROMPTS, SEQUENCES

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
FAR = 2**30 + 1024

PREFILL, DECODE = Recipe(), DecodeRecipe()
PLAIN = DECODE.but(lengths=[1] * 3, steps=1, bounds=False, accepted=False)
BOTH: dict[str, dict[str, Any]] = {
    "option/bias": {"bias": True, "dtype": FP32},
    "option/linear": {"bias": True, "activation": None},
    "dtype/fp32-state": {"dtypes": {"state": FP32, "weight": FP32}},
    "dtype/fp16": {"dtype": FP16, "bias": True, "dtypes": {"bias": BF16}},
    "size/qwen": {"channels": 1024, "views": {"x": padded(0, 512), "weight": lambda weight: weight[:, None]}},
    "size/width-2": {"width": 2, "channels": 1},
    "size/width-3": {"width": 3, "channels": 136, "activation": None},
    "size/width-7": {"width": 7, "channels": 37, "activation": None},
    "value/large": {"dtype": FP32, "pattern": lambda tensors: tensors["x"].mul_(200)},
    "layout/strided": {"bias": True, "views": dict.fromkeys(["x", "weight", "bias", "state", "out"], STRIDED)},
    "layout/transposed": {"views": dict.fromkeys(["x", "weight", "state"], transposed)},
    "layout/strided-pool": {"views": {"state": padded(1, 1, step=2, axis=0), "out": padded(8, 8)}},
    # Each stride fits 32 bits, and its product with an index does not.
    "offset/slots": {"slots": [2, 1], "pool": 3, "views": {"state": spread(FAR, 24, 1)}},
    "offset/tokens": {"lengths": [3], "views": {"x": spread(FAR, 1)}},
}
PREFILLS = {name: PREFILL.but(**changes) for name, changes in (PROMPTS | BOTH).items()} | {
    "known/short-chunks": PREFILL.but(lengths=[1, 2, 3], offsets=[0, 1, 2]),
    "option/none": PREFILL.but(activation=None, initial=False, steps=1, pattern=lambda x: x["weight"][:, :-1].zero_()),
    "length/tiles": PREFILL.but(lengths=[1, 257, 0, 32, 33], padding=3),
}
DECODES = {name: DECODE.but(**changes) for name, changes in (SEQUENCES | BOTH).items()} | {
    "known/rollback": DECODE.but(lengths=[3] * 3, accepted=[1, 2, 3]),
    "known/fewer-drafts": DECODE.but(lengths=[1, 2], accepted=[3, 3]),
    "known/none-accepted": DECODE.but(lengths=[2] * 3, accepted=[0, -1, -(2**31)]),
    "option/none": PLAIN.but(activation=None),
    "option/plain": PLAIN.but(slots=[3, 0, 9]),
    "option/one-token-after-drafts": PLAIN.but(steps=4, accepted=[4, 1, 5]),
    "option/no-counts": DECODE.but(accepted=False),
    "rollback/beyond-the-state": DECODE.but(lengths=[2] * 3, accepted=[4, 3, 2**31 - 1], padding=1),
    "rollback/stale-count-in-padding": DECODE.but(slots=[0, 2], accepted=[9, 1]),
    "length/beyond-the-state": DECODE.but(lengths=[5, 3, 4], slots=[1, 2, 0]),
    "layout/strided-indices": DECODE.but(
        views=dict.fromkeys(["cu_seqlens", "state_indices", "num_accepted_tokens"], STRIDED)
    ),
}


@st.composite
def _recipes(draw: st.DrawFn, base: Recipe) -> Recipe:
    lengths = draw(st.lists(st.integers(0, 5), min_size=1, max_size=3))
    changes: dict[str, Any] = {"width": draw(st.integers(2, 4)), "steps": draw(st.integers(1, 4))}
    if base is PREFILL:
        changes |= {"offsets": [draw(st.integers(0, 6)) for _ in lengths], "initial": draw(st.booleans())}
    return base.but(lengths=lengths, padding=draw(st.integers(0, 2)), bias=draw(st.booleans()), **changes)


def _cases(base: Recipe, table: Mapping[str, Recipe], golden: list[str]) -> Iterator[Case]:
    for name, recipe in table.items():
        yield Case(name, [recipe], clauses.values)
    for file in golden:
        for name, dtype in {"fp32": FP32, "bf16": BF16}.items():
            builder = functools.partial(golden_conv, name=file, dtype=dtype)
            yield Case(f"golden/{file.replace('_', '-')}-{name}", [builder], clauses.values)
    yield from clauses.general_cases("ragged", base.but(lengths=2), base.but(lengths=40))
    yield alone.case("ragged", base.but(lengths=[3, 0, 1, 2], dtype=FP32, channels=20), ["x"])
    yield Case("bounded-memory/wide", [base.but(lengths=[3] * 16, channels=8192)], clauses.bounded_memory)
    yield property_case("property/bf16", _recipes(base))


CHUNKED = tuple(_cases(PREFILL, PREFILLS, ["prefill_silu", "prefill_linear"]))
RECURRENT = (
    *_cases(DECODE, DECODES, ["decode", "spec"]),
    Case("capture/plain", [PLAIN, PLAIN.but(slots=[0, 0, 0]), PLAIN.but(slots=[-1, 4, 9]), DECODE], clauses.capture),
)
