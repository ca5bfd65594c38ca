"""The cases of `recurrent_kda`. Most have few rows of state, as those do not affect each other.

- `known/`: rollbacks and a strided state pool, mostly with results that can be worked out by hand.
- `option/`, `dtype/`: both kinds of gate, with and without `cu_seqlens` and accepted counts; mixed dtypes.
- `gdn/`: grouped heads and one gate for each head, as in Gated DeltaNet.
- `rollback/`: accepted counts, in range and out of it.
- `slots/`: null slots, repeated slots, and slots past the end of the pool.
- `length/`, `bounds/`: empty sequences, padding, more tokens than the slot table has columns; broken `cu_seqlens`.
- `size/`, `value/`: Kimi's and odd sizes; norms near the epsilon, spikes and extreme gates.
- `layout/`, `offset/`: a leading axis; misaligned, strided and broadcast tensors; offsets past 2^31.
- `golden/`, `property/`: vLLM's results; small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`.
"""

import functools
from collections.abc import Iterator

import torch
from hypothesis import strategies as st

from hal_conformance.harness import alone, clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, folded, padded, spread, swapped, transposed
from hal_conformance.recurrent_kda.problem import PER_TOKEN, golden_kda
from hal_conformance.recurrent_kda.recipe import Recipe

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
SMALL = ("raw_beta", "A_log", "dt_bias")
INDICES = ("cu_seqlens", "state_indices", "num_accepted_tokens")


def halving(tensors: Tensors) -> None:
    """Fill slot s with s. Each token then moves the state's first key channel half way to 1, and nothing decays."""
    for name, value in {"q": 0, "k": 0, "v": 1, "raw_g": -1000, "raw_beta": 0}.items():
        tensors[name].fill_(value)
    tensors["q"][..., 0] = tensors["k"][..., 0] = 1
    tensors["state"][:] = torch.arange(len(tensors["state"]))[:, None, None, None]


def halving_from_zero(tensors: Tensors) -> None:
    halving(tensors)
    tensors["state"].zero_()


def one_slow_key(tensors: Tensors) -> None:
    """Use one key, beta near 1 and little decay, so that a chunked kernel's triangular matrix is full of ones."""
    tensors["k"][:] = tensors["k"][0].clone()
    tensors["raw_beta"].add_(8)
    tensors["raw_g"].sub_(12)


def near_the_epsilon(tensors: Tensors) -> None:
    tensors["q"].mul_(1e-4)[0] = 0
    tensors["k"].mul_(1e-4)[1] = 0


def spikes(tensors: Tensors) -> None:
    """Let one channel dominate each query and key, with norms that span many powers of two. Beta is near 1."""
    for name in "qk":
        tensors[name][..., 0] *= 100
        tensors[name].mul_((8 * tensors[name][..., 1:2]).exp2())
    tensors["raw_beta"].add_(6)


def extreme_gates(tensors: Tensors) -> None:
    """Push the gates beyond the range of fp32's exponential. The rate is so low that some state still survives."""
    tensors["raw_g"].mul_(40)
    tensors["raw_beta"].mul_(60)
    tensors["A_log"].fill_(-4)


