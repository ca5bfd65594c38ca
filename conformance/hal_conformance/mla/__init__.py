"""The suite of `mla_prefill`, `mla_decode` and `sparse_mla`. It builds on that of attention."""
