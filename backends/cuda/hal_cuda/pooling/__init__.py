"""`compress_kv`, which pools tokens into compressed entries."""
