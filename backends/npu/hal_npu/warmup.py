"""The vendor's kernels come compiled. What remains is the fused attention's mask, and its workspace for a graph."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_npu import fused, graphs, mask, paged, platform


class Form(NamedTuple):
    """Of a decode on the fused attention."""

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
        return list(_prepare(call, torch.empty(0, device=call.device).device))  # which has an index


def _prepare(call: hal.WarmupCall, device: torch.device) -> Iterator[hal.Prepared]:
    if forms := call.reachable(_forms):
        is_new = not mask.is_built(device)
        mask.triangle(device)
        yield hal.Prepared("causal mask", f"{mask.SIZE} x {mask.SIZE}", is_new)
    if decodes := [form for form in forms if form is not None]:
        is_new, fresh = device not in graphs.spare_workspaces, [_workspace(form, call.spec, device) for form in decodes]
        kept = graphs.spare_workspaces[device] = max(graphs.spare_workspaces.get(device, fresh[0]), *fresh, key=len)
        yield hal.Prepared("attention workspace", f"{kept.nbytes} bytes", is_new)


def _forms(kernel: hal.Kernel, call: Any) -> Iterator[Form | None]:
    """None stands for a prefill, which needs the mask alone."""
    if kernel.name != "aclnn":
        return
    if kernel.op == "decode":
        yield Form(call.q.shape[1], call.cache.kv_heads, call.q.shape[2], 0, call.cache.page_size, call.q.dtype)
    elif kernel.op == "mla_decode":
        heads = fused.mla_heads(call.out.shape[1])
        yield Form(heads, 1, call.cache.latent_size, call.cache.rope_size, call.cache.page_size, call.out.dtype)
    elif kernel.op in ("chunked_prefill", "mla_prefill"):
        yield None


def _workspace(form: Form, spec: hal.ModelSpec, device: torch.device) -> torch.Tensor:
    """For the largest batch of decodes. Only the tensors' shapes count."""
    sequences, each = min(spec.max_batch, fused.MAX_SEQUENCES), spec.speculative_tokens + 1
    tensors = {}
    for query, key, size in [("query", "key", form.head_size), ("query_rope", "key_rope", form.rope_size)]:
        if size:
            tensors[query] = torch.empty(sequences * each, form.heads, size, dtype=form.dtype, device=device)
            tensors[key] = tensors[query].new_empty(1, form.page_size, form.kv_heads * size)
    return fused.largest_workspace(
        **tensors,
        **fused.settings(tensors["query"], form.kv_heads, 1.0, causal=True),
        **paged.lists([each] * sequences, [1] + [0] * (sequences - 1)),
        value=tensors["key"],
        block_table=torch.zeros(sequences, -(-spec.max_context // form.page_size), dtype=torch.int32, device=device),
        block_size=form.page_size,
    )
