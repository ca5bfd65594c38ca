"""A small call of every operation, as an engine makes it: on caches that are views of one buffer."""

import copy
import itertools
import types

import pytest
import torch

import hal
import hal_reference
from hal.ops import OPERATIONS

FP8 = torch.float8_e4m3fn
PAGES, PAGE_SIZE, WIDTH = 41, 16, 7
HEADS, HEAD_SIZE, LATENT, ROPE = 4, 32, 128, 24


class Step:
    """The arguments of one step, with those lengths. No two sizes are equal by chance, which torch would rely on."""

    def __init__(self, kv_lens=(19, 37, 5, 60, 12), q_lens=(2, 5, 3, 1, 2), device="cpu"):
        self.device, self.generator = device, torch.Generator().manual_seed(sum(kv_lens))
        self.count, self.tokens, self.kv_lens, self.q_lens = len(kv_lens), sum(q_lens), kv_lens, q_lens
        pages = torch.randperm(PAGES, generator=self.generator)[: self.count * WIDTH]
        self.table = pages.view(self.count, WIDTH).int().to(device)
        self.batch = hal.Batch.from_lengths(self.table, kv_lens, q_lens, max_kv_len=max(kv_lens) + 50)
        self.decodes = hal.Batch.from_lengths(self.table, kv_lens)
        new = [(b, p) for b, (n, q) in enumerate(zip(kv_lens, q_lens, strict=True)) for p in range(n - q, n)]
        self.slots = self.ints([pages[b * WIDTH + p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for b, p in new])

    def random(self, *shape, dtype=torch.bfloat16):
        return torch.randn(*shape, generator=self.generator).to(dtype).to(self.device)

    def ints(self, values):
        return torch.tensor(values, device=self.device)

    def kv_cache(self):
        return hal.KVCache(*self.random(PAGES, 2, PAGE_SIZE, 2, HEAD_SIZE).unbind(1))

    def mla_cache(self):
        packed = torch.zeros(PAGES, PAGE_SIZE, LATENT + LATENT // 32 + 2 * ROPE, dtype=torch.uint8, device=self.device)
        return self._filled(hal.MLACache.from_packed(packed, latent_size=LATENT, rope_size=ROPE))

    def indexer_cache(self):
        packed = torch.zeros(PAGES, PAGE_SIZE, 132, dtype=torch.uint8, device=self.device)
        return self._filled(hal.IndexerCache.from_packed(packed))

    def _filled(self, cache):
        for name, part in cache.stored().items():
            values = self.random(*part.shape, dtype=torch.float32)
            part.copy_(values.abs() + 0.1 if name == "scales" else values)
        return cache

    def topk(self):
        scores, ends = self.random(self.count, 90 + self.tokens), self.ints(self.kv_lens)
        return {"scores": scores, "k": 8, "ends": ends, "order": "index", "max_len": max(self.kv_lens)}

    def pack_topk(self):
        indices = self.ints([[9, 3, -1, 0, 50, 7, 8, 1]] * self.tokens)
        return {"scores": self.random(self.tokens, 90), "indices": indices, "shard": hal.Shard(2, 3, 4)}

    def merge_topk(self):
        scores = self.random(self.tokens, 20, dtype=torch.float32)
        positions = torch.arange(20.0, device=self.device).expand_as(scores)
        return {"candidates": torch.stack([scores, positions], -1), "k": 8, "order": "index"}

    def chunked_prefill(self):
        options = {"window": 20, "softcap": 30.0, "sinks": self.random(HEADS), "return_lse": True}
        options["key_ranges"] = self.ints([[2 + row % 3, 50] for row in range(self.tokens)])
        return {
            "q": self.random(self.tokens, HEADS, HEAD_SIZE),
            "cache": self.kv_cache(),
            "batch": self.batch,
        } | options

    def decode(self):
        q = self.random(self.count, HEADS, HEAD_SIZE)
        return {"q": q, "cache": self.kv_cache(), "batch": self.decodes, "out": torch.zeros_like(q)}

    def find_prefixes(self):
        table = self.table.clone()
        table[1:, :2] = table[0, :2]
        return {"batch": hal.Batch.from_lengths(table, self.kv_lens), "page_size": PAGE_SIZE}

    def merge_attention(self):
        outs = [self.random(self.tokens, HEADS, HEAD_SIZE) for _ in range(2)]
        lses = [self.random(self.tokens, HEADS, dtype=torch.float32) for _ in range(2)]
        return {"outs": outs, "lses": lses}

    def mla_prefill(self):
        q, weight = self.random(self.tokens, HEADS, HEAD_SIZE + ROPE), self.random(HEADS * 2 * HEAD_SIZE, LATENT) / 8
        return {"q": q, "cache": self.mla_cache(), "kv_b_proj": weight, "batch": self.batch, "scale": 0.1}

    def _absorbed(self, tokens):
        q_latent, q_rope = self.random(tokens, HEADS, LATENT + ROPE).split([LATENT, ROPE], -1)
        return {"q_latent": q_latent, "q_rope": q_rope, "cache": self.mla_cache(), "scale": 0.1}

    def mla_decode(self):
        tree_mask = self.random(self.count, 3) > 0
        return self._absorbed(self.count) | {"batch": self.decodes, "tree_mask": tree_mask, "return_lse": True}

    def sparse_mla(self):
        positions = self.ints([[4, -1, 0, 2, 18, 36, 1, 3]] * self.tokens)
        return self._absorbed(self.tokens) | {"positions": positions, "batch": self.batch}

    def _v4_cache(self, page_size):
        packed = torch.zeros(PAGES, page_size, 584, dtype=torch.uint8, device=self.device)
        cache = self._filled(hal.MLACache.from_packed(packed))
        cache.scales.add_(125)
        return cache

    def compressed_attention(self):
        entries = hal.Batch.from_lengths(self.table.flip(0), self.kv_lens, self.q_lens, ratio=4)
        return {
            "q": self.random(self.tokens, HEADS, 512),
            "cache": self._v4_cache(PAGE_SIZE),
            "batch": self.batch,
            "compressed": self._v4_cache(20),
            "compressed_batch": entries,
            "positions": self.ints([[4, -1, 0, 2, 8, 13, 1, 3]] * self.tokens),
        } | {"scale": 0.03, "window": 10, "sinks": self.random(HEADS)}

    def compress_kv(self):
        kv, gates = self.random(self.tokens, 2 * 48).chunk(2, 1)
        history = hal.KVCache(*self.random(PAGES, PAGE_SIZE, 1, 2 * 48).chunk(2, -1))
        options = {"ratio": 2, "overlap": True}
        return {"kv": kv, "gates": gates, "bias": self.random(2, 48), "history": history, "batch": self.batch} | options

    def indexer_scores(self):
        q, weights = self.random(self.tokens, HEADS, 128, dtype=FP8), self.random(self.tokens, HEADS).float()
        return {"q": q, "weights": weights, "cache": self.indexer_cache(), "batch": self.batch}

    def indexer_topk(self):
        return self.indexer_scores() | {"k": 8, "order": "index"}

    def write_kv(self):
        k, v = (self.random(self.tokens, 2, HEAD_SIZE) for _ in range(2))
        return {"cache": self.kv_cache(), "k": k, "v": v, "slots": self.slots}

    def write_mla(self):
        latent, rope = self.random(self.tokens, LATENT), self.random(self.tokens, ROPE)
        return {"cache": self.mla_cache(), "latent": latent, "rope": rope, "slots": self.slots}

    def write_indexer(self):
        return {"cache": self.indexer_cache(), "keys": self.random(self.tokens, 128), "slots": self.slots}

    def attn_res(self):
        rows = {name: self.random(self.tokens, 64) for name in ("prefix", "delta")}
        weights = {name: self.random(64) for name in ("norm_weight", "qk_weight", "output_norm_weight")}
        scalars = {"num_blocks": 2, "block_write_idx": 2, "eps": 1e-5, "output_norm_eps": 1e-6}
        return {**rows, "blocks": self.random(self.tokens, 8, 64), **weights, **scalars}

    def recurrent_kda(self):
        rows = {name: self.random(self.tokens, HEADS, HEAD_SIZE) for name in ("q", "k", "v", "raw_g")}
        gate = {"raw_beta": self.random(self.tokens, HEADS), "A_log": self.random(HEADS), "lower_bound": -5.0}
        slots = (torch.randperm(70, generator=self.generator)[: self.count * 9] + 1).view(self.count, 9)
        return rows | gate | {
            "dt_bias": self.random(HEADS * HEAD_SIZE),
            "state": self.random(71, HEADS, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32),
            "cu_seqlens": self.ints([0, *itertools.accumulate(self.q_lens)]),
            "state_indices": slots.to(self.device),
            "num_accepted_tokens": self.ints([2] * self.count),
        }  # fmt: skip

    def _prompts(self):
        slots = (torch.randperm(70, generator=self.generator)[: self.count * 4] + 1).view(self.count, 4).to(self.device)
        return {
            "cu_seqlens": self.ints([0, *itertools.accumulate(self.q_lens)]),
            "state_indices": slots[:, 0].clone(),
            "initial_indices": slots[:, 1].clone(),
            "checkpoint_offsets": self.ints([[2, 1]] * self.count),
            "checkpoint_indices": slots[:, 2:].clone(),
        }

    def chunked_kda(self):
        shared = {name: value for name, value in self.recurrent_kda().items() if name != "num_accepted_tokens"}
        grouped = {name: self.random(self.tokens, 2, HEAD_SIZE) for name in "qk"}
        gate = {"raw_g": self.random(self.tokens, HEADS), "dt_bias": self.random(HEADS), "lower_bound": None}
        return shared | grouped | gate | self._prompts()

    def _convolved(self):
        parameters = {"weight": self.random(48, 1, 4), "bias": self.random(48)}
        return {"x": self.random(self.tokens, 48), **parameters, "state": self.random(71, 11, 48)}

    def chunked_conv(self):
        return self._convolved() | self._prompts()

    def recurrent_conv(self):
        slots = {name: self._prompts()[name] for name in ("cu_seqlens", "state_indices")}
        return self._convolved() | slots | {"num_accepted_tokens": self.ints([2] * self.count), "activation": None}


def outcome(function, op, arguments):
    """All that a call gives or may change, on a copy of its arguments, and without the cells that are unspecified."""
    arguments = copy.deepcopy(arguments)
    result = function(**arguments)
    if op == "indexer_scores":
        result = result[:, :2]
    cache = arguments["cache"].stored() if "cache" in arguments else {}
    changed = [arguments[name] for name in ("out", "prefix", "blocks", "state") if name in arguments]
    return result, changed, [part.float() for part in cache.values()]


@pytest.fixture(params=OPERATIONS)
def op(request):
    return request.param


@pytest.fixture(name="Step")
def step_class():
    return Step


@pytest.fixture(name="outcome")
def outcome_function():
    return outcome


@pytest.fixture
def twin():
    """Makes the plugin of a backend `twin`, whose kernel for `op` runs the reference and then `fault(call)`."""

    def plugin(op, fault):
        def function(call):
            getattr(hal_reference, op)(call)
            with torch.inference_mode():
                fault(call)

        module = types.ModuleType("hal_twin")
        module.hal_backend = hal.hookimpl(lambda: hal.Platform(name="twin", device_type="cpu", preference=0))
        module.kernel = hal.kernel(op, backend="twin", name="mine", options=OPERATIONS[op].options)(function)
        return module

    return plugin


@pytest.fixture
def compare(twin, tmp_path):
    """Compares such a kernel with the reference on some arguments. Returns the mismatch, if there is one."""

    def run(op, arguments, fault):
        backend = hal.Registry({"twin": twin(op, fault)}).get_backend("twin", strict=True)
        try:
            with hal.checked(compare=True, directory=tmp_path):
                getattr(backend, op)(**arguments)
        except hal.Mismatch as mismatch:
            return mismatch
        assert not list(tmp_path.glob("*.zip"))
        return None

    return run
