"""`torch`: the reference, on the GPU. Without its name it is reached as the fallback, which warns."""

import hal
import hal_reference
from hal_cuda.topk import ALL_OPTIONS


@hal.kernel(
    "topk",
    backend="cuda",
    name="torch",
    preference=hal.Preference.BY_NAME,
    options=ALL_OPTIONS,
    graph_safe=True,
    batch_invariant=True,
)
def torch_sort(call: hal.TopkCall) -> None:
    hal_reference.topk(call)
