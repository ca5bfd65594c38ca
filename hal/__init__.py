"""One contract for the kernels of LLM inference, with a plugin per kind of hardware."""

from hal.backend import Backend
from hal.checking import checked
from hal.choice import Explanation
from hal.declarations import CONTRACT_VERSION, Kernel, Platform, Preference, hookimpl, kernel
from hal.errors import BackendUnavailable, Error, InvalidInput, Unsupported
from hal.ops.topk import TopkCall
from hal.plugins import PluginFailure
from hal.registry import BackendInfo, Registry, default_registry, get_backend, list_backends

__version__ = "0.1.0"

__all__ = [
    "CONTRACT_VERSION",
    "Backend",
    "BackendInfo",
    "BackendUnavailable",
    "Error",
    "Explanation",
    "InvalidInput",
    "Kernel",
    "Platform",
    "PluginFailure",
    "Preference",
    "Registry",
    "TopkCall",
    "Unsupported",
    "checked",
    "default_registry",
    "get_backend",
    "hookimpl",
    "kernel",
    "list_backends",
]
