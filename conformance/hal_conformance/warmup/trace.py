"""A random stream of an engine's steps, as the calls that a model's layers make.

It shares no code with the way a warmup finds a model's calls, and picks its sizes from no list that the warmup has.
"""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_conformance.warmup.arena import Arena

FP8, FP32 = torch.float8_e4m3fn, torch.float32
AWKWARD = (1, 2, 15, 16, 17, 65)  # sizes around 1 and multiples of 16, on which Triton specializes

# These keep a step quick, and still let the batch and the context reach their limits.
MAX_TOKENS = 1024  # in a step with prompts
MAX_PAIRS = 1 << 25  # tokens times the table's capacity per sequence
MAX_CAPACITY = 1 << 20  # the capacity of the whole table, in keys
MAX_KEYS = 1 << 12  # the actual context of all sequences together, without their queries
STATE_SLOTS = 32


class Call(NamedTuple):
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def trace(spec: hal.ModelSpec, platform: hal.Platform, device: torch.device, seed: int) -> Iterator[Call]:
    """Yield the calls of random engine steps, without end."""
    rng = random.Random(seed)
    while True:
        yield from _Step(spec, platform, Arena(device, rng), rng).calls()


def _call(op: str, *args: Any, **kwargs: Any) -> Call:
    return Call(op, args, kwargs)


