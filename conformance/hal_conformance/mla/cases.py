"""To be written."""

MLA_PREFILL = MLA_DECODE = SPARSE_MLA = ()
