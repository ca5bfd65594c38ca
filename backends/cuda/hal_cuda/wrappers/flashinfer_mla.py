"""`flashinfer_mla`: `mla_decode` through FlashInfer's paged MLA, with its `fa2` backend."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda.compile.binding import Planner
from hal_cuda.libraries import FLASHINFER
from hal_cuda.topk.wrapping import load
from hal_cuda.wrappers import declaring, flashinfer_plans
from hal_cuda.wrappers.guard import Planned

SIZES = (512, 64)  # of the latent and the rope part
# Its causal mask can lose a key where a tile of 64 or 128 rows ends among one query's heads.
HEADS = (1, 2, 4, 8, 16, 32, 64, 128)


class Layer(NamedTuple):
    heads: int
    page_size: int
    dtype: torch.dtype
    scale: Any
    causal: bool

    def plan(self, workspace: torch.Tensor, lengths: flashinfer_plans.Lengths, staged: Planned) -> Any:
        library = load("flashinfer.mla", "BatchMLAPagedAttentionWrapper", "MLAPlanMetadata", advice=FLASHINFER.advice)
        # `plan` reads the pages on the host, which would sync. So it gets zeros, and copies them into buffers of ours.
        wrapper = library.BatchMLAPagedAttentionWrapper(
            workspace,
            use_cuda_graph=True,
            qo_indptr=staged.q_starts,
            kv_indptr=staged.page_starts,
            kv_indices=staged.pages,
            kv_len_arr=staged.kv_lens,
            backend="fa2",
        )
        zeros = torch.zeros_like(staged.pages, device="cpu")
        try:
            wrapper.plan(
                metadata=library.MLAPlanMetadata.csr(lengths.q_starts, lengths.page_starts, zeros, lengths.kv_lens),
                num_heads=self.heads,
                head_dim_ckv=SIZES[0],
                head_dim_kpe=SIZES[1],
                page_size=self.page_size,
                causal=self.causal and int(lengths.q_starts.diff().max()) > 1,  # a single query sees every key
                sm_scale=self.scale,
                q_data_type=self.dtype,
                kv_data_type=self.dtype,
                query_layout="split",
                kv_cache_layout="split",
                lse_mode="none",
            )
        except (RuntimeError, ValueError) as error:  # such as for more tiles than its work list holds
            raise hal.Unsupported(f"FlashInfer cannot plan these lengths: {error}") from error
        return wrapper

    def run(self, wrapper: Any, call: hal.MLACall, rows: slice) -> None:
        wrapper.run(
            query=(call.q_latent.detach()[rows], call.q_rope.detach()[rows]),
            kv_cache=(call.cache.latent.detach(), call.cache.rope.detach()),
            out=call.out.detach()[rows],
        )


def _declines(call: hal.MLACall) -> Iterator[str]:
    cache = call.cache
    yield from declaring.declines(call, call.q_latent, call.q_rope, cache.latent, cache.rope)
    if (sizes := (cache.latent_size, cache.rope_size)) != SIZES:
        yield f"needs a latent and a rope part of {SIZES}, got {sizes}"
    if (heads := call.out.shape[1]) not in HEADS:
        yield f"needs a number of heads among {HEADS}, got {heads}"


@declaring.kernel(
    FLASHINFER,
    "flashinfer_mla",
    options=declaring.OPTIONS,
    declines=_declines,
    needs_host_lengths=True,
)("mla_decode")
def flashinfer_mla_decode(call: hal.MLACall) -> Planner[hal.MLACall]:
    layer = Layer(call.out.shape[1], call.cache.page_size, call.out.dtype, call.scale, call.causal)
    return flashinfer_plans.planner(call, layer)
