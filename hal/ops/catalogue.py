"""The operations, by the name of their hook and of their `Backend` method."""

from hal.ops import attention, merge_attention, topk, write_kv

OPERATIONS = {
    "topk": topk.OPERATION,
    "chunked_prefill": attention.CHUNKED_PREFILL,
    "decode": attention.DECODE,
    "merge_attention": merge_attention.OPERATION,
    "write_kv": write_kv.OPERATION,
}
