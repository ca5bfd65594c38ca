"""To be written."""

indexer_topk = None
