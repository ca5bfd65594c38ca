"""Tile sizes: a table by architecture, and then shrunk until they fit the heads and the GPU.

The sizes are the fastest measured on an H100. The other architectures get those that do not rely on WGMMA.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from hal_cuda import platform
from hal_cuda.attention.params import Traits
from hal_cuda.common.arguments import power_of_two


class TileConfig(NamedTuple):
    tile_m: int  # rows: pairs of query and head
    tile_n: int  # keys
    warps: int
    stages: int
    resident: int = 2  # programs of `split_kv` per SM: one loads while the other starts a sequence
    registers: int = 0  # the most per thread, or 0 for no limit
    weights_in_registers: bool = False  # P needs no shared memory
    block_d: int = 256  # this and the rest are as in `Traits`
    evict_first: bool = False
    warps_split_keys: bool = False
    checks_lookups: bool = False
    copies_early: bool = False
    hoists: bool = True
    promotes: bool = True

    def applied_to(self, traits: Traits) -> Traits:
        names = self._fields[self._fields.index("block_d") :]
        return dataclasses.replace(traits, **{name: getattr(self, name) for name in names})

    def constants(self, traits: Traits) -> dict[str, Any]:
        return {"M": self.tile_m, "N": self.tile_n, "TRAITS": self.applied_to(traits)}


class TileTable(NamedTuple):
    """The tiles of one architecture. A number in a name is the most rows that the tile is used for."""

    # fp32 and misaligned tensors get no help from the tensor cores or from vector loads, and large tiles only spill.
    scalar: TileConfig = TileConfig(16, 32, 4, 2)
    long: TileConfig = TileConfig(128, 64, 8, 3)
    long_plain: TileConfig = long  # heads of at most 128, with no bias, mask or quantized cache
    long_wide: TileConfig = TileConfig(64, 32, 8, 2, block_d=128, warps_split_keys=True)
    short_16: TileConfig = TileConfig(16, 128, 4, 2, evict_first=True)
    short: TileConfig = TileConfig(64, 64, 4, 2)
    short_plain: TileConfig = short  # for the same calls as `long_plain`
    short_wide: TileConfig = TileConfig(16, 32, 4, 2, block_d=128, warps_split_keys=True)
    # MLA's accumulator limits a tile to 64 rows. A small `block_d` gives each thread fewer pages to look up.
    latent_16: TileConfig = TileConfig(16, 64, 8, 3, resident=1, block_d=128, evict_first=True)
    latent_32: TileConfig = TileConfig(32, 64, 8, 3, resident=1, block_d=128)
    latent_64: TileConfig | None = None
    # Conversions and lookups stall a program, so a second one on the SM fills in.
    quantized_16: TileConfig = TileConfig(16, 32, 4, 3, block_d=128)
    quantized: TileConfig = TileConfig(32, 64, 4, 2, block_d=128)
    sparse: TileConfig = TileConfig(32, 64, 4, 2, block_d=64)


PORTABLE = TileTable()
TABLES = {
    90: TileTable(
        # 16 warps leave a thread 128 registers, enough only for plain attention with one key row per thread.
        long_plain=TileConfig(256, 64, 16, 3, block_d=64, weights_in_registers=True),
        # These tiles have no registers to spare for addresses and WGMMA descriptors hoisted out of the main loop.
        short=PORTABLE.short._replace(block_d=64, hoists=False),
        # With two stages, the copies do not overlap the WGMMAs. These calls leave shared memory for a third.
        short_plain=TileConfig(64, 64, 4, 3, block_d=64, weights_in_registers=True, hoists=False),
        # 192 registers leave room on the SM for a program of `combine`.
        latent_16=PORTABLE.latent_16._replace(registers=192, block_d=64, hoists=False),
        # Each QK WGMMA reads Q from shared memory again, so a block takes as many keys as two stages can hold.
        latent_64=TileConfig(64, 64, 8, 2, resident=1, block_d=64, copies_early=True, hoists=False),
    ),
    # From 64 rows on, the accumulators are in tensor memory, whose 512 columns cannot hold a wide O beside the scores.
    **dict.fromkeys((100, 103, 110), TileTable(long_wide=PORTABLE.long_wide._replace(tile_m=32))),
}


def _is_wide(traits: Traits) -> bool:
    """Return whether the heads are so wide that the warps must divide O by its channels, as in MLA."""
    return max(traits.key_size, traits.value_size) > 256


def _is_plain(traits: Traits) -> bool:
    """Return whether the heads are at most 128, with no bias, mask or quantized cache."""
    is_narrow = max(traits.key_width - traits.rope_size, traits.value_width) <= 128 and traits.rope_size <= 64
    return is_narrow and not (traits.biased or traits.masked or traits.quantized)


def for_long_queries(traits: Traits, dtype: torch.dtype, gpu: platform.Gpu) -> TileConfig:
    table = TABLES.get(gpu.arch, PORTABLE)
    if dtype == torch.float32 or not traits.aligned:
        tiling = table.scalar._replace(tile_m=16 if _is_wide(traits) else 32)
    elif _is_wide(traits):
        tiling = table.long_wide
    else:
        tiling = table.long_plain if _is_plain(traits) else table.long
    return _fitted(tiling, traits, dtype, gpu.shared_bytes, buffers=tiling.stages + traits.quantized)


def for_short_queries(traits: Traits, dtype: torch.dtype, gpu: platform.Gpu, rows: int) -> TileConfig:
    table = TABLES.get(gpu.arch, PORTABLE)
    if dtype == torch.float32 or not traits.aligned:
        tiling = table.scalar
    elif _is_wide(traits):
        tiling = table.short_wide._replace(evict_first=rows <= 16)
    elif rows <= 16:
        # 8-bit keys get another stage, to keep as many bytes in flight. `checks_lookups` needs a NaN, which int8 lacks.
        tiling = table.short_16._replace(stages=table.short_16.stages + traits.quantized, checks_lookups=traits.fp8)
    else:
        tiling = table.short_plain if _is_plain(traits) else table.short
    # WGMMA, which takes the taller tiles on Hopper, holds each buffer one stage longer.
    buffers = 1 if tiling.tile_m == 16 else tiling.stages + traits.quantized
    return _fitted(tiling, traits, dtype, gpu.shared_bytes // tiling.resident, buffers)


def for_latents(traits: Traits, dtype: torch.dtype, gpu: platform.Gpu, rows: int) -> TileConfig:
    table = TABLES.get(gpu.arch, PORTABLE)
    if dtype == torch.float32 or not traits.aligned:
        tiling = table.scalar._replace(tile_n=16, block_d=64)
    elif traits.quantized:
        tiling = table.quantized_16 if rows <= 16 else table.quantized
    elif rows > 32 and table.latent_64:
        tiling = table.latent_64
        if traits.masked:  # a tree mask passes through shared memory, and the full tile leaves it no room
            tiling = tiling._replace(tile_n=tiling.tile_n // 2, stages=2 * tiling.stages)
    elif traits.keys == "sparse":
        tiling = table.sparse._replace(tile_m=16) if rows <= 16 else table.sparse
    else:
        tiling = table.latent_16 if rows <= 16 else table.latent_32
    if traits.keys == "listed":  # both parts of a row need whole chunks of one size, and other queries read it too
        rope = power_of_two(traits.key_size - traits.listed_latent or 64, 16)
        tiling = tiling._replace(block_d=math.gcd(traits.listed_latent, rope, 64), evict_first=False)
    buffers = tiling.stages - (tiling.tile_m < 64)  # as above
    tiling = tiling._replace(warps_split_keys=True, checks_lookups=traits.keys == "sparse" and not traits.int8)
    return _fitted(tiling, traits, dtype, gpu.shared_bytes // tiling.resident, buffers, with_values=False)


def _fitted(
    tiling: TileConfig, traits: Traits, dtype: torch.dtype, shared_bytes: int, buffers: int, with_values: bool = True
) -> TileConfig:
    """Halve the tile until it fits shared memory."""
    traits = tiling.applied_to(traits)
    per_key = buffers * (traits.key_width + with_values * traits.value_width)

    def needed(tiling: TileConfig) -> int:
        weights = tiling.tile_m * tiling.tile_n * (not tiling.weights_in_registers)
        return dtype.itemsize * (tiling.tile_m * traits.key_width + weights + tiling.tile_n * per_key)

    while needed(tiling) > shared_bytes and tiling.tile_n > 16:
        tiling = tiling._replace(tile_n=tiling.tile_n // 2)
    while needed(tiling) > shared_bytes and tiling.tile_m > 16:
        tiling = tiling._replace(tile_m=tiling.tile_m // 2, warps=max(4, tiling.warps // 2))
    return tiling
