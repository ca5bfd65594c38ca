"""Compares a kernel's results of `topk` with the reference's."""

import torch

import hal
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.violation import Violation
from hal_conformance.topk.verify import verify


def topk(call: hal.TopkCall, got: Tensors, expected: Tensors) -> None:
    """Send each row that selects other positions to the oracle, since ties may allow several answers."""
    differs = (canonical(got["out"], call.order) != canonical(expected["out"], call.order)).any(1)
    if not differs.any():
        return
    starts, lengths = (values.tolist() for values in call.windows())
    for row in differs.nonzero()[:, 0].tolist():
        window = call.scores[row, None, starts[row] : starts[row] + lengths[row]]
        try:
            verify(got["out"][row, None], window, call.k, stable=call.stable, order=call.order)
        except Violation as found:
            raise Violation(found.clause, found.detail.replace("row 0", f"row {row}", 1)) from None


def canonical(out: torch.Tensor, order: str) -> torch.Tensor:
    """Return positions or candidates, with each row sorted by position if any `order` is allowed.

    Whatever follows the first -1 stays in place, so that padding that comes too early still shows.
    """
    out = out if out.is_cuda else out.cpu()  # other devices cannot sort every dtype
    if order == "index":
        return out
    positions = out if out.ndim == 2 else out[..., 1]
    after_padding = (positions < 0).cumsum(1) > 0
    indices = positions.long().masked_fill(after_padding, 2**40).sort(dim=1, stable=True).indices
    return out.gather(1, indices if out.ndim == 2 else indices[..., None].expand_as(out))
