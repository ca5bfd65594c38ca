"""The cases of `find_prefixes`.

- `known/`: small tables whose answers can be worked out by hand.
- `size/`, `layout/`: random groups, in large batches and wide tables, and with every kind of index tensor.
"""

from collections.abc import Iterator

import torch

from hal import Shard
from hal_conformance.find_prefixes.problem import Recipe
from hal_conformance.harness import clauses
from hal_conformance.harness.case import Case
from hal_conformance.harness.views import STRIDED, swapped

BASE = Recipe()
VECTORS = ("batch.kv_lens", "batch.page_table", "batch.table_rows", "out")
TABLE = {
    "known/two-groups": BASE.but(stated=([[1, 2, 3], [5, 6, 7], [1, 2, 4], [5, 8, 9], [10, 2, 3]], [48] * 5)),
    "known/padding-is-not-shared": BASE.but(stated=([[1, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]], [20, 31, 0, 0])),
    "known/outlier-left-out": BASE.but(stated=([[1, 2, 3, 4], [1, 7, 8, 9], [1, 2, 3, 5], [1, 2, 3, 6]], [64] * 4)),
    "known/tie": BASE.but(stated=([[1, 2, 3], [1, 2, 4], [1, 5, 6]], [48] * 3)),
    "known/longer-than-the-table": BASE.but(stated=([[1, 2], [1, 2]], [100, 2**31 - 1])),
    "known/a-broken-length-misleads-no-other": BASE.but(
        stated=([[1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 7, 8]], [128, 64, 64]), knows_page_size=False
    ),
    "size/small": BASE,
    "size/no-page-size": BASE.but(knows_page_size=False),
    "size/one-sequence": BASE.but(count=1),
    "size/no-sequences": BASE.but(count=0),
    "size/wide": BASE.but(width=3000, page_size=1),
    "size/1100-sequences": BASE.but(count=1100, knows_page_size=False),
    "layout/table-rows": BASE.but(count=30, table_rows=True),
    "layout/int64": BASE.but(table_rows=True, indices=torch.int64, page_step=2**32),
    "layout/strided": BASE.but(table_rows=True, views=dict.fromkeys(VECTORS, STRIDED)),
    "layout/transposed-table": BASE.but(views={"batch.page_table": swapped(0, 1)}),
    "layout/sharded": BASE.but(shard=Shard(1, 2)),
}
LARGE = BASE.but(count=600, width=2000)


def _cases() -> Iterator[Case]:
    for name, recipe in TABLE.items():
        yield Case(name, [recipe], clauses.values)
    yield from clauses.general_cases("small", BASE, LARGE)
    yield Case("bounded-memory/large", [LARGE], clauses.bounded_memory)


CASES = tuple(_cases())
