"""`npu_attention_update`."""

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need


def attention_update(lse, local_out, update_type):
    limits.runs_on("A2", "A3", "A5")
    need(update_type in (0, 1), "update_type must be 0 or 1")
    need(1 <= len(lse) == len(local_out) <= 16, "there must be 1 to 16 parts")
    limits.tensors([torch.float32], **{f"lse[{n}]": part for n, part in enumerate(lse)})
    limits.tensors([torch.float32, *limits.HALVES], **{f"local_out[{n}]": part for n, part in enumerate(local_out)})
    logs, outs = torch.stack(lse), torch.stack(local_out)
    need(logs.ndim == 2 and outs.shape[:-1] == logs.shape, "the parts must be [rows] and [rows, D]")
    need(outs.shape[2] in range(8, 513, 8), "D must be a multiple of 8, at most 512")
    need(logs.isfinite().all(), "what an LSE that is not finite does is not documented")
    merged = (logs.softmax(0)[..., None] * outs.float()).sum(0).to(outs.dtype)
    return merged, logs.logsumexp(0) if update_type else None
