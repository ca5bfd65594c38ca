"""Stand-ins for the attention libraries, with the arguments that our wrappers use, and the libraries' limits.

They assert on whatever would make the real kernel read or write outside its tensors. They leave the rows unwritten
that it does, and spoil those that it leaves undefined. Their arithmetic is exact.
"""

import math
import sys
import types

import torch

from hal_cuda import libraries

SPOILED = 777.0


def install():
    """Make them the installed libraries of this process."""
    libraries.version = lambda distribution: "1.0"
    sys.modules.update(modules())


def modules():
    contents = {
        "vllm.vllm_flash_attn": {"flash_attn_varlen_func": flash_attn_varlen_func, "FA2_AVAILABLE": True},
        "flash_attn.cute.interface": {"_flash_attn_fwd": _flash_attn_fwd},
        "flashinfer": {"BatchPrefillWithPagedKVCacheWrapper": PagedWrapper},
        "flashinfer.mla": {"BatchMLAPagedAttentionWrapper": MLAWrapper, "MLAPlanMetadata": Metadata},
    }
    return {name: types.SimpleNamespace(**names) for name, names in contents.items()}


def check_layouts(floats, indices):
    for tensor in floats:
        assert tensor.dtype == floats[0].dtype and tensor.itemsize == 2 and not tensor.requires_grad
        assert tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0
        assert all(stride % 8 == 0 for stride in tensor.stride()[:-1])
    assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in indices)


