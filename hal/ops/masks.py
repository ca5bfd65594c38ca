"""The masks `key_ranges` and `tree_mask`. `hal.hookspecs.chunked_prefill` has their contracts."""

import torch

from hal.errors import InvalidInput
from hal.ops.declare import Options
from hal.validation import INDICES, check_shape, check_tensor

KEY_RANGES: Options = {"key_ranges": lambda call: call.key_ranges is not None and "key_ranges"}
TREE_MASK: Options = {"tree_mask": lambda call: call.tree_mask is not None and "a tree_mask"}


def check_key_ranges(key_ranges: torch.Tensor | None, q: torch.Tensor) -> None:
    if key_ranges is not None:
        check_tensor("key_ranges", key_ranges, INDICES, q.device)
        check_shape("key_ranges", key_ranges, q.shape[0], 2)


def check_tree_mask(
    tree_mask: torch.Tensor | None, q: torch.Tensor, window: int | None = None, alibi_slopes: torch.Tensor | None = None
) -> None:
    if tree_mask is None:
        return
    check_tensor("tree_mask", tree_mask, (torch.bool,), q.device)
    check_shape("tree_mask", tree_mask, q.shape[0], "Q")
    if window is not None or alibi_slopes is not None:
        name, advice = ("alibi_slopes", "") if window is None else ("window", "; give the window as key_ranges")
        raise InvalidInput(f"{name} cannot go with a tree_mask, as a node's position is its depth{advice}")
