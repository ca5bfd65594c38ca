"""The cases of `chunked_kda`. Those about slots and bounds are in `state_slots.cases`.

- `known/`: decays whose inverse overflows, and one repeated key, which fills the triangle with ones.
- `option/`, `gdn/`, `dtype/`: both kinds of gate; grouped heads and one gate for each head; mixed dtypes.
- `length/`, `split/`: lengths around the edges of chunks; prompts long enough for a kernel to split them.
- `size/`, `value/`: Kimi's and odd sizes; norms near the epsilon, spikes and extreme gates.
- `real/`: many of the others again with heads of 128, for the kernels that take only that size.
- `layout/`, `offset/`: a leading axis; misaligned, strided and broadcast tensors; offsets past 2^31.
- `golden/`, `property/`: other projects' results; small calls drawn by Hypothesis.

The other groups are the shared checks of `harness.clauses`.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from hypothesis import strategies as st

from hal_conformance.chunked_kda.problem import ChunkedKDAProblem
from hal_conformance.chunked_kda.recipe import Recipe
from hal_conformance.harness import alone, clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.context import RunContext
from hal_conformance.harness.problem import Problem, Tensors
from hal_conformance.harness.properties import property_case
from hal_conformance.harness.views import STRIDED, broadcast, padded, spread, swapped, transposed
from hal_conformance.harness.workspace import within
from hal_conformance.outcome import NotRun
from hal_conformance.recurrent_kda.cases import FAR, SMALL, extreme_gates, near_the_epsilon, one_slow_key, spikes
from hal_conformance.recurrent_kda.problem import PER_TOKEN, golden_kda
from hal_conformance.state_slots.cases import PROMPTS

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def strongest_decay(tensors: Tensors) -> None:
    """Hold every other channel's gate at its bound."""
    tensors["raw_g"][..., ::2] = 50


def strong_decay_in_places(tensors: Tensors) -> None:
    """Hold a few channels' gates at their bound for 4, 8, 16 and then 32 tokens, each stretch in a chunk of its own."""
    for chunk, count in enumerate((4, 8, 16, 32)):
        tensors["raw_g"][64 * chunk + 13 : 64 * chunk + 13 + count, :, chunk::17] = 50


def one_reset(tensors: Tensors) -> None:
    """Let one token wipe the state. A running sum of gates then loses the small ones after it."""
    tensors["raw_g"][3] = 1e6


def long_memory(tensors: Tensors) -> None:
    """Let the state change so slowly that a prompt's first tokens still show after a thousand."""
    tensors["raw_beta"].sub_(5)
    tensors["raw_g"].sub_(4)
    tensors["A_log"].zero_()


def neutral_beta(tensors: Tensors) -> None:
    tensors["raw_beta"].zero_()


