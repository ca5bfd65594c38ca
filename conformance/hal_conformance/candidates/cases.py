"""To be written."""

PACK_TOPK = MERGE_TOPK = ()
