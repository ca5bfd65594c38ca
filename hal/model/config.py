"""Reads a model's layers from the fields that Hugging Face configs share, whatever its `model_type`."""

import math
import re
import reprlib
from collections.abc import Iterator

from hal.errors import InvalidInput
from hal.model.fields import Fields
from hal.model.layers import KDA, MLA, Attention, AttnRes, Conv, Indexer
from hal.model.layers.base import Layer
from hal.model.layers.compressed_attention import CompressedAttention
from hal.model.layers.compressor import Compressor

FULL, SLIDING, LINEAR, CONV = "full_attention", "sliding_attention", "linear_attention", "conv"
SELECTED, COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"

# The values of `layer_types`. Chunked attention is full attention with `key_ranges`.
_LAYER_TYPES: dict[str, str | None] = {
    **dict.fromkeys((FULL, "attention", "chunked_attention", "hybrid", "indexed_attention"), FULL),
    "deepseek_sparse_attention": FULL,
    **dict.fromkeys((SLIDING, "hybrid_sliding"), SLIDING),
    LINEAR: LINEAR,
    CONV: CONV,
    SELECTED: SELECTED,
    COMPRESSED: COMPRESSED,
    **dict.fromkeys(("mamba", "mlp", "moe")),  # these use no operation of ours
}
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv")
_HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model")
_WINDOW = ("sliding_window", "interleaved_sliding_window", "attention_window_size", "sliding_window_size")

# Ignoring a field that changes attention would warm up the wrong kernels. So in a family whose code we do not know, a
# field with such a name is refused, unless this module reads it or it changes nothing that we compile.
_SUSPECT = re.compile(
    r"sinks?(_|$)|alibi|window|(kv|key_value)_heads|^index(er)?_(?!topk_|share|skip)|compress_rat|^att(entio)?n_type"
    r"|relative_attention|position_bias|^rel_extent|blocksparse|sparse_attention|by_inverse_layer|^is_encoder_decoder"
)
_UNDERSTOOD = {
    *_KV_HEADS,
    *_WINDOW,
    *("use_sliding_window", "swa_num_key_value_heads", "num_global_key_value_heads", "alibi"),
    *("add_swa_attention_sink_bias", "add_full_attention_sink_bias", "max_window_layers"),
}
_INDEXER_FIELDS = {"index_n_heads", "index_head_dim", "index_topk", "indexer_types", "indexer_rope_interleave"}


def text_config(config: Fields) -> Fields:
    """Return the language model's part of a config, which a multimodal model nests."""
    field = config.spelling("text_config", "llm_config", "language_config", "thinker_config")
    return config if config.get(field) in (None, {}) else text_config(config.section(field))


def hidden_size(config: Fields) -> int:
    return config.size(config.spelling(*_HIDDEN_SIZE))


