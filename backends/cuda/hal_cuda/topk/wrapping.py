"""What the kernels that wrap an outside library share."""

import importlib
from collections.abc import Iterator
from typing import Any

import hal


def load(module: str, *names: str, advice: str) -> Any:
    """Import a module that should have these names. Loading its native code can fail in many ways."""
    try:
        library = importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise hal.Unsupported(f"{module} does not import ({error}): {advice}") from error
    if absent := [name for name in names if not hasattr(library, name)]:
        raise hal.Unsupported(f"{module} has no {', '.join(absent)}: {advice}")
    return library


def needs_workspace(call: hal.TopkCall, per_row: int, fixed: int = 0) -> Iterator[str]:
    """A reason if the temporary memory of even one row exceeds the call's bound."""
    if fixed + per_row > call.workspace_bytes:
        yield f"needs workspace_bytes of at least {fixed + per_row}, got {call.workspace_bytes}"


def row_blocks(call: hal.TopkCall, per_row: int, fixed: int = 0) -> Iterator[slice]:
    """The rows, in blocks whose temporary memory stays within the call's bound."""
    height = (call.workspace_bytes - fixed) // per_row
    return (slice(first, first + height) for first in range(0, len(call.scores), height))
