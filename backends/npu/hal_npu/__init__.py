"""The Ascend backend. The kernels named `aclnn` call the vendor's fused operators, and `vanilla` is the reference.

Importing it does not import torch-npu.
"""

import hal
import hal_reference
from hal_npu import details, graphs, platform
from hal_npu.attention import chunked_prefill, decode
from hal_npu.capped import capped_decode
from hal_npu.chunked_gdn import chunked_kda
from hal_npu.indexer import indexer_topk, indexer_topk_fp8
from hal_npu.kda import recurrent_kda
from hal_npu.merge import merge_attention
from hal_npu.mla import mla_decode, sparse_mla
from hal_npu.mla_prefill import mla_prefill
from hal_npu.warmup import warmup
from hal_npu.writes import write_indexer, write_kv, write_mla

HAL_CONTRACT = 1

__all__ = [
    "capped_decode",
    "chunked_kda",
    "chunked_prefill",
    "decode",
    "hal_backend",
    "indexer_topk",
    "indexer_topk_fp8",
    "merge_attention",
    "mla_decode",
    "mla_prefill",
    "recurrent_kda",
    "sparse_mla",
    "warmup",
    "write_indexer",
    "write_kv",
    "write_mla",
]

globals().update(hal_reference.borrow(backend="npu", name="vanilla", preference=hal.Preference.PORTABLE))


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return hal.Platform(
        name="npu",
        device_type="npu",
        missing=platform.missing,
        device_name=platform.device_name,
        details=details.details,
        versions=details.versions,
        is_capturing=platform.is_capturing,
        capture=graphs.capture,
        page_size=128,
        mla_page_size=128,
        packs_mla_cache=False,
        caveat="so far only simulated; not yet run on Ascend hardware",
    )
