"""Kimi's attention residual and recurrent delta attention."""
