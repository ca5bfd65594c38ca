"""The CUDA backend. Importing it only declares the kernels: each imports its compiler on its first call."""

import hal
import hal_reference
from hal_cuda import platform
from hal_cuda.attention.merge import merge_attention
from hal_cuda.attention.sm90.operations import (
    hopper_chunked_prefill,
    hopper_compressed_attention,
    hopper_decode,
    hopper_mla_decode,
    hopper_mla_prefill,
    hopper_sparse_mla,
)
from hal_cuda.attention.triton.operations import (
    chunked_prefill,
    compressed_attention,
    decode,
    mla_decode,
    mla_prefill,
    sparse_mla,
)
from hal_cuda.conv.operations import chunked_conv, recurrent_conv
from hal_cuda.delta.chunked import chunked_kda
from hal_cuda.delta.recurrent import recurrent_kda
from hal_cuda.delta.sm90.operations import hopper_chunked_kda
from hal_cuda.indexer.scores import indexer_scores
from hal_cuda.indexer.sm90.operations import hopper_indexer_scores, hopper_indexer_topk
from hal_cuda.indexer.topk import indexer_topk
from hal_cuda.pooling.compress_kv import compress_kv
from hal_cuda.prefixes.find import find_prefixes
from hal_cuda.residual.attn_res import attn_res
from hal_cuda.topk.cooperative import cooperative
from hal_cuda.topk.deep_select import deep_select
from hal_cuda.topk.flashinfer import flashinfer
from hal_cuda.topk.merge import merge_topk, triton_merge_topk
from hal_cuda.topk.pack import pack_topk
from hal_cuda.topk.per_row import per_row
from hal_cuda.topk.persistent import persistent
from hal_cuda.warmup import warmup
from hal_cuda.wrappers import (
    flash_attn_2_chunked_prefill,
    flash_attn_2_decode,
    flash_attn_4_chunked_prefill,
    flash_attn_4_decode,
    flashinfer_chunked_prefill,
    flashinfer_decode,
    flashinfer_mla_decode,
)
from hal_cuda.writes.kv import write_kv
from hal_cuda.writes.latent import write_indexer, write_mla

HAL_CONTRACT = 1

__all__ = [
    "attn_res",
    "chunked_conv",
    "chunked_kda",
    "chunked_prefill",
    "compress_kv",
    "compressed_attention",
    "cooperative",
    "decode",
    "deep_select",
    "find_prefixes",
    "flash_attn_2_chunked_prefill",
    "flash_attn_2_decode",
    "flash_attn_4_chunked_prefill",
    "flash_attn_4_decode",
    "flashinfer",
    "flashinfer_chunked_prefill",
    "flashinfer_decode",
    "flashinfer_mla_decode",
    "hal_backend",
    "hopper_chunked_kda",
    "hopper_chunked_prefill",
    "hopper_compressed_attention",
    "hopper_decode",
    "hopper_indexer_scores",
    "hopper_indexer_topk",
    "hopper_mla_decode",
    "hopper_mla_prefill",
    "hopper_sparse_mla",
    "indexer_scores",
    "indexer_topk",
    "merge_attention",
    "merge_topk",
    "mla_decode",
    "mla_prefill",
    "pack_topk",
    "per_row",
    "persistent",
    "recurrent_conv",
    "recurrent_kda",
    "sparse_mla",
    "triton_merge_topk",
    "warmup",
    "write_indexer",
    "write_kv",
    "write_mla",
]

# Offer the reference kernels as `kernel="torch"`. Unless named, they run only as the fallback, which warns.
globals().update(hal_reference.borrow(backend="cuda", name="torch", preference=hal.Preference.BY_NAME))


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return platform.describe()
