"""The cases of `compress_kv`.

- `known/`: prompts that end just before and on a group's end, and draft tokens that cross one or outgrow a ring.
- `option/`, `ratio/`, `model/`: the bias and the overlap; groups of 1 to 130 tokens; DeepSeek-V4's three compressors.
- `dtype/`, `shape/`, `value/`: each dtype; odd widths; gates that are 0, large or -inf.
- `cache/`, `length/`: the history's paging; padding, empty sequences and many sequences.
- `layout/`, `offset/`: misaligned and strided tensors; offsets past 2^31.
- `broken/`, `stale/`: pages, lengths and query starts out of bounds; host lengths that differ from the device's.
- `workspace/`, `golden/`: a workspace that holds less than an entry; other projects' results.

The other groups are the shared checks of `harness.clauses`.
"""

import functools
import math
from collections.abc import Iterator

import torch

from hal_conformance.attention import batches, broken_bounds
from hal_conformance.attention.paging import Paged, Unpaged
from hal_conformance.compress_kv.problem import golden
from hal_conformance.compress_kv.recipe import Recipe, Ring
from hal_conformance.harness import alone, clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.views import STRIDED, broadcast, padded, sparse_rows, spread, transposed
from hal_conformance.harness.workspace import within

BF16 = torch.bfloat16
BASE = Recipe([150, 36, 70], [9, 1, 3])
HEAVY = BASE.but(group=128, overlap=False, kv_lens=[390, 128, 300], q_lens=[270, 1, 2])
TENSORS = ["kv", "gates", "bias", "history.k", "history.v", "out"]
FAR = 2**31 // (16 * 128) + 9  # pages, after which offsets pass 2^31


def _mostly_masked(gates: torch.Tensor) -> torch.Tensor:
    """Put -inf in two of three rows. A group of 4 tokens keeps a finite gate unless two steps divide it."""
    return gates.masked_fill(torch.arange(len(gates))[:, None] % 3 < 2, -math.inf)


GROUPS = {
    "known": {
        "prompts-around-a-group": BASE.but(kv_lens=[3, 4, 5, 8], q_lens=[3, 4, 5, 8]),
        "prompts-around-a-group-of-128": HEAVY.but(kv_lens=[127, 128], q_lens=[127, 128]),
        "drafts-across-a-group": BASE.but(kv_lens=[16, 17, 18, 19, 6], q_lens=4),
        "drafts-in-a-ring": BASE.but(kv_lens=[40, 41, 42, 43], q_lens=4, paging=Ring(4, count=3)),
        "chunk-longer-than-the-ring": BASE.but(kv_lens=[62], q_lens=[23], paging=Ring(4, count=2)),
    },
    "option": {
        "none": BASE.but(kv_lens=[8], q_lens=[8], overlap=False, bias=None),
        "no-overlap": BASE.but(overlap=False),
        "no-bias": BASE.but(bias=None),
        "bias-in-bf16": BASE.but(bias=BF16),
    },
    "ratio": {
        **{str(group): BASE.but(group=group) for group in (1, 3, 18)},
        "128": HEAVY,
        "130-with-overlap": HEAVY.but(group=130, overlap=True),
    },
    "model": {
        "ratio-4": BASE.but(size=512, kv_lens=[700, 64], q_lens=[70, 1], paging=Paged(4)),
        "ratio-128": HEAVY.but(size=512, paging=Paged(8)),
        "indexer": BASE.but(size=128, q_lens=2, paging=Paged(4)),
    },
    "dtype": {"bf16": BASE.but(dtype=BF16), "fp16": BASE.but(dtype=torch.float16)},
    "shape": {str(size): BASE.but(size=size) for size in (1, 77, 264)},
    "value": {
        "gates-of-0": BASE.but(gates=torch.zeros_like, bias=None),
        "large-gates": BASE.but(gates=lambda gates: 60 * gates),
        "very-negative-gates": BASE.but(kv_lens=[4, 9], q_lens=[4, 9], gates=lambda gates: gates - 300),
        "masked-gates": BASE.but(kv_lens=[24], q_lens=[24], gates=_mostly_masked),
    },
    "cache": {
        "token-table": BASE.but(paging=Paged(1, table_rows=True, garbage=True), indices=torch.int64),
        "pages-of-3": BASE.but(paging=Paged(3, garbage=True)),
        "unpaged": BASE.but(paging=Unpaged(gaps=True)),
    },
    "length": {
        **batches.lengths(BASE),
        "padding": BASE.but(padding=21),
        "empty-sequences": BASE.but(kv_lens=[0, 40, 8, 0], q_lens=[1, 1, 0, 0]),
        "more-tokens-than-positions": BASE.but(kv_lens=[5, 1], q_lens=[11, 2]),
        "every-token-completes": BASE.but(kv_lens=[4, 8, 12, 16, 20, 24], q_lens=1),
        "two-tokens-in-two-groups": BASE.but(kv_lens=[5, 9, 13, 17, 21], q_lens=[2] * 5),
        "300-sequences": BASE.but(kv_lens=range(3, 303), q_lens=[1, 3, 0] * 100),
    },
    "layout": {
        "strided": BASE.but(views=dict.fromkeys([*TENSORS, "batch.kv_lens"], STRIDED)),
        "misaligned": BASE.but(views=dict.fromkeys(["gates", "history.k"], padded(1, 2))),
        "one-projection": BASE.but(views={"kv": padded(0, 128), "gates": padded(128, 0)}),
        "transposed": BASE.but(views=dict.fromkeys(["kv", "bias", "batch.page_table"], transposed)),
        "stride-0": BASE.but(views={"gates": broadcast(0), "bias": broadcast(1)}),
    },
    "offset": {
        "pages": BASE.but(
            kv_lens=[12],
            q_lens=1,
            dtype=BF16,
            paging=Paged(every=FAR),
            views=dict.fromkeys(TENSORS[3:5], sparse_rows(FAR)),
        ),
        "rows": BASE.but(kv_lens=[8], q_lens=3, dtype=BF16, views={"kv": spread(2**30 + 512, 1)}),
    },
}
SAMPLE = BASE.but(kv_lens=[300, 60, 170], varied=True)


def _cases() -> Iterator[Case]:
    for group, table in GROUPS.items():
        for name, recipe in table.items():
            yield Case(f"{group}/{name}", [recipe], clauses.values)
    for name in ("overlap", "plain"):
        for suffix, dtype in {"fp32": torch.float32, "bf16": BF16}.items():
            yield Case(f"golden/{name}-{suffix}", [functools.partial(golden, name, dtype)], clauses.values)
    yield from broken_bounds.unsharded_cases(broken_bounds.sound(BASE, 5, decode=False))
    yield Case("workspace/less-than-an-entry", [BASE.but(kv_lens=[12], q_lens=[5])], within(20_000))
    yield from clauses.general_cases("overlap", SAMPLE, BASE.but(kv_lens=[900, 90], q_lens=[200, 1]))
    yield alone.case("overlap", BASE.but(kv_lens=[150, 36, 72], hints="none"), ["kv", "gates"])
    decodes = HEAVY.but(size=512, kv_lens=[128] * 20, q_lens=1, paging=Paged(64))
    yield Case("bounded-memory/history", [decodes], clauses.bounded_memory)


CASES = tuple(_cases())
