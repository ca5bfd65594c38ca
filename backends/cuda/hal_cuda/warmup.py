"""To be written."""

warmup = None
