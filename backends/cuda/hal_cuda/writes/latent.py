"""`triton`: `write_mla` and `write_indexer`, each in one launch, which `rows` makes."""

import hal
from hal_cuda.common.arguments import field
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile.binding import Planner
from hal_cuda.writes.rows import Writer, own_scales

FLOOR = 1e-4  # of a latent's fp32 scale, and of the largest magnitude behind a key's scale or an exponent byte


@triton_kernel(
    "write_mla", options=("unpaged", "fp8", "fp8_tiles", "fp8_exponents", "int8", "fp32_scales"), any_size=True
)
def write_mla(call: hal.WriteMLACall) -> Planner[hal.WriteMLACall]:
    parts = ["latent", "rope"] if call.cache.rope_size else ["latent"]
    if call.cache.tile_scales is None:
        return Writer(call, dict.fromkeys(parts, field(call, "cache.scales"))).plan
    least_value, least_scale = (FLOOR, 0.0) if call.cache.has_exponents else (0.0, FLOOR)
    return Writer(call, dict.fromkeys(parts), own=own_scales(call, least_value, least_scale)).plan


@triton_kernel("write_indexer", options=("unpaged", "fp8", "fp32_scales"), any_size=True)
def write_indexer(call: hal.WriteIndexerCall) -> Planner[hal.WriteIndexerCall]:
    own = own_scales(call, least_value=FLOOR, least_scale=0.0) if call.cache.is_fp8 else None
    return Writer(call, {"keys": None}, own=own).plan
