"""The compile-time configuration of the sm90 kernel: its tile sizes and its shared memory layout.

Where there was a choice, the sizes are those that were fastest on an H100.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import torch

from hal_cuda import platform
from hal_cuda.attention.cute.config import GROUP, WORK_TILE_SLOTS, CuteConfig, SchedulerMemory
from hal_cuda.attention.params import FP16_BOOST, keys_per_accumulator
from hal_cuda.attention.records import WORK_TILE_BYTES
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, WGMMA_ROWS, Pipeline, chunks

COMBINE_CTAS_PER_SM = 4
STAGED_CHUNK_BYTES = 64 * CHUNK  # one chunk of a block of FP8 keys
QUAD_ROWS = 2 * GROUP  # rows that the producer copies in one step when four threads (a quad) share a row
SMALL_BYTES = 1 << 10  # for barriers and the like


class Memory(NamedTuple):
    """The layout of shared memory, in byte offsets."""

    queries: Pipeline
    keys: Pipeline
    values: Pipeline
    probs: int  # one block's P, for MLA's second consumer or a transposed GEMM
    row_values: int  # and after it, four floats for each row
    flags: int  # a word per stage and producer warp, with a bit for each sparse key that is valid
    scheduler: SchedulerMemory
    sinks: int  # a float for each row; see `staged_output`. Other kernels keep `scheduler.sequences` there
    staging: int  # FP8 keys that are yet to be converted; see `fp8_rows` and `fp8_blocks`
    end: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sm90Config(CuteConfig):
    latent: bool  # the keys are the values
    persistent: bool  # it uses the persistent scheduler, and not split-KV
    sharded: bool
    packs: bool = False  # split-KV reads shared prefixes once; see `cute.shared_prefixes`

    @property
    def is_tall(self) -> bool:
        """Whether a tile has more rows than one WGMMA."""
        return self.tile_m > WGMMA_ROWS

    @property
    def widens(self) -> bool:
        """Whether the producer widens an FP8 cache with one scale; see `fp8_blocks`."""
        return self.traits.fp8 and self.scaled and self.is_tall

    @property
    def stores_fp8(self) -> bool:
        """Whether K and V of a cache with one scale stay FP8 in shared memory; see `fp8`."""
        return self.traits.fp8 and self.scaled and not self.widens

    @property
    def transposed(self) -> bool:
        """Whether the kernel computes S and O transposed; see `consumer_transposed`."""
        return self.tile_m < WGMMA_ROWS or self.stores_fp8

    @property
    def dequantizes(self) -> bool:
        """Whether the producer converts FP8 keys that have a scale for each tile of channels; see `dequantize`."""
        return self.traits.fp8 and not self.scaled

    @property
    def consumers(self) -> int:
        """The number of consumer warpgroups."""
        is_divided = self.tile_m == WGMMA_ROWS and (self.latent or self.stores_fp8)
        return 2 if is_divided else math.ceil(self.tile_m / WGMMA_ROWS)

    @property
    def consumer_rows(self) -> int:
        """The rows of each consumer, and so N, in a transposed GEMM."""
        return self.tile_m // self.consumers

    @property
    def of_operands(self) -> "Sm90Config":
        """This config with the dtype of the GEMMs' operands."""
        return dataclasses.replace(self, dtype=torch.float16) if self.stores_fp8 else self

    @property
    def wgmma_batch(self) -> int:
        """The WGMMAs that are issued together if A is in registers. Each takes four, and two batches are held."""
        return 4 if self.consumers == 2 or self.consumer_rows * self.value_chunks > 128 else 8

    @property
    def cache_itemsize(self) -> int:
        """The bytes of an element of K or V in shared memory."""
        return 1 if self.stores_fp8 else 2

    @property
    def q_itemsize(self) -> int:
        return 1 if self.traits.fp8_q else 2

    def stored_chunks(self, channels: int) -> int:
        """Return the chunks of shared memory that these channels of K or V take. An FP8 chunk has 128."""
        return math.ceil(channels * self.cache_itemsize / CHUNK_BYTES)

    @property
    def can_use_tma(self) -> bool:
        """Whether TMA can be used. With one consumer the kernel is memory-bound, and `cp.async` is a little faster."""
        return self.consumers > 1 and self.traits.keys in ("cached", "expanded") and not self.traits.fp8

    @property
    def key_chunks(self) -> int:
        return chunks(self.traits.key_size) + chunks(self.traits.rope_size)

    @property
    def value_chunks(self) -> int:
        return chunks(self.traits.value_size)

    @property
    def q_in_registers(self) -> bool:
        """Whether Q is held in registers. That saves shared memory bandwidth, and lets the next tile's Q load early.

        Three consumers have no registers to spare for it.
        """
        return not self.latent and self.consumers < 3 and max(self.key_chunks, self.value_chunks) <= 2

    @property
    def q_stages(self) -> int:
        """The number of buffers for Q. A second one lets the next tile's Q load while the current Q is in use."""
        return 2 if self.consumers == 3 or (self.transposed and not (self.latent and self.consumers == 2)) else 1

    @property
    def stages_output(self) -> bool:
        """Whether the output leaves through shared memory; see `staged_output`."""
        return self.traits.keys == "compressed" and not self.transposed

    @property
    def registers(self) -> tuple[int, ...]:
        """The registers per thread after `setmaxnreg`: the producer's, then one count for all consumers or one each.

        Their sum is fixed by the launch. ptxas serializes the WGMMAs if MLA's first consumer has fewer than 208, or if
        each of three consumers has fewer than 160.
        """
        if self.consumers == 3:
            return 32, 160
        if self.dequantizes:
            return (112, 208, 184) if self.traits.keys == "compressed" else (88, 208)
        return (56, 224) if self.widens or (self.latent and not self.stores_fp8) else (40, 232)

    @functools.cached_property
    def memory(self) -> Memory:
        """The layout with the largest KV block that fits, then the most stages. `fp8_rows` stages keys in the rest."""
        choices = itertools.starmap(self._lay_out, itertools.product((self._most_keys(), 64, 32), (4, 3, 2)))
        most = platform.GPUS["sm90"].shared_bytes
        memory = next(memory for memory in choices if memory.end <= most)
        staged = min(self.traits.fp8 * chunks(self.traits.listed_latent), (most - memory.end) // STAGED_CHUNK_BYTES)
        return memory._replace(end=memory.end + staged * STAGED_CHUNK_BYTES)

    @property
    def staged_chunks(self) -> int:
        """The chunks of an FP8 key that the spare shared memory has room for; see `fp8_rows`."""
        return (self.memory.end - self.memory.staging) // STAGED_CHUNK_BYTES

    @property
    def tile_n(self) -> int:
        """The number of keys in a KV block."""
        return self.memory.keys.size // self._key_bytes

    @property
    def scheduler_memory(self) -> SchedulerMemory:
        return self.memory.scheduler

    @property
    def boost(self) -> int:
        """The power of two by which P is scaled during the main loop."""
        return FP16_BOOST if self.of_operands.dtype == torch.float16 else 0

    @property
    def segment_blocks(self) -> int:
        """The most KV blocks that go into one WGMMA accumulator."""
        return keys_per_accumulator(self.of_operands.dtype == torch.float16) // self.tile_n

    @property
    def _key_bytes(self) -> int:
        return CHUNK_BYTES * (self.stored_chunks(self.traits.key_size) + self.stored_chunks(self.traits.rope_size))

    def _most_keys(self) -> int:
        """Return the largest `tile_n` to try."""
        if self.stores_fp8:
            return 64 if self.latent or self.consumer_rows * self.value_chunks > 64 else 128
        if self.tile_m <= WGMMA_ROWS:
            return 128 if self.key_chunks == self.value_chunks == 1 else 64
        if self.key_chunks <= 3 and self.value_chunks <= 2:
            return 128
        # An MLA round ends at a multiple of 128 keys, and `fp8_blocks` copies `QUAD_ROWS` at a time.
        return 64 if self.traits.keys == "expanded" or self.widens else 80

    def _lay_out(self, keys: int, stages: int) -> Memory:
        shapes = [
            (self.tile_m * (self._key_bytes if self.traits.fp8_q else CHUNK_BYTES * self.key_chunks), self.q_stages),
            (keys * self._key_bytes, stages),
            (keys * CHUNK_BYTES * self.stored_chunks(self.traits.value_size), 0 if self.latent else stages),
        ]
        probs, rows = sum(size * count for size, count in shapes), self.tile_m * (self.latent or self.transposed)
        row_values = probs + rows * CHUNK_BYTES * chunks(keys)
        small = row_values + 16 * rows
        pipelines, offset, barriers = [], 0, small
        # A stage that threads read into registers (Q, FP8 keys or flags) is released by each thread; see `pipeline`.
        loads_keys = self.stores_fp8 or self.traits.keys == "compressed"
        loads = loads_keys or self.q_in_registers, loads_keys, loads_keys
        for (size, count), by_threads in zip(shapes, loads, strict=True):
            pipelines.append(Pipeline(offset, size, count, barriers, released_by_threads=by_threads))
            offset, barriers = offset + size * count, barriers + 16 * count
        flags = barriers + WORK_TILE_SLOTS * WORK_TILE_BYTES
        faults = flags + 16 * stages
        scratch = faults + 4 * WORK_TILE_SLOTS
        scheduler = SchedulerMemory(barriers, faults, scratch, scratch + 24, scratch + 32)
        staging = small + SMALL_BYTES
        end = staging + self.widens * keys * CHUNK * (self.key_chunks + self.value_chunks)
        return Memory._make([*pipelines, probs, row_values, flags, scheduler, scratch + 32, staging, end])
