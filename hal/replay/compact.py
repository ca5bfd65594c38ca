"""Reduces a call to the cache pages or state slots that it uses, so that it is cheap to copy and to save."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from hal import parts
from hal.batch import Batch
from hal.caches import Cache
from hal.ops import sequences

SLOT_TABLES = ("state_indices", "checkpoint_indices", "initial_indices")  # in the order of `slots_used`


class Compacted(NamedTuple):
    arguments: dict[str, Any]
    """The arguments, with `out=None`, and with copies of whatever the original call is about to overwrite."""
    kept: torch.Tensor | None
    """The original numbers of the cache pages or state slots that were kept, if the call writes to them."""


def compact(call: Any, arguments: Mapping[str, Any], updated: Collection[str]) -> Compacted:
    """Return an equivalent call on a smaller cache or state.

    `call.check_values()` must have passed. `updated` names the arguments that the call changes in place.
    """
    kept, changes = None, dict[str, Any]()
    if "state_indices" in arguments:
        kept, changes = _compact_state(call, arguments)
    elif "slots" in arguments:
        kept, changes = _compact_slots(call.cache, call.slots)
        changes["cache"] = _pages_of(call.cache, kept)
    else:  # each cache is read through the batch that follows it in the signature
        caches = [name for name, value in arguments.items() if isinstance(value, Cache)]
        batches = [name for name, value in arguments.items() if isinstance(value, Batch)]
        for cache, name in zip(caches, batches, strict=False):
            batch = arguments[name]
            pages, changes[name] = (
                _compact_unpaged(batch) if batch.page_table is None else _compact_table(call, cache, batch)
            )
            changes[cache] = _pages_of(arguments[cache], pages) if arguments[cache].pages else arguments[cache]
    overwritten = [*updated, *_aliasing_outputs(call, arguments)]
    copies = {name: copy(value) for name, value in arguments.items() if name in overwritten and name not in changes}
    return Compacted({**arguments, **copies, **changes} | ({"out": None} if "out" in arguments else {}), kept)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return `[value]` for a tensor, the tensors in a list or tuple, and `[]` for anything else."""
    return [part for part in (value if isinstance(value, list | tuple) else [value]) if isinstance(part, torch.Tensor)]


def copy(value: Any) -> Any:
    """Return a copy of a tensor, a list of tensors, or a cache."""
    if isinstance(value, Cache):
        return parts.replace(value, **{name: part.clone() for name, part in value.stored().items()})
    return value.clone() if isinstance(value, torch.Tensor) else [part.clone() for part in value]


def take(pool: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """Return `pool[kept]`. FP8 is moved as bytes, which every device can index."""
    return (pool.view(torch.uint8) if pool.itemsize == 1 else pool)[kept.to(pool.device)].view(pool.dtype)


def _pages_of(cache: Cache, kept: torch.Tensor) -> Any:
    return parts.replace(cache, **{name: take(part, kept) for name, part in cache.stored().items()})


def _aliasing_outputs(call: Any, arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the inputs that share a storage with the call's result, as in an in-place merge."""

    def storages(value: Any) -> set[int]:
        return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(value)}

    outputs = storages(call.result)
    return [name for name, value in arguments.items() if name != "out" and storages(value) & outputs]


def _renumber(numbers: torch.Tensor, is_used: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct used numbers in order, and `numbers` as indices into them. Unused ones above 0 become 0."""
    numbers, is_used = numbers.cpu(), is_used.cpu()
    # keep one page, since a call on an empty cache reaches no kernel
    kept = numbers[is_used].unique() if is_used.any() else numbers.new_zeros(1)
    places = torch.searchsorted(kept, numbers.contiguous()).to(numbers.dtype)
    return kept.long(), places.where(is_used, numbers.clamp(max=0))


def _compact_table(call: Any, cache: str, batch: Batch) -> tuple[torch.Tensor, Batch]:
    visible = sequences.visible_keys(call, cache)
    kept, table = _renumber(*sequences.pages_seen(len(call.out), getattr(call, cache), batch, **visible))
    rows = None if batch.table_rows is None else torch.arange(len(batch)).to(batch.table_rows)
    return kept, parts.replace(batch, page_table=table.to(batch.device), table_rows=rows)


def _compact_unpaged(batch: Batch) -> tuple[torch.Tensor, Batch]:
    assert batch.kv_starts is not None
    starts, lengths = batch.kv_starts.cpu().long(), batch.keys_held(batch.kv_lens.cpu().long())
    spans = [torch.arange(start, start + n) for start, n in zip(starts.tolist(), lengths.tolist(), strict=False)]
    kept = torch.cat(spans).unique() if lengths.any() else starts.new_zeros(1)
    starts = torch.searchsorted(kept, starts.contiguous())
    on_host = None if batch.host_kv_starts is None else starts.tolist()
    return kept, parts.replace(batch, kv_starts=starts.to(batch.kv_starts), host_kv_starts=on_host)


def _compact_slots(cache: Cache, slots: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    old = slots.cpu()
    kept, pages = _renumber(old // cache.page_size, old >= 0)
    return kept, {"slots": (pages * cache.page_size + old % cache.page_size).to(slots.device)}


def _compact_state(call: Any, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
    used = call.slots_used().cpu()
    kept, slots = _renumber(flat := torch.nn.functional.pad(used.flatten(), (1, 0)), flat >= 0)  # slot 0 stays null
    tables = {name: arguments[name] for name in SLOT_TABLES if arguments.get(name) is not None}
    columns = slots[1:].view_as(used).split([table.shape[1:].numel() for table in tables.values()], 1)
    changes = {name: new.reshape(old.shape).to(old) for (name, old), new in zip(tables.items(), columns, strict=True)}
    return kept, changes | {"state": take(call.state, kept)}
