"""Makes a model of transformers round its keys and values as an FP8 cache does."""

import inspect

import torch

TOLERANCE = 0.05  # of a log-probability: a value on the boundary between two FP8 numbers may go to either
MLA_SCALE = 0.03


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def change_keys_and_values(monkeypatch, model, change):
    source = inspect.getmodule(model)
    attend = source.eager_attention_forward

    def attention(module, q, k, v, *arguments, **options):
        return attend(module, q, *change(k, v), *arguments, **options)

    monkeypatch.setattr(source, "eager_attention_forward", attention)


def by_tile(latent):
    """Round with a scale for each 128 channels, which is a power of two."""
    tiles = latent.unflatten(-1, (-1, 128))
    return rounded(tiles, (tiles.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-4).log2().ceil().exp2()).flatten(-2)


def v4_scales(x):
    """Return a power of two for each row. Unlike `by_tile`, DeepSeek-V4 clamps before it divides."""
    return (x.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()


def round_v4(monkeypatch, model):
    """Round DeepSeek-V4's window, its entries, and its indexer's queries and keys."""

    def by_row(x):
        return rounded(x, v4_scales(x))

    def attention(module, q, rows, _, *arguments, **options):
        tokens = q.shape[2]  # vLLM's kernel rounds these rows to bf16 first, and the entries follow them
        latent, rope = torch.cat([rows[:, :, :tokens].bfloat16().float(), rows[:, :, tokens:]], 2).split(448, -1)
        rows = torch.cat([by_row(latent.unflatten(-1, (-1, 64))).flatten(-2), rope.bfloat16().float()], -1)
        return attend(module, q, rows, rows, *arguments, **options)

    source = inspect.getmodule(model)
    attend, score = source.eager_attention_forward, source.DeepseekV4IndexerScorer.forward
    monkeypatch.setattr(source, "eager_attention_forward", attention)
    monkeypatch.setattr(
        source.DeepseekV4IndexerScorer, "forward", lambda self, q, keys, x: score(self, by_row(q), by_row(keys), x)
    )


def set_mla_scales(layers):
    for layer in layers:
        layer._k_scale.fill_(MLA_SCALE)
        layer._k_scale_float = MLA_SCALE


def round_latents(monkeypatch, model, cache_dtype):
    def round_latent(module, arguments, latent):
        return rounded(latent, MLA_SCALE) if cache_dtype == "fp8" else by_tile(latent)

    def round_rope(k, v):
        nope, rope = k.split([model.config.qk_nope_head_dim, model.config.qk_rope_head_dim], -1)
        return torch.cat([nope, rounded(rope, MLA_SCALE) if cache_dtype == "fp8" else rope.bfloat16().float()], -1), v

    for name, module in model.named_modules():
        if name.endswith("kv_a_layernorm"):
            module.register_forward_hook(round_latent)
    change_keys_and_values(monkeypatch, model, round_rope)
