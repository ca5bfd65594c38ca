"""Which of a sequence's tokens a rank holds, found by dealing them out. It takes only the fields of `hal.Shard`."""

import torch

import hal


def held(shard: hal.Shard | None, length: int) -> torch.Tensor:
    """The positions below `length` that lie on this rank, in the order in which it stores them."""
    positions = torch.arange(max(length, 0))
    return positions if shard is None else positions[positions // shard.interleave % shard.world_size == shard.rank]


def clamped(shard: hal.Shard | None, length: int, room: int) -> int:
    """A sequence ends before the first of the rank's tokens that it has no room for."""
    if shard is None or length <= room:
        return max(min(length, room), 0)
    return min(length, int(held(shard, (room + shard.interleave) * shard.world_size)[room]))
