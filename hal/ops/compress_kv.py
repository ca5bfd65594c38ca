"""`compress_kv`, which pools tokens into compressed entries. `hal.hookspecs.compress_kv` has the contract."""

from typing import Any, NamedTuple

import torch

from hal.batch import Batch
from hal.caches import KVCache
from hal.errors import InvalidInput
from hal.ops import sequences
from hal.ops.declare import BATCH_INVARIANT, Context, Options, operation, options_of
from hal.validation import FLOATS, INT32_MAX, check_instance, check_outputs, check_shape, check_tensor, flag, integer


class CompressKVCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    kv: torch.Tensor  # [T, E]: bf16, fp16 or fp32. E is D, or 2 * D with `overlap`
    gates: torch.Tensor  # like kv
    bias: torch.Tensor | None  # [ratio, E]: bf16, fp16 or fp32
    history: KVCache  # one head of E channels, in kv's dtype
    batch: Batch  # with a ratio of 1, and not sharded
    ratio: int
    overlap: bool
    out: torch.Tensor  # [T, D], in kv's dtype
    workspace_bytes: int
    batch_invariant: bool = False

    @property
    def op(self) -> str:
        return "compress_kv"

    @property
    def device(self) -> torch.device:
        return self.kv.device

    @property
    def result(self) -> torch.Tensor:
        return self.out

    @property
    def cache(self) -> KVCache:
        """`history`, under the name that the cache of `batch` has in all records."""
        return self.history

    def options(self) -> dict[str, str]:
        return options_of(self)

    def visible_keys(self, cache: str) -> dict[str, Any]:
        """Return the arguments of `sequences.pages_seen` for the history."""
        first = self.batch.kv_lens.long() - self.batch.query_starts(len(self.kv)).diff()
        return {"spans": ((first // self.ratio - int(self.overlap)) * self.ratio, first)}

    def check_values(self) -> None:
        sequences.check_values(len(self.kv), self.history, self.batch, **self.visible_keys("history"))

    def is_empty(self) -> bool:
        return sequences.is_empty(self.kv.shape[0], self.history, self.batch)

    def fill_empty(self) -> None:
        with torch.inference_mode():
            self.out.zero_().masked_fill_(self.batch.broken_rows(len(self.out), self.history)[:, None], torch.nan)


OPTIONS: Options = {
    **BATCH_INVARIANT,
    **{name: test for name, test in sequences.OPTIONS.items() if name != "shard"},
    "bias": lambda call: call.bias is not None and "a bias",
    "overlap": lambda call: call.overlap and "overlap=True",
}


@operation(options=OPTIONS)
def compress_kv(
    ctx: Context,
    kv: torch.Tensor,
    gates: torch.Tensor,
    bias: torch.Tensor | None,
    history: KVCache,
    batch: Batch,
    *,
    ratio: int,
    overlap: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> CompressKVCall:
    """Pool each group of `ratio` tokens by a softmax per channel: `[T, E]` twice to `[T, D]`.

    A group's entry is in the row of its last token, and the other rows are 0. The call writes only its result, so keep
    the new rows afterwards with `write_kv(history, kv[:, None], gates[:, None], slots)`.

    Args:
        bias: `[ratio, E]`, added to the gates by a token's place in its group.
        history: The `kv` and `gates` of earlier steps, as the keys and values of one head.
        overlap: E is 2 * D. An entry pools its group's last D channels, and the first D of the group before.
    """
    if ctx.validate:
        flag("batch_invariant", batch_invariant)
        check_tensor("kv", kv, FLOATS, None)
        check_shape("kv", kv, "T", "E")
        width = integer("the width of kv", kv.shape[1], 1)
        integer("ratio", ratio, 1, INT32_MAX // 2)
        if flag("overlap", overlap) and width % 2 != 0:
            raise InvalidInput(f"kv must have an even width with overlap, got {width}")
        check_tensor("gates", gates, (kv.dtype,), kv.device)
        check_shape("gates", gates, *kv.shape)
        if bias is not None:
            check_tensor("bias", bias, FLOATS, kv.device)
            check_shape("bias", bias, ratio, width)
        check_instance("history", history, KVCache)
        for name, part in history.stored().items():
            check_tensor(f"history.{name}", part, (kv.dtype,), kv.device)
            check_shape(f"history.{name}", part, *part.shape[:-2], 1, width)
        sequences.check_batch(kv, history, batch, names=("kv", "history", "batch"))
        sequences.check_unsharded("batch", batch)
        check_outputs(out, [((kv.shape[0], width // 2 if overlap else width), kv.dtype)], kv.device)
    if out is None:
        out = kv.new_empty(kv.shape[0], kv.shape[1] // 2 if overlap else kv.shape[1])
    return CompressKVCall(
        kv, gates, bias, history, batch, int(ratio), overlap, out, ctx.workspace_bytes, batch_invariant
    )
