"""Compressed attention in two passes: over the entries in fp32, and then over the window, which goes on from there."""

import torch

import hal
from hal_reference import mla
from hal_reference.declaring import kernel
from hal_reference.softmax import attend, attend_unmarked
from hal_reference.tiles import Attention, CacheSlots

OPTIONS = [option for option in mla.OPTIONS if option != "shard"]


@kernel("compressed_attention", options=[*OPTIONS, "sinks", "compressed", "positions"])
def compressed_attention(call: hal.CompressedAttentionCall) -> None:
    entries, compressed, batch = None, call.compressed, call.compressed_batch
    lists_none = call.positions is not None and not call.positions.shape[1]
    if compressed is not None and batch is not None and batch.most_keys(compressed) and not lists_none:
        entries = attend_unmarked(_over(call, compressed, batch)._replace(positions=call.positions), torch.float32)
    window = _over(call, call.cache, call.batch)._replace(window=call.window, sinks=call.sinks, earlier=entries)
    with torch.inference_mode():
        attend(window, call.broken_rows())


def _over(call: hal.CompressedAttentionCall, cache: hal.MLACache, batch: hal.Batch) -> Attention:
    """Return causal attention to all the rows of one of the call's caches."""

    def read(slots: CacheSlots) -> tuple[torch.Tensor, torch.Tensor]:
        rows = mla.read_mla_rows(cache, slots)
        return rows, rows

    return Attention(
        call.q, cache, batch, call.scale, True, call.batch_invariant, call.out, call.lse, call.workspace_bytes,
        kv_heads=1, read=read, bytes_per_key=mla.mla_row_bytes(cache),
    )  # fmt: skip
