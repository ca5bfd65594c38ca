"""Timing one kernel on one workload, and checking its answer."""

from typing import Any, Literal, NamedTuple

import hal
from hal.errors import summarize
from hal_bench import Workload, timing
from hal_bench.attention import ChunkedPrefill, Decode
from hal_bench.compressed import CompressedAttention, CompressKV
from hal_bench.hybrid import ChunkedConv, ChunkedKDA, RecurrentConv
from hal_bench.indexer import IndexerScores, IndexerTopk
from hal_bench.kimi import AttnRes, RecurrentKDA
from hal_bench.mla import MLADecode, MLAPrefill, SparseMLA
from hal_bench.topk import Topk

WORKLOADS: dict[str, type[Workload]] = {
    "topk": Topk,
    "chunked_prefill": ChunkedPrefill,
    "decode": Decode,
    "mla_prefill": MLAPrefill,
    "mla_decode": MLADecode,
    "sparse_mla": SparseMLA,
    "compressed_attention": CompressedAttention,
    "compress_kv": CompressKV,
    "indexer_scores": IndexerScores,
    "indexer_topk": IndexerTopk,
    "attn_res": AttnRes,
    "recurrent_kda": RecurrentKDA,
    "chunked_kda": ChunkedKDA,
    "chunked_conv": ChunkedConv,
    "recurrent_conv": RecurrentConv,
}


class Measurement(NamedTuple):
    outcome: Literal["timed", "declined", "failed"]
    kernel: str | None = None
    us: float | None = None
    """None unless the answer was right."""
    method: Literal["graph", "eager"] | None = None
    reason: str | None = None


def measure(backend: hal.Backend, workload: Workload, *, no_overlap: bool = False, **options: Any) -> Measurement:
    """Time and check the call with `options`, which may name a `kernel`. `timing.time_us` explains `no_overlap`."""
    choice = workload.explain(backend, **options)
    if choice.chosen is None:
        asked = options.get("kernel")
        return Measurement("declined", asked, reason="; ".join(choice.reasons[asked]) if asked else str(choice))
    graph = timing.replays(backend.device, choice.chosen.graph_safe)
    try:
        us = timing.time_us(workload.calls(backend, **options), backend.device, graph_safe=graph, no_overlap=no_overlap)
        workload.check(**options)
    except Exception as error:
        return Measurement("failed", choice.kernel, reason=summarize(error))
    return Measurement("timed", choice.kernel, us, "graph" if graph else "eager")
