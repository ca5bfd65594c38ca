"""transformers' Qwen3.5 and Kimi-Linear layers, rebuilt from our calls and served as an engine would serve them."""

import itertools

import pytest
import torch

import hal

transformers = pytest.importorskip("transformers")

HIDDEN, SIZE, STEPS = 48, 16, 3  # STEPS is the most tokens of a decode: one, and two drafts


class Qwen:
    def __init__(self):
        modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        sizes = {"linear_key_head_dim": SIZE, "linear_value_head_dim": 24}
        self.config = transformers.Qwen3_5TextConfig(hidden_size=HIDDEN, **heads, **sizes)
        self.layer = self.gate = modeling.Qwen3_5GatedDeltaNet(self.config, 0)

    def project(self, x):
        return self.layer.in_proj_qkv(x), self.layer.in_proj_a(x), self.layer.in_proj_b(x)

    def finish(self, x, mixed):
        return self.layer.out_proj(self.layer.norm(mixed, self.layer.in_proj_z(x).view_as(mixed)).flatten(1))


class Kimi:
    def __init__(self):
        modeling = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
        self.config = transformers.KimiLinearConfig(hidden_size=HIDDEN, linear_num_heads=3, linear_head_dim=SIZE)
        self.layer = modeling.KimiLinearDeltaAttention(self.config, 0)
        self.gate = self.layer.forget_gate

    def project(self, x):
        layer, raw_g = self.layer, self.gate.f_b_proj(self.gate.f_a_proj(x))
        qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 1)
        return qkv, raw_g.unflatten(1, (-1, SIZE)), layer.b_proj(x)

    def finish(self, x, mixed):
        gate = self.layer.g_b_proj(self.layer.g_a_proj(x)).view_as(mixed)
        return self.layer.o_proj(self.layer.o_norm(mixed, gate).flatten(1))


class Engine:
    """One layer and its two pools of states, whose sizes come from `ModelSpec`. They start as dirty memory."""

    def __init__(self, model):
        self.model, self.backend = model, hal.get_backend()
        spec = hal.ModelSpec.from_config(model.config, max_context=256)
        kda, conv, device = spec.kda, spec.conv, self.backend.device
        self.shapes = [(kda.key_heads or kda.heads, kda.head_size)] * 2 + [(kda.heads, kda.value_size or kda.head_size)]
        self.states = torch.full((12, *self.shapes[2], kda.head_size), torch.nan, device=device)
        self.windows = torch.full((12, conv.width - 2 + STEPS, conv.channels), torch.nan, device=device)

    def prefill(self, pieces, slots, initial, **checkpoints):
        indices = {"state_indices": slots, "initial_indices": initial, **checkpoints}
        return self._step(self.backend.chunked_conv, self.backend.chunked_kda, pieces, indices, indices)

    def decode(self, pieces, slots, accepted):
        of_delta = {"state_indices": slots, "num_accepted_tokens": accepted}
        of_conv = of_delta | {"state_indices": [row[0] for row in slots]}
        return self._step(self.backend.recurrent_conv, self.backend.recurrent_kda, pieces, of_conv, of_delta)

    def _step(self, convolve, mix, pieces, *indices):
        model, device, x, lengths = self.model, self.backend.device, torch.cat(pieces), list(map(len, pieces))
        starts = {"cu_seqlens": [0, *itertools.accumulate(lengths)]}
        of_conv, of_delta = ({n: torch.tensor(v, device=device) for n, v in (starts | own).items()} for own in indices)
        parameters = model.layer.conv1d.weight, model.gate.A_log, model.gate.dt_bias
        qkv, raw_g, raw_beta, weight, A_log, dt_bias = (t.to(device) for t in (*model.project(x), *parameters))
        with hal.checked():
            columns = convolve(qkv, weight, None, self.windows, **of_conv).split([h * d for h, d in self.shapes], 1)
            q, k, v = (part.unflatten(1, shape) for part, shape in zip(columns, self.shapes, strict=True))
            mixed = mix(q, k, v, raw_g, raw_beta, A_log, dt_bias, None, self.states, **of_delta)
        return model.finish(x, mixed.cpu()).split(lengths)


@pytest.mark.parametrize("kind", [Qwen, Kimi])
@torch.no_grad()
def test_chunks_a_cached_prefix_decodes_and_rejected_drafts_give_the_layer_s_outputs(kind):
    torch.manual_seed(0)
    model = kind()
    model.gate.A_log.uniform_(-4, 0)  # slow decays, so that a wrong state still shows many tokens later
    model.gate.dt_bias.normal_(-2)
    a, b, wrong = torch.randn(86, HIDDEN), torch.randn(12, HIDDEN), torch.randn(2, HIDDEN)
    c = torch.cat([a[:37], torch.randn(9, HIDDEN)])
    engine, slots = Engine(model), [[1, 4, 5], [2, 6, 7]]

    a0, b0 = engine.prefill([a[:70], b[:2]], [1, 2], [0, 0], checkpoint_offsets=[37, 0], checkpoint_indices=[9, 0])
    a1, b1, c0 = engine.prefill([a[70:79], b[2:3], c[37:]], [1, 2, 3], [1, 2, 9])
    a2, b2 = engine.decode([a[79:80], b[3:4]], slots, [1, 1])
    a3, b3 = engine.decode([torch.cat([a[80:81], wrong]), b[4:7]], slots, [1, 1])
    a4, b4 = engine.decode([torch.cat([a[81:83], wrong[:1]]), b[7:9]], slots, [1, 3])
    a5, b5 = engine.decode([a[83:], b[9:]], slots, [2, 2])

    for x, parts in [(a, [a0, a1, a2, a3[:1], a4[:2], a5]), (b, [b0, b1, b2, b3, b4, b5]), (c, [a0[:37], c0])]:
        torch.testing.assert_close(torch.cat(parts), model.layer(x[None])[0], rtol=1e-4, atol=2e-5)
