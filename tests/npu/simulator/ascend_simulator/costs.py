"""Counts what each preset's layers ask of the card, and prints the table of docs/ascend.md.

An operator is one launch by torch-npu. CANN may run several kernels for it, and add a workspace of its own.
"""

import collections
import functools
from typing import NamedTuple

import torch

import hal
from ascend_simulator import graphs, runtime
from hal_npu import mask

TP, PAGE = 8, 128


class Step(NamedTuple):
    sequences: int
    queries: int  # of each sequence
    keys: int

    @property
    def tokens(self):
        return self.sequences * self.queries


DECODE, PREFILL = Step(64, 1, 8192), Step(1, 2048, 8192)


class Cost(NamedTuple):
    operators: int
    on_ai_cpu: int
    temporary_bytes: int


def cost_of(call):
    """Return the cost of a call in any layer but a step's first, which also uploads what all layers share."""
    mask.triangle(empty(0).device)  # the plugin caches this mask, and below it would cache an unwritten one
    with graphs.computing_nothing():
        call()
        torch.npu.reset_peak_memory_stats()
        with runtime.tracing() as trace:
            result = call()  # noqa: F841 (it stays allocated, as it is no temporary)
    requested = torch.npu.memory_stats()
    temporary = requested["requested_bytes.all.peak"] - requested["requested_bytes.all.current"]
    return Cost(*_launches(trace), temporary)


def operators_in_a_graph(backend, call):
    with backend.recording(), torch.npu.graph(torch.npu.NPUGraph()):
        call()
        with runtime.tracing() as trace:
            call()
    return _launches(trace)[0]


def _launches(trace):
    return [sum(name.startswith(prefix) for name in trace) for prefix in ("aclnn", "aiCpu")]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="npu")


def layers(backend, preset, step):
    """Yield the name of each kind of layer in the preset, and its calls by their operation."""
    spec = hal.ModelSpec.from_config(preset, tp=TP)
    for layer in spec.layers_of(hal.Attention):
        yield "windowed" if layer.window else "dense", attention(backend, layer, step)
    if spec.indexer:
        yield "indexer", indexer(backend, spec.indexer, step)
        yield "indexer, `stable=False`", indexer(backend, spec.indexer, step, stable=False)
    if spec.mla:
        yield "sparse MLA" if spec.indexer else "MLA", mla(backend, spec.mla, step, spec.indexer)
    if spec.kda:
        yield "KDA", kda(backend, spec.kda, step)
    if spec.conv:
        yield "convolution", conv(backend, spec.conv, step)
    if spec.attn_res:
        yield "residual", residual(backend, spec.attn_res, spec.hidden_size, step)


