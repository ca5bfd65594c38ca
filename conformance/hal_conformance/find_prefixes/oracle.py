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
    sizes = {b: page_size or max(1, -(-length // len(table[0]))) for b, length in lengths.items()}
    groups: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
    for b, length in lengths.items():
        if pages := table[rows[b]][: length // sizes[b]]:
            groups[pages[0]][b] = pages
    for group in groups.values():
        first = group[min(group)]
        common = {b: _count_common(pages, first) for b, pages in group.items()}
        saved, best = max((n * (sum(other >= n for other in common.values()) - 1), n) for n in set(common.values()))
        sharers = [b for b in group if saved and common[b] >= best]
        for b in sharers:
            found[b] = best * min(sizes[other] for other in sharers)
    return found


def _count_common(pages: list[int], others: list[int]) -> int:
    return len([*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(pages, others, strict=False))])
