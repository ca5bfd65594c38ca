"""Tile sizes: the fastest measured on an H100 with heads of 128, shrunk until they fit the heads and the GPU."""

import dataclasses
from typing import Any, NamedTuple

import torch

from hal_cuda import platform
from hal_cuda.attention.problem import Form


class Tiling(NamedTuple):
    rows: int  # M: pairs of query and head
    keys: int  # N
    warps: int
    stages: int
    resident: int = 2  # programs of `by_keys` per multiprocessor: one loads while the other starts a sequence
    swapped: bool = False
    peeled: bool = False
    run: int = 256
    apart: bool = False
    once: bool = True

    def constants(self, form: Form) -> dict[str, Any]:
        return {
            "M": self.rows,
            "N": self.keys,
            "F": dataclasses.replace(form, run=self.run, apart=self.apart, swapped=self.swapped, peeled=self.peeled),
        }


# fp32 and misaligned tensors get no help from the tensor cores or from vector loads, and large tiles only spill.
PLAIN = Tiling(16, 32, 4, 2)


def for_many_queries(form: Form, dtype: torch.dtype, gpu: platform.Gpu) -> Tiling:
    if dtype == torch.float32 or not form.aligned:
        tiling = PLAIN._replace(rows=32)
    elif gpu.arch == 90 and max(form.key_width, form.value_width) <= 128 and not form.biased and not form.fp8:
        tiling = Tiling(
            256, 64, 16, 3, peeled=True
        )  # leaves 128 registers a thread, which only the plainest loop lives with
    else:
        tiling = Tiling(128, 64, 8, 3)
    return _fitted(tiling, form, dtype, gpu.shared_bytes, buffers=tiling.stages + form.fp8)


def for_few_queries(form: Form, dtype: torch.dtype, gpu: platform.Gpu, rows: int) -> Tiling:
    if dtype == torch.float32 or not form.aligned:
        tiling = PLAIN
    else:
        tiling = Tiling(16, 128, 4, 2) if rows <= 16 else Tiling(64, 64, 4, 2)
    buffers = 1 if tiling.rows == 16 else tiling.stages + form.fp8  # Hopper's wide products hold theirs a stage longer
    return _fitted(tiling, form, dtype, gpu.shared_bytes // tiling.resident, buffers)


def for_latents(form: Form, dtype: torch.dtype, gpu: platform.Gpu, rows: int) -> Tiling:
    return Tiling(16, 32, 4, 2, run=128)


def _fitted(tiling: Tiling, form: Form, dtype: torch.dtype, shared_bytes: int, buffers: int) -> Tiling:
    def needed(tiling: Tiling) -> int:
        queries_and_weights = tiling.rows * (form.key_width + tiling.keys)
        return dtype.itemsize * (queries_and_weights + buffers * tiling.keys * (form.key_width + form.value_width))

    while needed(tiling) > shared_bytes and tiling.keys > 16:
        tiling = tiling._replace(keys=tiling.keys // 2)
    while needed(tiling) > shared_bytes and tiling.rows > 16:
        tiling = tiling._replace(rows=tiling.rows // 2, warps=max(4, tiling.warps // 2))
    return tiling
