"""To be written."""

WRITE_MLA = WRITE_INDEXER = ()
