"""Top-k: its oracle, its cases and its deliberately wrong kernels."""