def read(cache, pages, length):
    pages = pages[: -(-length // cache.shape[1])].long()
    assert 0 <= length <= len(pages) * cache.shape[1], "a length beyond the table"
    assert ((pages >= 0) & (pages < len(cache))).all(), "a page outside the cache"
    return cache[pages].flatten(0, 1)[:length].double()


def attend(q, k, v, scale, causal, softcap=None):
    """Return one sequence's output and its LSE as `[T, H]`."""
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    scores = scale * torch.einsum("qhd,khd->qhk", q.double(), k)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    is_hidden = torch.arange(len(k)) > torch.arange(len(k) - len(q), len(k))[:, None]
    scores = scores.masked_fill(is_hidden[:, None] & causal, -math.inf)
    lse = scores.logsumexp(-1)
    out = torch.einsum("qhk,khd->qhd", (scores - lse[..., None]).exp(), v)
    is_empty = (is_hidden & causal).all(1)
    out[is_empty], lse[is_empty] = SPOILED, math.inf
    return out, lse


def spans(starts, rows):
    starts = starts.tolist()
    assert starts == sorted(starts) and 0 <= starts[0] <= starts[-1] <= rows, "queries outside q"
    return map(slice, starts, starts[1:])


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, seqused_k, softmax_scale, causal, softcap, block_table,
    return_softmax_lse, out, fa_version,
):  # fmt: skip
    check_layouts([q, k, v, out], [cu_seqlens_q, seqused_k, block_table])
    assert fa_version == 2 and return_softmax_lse
    assert k.shape == v.shape and k.shape[1] % 16 == 0 and k.shape[3] % 8 == 0 and k.shape[3] <= 256
    if max_seqlen_q == 1:  # it reshapes q to [B, ...], and ignores the starts
        assert len(q) == len(seqused_k)
        cu_seqlens_q = torch.arange(len(q) + 1)
    lse = torch.full((q.shape[1], len(q)), SPOILED)
    for rows, pages, length in zip(spans(cu_seqlens_q, len(q)), block_table, seqused_k.tolist(), strict=True):
        if count := len(q[rows]):
            assert length >= (count if causal else 1), "a tile without keys writes its LSE to a wrong address"
            keys, values = read(k, pages, length), read(v, pages, length)
            if count <= max_seqlen_q and length <= max_seqlen_k:  # its grid and its splits end at these
                out[rows], lse.T[rows] = attend(q[rows], keys, values, softmax_scale, causal, softcap)
    return out, lse


def _flash_attn_fwd(
    q, k, v, *, cu_seqlens_q, seqused_q, seqused_k, max_seqlen_q, max_seqlen_k, page_table, softmax_scale, causal,
    softcap, num_splits, return_lse, out,
):  # fmt: skip
    check_layouts([q, k, v, out], [cu_seqlens_q, seqused_q, seqused_k, page_table])
    assert k.shape[3] % 16 == v.shape[3] % 16 == 0 and k.shape[1] < 64, "TMA would load a whole page"
    lse = torch.full((q.shape[1], len(q)), SPOILED)
    lengths = zip(seqused_q.tolist(), seqused_k.tolist(), strict=True)
    for span, pages, (count, length) in zip(spans(cu_seqlens_q, len(q)), page_table, lengths, strict=True):
        if count:
            assert count <= min(max_seqlen_q, span.stop - span.start) and length <= max_seqlen_k
            rows, keys, values = slice(span.start, span.start + count), read(k, pages, length), read(v, pages, length)
            out[rows], lse.T[rows] = attend(q[rows], keys, values, softmax_scale, causal, softcap)
    return out, lse if return_lse else None, None, None, None


class Planning:
    """What FlashInfer's two wrappers share."""

    plans = 0

    def remember(self, q_starts, page_starts, pages, kv_lens, page_size, **options):
        assert not hasattr(self, "kv_lens"), "a second plan overwrites pinned memory that may be in flight"
        check_layouts([], [q_starts, page_starts, pages, kv_lens])
        assert torch.equal(page_starts.diff(), -(-kv_lens // page_size)) and page_starts[-1] <= len(pages)
        self.q_starts, self.page_starts, self.kv_lens = q_starts.clone(), page_starts.clone(), kv_lens.tolist()
        self.pages, self.options = pages, options
        Planning.plans += 1

    def compute(self, q, keys_and_values, out):
        assert len(q) == len(out) == self.q_starts[-1]
        sequences = spans(self.q_starts, len(q)), spans(self.page_starts, len(self.pages)), self.kv_lens
        for rows, pages, length in zip(*sequences, strict=True):
            out[rows], _ = attend(q[rows], *keys_and_values(self.pages[pages], length), **self.options)


class PagedWrapper(Planning):
    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert (float_workspace_buffer.dtype, kv_layout, backend) == (torch.uint8, "NHD", "fa2")

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads, num_kv_heads,
        head_dim_qk, page_size, *, causal, sm_scale, logits_soft_cap, q_data_type,
    ):  # fmt: skip
        assert head_dim_qk in (64, 128, 256) and (paged_kv_last_page_len <= page_size).all()
        kv_lens = (paged_kv_indptr.diff() - 1).clamp(min=0) * page_size + paged_kv_last_page_len
        assert not (causal and ((qo_indptr.diff() > kv_lens) & (kv_lens > 0)).any()), "its mask would be wrong"
        options = {"scale": sm_scale, "causal": causal, "softcap": logits_soft_cap}
        self.remember(qo_indptr, paged_kv_indptr, paged_kv_indices, kv_lens, page_size, **options)
        self.planned = num_qo_heads, (page_size, num_kv_heads, head_dim_qk), q_data_type

    def run(self, q, paged_kv_cache, *, out):
        k, v = paged_kv_cache
        check_layouts([q, k, v, out], [])
        assert (q.shape[1], k.shape[1:], q.dtype) == self.planned and k.stride() == v.stride()
        self.compute(q, lambda pages, length: (read(k, pages, length), read(v, pages, length)), out)


class Metadata:
    @staticmethod
    def csr(qo_indptr, kv_indptr, kv_indices, kv_len_arr):
        return qo_indptr, kv_indptr, kv_indices, kv_len_arr


class MLAWrapper(Planning):
    def __init__(self, float_workspace_buffer, use_cuda_graph, qo_indptr, kv_indptr, kv_indices, kv_len_arr, backend):
        assert use_cuda_graph and backend == "fa2"
        self.buffers = qo_indptr, kv_indptr, kv_indices, kv_len_arr

    def plan(
        self, *, metadata, num_heads, head_dim_ckv, head_dim_kpe, page_size, causal, sm_scale, q_data_type,
        kv_data_type, query_layout, kv_cache_layout, lse_mode,
    ):  # fmt: skip
        assert (query_layout, kv_cache_layout, q_data_type) == ("split", "split", kv_data_type)
        assert metadata[2].data_ptr() != self.buffers[2].data_ptr(), "reading the device's pages would sync"
        for buffer, source in zip(self.buffers, metadata, strict=True):
            buffer.copy_(source)
        self.remember(*self.buffers, page_size, scale=sm_scale, causal=causal)
        self.planned = num_heads, head_dim_ckv, head_dim_kpe, lse_mode

    def run(self, *, query, kv_cache, out):
        check_layouts([*query, *kv_cache, out], [])
        assert (*query[0].shape[1:], query[1].shape[2], "none") == self.planned

        def keys_and_values(pages, length):
            latent, rope = (read(part, pages, length)[:, None] for part in kv_cache)
            return torch.cat([latent, rope], -1), latent

        self.compute(torch.cat(query, -1), keys_and_values, out)
