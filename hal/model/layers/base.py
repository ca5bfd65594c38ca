"""The interface of a layer, and helpers that check a layer's fields and list its samplers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, get_args, runtime_checkable

import torch

from hal.model.fields import Dtype, cache_dtype_of
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving
from hal.validation import flag, integer, real

Arguments = dict[str, Any]
Sampler = Callable[[MetaInputs], Arguments]
"""Returns the arguments of one call that a layer can make. A warmup and tuning both go through its choices."""


@runtime_checkable
class Layer(Protocol):
    """A named tuple of a layer's sizes and options. Head counts are those of one tensor-parallel rank."""

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        """Validate the layer, and give equal layers one spelling. `dtype` and `cache_dtype` are the model's."""

    def samplers(self, serving: Serving, layers: Sequence["Layer"]) -> dict[str, Sampler]:
        """Return a sampler for each of the layer's operations, by name. `layers` are all those of the model."""


def checked_fields(name: str, layer: Any, dtype: torch.dtype, **least: int) -> dict[str, Any]:
    """Return a layer's fields as plain values, checked by their types. An int is at least 1, unless `least` has it."""
    values: dict[str, Any] = layer._asdict()
    for field, hint in type(layer).__annotations__.items():
        types, label, value = get_args(hint) or (hint,), f"{name}.{field}", values[field]
        if value is None and type(None) in types:
            continue
        if bool in types:
            values[field] = flag(label, value)
        elif float in types:
            values[field] = real(label, value)
        elif int in types:
            values[field] = integer(label, value, least.get(field, 1))
        elif torch.dtype in types:
            values[field] = cache_dtype_of(label, value, dtype)
    return values


def samplers_of(layer: Layer, *functions: Callable[[Any, MetaInputs], Arguments]) -> dict[str, Sampler]:
    """Bind functions to a layer. Each is named after its operation."""
    return {function.__name__: functools.partial(function, layer) for function in functions}
