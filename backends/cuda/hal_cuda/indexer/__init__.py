"""DeepSeek's sparse indexer. A Triton or a Hopper kernel computes the scores, and `hal_cuda.topk` selects from them."""