def depth(config: Fields) -> int:
    field = config.spelling("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    return config.size(field, len(config.items(config.spelling("layer_types", "layers_block_type")) or ()) or None)


def layers(config: Fields, tp: int) -> list[Layer]:
    """Return the distinct layers of one rank. One with a window stands for the same layer without it, too."""
    found = list(dict.fromkeys(_each_layer(config, tp)))
    windowed = [layer for layer in found if isinstance(layer, Attention) and layer.window]
    covered = {layer._replace(window=None) for layer in windowed}
    if not found:
        raise InvalidInput("config must have an attention, MLA or KDA layer, but its layer types include none")
    return [layer for layer in found if layer not in covered]


def _refusal(config: Fields, field: str, reason: str) -> InvalidInput:
    advice = "To warm up the layers that hal can run, describe them with ModelSpec.from_layers"
    return InvalidInput(f"{config.name(field)} is {reprlib.repr(config.get(field))}, {reason}. {advice}")


def refuse_unknown_fields(config: Fields) -> None:
    """Refuse a field that seems to change attention in a way that this module does not read."""
    understood = _UNDERSTOOD | _INDEXER_FIELDS if _is_mla(config) else _UNDERSTOOD
    for field in config:
        value = config.get(field)
        is_off = value is None or value is False or value in ([], {})
        if _SUSPECT.search(field) and not (is_off or field in understood or field.endswith("window_pattern")):
            raise _refusal(config, field, "and only the model's code says how that changes its attention")


def _each_layer(config: Fields, tp: int) -> Iterator[Layer]:
    section = config.section("per_layer_config")
    overrides = {field.lstrip("0") or "0": section.section(field) for field in section}
    head_counts = config.items("num_attention_heads_per_layer") or []
    for n, kind in enumerate(_layer_types(config)):
        own = config
        if (changed := overrides.get(str(n))) is not None:
            own = own.with_values(**{field: changed.get(field) for field in changed})
        if n < len(head_counts):
            own = own.with_values(num_attention_heads=head_counts[n])
        if kind == LINEAR and _has_kda(own):
            yield from _with_conv(own, _kda(own, tp))
        elif kind == LINEAR and _has_gated_delta_net(own):  # other linear attention is the engine's
            yield from _with_conv(own, _gated_delta_net(own, tp))
        elif kind == CONV and own.get("conv_L_cache") is not None:
            yield Conv(_heads_per_rank(own, own.spelling(*_HIDDEN_SIZE), tp), own.size("conv_L_cache", least=2))
        elif kind in (SELECTED, COMPRESSED) or (kind == SLIDING and own.get("compress_rates")):
            yield from _compressed(own, tp, kind)
        elif kind in (FULL, SLIDING):
            yield _mla(own, tp, kind) if _is_mla(own) else _attention(own, tp, kind)
    if config.get("compress_rates") and config.get("num_nextn_predict_layers"):  # a draft layer has only a window
        yield from _compressed(config, tp, SLIDING)
    if config.items("cross_attention_layers"):
        yield _attention(config, tp, FULL)._replace(causal=False)
    if _is_mla(config) and config.get("index_topk") is not None:
        yield _indexer(config)
    if size := config.size("attn_res_block_size", 0, least=0):
        yield AttnRes(math.ceil(depth(config) / size), size, config.number("rms_norm_eps") or 1e-5)


def _layer_types(config: Fields) -> list[str | None]:
    """Return each layer's type. If the config does not list them, return each type that its fields allow."""
    if (full := config.section("linear_attn_config").items("full_attn_layers")) is not None:  # counted from 1
        return [FULL if n in full else LINEAR for n in range(1, depth(config) + 1)]
    if listed := config.items(field := config.spelling("layer_types", "layers_block_type")):
        if unknown := [kind for kind in listed if str(kind) not in _LAYER_TYPES]:
            raise _refusal(config, field, f"and hal does not know the layer type {unknown[0]!r}")
        return [_LAYER_TYPES[kind] for kind in listed[: depth(config)]]
    if pattern := config.items("hybrid_layer_pattern"):
        return [SLIDING if is_sliding else FULL for is_sliding in pattern]
    if config.get(field := config.spelling("per_layer_config", "num_attention_heads_per_layer")):
        if _window(config):
            raise _refusal(config, field, "but there is no layer_types to say which layers have the window")
        return [FULL] * depth(config)
    return [SLIDING, FULL, LINEAR] if _window(config) else [FULL, LINEAR]


def _heads_per_rank(config: Fields, field: str, tp: int) -> int:
    if (heads := config.size(field)) % tp:
        raise InvalidInput(f"{config.name(field)} must be a multiple of tp={tp}, got {heads}")
    return heads // tp


def _attention(config: Fields, tp: int, kind: str) -> Attention:
    def spelling(*fields: str) -> str:
        """Prefer the field that describes only the layers of this type."""
        of_full = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
        own = f"swa_{fields[0]}" if kind == SLIDING else of_full.get(fields[0], fields[0])
        return own if config.get(own) is not None else config.spelling(*fields)

    heads_field, size_field = spelling(*_HEADS), spelling("head_dim", "attention_head_dim", "kv_channels")
    heads = _heads_per_rank(config, heads_field, tp) * tp
    kv_heads = _kv_heads(config, spelling(*_KV_HEADS), heads, tp)
    if config.get(size_field) is None and hidden_size(config) % heads:
        wanted = f"be a multiple of the {heads} of {heads_field} if there is no head_dim"
        raise InvalidInput(f"{config.name(config.spelling(*_HIDDEN_SIZE))} must {wanted}, got {hidden_size(config)}")
    head_size = config.size(size_field, hidden_size(config) // heads)
    if (softcap := config.number("attn_logit_softcapping")) is not None and softcap < 0:
        raise InvalidInput(f"{config.name('attn_logit_softcapping')} must be at least 0, got {softcap}")
    has_alibi = config.flag("alibi") or config.section("attn_config").flag("alibi")
    return Attention(
        heads // tp,
        max(1, kv_heads // tp),
        head_size,
        _scale(config, head_size),
        window=_window(config) if kind == SLIDING else None,
        softcap=softcap,
        sinks=config.flag("add_swa_attention_sink_bias" if kind == SLIDING else "add_full_attention_sink_bias"),
        alibi=has_alibi or config.get("position_embedding_type") == "alibi",
        causal=_is_causal(config),
        value_size=config.size(spelling("v_head_dim"), head_size),
        paged=_is_causal(config),
        key_ranges=bool(config.get("attention_chunk_size")) or _has_image_spans(config),
    )


def _kv_heads(config: Fields, field: str, heads: int, tp: int) -> int:
    section = config.section("attn_config")
    is_multi_query = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    if is_multi_query or section.get("attn_type") == "multiquery_attention":
        return 1
    if config.flag("multi_query_attention"):
        field = "multi_query_group_num"
    elif section.get("kv_n_heads") is not None:
        config, field = section, "kv_n_heads"
    if heads % (kv_heads := config.size(field, heads)):
        raise InvalidInput(f"{config.name(field)} must divide the {heads} of num_attention_heads, got {kv_heads}")
    if kv_heads % tp and tp % kv_heads:  # with more ranks than heads, several hold the same one
        raise InvalidInput(f"{config.name(field)} must be a multiple or a divisor of tp={tp}, got {kv_heads}")
    return kv_heads


def _scale(config: Fields, head_size: int) -> float:
    if stated := config.number("attention_multiplier") or config.section("attn_config").number("softmax_scale"):
        return stated
    return config.size("query_pre_attn_scalar", head_size) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0


def _is_causal(config: Fields) -> bool:
    """Return whether text is causal. `use_bidirectional_attention` may also be "vision", for image tokens alone."""
    is_bidirectional = config.get("use_bidirectional_attention") in (True, "all")
    return config.flag(config.spelling("is_causal", "causal"), True) and not is_bidirectional


def _has_image_spans(config: Fields) -> bool:
    return config.get("use_bidirectional_attention") == "vision" or config.flag("is_mm_prefix_lm")


def _window(config: Fields) -> int | None:
    """Return how many keys a sliding layer's query sees on one side, its own included."""
    if not _is_causal(config) and config.get("local_attention"):  # the width of both sides together
        return config.size("local_attention") // 2 + 1
    field = config.spelling(*_WINDOW)
    if not config.flag("use_sliding_window", True) or not config.get(field):
        return None
    if not _is_causal(config):
        raise _refusal(config, field, "which in a non-causal model may span one side of the query or both")
    return config.size(field)


def _is_mla(config: Fields) -> bool:
    return config.get(config.spelling("kv_lora_rank", "qk_nope_head_dim")) is not None


def _mla(config: Fields, tp: int, kind: str) -> MLA:
    """Read an MLA layer. Its config may have `head_dim` and `num_key_value_heads` too, but they mean nothing."""
    if kind == SLIDING and config.get("layer_types"):
        raise _refusal(config, "layer_types", "but hal's MLA has no sliding window")
    rope_size, nope_size = config.size("qk_rope_head_dim", least=0), config.size("qk_nope_head_dim")
    scale = (nope_size + rope_size) ** -0.5
    rope = config.section(config.spelling("rope_scaling", "rope_parameters"))
    if rope.get(rope.spelling("rope_type", "type")) not in (None, "default"):  # YaRN sharpens the softmax
        scale *= (1 + 0.1 * (rope.number("mscale_all_dim") or 0) * math.log(max(1, rope.number("factor") or 1))) ** 2
    heads = _heads_per_rank(config, "num_attention_heads", tp)
    return MLA(heads, config.size("kv_lora_rank"), rope_size, nope_size, config.size("v_head_dim"), scale)


def _indexer(config: Fields) -> Indexer:
    return Indexer(config.size("index_n_heads"), config.size("index_head_dim", 128), config.size("index_topk"))


def _compressed(config: Fields, tp: int, kind: str) -> Iterator[Layer]:
    """Read a layer of DeepSeek-V4. One with an indexer pools with overlap, both its entries and the indexer's keys."""
    size, rope_size = config.size("head_dim"), config.size("qk_rope_head_dim", least=0)
    if rope_size >= size:
        raise InvalidInput(f"{config.name('qk_rope_head_dim')} must be below the head_dim of {size}, got {rope_size}")
    heads, window = _heads_per_rank(config, "num_attention_heads", tp), config.size("sliding_window")
    layer = CompressedAttention(heads, size - rope_size, rope_size, size**-0.5, window)
    if kind == SLIDING:
        yield layer
        return
    ratio = config.section("compress_rates").size(kind)
    indexer = _indexer(config)._replace(ratio=ratio) if kind == SELECTED else None
    yield layer._replace(ratio=ratio, topk=indexer.topk if indexer else None)
    yield Compressor(size, ratio, overlap=indexer is not None)
    if indexer:
        yield from (indexer, Compressor(indexer.head_size, ratio, overlap=True))


def _has_kda(config: Fields) -> bool:
    return config.get(config.spelling("linear_attn_config", "linear_num_heads")) is not None


def _kda(config: Fields, tp: int) -> KDA:
    """Read a KDA layer. A checkpoint has its fields in a section, and transformers' own class at the top level."""
    linear = config.section("linear_attn_config")
    holder, field = (config, "kda_lower_bound") if config.flag("kda_safe_gate") else (linear, "gate_lower_bound")
    if (bound := holder.number(field)) is not None and bound >= 0:
        raise InvalidInput(f"{holder.name(field)} must be below 0, got {bound}")
    if linear.get("num_heads") is None and config.get("linear_num_heads") is not None:
        return KDA(_heads_per_rank(config, "linear_num_heads", tp), config.size("linear_head_dim"), bound)
    return KDA(_heads_per_rank(linear, "num_heads", tp), linear.size("head_dim"), bound)


def _has_gated_delta_net(config: Fields) -> bool:
    """Return whether the linear layers are Gated DeltaNet's. With negative eigenvalues beta is doubled, unlike ours."""
    return config.get("linear_num_value_heads") is not None and not config.flag("linear_allow_neg_eigval")


def _gated_delta_net(config: Fields, tp: int) -> KDA:
    heads, key_heads = (_heads_per_rank(config, f"linear_num_{of}_heads", tp) for of in ("value", "key"))
    if heads % key_heads:
        wanted = f"divide the {heads * tp} of linear_num_value_heads"
        raise InvalidInput(f"{config.name('linear_num_key_heads')} must {wanted}, got {key_heads * tp}")
    key_size, value_size = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    return KDA(heads, key_size, key_heads=key_heads, value_size=value_size, head_gate=True)


def _with_conv(config: Fields, layer: KDA) -> tuple[KDA, Conv]:
    """Return the layer, and the one convolution of its q, k and v."""
    holder, field = config.section("linear_attn_config"), "short_conv_kernel_size"
    if holder.get(field) is None:
        holder, field = config, "linear_conv_kernel_dim"
    keys, values = (
        (layer.key_heads or layer.heads) * layer.head_size,
        layer.heads * (layer.value_size or layer.head_size),
    )
    return layer, Conv(2 * keys + values, holder.size(field, 4, least=2))
