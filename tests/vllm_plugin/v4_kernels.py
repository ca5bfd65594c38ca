"""Torch in place of the kernels around DeepSeek-V4's attention that need a GPU, or are too slow to interpret."""

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.models.deepseek_v4 import attention
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
from vllm.models.deepseek_v4.nvidia import flashmla, model, mtp

import hal
from tests.vllm_plugin import rounding


def normed(x, weight, eps):
    return torch.rms_norm(x, x.shape[-1:], weight, eps)


def rotated(x, positions, table, sign=1):
    """Apply RoPE to the last 64 channels of `[T, H, D]`, in neighbouring pairs."""
    cos, sin = table[positions, None].chunk(2, -1)
    even, odd = x[..., -64::2], x[..., -63::2]
    pairs = torch.stack([even * cos - odd * sin * sign, odd * cos + even * sin * sign], -1)
    return torch.cat([x[..., :-64], pairs.flatten(-2)], -1)


def prepare_q_and_write_window(q, kv, pages, slots, positions, table, padded_heads, eps, page_size):
    """vLLM's Triton kernel writes a step of one token, so hal must agree with it on the format."""
    rows = rotated(kv[:, None], positions, table)[: len(slots), 0].bfloat16()
    if (slots >= 0).sum() == 1:
        quantize_and_insert_k_cache(rows, pages, slots, page_size)
    else:
        cache = hal.MLACache.from_packed(pages.unflatten(1, (page_size, -1)))
        hal.get_backend("reference").write_mla(cache, *rows.split(448, 1), slots)
    q = rotated(normed(q, None, eps), positions, table)
    return torch.nn.functional.pad(q, (0, 0, 0, padded_heads - q.shape[1]))


def prepare_indexer_q(positions, q, table, weights, softmax_scale, head_scale, use_fp4):
    q = rotated(q, positions, table)
    scales = rounding.v4_scales(q)
    return (q / scales).to(torch.float8_e4m3fn), weights * scales[..., 0] * softmax_scale * head_scale


def project_groups(self, out, positions, table, *, n_groups, o_lora_rank, **_):
    groups = rotated(out, positions, table, sign=-1).reshape(len(out), n_groups, -1)
    return torch.einsum("tgd,grd->tgr", groups, self.weight.view(n_groups, o_lora_rank, -1))


def mix_streams(streams, *parameters, norm_weight, norm_eps, **_):
    post, mix, _, pre = mhc_pre_delayed_torch(streams, *parameters)
    return post, mix, normed((pre[..., None] * streams).sum(1), norm_weight, norm_eps)


def make_and_mix_streams(x, fn, *parameters, **options):
    streams = x[:, None].expand(-1, fn.shape[1] // x.shape[1], -1)
    return streams, *mix_streams(streams, fn, *parameters, **options)


def update_and_mix_streams(x, streams, post, mix, *parameters, **options):
    streams = mhc_post_torch(x, streams, post, mix)
    return streams, *mix_streams(streams, *parameters, **options)


def join_streams(streams, fn, scale, base, norm_eps, eps):
    weights = (normed(streams.flatten(1), None, norm_eps) @ fn.T * scale + base).sigmoid() + eps
    return (weights[..., None] * streams).sum(1)


def install(monkeypatch):
    def norm_both(q, kv, q_weight, kv_weight, eps):
        return normed(q, q_weight, eps), normed(kv, kv_weight, eps)

    def norm_mtp_inputs(embedded, positions, streams, embedded_weight, streams_weight, eps, _):
        return norm_both(embedded * (positions[:, None] > 0), streams, embedded_weight, streams_weight, eps)

    replacements = {
        torch.cuda: {"is_current_stream_capturing": lambda: False},
        attention: {
            "fused_q_kv_rmsnorm": norm_both,
            "fused_indexer_q_rope_quant": prepare_indexer_q,
        },
        flashmla: {"compute_fp8_einsum_recipe": lambda: (None, False)},
        DeepseekV4GroupedWoA: {"grouped_forward": project_groups},
        model: {
            "mhc_pre_tilelang": mix_streams,
            "mhc_pre_broadcast_tilelang": make_and_mix_streams,
            "mhc_fused_post_pre_tilelang": update_and_mix_streams,
            "mhc_fused_post_pre_tilelang_reuse_residual": update_and_mix_streams,
            "mhc_post_tilelang": mhc_post_torch,
            "hc_head_fused_kernel_tilelang": join_streams,
        },
        mtp: {
            "_FUSED_MTP_INPUT_RMSNORM_KERNEL": norm_mtp_inputs,
            "mhc_post_tilelang": mhc_post_torch,
            "hc_head_fused_kernel_tilelang": join_streams,
        },
        CPUUnquantizedExperts: {"process_weights_after_loading": lambda self, layer: None},
        model.DeepseekV4MoE: {"forward": lambda self, x, *_: tensor_model_parallel_all_reduce(self.shared_experts(x))},
    }
    for owner, names in replacements.items():
        for name, ours in names.items():
            monkeypatch.setattr(owner, name, ours)
    name = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
    monkeypatch.setattr(torch.ops._C, name, prepare_q_and_write_window, raising=False)
