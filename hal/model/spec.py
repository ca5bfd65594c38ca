"""`ModelSpec`: a model's layer shapes on one rank, and the settings that it is served with."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import torch

from hal.errors import InvalidInput
from hal.model import config as reader
from hal.model import fields, implied, presets
from hal.model.fields import Dtype, Fields, cache_dtype_of, dtype_of
from hal.model.layers import KDA, MLA, Attention, AttnRes, Conv, Indexer
from hal.model.layers.base import Layer, Sampler
from hal.model.serving import Serving
from hal.validation import FLOATS, FP8, integer

Kind = TypeVar("Kind", bound=Layer)

_FIELD_OF: dict[type, str] = {
    Attention: "attention",
    MLA: "mla",
    Indexer: "indexer",
    KDA: "kda",
    Conv: "conv",
    AttnRes: "attn_res",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec(Serving):
    """The model that `Backend.warmup` compiles for. `from_config` or `from_layers` makes one."""

    PRESETS: ClassVar[tuple[str, ...]] = tuple(presets.PRESETS)

    model_type: str
    layers: int
    # The model's first layer of each type, with the heads of one rank.
    attention: Attention | None = None
    mla: MLA | None = None
    indexer: Indexer | None = None
    kda: KDA | None = None
    conv: Conv | None = None
    attn_res: AttnRes | None = None
    other_layers: tuple[Layer, ...] = ()  # all further distinct layers, also those of a type without a field above

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        tp: int = 1,
        dcp: int = 1,
        speculative_tokens: int = 0,
        page_size: int | None = None,
        dtype: Dtype | None = None,
        cache_dtype: Dtype | None = None,
        indexer_dtype: Dtype | None = None,
        state_dtype: Dtype = torch.float32,
        max_batch: int = 512,
        max_tokens: int = 16384,
        max_context: int | None = None,
    ) -> "ModelSpec":
        """Read a Hugging Face config: a file, its folder, a dict, an object of transformers, or a name in `PRESETS`.

        Args:
            tp: The tensor-parallel size: the ranks that divide the heads among them.
            dcp: The context-parallel size: the ranks that divide each sequence's tokens among them.
            speculative_tokens: The most draft tokens that a sequence has in a step.
            page_size: The caches' page size. By default the backend's.
            dtype: The activations' dtype. By default the config's, or else bf16.
            cache_dtype: The KV or latent cache's dtype: `dtype`, which is the default, FP8 or int8. For MLA,
                "fp8" covers both FP8 formats, and "fp8_ds_mla" or "fp8_per_tensor" only that one.
            indexer_dtype: The indexer cache's dtype: `dtype` or FP8. By default both are warmed up.
            state_dtype: The dtype of the delta rule's state. A convolution's is warmed up in `dtype` and in fp32.
            max_batch: The most sequences in a step.
            max_tokens: The most query tokens in a step. It is raised to what a full batch of decodes has.
            max_context: The most tokens in a sequence. By default the config's.
        """
        outer = fields.read(config)
        text, tp = reader.text_config(outer), integer("tp", tp, 1)
        if (family := implied.family_of(text, outer)) is None:
            reader.refuse_unknown_fields(text)
        text = implied.completed(text, outer, family)
        spec = cls.from_layers(
            reader.layers(text, tp),
            model_type=text.get("model_type") or outer.get("model_type") or "model",
            hidden_size=reader.hidden_size(text),
            tp=tp,
            dcp=dcp,
            speculative_tokens=speculative_tokens,
            page_size=page_size,
            dtype=_stated_dtype(text, outer) if dtype is None or dtype == "auto" else dtype,
            cache_dtype=cache_dtype,
            indexer_dtype=indexer_dtype,
            state_dtype=state_dtype,
            max_batch=max_batch,
            max_tokens=max_tokens,
            max_context=_stated_context(text, outer) if max_context is None else max_context,
        )
        return dataclasses.replace(spec, layers=reader.depth(text))

    @classmethod
    def from_layers(
        cls,
        layers: Iterable[Layer],
        *,
        max_context: int,
        dtype: Dtype = torch.bfloat16,
        model_type: str = "model",
        hidden_size: int = 0,
        tp: int = 1,
        dcp: int = 1,
        speculative_tokens: int = 0,
        page_size: int | None = None,
        cache_dtype: Dtype | None = None,
        indexer_dtype: Dtype | None = None,
        state_dtype: Dtype = torch.float32,
        max_batch: int = 512,
        max_tokens: int = 16384,
    ) -> "ModelSpec":
        """Describe a model by its layers on one rank. The settings that are not listed here are `from_config`'s.

        Args:
            layers: Any number of layers, such as `Attention`, `MLA` and `Indexer`. Equal ones count once.
            model_type: The model's name in the warmup's report.
            hidden_size: The width of the residual stream. Only `AttnRes` needs it.
            tp: The tensor-parallel size. It does not divide the layers' heads, which are one rank's already.
        """
        dtype = dtype_of("dtype", dtype, FLOATS)
        stored = cache_dtype_of("cache_dtype", cache_dtype, dtype)
        if not isinstance(layers, Iterable) or isinstance(layers, Layer):
            raise InvalidInput(f"layers must be a list of layers, got {type(layers).__name__}")
        checked = [_checked(f"layers[{n}]", layer, dtype, cache_dtype) for n, layer in enumerate(layers)]
        if not checked:
            raise InvalidInput("layers must hold at least one layer, got none")
        if integer("dcp", dcp, 1) > 1 and any(getattr(layer, "ratio", 1) != 1 for layer in checked):
            raise InvalidInput(f"dcp must be 1 for a model with compressed attention, got {dcp}")
        first: dict[str, Any] = {_FIELD_OF[type(x)]: x for x in reversed(checked) if type(x) in _FIELD_OF}
        # Tuples of two types can compare equal, so the type is part of the key.
        others = {
            (type(layer), layer): layer for layer in checked if layer != first.get(_FIELD_OF.get(type(layer), ""))
        }
        drafts, max_batch = integer("speculative_tokens", speculative_tokens, 0), integer("max_batch", max_batch, 1)
        indexer_cache = cache_dtype_of("indexer_dtype", indexer_dtype, dtype, (FP8,))
        return cls(
            model_type=str(model_type),
            layers=len(checked),
            hidden_size=integer("hidden_size", hidden_size, 1 if "attn_res" in first else 0),
            **first,
            other_layers=tuple(others.values()),
            tp=integer("tp", tp, 1),
            dcp=integer("dcp", dcp, 1),
            speculative_tokens=drafts,
            page_size=None if page_size is None else integer("page_size", page_size, 1),
            dtype=dtype,
            cache_dtype=stored,
            indexer_dtypes=(dtype, FP8) if _is_auto(indexer_dtype) else (indexer_cache,),
            state_dtype=torch.float32 if _is_auto(state_dtype) else dtype_of("state_dtype", state_dtype, FLOATS),
            max_batch=max_batch,
            max_tokens=max(integer("max_tokens", max_tokens, 1), max_batch * (drafts + 1)),
            max_context=integer("max_context", max_context, 1),
        )

    def layers_of(self, kind: type[Kind]) -> list[Kind]:
        """Return the model's distinct layers of one type, such as `hal.Attention`."""
        return [layer for layer in self._distinct_layers() if isinstance(layer, kind)]

    def samplers(self) -> list[dict[str, Sampler]]:
        """Return the samplers of each distinct layer."""
        layers = self._distinct_layers()
        return [layer.samplers(self, layers) for layer in layers]

    def _distinct_layers(self) -> list[Layer]:
        return [*filter(None, (getattr(self, field) for field in _FIELD_OF.values())), *self.other_layers]


def _checked(name: str, layer: object, dtype: torch.dtype, cache_dtype: Dtype | None) -> Layer:
    if not isinstance(layer, Layer):
        raise InvalidInput(f"{name} must be a hal.Attention, hal.MLA or other layer, got {type(layer).__name__}")
    return layer.checked(name, dtype, cache_dtype)


def _is_auto(dtype: Dtype | None) -> bool:
    return dtype in (None, "auto")


def _stated_context(*configs: Fields) -> int:
    spellings = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length"
    for config in configs:
        if config.get(field := config.spelling(*spellings)) is not None:
            return config.size(field)
    raise InvalidInput(f"{configs[0].name('max_position_embeddings')} must be in the config, or pass max_context")


def _stated_dtype(*configs: Fields) -> torch.dtype:
    for config in configs:
        if not _is_auto(config.get(field := config.spelling("dtype", "torch_dtype"))):
            return dtype_of(config.name(field), config.get(field), FLOATS)
    return torch.bfloat16
