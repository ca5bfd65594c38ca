"""`mla_prefill` in rounds, each of which expands as many keys as the workspace holds and attends to them.

There are rounds for B sequences of `max_kv_len` or of the table's capacity, and a call runs those that it needs.
Without lists on the host, an eager call copies the lengths back without waiting, and stops once they have arrived. A
graph runs all rounds. `mla_rounds` has the device code that gathers and expands the keys.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

import hal
from hal_cuda import platform
from hal_cuda.attention import mla
from hal_cuda.attention.layout import SCRATCH, Layout
from hal_cuda.attention.params import (
    MIN_KEYS_TO_SPLIT,
    NO_SCALE,
    ROUND_BLOCK,
    AttentionParams,
    Pages,
    Rows,
    Scale,
    Span,
    Traits,
    allows_vectors,
    needs_biased,
    rows,
    scale,
)
from hal_cuda.common.arguments import Int32, divisor, field, int32, is_aligned, pointer_to, vector
from hal_cuda.common.sequences import (
    UNBOUNDED,
    Absent,
    BatchSizes,
    Sequences,
    batch_sizes,
    describe_sequences,
    matrix,
)
from hal_cuda.compile import driver, launch
from hal_cuda.compile.binding import Binder, BoundKernel, Stage, data_ptr, lay_out

MAX_HEAD_SIZE = 256
GATHERED_ROWS = 16  # by one program
BAND = 4096  # rows of the weight that pass all blocks of keys before the next rows do, so that they stay in L2
SMALL_ROUND = 64  # blocks
MOST_BLOCKS = 1 << 20  # in a round, so that its rows count in 32 bits

SPAN = Span(int32("first_block"), int32("blocks"), int32("end_block"))
PER_CALL = (*SCRATCH, "latents", "ropes", "used", "q_rope", "keys", "values", "first_block", "blocks", "end_block")


class Cache(NamedTuple):
    batch: Sequences
    latent: Pages
    rope: Pages | Absent
    tile_scales: Pages | Absent
    scale: Scale


class Scratch(NamedTuple):
    """A round's keys as the cache has them, but contiguous and in the queries' dtype."""

    latent: torch.Tensor
    rope: torch.Tensor
    used: torch.Tensor  # by block, whether it has keys


class Weight(NamedTuple):
    pointer: torch.Tensor
    rows: Int32
    row: int  # strides
    column: int


class RoundSchedule(Protocol):
    """Attends to the keys of the round `SPAN`."""

    def plan_round(self, sizes: BatchSizes, longest: int, spare_bytes: int) -> Stage:
        """`longest` is a guess at the most keys of a sequence. What the next round needs follows the partials."""


class MLAPrefill:
    """Plans the calls of one layout."""

    def __init__(self, call: hal.MLAPrefillCall, make_schedule: Callable[[Layout, Span], RoundSchedule]) -> None:
        dtype, traits, self.is_layer = call.q.dtype, traits_of(call), not isinstance(call.kv_b_proj, torch.Tensor)
        cache = Cache(describe_sequences(call), *mla.describe_cache(call))
        scratch = Scratch(pointer_to("latents", dtype), pointer_to("ropes", dtype), pointer_to("used", torch.int32))
        params, weight = _describe(call, cache.batch, traits), () if self.is_layer else _weight(call)
        self.binder = Binder(call.device, (params, cache, weight), PER_CALL)
        self.layout = Layout(call, params, traits, self.binder)
        self.schedule = make_schedule(self.layout, SPAN)
        self.gather = _bind_gather(self.binder, call, cache, scratch, self.is_layer)
        self.expand = _bind_expand(self.binder, call, weight, scratch) if weight else None
        self.block_bytes = _block_bytes(call)
        rope_width = max(traits.rope_size, 1)  # without a rope part, `gather` still marks missing keys there
        self.widths = call.cache.latent_size, rope_width, call.kv_b_proj.shape[0]

    def plan(self, call: hal.MLAPrefillCall) -> Callable[[hal.MLAPrefillCall], None]:
        return Rounds(self, call).run


class Rounds:
    """Runs the calls with one dispatch key."""

    def __init__(self, prefill: MLAPrefill, call: hal.MLAPrefillCall) -> None:
        self._prefill, layout, batch = prefill, prefill.layout, call.batch
        self._sizes = sizes = batch_sizes(call, most_keys=batch.max_kv_len)
        self._most_keys = batch.most_keys(call.cache)
        self._spare_bytes = (layout.workspace_bytes - prefill.block_bytes) // 8
        self._stage = prefill.schedule.plan_round(sizes, self._most_keys, self._spare_bytes)
        self._short_stage = prefill.schedule.plan_round(sizes, 0, self._spare_bytes)
        _, _, self._gather_sizes = prefill.gather.at((0, 0, 0), sizes._asdict())
        self._total = min(sizes.sequences, sizes.tokens) * max(1, math.ceil(self._most_keys / ROUND_BLOCK))
        room = layout.workspace_bytes - self._stage.scratch.get("partials", 0)
        self._blocks = math.ceil(self._total / math.ceil(self._total / min(room // prefill.block_bytes, MOST_BLOCKS)))
        # A layer works on all of a round's rows. So without the lengths its rounds start small, and grow by half.
        grows = prefill.is_layer and batch.host_kv_lens is None
        self._smallest = min(self._blocks, SMALL_ROUND + sizes.tokens // ROUND_BLOCK) if grows else self._blocks
        self._carried_bytes = sizes.tokens * layout.kv_heads * layout.partial_bytes
        self._q_rope_offset = layout.traits.key_size * call.q.stride(2) * call.q.itemsize
        self._runtime = driver.runtime(call.device.type)
        self._counted: tuple[object, int] = None, 0

    def run(self, call: hal.MLAPrefillCall) -> None:
        prefill, device = self._prefill, self._prefill.binder.device
        if self._runtime.current_device() != device.index:
            with torch.cuda.device(device):
                return self.run(call)
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        planned, stage, needed = self._total, self._stage, None
        if not is_capturing and (lengths := call.batch.host_kv_lens) is not None:
            planned = self._count_blocks_once(call.batch, lengths)
            stage = self._short_stage if (call.batch.longest() or 0) < MIN_KEYS_TO_SPLIT else stage
        elif not is_capturing and self._smallest < planned:
            needed = self._watch_lengths(call.batch)

        blocks, itemsize = min(self._blocks, planned), call.q.itemsize
        latents, ropes, expanded = (blocks * ROUND_BLOCK * width * itemsize for width in prefill.widths)
        partials, records, work_queue = (stage.scratch.get(name, 0) for name in SCRATCH)
        partials += self._carried_bytes if self._smallest < planned else 0
        offsets, size = lay_out(
            [partials, records, work_queue, latents, ropes, 4 * blocks, 0 if prefill.is_layer else expanded]
        )
        memory = call.q.new_empty(size // itemsize)
        start, stream = memory.data_ptr(), self._runtime.current_stream(device.index)
        fixed = [*map(data_ptr, prefill.binder.tensors_of(call)), *[start + offset for offset in offsets[:-1]]]
        fixed.append(call.q.data_ptr() + self._q_rope_offset)

        first = 0
        while first < (end := needed() if needed else planned):
            # A layer's bits may depend on its row count, so that must not depend on when the lengths arrive.
            count = min(blocks, planned - first, max(self._smallest, first // 2))
            self._run_round(call, stage, stream, fixed, _Memory(memory, offsets), (first, count, end))
            first += count
        return None

    def _run_round(
        self,
        call: hal.MLAPrefillCall,
        stage: Stage,
        stream: int,
        fixed: list[int],
        memory: "_Memory",
        span: tuple[int, int, int],
    ) -> None:
        prefill, blocks, traits = self._prefill, span[1], self._prefill.layout.traits
        keys = memory.tensor.data_ptr() + memory.offsets[_EXPANDED]
        values = [*fixed, keys, 0, *span]
        prefill.gather.launch((blocks, ROUND_BLOCK // GATHERED_ROWS, 1), stream, values, self._gather_sizes)
        expanded = None
        if prefill.expand:
            kernel, per_block, bands = prefill.expand
            kernel.launch((blocks * per_block, bands, 1), stream, values, ())
        else:
            expanded = _call_layer(call.kv_b_proj, memory.view(_LATENTS, blocks, prefill.widths[0]))
            keys = expanded.data_ptr()
        if not traits.rope_size:
            expanded = memory.view(_EXPANDED, blocks, prefill.widths[2]) if expanded is None else expanded
            with torch.inference_mode():  # `gather` has left 0 there, or NaN for a key that is missing
                expanded[:, :: traits.key_size + traits.value_size] += memory.view(_ROPES, blocks, 1)
        values = [*fixed, keys, keys + traits.key_size * call.q.itemsize, *span]
        for kernel, grid, sizes in stage.launches:
            kernel.launch(grid, stream, values, sizes)

    def _count_blocks(self, batch: hal.Batch, lengths: Iterable[int]) -> int:
        held = map(batch.shard.local_lengths, lengths) if batch.shard else lengths
        return min(self._total, max(1, sum(-(-keys // ROUND_BLOCK) for keys in held if keys > 0)))

    def _count_blocks_once(self, batch: hal.Batch, lengths: tuple[int, ...]) -> int:
        """All layers of a step pass the same list."""
        if (counted := self._counted)[0] is not lengths:
            counted = self._counted = lengths, self._count_blocks(batch, lengths)
        return counted[1]

    def _watch_lengths(self, batch: hal.Batch) -> Callable[[], int]:
        """Return a function that gives the best known bound on the blocks of keys. It never waits for the device."""
        copy = batch.kv_lens.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(batch.device).record_event() if batch.kv_lens.is_cuda else None
        counted = functools.cache(lambda: self._count_blocks(batch, copy.tolist()))
        return lambda: counted() if arrival is None or arrival.query() else self._total


_LATENTS, _ROPES, _EXPANDED = PER_CALL.index("latents"), PER_CALL.index("ropes"), -1


class _Memory(NamedTuple):
    """A call's scratch buffers in one tensor, with their offsets in bytes."""

    tensor: torch.Tensor
    offsets: list[int]

    def view(self, buffer: int, blocks: int, width: int) -> torch.Tensor:
        first = self.offsets[buffer] // self.tensor.itemsize
        return self.tensor[first : first + blocks * ROUND_BLOCK * width].view(-1, width)


