"""What steers a backend: the arguments of `get_backend`, and the environment at that moment."""

import os
from typing import NamedTuple

from hal.errors import InvalidInput

OFF = ("0", "false", "no", "off")


class Settings(NamedTuple):
    strict: bool
    workspace_bytes: int
    always_check: bool  # HAL_CHECK
    forced: tuple[tuple[str, str], ...]  # HAL_KERNELS, as pairs of operation and kernel
    always_compare: bool = False  # HAL_CHECK=compare
    follows_tuning: bool = True  # HAL_TUNING


def read_settings(strict: bool, workspace_bytes: int) -> Settings:
    if type(workspace_bytes) is not int or workspace_bytes < 1:
        raise InvalidInput(f"workspace_bytes must be a positive int, got {workspace_bytes!r}")
    check = os.environ.get("HAL_CHECK", "").strip().lower()
    always_check = check not in ("", *OFF)
    follows_tuning = os.environ.get("HAL_TUNING", "").strip().lower() not in OFF
    entries = [entry for entry in os.environ.get("HAL_KERNELS", "").split(",") if entry.strip()]
    forced = tuple(map(_forced_kernel, entries))
    return Settings(bool(strict), workspace_bytes, always_check, forced, check == "compare", follows_tuning)


def _forced_kernel(entry: str) -> tuple[str, str]:
    op, _, name = (part.strip() for part in entry.partition("="))
    if not op or not name:
        raise InvalidInput(f"HAL_KERNELS must look like 'topk=per_row,...', got the entry {entry!r}")
    return op, name