def _batch_and_slots(step):
    table = empty(step.sequences, step.keys // PAGE, dtype=torch.int32)
    q_lens = None if step.queries == 1 else [step.queries] * step.sequences
    return hal.Batch.from_lengths(table, [step.keys] * step.sequences, q_lens), empty(step.tokens, dtype=torch.int32)


def _calls(backend, **arguments):
    return {op: functools.partial(getattr(backend, op), *given, **named) for op, (given, named) in arguments.items()}


def _pages(step, *shape, dtype=torch.bfloat16):
    return empty(step.sequences * step.keys // PAGE, PAGE, *shape, dtype=dtype)


def attention(backend, layer, step):
    (batch, slots), size = _batch_and_slots(step), layer.head_size
    cache = hal.KVCache(_pages(step, layer.kv_heads, size), _pages(step, layer.kv_heads, size))
    q, k = empty(step.tokens, layer.heads, size), empty(step.tokens, layer.kv_heads, size)
    options = {"window": layer.window, "softcap": layer.softcap, "sinks": empty(layer.heads) if layer.sinks else None}
    op = "decode" if step.queries == 1 else "chunked_prefill"
    return _calls(backend, write_kv=((cache, k, k, slots), {}), **{op: ((q, cache, batch), options)})


def mla(backend, layer, step, sparse):
    (batch, slots), sizes = _batch_and_slots(step), (layer.latent_size, layer.rope_size)
    cache, options = hal.MLACache(*(_pages(step, size) for size in sizes)), {"batch": batch, "scale": layer.scale}
    write = (cache, *(empty(step.tokens, size) for size in sizes), slots), {}
    absorbed = *(empty(step.tokens, layer.heads, size) for size in sizes), cache
    if sparse:
        options["positions"] = empty(step.tokens, sparse.topk, dtype=torch.int32)
        return _calls(backend, write_mla=write, sparse_mla=(absorbed, options))
    if step.queries == 1:
        return _calls(backend, write_mla=write, mla_decode=(absorbed, options))
    q = empty(step.tokens, layer.heads, layer.nope_size + layer.rope_size)
    weight = empty(layer.heads * (layer.nope_size + layer.value_size), layer.latent_size)
    return _calls(backend, write_mla=write, mla_prefill=((q, cache, weight), options))


def indexer(backend, layer, step, **options):
    (batch, slots), cache = _batch_and_slots(step), hal.IndexerCache(_pages(step, layer.head_size))
    q, weights = empty(step.tokens, layer.heads, layer.head_size), empty(step.tokens, layer.heads, dtype=torch.float32)
    write = (cache, empty(step.tokens, layer.head_size), slots), {}
    return _calls(backend, write_indexer=write, indexer_topk=((q, weights, cache, batch, layer.topk), options))


def kda(backend, layer, step):
    heads, size, fp32 = layer.heads, layer.head_size, functools.partial(empty, dtype=torch.float32)
    x, state = empty(step.tokens, heads, size), fp32(step.sequences + 1, heads, size, size)
    gate = x, empty(step.tokens, heads), fp32(heads), fp32(heads, size), layer.lower_bound
    return _with_slots(backend, "kda", step, x, x, x, *gate, state)


def conv(backend, layer, step):
    x, state = empty(step.tokens, layer.channels), empty(step.sequences + 1, layer.width - 1, layer.channels)
    return _with_slots(backend, "conv", step, x, empty(layer.channels, layer.width), None, state)


def _with_slots(backend, name, step, *inputs):
    """Return the decode or the prefill of an operation on a pool of states."""
    slots, bounds = (empty(step.sequences + more, dtype=torch.int32) for more in (0, 1))
    op, indices = ("recurrent", (None, slots)) if step.queries == 1 else ("chunked", (bounds, slots, slots))
    return _calls(backend, **{f"{op}_{name}": ((*inputs, *indices), {})})


def residual(backend, layer, width, step):
    prefix, delta, weight = empty(step.tokens, width), empty(step.tokens, width), empty(width)
    inputs = prefix, delta, empty(step.tokens, layer.blocks, width), weight, weight, weight
    return _calls(backend, attn_res=((*inputs, layer.blocks, -1, layer.eps, layer.eps), {}))


def table(backend):
    """Return the table. Presets whose layers have the same counts share a row."""
    rows = collections.defaultdict(list)
    for preset in hal.ModelSpec.PRESETS:
        prefills = dict(layers(backend, preset, PREFILL))
        for kind, calls in layers(backend, preset, DECODE):
            rows[kind, *_cells(calls), *_cells(prefills[kind])].append(preset)
    header = ["Preset", "Layer", "Decode", "AI CPU", "KiB", "Prefill", "AI CPU", "KiB"]
    lines = [header, *([", ".join(presets), *cells] for cells, presets in rows.items())]
    first, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([first, "|---|---|" + "---:|" * 6, *rest])


def _cells(calls):
    operators, on_ai_cpu, temporary = zip(*map(cost_of, calls.values()), strict=True)
    return "+".join(map(str, operators)), str(sum(on_ai_cpu)), str(-(-max(temporary) // 1024))


if __name__ == "__main__":
    print(table(hal.get_backend("npu", strict=True)))
