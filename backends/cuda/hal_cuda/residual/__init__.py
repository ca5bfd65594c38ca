"""Kimi's attention residual (`attn_res`), in Triton."""
