"""The cases of `compressed_attention`.

- `known/`: prompts that end just before and on a group's end, and draft tokens that cross one.
- `option/`, `window/`, `positions/`: each kind of layer; windows from 1 key; lists with padding, repeats and strays.
- `model/`: DeepSeek-V4's sizes, in bf16 and in 584-byte rows.
- `dtype/`, `shape/`, `cache/`, `length/`: the formats; odd sizes; two pagings that differ; padding and empty sequences.
- `prompt/`, `split/`: many queries of a sequence; enough entries to divide among programs.
- `layout/`, `offset/`: misaligned and strided tensors; offsets past 2^31.
- `broken/`: bounds that either batch breaks, and batches that differ.
- `batch-invariance/`, `golden/`: a token's bits in any batch and any chunk; other projects' results.

The other groups are the shared checks of `harness.clauses`. A kernel may be compiled for each size and format, so most
cases keep to one.
"""

from collections.abc import Iterator

import torch

from hal_conformance.attention import batches, broken_bounds, invariance, patterns
from hal_conformance.attention.paging import BadPage, Paged, Unpaged
from hal_conformance.compressed_attention import golden
from hal_conformance.compressed_attention.recipe import Recipe
from hal_conformance.harness import clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.views import STRIDED, changed, padded, padded_pages, sparse_rows, transposed
from hal_conformance.mla import picks

FP32, FP16 = torch.float32, torch.float16
ALL = Recipe([150, 37, 70], [3, 1, 2], window=24, sinks=FP32)  # every visible entry counts
LISTED = ALL.but(listed=True, k=12)
V4 = ALL.but(sizes=(448, 64), heads=64, window=128, paging=Paged(64), entry_paging=Paged(64), lse=False)
BYTES = V4.but(fp8="exponents")
FLASH = {"kv_lens": [2600, 700], "q_lens": 2, "listed": True, "k": 512}
HEAVY = {"entry_ratio": 128, "entry_paging": Paged(2)}
FAR = 2**31 // (16 * 160) + 9  # pages, after which offsets pass 2^31

