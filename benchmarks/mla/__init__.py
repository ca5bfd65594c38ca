"""Latent attention beside FlashMLA and FlashAttention-3.

    python -m benchmarks.mla [SECTION ...] [--vllm LIB_DIR] [--json FILE]

Prints Markdown. Unless a table says otherwise: bf16, a latent of 512 with a rope part of 64, shuffled pages of 64.
Times are taken as `hal bench` takes them. Two tokens of each of hal's answers are checked, and a wrong one makes the
exit status 1.
"""
