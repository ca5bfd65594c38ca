"""To be written."""

CASES = ()
