"""To be written."""

merge_topk = triton_merge_topk = None