KNOWN = {
    "prompts-around-a-group": ALL.but(kv_lens=[3, 4, 5], q_lens=[3, 4, 5]),
    "prompts-around-a-group-of-128": ALL.but(kv_lens=[127, 128, 129], q_lens=[1, 2, 3], **HEAVY),
    "drafts-across-a-group": ALL.but(kv_lens=[17, 66], q_lens=4, window=2),
    "drafts-across-a-group-listed": LISTED.but(kv_lens=[17, 34], q_lens=4, window=2),
    "pages-behind-the-window": ALL.but(paging=Paged(4, garbage=True), entry_paging=Paged(16, garbage=True)),
}
OPTIONS = {
    "none": ALL.but(entry_ratio=None, sinks=None, lse=False, window=1),
    "window-only": ALL.but(entry_ratio=None),
    "all-entries": ALL,
    "listed-entries": LISTED,
    "no-sinks": LISTED.but(sinks=None, lse=False),
    "sinks-in-bf16": ALL.but(sinks=torch.bfloat16),
    "large-sinks": LISTED.but(sinks=90.0),
    "tensor-scale": ALL.but(scale=torch.tensor(0.11)),
    **{f"ratio-{ratio}": ALL.but(entry_ratio=ratio) for ratio in (1, 3)},
    "ratio-1-listed": LISTED.but(entry_ratio=1, kv_lens=[12, 3, 9]),
}
WINDOWS = {str(window): ALL.but(window=window) for window in (1, 64, 65, 2**40)}
POSITIONS = {
    **{
        pick.__name__.replace("_", "-"): LISTED.but(picks=[pick])
        for pick in (picks.holes, picks.repeats, picks.outside)
    },
    "only-last": LISTED.but(picks=[picks.only_last], k=131),
    "beyond-int32": LISTED.but(picks=[picks.beyond_int32], indices=torch.int64),
    "only-padding": LISTED.but(picks=[picks.stated()]),
    "unlisted-pages": LISTED.but(k=3, entry_paging=Paged(2, garbage=True)),
    **{f"k-{k}": LISTED.but(k=k) for k in (0, 1)},
}
MODELS = {
    "flash": V4.but(**FLASH),
    "flash-584": BYTES.but(**FLASH),
    "flash-584-ratio-128": BYTES.but(kv_lens=[9000, 100], q_lens=1, **HEAVY),
    "flash-584-some-decodes": BYTES.but(kv_lens=[2100, 700] * 4, q_lens=2, listed=True, k=512),
    "flash-584-many-decodes": BYTES.but(kv_lens=[300, 20] * 35, q_lens=2, listed=True, k=70, hints="maxima"),
    "flash-584-window-only": BYTES.but(entry_ratio=None),
    "flash-584-chunk": BYTES.but(kv_lens=[2300, 9], q_lens=[21, 1], listed=True, k=512, heads=8),
    "pro-584": BYTES.but(kv_lens=[4500], q_lens=1, listed=True, k=1024, heads=128),
    "pro-ratio-128": V4.but(kv_lens=[4100], q_lens=[6], heads=128, **HEAVY),
}
SMALL_BYTES = BYTES.but(kv_lens=[70, 9], q_lens=[2, 1], heads=4, window=24, paging=Paged(16), entry_paging=Paged(2))
DTYPES = {
    "fp16": LISTED.but(dtype=FP16),
    "fp32": ALL.but(dtype=FP32),
    "584": SMALL_BYTES,
    "584-listed": SMALL_BYTES.but(listed=True, k=12, gain=64.0),
    "584-fp16": SMALL_BYTES.but(dtype=FP16),
    "exponents-unpacked": ALL.but(fp8="exponents", packed=False),
    "fp8-one-scale": ALL.but(fp8="float", fp8_rope=True),
    "fp8-tensor-scale": LISTED.but(fp8="tensor", packed=False),
    "fp8-tiles": LISTED.but(fp8="fp32"),
    "int8": ALL.but(fp8="ue8m0", int8=True),
}
SHAPES = {
    "1-head": ALL.but(heads=1),
    "70-heads": LISTED.but(heads=70, kv_lens=[40], q_lens=2),
    "no-rope": ALL.but(sizes=(128, 0)),
    "odd": LISTED.but(sizes=(72, 24)),
}
CACHES = {
    "two-tensors": LISTED.but(packed=False),
    "token-tables": ALL.but(paging=Paged(1), entry_paging=Paged(1), indices=torch.int64),
    "table-rows-of-the-window": ALL.but(paging=Paged(table_rows=True)),
    "table-rows-of-the-entries": LISTED.but(entry_paging=Paged(3, table_rows=True)),
    "unpaged-window": LISTED.but(paging=Unpaged(gaps=True)),
    "unpaged-entries": ALL.but(entry_paging=Unpaged(gaps=True)),
    "full-table": ALL.but(kv_lens=[67, 64, 9], entry_paging=Paged(8, width=2)),
    "no-columns-for-entries": ALL.but(kv_lens=[3, 1, 2], entry_paging=Paged(width=0)),
    "no-room-for-entries": LISTED.but(kv_lens=[3, 1, 2], entry_paging=Unpaged()),
}
LENGTHS = {
    **batches.lengths(ALL),
    "padding": LISTED.but(padding=3),
    "empty-sequences": ALL.but(kv_lens=[0, 40, 9, 0], q_lens=[1, 1, 0, 0]),
    "more-queries-than-keys": ALL.but(kv_lens=[5, 1], q_lens=[7, 2], sinks=None),
    "maxima": ALL.but(hints="maxima"),
    "no-hints": LISTED.but(hints="none"),
}
PROMPTS = {
    "all-entries": ALL.but(kv_lens=[140, 9], q_lens=[140, 1], window=128),
    "listed": LISTED.but(kv_lens=[70, 400], q_lens=[70, 35], k=40, picks=[picks.top, picks.holes]),
    "ratio-128": ALL.but(kv_lens=[1100], q_lens=[90], window=128, pattern=patterns.tally, **HEAVY),
    "584": BYTES.but(kv_lens=[420, 900, 200], q_lens=[40, 1, 9], heads=4),
    "584-listed": BYTES.but(kv_lens=[900, 60], q_lens=[50, 70], heads=4, listed=True, k=100, gain=64.0),
    "584-more-queries-than-sms": BYTES.but(kv_lens=[300, 900, 70, 9], q_lens=[90, 8, 75, 1], heads=40, padding=3),
    "584-more-queries-than-sms-listed": BYTES.but(
        kv_lens=[60, 700], q_lens=[60, 90], heads=24, listed=True, k=200, picks=[picks.top, picks.holes]
    ),
    "many-queries": LISTED.but(kv_lens=[400, 9, 200], q_lens=[400, 1, 150], heads=1, padding=2),
    "584-window-only": BYTES.but(kv_lens=[300], q_lens=[24], entry_ratio=None),
    "584-ratio-128": BYTES.but(kv_lens=[1100], q_lens=[30], pattern=patterns.tally, **HEAVY),
    "exponents-unpacked": ALL.but(kv_lens=[140], q_lens=[90], window=64, fp8="exponents", packed=False),
}
SPLITS = {
    "small": ALL.but(kv_lens=[2400], q_lens=1, pattern=patterns.tally),
    "uneven": ALL.but(kv_lens=[20_000, 3, 3000], q_lens=1, pattern=patterns.tally),
    "rising": ALL.but(kv_lens=[9000], q_lens=2, pattern=patterns.rising),
    "listed": LISTED.but(kv_lens=[9000], q_lens=1, k=1024, pattern=patterns.tally),
}
LAYOUTS = {
    "strided": LISTED.but(views=dict.fromkeys(["q", "compressed.packed", "positions", "sinks", "out.0"], STRIDED)),
    "misaligned-entries": ALL.but(views={"compressed.packed": padded(1, 2)}),
    "transposed-tables": ALL.but(views=dict.fromkeys(["batch.page_table", "compressed_batch.page_table"], transposed)),
    "584-padded-pages": SMALL_BYTES.but(views=dict.fromkeys(["cache.packed", "compressed.packed"], padded_pages(560))),
    "584-misaligned-pages": SMALL_BYTES.but(entry_paging=Paged(3)),
}
OFFSETS = {
    "pages": ALL.but(
        kv_lens=[16],
        q_lens=2,
        paging=Paged(every=FAR),
        entry_paging=Paged(every=FAR),
        views=dict.fromkeys(["cache.packed", "compressed.packed"], sparse_rows(FAR)),
    )
}

