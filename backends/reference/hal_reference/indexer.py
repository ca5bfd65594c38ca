"""To be written."""

indexer_scores = indexer_topk = None
