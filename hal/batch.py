"""The sequences of one step: their lengths, and where their keys lie."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from hal import host_lengths
from hal.caches import Cache
from hal.errors import InvalidInput
from hal.host_lengths import NO_VERSION, STALE, HostCopy, Limits, UnpagedKeys, cpu_tensor, read_list
from hal.rows import sequence_of_rows
from hal.shard import UNSHARDED, Shard
from hal.validation import (
    INDICES,
    check_instance,
    check_shape,
    check_tensor,
    integer,
    interned,
    is_tracing,
    reject,
    states_of,
)

HOST_LISTS = {"host_kv_lens": "kv_lens", "host_q_lens": "q_starts", "host_kv_starts": "kv_starts"}
"""Each list on the host, and the tensor that it describes."""

_with_lists: "weakref.WeakValueDictionary[int, Batch]" = weakref.WeakValueDictionary()  # by their `id`


class Batch:
    """Built once per step, for every layer. The tensors are the engine's own, and may be rewritten between calls.

    Args:
        page_table: `[rows, pages]`. Position j of a sequence lies in page `page_table[row, j // page_size]`. None if
            the keys are not paged.
        kv_lens: `[B]`, counting the new tokens, which are already in the cache.
        q_starts: `[B + 1]`, ascending from 0. Without it, each sequence has T / B queries.
        table_rows: `[B]`, each sequence's row of the table. By default sequence b has row b.
        kv_starts: `[B]` or `[B + 1]`, where each sequence begins in a cache that is not paged.
        prefix_lens: `[B]`, a hint that lets a kernel read a shared prefix once. Sequences with the same first page and
            a positive value have the same value, and the same pages for that many tokens. See `find_prefixes`.
        shard: The table and the cache hold this rank's tokens only. Lengths and positions stay global.
        ratio: The table and the cache hold one entry per `ratio` tokens, entry e where position e would lie. Lengths
            and maxima still count tokens. Only the indexer and `compressed_batch` take a ratio above 1.
        max_q_len, max_kv_len: Upper bounds. Once captured in a graph, they bind every replay.
        host_kv_lens, host_q_lens: The same lengths on the host, for kernels that need them there. `update_` changes
            both. After any other write to its tensor, a list reads as None.
        host_kv_starts: The same for `kv_starts`: B or B + 1 values, of which the first B are kept.
    """

    # The limits of the graphs that have captured this batch. A set goes away with the `Recording` that holds it.
    _graph_limits: tuple[Callable[[], set[Limits] | None], ...] = ()
    prefix_lens: torch.Tensor | None = None
    ratio: int = 1
    _snapshot: "_Snapshot | None" = None
    _unpaged: UnpagedKeys | None = None
    _original: "Batch | None" = None  # in a compiled function's operator: the batch that the function was given

    def __init__(
        self,
        page_table: torch.Tensor | None,
        kv_lens: torch.Tensor,
        q_starts: torch.Tensor | None = None,
        *,
        table_rows: torch.Tensor | None = None,
        kv_starts: torch.Tensor | None = None,
        prefix_lens: torch.Tensor | None = None,
        shard: Shard | None = None,
        ratio: int = 1,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
        host_kv_lens: Sequence[int] | None = None,
        host_q_lens: Sequence[int] | None = None,
        host_kv_starts: Sequence[int] | None = None,
    ) -> None:
        self.page_table, self.kv_lens, self.q_starts = page_table, kv_lens, q_starts
        self.table_rows, self.kv_starts, self.prefix_lens, self.shard = table_rows, kv_starts, prefix_lens, shard
        self.ratio = integer("ratio", ratio, 1)
        self.check_tensors()
        self.max_q_len = None if max_q_len is None else integer("max_q_len", max_q_len, 0)
        self.max_kv_len = None if max_kv_len is None else integer("max_kv_len", max_kv_len, 0)
        self._copies: dict[str, HostCopy] = {}
        self._host_tensors: dict[str, torch.Tensor] = {}
        if not (host_kv_lens is None and host_q_lens is None and host_kv_starts is None):
            self._keep_on_host(
                host_kv_lens=read_list("host_kv_lens", host_kv_lens, kv_lens.shape[0], self.max_kv_len),
                host_q_lens=read_list("host_q_lens", host_q_lens, kv_lens.shape[0], self.max_q_len),
                host_kv_starts=self._starts("host_kv_starts", host_kv_starts),
            )
        if not is_tracing():
            self._snapshot = _Snapshot(self)

    @classmethod
    def from_lengths(
        cls,
        page_table: torch.Tensor | None,
        kv_lens: Sequence[int],
        q_lens: Sequence[int] | None = None,
        *,
        table_rows: torch.Tensor | Sequence[int] | None = None,
        prefix_lens: torch.Tensor | Sequence[int] | None = None,
        shard: Shard | None = None,
        ratio: int = 1,
        max_q_len: int | None = None,
        max_kv_len: int | None = None,
        device: torch.device | str | None = None,
    ) -> "Batch":
        """Build from lengths on the host. Without a table, the sequences lie end to end in a cache on `device`."""
        if page_table is not None:
            check_tensor("page_table", page_table, INDICES, None)
            device = page_table.device
        if (keys := read_list("kv_lens", kv_lens, None)) is None:
            raise InvalidInput("kv_lens must be a list of ints, got NoneType")
        queries = read_list("q_lens", q_lens, len(keys))
        if table_rows is not None and not isinstance(table_rows, torch.Tensor):
            table_rows = _upload(read_list("table_rows", table_rows, len(keys)) or (), device)
        if prefix_lens is not None and not isinstance(prefix_lens, torch.Tensor):
            prefix_lens = _upload(read_list("prefix_lens", prefix_lens, len(keys)) or (), device)
        if shard is not None:
            check_instance("shard", shard, Shard)
        starts = None
        if page_table is None:
            ratio = integer("ratio", ratio, 1)
            starts = _totals("kv_lens", [(shard or UNSHARDED).local_lengths(length) // ratio for length in keys])
        return cls(
            page_table,
            _upload(keys, device),
            None if queries is None else _upload(_totals("q_lens", queries), device),
            table_rows=table_rows,
            kv_starts=None if starts is None else _upload(starts, device),
            prefix_lens=prefix_lens,
            shard=shard,
            ratio=ratio,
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

        New lengths alone move no keys. Lengths that a live graph of this batch has no room for raise `InvalidInput`.
        """
        if q_lens is not None and self.q_starts is None:
            raise InvalidInput("q_lens can be updated only in a batch that was built with them")
        given = {
            "host_kv_lens": read_list("kv_lens", kv_lens, len(self), self.max_kv_len),
            "host_q_lens": read_list("q_lens", q_lens, len(self), self.max_q_len),
            "host_kv_starts": self._starts("kv_starts", kv_starts),
        }
        changes = {name: values for name, values in given.items() if values is not None}
        kept = {name: copy for name in self._copies if name not in changes and (copy := self._copy(name))}
        self._check_graph_limits(kept, changes)
        on_cpu = {name: cpu_tensor(values) for name, values in changes.items()}
        sources = on_cpu.copy()
        if "host_q_lens" in changes:
            sources["host_q_lens"] = cpu_tensor(_totals("q_lens", changes["host_q_lens"]))
        for name, source in sources.items():
            host_lengths.count_writes(tensor := getattr(self, HOST_LISTS[name]))
            target = tensor[: len(self)] if name == "host_kv_starts" else tensor
            target.copy_(source.to(tensor.dtype), non_blocking=True)
            # One tensor may serve as both `q_starts` and `kv_starts`. A write to it leaves the other list behind.
            kept = {other: copy for other, copy in kept.items() if getattr(self, HOST_LISTS[other]) is not tensor}
        for name, copy in kept.items():  # which another batch's `update_` may have made
            on_cpu[name] = self._host_tensors[name] if copy is self._copies[name] else cpu_tensor(copy.values)
        self._keep(kept | {name: self._new_copy(name, values) for name, values in changes.items()}, on_cpu)
        for name in changes:
            host_lengths.last_updates[name][getattr(self, HOST_LISTS[name])] = self._copies[name]
        return self

    @property
    def host_kv_lens(self) -> tuple[int, ...] | None:
        return self._list("host_kv_lens")

    @property
    def host_q_lens(self) -> tuple[int, ...] | None:
        return self._list("host_q_lens")

    @property
    def host_kv_starts(self) -> tuple[int, ...] | None:
        return self._list("host_kv_starts")

    @property
    def keys_overlap(self) -> bool | None:
        """Whether two sequences share tokens of an unpaged cache. None unless the host has the starts and lengths."""
        unpaged = self._unpaged_keys()
        return None if unpaged is None else unpaged.overlap

    def stale_tensors(self) -> list[str]:
        """Return the names of the tensors that were written in place, so that their lists read as None."""
        return [HOST_LISTS[name] for name in self._copies if self._copy(name) is None]

    def __getstate__(self) -> dict[str, Any]:
        """Keep only the lists' values: a copy's tensors have new versions, and no graph has captured it."""
        own = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "lasting_limits"}
        return own | {name: getattr(self, name) for name in HOST_LISTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in HOST_LISTS})
        self._keep_on_host(**{name: state[name] for name in HOST_LISTS})

    @classmethod
    def in_operator(cls, versions: torch.Tensor | None = None, **fields: Any) -> "Batch":
        """Rebuild a valid batch inside a compiled function's operator, which gets its lists as tensors.

        `versions` has the version and address of each tensor when its list was made, and the `id` of that batch. A
        list is stale if its tensor was written to since, or if the graph passes a changed copy of that tensor.
        """
        batch, lists = object.__new__(cls), [fields.pop(name) for name in HOST_LISTS]
        vars(batch).update(fields, _host_tensors={}, _copies={})
        *known, original = [NO_VERSION, 0] * len(lists) + [0] if versions is None else versions.tolist()
        for (name, source), values, version, address in zip(
            HOST_LISTS.items(), lists, known[::2], known[1::2], strict=True
        ):
            if values is not None:
                tensor = None if version == NO_VERSION else fields[source]
                moved = tensor is not None and tensor.data_ptr() != address
                batch._copies[name] = HostCopy(tuple(values.tolist()), tensor, STALE if moved else version)
        batch._original = _with_lists.get(original)
        return batch

    @property
    def original(self) -> "Batch":
        """This batch, or in a compiled function's operator the one that the function was given, if that is known."""
        return self if self._original is None else self._original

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
        """How many of a sequence's keys the table, or a cache that is not paged, has room for.

        With a ratio, the keys are the entries, here and in the methods below.
        """
        shape = cache.shape  # pages by page size, or tokens
        return shape[0] if self.page_table is None or not shape[0] else self.page_table.shape[1] * shape[1]

    def most_keys(self, cache: Cache) -> int:
        """A bound on a sequence's keys in this cache, which holds for every replay of a graph."""
        if self.max_kv_len is None:
            return self.reach(cache)
        most = self.shard.local_lengths(self.max_kv_len) if self.shard else self.max_kv_len // self.ratio
        return min(self.reach(cache), most)

    def keys_held(self, lengths: torch.Tensor) -> torch.Tensor:
        """How many keys the cache holds of sequences with those lengths: this rank's tokens, or the whole entries."""
        held = (self.shard or UNSHARDED).local_lengths(lengths)
        return held if self.ratio == 1 else held // self.ratio

    def longest(self) -> int | None:
        """For kernels: the longest length in the list on the host, as of the call's start, if there is a list."""
        return (self._snapshot or self._current()).longest

    def is_ragged(self, tokens: int) -> bool:
        """Return whether `host_q_lens`, or else `max_q_len`, gives a sequence more than its share of the queries."""
        if is_tracing():  # a compiled graph must serve all sizes, and its operator asks again
            return False
        most = (self._snapshot or self._current()).most_queries
        return most is not None and most * self.kv_lens.shape[0] > tokens

    def dispatch_key(self) -> Hashable:
        """Return all that validation and the choice of a kernel may depend on."""
        return self._current().key

    def layout_key(self) -> Hashable:
        """Return `dispatch_key` without the sizes and bounds that change from step to step. Call that first."""
        return (self._snapshot or self._current()).layout

    def check_unchanged(self) -> None:
        """Validate the tensors again if one was replaced or written to."""
        self.check_tensors() if is_tracing() else self._current()

    def limits(self, tokens: int, cache: Cache, is_decode: bool) -> Limits:
        """Return what a call with that many queries on that cache has room for."""
        return Limits(tokens, is_decode, self.reach(cache), self.ratio)

    def check_fits(self, tokens: int, cache: Cache, is_decode: bool) -> None:
        """Raise `InvalidInput` if the lengths on the host do not fit a call with that many queries on that cache."""
        if not self._copies:
            return
        if self.q_starts is None and self.host_q_lens and set(self.host_q_lens) != {tokens // len(self)}:
            raise InvalidInput(f"host_q_lens must all be T / B without q_starts, got {list(self.host_q_lens)}")
        self.check_limits(self.limits(tokens, cache, is_decode))

    def check_limits(self, limits: Limits) -> None:
        """Raise `InvalidInput` if the lengths on the host do not fit. Call `check_unchanged` first."""
        if self._copies and limits not in (fitting := (self._snapshot or self._current()).fitting):
            limits.check(self._copy("host_kv_lens"), self._copy("host_q_lens"), self._unpaged_keys(), self.shard)
            fitting.add(limits)

    def check_same_lengths(self, other: "Batch", name: str) -> None:
        """Raise `InvalidInput` if the host's lists give `other` different lengths. Call `check_unchanged` first."""
        own, others = (self._snapshot or self._current()).lengths, (other._snapshot or other._current()).lengths
        for field, ours, theirs in zip(("kv_lens", "q_lens"), own, others, strict=True):
            if ours is not None and theirs is not None and ours.values != theirs.values:
                raise InvalidInput(f"{name} must have the {field} of batch, {ours.values}, got {theirs.values}")

    def hold_to(self, limits: set[Limits]) -> None:
        """Make `update_` check a graph's `limits`, for as long as the caller keeps that set."""
        self._graph_limits = (*(held for held in self._graph_limits if held() is not None), weakref.ref(limits))

    @functools.cached_property
    def lasting_limits(self) -> set[Limits]:
        """The limits of graphs captured outside a recording. Nothing tells when those end, so the batch keeps them."""
        self.hold_to(limits := set[Limits]())
        return limits

    def query_starts(self, tokens: int) -> torch.Tensor:
        """`q_starts` as int64, clamped to `tokens`, or what stands for it if there is none."""
        if self.q_starts is None:
            return torch.arange(len(self) + 1, device=self.device) * (tokens // max(len(self), 1))
        return self.q_starts.long().clamp(0, tokens)

    def broken_sequences(self, tokens: int, cache: Cache) -> torch.Tensor:
        """For kernels: bool `[B]`, the sequences that break a bound of a call with that many queries. No sync.

        It covers the maxima, the table's reach and rows, an unpaged cache's size, and queries past the last row.
        It does not look at the page numbers, nor at the order of `q_starts`.
        """
        lengths = self.kv_lens.long()
        held, reach = self.keys_held(lengths), self.reach(cache)
        broken = held > reach
        if self.kv_starts is not None:
            starts = self.kv_starts[: len(self)].long()
            broken |= (held > 0) & ((starts < 0) | (starts > reach - held))
        elif self.table_rows is not None and self.page_table is not None:
            broken |= (held > 0) & ((self.table_rows < 0) | (self.table_rows >= len(self.page_table)))
        if self.max_kv_len is not None:
            broken |= lengths > self.max_kv_len
        if self.q_starts is not None:
            broken |= self.q_starts[1:] > tokens
            if self.max_q_len is not None:
                broken |= self.q_starts.diff() > self.max_q_len
        return broken

    def broken_rows(self, tokens: int, cache: Cache, more: torch.Tensor | None = None) -> torch.Tensor:
        """For kernels: bool `[T]`, the rows of `broken_sequences`, and of those that `more [B]` names. No sync.

        If `q_starts` does not ascend from 0, no row has a sure owner, and all are broken.
        """
        broken = self.broken_sequences(tokens, cache)
        with_padding = torch.cat([broken if more is None else broken | more, broken.new_zeros(1)])
        marked = with_padding[sequence_of_rows(self.query_starts(tokens)[1:], tokens)]
        if self.q_starts is not None:
            marked |= (self.q_starts[0] != 0) | (self.q_starts[1:] < self.q_starts[:-1]).any()
        return marked

    def check_values(self, tokens: int, pages: int, page_size: int) -> None:
        """Validate what lies on the device, against that many queries and that cache. This syncs."""
        lengths = self.kv_lens.long()
        _check_lengths("kv_lens", lengths, self.max_kv_len, self._given("host_kv_lens"))
        if self.q_starts is not None:
            starts = self.q_starts.long()
            reject("q_starts", starts[:1], starts[:1] != 0, "0")
            reject("q_starts", starts, starts > tokens, f"at most {tokens}, the number of queries")
        starts = self.query_starts(tokens) if self.q_starts is None else self.q_starts.long()
        _check_lengths("q_lens", starts.diff(), self.max_q_len, self._given("host_q_lens"))
        if self.page_table is not None:
            self._check_table(self.page_table, lengths, pages, page_size)
        elif self.kv_starts is not None:
            first = self.kv_starts[: len(self)].long()
            ends = first + self.keys_held(lengths)
            _check_lengths("kv_starts", first, None, self._given("host_kv_starts"))
            reject("kv_lens", lengths, ends > pages, f"within the cache's {pages} tokens", "sequence")

    def _current(self) -> "_Snapshot":
        """Return the snapshot of this batch, which is taken anew after any change to it."""
        last = self._snapshot
        if (
            last is None
            or last.kv_lens is not self.kv_lens
            or last.page_table is not self.page_table
            or last.q_starts is not self.q_starts
            or last.table_rows is not self.table_rows
            or last.kv_starts is not self.kv_starts
            or last.prefix_lens is not self.prefix_lens
            or last.scalars != (self.shard, self.max_q_len, self.max_kv_len, self.ratio)
            or last.states != states_of(last.tensors)
            or last.versions != [tensor._version for tensor in last.listed]
        ):
            self.check_tensors()
            last = self._snapshot = _Snapshot(self)
        return last

    def _starts(self, name: str, values: Sequence[int] | None) -> tuple[int, ...] | None:
        if values is None:
            return None
        if self.kv_starts is None:
            raise InvalidInput(f"{name} must be None for a batch with a page_table, got {type(values).__name__}")
        starts = read_list(name, values, None, torch.iinfo(self.kv_starts.dtype).max) or ()
        if len(starts) - len(self) not in (0, 1):
            raise InvalidInput(f"{name} must hold a value for each of {len(self)} sequences, got {len(starts)}")
        return starts[: len(self)]

    def _keep_on_host(self, **lists: tuple[int, ...] | None) -> None:
        given = {name: values for name, values in lists.items() if values is not None}
        for name in given:
            if (tensor := getattr(self, HOST_LISTS[name])) is not None:  # an even batch has no `q_starts`
                host_lengths.count_writes(tensor)
        copies = {name: self._new_copy(name, values) for name, values in given.items()}
        self._keep(copies, {name: cpu_tensor(values) for name, values in given.items()})

    def _keep(self, copies: dict[str, HostCopy], on_cpu: dict[str, torch.Tensor]) -> None:
        """`torch.compile` takes the tensors in place of the lists, as it would recompile for each length of a tuple."""
        self._copies, self._host_tensors, self._snapshot = copies, on_cpu, None
        if self._copies and not is_tracing():
            ordered = map(copies.get, HOST_LISTS)
            versions = [n for copy in ordered for n in ((copy.version, copy.address) if copy else (NO_VERSION, 0))]
            self._host_tensors["versions"] = cpu_tensor([*versions, id(self)])
            _with_lists[id(self)] = self

    def _new_copy(self, name: str, values: tuple[int, ...]) -> HostCopy:
        return HostCopy(values, getattr(self, HOST_LISTS[name]))

    def _copy(self, name: str) -> HostCopy | None:
        copy = self._copies.get(name)
        return None if copy is None else copy.current(name, getattr(self, HOST_LISTS[name]))

    def _given(self, name: str) -> HostCopy | None:
        """Return the newest copy, even if it is stale: `hal.checked()` reports that."""
        return self._copy(name) or self._copies.get(name)

    def _list(self, name: str) -> tuple[int, ...] | None:
        copy = self._copy(name)
        return None if copy is None else copy.values

    def _unpaged_keys(self) -> UnpagedKeys | None:
        if (starts := self._copy("host_kv_starts")) is None or (lengths := self._copy("host_kv_lens")) is None:
            return None
        if (keys := UnpagedKeys(starts, lengths, self.shard, self.ratio)) != self._unpaged:
            self._unpaged = keys  # which caches what it computes, for the other layers
        return self._unpaged

    def _check_graph_limits(self, kept: dict[str, HostCopy], changes: dict[str, tuple[int, ...]]) -> None:
        if not (all_limits := [limits for held in self._graph_limits for limits in held() or ()]):
            return
        copies = kept | {name: HostCopy(values, None) for name, values in changes.items()}
        kv_lens, q_lens, starts = map(copies.get, HOST_LISTS)
        unpaged = UnpagedKeys(starts, kv_lens, self.shard, self.ratio) if starts and kv_lens else None
        try:
            for limits in all_limits:
                limits.check(kv_lens, q_lens, unpaged, self.shard)
        except InvalidInput as error:
            raise InvalidInput(f"a graph that captured this batch has no room for these lengths: {error}") from None

    def _check_table(self, table: torch.Tensor, lengths: torch.Tensor, pages: int, page_size: int) -> None:
        reach = host_lengths.longest_within(table.shape[1] * page_size, self.shard, self.ratio)
        reject("kv_lens", lengths, lengths > reach, f"at most {reach}, as far as page_table reaches", "sequence")
        if (rows := self.table_rows) is not None:
            wrong = ((rows < 0) | (rows >= len(table))) & (lengths >= self.ratio)
            reject("table_rows", rows, wrong, f"one of page_table's {len(table)} rows", "sequence")

    def check_tensors(self) -> None:
        """Validate their shapes, dtypes and devices."""
        check_tensor("kv_lens", self.kv_lens, INDICES, None)
        check_shape("kv_lens", self.kv_lens, "B")
        count, device = self.kv_lens.shape[0], self.kv_lens.device  # `len` would fix a size that export keeps symbolic
        if self.shard is not None:
            check_instance("shard", self.shard, Shard)
            if self.ratio != 1:
                raise InvalidInput(f"ratio must be 1 in a batch with a shard, got {self.ratio}")
        if self.q_starts is not None:
            check_tensor("q_starts", self.q_starts, INDICES, device)
            check_shape("q_starts", self.q_starts, count + 1)
        if self.prefix_lens is not None:
            check_tensor("prefix_lens", self.prefix_lens, INDICES, device)
            check_shape("prefix_lens", self.prefix_lens, count)
        if self.table_rows is not None:
            check_tensor("table_rows", self.table_rows, INDICES, device)
            check_shape("table_rows", self.table_rows, count)
        if self.kv_starts is not None:
            check_tensor("kv_starts", self.kv_starts, INDICES, device)
            check_shape("kv_starts", self.kv_starts, count + 1 if self.kv_starts.numel() == count + 1 else count)
        if (self.page_table is None) == (self.kv_starts is None):
            raise InvalidInput("a batch needs either page_table or, if its keys are not paged, kv_starts")
        if self.page_table is None:
            if self.table_rows is not None or self.prefix_lens is not None:
                name = "prefix_lens" if self.table_rows is None else "table_rows"
                raise InvalidInput(f"{name} needs a page_table, got None")
            return
        check_tensor("page_table", self.page_table, INDICES, device)
        check_shape("page_table", self.page_table, "rows", "pages")
        if self.table_rows is None and self.page_table.shape[0] < count:
            raise InvalidInput(
                f"page_table must have a row for each of {count} sequences, got {self.page_table.shape[0]}"
            )


class _Snapshot:
    """A valid batch's dispatch keys, and what shows whether they still hold. Every layer of a step uses the same."""

    def __init__(self, batch: Batch) -> None:
        fields = batch.page_table, batch.kv_lens, batch.q_starts, batch.table_rows, batch.kv_starts, batch.prefix_lens
        self.page_table, self.kv_lens, self.q_starts, self.table_rows, self.kv_starts, self.prefix_lens = fields
        self.scalars = batch.shard, batch.max_q_len, batch.max_kv_len, batch.ratio
        self.fitting: set[Limits] = set()  # those that the lengths on the host have been checked against
        self.listed: list[torch.Tensor] = []  # the tensors that have a list on the host, and count their writes
        self.versions: list[int] = []
        self.longest: int | None = None
        self.lengths: tuple[HostCopy | None, HostCopy | None] = None, None  # of the keys, and of the queries
        self.most_queries, on_host, queries = batch.max_q_len, None, None
        if batch._copies:
            listed = [getattr(batch, HOST_LISTS[name]) for name in batch._copies]
            self.listed = [tensor for tensor in listed if tensor is not None and not tensor.is_inference()]
            self.versions = [tensor._version for tensor in self.listed]
            kv_lens, q_lens = self.lengths = batch._copy("host_kv_lens"), batch._copy("host_q_lens")
            on_host = kv_lens is None, q_lens is None, batch.keys_overlap
            self.longest = None if kv_lens is None else kv_lens.largest
            if q_lens is not None:
                self.most_queries, queries = q_lens.largest, (q_lens.total, q_lens.largest)

        self.tensors = [tensor for tensor in fields if tensor is not None]
        self.states = states_of(self.tensors)
        absent = batch.page_table is None, batch.q_starts is None, batch.table_rows is None, batch.prefix_lens is None
        layout: list[Hashable] = [Batch, batch.kv_lens.device, batch.shard, batch.ratio, on_host, absent]
        sizes: list[Hashable] = [self.scalars, queries]
        for shape, strides, dtype, address in self.states:
            layout += dtype, strides[-1]
            sizes += shape, strides, address & 127
        self.layout = interned(tuple(layout))
        self.key = frozenset([(self.layout, *sizes)])  # which keeps its hash


def _check_lengths(name: str, lengths: torch.Tensor, most: int | None, on_host: HostCopy | None) -> None:
    reject(name, lengths, lengths < 0, "at least 0", "sequence")
    if most is not None:
        reject(name, lengths, lengths > most, f"at most its declared maximum of {most}", "sequence")
    if on_host is not None:
        differs = lengths != lengths.new_tensor(on_host.values)
        reject(name, lengths, differs, f"the same as in host_{name}", "sequence")


def _totals(name: str, lengths: Iterable[int]) -> list[int]:
    totals = [0, *itertools.accumulate(lengths)]
    integer(f"the sum of {name}", totals[-1], 0)  # which must fit int32
    return totals


def _upload(values: Sequence[int], device: torch.device | str | None) -> torch.Tensor:
    """Copy to the device as int32, without waiting for it."""
    device = torch.empty(0).device if device is None else device
    if is_tracing():
        return cpu_tensor(values).to(device, torch.int32, non_blocking=True)
    with torch.inference_mode(False):  # a tensor made in that mode would not count the writes to it
        return cpu_tensor(values).int().to(device, non_blocking=True)
