"""To be written."""

write_mla = write_indexer = None
