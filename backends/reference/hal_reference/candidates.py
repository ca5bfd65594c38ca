"""To be written."""

pack_topk = merge_topk = None
