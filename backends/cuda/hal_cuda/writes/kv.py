"""`triton`: `write_kv` in one launch, which `rows` makes."""

from collections.abc import Callable

import hal
from hal_cuda.writes.rows import Part, Write, bind, kernel


def describe(call: hal.WriteKVCall) -> Write:
    cache = call.cache
    parts = map(Part.of, (call.k, call.v), cache.paged(), (cache.k_scale, cache.v_scale))
    return Write.of(cache, call.slots, *parts, heads=cache.kv_heads)


@kernel("write_kv", options=("unpaged", "fp8"))
def write_kv(call: hal.WriteKVCall) -> Callable[[hal.WriteKVCall], None]:
    return bind(describe, call)
