"""The reference backend: plain torch, on any device. Every other backend falls back to it.

Its kernels work in blocks of bounded memory, read no device value on the host, and can be captured in a graph.
"""

import torch

import hal
from hal_reference.attention import chunked_prefill, decode
from hal_reference.merge_attention import merge_attention
from hal_reference.topk import topk
from hal_reference.write_kv import write_kv

HAL_CONTRACT = 1

__all__ = ["chunked_prefill", "decode", "hal_backend", "merge_attention", "topk", "write_kv"]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return hal.Platform(
        name="reference", device_type=None, preference=hal.Preference.REFERENCE, is_capturing=_is_capturing
    )
