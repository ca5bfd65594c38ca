"""Whole vLLM engines with random weights: vLLM's default attention against hal's.

    python -m benchmarks.engine [MODEL[:CACHE] ...] [--no-triton] [--json FILE]

Needs `pip install ".[vllm]"`, and prints Markdown. CACHE is a value of vLLM's --kv-cache-dtype, by default `auto`.

A model's two engines share the GPU, and take turns. Together they take 66 GiB for llama, and 25 to 45 GiB for the
others. Afterwards a third engine runs on vLLM's own Triton backend, to show how far apart two right answers can be.
"""