BASE = Recipe()
EXACT = BASE.but(dtype=FP32)
HEADS = BASE.but(heads=2)
LONG = BASE.but(lengths=[70])
GDN = LONG.but(heads=2, group=2, head_gate=True, lower_bound=None)
REAL = BASE.but(lengths=[130, 3], sizes=(128, 128), fused=True, offsets=[64, 0])
SPLIT = BASE.but(lengths=[3, 1100], pattern=long_memory, offsets=[[0, 0, 0], [512, 5, 901]])
TABLE = {name: BASE.but(**changes) for name, changes in PROMPTS.items()} | {
    "known/strongest-decay": LONG.but(pattern=strongest_decay),
    "known/strong-decay-in-places": BASE.but(lengths=[250], lower_bound=-9.0, pattern=strong_decay_in_places),
    "known/one-key": LONG.but(pattern=one_slow_key),
    "known/one-key-gdn": GDN.but(pattern=one_slow_key),
    "known/one-reset": EXACT.but(lengths=[20], lower_bound=None, pattern=one_reset),
    "known/one-reset-gdn": GDN.but(pattern=one_reset),
    "option/none": EXACT.but(lower_bound=None, bias=False, initial=False, pattern=neutral_beta),
    "option/bounded": EXACT.but(lengths=[20, 2], slowness=0.0),
    "option/softplus": LONG.but(lower_bound=None, slowness=0.0),
    "option/low-bound": LONG.but(lower_bound=-20.0, pattern=strongest_decay),
    "gdn/grouped": BASE.but(lengths=[7], heads=4, group=2),
    "gdn/checkpoints": GDN.but(offsets=[[64, 17, 66]]),
    "gdn/bounded": GDN.but(group=1, lower_bound=-5.0, bias=False, initial=False),
    "gdn/fp32": GDN.but(lengths=[20], dtype=FP32),
    "gdn/fp16": GDN.but(dtype=FP16, pattern=lambda x: [x[name].mul_(999) for name in "qk"]),
    "dtype/bf16-state": LONG.but(dtypes={"state": BF16}),
    "dtype/fp16": LONG.but(dtype=FP16, dtypes={"state": FP16}),
    "dtype/parameters": HEADS.but(dtypes={"raw_g": FP32, "raw_beta": FP32, "A_log": BF16, "dt_bias": FP16}),
    "length/chunk-edges": EXACT.but(lengths=[63, 64, 65, 1, 129, 16, 17], padding=2),
    "length/chunk-edges-bf16": BASE.but(lengths=[63, 64, 65, 1, 129, 16, 17], padding=2),
    "split/kda": SPLIT,
    "split/gdn": SPLIT.but(head_gate=True, lower_bound=None, initial=False),
    "split/many-empty": BASE.but(lengths=[800] + [0] * 127, sizes=(16, 16), pattern=long_memory),
    "split/two-prompts": EXACT.but(lengths=[330, 290], pattern=long_memory, padding=40),
    "size/kimi": REAL.but(leading_axis=True),
    "size/qwen": REAL.but(heads=4, group=2, head_gate=True, lower_bound=None, dtypes={"state": BF16}),
    "size/1-1": BASE.but(sizes=(1, 1)),
    "size/100-13": LONG.but(sizes=(100, 13)),
    "size/256-136": BASE.but(lengths=[40], sizes=(256, 136)),
    "value/near-the-epsilon": EXACT.but(pattern=near_the_epsilon),
    "value/spikes": LONG.but(pattern=spikes),
    "value/spikes-gdn": GDN.but(pattern=spikes),
    "value/extreme-softplus": EXACT.but(lengths=[20], pattern=extreme_gates, lower_bound=None),
    "layout/heads-outside": HEADS.but(views=dict.fromkeys([*PER_TOKEN, "state", "out"], swapped(0, 1))),
    "layout/misaligned-gdn": GDN.but(views={"k": padded(1, 7), "v": padded(3, 0), "out": padded(1, 2)}),
    "layout/transposed-state": BASE.but(views={"state": transposed}),
    "layout/strided": HEADS.but(views=dict.fromkeys([*PER_TOKEN, *SMALL, "state", "out"], STRIDED)),
    "layout/stride-0": HEADS.but(views={"q": broadcast(1), "raw_g": broadcast(2), "A_log": broadcast(0)}),
    # Each stride fits 32 bits, and its product with an index does not.
    "offset/slots": BASE.but(slots=[2, 1], pool=3, dtypes={"state": BF16}, views={"state": spread(FAR, 512, 32, 1)}),
    "offset/tokens": BASE.but(lengths=[3], views={"k": spread(FAR, 32, 1)}),
}
AGAIN_AT_128 = """
    slots/null slots/past-the-end length/padding bounds/descending initial/none initial/shared-prefix
    checkpoint/any-order checkpoint/skipped checkpoint/over-the-start known/strongest-decay known/strong-decay-in-places
    known/one-key known/one-key-gdn known/one-reset-gdn option/softplus option/low-bound gdn/grouped gdn/checkpoints
    gdn/bounded dtype/bf16-state length/chunk-edges-bf16 split/kda split/gdn split/many-empty value/spikes
    value/spikes-gdn
"""
TABLE |= {f"real/{name.replace('/', '-')}": TABLE[name].but(sizes=REAL.sizes) for name in AGAIN_AT_128.split()}
TABLE |= {
    "real/extreme-softplus": REAL.but(pattern=extreme_gates, lower_bound=None),
    "real/parameters": REAL.but(heads=2, dtypes={"raw_beta": FP32, "A_log": BF16, "dt_bias": FP16}),
    "real/values-of-256": REAL.but(lengths=[70, 3], sizes=(128, 256), heads=2),
    "real/heads-outside": REAL.but(heads=2, views=dict.fromkeys([*PER_TOKEN, "state", "out"], swapped(0, 1))),
    # 20 sequences times 8 heads need more CTAs than an H100 has SMs.
    "real/many-prompts": REAL.but(lengths=[1] * 19 + [66], heads=8, group=2, offsets=None),
    "real/many-prompts-gdn": REAL.but(lengths=[1] * 19 + [66], heads=8, group=2, offsets=None, head_gate=True),
}
GOLDEN = ["gdn_prefill", "kda_prefill_bounded", "kda_prefill_softplus"]
SAMPLE = BASE.but(lengths=2, offsets=[3, 1])
ABOVE_WORKSPACE = BASE.but(lengths=[200, 1, 60], heads=6, group=3, sizes=(128, 128))
MANY_PROGRAMS = BASE.but(lengths=[1] * 700, heads=96, sizes=(16, 16))  # N * H passes what a grid's second axis takes


