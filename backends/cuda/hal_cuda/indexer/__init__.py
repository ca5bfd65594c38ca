"""DeepSeek's sparse indexer: the scores in Triton, and their top-k from the kernels of `hal_cuda.topk`."""
