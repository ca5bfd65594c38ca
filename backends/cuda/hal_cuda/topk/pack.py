"""To be written."""

pack_topk = None
