"""The sequences of one step: their lengths, and where their keys lie."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from hal.caches import Cache
from hal.errors import InvalidInput
from hal.ops.arguments import INDICES, check_instance, check_shape, check_tensor, describe, integer, reject
from hal.shard import WHOLE, Shard

HOST_LISTS = ("host_kv_lens", "host_q_lens", "host_kv_starts")


class Batch:
    """Built once per step, for every layer. The tensors are the engine's own, and may be rewritten between calls.

    Args:
        page_table: `[rows, pages]`. Position j of a sequence lies in page `page_table[row, j // page_size]`. None if
            the keys are not paged.
        kv_lens: `[B]`, counting the new tokens, which are already in the cache.
        q_starts: `[B + 1]`, ascending from 0. Without it, each sequence has T / B queries.
        table_rows: `[B]`, each sequence's row of the table. By default sequence b has row b.
        kv_starts: `[B]` or `[B + 1]`, where each sequence begins in a cache that is not paged.
        shard: The table and the cache hold this rank's tokens only. Lengths and positions stay global.
        max_q_len, max_kv_len: Upper bounds. Once captured in a graph, they bind every replay.
        host_kv_lens, host_q_lens: The same lengths on the host, for kernels that need them there. A batch that has
            them changes its lengths only through `update_`.
        host_kv_starts: The same for `kv_starts`: B or B + 1 values, of which the first B are kept.

    Attributes:
        keys_overlap: Whether two sequences share tokens of a cache that is not paged. None unless the host has both
            the starts and the lengths.
    """

    def __init__(
        self,
        page_table: torch.Tensor | None,
        kv_lens: torch.Tensor,
        q_starts: torch.Tensor | None = None,
        *,
        table_rows: torch.Tensor | None = None,
        kv_starts: torch.Tensor | None = None,
        shard: Shard | None = None,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
        host_kv_lens: Sequence[int] | None = None,
        host_q_lens: Sequence[int] | None = None,
        host_kv_starts: Sequence[int] | None = None,
    ) -> None:
        self.page_table, self.kv_lens, self.q_starts = page_table, kv_lens, q_starts
        self.table_rows, self.kv_starts, self.shard = table_rows, kv_starts, shard
        self.check_tensors()
        self.max_q_len = None if max_q_len is None else integer("max_q_len", max_q_len, 0)
        self.max_kv_len = None if max_kv_len is None else integer("max_kv_len", max_kv_len, 0)
        self.host_kv_lens = _lengths("host_kv_lens", host_kv_lens, kv_lens.shape[0], self.max_kv_len)
        self.host_q_lens = _lengths("host_q_lens", host_q_lens, kv_lens.shape[0], self.max_q_len)
        self.host_kv_starts = self._starts("host_kv_starts", host_kv_starts)
        self._follow_host_lists()

    @classmethod
    def from_lengths(
        cls,
        page_table: torch.Tensor | None,
        kv_lens: Sequence[int],
        q_lens: Sequence[int] | None = None,
        *,
        table_rows: torch.Tensor | Sequence[int] | None = None,
        shard: Shard | None = None,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
        device: torch.device | str | None = None,
    ) -> "Batch":
        """From lengths on the host. Without a table, the sequences lie end to end in a cache on `device`."""
        if page_table is not None:
            check_tensor("page_table", page_table, INDICES, None)
            device = page_table.device
        if (keys := _lengths("kv_lens", kv_lens, None, None)) is None:
            raise InvalidInput("kv_lens must be a list of ints, got NoneType")
        queries = _lengths("q_lens", q_lens, len(keys), None)
        if table_rows is not None and not isinstance(table_rows, torch.Tensor):
            table_rows = _tensor(_lengths("table_rows", table_rows, len(keys), None) or (), device)
        if shard is not None:
            check_instance("shard", shard, Shard)
        starts = _totals(map((shard or WHOLE).local_lengths, keys)) if page_table is None else None
        return cls(
            page_table,
            _tensor(keys, device),
            None if queries is None else _tensor(_totals(queries), device),
            table_rows=table_rows,
            kv_starts=None if starts is None else _tensor(starts, device),
            shard=shard,
            max_q_len=max_q_len,
            max_kv_len=max_kv_len,
            host_kv_lens=keys,
            host_q_lens=queries,
            host_kv_starts=starts,
        )

    def update_(
        self,
        *,
        kv_lens: Sequence[int] | None = None,
        q_lens: Sequence[int] | None = None,
        kv_starts: Sequence[int] | None = None,
    ) -> "Batch":
        """Rewrite the given lists in place, on the device and on the host, as a captured graph needs.

        New lengths alone move no keys.
        """
        keys = _lengths("kv_lens", kv_lens, len(self), self.max_kv_len)
        queries = _lengths("q_lens", q_lens, len(self), self.max_q_len)
        starts = self._starts("kv_starts", kv_starts)
        with torch.inference_mode():
            if queries is not None:
                if self.q_starts is None:
                    raise InvalidInput("q_lens can be updated only in a batch that was built with them")
                self.q_starts.copy_(_tensor(_totals(queries), "cpu"), non_blocking=True)
                self.host_q_lens = queries
            if keys is not None:
                self.kv_lens.copy_(_tensor(keys, "cpu"), non_blocking=True)
                self.host_kv_lens = keys
            if starts is not None and self.kv_starts is not None:
                self.kv_starts[: len(self)].copy_(_tensor(starts, "cpu", self.kv_starts.dtype), non_blocking=True)
                self.host_kv_starts = starts
        self._follow_host_lists()
        return self

    def __len__(self) -> int:
        return self.kv_lens.shape[0]

    def __repr__(self) -> str:
        return f"<hal.Batch of {len(self)} on {self.device}, {'not ' * (self.page_table is None)}paged>"

    @property
    def device(self) -> torch.device:
        return self.kv_lens.device

    @property
    def is_sharded(self) -> bool:
        """Whether other ranks hold some of its tokens."""
        return self.shard is not None and self.shard.world_size > 1

    def reach(self, cache: Cache) -> int:
        """How many of a sequence's keys the table, or a cache that is not paged, has room for."""
        return cache.pages if self.page_table is None else self.page_table.shape[1] * cache.page_size

    def most_keys(self, cache: Cache) -> int:
        """A bound on a sequence's keys in this cache, which holds for every replay of a graph."""
        if self.max_kv_len is None:
            return self.reach(cache)
        return min(self.reach(cache), (self.shard or WHOLE).local_lengths(self.max_kv_len))

    def signature(self) -> tuple[object, ...]:
        """All that validation and the choice of a kernel may depend on."""
        tensors = self.page_table, self.kv_lens, self.q_starts, self.table_rows, self.kv_starts
        queries = self.host_q_lens and (sum(self.host_q_lens), max(self.host_q_lens))
        on_host = self.host_kv_lens is None, queries, self.keys_overlap
        return *map(describe, tensors), self.shard, self.max_q_len, self.max_kv_len, *on_host

    def query_starts(self, tokens: int) -> torch.Tensor:
        """`q_starts` as int64, clamped to `tokens`, or what stands for it if there is none."""
        if self.q_starts is None:
            return torch.arange(len(self) + 1, device=self.device) * (tokens // max(len(self), 1))
        return self.q_starts.long().clamp(0, tokens)

    def check_values(self, tokens: int, pages: int, page_size: int) -> None:
        """Validate what lies on the device, against that many queries and that cache. This syncs."""
        lengths = self.kv_lens.long()
        _check_lengths("kv_lens", lengths, self.max_kv_len, self.host_kv_lens)
        if self.q_starts is not None:
            starts = self.q_starts.long()
            reject("q_starts", starts[:1], starts[:1] != 0, "0")
            reject("q_starts", starts, starts > tokens, f"at most {tokens}, the number of queries")
        starts = self.query_starts(tokens) if self.q_starts is None else self.q_starts.long()
        _check_lengths("q_lens", starts.diff(), self.max_q_len, self.host_q_lens)
        if self.page_table is not None:
            self._check_table(self.page_table, lengths, pages, page_size)
        elif self.kv_starts is not None:
            first = self.kv_starts[: len(self)].long()
            ends = first + (self.shard or WHOLE).local_lengths(lengths)
            _check_lengths("kv_starts", first, None, self.host_kv_starts)
            reject("kv_lens", lengths, ends > pages, f"within the cache's {pages} tokens", "sequence")

    def _starts(self, name: str, values: Sequence[int] | None) -> tuple[int, ...] | None:
        if values is None:
            return None
        if self.kv_starts is None:
            raise InvalidInput(f"{name} must be None for a batch with a page_table, got {type(values).__name__}")
        starts = _lengths(name, values, None, torch.iinfo(self.kv_starts.dtype).max) or ()
        if len(starts) - len(self) not in (0, 1):
            raise InvalidInput(f"{name} must hold a value for each of {len(self)} sequences, got {len(starts)}")
        return starts[: len(self)]

    def _follow_host_lists(self) -> None:
        self.keys_overlap = self._find_overlap()
        # What `torch.compile` takes in their place: it would compile again for each length of a tuple.
        lists = {name: values for name in HOST_LISTS if (values := getattr(self, name)) is not None}
        self._host_tensors = {name: _tensor(values, "cpu", torch.int64) for name, values in lists.items()}

    def _find_overlap(self) -> bool | None:
        if self.host_kv_starts is None or self.host_kv_lens is None:
            return None
        held = self.host_kv_lens if self.shard is None else map(self.shard.local_lengths, self.host_kv_lens)
        spans = sorted((start, start + keys) for start, keys in zip(self.host_kv_starts, held, strict=True) if keys)
        return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))

    def _check_table(self, table: torch.Tensor, lengths: torch.Tensor, pages: int, page_size: int) -> None:
        reach = (self.shard or WHOLE).to_global(table.shape[1] * page_size)
        reject("kv_lens", lengths, lengths > reach, f"at most {reach}, as far as page_table reaches", "sequence")
        if (rows := self.table_rows) is not None:
            wrong = ((rows < 0) | (rows >= len(table))) & (lengths > 0)
            reject("table_rows", rows, wrong, f"one of page_table's {len(table)} rows", "sequence")

    def check_tensors(self) -> None:
        """Validate their shapes, dtypes and devices."""
        check_tensor("kv_lens", self.kv_lens, INDICES, None)
        check_shape("kv_lens", self.kv_lens, "B")
        count = self.kv_lens.shape[0]  # `len` would fix a size that torch.export keeps symbolic
        if self.shard is not None:
            check_instance("shard", self.shard, Shard)
        vectors = {"q_starts": (self.q_starts, 1), "table_rows": (self.table_rows, 0), "kv_starts": (self.kv_starts, 0)}
        for name, (vector, more) in vectors.items():
            if vector is not None:
                check_tensor(name, vector, INDICES, self.device)
                totals = 1 if name == "kv_starts" and vector.numel() == count + 1 else 0  # torch adds no symbolic bool
                check_shape(name, vector, count + more + totals)
        if (self.page_table is None) == (self.kv_starts is None):
            raise InvalidInput("a batch needs either page_table or, if its keys are not paged, kv_starts")
        if self.page_table is None:
            if self.table_rows is not None:
                raise InvalidInput("table_rows needs a page_table, got None")
            return
        check_tensor("page_table", self.page_table, INDICES, self.device)
        check_shape("page_table", self.page_table, "rows", "pages")
        if self.table_rows is None and self.page_table.shape[0] < count:
            raise InvalidInput(
                f"page_table must have a row for each of {count} sequences, got {self.page_table.shape[0]}"
            )


def _lengths(name: str, values: Sequence[int] | None, count: int | None, most: int | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    if isinstance(values, torch.Tensor) or not hasattr(values, "__len__"):
        raise InvalidInput(f"{name} must be a list of ints, got {type(values).__name__}")
    if count not in (None, len(values)):
        raise InvalidInput(f"{name} must hold a value for each of {count} sequences, got {len(values)}")
    bounds = (0,) if most is None else (0, most)
    return tuple(integer(f"{name}[{index}]", value, *bounds) for index, value in enumerate(values))


def _check_lengths(name: str, lengths: torch.Tensor, most: int | None, on_host: Sequence[int] | None) -> None:
    reject(name, lengths, lengths < 0, "at least 0", "sequence")
    if most is not None:
        reject(name, lengths, lengths > most, f"at most its declared maximum of {most}", "sequence")
    if on_host is not None:
        reject(name, lengths, lengths != lengths.new_tensor(on_host), f"the same as in host_{name}", "sequence")


def _totals(lengths: Iterable[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


def _tensor(values: Sequence[int], device: torch.device | str | None, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """An upload that does not wait for the device."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return on_host.to(torch.empty(0).device if device is None else device, non_blocking=True)
