"""`mla_prefill`, and its `kv_b_proj` as a weight or a layer. `hal.hookspecs.mla_prefill` has the contract."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hal.batch import Batch
from hal.caches import MLACache
from hal.errors import InvalidInput, summarize
from hal.ops import mla, sequences
from hal.ops.declare import Context, Options, operation, options_of
from hal.validation import Pair, Scale, check_scale, check_shape, check_tensor, flag, is_tracing


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A `kv_b_proj` that has no plain weight and must be called, such as a quantized layer."""

    function: Callable[[torch.Tensor], Any]
    shape: tuple[int, int]  # output and input features, like a weight's shape

    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        """Expand latents `[n, Dc]` to `[n, H * (Dn + Dv)]`, both in the queries' dtype."""
        product = product_of(self.function(latents))
        check_shape("the result of kv_b_proj", product, len(latents), self.shape[0])
        return product.to(latents.dtype)

    def dispatch_key(self) -> tuple[int, int]:
        """Return the shape, so that all of a model's layers share one entry of the dispatch cache."""
        return self.shape

    layout_key = dispatch_key


class MLAPrefillCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    q: torch.Tensor  # [T, H, Dn + Dr]: bf16, fp16 or fp32, and the cache's dtype unless that is quantized
    cache: MLACache
    kv_b_proj: torch.Tensor | Layer  # [H * (Dn + Dv), Dc], in q's dtype
    batch: Batch
    scale: Scale
    causal: bool
    batch_invariant: bool
    out: torch.Tensor  # [T, H, Dv], in q's dtype
    lse: torch.Tensor | None  # fp32 [T, H], if it was asked for
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "mla_prefill"

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def result(self) -> Any:
        return self.out if self.lse is None else (self.out, self.lse)

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        sequences.check_values(len(self.q), self.cache, self.batch)

    def is_empty(self) -> bool:
        return sequences.is_empty(self.q.shape[0], self.cache, self.batch)

    def fill_empty(self) -> None:
        sequences.fill_empty_attention(self, None)


def projection(kv_b_proj: Any, q: torch.Tensor, cache: MLACache) -> Any:
    """Return a plain linear layer's weight, or wrap any other callable in a `Layer`. Tracing uses `compile.layers`."""
    if isinstance(kv_b_proj, (torch.Tensor, Layer)) or not callable(kv_b_proj) or is_tracing():
        return kv_b_proj
    if is_plain_linear(kv_b_proj):
        return kv_b_proj.weight
    mla.check_queries("q", q, cache)
    if isinstance(kv_b_proj, torch.nn.Linear) and type(kv_b_proj).forward is torch.nn.Linear.forward:
        check_tensor("kv_b_proj", kv_b_proj.weight, (q.dtype,), q.device)
    return Layer(kv_b_proj, shape_of(kv_b_proj, q, cache.latent_size))


def is_plain_linear(layer: Any) -> bool:
    """Return whether this is a plain `torch.nn.Linear` with no bias and no hooks."""
    if type(layer) is not torch.nn.Linear or type(layer.weight) not in (torch.nn.Parameter, torch.Tensor):
        return False
    return layer.bias is None and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__)


def shape_of(layer: Any, q: torch.Tensor, latent_size: int) -> tuple[int, int]:
    """Return a layer's `out_features` and `in_features`. A layer without them is called on one row to find out."""
    if hasattr(layer, "out_features") and hasattr(layer, "in_features"):
        return layer.out_features, layer.in_features
    try:
        with torch.no_grad():
            _, width = product_of(layer(q.new_zeros(1, latent_size))).shape
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        wanted = f"take {q.dtype} [n, {latent_size}] to [n, H * (Dn + Dv)]"
        raise InvalidInput(f"kv_b_proj must {wanted}, got {summarize(error)}") from error
    return width, latent_size


def product_of(result: Any) -> torch.Tensor:
    """Return a layer's output tensor. The layers of vLLM and SGLang return a pair of it and a bias."""
    product: torch.Tensor = result[0] if isinstance(result, tuple) else result
    return product


def _value_size(q: torch.Tensor, cache: MLACache, kv_b_proj: torch.Tensor | Layer) -> int:
    return kv_b_proj.shape[0] // q.shape[1] - (q.shape[2] - cache.rope_size)


def check_projection(q: torch.Tensor, cache: MLACache, kv_b_proj: torch.Tensor | Layer) -> int:
    """Check that `kv_b_proj` fits the queries and the cache, and return Dv."""
    mla.check_queries("q", q, cache)
    _, heads, size = q.shape
    if size <= cache.rope_size:
        raise InvalidInput(f"q must be wider than the cache's {cache.rope_size} rope channels, got {size}")
    if not isinstance(kv_b_proj, Layer):
        check_tensor("kv_b_proj", kv_b_proj, (q.dtype,), q.device)
        check_shape("kv_b_proj", kv_b_proj, "H * (Dn + Dv)", "Dc")
    rows, columns = kv_b_proj.shape
    if rows % heads or _value_size(q, cache, kv_b_proj) < 1 or columns != cache.latent_size:
        wanted = f"[{heads} * ({size - cache.rope_size} + Dv), {cache.latent_size}]"
        raise InvalidInput(f"kv_b_proj must have shape {wanted} for these heads and this cache, got {[rows, columns]}")
    return _value_size(q, cache, kv_b_proj)


OPTIONS: Options = {
    **sequences.ATTENTION_OPTIONS,
    **sequences.NONCAUSAL,
    **mla.CACHE_OPTIONS,
    "layer": lambda call: isinstance(call.kv_b_proj, Layer) and "a layer as kv_b_proj",
}


@operation(options=OPTIONS, converts={"kv_b_proj": projection})
def mla_prefill(
    ctx: Context,
    q: torch.Tensor,
    cache: MLACache,
    kv_b_proj: torch.Tensor | Callable[[torch.Tensor], Any],
    batch: Batch,
    *,
    scale: Scale,
    causal: bool = True,
    batch_invariant: bool = False,
    return_lse: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | Pair | None = None,
) -> MLAPrefillCall:
    """Run MLA for prompt chunks, on expanded keys and values: `[T, H, Dn + Dr]` to `[T, H, Dv]`.

    Args:
        kv_b_proj: The up-projection of a latent: a weight `[H * (Dn + Dv), Dc]`, or a layer to call.
        scale: The model's softmax scale. It has no default, since YaRN changes it.
    """
    weight = projection(kv_b_proj, q, cache)
    if ctx.validate:
        value_size = check_projection(q, cache, weight)
        sequences.check_batch(q, cache, batch)
        check_scale("scale", scale, q.device)
        flag("causal", causal)
        flag("batch_invariant", batch_invariant)
        sequences.check_attention_outputs(q, value_size, return_lse, out)
    scale = scale if isinstance(scale, torch.Tensor) else float(scale)
    output, lse = sequences.attention_outputs(q, _value_size(q, cache, weight), return_lse, out)
    return MLAPrefillCall(q, cache, weight, batch, scale, causal, batch_invariant, output, lse, ctx.workspace_bytes)