class _Step:
    def __init__(self, spec: hal.ModelSpec, platform: hal.Platform, arena: Arena, rng: random.Random) -> None:
        self.spec, self.platform, self.arena, self.rng = spec, platform, arena, rng
        # Layers may differ in page size, so each step is that of one attention layer.
        layers: list[hal.Attention | hal.MLA | hal.CompressedAttention] = [
            *spec.layers_of(hal.Attention),
            *spec.layers_of(hal.MLA),
            *spec.layers_of(hal.CompressedAttention),
        ]
        self.layer = rng.choice(layers) if layers else None
        usual_size = platform.page_size if isinstance(self.layer, hal.Attention) else platform.mla_page_size
        self.page_size = (self.layer and self.layer.page_size) or spec.page_size or usual_size
        self.decodes = rng.random() < 0.5
        self.q_lens = self._query_lengths(self._size(spec.max_batch))
        self.tokens = sum(self.q_lens)
        self.pages = math.ceil(self.tokens / self.page_size) + rng.randint(1, 8)
        self.shard = None
        if spec.dcp > 1:
            self.shard = hal.Shard(rng.randrange(spec.dcp), spec.dcp, rng.choice([1, 4, self.page_size]))
        self.batch = self._batch()

    def calls(self) -> Iterator[Call]:
        if isinstance(self.layer, hal.Attention | hal.MLA) and getattr(self.layer, "paged", True):
            yield _call("find_prefixes", self.batch, self.page_size)
        attention = self._attention, self._mla, self._compressed_attention, self._compressor, self._indexer
        for layer in (*attention, self._conv, self._kda, self._attn_res):
            yield from layer()

    def _size(self, most: int) -> int:
        match self.rng.randrange(8):
            case 0 | 1:
                return min(most, self.rng.choice(AWKWARD))
            case 2:
                return most
        return round(math.pow(most, self.rng.random()))

    def _chance(self, probability: float = 0.25) -> bool:
        return self.rng.random() < probability

    def _query_lengths(self, sequences: int) -> list[int]:
        if self.decodes:
            return [self.rng.randint(1, self.spec.speculative_tokens + 1)] * sequences
        lengths = [1] * sequences
        room = min(self.spec.max_tokens, MAX_TOKENS) - sequences
        for at in self.rng.sample(range(sequences), min(sequences, 3)):
            lengths[at] = self._size(max(1, min(room, self.spec.max_context)))
            room -= lengths[at] - 1
        return lengths

    def _batch(self) -> hal.Batch:
        rng, indices, sequences = self.rng, self.arena.indices, len(self.q_lens)
        most = min(self.spec.max_context, MAX_PAIRS // self.tokens, MAX_CAPACITY // sequences)
        column = self.page_size * self.spec.dcp  # the tokens that a column of the table stands for
        self.context = max(*self.q_lens, min(most, self._size(math.ceil(most / column)) * column))
        kv_lens = [min(self.context, n + rng.randrange(MAX_KEYS // sequences + 1)) for n in self.q_lens]
        width = math.ceil(self._local(self.context) / self.page_size)
        table = indices((torch.arange(sequences * width) % self.pages).view(sequences, width))
        ragged = len(set(self.q_lens)) > 1 or self._chance(0.5)
        on_host, bounded = self._chance(0.5), self._chance(0.5)
        return hal.Batch(
            table,
            indices([0, *kv_lens])[1:] if self._chance() else indices(kv_lens),
            indices([0, *itertools.accumulate(self.q_lens)]) if ragged else None,
            table_rows=indices(rng.sample(range(sequences), sequences)) if self._chance() else None,
            prefix_lens=indices([0] * sequences) if self._chance() else None,
            shard=self.shard,
            max_q_len=max(self.q_lens) if bounded else None,
            max_kv_len=rng.choice([max(kv_lens), self.context]) if bounded else None,
            host_kv_lens=kv_lens if on_host else None,
            host_q_lens=self.q_lens if on_host else None,
        )

    def _with_own_table(self, page_size: int, ratio: int) -> hal.Batch:
        """Return the step's batch for a cache with another page size or ratio."""
        if (page_size, ratio) == (self.page_size, 1):
            return self.batch
        shape = len(self.q_lens), math.ceil(self._local(self.context) / ratio / page_size)
        table = self.arena.indices((torch.arange(math.prod(shape)) % self.pages).view(shape))
        same = "kv_lens", "q_starts", "shard", "max_q_len", "max_kv_len", "host_kv_lens", "host_q_lens"
        return hal.Batch(table, ratio=ratio, **{name: getattr(self.batch, name) for name in same})

    def _local(self, length: int) -> int:
        return max(1, self.shard.local_lengths(length)) if self.shard else length

    def _rows(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.arena.view(dtype or self.spec.dtype, self.tokens, *shape)

    def _out(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor | None:
        return self._rows(*shape, dtype=dtype) if self._chance() else None

    def _slots(self) -> torch.Tensor:
        return self.arena.indices(torch.arange(self.tokens) - 1)

    def _paged(self, dtype: torch.dtype, *shape: int, page_size: int | None = None) -> torch.Tensor:
        return self.arena.pool(dtype, self.pages, page_size or self.page_size, *shape)

    def _scale(self) -> float | torch.Tensor:
        return torch.ones((), device=self.arena.device) if self._chance(0.5) else self.rng.uniform(0.1, 2)

    def _heads(self, own: int) -> int:
        return own * self.spec.dcp if self.spec.tp % self.spec.dcp == 0 and self._chance(0.5) else own

    def _results(self, heads: int, size: int) -> dict[str, Any]:
        lse, out = self.shard is not None or self._chance(), self._out(heads, size)
        pair = (out, self._rows(heads, dtype=FP32)) if lse and out is not None else out
        return {"return_lse": lse, "out": pair, "batch_invariant": self._chance(0.1)}

    def _merge(self, heads: int, size: int) -> Iterator[Call]:
        if self.shard is None and not self._chance():
            return
        parts = max(2, self.spec.dcp)
        if self._chance(0.5):
            outs = [self._rows(heads, size) for _ in range(parts)]
            lses = [self._rows(heads, dtype=FP32) for _ in range(parts)]
            yield _call("merge_attention", outs, lses, out=(outs[0], lses[0]) if self._chance() else None)
        else:
            stacked = self.arena.view(self.spec.dtype, parts, self.tokens, heads, size)
            yield _call("merge_attention", stacked, self.arena.view(FP32, parts, self.tokens, heads))

    def _kv_cache(self, layer: hal.Attention, sizes: tuple[int, int]) -> hal.KVCache:
        dtype = self.spec.cache_dtype_of(layer)
        if not layer.paged:
            k, v = (self._rows(layer.kv_heads, size, dtype=dtype) for size in sizes)
        elif self._chance():  # each head's K and V side by side, as vLLM stores them
            k, v = self._paged(dtype, layer.kv_heads, sum(sizes)).split(sizes, -1)
        else:
            k, v = (self._paged(dtype, layer.kv_heads, size) for size in sizes)
        return hal.KVCache(k, v, *((self._scale(), self._scale()) if dtype.itemsize == 1 else (None, None)))

    def _unpaged_batch(self) -> hal.Batch:
        """Return the batch of a layer without a cache, whose keys are the step's own tokens."""
        if self._chance(0.5):
            return hal.Batch.from_lengths(None, self.q_lens, self.q_lens, device=self.arena.device)
        starts, most = self.arena.indices([0, *itertools.accumulate(self.q_lens)]), max(self.q_lens)
        bounds: dict[str, Any] = {"max_q_len": most, "max_kv_len": most} if self._chance(0.5) else {}
        return hal.Batch(None, self.arena.indices(self.q_lens), starts, kv_starts=starts, **bounds)

    def _per_head(self, heads: int, wanted: bool) -> torch.Tensor | None:
        dtype = self.rng.choice([self.spec.dtype, FP32])
        return self.arena.view(dtype, heads) if wanted and not self._chance() else None

    def _tree_mask(self, wanted: bool) -> torch.Tensor | None:
        shape = self.tokens, self.spec.speculative_tokens + 1
        return torch.ones(shape, dtype=torch.bool, device=self.arena.device) if wanted and self._chance(0.5) else None

    def _attention(self) -> Iterator[Call]:
        if not isinstance(layer := self.layer, hal.Attention):
            return
        heads, sizes = self._heads(layer.heads), (layer.head_size, layer.value_size or layer.head_size)
        cache, batch = self._kv_cache(layer, sizes), self.batch if layer.paged else self._unpaged_batch()
        if layer.paged:
            yield _call("write_kv", cache, *(self._rows(layer.kv_heads, size) for size in sizes), self._slots())
        decodes = self.decodes and layer.causal and layer.paged
        for window in dict.fromkeys([None, layer.window]):
            ranges = self.arena.indices(torch.tensor([[0, self.context]] * self.tokens))
            yield _call(
                "decode" if decodes else "chunked_prefill",
                self._rows(heads, layer.head_size),
                cache,
                batch,
                scale=layer.scale,
                **({} if decodes else {"causal": layer.causal}),
                window=window,
                softcap=None if self._chance() else layer.softcap,
                alibi_slopes=self._per_head(heads, layer.alibi),
                sinks=self._per_head(heads, layer.sinks),
                key_ranges=ranges if layer.key_ranges and self._chance(0.5) else None,
                tree_mask=self._tree_mask(layer.tree_mask and not (window or layer.alibi)),
                **self._results(heads, sizes[1]),
            )
        yield from self._merge(heads, sizes[1])

    def _mla_cache(self, layer: hal.MLA) -> hal.MLACache:
        dtype, latent, rope = self.spec.cache_dtype_of(layer), layer.latent_size, layer.rope_size
        sizes: dict[str, Any] = {"latent_size": latent, "rope_size": rope}
        if dtype == torch.int8:
            rows = self.arena.plain(dtype, self.pages, self.page_size, latent + latent // 32 + 2 * rope)
            return hal.MLACache.from_packed(rows, **sizes)
        if dtype == FP8 and (layer.fp8_format == "fp8_ds_mla" if layer.fp8_format else self._chance(0.5)):
            rows = self.arena.plain(torch.uint8, self.pages, self.page_size, latent + latent // 32 + 2 * rope)
            return hal.MLACache.from_packed(rows, **sizes)
        scale = self._scale() if dtype == FP8 else None
        if self._chance():
            return hal.MLACache(self._paged(dtype, latent), self._paged(dtype, rope), scale)
        return hal.MLACache.from_packed(self._paged(dtype, latent + rope), scale, **sizes)

    def _mla(self) -> Iterator[Call]:
        if not isinstance(layer := self.layer, hal.MLA):
            return
        latent, rope, heads = layer.latent_size, layer.rope_size, self._heads(layer.heads)
        cache, scale_format = self._mla_cache(layer), self.rng.choice(["ue8m0", "fp32"])
        new = self._rows(latent + rope).split([latent, rope], -1)
        yield _call("write_mla", cache, *new, self._slots(), scale_format=scale_format)

        absorbed = self._rows(heads, latent + rope).split([latent, rope], -1)
        if self._chance(0.5):
            absorbed = self._rows(heads, latent), self._rows(heads, rope)
        sparse = self.spec.indexer and self._chance(0.5)
        is_absorbed = self.decodes or (self.batch.max_q_len is not None and self.tokens <= 512 and self._chance(0.5))
        size = latent if sparse or is_absorbed else layer.value_size
        options = {"scale": layer.scale, **self._results(heads, size)}
        if sparse and self.spec.indexer:
            positions = self.arena.indices(torch.arange(self.spec.indexer.topk).expand(self.tokens, -1))
            yield _call("sparse_mla", *absorbed, cache, positions, self.batch, **options)
        elif is_absorbed:
            tree_mask = self._tree_mask(layer.tree_mask and self.decodes)
            if layer.fp8_q and cache.is_fp8 and cache.tile_scales is None and self._chance(0.5):
                absorbed = self._rows(heads, latent + rope, dtype=cache.dtype).split([latent, rope], -1)
                options["out"] = None
            yield _call("mla_decode", *absorbed, cache, self.batch, tree_mask=tree_mask, **options)
        else:
            weight = self.arena.view(self.spec.dtype, heads * (layer.nope_size + layer.value_size), latent)
            kv_b_proj = _Linear(weight) if self._chance() and not options["batch_invariant"] else weight
            q = self._rows(heads, layer.nope_size + rope)
            yield _call("mla_prefill", q, cache, kv_b_proj, self.batch, **options)
        yield from self._merge(heads, size)

    def _compressed_cache(self, layer: hal.CompressedAttention, page_size: int) -> hal.MLACache:
        dtype, latent, rope = self.spec.cache_dtype_of(layer), layer.latent_size, layer.rope_size
        if dtype != FP8:
            rows = self._paged(dtype, latent + rope, page_size=page_size)
            return hal.MLACache.from_packed(rows, latent_size=latent, rope_size=rope)
        if (latent, rope) == (448, 64):  # vLLM pads each page to a multiple of 576 bytes
            pages = self.arena.plain(torch.uint8, self.pages, math.ceil(page_size * 584 / 576) * 576)
            return hal.MLACache.from_packed(pages[:, : page_size * 584].unflatten(1, (page_size, 584)))
        parts = (FP8, latent), (torch.bfloat16, rope), (torch.uint8, math.ceil(latent / 512) * 8)
        return hal.MLACache(*(self.arena.plain(dtype, self.pages, page_size, size) for dtype, size in parts))

    def _compressed_attention(self) -> Iterator[Call]:
        if not isinstance(layer := self.layer, hal.CompressedAttention):
            return
        sizes, cache = [layer.latent_size, layer.rope_size], self._compressed_cache(layer, self.page_size)
        yield _call("write_mla", cache, *self._rows(sum(sizes)).split(sizes, -1), self._slots())
        entries: tuple[Any, ...] = ()
        if layer.ratio:
            page_size = layer.entry_page_size or self.spec.page_size or self.platform.mla_page_size
            compressed = self._compressed_cache(layer, page_size)
            pooled = self._rows(sum(sizes), dtype=FP32 if cache.is_fp8 and self._chance(0.5) else None)
            yield _call("write_mla", compressed, *pooled.split(sizes, -1), self._slots())
            positions = layer.topk and self.arena.indices(torch.arange(layer.topk).expand(self.tokens, -1))
            entries = compressed, self._with_own_table(page_size, layer.ratio), positions
        q, results = self._rows(layer.heads, sum(sizes)), self._results(layer.heads, sum(sizes))
        options = {"scale": layer.scale, "window": layer.window, "sinks": self._per_head(layer.heads, True)}
        yield _call("compressed_attention", q, cache, self.batch, *entries, **options, **results)

    def _compressor(self) -> Iterator[Call]:
        if not (layers := self.spec.layers_of(hal.Compressor)):
            return
        layer, dtypes = self.rng.choice(layers), [FP32, self.spec.dtype]
        dtype, width = self.rng.choice(dtypes), layer.size * (1 + layer.overlap)
        page_size = layer.page_size or self.spec.page_size or self.platform.page_size
        history = hal.KVCache(*self._paged(dtype, 1, 2 * width, page_size=page_size).chunk(2, -1))
        kv, gates = self._rows(2 * width, dtype=dtype).chunk(2, -1)
        bias = None if self._chance() else self.arena.view(self.rng.choice(dtypes), layer.ratio, width)
        options = {"ratio": layer.ratio, "overlap": layer.overlap, "out": self._out(layer.size, dtype=dtype)}
        yield _call("compress_kv", kv, gates, bias, history, self._with_own_table(page_size, 1), **options)
        yield _call("write_kv", history, kv[:, None], gates[:, None], self._slots())

    def _indexer(self) -> Iterator[Call]:
        if (layer := self.spec.indexer) is None:
            return
        dtype, size, k, rng = self.rng.choice(self.spec.indexer_dtypes), layer.head_size, layer.topk, self.rng
        page_size = layer.page_size or self.spec.page_size or self.platform.mla_page_size
        if dtype == FP8 and self._chance(0.75):
            rows = self.arena.plain(torch.uint8, self.pages, page_size, size + 4)
            cache = hal.IndexerCache.from_packed(rows, head_size=size)
        else:
            keys = self._paged(dtype, size, page_size=page_size)
            cache = hal.IndexerCache(keys, self._paged(FP32, page_size=page_size) if dtype == FP8 else None)
        scale_format = rng.choice(["ue8m0", "fp32"])
        yield _call("write_indexer", cache, self._rows(size), self._slots(), scale_format=scale_format)

        q = self._rows(layer.heads, size, dtype=rng.choice([self.spec.dtype, *self.spec.indexer_dtypes]))
        inputs = q, self._rows(layer.heads, dtype=FP32), cache, self._with_own_table(page_size, layer.ratio)
        order = rng.choice(["any", "index"])
        selection = {"stable": not self._chance(), "order": order}
        if self._chance(0.5):
            out = self._out(k, 2, dtype=FP32) if self.shard else self._out(k, dtype=torch.int32)
            yield _call("indexer_topk", *inputs, k, **selection, return_candidates=self.shard is not None, out=out)
        else:
            yield _call("indexer_scores", *inputs)
            yield from self._topk(k, selection)
        if self.shard:
            shape = rng.choice([(self.spec.dcp, self.tokens, k), (self.tokens, self.spec.dcp * k)])
            candidates = self.arena.view(FP32, *shape, 2).fill_(-1)
            yield _call("merge_topk", candidates, k, order=order, out=self._out(k, dtype=torch.int32))

    def _topk(self, k: int, selection: dict[str, Any]) -> Iterator[Call]:
        columns, indices = self._local(self.context), self.arena.indices
        scores, next_n = self._rows(columns, dtype=FP32), self.q_lens[0] if self.decodes else 1
        ends = [self.rng.randint(1, columns) for _ in range(self.tokens // next_n)]
        starts = indices([0] * self.tokens) if self._chance() else None
        max_len = self.rng.choice([None, max(ends)])
        windows = {"ends": indices(ends), "starts": starts, "next_n": next_n, "max_len": max_len}
        yield _call("topk", scores, k, **windows, **selection, out=self._out(k, dtype=torch.int32))
        if self.shard:
            yield _call("pack_topk", scores, self._rows(k, dtype=torch.int32), self.shard, starts=starts)

    def _conv(self) -> Iterator[Call]:
        if (layer := self.spec.conv) is None:
            return
        arena, channels, dtypes = self.arena, layer.channels, [self.spec.dtype, FP32]
        weight = arena.view(self.rng.choice(dtypes), channels, *[1] * self._chance(0.5), layer.width)
        bias = arena.view(weight.dtype, channels) if self._chance() else None
        state = arena.pool(
            self.rng.choice(dtypes), STATE_SLOTS, layer.width - 1 + self.spec.speculative_tokens, channels
        )
        options = {"activation": None if self._chance() else "silu", "out": self._out(channels)}
        indices = self._decode_indices(STATE_SLOTS, False) if self.decodes else self._prompt_indices(STATE_SLOTS)
        op = "recurrent_conv" if self.decodes else "chunked_conv"
        yield _call(op, self._rows(channels), weight, bias, state, **indices, **options)

    def _kda(self) -> Iterator[Call]:
        if (layer := self.spec.kda) is None:
            return
        rng, arena, heads, size = self.rng, self.arena, layer.heads, layer.head_size
        shapes = [(layer.key_heads or heads, size)] * 2 + [(heads, layer.value_size or size)]
        qkv = [self._rows(*shape) for shape in shapes]
        if self._chance(0.5):  # columns of the convolution's output
            widths = list(map(math.prod, shapes))
            qkv = [x.unflatten(1, s) for x, s in zip(self._rows(sum(widths)).split(widths, 1), shapes, strict=True)]
        gates = (heads,) if layer.head_gate else (heads, size)
        gate = self._rows(*gates, dtype=rng.choice([self.spec.dtype, FP32]))
        beta = self._rows(heads, dtype=rng.choice([self.spec.dtype, FP32]))
        tensors = [tensor[None] for tensor in (*qkv, gate, beta)] if self._chance() else [*qkv, gate, beta]
        pool = min(STATE_SLOTS, 3 * len(self.q_lens) + 1)
        yield _call(
            "recurrent_kda" if self.decodes else "chunked_kda",
            *tensors,
            arena.view(FP32, heads),
            None if self._chance() else arena.view(FP32, math.prod(gates)),
            None if self._chance() else layer.lower_bound,
            arena.pool(self.spec.state_dtype, pool, *shapes[2], size),
            **self._decode_indices(pool, True) if self.decodes else self._prompt_indices(pool),
        )

    def _state_slots(self, pool: int, columns: int) -> torch.Tensor:
        """Return distinct slots for each sequence, or null ones where the pool has run out."""
        slots = torch.arange(1, len(self.q_lens) * columns + 1).view(-1, columns)
        return slots.masked_fill(slots >= pool, 0)

    def _decode_indices(self, pool: int, has_slot_per_token: bool) -> dict[str, Any]:
        rng, indices = self.rng, self.arena.indices
        steps = rng.randint(self.q_lens[0], self.spec.speculative_tokens + 1)
        lengths = [rng.randint(1, most) for most in self.q_lens]  # the rest of the tokens are padding
        is_ragged, has_counts = self.tokens > len(lengths) or self._chance(), steps > 1 or self._chance()
        return {
            "cu_seqlens": indices([0, *itertools.accumulate(lengths)]) if is_ragged else None,
            "state_indices": indices(self._state_slots(pool, steps if has_slot_per_token else 1).squeeze(1)),
            "num_accepted_tokens": indices([rng.randint(1, steps) for _ in lengths]) if has_counts else None,
        }

    def _prompt_indices(self, pool: int) -> dict[str, Any]:
        indices, slots = self.arena.indices, self._state_slots(pool, self.rng.randint(1, 3))
        named = {
            "cu_seqlens": indices([0, *itertools.accumulate(self.q_lens)]),
            "state_indices": indices(slots[:, 0]),
            "initial_indices": None if self._chance() else indices(slots[:, 0]),
        }
        if slots.shape[1] > 1:
            offsets = torch.tensor(
                [[self.rng.randint(0, most) for _ in range(1, slots.shape[1])] for most in self.q_lens]
            )
            named["checkpoint_offsets"] = indices(offsets.squeeze(1))
            named["checkpoint_indices"] = indices(slots[:, 1:].squeeze(1))
        return named

    def _attn_res(self) -> Iterator[Call]:
        if (layer := self.spec.attn_res) is None:
            return
        size, depth, rng = self.spec.hidden_size, self.spec.layers, self.rng
        blocks = self._rows(layer.blocks, size)
        n = rng.randrange(0, depth, layer.block_size) if self._chance() else rng.randrange(depth)
        saved, writes = math.ceil(n / layer.block_size), n % layer.block_size == 0
        before_attention = n > 0, saved, saved if writes else -1, True
        before_mlp = not writes, saved + writes, -1, True
        after_all = True, layer.blocks, -1, False
        for has_delta, num_blocks, write, has_norm in [before_attention, before_mlp, *[after_all] * self._chance()]:
            norm, qk, output_norm = (self.arena.view(self.spec.dtype, size) for _ in range(3))
            tensors = self._rows(size), self._rows(size) if has_delta else None, blocks, norm, qk
            scalars = num_blocks, write, layer.eps, layer.eps
            options = {"out": self._out(size), "batch_invariant": self._chance(0.1)}
            yield _call("attn_res", *tensors, output_norm if has_norm else None, *scalars, **options)


class _Linear:
    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        self.out_features, self.in_features = weight.shape

    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        return latents @ self._weight.T
