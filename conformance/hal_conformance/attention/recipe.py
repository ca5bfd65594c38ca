"""The recipe of an attention call: its sizes and options, from which a seed generates the tensors."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

import hal
from hal_conformance.attention import masks, sharding
from hal_conformance.attention.paging import Paged, Unpaged
from hal_conformance.attention.patterns import Pattern, Tokens, peaked
from hal_conformance.attention.problem import AttentionProblem, SoftmaxProblem
from hal_conformance.harness.caches import FP8, INT8_STEP, ScaleForm, in_int8_steps, scales
from hal_conformance.harness.recipe import BaseRecipe
from hal_conformance.harness.views import View, viewed

PAGES_OF_16 = Paged()


class Placed(NamedTuple):
    """One sequence's place in `q` and in the cache."""

    rows: range  # its rows of q
    length: int
    keys: torch.Tensor  # the positions that this rank stores
    slots: torch.Tensor  # the cache slot of each of those positions


class Layout(NamedTuple):
    tokens: int
    shape: tuple[int, ...]  # the cache's leading axes: pages and page size, or tokens
    sequences: list[Placed]
    batch: dict[str, Any]  # the fields of `hal.Batch`, named as a problem's parts


@dataclasses.dataclass(frozen=True)
class Sequences(BaseRecipe, abc.ABC):
    """The fields that the recipes of all kinds of attention share."""

    kv_lens: Sequence[int]
    q_lens: Sequence[int] | int = 1  # an int stands for a batch without `q_starts`
    pattern: Pattern = peaked
    _: dataclasses.KW_ONLY
    padding: int = 0  # rows of NaN after the last query
    dtype: torch.dtype = torch.bfloat16
    paging: Paged | Unpaged = PAGES_OF_16
    shard: hal.Shard | None = None
    ratio: int = 1  # the batch's. The keys in the cache are then entries
    unused: float = math.nan  # the value in cache cells that no query sees
    indices: torch.dtype = torch.int32
    # what the batch also gets: lengths on the host, maxima or nothing
    hints: Literal["host", "maxima", "none"] = "host"
    max_q_len: int | None = None  # this and `max_kv_len` are passed as given, even if the lengths exceed them
    max_kv_len: int | None = None
    scale: float | torch.Tensor | None = None
    causal: bool = True
    window: int | None = None
    key_ranges: masks.Ranges | None = None
    tree_width: int | None = None  # the columns of a `tree_mask`
    sinks: torch.dtype | float | None = None  # a dtype for varied sinks, or one logit for all heads
    lse: bool = True
    batch_invariant: bool = False  # also gives sequences of equal lengths the same values in every problem
    varied: bool = False  # whether each problem shuffles and shortens the sequences, in the same tensor shapes
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)  # by the name of the part

    @abc.abstractmethod
    def __call__(self, rng: np.random.Generator) -> SoftmaxProblem: ...

    def _lay_out(self, rng: np.random.Generator) -> Layout:
        q_lens, kv_lens = self._lengths(rng)
        lengths = [self._clamp(length // self.ratio) for length in kv_lens]
        seen = [self._seen(queries, length) for queries, length in zip(q_lens, lengths, strict=True)]
        room = [len(sharding.held(self.shard, self._clamp(length // self.ratio))) for length in self.kv_lens]
        shape, slots, indices = self.paging.place(rng, seen, room)
        starts = [0, *itertools.accumulate(q_lens)]
        sequences = [
            Placed(range(*starts[b : b + 2]), length, sharding.held(self.shard, length)[seen[b].start :], slots[b])
            for b, length in enumerate(lengths)
        ]
        indices["kv_lens"] = torch.tensor(kv_lens, dtype=torch.int64)
        indices["q_starts"] = None if isinstance(self.q_lens, int) else torch.tensor(starts)
        batch = {name: index if index is None else index.to(self.indices) for name, index in indices.items()}
        maxima = {"max_q_len": self.max_q_len, "max_kv_len": self.max_kv_len}
        fields = {**batch, "shard": self.shard, "ratio": self.ratio, **maxima, **self._hints(q_lens, kv_lens)}
        if self.hints == "host" and (kv_starts := indices.get("kv_starts")) is not None:
            fields["host_kv_starts"] = kv_starts.tolist()
        return Layout(starts[-1] + self.padding, shape, sequences, {f"batch.{n}": part for n, part in fields.items()})

    def _lengths(self, rng: np.random.Generator) -> tuple[list[int], list[int]]:
        q_lens = [self.q_lens] * len(self.kv_lens) if isinstance(self.q_lens, int) else list(self.q_lens)
        if not self.varied:
            return q_lens, list(self.kv_lens)
        order = rng.permutation(len(q_lens))
        return [q_lens[b] for b in order], [int(self.kv_lens[b] * rng.uniform(0.3, 1)) for b in order]

    def _clamp(self, length: int) -> int:
        return sharding.clamped(self.shard, length, self.paging.clamp(2**62))

    def _seen(self, queries: int, length: int) -> range:
        """Return the range of keys that the queries see, as local indices on this rank."""
        first = max(length - queries - self.window + 1, 0) if self.window else 0
        if self.key_ranges and queries:
            first = min(max(first, int(self._ranges(queries, length)[:, 0].min())), length)
        return range(*(len(sharding.held(self.shard, end)) for end in (first if queries else length, length)))

    def _ranges(self, queries: int, length: int) -> torch.Tensor:
        assert self.key_ranges is not None
        return torch.stack(self.key_ranges(torch.arange(length - queries, length), length), 1)

    def _masks(self, layout: Layout) -> dict[str, torch.Tensor]:
        """Return the masks. Their padding rows would select keys that hold garbage, or none."""
        sizes, found = [(len(sequence.rows), sequence.length) for sequence in layout.sequences], {}
        if self.key_ranges:
            padding = torch.tensor([0, 2**20]).expand(self.padding, 2)
            found["key_ranges"] = torch.cat([*itertools.starmap(self._ranges, sizes), padding]).to(self.indices)
        if (width := self.tree_width) is not None:
            trees = [masks.tree(queries, width, length) for queries, length in sizes]
            found["tree_mask"] = torch.cat([*trees, torch.zeros(self.padding, width, dtype=torch.bool)])
        return found

    def _own_rng(self, rng: np.random.Generator, sequence: Placed) -> np.random.Generator:
        return np.random.default_rng([len(sequence.rows), sequence.length]) if self.batch_invariant else rng

    def _hints(self, q_lens: list[int], kv_lens: list[int]) -> dict[str, Any]:
        if self.hints == "maxima":
            return {"max_q_len": max(q_lens), "max_kv_len": max(self.kv_lens)}
        if self.hints == "host":
            return {"host_kv_lens": kv_lens, "host_q_lens": None if isinstance(self.q_lens, int) else q_lens}
        return {}

    def _common_parts(self, tokens: int, heads: int, value_size: int) -> dict[str, Any]:
        """Return the outputs, and the options that several kinds of attention take."""
        out = torch.empty(tokens, heads, value_size, dtype=self.dtype)
        parts: dict[str, Any] = {"out.0": out, "out.1": torch.empty(tokens, heads)} if self.lse else {"out": out}
        parts |= {"scale": self.scale, "batch_invariant": self.batch_invariant, "return_lse": self.lse}
        if not self.causal:
            parts["causal"] = False
        if isinstance(self.sinks, torch.dtype):  # from negligible to the largest logit
            parts["sinks"] = (4 + 5 * torch.cos(1.3 * torch.arange(heads))).to(self.sinks)
        elif self.sinks is not None:
            parts["sinks"] = torch.full((heads,), self.sinks)
        return parts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Sequences):
    heads: tuple[int, int] = (4, 2)  # query heads and KV heads
    size: int = 64
    value_size: int | None = None
    fp8: ScaleForm | tuple[float, float] | None = None
    int8: ScaleForm | tuple[float, float] | None = None
    softcap: float | None = None
    alibi: torch.dtype | None = None  # the dtype of the slopes
    decode: bool = False  # matters only if a sequence has more than T // B queries

    def __call__(self, rng: np.random.Generator) -> AttentionProblem:
        layout = self._lay_out(rng)
        (heads, kv_heads), value_size = self.heads, self.value_size or self.size
        q = torch.full((layout.tokens, heads, self.size), math.nan)
        k, v = (torch.full((*layout.shape, kv_heads, size), self.unused) for size in (self.size, value_size))
        for sequence in layout.sequences:
            tokens = self._tokens(self._own_rng(rng, sequence), len(sequence.rows), sequence.length)
            q[sequence.rows.start : sequence.rows.stop] = tokens.q
            k.flatten(0, -3)[sequence.slots] = tokens.k[sequence.keys]
            v.flatten(0, -3)[sequence.slots] = tokens.v[sequence.keys]

        k, v = (in_int8_steps(part) if self.int8 else part.to(FP8 if self.fp8 else self.dtype) for part in (k, v))
        parts = {
            "q": q.to(self.dtype),
            "cache.k": k,
            "cache.v": v,
            **scales(self.fp8, kv_heads),
            **scales(self.int8, kv_heads, INT8_STEP),
            **layout.batch,
            **self._masks(layout),
            **self._common_parts(layout.tokens, heads, value_size),
            "window": self.window,
            "softcap": self.softcap,
        }
        if self.alibi:
            parts["alibi_slopes"] = (2 ** (-8 * (torch.arange(heads) + 1) / heads)).to(self.alibi)
        return AttentionProblem(viewed(parts, self.views), self.decode)

    def _tokens(self, rng: np.random.Generator, queries: int, keys: int) -> Tokens:
        heads, kv_heads = self.heads
        shapes = (
            (queries, heads, self.size),
            (keys, kv_heads, self.size),
            (keys, kv_heads, self.value_size or self.size),
        )
        tokens = Tokens(*(torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes))
        self.pattern(tokens)
        return tokens
