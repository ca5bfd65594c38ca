"""The reference backend: plain torch, on any device. Every other backend falls back to it.

Its kernels work in blocks of bounded memory, read no device value on the host, and can be captured in a graph.
"""

import torch

import hal
from hal_reference.attention import chunked_prefill, decode
from hal_reference.attn_res import attn_res
from hal_reference.candidates import merge_topk, pack_topk
from hal_reference.declaring import borrow
from hal_reference.indexer import indexer_scores, indexer_topk
from hal_reference.merge_attention import merge_attention
from hal_reference.mla import mla_decode, sparse_mla
from hal_reference.mla_prefill import mla_prefill
from hal_reference.recurrent_kda import recurrent_kda
from hal_reference.topk import topk
from hal_reference.writes import write_indexer, write_kv, write_mla

HAL_CONTRACT = 1

__all__ = [
    "attn_res",
    "borrow",
    "chunked_prefill",
    "decode",
    "hal_backend",
    "indexer_scores",
    "indexer_topk",
    "merge_attention",
    "merge_topk",
    "mla_decode",
    "mla_prefill",
    "pack_topk",
    "recurrent_kda",
    "sparse_mla",
    "topk",
    "write_indexer",
    "write_kv",
    "write_mla",
]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return hal.Platform(
        name="reference", device_type=None, preference=hal.Preference.REFERENCE, is_capturing=_is_capturing
    )