BASE = Recipe()
PLAIN = BASE.but(lengths=[1] * 3, steps=None, bounds=False)
EXACT = BASE.but(dtype=FP32)
HEADS = BASE.but(lengths=[2, 1], heads=2)
ODD = BASE.but(lengths=[2, 1], sizes=(100, 13))
KNOWN = EXACT.but(lengths=[4], steps=4, slots=[5, 2, 7, 3], accepted=[3], pool=8, lower_bound=None, pattern=halving)
ONE_COLUMN = KNOWN.but(lengths=[3], steps=None, slots=[1], pool=2, pattern=halving_from_zero)
LONG = EXACT.but(lengths=[1, 70, 0, 3, 2, 9, 55], steps=2, padding=3)
FOUR = BASE.but(lengths=[2] * 4, padding=1)
STRIDED_POOL = PLAIN.but(lengths=[1] * 5, slots=[3, -1, 6, -1, 0], pool=8, fused=True).but(
    views={"state": padded(1, 1, step=2, axis=0)}
)
KIMI = BASE.but(lengths=[4, 1, 4, 3], steps=42, sizes=(128, 128), fused=True, leading_axis=True)
GDN = BASE.but(lengths=[2], heads=4, group=2, head_gate=True, lower_bound=None)
FAR = 2**30 + 1024
TABLE = {
    "known/rollback": KNOWN,
    "known/none-accepted": KNOWN.but(accepted=[0]),
    "known/one-column": ONE_COLUMN,
    "known/two-columns": KNOWN.but(steps=2, slots=[5, 7], accepted=[2]),
    "known/strided-pool": STRIDED_POOL,
    "option/none": PLAIN.but(dtype=FP32, lower_bound=None, bias=False),
    "option/plain": PLAIN,
    "option/plain-with-bounds": PLAIN.but(lengths=[1, 0, 1], bounds=True),
    "option/one-token-after-drafts": BASE.but(lengths=[1, 1], bounds=False, accepted=[3, 2]),
    "option/no-counts": BASE.but(accepted=False),
    "option/softplus": EXACT.but(lower_bound=None),
    "option/bounded": EXACT,
    "option/mild-bound": HEADS.but(lower_bound=-0.3, bias=False),
    "option/softplus-odd-size": ODD.but(lower_bound=None, bias=False),
    "dtype/bf16-state": BASE.but(dtypes={"state": BF16}),
    "dtype/fp16": BASE.but(dtype=FP16, dtypes={"state": FP16}),
    "dtype/fp32-gates": BASE.but(dtypes={"raw_g": FP32, "raw_beta": FP32}),
    "dtype/16-bit-parameters": HEADS.but(dtypes={"A_log": BF16, "dt_bias": FP16, "raw_beta": FP16}),
    "dtype/int64": BASE.but(indices=torch.int64),
    "gdn/drafts": GDN,
    "gdn/grouped-alone": GDN.but(lengths=[1], heads=6, group=3, head_gate=False, lower_bound=-5.0),
    "gdn/head-gate-alone": GDN.but(heads=2, group=1, lower_bound=-5.0, bias=False, dtype=FP32),
    "gdn/odd-size": GDN.but(lengths=[1], sizes=(100, 5), leading_axis=True, dtypes={"dt_bias": BF16}),
    "gdn/beyond-the-table": GDN.but(lengths=[9, 1], steps=2),
    "gdn/qwen": GDN.but(lengths=[4, 1], steps=4, sizes=(128, 128), fused=True, views={"raw_g": padded(4, 0)}),
    "rollback/each-count": BASE.but(lengths=[3] * 3, accepted=[1, 2, 3]),
    "rollback/beyond-the-length": BASE.but(lengths=[1, 2], accepted=[3, 3]),
    "rollback/clamped": BASE.but(lengths=[2] * 3, accepted=[0, -1, -(2**31)]),
    "rollback/beyond-the-table": BASE.but(lengths=[2] * 3, accepted=[4, 3, 2**31 - 1], padding=1),
    "rollback/stale-count-in-padding": BASE.but(slots=[0, -1, 0, 0, 2, 0], accepted=[9, 9]),
    "rollback/beyond-int32": BASE.but(accepted=[2**32 + 1, 2 - 2**32], indices=torch.int64),
    "slots/null-start": BASE.but(lengths=[3] * 3, slots=[1, 0, 2, 3, 4, 5, 6, 7, -1], accepted=[2, 1, 3]),
    "slots/null-write": BASE.but(slots=[4, 0, 2, 3, -1, 1], accepted=[1, 3]),
    "slots/all-null": BASE.but(slots=[0] * 6),
    "slots/past-the-end": BASE.but(lengths=[3, 3], slots=[4, 5, 1, 5, 2, 2**31 - 1], accepted=[1, 3], pool=5),
    "slots/past-the-end-plain": PLAIN.but(slots=[2, 5, 4], pool=5),
    "slots/past-the-end-unused": BASE.but(lengths=[2, 0], slots=[1, 2, 9, 9, 9, 9], accepted=[1, 1], padding=1),
    "slots/last-column": BASE.but(lengths=[4, 4, 4], steps=2, slots=[1, 0, 2, 99, 0, 3], accepted=[1, 1, 1]),
    "slots/beyond-int32": PLAIN.but(slots=[2**32 + 1, 3, 2 - 2**32], indices=torch.int64),
    "slots/one-for-all-tokens": BASE.but(slots=[2, 2, 2, 5, 5, 5]),
    "length/empty-sequences": BASE.but(lengths=[0, 3, 0, 1, 0]),
    "length/padding": BASE.but(lengths=[2, 3, 0], padding=70),
    "length/padding-odd-size": ODD.but(padding=3),
    "length/beyond-the-table": BASE.but(lengths=[5, 4]),
    "length/far-beyond-the-table": LONG,
    "length/beyond-the-table-bf16-state": BASE.but(lengths=[2, 7, 1], steps=2, heads=2, dtypes={"state": BF16}),
    "length/beyond-the-table-odd-size": ODD.but(lengths=[2, 3] * 15, steps=None, sizes=(24, 5)),
    "length/beyond-the-table-one-key": LONG.but(lengths=[70], pattern=one_slow_key),
    "length/beyond-the-table-extreme-gates": LONG.but(lengths=[9, 12], pattern=extreme_gates, lower_bound=None),
    "bounds/late-start": BASE.but(bounds=[2, 3, 5]),
    "bounds/negative": FOUR.but(bounds=[-2, -1, 4, 6, 8]),
    "bounds/past-the-tokens": FOUR.but(bounds=[0, 2, 7, 10, 10]),
    "bounds/beyond-int32": FOUR.but(bounds=[-(2**32), 2, 4, 6, 2**32 + 8], indices=torch.int64),
    "bounds/descending": FOUR.but(lengths=[2] * 5, bounds=[0, 2, 6, 4, 8, 10]),
    "bounds/descending-at-the-end": FOUR.but(bounds=[0, 2, 4, 6, 5]),
    "bounds/far-overlap": BASE.but(lengths=[1] * 170, steps=None, bounds=[*range(165), *range(3, 9)]),
    "length/17": EXACT.but(lengths=[17], steps=17),
    "size/kimi": KIMI,
    "size/kimi-bf16-state": KIMI.but(dtypes={"state": BF16}, lower_bound=None),
    "size/300-sequences": BASE.but(lengths=300, steps=2, heads=3, sizes=(128, 24)),
    "size/square": EXACT.but(lengths=[2], sizes=(64, 64)),
    "size/1-1": BASE.but(sizes=(1, 1)),
    "size/100-13": ODD,
    "size/24-40": PLAIN.but(lengths=[1], sizes=(24, 40)),
    "size/256-16": ODD.but(sizes=(256, 16)),
    "size/no-sequences": BASE.but(lengths=[], padding=2),
    "size/no-tokens": BASE.but(lengths=[0, 0]),
    "size/no-slots": PLAIN.but(slots=[1, 0, -1], pool=0),
    "value/near-the-epsilon": EXACT.but(pattern=near_the_epsilon),
    "value/spikes": EXACT.but(pattern=spikes),
    "value/extreme-softplus": EXACT.but(pattern=extreme_gates, lower_bound=None),
    "value/extreme-bounded": EXACT.but(pattern=lambda tensors: tensors["raw_g"].mul_(100)),
    "value/large-fp16": BASE.but(dtype=FP16, dtypes={"state": FP16}, pattern=lambda x: [x[n].mul_(999) for n in "qk"]),
    "layout/leading-axis": HEADS.but(leading_axis=True, fused=True),
    "layout/checkpoint-shapes": HEADS.but(views={"A_log": lambda x: x.view(1, 1, -1, 1), "dt_bias": folded(2)}),
    "layout/heads-outside": HEADS.but(views=dict.fromkeys([*PER_TOKEN, "state", "out"], swapped(0, 1))),
    "layout/padded-rows": HEADS.but(views={"state": padded(8, 0), "q": padded(0, 8), "out": padded(1, 2)}),
    "layout/misaligned": HEADS.but(views={"k": padded(1, 7), "v": padded(3, 0)}),
    "layout/transposed-state": BASE.but(views={"state": transposed}),
    "layout/strided": HEADS.but(views=dict.fromkeys([*PER_TOKEN, *SMALL, "state", "out"], STRIDED)),
    "layout/strided-indices": BASE.but(views=dict.fromkeys(INDICES, STRIDED)),
    "layout/stride-0": HEADS.but(views={"q": broadcast(1), "raw_beta": broadcast(0), "A_log": broadcast(0)}),
    # Each stride fits 32 bits, and its product with an index does not.
    "offset/slots": PLAIN.but(slots=[2, 0, 1], pool=3, dtypes={"state": BF16}).but(
        views={"state": spread(FAR, 1024, 128, 1)}
    ),
    "offset/tokens": PLAIN.but(views={"k": spread(FAR, 128, 1)}),
    "offset/out-heads": PLAIN.but(lengths=[1], heads=3, views={"out": spread(8, FAR, 1)}),
    "offset/keys": PLAIN.but(sizes=(3, 8), views={"q": spread(2, 1, FAR)}),
}
GOLDEN = ["kda_plain_softplus", "kda_plain_bounded", "kda_spec_softplus", "kda_spec_bounded", "next/gdn_spec"]
SAMPLE = BASE.but(lengths=2, steps=2)
FAR_ABOVE_WORKSPACE = PLAIN.but(lengths=[1] * 70, heads=2, sizes=(128, 128))
MANY_LONG = PLAIN.but(lengths=[2] * 40 + [70], bounds=True, heads=2, sizes=(128, 128))
MANY_HEADS = PLAIN.but(lengths=[1], heads=96, sizes=(128, 128), dtypes={"state": BF16})


