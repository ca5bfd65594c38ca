"""Warmup. The vendor's kernels come compiled, so it builds the attention mask, a workspace and KDA's binding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_npu import fused, graphs, kda, mask, paged, platform


class DecodeShape(NamedTuple):
    """The sizes of a decode on the fused attention, which decide its workspace."""

    heads: int
    kv_heads: int
    head_size: int
    rope_size: int
    page_size: int
    dtype: torch.dtype


@hal.hookimpl
def warmup(call: hal.WarmupCall) -> list[hal.Prepared]:
    if call.device is None:
        return []
    with torch.inference_mode(), platform.npu().device(call.device):
        return list(_prepare(call, torch.empty(0, device=call.device).device))  # a tensor's device has an index


def _prepare(call: hal.WarmupCall, device: torch.device) -> Iterator[hal.Prepared]:
    had_kda = kda.is_loaded()  # choosing a kernel may load it
    if shapes := call.reachable(_shapes):
        is_new = not mask.is_built(device)
        mask.triangle(device)
        yield hal.Prepared("causal mask", f"{mask.SIZE} x {mask.SIZE}", is_new)
    if decodes := [shape for shape in shapes if shape is not None]:
        is_new, fresh = (
            device not in graphs.spare_workspaces,
            [_workspace(shape, call.spec, device) for shape in decodes],
        )
        kept = graphs.spare_workspaces[device] = max(graphs.spare_workspaces.get(device, fresh[0]), *fresh, key=len)
        yield hal.Prepared("attention workspace", f"{kept.nbytes} bytes", is_new)
    if call.reachable(_is_fused_kda):
        kda.load(device)
        yield hal.Prepared("recurrent_kda", "CANN's binding", not had_kda)


def _is_fused_kda(kernel: hal.Kernel, call: Any) -> Iterator[bool]:
    if (kernel.op, kernel.name) == ("recurrent_kda", "aclnn"):
        yield True


def _shapes(kernel: hal.Kernel, call: Any) -> Iterator[DecodeShape | None]:
    """Yield the shape of a fused decode, or None for a fused prefill, which needs only the mask."""
    if kernel.name != "aclnn":
        return
    if kernel.op == "decode":
        yield DecodeShape(call.q.shape[1], call.cache.kv_heads, call.q.shape[2], 0, call.cache.page_size, call.q.dtype)
    elif kernel.op == "mla_decode":
        heads = fused.mla_heads(call.out.shape[1])
        yield DecodeShape(heads, 1, call.cache.latent_size, call.cache.rope_size, call.cache.page_size, call.out.dtype)
    elif kernel.op in ("chunked_prefill", "mla_prefill"):
        yield None


def _workspace(shape: DecodeShape, spec: hal.ModelSpec, device: torch.device) -> torch.Tensor:
    """Allocate the workspace for the largest batch of decodes. Only the tensors' shapes matter."""
    sequences, each = min(spec.max_batch, fused.MAX_SEQUENCES), spec.speculative_tokens + 1
    tensors = {}
    for query, key, size in [("query", "key", shape.head_size), ("query_rope", "key_rope", shape.rope_size)]:
        if size:
            tensors[query] = torch.empty(sequences * each, shape.heads, size, dtype=shape.dtype, device=device)
            tensors[key] = tensors[query].new_empty(1, shape.page_size, shape.kv_heads * size)
    return fused.largest_workspace(
        **tensors,
        **fused.settings(tensors["query"], shape.kv_heads, 1.0, causal=True),
        **paged.lists([each] * sequences, [1] + [0] * (sequences - 1)),
        value=tensors["key"],
        block_table=torch.zeros(sequences, -(-spec.max_context // shape.page_size), dtype=torch.int32, device=device),
        block_size=shape.page_size,
    )
