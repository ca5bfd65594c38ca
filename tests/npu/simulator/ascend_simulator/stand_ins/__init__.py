"""The fused kernels, on the CPU, as the vendor's documents describe them. They share no code with hal.

Each raises `Refused` where a call breaks a documented limit, as torch-npu's host code checks few of them. Where the
documents leave a result open, it is the most awkward one: NaN for a row without keys, and a tie for the later key.
"""

import inspect

import torch

from ascend_simulator.stand_ins import attention, chunked, indexer, merge, recurrent, scatter, sparse
from ascend_simulator.stand_ins.limits import Refused

BY_NAME = {
    "npu_attention_update": merge.attention_update,
    "npu_chunk_gated_delta_rule": chunked.chunk_gated_delta_rule,
    "npu_fused_infer_attention_score_v2": attention.fused_infer_attention_score_v2,
    "npu_kv_quant_sparse_flash_attention": sparse.kv_quant_sparse_flash_attention,
    "npu_lightning_indexer": indexer.lightning_indexer,
    "npu_quant_lightning_indexer": indexer.quant_lightning_indexer,
    "npu_scatter_nd_update_": scatter.scatter_nd_update_,
    "npu_scatter_pa_kv_cache": scatter.scatter_pa_kv_cache,
    "npu_sparse_flash_attention": sparse.sparse_flash_attention,
    "recurrent_kda": recurrent.recurrent_kda,
}


def operator(name):
    return getattr(torch.ops.npu if name.startswith("npu_") else torch.ops.cann_ops_transformer, name, None)


def find(operator):
    """Return an operator's stand-in, with the schema's defaults. Arguments that it lacks must keep their defaults."""
    name, parameters = operator.overloadpacket.__name__, operator._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    known = inspect.signature(BY_NAME[name]).parameters

    def stand_in(*args, workspace=None, out=None, **kwargs):
        given = dict(zip(defaults, args, strict=False)) | kwargs
        if unknown := sorted(given.keys() - known.keys()):
            raise Refused(f"{unknown} are not simulated")
        # An older torch-npu's schema may lack an argument.
        return BY_NAME[name](**{key: given.get(key, defaults.get(key)) for key in known})

    return stand_in
