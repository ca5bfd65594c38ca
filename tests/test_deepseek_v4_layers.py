"""transformers' three kinds of DeepSeek-V4 layer, rebuilt from our calls and served as an engine would serve them."""

import pytest
import torch

import hal

transformers = pytest.importorskip("transformers")
modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

BACKEND = hal.get_backend("reference")
KINDS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
HIDDEN, SIZE, ROPE, WINDOW, DRAFTS = 32, 32, 8, 6, 2
LENGTHS = [270, 140]
PAGE_SIZE, COLUMNS = 2, 140

# For each step and sequence: its new tokens, and how many of those are accepted. Rejected ones are drafts with other
# values, and some of them complete an entry: those at the positions 11, 127 and 255.
STEPS = [
    [(3, 3), (4, 4)],
    [(6, 6), (122, 122)],
    [(3, 1), (3, 1)],
    [(1, 1), (1, 1)],
    [(242, 242), (3, 2)],
    [(3, 2), (0, 0)],
    [(3, 3), (3, 3)],
    [(12, 12), (7, 7)],
]


def table(pages):
    """Return a table in which each of the two sequences has that many pages of its own, used as a ring."""
    return (torch.arange(2)[:, None] * pages + torch.arange(COLUMNS) % pages).int()


class Step:
    def __init__(self, done, counts):
        self.kv_lens, self.q_lens = [before + new for before, new in zip(done, counts, strict=True)], counts
        self.sequences = torch.repeat_interleave(torch.tensor(counts))
        self.positions = torch.cat([torch.arange(*span) for span in zip(done, self.kv_lens, strict=True)])

    def batch(self, pages, ratio=1):
        return hal.Batch.from_lengths(pages, self.kv_lens, self.q_lens, ratio=ratio)

    def slots(self, pages, keys, wanted):
        return (pages[self.sequences, keys // PAGE_SIZE] * PAGE_SIZE + keys % PAGE_SIZE).masked_fill(~wanted, -1)


def rotated(rows, rotary, positions, kind, sign=1):
    cos, sin = rotary(rows, position_ids=positions[None], layer_type=kind)
    return modeling.apply_rotary_pos_emb(rows[None], cos, sign * sin, unsqueeze_dim=2)[0]


class Compressor:
    """Makes entries, and keeps its history in the smallest ring that the contract allows."""

    def __init__(self, module):
        self.module, (self.ratio, width) = module, module.position_bias.shape
        self.overlap = width > module.head_dim
        pages = -(-((1 + self.overlap) * self.ratio + DRAFTS) // PAGE_SIZE)
        self.ring, self.ring_size = table(pages), pages * PAGE_SIZE
        self.history = hal.KVCache(*torch.full((2, 2 * pages, PAGE_SIZE, 1, width), torch.nan))

    def __call__(self, x, step):
        """Return the step's entries, and their slots."""
        module, positions = self.module, step.positions
        kv, gates, options = module.kv_proj(x), module.gate_proj(x), {"ratio": self.ratio, "overlap": self.overlap}
        pooled = BACKEND.compress_kv(kv, gates, module.position_bias, self.history, step.batch(self.ring), **options)
        fits = positions >= torch.tensor(step.kv_lens)[step.sequences] - self.ring_size
        BACKEND.write_kv(self.history, kv[:, None], gates[:, None], step.slots(self.ring, positions, fits))
        entries = rotated(module.kv_norm(pooled)[:, None], module.rotary_emb, positions + 1 - self.ratio, "compress")
        return entries[:, 0], step.slots(table(COLUMNS), positions // self.ratio, (positions + 1) % self.ratio == 0)


class Layer:
    def __init__(self, module, rotary):
        self.module, self.rotary, self.table = module, rotary, table(COLUMNS)
        self.cache, self.compressed = (
            hal.MLACache.from_packed(rows, latent_size=SIZE - ROPE, rope_size=ROPE)
            for rows in torch.full((2, 2 * COLUMNS, PAGE_SIZE, SIZE), torch.nan)
        )
        self.compressor = module.compressor and Compressor(module.compressor)
        self.indexer = module.compressor and module.compressor.indexer
        if self.indexer:
            self.index = hal.IndexerCache(torch.full((2 * COLUMNS, PAGE_SIZE, self.indexer.head_dim), torch.nan))
            self.index_compressor = Compressor(self.indexer)

    def __call__(self, x, step):
        module, rope = self.module, (self.rotary, step.positions, self.module.rope_layer_type)
        low_rank = module.q_a_norm(module.q_a_proj(x))
        q = rotated(module.q_b_norm(module.q_b_proj(low_rank).unflatten(1, (-1, SIZE))), *rope)
        rows = rotated(module.kv_norm(module.kv_proj(x))[:, None], *rope)[:, 0]
        slots = step.slots(self.table, step.positions, step.positions >= 0)
        BACKEND.write_mla(self.cache, *rows.split(SIZE - ROPE, 1), slots)
        options = {"scale": module.scaling, "window": WINDOW, "sinks": module.sinks}
        entries = self.entries(x, low_rank, step) if self.compressor else ()
        out = BACKEND.compressed_attention(q, self.cache, step.batch(self.table), *entries, **options)
        groups = rotated(out, *rope, sign=-1).reshape(len(x), module.config.o_groups, -1)
        return module.o_b_proj(module.o_a_proj(groups).flatten(1))

    def entries(self, x, low_rank, step):
        rows, slots = self.compressor(x, step)
        BACKEND.write_mla(self.compressed, *rows.split(SIZE - ROPE, 1), slots)
        batch, indexer = step.batch(self.table, self.compressor.ratio), self.indexer
        if not indexer:
            return self.compressed, batch
        BACKEND.write_indexer(self.index, *self.index_compressor(x, step))
        q = indexer.q_b_proj(low_rank).unflatten(1, (indexer.num_heads, -1))
        q = rotated(q, indexer.rotary_emb, step.positions, "compress")
        weights = indexer.scorer.weights_proj(x) * indexer.scorer.weights_scaling * indexer.scorer.softmax_scale
        return self.compressed, batch, BACKEND.indexer_topk(q, weights, self.index, batch, indexer.index_topk)


def whole_sequence(model, x):
    """Return what the model's first attention layer gives for `x`, with the masks that the model itself builds."""
    layer, results = model.layers[0].self_attn, []

    def given_x(_, args, kwargs):
        return ((x[None], *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x[None]})

    with (
        layer.register_forward_pre_hook(given_x, with_kwargs=True),
        layer.register_forward_hook(lambda *call: results.append(call[2][0][0])),
    ):
        model(torch.zeros(1, len(x), dtype=torch.long), use_cache=False)
    return results[0]


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_layer_through_chunks_decodes_and_rejected_drafts(kind):
    torch.manual_seed(0)
    attention = {"num_attention_heads": 4, "head_dim": SIZE, "qk_rope_head_dim": ROPE, "sliding_window": WINDOW}
    # With 32 heads, no two scores tie at 0, where transformers would choose otherwise than a stable top-k.
    indexer = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 5}
    rest = {"q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16, "vocab_size": 4, "moe_intermediate_size": 8}
    rest |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "attn_implementation": "eager"}
    config = transformers.DeepseekV4Config(
        hidden_size=HIDDEN, num_hidden_layers=1, layer_types=[kind], **attention, **indexer, **rest
    )
    model = modeling.DeepseekV4Model(config).eval()
    for parameter in model.layers[0].self_attn.parameters():
        parameter.normal_(std=0.25 if parameter.ndim > 1 else 1)
    prompts = [torch.randn(length, HIDDEN) for length in LENGTHS]
    expected = [whole_sequence(model, x) for x in prompts]

    layer, done = Layer(model.layers[0].self_attn, model.rotary_emb), [0, 0]
    for sizes in STEPS:
        counts = [new for new, _ in sizes]
        tokens = [
            torch.cat([x[first : first + accepted], torch.randn(new - accepted, HIDDEN)])
            for x, first, (new, accepted) in zip(prompts, done, sizes, strict=True)
        ]
        with hal.checked():
            results = layer(torch.cat(tokens), Step(done, counts)).split(counts)
        for b, (_, accepted) in enumerate(sizes):
            wanted = expected[b][done[b] : done[b] + accepted]
            torch.testing.assert_close(results[b][:accepted], wanted, rtol=1e-4, atol=1e-4)
            done[b] += accepted
    assert done == LENGTHS
