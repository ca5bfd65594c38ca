"""The record of a top-k call, and its validation. `hal.hookspecs.topk` has the contract."""

from typing import Literal, NamedTuple, TypeAlias

import torch

from hal.errors import InvalidInput
from hal.ops import Signature
from hal.ops.arguments import FLOATS, INDICES, INT32_MAX, integer, layout, output_layout

Order: TypeAlias = Literal["any", "index"]


class TopkCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    scores: torch.Tensor  # [R, C]: fp32, bf16 or fp16
    k: int
    ends: torch.Tensor | None  # [R / next_n]: int32 or int64
    starts: torch.Tensor | None  # [R]: int32 or int64
    next_n: int  # 1 unless `ends` holds sequence lengths
    stable: bool
    order: Order
    max_len: int  # the caller's bound on the windows, at most C
    out: torch.Tensor  # [R, k]: int32
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "topk"

    @property
    def device(self) -> torch.device:
        return self.scores.device

    def options(self) -> dict[str, str]:
        options = {
            "ends": self.ends is not None and "ends",
            "starts": self.starts is not None and "starts",
            "next_n": self.next_n > 1 and f"next_n={self.next_n}",
            "stable": self.stable and "stable=True",
            "order": self.order != "any" and f"order={self.order!r}",
        }
        return {name: text for name, text in options.items() if text}

    def windows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's clamped start and its window's length, as int64 `[R]`, computed on the device."""
        rows, columns = self.scores.shape
        if self.starts is None:
            starts = torch.zeros(rows, dtype=torch.int64, device=self.device)
        else:
            starts = self.starts.long().clamp(0, columns)
        return starts, (self._row_ends().clamp(max=columns) - starts).clamp(min=0)

    def _row_ends(self) -> torch.Tensor:
        rows, columns = self.scores.shape
        if self.ends is None:
            return torch.full((rows,), columns, dtype=torch.int64, device=self.device)
        drafts = torch.arange(1 - self.next_n, 1, device=self.device)
        return (self.ends.long().clamp(min=0)[:, None] + drafts).flatten()

    def check_values(self) -> None:
        """Report what would be clamped. A row that ends at or below 0 is padding, and valid."""
        columns = self.scores.shape[1]
        if self.ends is not None:
            _reject("ends", self.ends, self.ends > columns, f"at most {columns}, the width of scores")
        if self.starts is not None:
            ends = self._row_ends()
            _reject("starts", self.starts, (self.starts < 0) | (self.starts > columns), f"between 0 and {columns}")
            _reject("starts", self.starts, (ends > 0) & (self.starts > ends), "at most its row's end")
        lengths = self.windows()[1]
        _reject("the length of window", lengths, lengths > self.max_len, f"at most max_len={self.max_len}")

    def is_empty(self) -> bool:
        return self.scores.numel() == 0

    def fill_empty(self) -> None:
        with torch.inference_mode():  # `out` may have been made in it
            self.out.fill_(-1)


def _reject(name: str, values: torch.Tensor, wrong: torch.Tensor, allowed: str) -> None:
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise InvalidInput(f"{name}[{row}] must be {allowed}, got {int(values[row])}")


def prepare(
    scores: torch.Tensor,
    k: int,
    ends: torch.Tensor | None,
    starts: torch.Tensor | None,
    next_n: int,
    stable: bool,
    order: Order,
    max_len: int | None,
    out: torch.Tensor | None,
    workspace_bytes: int,
) -> tuple[TopkCall, Signature]:
    scores_layout = layout("scores", scores, FLOATS, None)
    shape, device = scores_layout[0], scores.device
    if len(shape) != 2 or shape[1] > INT32_MAX:
        raise InvalidInput(f"scores must have shape [rows, columns], with columns below 2^31, got {list(shape)}")
    rows, columns = shape
    k = integer("k", k, 1)
    next_n = integer("next_n", next_n, 1)
    max_len = columns if max_len is None else min(columns, integer("max_len", max_len, 0))
    if stable is not True and stable is not False:
        raise InvalidInput(f"stable must be True or False, got {stable!r}")
    if order not in ("any", "index"):
        raise InvalidInput(f"order must be 'any' or 'index', got {order!r}")

    ends_layout = starts_layout = out_layout = None
    count = rows
    if ends is not None:
        ends_layout = layout("ends", ends, INDICES, device)
        if len(ends_layout[0]) != 1:
            ends = ends.reshape(-1)
        count = ends.numel()
    if count == rows:
        next_n = 1
    elif count * next_n != rows:
        raise InvalidInput(
            f"ends must hold one end per row or one length per next_n rows, got {count} for {rows} rows and {next_n=}"
        )
    if starts is not None:
        starts_layout = layout("starts", starts, INDICES, device)
        if starts.numel() != rows:
            raise InvalidInput(f"starts must hold one value per row, got {starts.numel()} for {rows} rows")
        if len(starts_layout[0]) != 1:
            starts = starts.reshape(-1)
    if out is None:
        out = torch.empty(rows, k, dtype=torch.int32, device=device)
    else:
        out_layout = output_layout("out", out, (rows, k), torch.int32, device)

    call = TopkCall(scores, k, ends, starts, next_n, stable, order, max_len, out, workspace_bytes)
    return call, ("topk", device, scores_layout, ends_layout, starts_layout, out_layout, k, stable, order, max_len)
