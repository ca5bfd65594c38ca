"""Storing to a pool of states, whose null slots must be skipped without a sync."""

import torch


def store_states(pool: torch.Tensor, states: torch.Tensor, slots: torch.Tensor) -> None:
    """Store the states in those slots. A null slot's row repeats a live row's store.

    If all slots are null, slot 0 is rewritten with what it holds already.
    """
    is_live = slots > 0
    if pool.device.type == "cpu" and not is_live.any():
        return
    sources = torch.arange(len(slots), device=pool.device).where(is_live, is_live.int().argmax(0, keepdim=True))
    has_source = is_live[sources].view(-1, *[1] * (pool.ndim - 1))
    pool[slots[sources]] = states.to(pool.dtype)[sources].where(has_source, pool[0])
