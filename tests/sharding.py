"""Random sequences as one device or one rank holds them, and the calls that the tests of sharding make on them."""

import math
from typing import NamedTuple

import torch

import hal

PAGE = 16
LATENT, ROPE, NOPE, HEAD = 512, 64, 128, 128
DRAFTS = 3  # queries per sequence in a decode

ATTENTION = ["chunked_prefill", "decode", "mla_prefill", "mla_decode", "sparse_mla"]


class Problem(NamedTuple):
    kv_lens: tuple[int, ...]
    chunks: tuple[int, ...]  # queries per sequence in a prefill
    k: int
    heads: int
    index_heads: int
    dtype: torch.dtype
    fp8: bool = False  # the latents and the indexer's keys


def held(shard, length):
    """The positions that lie on a rank, in its order. This owes nothing to the methods of `hal.Shard`."""
    return [p for p in range(length) if shard is None or p // shard.interleave % shard.world_size == shard.rank]


class Share:
    """A shard's caches and batches, or with None those of one device. The queries are the same for all shards."""

    def __init__(self, backend, problem, shard=None):
        self.problem, self.device = problem, backend.device
        self.generator = torch.Generator().manual_seed(0)

        pages = math.ceil(max(problem.kv_lens) / PAGE)
        table = torch.randperm(len(problem.kv_lens) * pages, generator=self.generator).view(-1, pages)
        slots = []
        for row, length in zip(table.tolist(), problem.kv_lens, strict=True):
            local = {p: row[i // PAGE] * PAGE + i % PAGE for i, p in enumerate(held(shard, length))}
            slots += [local.get(p, -1) for p in range(length)]
        self.fill_caches(backend, table.numel() * PAGE, torch.tensor(slots, device=self.device))

        table = table.int().to(self.device)
        self.prefills = hal.Batch.from_lengths(table, problem.kv_lens, problem.chunks, shard=shard)
        self.decodes = hal.Batch.from_lengths(table, problem.kv_lens, shard=shard)
        self.calls = self.draw_calls()

    def uniform(self, *shape, bound=1.0):
        return ((torch.rand(shape, generator=self.generator) * 2 - 1) * bound).to(self.device, self.problem.dtype)

    def fill_caches(self, backend, cells, slots):
        tokens, dtype = len(slots), self.problem.dtype
        stored = torch.float8_e4m3fn if self.problem.fp8 else dtype
        self.kv = backend.new_kv_cache(cells, 1, HEAD, dtype=dtype, page_size=PAGE)
        self.mla = backend.new_mla_cache(cells, LATENT, ROPE, dtype=stored, page_size=PAGE)
        self.index = backend.new_indexer_cache(cells, HEAD, dtype=stored, page_size=PAGE)
        for unused in (self.kv.k, self.kv.v, self.mla.rope):
            unused.fill_(math.nan)
        backend.write_kv(self.kv, self.uniform(tokens, 1, HEAD), self.uniform(tokens, 1, HEAD), slots)
        backend.write_mla(self.mla, self.uniform(tokens, LATENT), self.uniform(tokens, ROPE), slots)
        # So few different keys that the cut falls among equal scores, which lie on several ranks.
        choice = torch.randint(23, (tokens,), generator=self.generator).to(self.device)
        backend.write_indexer(self.index, self.uniform(23, HEAD)[choice], slots)

    def draw_calls(self):
        """Each operation's arguments and options. Logits deviate by about 3, so that single keys matter."""
        problem, heads = self.problem, self.problem.heads
        many, few = sum(problem.chunks) + 1, DRAFTS * len(problem.kv_lens)  # one row of padding

        def q(tokens, size):
            return self.uniform(tokens, heads, size, bound=9.0)

        # Some of these are negative, and some lie past their sequence.
        positions = torch.randint(-9, max(problem.kv_lens), (many, problem.k), generator=self.generator)
        positions[:, 0] = 0
        positions = positions.int().to(self.device)
        kv_b_proj = self.uniform(heads * (NOPE + HEAD), LATENT, bound=(3 / LATENT) ** 0.5)
        expanded, absorbed = {"scale": (NOPE + ROPE) ** -0.5}, {"scale": (LATENT + ROPE) ** -0.5}
        sinks = {"sinks": self.uniform(heads).float() + 6}
        index_q, weights = self.uniform(many, problem.index_heads, HEAD), self.uniform(many, problem.index_heads)
        return {
            "chunked_prefill": ((q(many, HEAD), self.kv, self.prefills), {"window": 100, **sinks}),
            "decode": ((q(few, HEAD), self.kv, self.decodes), sinks),
            "mla_prefill": ((q(many, NOPE + ROPE), self.mla, kv_b_proj, self.prefills), expanded),
            "mla_decode": ((q(few, LATENT), q(few, ROPE), self.mla, self.decodes), absorbed),
            "sparse_mla": ((q(many, LATENT), q(many, ROPE), self.mla, positions, self.prefills), absorbed | sinks),
            "indexer_topk": ((index_q, weights.float(), self.index, self.prefills, problem.k), {"order": "index"}),
            "indexer_topk of drafts": (
                (index_q[:few], weights[:few].float(), self.index, self.decodes, problem.k),
                {"order": "index"},
            ),
        }

    def call(self, target, name, **changes):
        """On a backend or a `ContextParallel`, which take the same arguments."""
        arguments, options = self.calls[name]
        return getattr(target, name.split()[0])(*arguments, **options | changes)


def assert_same_attention(result, expected):
    """Pairs of an output and its LSE, from differently cut keys.

    Values lie within about 1. In 16 bits, each side rounds its weights, its parts and its result by half an epsilon.
    """
    (out, lse), (expected_out, expected_lse) = result, expected
    step = 1e-5 if out.dtype == torch.float32 else torch.finfo(out.dtype).eps
    torch.testing.assert_close(out, expected_out, atol=3 * step, rtol=step)
    torch.testing.assert_close(lse, expected_lse, atol=3 * step, rtol=0)
