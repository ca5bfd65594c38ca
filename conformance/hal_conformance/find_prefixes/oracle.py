"""The expected result of `find_prefixes`, from plain lists."""

import collections
import itertools

import hal


def oracle(batch: hal.Batch, page_size: int | None) -> list[int]:
    found = [0] * len(batch)
    if batch.page_table is None or batch.is_sharded or not batch.page_table.numel():
        return found
    table = batch.page_table.tolist()
    rows = range(len(batch)) if batch.table_rows is None else batch.table_rows.tolist()
    lengths = {b: max(length, 0) for b, length in enumerate(batch.kv_lens.tolist()) if 0 <= rows[b] < len(table)}
    size = page_size or max([1, *(-(-length // len(table[0])) for length in lengths.values())])
    groups: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
    for b, length in lengths.items():
        if pages := table[rows[b]][: length // size]:
            groups[pages[0]][b] = pages
    for group in groups.values():
        first = group[min(group)]
        common = {b: _count_common(pages, first) for b, pages in group.items()}
        saved, best = max((n * (sum(other >= n for other in common.values()) - 1), n) for n in set(common.values()))
        for b in group:
            found[b] = best * size if saved and common[b] >= best else 0
    return found


def _count_common(pages: list[int], others: list[int]) -> int:
    return len([*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(pages, others, strict=False))])