def _call_layer(layer: Any, latents: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        expanded: torch.Tensor = layer(latents).contiguous()
    return expanded.clone() if expanded.data_ptr() % 16 else expanded


def _block_bytes(call: hal.MLAPrefillCall) -> int:
    """Return the workspace for a block of keys. A layer also gets room to work in fp32, and to copy its result."""
    each = call.q.itemsize if isinstance(call.kv_b_proj, torch.Tensor) else 2 * call.q.itemsize + 4
    return ROUND_BLOCK * each * (call.kv_b_proj.shape[0] + call.cache.latent_size + max(call.cache.rope_size, 1)) + 4


def _bind_gather(binder: Binder, call: hal.MLAPrefillCall, cache: Cache, scratch: Scratch, fills: bool) -> BoundKernel:
    from hal_cuda.attention.triton.mla_rounds import gather

    latent, rope, _ = call.cache.paged()
    traits = Traits(
        key_size=call.cache.latent_size,
        rope_size=call.cache.rope_size,
        value_size=call.cache.latent_size,
        aligned=allows_vectors([], [latent, rope] if cache.rope else [latent]),
        biased=False,
        fp8=call.cache.is_fp8,
        native_fp8=call.cache.is_fp8 and platform.gpu(call.device).has_fp8,
    )
    arguments = cache, scratch, SPAN.first, Int32(fills)
    return launch.bind(binder, gather, arguments, {"ROWS": GATHERED_ROWS, "TRAITS": traits})


def _weight(call: hal.MLAPrefillCall) -> Weight:
    weight = field(call, "kv_b_proj")
    return Weight(weight.pointer, Int32(weight.value.shape[0]), *weight.value.stride())


def _bind_expand(binder: Binder, call: Any, weight: Weight, scratch: Scratch) -> tuple[BoundKernel, int, int]:
    """Return the kernel, its programs for each block of keys and band of the weight, and the number of bands."""
    from hal_cuda.attention.triton.mla_rounds import expand

    size = call.cache.latent_size
    aligned = is_aligned(call.kv_b_proj) and weight.rows % 8 == size % 8 == 0
    columns, depth = (128, 64) if aligned and call.q.dtype != torch.float32 else (32, 16)
    bands = math.ceil(weight.rows / BAND)
    per_block = math.ceil(weight.rows / bands / columns)
    arguments = scratch, weight, pointer_to("keys", call.q.dtype), Int32(per_block)
    constants = {"N": columns, "K": depth, "SIZE": size, "ALIGNED": aligned}
    return launch.bind(binder, expand, arguments, constants, stages=3), per_block, bands


def _describe(call: hal.MLAPrefillCall, batch: Sequences, traits: Traits) -> AttentionParams:
    """A round's expanded keys and values are one page, `[rows, H, Dn + Dv]`."""
    dtype, heads, head_stride = call.q.dtype, call.q.shape[1], traits.key_size + traits.value_size
    strides = 0, heads * head_stride, head_stride, 1
    return AttentionParams(
        batch=batch,
        kv_heads=Int32(heads),
        group=divisor(1),
        q=rows(field(call, "q")),
        k=Pages(pointer_to("keys", dtype), *strides),
        v=Pages(pointer_to("values", dtype), *strides),
        out=rows(field(call, "out")),
        lse=matrix(field(call, "lse")),
        scale=scale(field(call, "scale")),
        k_scale=NO_SCALE,
        v_scale=NO_SCALE,
        sinks=vector(None),
        window_right=Int32(0 if call.causal else UNBOUNDED),
        q_rope=Rows(pointer_to("q_rope", dtype), *call.q.stride()) if traits.rope_size else (),
        k_rope=Pages(pointer_to("ropes", dtype), 0, traits.rope_size, 0, 1) if traits.rope_size else (),
    )


def traits_of(call: hal.MLAPrefillCall) -> Traits:
    key_size, rope_size, value_size = call.q.shape[2] - call.cache.rope_size, call.cache.rope_size, call.out.shape[2]
    return Traits(
        keys="expanded",
        key_size=key_size,
        rope_size=rope_size,
        value_size=value_size,
        aligned=is_aligned(call.q, call.out) and key_size % 8 == rope_size % 8 == value_size % 8 == 0,
        biased=needs_biased(call.scale),
    )


def declines(call: hal.MLAPrefillCall) -> Iterator[str]:
    yield from mla.declines_sizes(call)
    traits = traits_of(call)
    if (size := max(traits.key_size, traits.value_size)) > MAX_HEAD_SIZE:
        yield f"needs head sizes of at most {MAX_HEAD_SIZE} beside the rope part, got {size}"
    if _block_bytes(call) > call.workspace_bytes:
        yield f"needs a workspace of {_block_bytes(call)} bytes for {ROUND_BLOCK} keys, got {call.workspace_bytes}"
    if call.batch_invariant and not isinstance(call.kv_b_proj, torch.Tensor):
        yield "cannot promise batch_invariant=True for a layer as kv_b_proj: pass its weight"
