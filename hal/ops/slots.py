"""Options and checks shared by the cache writes, which all take new rows and a slot for each."""

import torch

from hal.caches import Cache
from hal.errors import InvalidInput
from hal.ops.declare import Options
from hal.validation import FLOATS, INDICES, check_shape, check_tensor, check_writable, reject

UNPAGED: Options = {"unpaged": lambda call: not call.cache.is_paged and "keys that are not paged"}
FP8: Options = {"fp8": lambda call: call.cache.is_fp8 and "an FP8 cache"}
INT8: Options = {"int8": lambda call: call.cache.is_int8 and "an int8 cache"}


def updates(call: object) -> tuple[str, ...]:
    return ("cache",)


def check_slots(cache: Cache, slots: torch.Tensor) -> None:
    """Check that the slots are in the cache and distinct. This syncs."""
    cache.check_values()
    size = cache.pages * cache.page_size
    reject("slots", slots, slots.long() >= size, f"below {size}, the cache's size")
    ordered, order = slots.sort(stable=True)
    repeats = torch.zeros_like(order, dtype=torch.bool).scatter_(0, order[1:], ordered.diff() == 0)
    reject("slots", slots, repeats & (slots >= 0), "different from the slots before it")


def check_rows(cache: Cache, slots: torch.Tensor, **new: torch.Tensor) -> None:
    """Check the slots and the new rows. Each of `new` has the name of the part of the cache that it goes to."""
    check_tensor("slots", slots, INDICES, cache.device)
    check_shape("slots", slots, "N")
    dtypes = FLOATS if cache.is_quantized else (cache.dtype,)
    for name, rows in new.items():
        check_tensor(name, rows, dtypes, cache.device)
        dtypes, target = (rows.dtype,), getattr(cache, name)
        check_shape(name, rows, "tokens", *target.shape[1 + cache.is_paged :])
        if rows.shape[0] < slots.shape[0]:
            raise InvalidInput(f"{name} must have a row for each of {len(slots)} slots, got {len(rows)}")
        check_writable(f"cache.{name}", target)
