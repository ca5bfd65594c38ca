"""One attention layer of transformers, as a call on keys that are not paged."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from hal.batch import Batch
from hal.caches import KVCache
from hal.errors import Unsupported
from hal.registry import get_backend
from hal.transformers.masks import LazyMask
from hal.transformers.models import eager_options
from hal.transformers.patterns import ADVICE, Pattern, Span, pattern_of_tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The options of eager attention that `attend` implements, or that the mask repeats.
SUPPORTED = frozenset({"scaling", "softcap", "s_aux", "sinks", "dropout", "sliding_window", "is_causal"})
# Options that ask for another result even where the model's eager function does not name them.
UNSUPPORTED = frozenset(
    {"position_bias", "head_mask", "alibi", "indices", "block_indices", "cu_seq_lens_q", "cu_seqlens"}
)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Run one layer for `AttentionInterface`. Takes `[rows, heads, tokens, D]`, and gives `[rows, queries, H, Dv]`."""
    _check_options(module, options)
    _check_tensors(module, query, key, value)
    rows, heads, queries, size = query.shape
    keys = key.shape[2]
    if not query.numel() or not keys:
        return value.new_zeros(rows, queries, heads, value.shape[3]), None
    pattern = _pattern(attention_mask, (rows, heads, queries, keys))
    sinks = options.get("sinks") if s_aux is None else s_aux

    def run() -> torch.Tensor:
        backend = get_backend(query.device)
        # Under autocast, the rotary embedding leaves queries and keys in fp32.
        q = query.to(value.dtype).transpose(1, 2).reshape(rows * queries, heads, size)
        cache = KVCache(_unpaged(key.to(value.dtype)), _unpaged(value))

        def batch_of(spans: list[Span]) -> Batch:
            layout = spans is pattern.spans, cache.kv_heads, cache.device
            if layout not in pattern.batches:
                pattern.batches[layout] = _batch(spans, cache, keys)
            return pattern.batches[layout]

        shared: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": sinks}
        batch = batch_of(pattern.spans)
        if pattern.key_ranges is not None:
            ranges = pattern.key_ranges.to(q.device)
            out: torch.Tensor = backend.chunked_prefill(q, cache, batch, causal=False, key_ranges=ranges, **shared)
        elif queries == 1:
            out = backend.decode(q, cache, batch, window=pattern.window, **shared)
        else:
            out = backend.chunked_prefill(q, cache, batch, causal=pattern.causal, window=pattern.window, **shared)

        # Results at padding positions must be eager's too: a convolution or a pooling may mix them into the others.
        if pattern.padding is not None:
            chosen = pattern.padding.to(q.device)
            out[chosen] = backend.chunked_prefill(
                q[chosen], cache, batch_of(pattern.padding_spans), causal=False, **shared
            )
        if pattern.fully_masked is not None:
            # Eager's finite mask swamps every score of such a query, so its weights are equal, or all go to the sink.
            chosen = pattern.fully_masked.to(q.device)
            means = value.mean(2).repeat_interleave(heads // cache.kv_heads, dim=1)
            out[chosen] = means[chosen // queries] if sinks is None else 0
        return out

    result = _WithoutGradient.apply(run, query, key, value, sinks)  # type: ignore[no-untyped-call]
    return result.unflatten(0, (rows, queries)), None


def _check_options(module: torch.nn.Module, options: dict[str, Any]) -> None:
    if options.get("dropout") and module.training:
        raise Unsupported(f"hal has no attention dropout, got {options['dropout']}: call model.eval(), or {ADVICE}")
    if options.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        raise Unsupported(f"hal never holds the attention weights, so for output_attentions=True, {ADVICE}")
    # Models pass on every keyword argument of their `forward`, so one that eager attention ignores is no error.
    layer: type = type(module)
    named = eager_options(layer)
    for name, given in options.items():
        if given is not None and (name in UNSUPPORTED or (name in named and name not in SUPPORTED)):
            raise Unsupported(f"hal cannot honour the {name} that {layer.__name__} passes; {ADVICE}")


def _check_tensors(module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if value.dtype not in DTYPES:
        raise Unsupported(f"hal attends in bf16, fp16 or fp32, got {value.dtype}; {ADVICE}")
    if query.ndim != 4 or key.ndim != 4 or key.shape[:3] != value.shape[:-1] or len(query) != len(key):
        shapes = ", ".join(str(tuple(states.shape)) for states in (query, key, value))
        raise Unsupported(
            "hal needs a query, key and value of [rows, heads, tokens, head size] with the same rows, "
            f"and {type(module).__name__} passes {shapes}; {ADVICE}"
        )


def _pattern(mask: object, shape: tuple[int, int, int, int]) -> Pattern:
    rows, _, queries, keys = shape
    if mask is None:
        # As in eager attention, only the mask hides keys. A layer's `is_causal` is a hint for SDPA, and many layers
        # that see all their keys, such as cross-attention, have none or inherit a true one.
        return Pattern([Span(row, 0, keys, queries) for row in range(rows)])
    if isinstance(mask, LazyMask):
        return mask.pattern(shape)
    if isinstance(mask, torch.Tensor):
        return pattern_of_tensor(mask, shape)
    raise Unsupported(f"hal cannot read an attention mask of type {type(mask).__name__}; {ADVICE}")


def _unpaged(states: torch.Tensor) -> torch.Tensor:
    """View `[rows, heads, keys, D]` as `[tokens, heads, D]`, where row b begins at token `b * heads * keys`.

    That is a view of transformers' own cache. The tokens between two rows alias other heads, and are never read.
    """
    rows, heads, keys, size = states.shape
    tokens = (rows - 1) * heads * keys + keys
    return states.contiguous().as_strided((tokens, heads, size), (size, keys * size, 1))


def _batch(spans: list[Span], cache: KVCache, keys: int) -> Batch:
    """Make a batch with a sequence for each span, for a cache from `_unpaged` with `keys` keys in each row."""

    def tensor(values: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        # Layers without a mask each make their own batch, so the copy must not wait for the device.
        return torch.tensor(values, dtype=dtype, device="cpu").to(cache.device, non_blocking=True)

    starts = [span.row * cache.kv_heads * keys + span.first for span in spans]
    kv_lens, q_lens = [span.end - span.first for span in spans], [span.queries for span in spans]
    return Batch(
        None,
        tensor(kv_lens, torch.int32),
        tensor([0, *itertools.accumulate(q_lens)], torch.int32),
        kv_starts=tensor(starts, torch.int64),
        max_q_len=max(q_lens),
        max_kv_len=keys,
        host_kv_lens=kv_lens,
        host_q_lens=q_lens,
        host_kv_starts=starts,
    )


class _WithoutGradient(torch.autograd.Function):
    """Makes a backward pass fail, which would otherwise skip attention and train on wrong gradients."""

    @staticmethod
    def forward(context: object, run: Callable[[], torch.Tensor], *inputs: torch.Tensor | None) -> torch.Tensor:
        return run()

    @staticmethod
    def backward(context: object, *gradients: torch.Tensor) -> NoReturn:
        raise Unsupported(f"hal computes no gradients; to train, {ADVICE}")
