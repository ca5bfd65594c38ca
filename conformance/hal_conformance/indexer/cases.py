"""To be written."""

INDEXER_SCORES = INDEXER_TOPK = ()
