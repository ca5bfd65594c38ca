"""`triton`: `mla_prefill` for any GPU from sm80 on, in as many rounds as the workspace makes necessary.

Without the host's lengths, and in a graph, there are rounds for B sequences of `max_kv_len` or of the table's reach.
`triton_prefill` has the device code.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.attention import tiling, ways
from hal_cuda.attention.paged import MAX_HEAD_SIZE
from hal_cuda.attention.problem import (
    Form,
    Pages,
    Problem,
    Scale,
    allows_vectors,
    is_unusual,
    pages,
    rows,
    scale,
)
from hal_cuda.attention.sequences import UNBOUNDED, Absent, Sequences, describe_sequences, words
from hal_cuda.jit.arguments import Int32, divisor, is_aligned, vector
from hal_cuda.jit.launch import Specialization, launcher
from hal_cuda.mla.absorbed import OPTIONS, declines_sizes

BLOCK = 128  # keys
GATHERED_ROWS = 16  # by one program
BAND = 4096  # rows of the weight that pass all blocks before the next do, so that they stay in L2
MOST_BLOCKS = 1 << 20  # in a round, so that its rows count in 32 bits


class Cache(NamedTuple):
    batch: Sequences
    latent: Pages
    rope: Pages | Absent
    tile_scales: Pages | Absent
    scale: Scale


class Scratch(NamedTuple):
    """A round's keys as the cache has them, but in the queries' dtype."""

    latent: torch.Tensor
    rope: torch.Tensor
    used: torch.Tensor  # by block


class Weight(NamedTuple):
    pointer: torch.Tensor
    rows: Int32
    row: int
    column: int


Expansion = Callable[[hal.MLAPrefillCall, Scratch], torch.Tensor]


class Round(NamedTuple):
    """The attention to a round's keys."""

    attend: Callable[[Problem, torch.Tensor, int, int], None]  # then the partial sums, the first block and their number
    own_floats: int = 0  # that it wants before the partial sums


def _cache(call: hal.MLAPrefillCall) -> Cache:
    cache = call.cache
    latent, rope, tile_scales = cache.paged()
    batch = describe_sequences(call.batch, cache, call.q.shape[0])
    return Cache(
        batch=batch._replace(most_keys=Int32(min(call.batch.most_keys(cache), UNBOUNDED))),
        latent=pages(latent),
        rope=pages(rope) if cache.rope_size else (),
        tile_scales=() if tile_scales is None else pages(tile_scales),
        scale=scale(cache.scales if tile_scales is None else None),
    )


def _scratch(call: hal.MLAPrefillCall, blocks: int) -> Scratch:
    latent, rope = (call.q.new_empty(blocks * BLOCK, size) for size in (call.cache.latent_size, call.cache.rope_size))
    return Scratch(latent, rope, call.q.new_empty(blocks, dtype=torch.int32))


def _block_bytes(call: hal.MLAPrefillCall) -> int:
    """A layer also gets room to work in fp32, and for one more copy of its result."""
    each = call.q.itemsize if isinstance(call.kv_b_proj, torch.Tensor) else 2 * call.q.itemsize + 4
    return BLOCK * each * (call.kv_b_proj.shape[0] + call.cache.latent_size + call.cache.rope_size) + 4


def _gathering(call: hal.MLAPrefillCall) -> Callable[..., None]:
    from hal_cuda.mla.triton_prefill import gather

    cache = call.cache
    latent, rope, _ = cache.paged()
    form = Form(
        key_size=cache.latent_size,
        tail_size=cache.rope_size,
        value_size=cache.latent_size,
        aligned=allows_vectors([], [latent, rope] if cache.rope_size else [latent]),
        biased=False,
        fp8=cache.is_fp8,
        native_fp8=cache.is_fp8 and platform.gpu(call.device).has_fp8,
    )
    arguments = _cache(call), _scratch(call, 0), Int32(), Int32()
    return launcher(Specialization.of(gather, arguments, {"ROWS": GATHERED_ROWS, "F": form}), call.device)


def _by_layer(call: hal.MLAPrefillCall, scratch: Scratch) -> torch.Tensor:
    assert not isinstance(call.kv_b_proj, torch.Tensor)
    with torch.no_grad():
        expanded = call.kv_b_proj(scratch.latent).contiguous()
    return expanded.clone() if expanded.data_ptr() % 16 else expanded


def _weight(call: hal.MLAPrefillCall) -> Weight:
    weight = call.kv_b_proj
    assert isinstance(weight, torch.Tensor)
    return Weight(weight, Int32(weight.shape[0]), *weight.stride())


def _by_weight(call: hal.MLAPrefillCall) -> Expansion:
    from hal_cuda.mla.triton_prefill import expand

    weight, size = _weight(call), call.cache.latent_size
    aligned = is_aligned(weight.pointer) and weight.rows % 8 == size % 8 == 0
    columns, depth = (128, 64) if aligned and call.q.dtype != torch.float32 else (32, 16)
    constants = {"N": columns, "K": depth, "SIZE": size, "ALIGNED": aligned}
    key = Specialization.of(expand, [_scratch(call, 0), weight, call.q, Int32()], constants, stages=3)
    launch, bands = launcher(key, call.device), math.ceil(weight.rows / BAND)
    runs = math.ceil(weight.rows / bands / columns)

    def run(call: hal.MLAPrefillCall, scratch: Scratch) -> torch.Tensor:
        weight = _weight(call)
        expanded = scratch.latent.new_empty(len(scratch.latent), weight.rows)
        launch((len(scratch.used) * runs, bands, 1), scratch, weight, expanded, runs)
        return expanded

    return run


