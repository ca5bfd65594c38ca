"""The reference backend: plain torch, on any device. Every other backend falls back to it.

Its kernels work in blocks of bounded memory, read no device value on the host, and can be captured in a graph.

Besides the kernels and `borrow`, it exports building blocks for a backend whose own kernel covers only a part of an
operation: `store_states` and the names with `kda` for the delta rule, `to_int8` for `write_kv`, and `CacheSlots`,
`read_mla_rows`, `mla_row_bytes` and `expand_latents` for `mla_prefill`.
"""

from collections.abc import Callable
from typing import Any

import torch

import hal
from hal_reference.attention import chunked_prefill, decode
from hal_reference.attn_res import attn_res
from hal_reference.candidates import merge_topk, pack_topk
from hal_reference.chunked_kda import chunked_kda
from hal_reference.compress_kv import compress_kv
from hal_reference.compressed_attention import compressed_attention
from hal_reference.conv import chunked_conv, recurrent_conv
from hal_reference.indexer import indexer_scores, indexer_topk
from hal_reference.kda_tokens import kda_head_ranges, kda_log_decay, kda_select_heads, kda_unit
from hal_reference.merge_attention import merge_attention
from hal_reference.mla import mla_decode, mla_row_bytes, read_mla_rows, sparse_mla
from hal_reference.mla_prefill import expand_latents, mla_prefill
from hal_reference.prefixes import find_prefixes
from hal_reference.recurrent_kda import recurrent_kda
from hal_reference.state_pool import store_states
from hal_reference.tiles import CacheSlots
from hal_reference.topk import topk
from hal_reference.writes import to_int8, write_indexer, write_kv, write_mla

HAL_CONTRACT = 1

__all__ = [
    "CacheSlots",
    "attn_res",
    "borrow",
    "chunked_conv",
    "chunked_kda",
    "chunked_prefill",
    "compress_kv",
    "compressed_attention",
    "decode",
    "expand_latents",
    "find_prefixes",
    "hal_backend",
    "indexer_scores",
    "indexer_topk",
    "kda_head_ranges",
    "kda_log_decay",
    "kda_select_heads",
    "kda_unit",
    "merge_attention",
    "merge_topk",
    "mla_decode",
    "mla_prefill",
    "mla_row_bytes",
    "pack_topk",
    "read_mla_rows",
    "recurrent_conv",
    "recurrent_kda",
    "sparse_mla",
    "store_states",
    "to_int8",
    "topk",
    "write_indexer",
    "write_kv",
    "write_mla",
]


def borrow(*, backend: str, name: str, preference: int) -> dict[str, Callable[[Any], Any]]:
    """Return the reference's kernels under another backend and name, to be added to that plugin's `globals()`."""

    def redeclare(declared: hal.Kernel) -> Callable[[Any], Any]:
        claims = ("options", "declines", "specializes", "graph_safe", "batch_invariant", "any_size")
        same = {claim: getattr(declared, claim) for claim in claims}
        declare = hal.kernel(declared.op, backend=backend, name=name, preference=preference, **same)
        return declare(lambda call: declared.function(call))

    kernels = [function.hal_kernel for function in globals().values() if hasattr(function, "hal_kernel")]
    return {f"{name}_{declared.op}": redeclare(declared) for declared in kernels}


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return hal.Platform(
        name="reference", device_type=None, preference=hal.Preference.REFERENCE, is_capturing=_is_capturing
    )
