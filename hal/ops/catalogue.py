"""The operations, by the name of their hook and of their `Backend` method."""

from hal.ops import (
    attention,
    attn_res,
    candidates,
    indexer,
    merge_attention,
    mla,
    mla_prefill,
    recurrent_kda,
    topk,
    write_kv,
    write_latent,
)

OPERATIONS = {
    "topk": topk.OPERATION,
    "pack_topk": candidates.PACK,
    "merge_topk": candidates.MERGE,
    "chunked_prefill": attention.CHUNKED_PREFILL,
    "decode": attention.DECODE,
    "merge_attention": merge_attention.OPERATION,
    "mla_prefill": mla_prefill.OPERATION,
    "mla_decode": mla.DECODE,
    "sparse_mla": mla.SPARSE,
    "indexer_scores": indexer.SCORES,
    "indexer_topk": indexer.TOPK,
    "write_kv": write_kv.OPERATION,
    "write_mla": write_latent.MLA,
    "write_indexer": write_latent.INDEXER,
    "attn_res": attn_res.OPERATION,
    "recurrent_kda": recurrent_kda.OPERATION,
}
