"""What the three backends and their builders share."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder, MultipleOf

import hal
from hal_vllm import linear_layers, prefixes, refusals, sharding, warmup


class Backend(AttentionBackend):
    """vLLM's base class denies most features, such as sinks. A subclass declares those that it has."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]  # hal takes any page size, but loads these by TMA

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        """Return the reasons why this backend cannot serve a layer. If there is one, vLLM does not start."""
        if reasons := list(refusals.of_installation()):
            return reasons
        reasons += super().validate_configuration(**layer)
        if (config := get_current_vllm_config_or_none()) is not None:
            reasons += [*refusals.of_all(config), *cls.refusals_of(config)]
        return reasons

    @staticmethod
    def refusals_of(config: Any) -> Iterator[str]:
        """Yield the reasons why this backend cannot serve a `VllmConfig`."""
        raise NotImplementedError

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # adaptive verification, in which only the device knows the query lengths


class Builder(AttentionMetadataBuilder):
    """Makes one step's metadata, which all layers with the same kind of cache share.

    A CUDA graph keeps the metadata of its capture. So for a decode, `build` may only put views of persistent buffers in
    a batch, and never a tensor that it has allocated.
    """

    # A batch's `max_q_len` binds every replay, so only steps with equal query lengths may be captured whole.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    is_sparse = False

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self.shard = sharding.shard_of(kv_cache_spec, vllm_config)
        layers, settings = self.describe_layers()
        ranks = 1 if self.shard is None else self.shard.world_size
        warmup.warm_up(layers, vllm_config, dcp=ranks, **{"page_size": kv_cache_spec.block_size} | settings)
        linear_layers.warm_up(vllm_config)
        has_window = any(getattr(layer, "window", None) for layer in layers)  # vLLM frees the pages behind one
        reads_all_keys = self.shard is None and not (self.is_sparse or has_window)
        self.prefixes = prefixes.PrefixFinder(vllm_config, kv_cache_spec.block_size, reads_all_keys, device)

    def describe_layers(self) -> tuple[list[warmup.Layer], dict[str, Any]]:
        """Return the shapes and options of this builder's layers for the warmup, and any settings of their own."""
        return [layer.impl.describe(layer) for layer in self.layers], {}

    def paged_batch(self, step: Any, ratio: int = 1) -> hal.Batch:
        """Describe all sequences of a step, given as vLLM's `CommonAttentionMetadata`, with vLLM's own tensors.

        In a capture, `max_seq_len` is the model's longest context, so the bound holds for every replay.
        """
        return hal.Batch(
            step.block_table_tensor,
            step.seq_lens,
            step.query_start_loc,
            prefix_lens=self.prefixes.of(step.block_table_tensor, step.seq_lens),
            shard=self.shard,
            ratio=ratio,
            max_q_len=step.max_query_len,
            max_kv_len=step.max_seq_len,
        )


class Impl:
    """What vLLM asks before it shards a layer's cache. hal masks by global positions, so any interleave works."""

    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
