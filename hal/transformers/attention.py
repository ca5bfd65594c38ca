"""One attention layer of transformers, as a call on keys that are not paged."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from hal.batch import Batch
from hal.caches import KVCache
from hal.errors import InvalidInput, Unsupported
from hal.registry import get_backend
from hal.transformers.masks import ADVICE, Mask

# Arguments by which some models change the result.
UNSUPPORTED = ("position_bias", "head_mask", "alibi", "indices", "block_indices", "cu_seq_lens_q", "cu_seqlens")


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
    """A function for `AttentionInterface`: from `[rows, heads, tokens, D]` of each to `[rows, queries, H, Dv]`."""
    _check_options(module, options)
    rows, heads, queries, size = query.shape
    mask = _mask(module, attention_mask, (len(key), 1, queries, key.shape[2]), options)
    if rows != len(key):
        raise InvalidInput(f"query must have the {len(key)} rows of key, got {rows}")
    sinks = options.get("sinks") if s_aux is None else s_aux

    def run() -> torch.Tensor:
        backend = get_backend(query.device)
        # Under autocast, the rotary embedding leaves queries and keys in fp32.
        q = query.to(value.dtype).transpose(1, 2).reshape(rows * queries, heads, size)
        cache = KVCache(_unpaged(key.to(value.dtype)), _unpaged(value))
        batch = _batch(mask, cache)
        shared: dict[str, Any] = {"scale": scaling, "window": mask.window, "softcap": softcap, "sinks": sinks}
        if queries == 1 and len(batch) == rows:
            out: torch.Tensor = backend.decode(q, cache, batch, **shared)
        else:
            out = backend.chunked_prefill(q, cache, batch, causal=mask.causal, **shared)
        return out

    result = _WithoutGradient.apply(run, query, key, value, sinks)  # type: ignore[no-untyped-call]
    return result.unflatten(0, (rows, queries)), None


def _check_options(module: torch.nn.Module, options: dict[str, Any]) -> None:
    if options.get("dropout"):
        raise Unsupported(f"hal has no attention dropout, got {options['dropout']}: call model.eval(), or {ADVICE}")
    if options.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        raise Unsupported(f"hal never holds the attention weights, so for output_attentions=True, {ADVICE}")
    for name in UNSUPPORTED:
        if options.get(name) is not None:
            raise Unsupported(f"hal cannot honour the {name} that {type(module).__name__} passes; {ADVICE}")


def _mask(module: torch.nn.Module, given: object, shape: tuple[int, int, int, int], options: dict[str, Any]) -> Mask:
    rows, _, queries, keys = shape
    if given is None:  # the model makes no mask, so its layer says what it wants
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        return Mask(shape, [0] * rows, [keys] * rows, [queries] * rows, bool(causal), options.get("sliding_window"))
    if not isinstance(given, Mask):
        raise Unsupported(f"hal cannot express a ready-made attention mask: pass a 2-D padding mask, or {ADVICE}")
    if given.shape != shape:
        raise Unsupported(f"hal cannot apply an attention mask of shape {given.shape} to scores of {shape}; {ADVICE}")
    return given


def _unpaged(states: torch.Tensor) -> torch.Tensor:
    """`[rows, heads, keys, D]` as `[tokens, heads, D]`, where row b begins at token `b * heads * keys`.

    That is a view of transformers' own cache. The tokens between two rows alias other heads, and are never read.
    """
    rows, heads, keys, size = states.shape
    tokens = (rows - 1) * heads * keys + keys
    return states.contiguous().as_strided((tokens, heads, size), (size, keys * size, 1))


def _batch(mask: Mask, cache: KVCache) -> Batch:
    """Padding on the left lies before a row's first key. That on the right becomes a sequence without keys."""
    layout = cache.kv_heads, cache.device
    if layout not in mask.batches:
        _, _, queries, keys = mask.shape
        sequences = []
        for row, (first, end, real) in enumerate(zip(mask.first, mask.end, mask.queries, strict=True)):
            sequences.append((row * cache.kv_heads * keys + first, end - first, real))
            if real < queries:
                sequences.append((0, 0, queries - real))
        starts, kv_lens, q_lens = zip(*sequences, strict=True)
        tensor = functools.partial(torch.tensor, device=cache.device)
        mask.batches[layout] = Batch(
            None,
            tensor(kv_lens, dtype=torch.int32),
            tensor([0, *itertools.accumulate(q_lens)], dtype=torch.int32),
            kv_starts=tensor(starts),
            max_q_len=queries,
            max_kv_len=keys,
            host_kv_lens=kv_lens,
            host_q_lens=q_lens,
            host_kv_starts=starts,
        )
    return mask.batches[layout]


class _WithoutGradient(torch.autograd.Function):
    """Makes a backward pass fail, which would otherwise skip attention and train on wrong gradients."""

    @staticmethod
    def forward(context: object, run: Callable[[], torch.Tensor], *inputs: torch.Tensor | None) -> torch.Tensor:
        return run()

    @staticmethod
    def backward(context: object, *gradients: torch.Tensor) -> NoReturn:
        raise Unsupported(f"hal computes no gradients; to train, {ADVICE}")
