"""To be written."""

indexer_scores = None
