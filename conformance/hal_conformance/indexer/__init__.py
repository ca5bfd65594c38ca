"""The suite for `indexer_scores` and `indexer_topk`."""
