"""What `hal tune` measured, and what that means for a call.

Measurements are kept by a call's signature and size. A call follows those of the nearest size that was timed.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

SHAPED = ("q", "q_rope", "v", "latent", "keys", "state", "positions")  # fields with one row per token or slot
SCALARS = ("k", "window", "ratio")
# The options that change how much work a call is, and the features of a layer that many kernels decline.
OPTIONS: tuple[str, ...] = ("noncausal", "shard", "head_gate", "ratio", "compressed")
OPTIONS += ("softcap", "alibi_slopes", "sinks", "key_ranges", "tree_mask")
READ_PREFIXES_ONCE = ("decode", "mla_decode")  # the operations in which `prefix_lens` can save most of the time
KIND_DISTANCE = 8  # in doublings of a size


def signature(call: Any) -> str:
    """Return the operation and the shapes that are the same in every step. Calls of one layout have one signature."""
    return f"{call.op}({', '.join(_signature_parts(call))})"


def _signature_parts(call: Any) -> Iterator[str]:
    for name in SHAPED:
        if isinstance(tensor := getattr(call, name, None), torch.Tensor):
            yield f"{name}={_row(tensor)}"
    if hasattr(call, "scores"):
        yield f"scores={str(call.scores.dtype).removeprefix('torch.')}"
    if hasattr(call, "cache"):
        yield f"cache={'+'.join(map(_row, call.cache.stored().values()))}"
    if hasattr(call, "out") and call.op != "indexer_scores":  # whose rows are as long as the context
        yield f"out={_row(call.out)}"
    yield from (f"{name}={value}" for name in SCALARS if type(value := getattr(call, name, None)) is int)
    yield from (name for name in call.options() if name in OPTIONS)
    if call.op in READ_PREFIXES_ONCE and call.batch.prefix_lens is not None and not call.batch.is_sharded:
        yield "prefix_lens"


def _row(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{'x'.join(map(str, tensor.shape[1:]))}]"


class Size(NamedTuple):
    """The sizes of a call that change from step to step."""

    sequences: int
    tokens: int
    # Bounds on one sequence, as the lengths themselves may change under a captured graph.
    context: int  # on its keys
    queries: int  # on its queries, which tells a prompt beside decodes from drafts with as many tokens


def size_of(call: Any) -> tuple[int, int, int, int]:
    """Return the fields of the call's `Size`. An operation without sequences counts each token as one."""
    if hasattr(call, "batch") and hasattr(call, "cache"):
        batch, sequences, tokens = call.batch, call.batch.kv_lens.shape[0], call.out.shape[0]
        is_even = batch.q_starts is None or getattr(call, "is_decode", False)
        queries = tokens // sequences if is_even else min(batch.max_q_len or tokens, tokens)
        return sequences, tokens, batch.most_keys(call.cache), queries
    rows = call.out if hasattr(call, "out") else call.slots
    sequences, tokens = getattr(call, "state_indices", rows).shape[0], rows.shape[0]
    return sequences, tokens, getattr(call, "max_len", 0), -(-tokens // sequences)


Bucket = tuple[int, int, int, int]


def bucket(sequences: int, tokens: int, context: int, queries: int) -> Bucket:
    """Return log2 of the sequences, the mean of their queries, the context and the most queries, each rounded up."""
    mean = (tokens - 1) // sequences
    return (sequences - 1).bit_length(), mean.bit_length(), (context - 1).bit_length(), (queries - 1).bit_length()


class Timing(NamedTuple):
    """The kernels' times at one size."""

    size: Size
    nanoseconds: Mapping[str, int]  # of each kernel that was right
    default: str | None  # the kernel that runs without tuning, or None for the fallback
    faster: Sequence[str]  # the kernels that go before the default, the fastest first, as it may decline some calls


class Verdict(NamedTuple):
    """What the measurements say about one call."""

    failed: Mapping[str, str]  # by kernel, what it got wrong
    first: Sequence[str] = ()  # the kernels that go before all others, in order
    timing: Timing | None = None  # at the nearest size


UNTUNED = Verdict({})


@dataclasses.dataclass(frozen=True)
class Measurements:
    """All that is known about the calls of one signature."""

    op: str
    checked: Mapping[str, Sequence[str]]  # by kernel, the options with which it was right
    failed: Mapping[str, str]
    timings: Sequence[Timing]

    @property
    def rankings(self) -> set[tuple[str, ...]]:
        """The distinct orders of the kernels that beat the default."""
        return {tuple(timing.faster) for timing in self.timings}

    def nearest(self, where: Bucket) -> Timing:
        def distance(timing: Timing) -> int:
            there = bucket(*timing.size)
            changes_kind = (where[3] == 0) != (there[3] == 0)  # many kernels have another path for single queries
            return sum(abs(a - b) for a, b in zip(where, there, strict=True)) + KIND_DISTANCE * changes_kind

        return min(self.timings, key=distance)

    def verdict(self, call: Any) -> Verdict:
        """A kernel is not promoted for an option that it was not checked with, and `batch_invariant` never is."""
        if not self.timings or call.is_empty():
            return Verdict(self.failed)
        timing, options = self.nearest(bucket(*size_of(call))), call.options().keys()
        covered = [name for name, checked in self.checked.items() if options <= {*checked}]
        return Verdict(self.failed, [name for name in timing.faster if name in covered], timing if covered else None)
