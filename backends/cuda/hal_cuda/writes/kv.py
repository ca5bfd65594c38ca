"""`triton`: `write_kv` in one launch, which `rows` makes."""

import hal
from hal_cuda.common.arguments import field
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile.binding import Planner
from hal_cuda.writes.rows import Writer


@triton_kernel("write_kv", options=("unpaged", "fp8", "int8"), any_size=True)
def write_kv(call: hal.WriteKVCall) -> Planner[hal.WriteKVCall]:
    scales = {"k": field(call, "cache.k_scale"), "v": field(call, "cache.v_scale")}
    return Writer(call, scales, call.cache.kv_heads).plan
