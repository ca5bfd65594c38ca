"""One contract for the kernels of LLM inference, with a plugin per kind of hardware."""

from hal import autoload as _autoload  # noqa: F401  # isort: skip
from hal import distributed as distributed
from hal import transformers as transformers  # not in `__all__`, where it would shadow the library
from hal.backend import Backend
from hal.batch import Batch
from hal.caches import Cache, IndexerCache, KVCache, MLACache
from hal.caches.mla import EXPONENT_TILE, FP8_TILE
from hal.checking import checked
from hal.errors import BackendUnavailable, CompileAfterWarmup, Error, InvalidInput, Mismatch, Unsupported
from hal.kernels.choice import Explanation
from hal.kernels.declarations import CONTRACT_VERSION, Kernel, Platform, Preference, hookimpl, kernel
from hal.kernels.graphs import Graph, Recording
from hal.model.layers import KDA, MLA, Attention, AttnRes, Conv, Indexer
from hal.model.layers.compressed_attention import CompressedAttention
from hal.model.layers.compressor import Compressor
from hal.model.spec import ModelSpec
from hal.ops.attention import AttentionCall
from hal.ops.attn_res import AttnResCall
from hal.ops.candidates import EXACT_POSITIONS, MergeTopkCall, PackTopkCall
from hal.ops.chunked_kda import ChunkedKDACall
from hal.ops.compress_kv import CompressKVCall
from hal.ops.compressed_attention import CompressedAttentionCall
from hal.ops.conv import ChunkedConvCall, RecurrentConvCall
from hal.ops.find_prefixes import FindPrefixesCall
from hal.ops.indexer import IndexerScoresCall, IndexerTopkCall
from hal.ops.merge_attention import MergeAttentionCall
from hal.ops.mla import MLACall
from hal.ops.mla_prefill import MLAPrefillCall
from hal.ops.recurrent_kda import RecurrentKDACall
from hal.ops.state_slots import StateSlots
from hal.ops.topk import TopkCall
from hal.ops.write_kv import WriteKVCall
from hal.ops.write_latent import WriteIndexerCall, WriteMLACall
from hal.plugins import PluginFailure
from hal.registry import BackendInfo, Registry, default_registry, get_backend, list_backends
from hal.replay.archive import SavedCall, load_call
from hal.rows import sequence_of_rows
from hal.shard import UNSHARDED, Ints, Shard
from hal.tuning.report import TuneReport
from hal.warmup.fingerprint import source_digest
from hal.warmup.records import Prepared, WarmupCall, WarmupReport
from hal.warmup.watch import compiling

__version__ = "0.1.0"

__all__ = [
    "CONTRACT_VERSION",
    "EXACT_POSITIONS",
    "EXPONENT_TILE",
    "FP8_TILE",
    "KDA",
    "MLA",
    "UNSHARDED",
    "Attention",
    "AttentionCall",
    "AttnRes",
    "AttnResCall",
    "Backend",
    "BackendInfo",
    "BackendUnavailable",
    "Batch",
    "Cache",
    "ChunkedConvCall",
    "ChunkedKDACall",
    "CompileAfterWarmup",
    "CompressKVCall",
    "CompressedAttention",
    "CompressedAttentionCall",
    "Compressor",
    "Conv",
    "Error",
    "Explanation",
    "FindPrefixesCall",
    "Graph",
    "Indexer",
    "IndexerCache",
    "IndexerScoresCall",
    "IndexerTopkCall",
    "Ints",
    "InvalidInput",
    "KVCache",
    "Kernel",
    "MLACache",
    "MLACall",
    "MLAPrefillCall",
    "MergeAttentionCall",
    "MergeTopkCall",
    "Mismatch",
    "ModelSpec",
    "PackTopkCall",
    "Platform",
    "PluginFailure",
    "Preference",
    "Prepared",
    "Recording",
    "RecurrentConvCall",
    "RecurrentKDACall",
    "Registry",
    "SavedCall",
    "Shard",
    "StateSlots",
    "TopkCall",
    "TuneReport",
    "Unsupported",
    "WarmupCall",
    "WarmupReport",
    "WriteIndexerCall",
    "WriteKVCall",
    "WriteMLACall",
    "checked",
    "compiling",
    "default_registry",
    "distributed",
    "get_backend",
    "hookimpl",
    "kernel",
    "list_backends",
    "load_call",
    "sequence_of_rows",
    "source_digest",
]
