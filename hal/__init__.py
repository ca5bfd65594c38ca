"""One contract for the kernels of LLM inference, with a plugin per kind of hardware."""

from hal import transformers as transformers  # not in `__all__`, where it would shadow the library
from hal.backend import Backend
from hal.batch import Batch
from hal.caches import KVCache
from hal.checking import checked
from hal.choice import Explanation
from hal.declarations import CONTRACT_VERSION, Kernel, Platform, Preference, hookimpl, kernel
from hal.errors import BackendUnavailable, Error, InvalidInput, Unsupported
from hal.graphs import Graph, Recording
from hal.ops.attention import AttentionCall
from hal.ops.merge_attention import MergeAttentionCall
from hal.ops.topk import TopkCall
from hal.ops.write_kv import WriteKVCall
from hal.plugins import PluginFailure
from hal.registry import BackendInfo, Registry, default_registry, get_backend, list_backends

__version__ = "0.1.0"

__all__ = [
    "CONTRACT_VERSION",
    "AttentionCall",
    "Backend",
    "BackendInfo",
    "BackendUnavailable",
    "Batch",
    "Error",
    "Explanation",
    "Graph",
    "InvalidInput",
    "KVCache",
    "Kernel",
    "MergeAttentionCall",
    "Platform",
    "PluginFailure",
    "Preference",
    "Recording",
    "Registry",
    "TopkCall",
    "Unsupported",
    "WriteKVCall",
    "checked",
    "default_registry",
    "get_backend",
    "hookimpl",
    "kernel",
    "list_backends",
]