def _halves(call: hal.MLAPrefillCall, expanded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its keys and its values, as one page."""
    _, heads, value_size = call.out.shape
    by_head = expanded.view(1, len(expanded), heads, -1)
    return by_head[..., :-value_size], by_head[..., -value_size:]


def _describe(call: hal.MLAPrefillCall, batch: Sequences, scratch: Scratch, expanded: torch.Tensor) -> Problem:
    k, v = _halves(call, expanded)
    q, q_rope = call.q.split([k.shape[-1], call.cache.rope_size], -1)
    return Problem(
        batch=batch,
        kv_heads=Int32(q.shape[1]),
        group=divisor(1),
        q=rows(q),
        k=pages(k),
        v=pages(v),
        out=rows(call.out),
        lse=words(call.lse),
        scale=scale(call.scale),
        k_scale=scale(None),
        v_scale=scale(None),
        sinks=vector(None),
        ahead=Int32(0 if call.causal else UNBOUNDED),
        q_tail=rows(q_rope) if call.cache.rope_size else (),
        k_tail=pages(scratch.rope[None]) if call.cache.rope_size else (),
    )


def form_of(call: hal.MLAPrefillCall) -> Form:
    key_size, tail_size, value_size = call.q.shape[2] - call.cache.rope_size, call.cache.rope_size, call.out.shape[2]
    return Form(
        keys="expanded",
        key_size=key_size,
        tail_size=tail_size,
        value_size=value_size,
        aligned=is_aligned(call.q, call.out) and key_size % 8 == tail_size % 8 == value_size % 8 == 0,
        biased=is_unusual(call.scale),
    )


def _blocks_needed(call: hal.MLAPrefillCall, most: int) -> int:
    lengths, shard = call.batch.host_kv_lens, call.batch.shard
    if lengths is None or (not platform.interpreting() and torch.cuda.is_current_stream_capturing()):
        return most
    return min(most, max(1, sum(math.ceil((shard.local_lengths(n) if shard else n) / BLOCK) for n in lengths)))


def declines(call: hal.MLAPrefillCall) -> Iterator[str]:
    yield from declines_sizes(call)
    form = form_of(call)
    if (size := max(form.key_size, form.value_size)) > MAX_HEAD_SIZE:
        yield f"needs head sizes of at most {MAX_HEAD_SIZE} beside the rope part, got {size}"
    if _block_bytes(call) > call.workspace_bytes:
        yield f"needs a workspace of {_block_bytes(call)} bytes for {BLOCK} keys, got {call.workspace_bytes}"
    if call.batch_invariant and not isinstance(call.kv_b_proj, torch.Tensor):
        yield "cannot promise batch_invariant=True for a layer as kv_b_proj: pass its weight"


def in_rounds(
    call: hal.MLAPrefillCall, make_round: Callable[[Problem, int], Round]
) -> Callable[[hal.MLAPrefillCall], None]:
    """`make_round` takes a problem like all that will come, and the bytes that it may have for itself."""
    problem = _describe(call, _cache(call).batch, _scratch(call, 0), call.q.new_empty(1, call.kv_b_proj.shape[0]))
    attend, own_floats = make_round(problem, (call.workspace_bytes - _block_bytes(call)) // 8)
    total = len(call.batch) * max(1, math.ceil(call.batch.most_keys(call.cache) / BLOCK))
    rounds = math.ceil(total / min((call.workspace_bytes - 4 * own_floats) // _block_bytes(call), MOST_BLOCKS))
    blocks, is_layer = math.ceil(total / rounds), not isinstance(call.kv_b_proj, torch.Tensor)
    gather, expand = _gathering(call), _by_layer if is_layer else _by_weight(call)
    floats = own_floats + (rounds > 1) * math.prod(call.out.shape[:2]) * form_of(call).part_width

    def run(call: hal.MLAPrefillCall) -> None:
        cache, scratch = _cache(call), _scratch(call, blocks)
        parts = call.q.new_empty(max(floats, 1), dtype=torch.float32)
        for first in range(0, _blocks_needed(call, total), blocks):
            gather((blocks, BLOCK // GATHERED_ROWS, 1), cache, scratch, first, int(is_layer))
            attend(_describe(call, cache.batch, scratch, expand(call, scratch)), parts, first, blocks)

    return run


def _round(problem: Problem, form: Form) -> Round:
    from hal_cuda.mla.triton_prefill import attend_round

    q = problem.q.pointer
    tiles = tiling.for_many_queries(form, q.dtype, platform.gpu(q.device))
    grid, band = ways.query_grid(problem, tiles)
    arguments = problem, band, q.new_empty(0, dtype=torch.float32), Int32(), Int32()
    attend = launcher(
        Specialization.of(attend_round, arguments, tiles.constants(form), tiles.warps, tiles.stages), q.device
    )
    return Round(lambda problem, *rest: attend(grid, problem, band, *rest))


@hal.kernel(
    "mla_prefill",
    backend="cuda",
    name="triton",
    options=(*OPTIONS, "layer", "noncausal"),
    requires=platform.needs_triton,
    declines=declines,
    specializes=True,
    graph_safe=True,
    batch_invariant=True,
)
def mla_prefill(call: hal.MLAPrefillCall) -> Callable[[hal.MLAPrefillCall], None]:
    return in_rounds(call, lambda problem, _: _round(problem, form_of(call)))
