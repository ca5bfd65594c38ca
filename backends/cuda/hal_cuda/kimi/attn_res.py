"""To be written."""

attn_res = None
