"""`attn_res` and `recurrent_kda` beside vLLM's Triton kernels.

    python -m benchmarks.kimi [SECTION ...] [--vllm LIB_DIR] [--json FILE]

Prints Markdown. Times are taken as `hal bench` takes them: a call's share of a graph replay that rotates over copies of
the input. Both libraries let a launch overlap the kernel before it; "apart" has an ordinary kernel between the calls. A
part of each of hal's answers is checked, and a wrong one makes the exit status 1.
"""
