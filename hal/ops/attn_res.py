"""`attn_res`, Kimi's attention residual. `hal.hookspecs.attn_res` has the contract."""

from typing import NamedTuple

import torch

from hal.errors import InvalidInput
from hal.ops.declare import BATCH_INVARIANT, Context, Options, operation, options_of
from hal.validation import FLOATS, check_outputs, check_shape, check_tensor, check_writable, flag, integer, real


class AttnResCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    prefix: torch.Tensor  # [T, D]: bf16, fp16 or fp32
    delta: torch.Tensor | None  # [T, D], in prefix's dtype
    blocks: torch.Tensor  # [T, M, D], in prefix's dtype
    norm_weight: torch.Tensor  # [D]: bf16, fp16 or fp32
    qk_weight: torch.Tensor  # likewise
    output_norm_weight: torch.Tensor | None  # likewise
    num_blocks: int  # 0 to M
    block_write_idx: int  # -1 to M - 1
    eps: float
    output_norm_eps: float
    out: torch.Tensor  # [T, D], in prefix's dtype
    workspace_bytes: int
    batch_invariant: bool = False

    @property
    def op(self) -> str:
        return "attn_res"

    @property
    def device(self) -> torch.device:
        return self.prefix.device

    @property
    def result(self) -> torch.Tensor:
        return self.out

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        """Any value is valid."""

    def is_empty(self) -> bool:
        return not self.prefix.numel()

    def fill_empty(self) -> None:
        """There is nothing to write."""


OPTIONS: Options = {
    **BATCH_INVARIANT,
    "delta": lambda call: call.delta is not None and "a delta",
    "block_write": lambda call: call.block_write_idx >= 0 and f"block_write_idx={call.block_write_idx}",
    "output_norm": lambda call: call.output_norm_weight is not None and "output_norm_weight",
}


def _updates(call: AttnResCall) -> tuple[str, ...]:
    prefix = () if call.delta is None else ("prefix",)
    return (*prefix, "blocks") if call.block_write_idx >= 0 else prefix


@operation(options=OPTIONS, updates=_updates)
def attn_res(
    ctx: Context,
    prefix: torch.Tensor,
    delta: torch.Tensor | None,
    blocks: torch.Tensor,
    norm_weight: torch.Tensor,
    qk_weight: torch.Tensor,
    output_norm_weight: torch.Tensor | None,
    num_blocks: int,
    block_write_idx: int,
    eps: float,
    output_norm_eps: float | None,
    *,
    batch_invariant: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> AttnResCall:
    """Compute Kimi's attention residual `[T, D]`: a softmax-weighted sum of `num_blocks` blocks and the prefix.

    Before that, and in place, `delta` is added to `prefix`, which is then saved in `blocks[:, block_write_idx]`
    unless that index is -1.
    """
    if ctx.validate:
        flag("batch_invariant", batch_invariant)
        check_tensor("prefix", prefix, FLOATS, None)
        check_shape("prefix", prefix, "T", "D")
        (tokens, size), device = prefix.shape, prefix.device
        if delta is not None:
            check_tensor("delta", delta, (prefix.dtype,), device)
            check_shape("delta", delta, tokens, size)
            check_writable("prefix", prefix)
        check_tensor("blocks", blocks, (prefix.dtype,), device)
        check_shape("blocks", blocks, tokens, "M", size)
        integer("num_blocks", num_blocks, 0, blocks.shape[1])
        if integer("block_write_idx", block_write_idx, -1, blocks.shape[1] - 1) >= 0:
            check_writable("blocks", blocks)
        weights = {"norm_weight": norm_weight, "qk_weight": qk_weight}
        epsilons: dict[str, object] = {"eps": eps}
        if output_norm_weight is not None:
            weights["output_norm_weight"] = output_norm_weight
        if output_norm_weight is not None or output_norm_eps is not None:
            epsilons["output_norm_eps"] = output_norm_eps
        for name, weight in weights.items():
            check_tensor(name, weight, FLOATS, device)
            check_shape(name, weight, size)
        for name, epsilon in epsilons.items():
            if real(name, epsilon) < 0:
                raise InvalidInput(f"{name} must be at least 0, got {epsilon}")
        check_outputs(out, [((tokens, size), prefix.dtype)], device)
    tensors = prefix, delta, blocks, norm_weight, qk_weight, output_norm_weight
    scalars = int(num_blocks), int(block_write_idx), float(eps), float(output_norm_eps or 0)
    out = prefix.new_empty(prefix.shape) if out is None else out
    return AttnResCall(*tensors, *scalars, out, ctx.workspace_bytes, batch_invariant)