SOUND = ALL.but(kv_lens=[150, 37, 70, 200, 90], q_lens=[2, 1, 2, 1, 2], padding=1, unused=0.5, hints="none")
BAD_PAGES = Paged(8, bad=[BadPage(0, -1, -1), BadPage(2, 0, "past the end")])
BROKEN = {
    "entry-pages": SOUND.but(entry_paging=BAD_PAGES),
    "entry-pages-listed": SOUND.but(entry_paging=BAD_PAGES, listed=True),
    "entry-pages-584-prompts": BYTES.but(kv_lens=[150, 70, 90], q_lens=50, heads=4, entry_paging=BAD_PAGES),
    "entry-pages-int64": SOUND.but(entry_paging=Paged(8, bad=[BadPage(3, 9, "plus 2^32")]), indices=torch.int64),
    "entries-beyond-the-table": SOUND.but(kv_lens=[132, 37, 131, 200, 90], entry_paging=Paged(8, width=4)),
    "entries-beyond-the-table-listed": SOUND.but(entry_paging=Paged(8, width=4), listed=True),
    "entries-without-a-table": SOUND.but(kv_lens=[150, 3, 4, 0, 2], entry_paging=Paged(8, width=0)),
    "entries-beyond-the-cache": SOUND.but(kv_lens=[90, 37, 70, 96, 100], entry_paging=Unpaged(longest=24)),
    "entry-table-rows": SOUND.but(
        entry_paging=Paged(8, table_rows=True), views={"compressed_batch.table_rows": changed({0: -1, 2: 8})}
    ),
    "other-lengths": SOUND.but(views={"compressed_batch.kv_lens": changed({0: 140, 2: 2**31 - 1})}),
    "other-queries": SOUND.but(views={"compressed_batch.q_starts": changed({1: 1})}),
    "other-queries-descend": SOUND.but(views={"compressed_batch.q_starts": changed({2: 0})}),
}

SAMPLE = LISTED.but(kv_lens=[300, 60, 170], varied=True)
LARGER = LISTED.but(kv_lens=[3000, 900], q_lens=[20, 1], k=100)


def _cases() -> Iterator[Case]:
    groups = {"known": KNOWN, "option": OPTIONS, "window": WINDOWS, "positions": POSITIONS, "model": MODELS}
    groups |= {"dtype": DTYPES, "shape": SHAPES, "cache": CACHES, "length": LENGTHS, "prompt": PROMPTS}
    groups |= {"split": SPLITS, "layout": LAYOUTS, "offset": OFFSETS, "broken": BROKEN}
    for group, table in groups.items():
        for name, recipe in table.items():
            yield Case(f"{group}/{name}", [recipe], clauses.values)
    yield from golden.cases()
    wide = ALL.but(window=128, entry_paging=Paged(8, width=96))
    yield from broken_bounds.main_cases(broken_bounds.sound(wide, 3, decode=False), "broken/")
    sound = SOUND.but(entry_paging=Paged(8, width=7, pages=30))
    bad = sound.but(entry_paging=Paged(8, width=7, pages=30, bad=BAD_PAGES.bad))
    yield Case("broken/replay-entry-pages", [sound, bad, sound, sound], broken_bounds.INEXACT_CAPTURE)
    for name, recipe in {"all-entries": ALL, "listed": LISTED}.items():
        neighbours = batches.neighbours(recipe.but(kv_lens=[900]), 2, decode=False)
        yield Case(f"batch-invariance/{name}", neighbours, clauses.batch_invariance)
    cuts = batches.cuts(ALL.but(kv_lens=[700], q_lens=[40]), decode=False)
    yield Case("batch-invariance/any-cut", cuts, invariance.same_in_any_cut)
    yield from clauses.general_cases("listed", SAMPLE, LARGER)
    yield Case("capture/all-entries", [SAMPLE.but(listed=False)] * 3, clauses.capture)
    many = ALL.but(kv_lens=[30_000], q_lens=1, entry_ratio=1, entry_paging=Paged(64))
    yield Case("bounded-memory/entries", [many], clauses.bounded_memory)


CASES = tuple(_cases())