@st.composite
def _recipes(draw: st.DrawFn) -> Recipe:
    steps, lengths = draw(st.integers(1, 3)), draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))
    cells = len(lengths) * steps
    layouts = st.sampled_from([STRIDED, padded(8, 0, axis=0), swapped(0, 1)])
    return Recipe(
        lengths=lengths,
        steps=steps,
        slots=draw(st.permutations(range(-1, cells + 3)))[:cells],
        accepted=draw(st.booleans()),
        padding=draw(st.integers(0, 2)),
        heads=draw(st.integers(1, 2)),
        sizes=(draw(st.sampled_from([128, 72])), draw(st.sampled_from([8, 5, 16]))),
        lower_bound=draw(st.sampled_from([None, -5.0])),
        bias=draw(st.booleans()),
        views=draw(st.dictionaries(st.sampled_from([*PER_TOKEN, "state", "out"]), layouts, max_size=2)),
    )


def _cases() -> Iterator[Case]:
    for name, recipe in TABLE.items():
        yield Case(name, [recipe], clauses.values)
    for file in GOLDEN:
        label = file.removeprefix("kda_").removeprefix("next/").replace("_", "-")
        for name, dtype in {"fp32": FP32, "bf16": BF16}.items():
            builder = functools.partial(golden_kda, name=file, dtype=dtype)
            yield Case(f"golden/{label}-{name}", [builder], clauses.values)
    yield from clauses.general_cases("drafts", SAMPLE, BASE.but(lengths=40))
    yield Case(
        "graph-replay/strided-pool", [STRIDED_POOL, STRIDED_POOL.but(slots=[0, 7, -1, 1, 2])], clauses.graph_replay
    )
    yield alone.case("plain", PLAIN.but(lengths=[1] * 9, dtype=FP32), PER_TOKEN)
    yield alone.case("drafts-and-long", LONG.but(lengths=[2, 0, 5, 9], padding=1), PER_TOKEN)
    yield Case("bounded-memory/70-sequences", [FAR_ABOVE_WORKSPACE], clauses.bounded_memory)
    yield Case("bounded-memory/96-heads", [MANY_HEADS], clauses.bounded_memory)
    yield Case("bounded-memory/beyond-the-table", [MANY_LONG], clauses.bounded_memory)
    yield Case("graph-replay/beyond-the-table", [LONG, LONG.but(lengths=[2, 2, 66, 1, 0, 65, 4])], clauses.graph_replay)
    yield property_case("property/bf16", _recipes())


CASES = tuple(_cases())
