"""Reads and validates the fields of a Hugging Face config, from a file, a dict or a config object."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hal.errors import InvalidInput
from hal.model.presets import PRESETS
from hal.validation import FP8, INT8, as_path, flag, integer, real

Dtype = torch.dtype | str

FP8_FORMATS = ("fp8_ds_mla", "fp8_per_tensor")
"""The FP8 formats of an MLA cache: a scale for each 128 channels of each token, or one scale for the whole cache."""

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "float8_e4m3fn": FP8}
DTYPES["int8"] = INT8
SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
SHORT_NAMES |= dict.fromkeys(("fp8", "fp8_e4m3", *FP8_FORMATS), "float8_e4m3fn")


class Fields:
    """One level of a config. Each error names its field in full."""

    def __init__(self, values: object, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise InvalidInput(f"{prefix.rstrip('.') or 'config'} must hold named fields, got {values!r:.60}")
        self._values, self._prefix = {str(field): value for field, value in values.items()}, prefix

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def name(self, field: str) -> str:
        return self._prefix + field

    def get(self, field: str) -> Any:
        """Return the field's value, or None if it is null or absent."""
        return self._values.get(field)

    def spelling(self, *fields: str) -> str:
        """Return the first of these alternative names that has a value, or else the first name."""
        return next((field for field in fields if self.get(field) not in (None, {})), fields[0])

    def with_defaults(self, **defaults: object) -> "Fields":
        """Return a copy with defaults for the absent fields. A null stays, as it turns an option off."""
        return Fields({**defaults, **self._values}, self._prefix)

    def with_values(self, /, **values: object) -> "Fields":
        return Fields({**self._values, **values}, self._prefix)

    def section(self, field: str) -> "Fields":
        return Fields({} if self.get(field) is None else self.get(field), f"{self.name(field)}.")

    def size(self, field: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(field)
        if value is None and default is None:
            raise InvalidInput(f"{self.name(field)} must be in the config, got {self._state(field)}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return integer(self.name(field), default if value is None else value, least)

    def number(self, field: str) -> float | None:
        return None if self.get(field) is None else real(self.name(field), self.get(field))

    def flag(self, field: str, default: bool = False) -> bool:
        return default if self.get(field) is None else flag(self.name(field), self.get(field))

    def items(self, field: str) -> list[Any] | None:
        if not isinstance(values := self.get(field), list | tuple | None):
            raise InvalidInput(f"{self.name(field)} must be a list, got {values!r:.60}")
        return None if values is None else list(values)

    def _state(self, field: str) -> str:
        return "null" if field in self._values else "no such field"


def read(config: object) -> Fields:
    """Read a config from a preset's name, a `config.json`, its folder, a dict or a config object of transformers."""
    if isinstance(config, str | os.PathLike):
        return Fields(_load(config))
    return Fields(config.to_dict() if hasattr(config, "to_dict") else config)


def _load(where: str | os.PathLike[str]) -> object:
    path = as_path("config", where)
    try:
        if isinstance(where, str) and where.lower() in PRESETS and not path.exists():
            return PRESETS[where.lower()]
        path = path / "config.json" if path.is_dir() else path
        return json.loads(path.read_bytes())  # from bytes, it copes with a byte-order mark
    except OSError as error:
        wanted = f"a config.json, its folder, or one of {', '.join(PRESETS)}"
        raise InvalidInput(f"config must be {wanted}, got {str(path)!r}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidInput(f"{path} must hold JSON: {error}") from None


def dtype_of(name: str, value: object, allowed: tuple[torch.dtype, ...]) -> torch.dtype:
    """Return the dtype that `value` is or names, which must be among `allowed`."""
    text = str(value).lower().removeprefix("torch.")
    if (dtype := DTYPES.get(SHORT_NAMES.get(text, text))) is None or dtype not in allowed:
        names = [text for text, dtype in DTYPES.items() if dtype in allowed]
        raise InvalidInput(f"{name} must be one of {', '.join(names)}, got {value!r}")
    return dtype


def cache_dtype_of(
    name: str, value: Dtype | None, activations: torch.dtype, quantized: tuple[torch.dtype, ...] = (FP8, INT8)
) -> torch.dtype:
    """Return the dtype of a cache, which is one of `quantized` or that of the activations."""
    return activations if value in (None, "auto") else dtype_of(name, value, (activations, *quantized))
