"""`torch`: the reference's kernels, on the GPU. Without that name they are reached as the fallback, which warns."""

from collections.abc import Callable
from typing import Any

import hal
import hal_reference


def _by_name(function: Callable[[Any], None]) -> Callable[[Any], None]:
    declared: hal.Kernel = vars(function)["hal_kernel"]

    @hal.kernel(
        declared.op,
        backend="cuda",
        name="torch",
        preference=hal.Preference.BY_NAME,
        options=declared.options,
        declines=declared.declines,
        graph_safe=declared.graph_safe,
        batch_invariant=declared.batch_invariant,
    )
    def on_the_gpu(call: Any) -> None:
        function(call)

    return on_the_gpu


torch_topk = _by_name(hal_reference.topk)
torch_chunked_prefill = _by_name(hal_reference.chunked_prefill)
torch_decode = _by_name(hal_reference.decode)
torch_merge_attention = _by_name(hal_reference.merge_attention)
torch_write_kv = _by_name(hal_reference.write_kv)
