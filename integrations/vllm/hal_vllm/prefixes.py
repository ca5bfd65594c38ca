"""Tells hal which requests share a prefix through vLLM's prefix cache, so that a decode reads it once."""

from typing import Any

import torch
from vllm import envs

import hal
from hal_vllm import runtime

MIN_REQUESTS = 8  # fewer leave the GPU so idle that reading a prefix once gains little


class PrefixFinder:
    """One for each builder. Its buffer is persistent, as a graph needs."""

    def __init__(self, config: Any, page_size: int, is_useful: bool, device: torch.device) -> None:
        self._backend, self._page_size = runtime.get_backend(), page_size
        self._is_on = is_useful and config.cache_config.enable_prefix_caching and not envs.VLLM_BATCH_INVARIANT
        self._lengths = torch.zeros(config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)
        self._is_zero = True

    def of(self, table: torch.Tensor, kv_lens: torch.Tensor) -> torch.Tensor | None:
        """Return `prefix_lens`. Whether there are any depends on the number of requests alone, which a graph fixes."""
        if not (self._is_on and MIN_REQUESTS <= (count := kv_lens.shape[0]) <= self._lengths.shape[0]):
            if not self._is_zero:  # a draft model may still replay a graph of more requests, which reads the buffer
                self._lengths.zero_()
                self._is_zero = True
            return None
        self._is_zero = False
        return self._backend.find_prefixes(hal.Batch(table, kv_lens), self._page_size, out=self._lengths[:count])
