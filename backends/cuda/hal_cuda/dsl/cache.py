"""Compiled kernels, kept in memory and in quack's cache on disk (`QUACK_CACHE_DIR`)."""

import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar

from quack.cache import jit_cache

Key = TypeVar("Key", bound=Hashable)
Compiled = Callable[..., None]

_lock = threading.Lock()  # the DSL keeps the function that it is tracing in globals


@functools.cache
def load(compiler: Callable[[Key], Compiled], key: Key) -> Compiled:
    """`compiler(key)`, which must depend on nothing but `key` and this package's source."""
    with _lock:
        try:
            compiled: Compiled = _cached(compiler, key, _source_digest())
        except OSError as error:
            logging.getLogger("hal").warning("compiling without the disk cache (set QUACK_CACHE_DIR): %s", error)
            compiled = compiler(key)
    return compiled


@jit_cache
def _cached(compiler: Callable[[Key], Compiled], key: Key, source_digest: str) -> Compiled:
    """quack adds the compilers' versions to these arguments to name the entry, but it knows only its own source."""
    return compiler(key)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
