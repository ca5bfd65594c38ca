"""To be written."""

mla_decode = sparse_mla = None
