"""`find_prefixes`: which sequences begin with the same pages, and for how long."""

import torch

import hal
from hal_reference.declaring import kernel

BYTES_PER_ELEMENT = 48  # of the temporaries for one pair of sequences, or for one entry of the table


@kernel("find_prefixes")
@torch.inference_mode()
def find_prefixes(call: hal.FindPrefixesCall) -> None:
    batch, table = call.batch, call.batch.page_table
    assert table is not None
    count, width = len(batch), table.shape[1]
    rows = torch.arange(count, device=call.device) if batch.table_rows is None else batch.table_rows.long()
    lengths = batch.kv_lens.long().clamp(0, 2**31 - 1).masked_fill((rows < 0) | (rows >= len(table)), 0)
    rows = rows.clamp(0, len(table) - 1)
    page_sizes = (
        torch.full_like(lengths, call.page_size) if call.page_size else ((lengths - 1) // width + 1).clamp(min=1)
    )
    full_pages, first_pages = (lengths // page_sizes).clamp(max=width), table[rows, 0]
    step = max(1, call.workspace_bytes // (BYTES_PER_ELEMENT * max(count, width)))
    parts = [slice(start, start + step) for start in range(0, count, step)]
    sequences, columns = torch.arange(count, device=call.device), torch.arange(width, device=call.device)

    def in_group(part: slice) -> torch.Tensor:
        return (first_pages[part, None] == first_pages) & (full_pages > 0)

    def common_pages(part: slice) -> torch.Tensor:
        leaders = sequences.where(in_group(part), count - 1).amin(1)
        most = full_pages[part].minimum(full_pages[leaders])[:, None]
        return columns.where(table[rows[part]] != table[rows[leaders]], most).minimum(most).amin(1)

    common = torch.cat([*map(common_pages, parts)])
    saved = common * torch.cat([(in_group(part) & (common >= common[part, None])).sum(1) - 1 for part in parts])
    for part in parts:
        candidates = saved.where(in_group(part), 0)
        best = candidates.amax(1, keepdim=True)
        pages = common.where((candidates == best) & (best > 0), 0).amax(1)
        page_size = page_sizes.where(in_group(part) & (common >= pages[:, None]), 2**31).amin(1)
        call.out[part] = pages.where(common[part] >= pages, 0) * page_size
