"""Caches are the engine's own memory, in any strides. These classes only name its parts, and never copy it."""

from hal.caches.base import Cache
from hal.caches.indexer import IndexerCache
from hal.caches.kv import KVCache
from hal.caches.mla import MLACache

__all__ = ["Cache", "IndexerCache", "KVCache", "MLACache"]