def on_accelerators(ctx: RunContext, problems: Sequence[Problem]) -> None:
    """Check `MANY_PROGRAMS`, which is built only where it runs."""
    if ctx.device.where.type == "cpu" or ctx.target.hardware.execution != "native":
        raise NotRun("only an accelerator has a grid to overflow")
    Case("size/many-programs", [MANY_PROGRAMS], clauses.values).run(ctx)


@st.composite
def _recipes(draw: st.DrawFn) -> Recipe:
    lengths = draw(st.lists(st.integers(0, 40), min_size=1, max_size=2))
    return Recipe(
        lengths=lengths,
        initial=draw(st.booleans()),
        offsets=[[draw(st.integers(0, length + 1)) for _ in range(2)] for length in lengths],
        padding=draw(st.integers(0, 2)),
        head_gate=draw(st.booleans()),
        lower_bound=draw(st.sampled_from([None, -5.0])),
    )


def _cases() -> Iterator[Case]:
    for name, recipe in TABLE.items():
        yield Case(name, [recipe], clauses.values)
    for file in GOLDEN:
        for name, dtype in {"fp32": FP32, "bf16": BF16}.items():
            builder = functools.partial(golden_kda, name=f"next/{file}", dtype=dtype, kind=ChunkedKDAProblem)
            yield Case(f"golden/{file.replace('_', '-')}-{name}", [builder], clauses.values)
    yield from clauses.general_cases("prompts", SAMPLE, BASE.but(lengths=20))
    yield Case("graph-replay/real", [SAMPLE.but(sizes=REAL.sizes)] * 2, clauses.graph_replay)
    yield alone.case("real", REAL.but(lengths=[70, 0, 3], offsets=[5, 0, 2], fused=False), PER_TOKEN)
    yield alone.case("short", EXACT.but(lengths=[21, 0, 70, 3], offsets=[5, 0, 9, 0]), PER_TOKEN)
    yield alone.case("long", BASE.but(lengths=[1100, 300, 900]), PER_TOKEN)
    yield Case("size/many-programs", [], on_accelerators)
    yield Case("gdn/small-workspace", [GDN.but(heads=4)], within(1))
    yield Case("real/small-workspace", [GDN.but(heads=4, sizes=REAL.sizes)], within(1))
    yield Case("bounded-memory/6-heads", [ABOVE_WORKSPACE], clauses.bounded_memory)
    yield property_case("property/bf16", _recipes())


CASES = tuple(_cases())
