"""The host's copies of a batch's lengths, and the limits that a call puts on them."""

import dataclasses
import functools
import itertools
import logging
import struct
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hal.errors import InvalidInput
from hal.shard import Shard
from hal.validation import INT32_MAX, integer, is_tracing

NO_VERSION = -1
STALE = -2  # a version that no tensor has
logger = logging.getLogger("hal")


def version_of(tensor: torch.Tensor) -> int:
    """Return torch's count of in-place writes to `tensor`. A tensor made in inference mode keeps none."""
    return NO_VERSION if tensor.is_inference() else tensor._version


def count_writes(tensor: torch.Tensor) -> None:
    """Turn a tensor that was made in inference mode into an ordinary one on the same memory, which has a version."""
    if not is_tracing() and tensor.is_inference():
        with torch.inference_mode(False):
            place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            torch._C._swap_tensor_impl(tensor, tensor.new_empty(0).set_(*place))


class HostCopy:
    """The values of one of a batch's tensors, valid until that tensor is written to or replaced."""

    def __init__(self, values: tuple[int, ...], tensor: torch.Tensor | None, version: int | None = None) -> None:
        self.values = values
        self.version, self.address, self._tensor = NO_VERSION, 0, None
        if tensor is not None and not is_tracing():
            self.version = version_of(tensor) if version is None else version
            self.address, self._tensor = tensor.data_ptr(), weakref.ref(tensor)

    @functools.cached_property
    def largest(self) -> int:
        return max(self.values, default=0)

    @functools.cached_property
    def total(self) -> int:
        return sum(self.values)

    def current(self, name: str, tensor: torch.Tensor) -> "HostCopy | None":
        """Return this copy if it is valid, or a newer one from another batch's `update_` of `tensor`, or None."""
        if self._describes(tensor):
            return self
        newer: HostCopy | None = last_updates[name].get(tensor)
        if newer is not None and newer._describes(tensor):
            return newer
        _warn_of_stale_copy()
        return None

    def _describes(self, tensor: torch.Tensor) -> bool:
        if self._tensor is None:
            return True
        return self._tensor() is tensor and self.version == version_of(tensor) and self.address == tensor.data_ptr()


last_updates: defaultdict[str, WeakIdKeyDictionary] = defaultdict(WeakIdKeyDictionary)
"""By list and tensor, the copy that `Batch.update_` last made. Other batches on that tensor find it here."""


@functools.cache
def _warn_of_stale_copy() -> None:
    logger.warning(
        "A batch's lengths were written in place, so its lists on the host are ignored, and kernels that need them "
        "decline. Change them with Batch.update_."
    )


@dataclasses.dataclass(frozen=True)
class UnpagedKeys:
    """Where the sequences lie in a cache that is not paged."""

    starts: HostCopy
    lengths: HostCopy
    shard: Shard | None
    ratio: int

    @functools.cached_property
    def ends(self) -> list[int]:
        """Each sequence's end in the cache, or 0 if it has no keys there."""
        held = map(self.shard.local_lengths, self.lengths.values) if self.shard else self.lengths.values
        held = held if self.ratio == 1 else tuple(length // self.ratio for length in held)
        return [keys and start + keys for start, keys in zip(self.starts.values, held, strict=True)]

    @functools.cached_property
    def end(self) -> int:
        return max(self.ends, default=0)

    @functools.cached_property
    def overlap(self) -> bool:
        spans = sorted((start, end) for start, end in zip(self.starts.values, self.ends, strict=True) if end)
        return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


class Limits(NamedTuple):
    """What one call has room for. A graph that captures the call relies on these in every replay."""

    tokens: int  # T, the rows of the queries
    is_decode: bool  # a sequence has at most T // B queries
    reach: int  # the keys that a row of the table can name, or the tokens of a cache that is not paged
    ratio: int = 1  # the tokens that one of those keys stands for

    def check(
        self, kv_lens: HostCopy | None, q_lens: HostCopy | None, unpaged: UnpagedKeys | None, shard: Shard | None
    ) -> None:
        """Raise `InvalidInput` if the lengths that the host knows do not fit."""
        if q_lens is not None and q_lens.values:
            if q_lens.total > self.tokens:
                raise InvalidInput(f"q must have the batch's {q_lens.total} tokens or more, got {self.tokens}")
            if self.is_decode and q_lens.largest > (each := self.tokens // len(q_lens.values)):
                raise InvalidInput(
                    f"batch must have T // B = {each} queries per sequence in a decode, got {q_lens.largest}; "
                    "use chunked_prefill, or capture mla_decode with a ragged batch"
                )
        if unpaged is not None and unpaged.ratio == self.ratio and unpaged.end > self.reach:
            sequence = unpaged.ends.index(unpaged.end)
            raise InvalidInput(
                f"kv_lens of sequence {sequence} must be within the cache's {self.reach} tokens, "
                f"got {unpaged.lengths.values[sequence]} from token {unpaged.starts.values[sequence]}"
            )
        if kv_lens is not None and kv_lens.largest > (most := longest_within(self.reach, shard, self.ratio)):
            raise InvalidInput(
                f"kv_lens of sequence {kv_lens.values.index(kv_lens.largest)} must be at most {most}, "
                f"as far as page_table or an unpaged cache reaches, got {kv_lens.largest}"
            )


def longest_within(reach: int, shard: Shard | None, ratio: int) -> int:
    """Return the length of the longest sequence that needs no more than `reach` keys of the cache."""
    return shard.to_global(reach) if shard else (reach + 1) * ratio - 1


def read_list(
    name: str, values: Sequence[int] | None, count: int | None, most: int | None = None
) -> tuple[int, ...] | None:
    """Validate a list of `count` ints from 0 to `most`."""
    if values is None:
        return None
    if isinstance(values, torch.Tensor) or not hasattr(values, "__len__"):
        raise InvalidInput(f"{name} must be a list of ints, got {type(values).__name__}")
    if count not in (None, len(values)):
        raise InvalidInput(f"{name} must hold a value for each of {count} sequences, got {len(values)}")
    most = INT32_MAX if most is None else most
    if not is_tracing() and set(map(type, values)) == {int} and min(values) >= 0 and max(values) <= most:
        return tuple(values)  # checking each value in Python takes 50 times as long
    return tuple(integer(f"{name}[{index}]", value, 0, most) for index, value in enumerate(values))


def cpu_tensor(values: Sequence[int]) -> torch.Tensor:
    """Return the values as int64. `torch.tensor` takes several times as long as `struct` to read a list."""
    if is_tracing() or not values:
        return torch.tensor(values, dtype=torch.int64, device="cpu")
    return torch.frombuffer(bytearray(struct.pack(f"{len(values)}q", *values)), dtype=torch.int64)
