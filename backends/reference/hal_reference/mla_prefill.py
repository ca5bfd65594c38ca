"""To be written."""

mla_prefill = None
