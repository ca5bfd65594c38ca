"""The arguments that are made of parts, as a graph's operator and a saved call take them apart."""

import inspect
from typing import Any

from hal.batch import Batch
from hal.caches import IndexerCache, KVCache, MLACache
from hal.shard import Shard

KINDS: dict[str, type] = {kind.__name__: kind for kind in (KVCache, MLACache, IndexerCache, Batch, Shard)}

FIELDS = {name: tuple(inspect.signature(kind).parameters) for name, kind in KINDS.items()}
"""By kind: the arguments of its constructor, each of which it keeps as an attribute."""


def kind_of(value: object) -> str | None:
    for name, kind in KINDS.items():
        if isinstance(value, kind):
            return name
    return None


def fields_of(value: object) -> dict[str, Any]:
    return {name: getattr(value, name) for name in FIELDS[kind_of(value) or ""]}


def replace(value: object, **changes: object) -> Any:
    """A new one of its kind, validated like any other."""
    return KINDS[kind_of(value) or ""](**fields_of(value) | changes)
