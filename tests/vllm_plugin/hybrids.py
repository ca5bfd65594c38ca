"""What the tests of Qwen's and Kimi's linear layers share."""

import torch
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

import hal
from hal_vllm import delta_rule
from tests.vllm_plugin import models

OPERATIONS = ("chunked_conv", "chunked_kda", "recurrent_conv", "recurrent_kda")
DRAFTS = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def spy_on_operations(monkeypatch):
    return {name: models.spy(monkeypatch, hal.Backend, name) for name in OPERATIONS}


def record_runs(monkeypatch):
    """Return a list that gets the runs of each step."""
    steps, find = [], delta_rule._find_runs
    monkeypatch.setattr(delta_rule, "_find_runs", lambda step: steps.append(find(step)) or steps[-1])
    return steps


def accepted_counts(monkeypatch):
    """Return a set that gets the counts from which decodes with drafts start."""
    counts, real = set(), hal.Backend.recurrent_conv

    def recording(backend, x, weight, bias, state, starts, slots, accepted=None):
        counts.update([] if accepted is None else accepted.tolist())
        return real(backend, x, weight, bias, state, starts, slots, accepted)

    monkeypatch.setattr(hal.Backend, "recurrent_conv", recording)
    return counts


def slow_to_forget(model):
    """With the initial gates, a wrong state would have faded within a token or two."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -5, -2)
    return model.eval()


def with_two_tokens(model):
    """Make a model choose between the tokens 3 and 4, so that about half of the n-gram drafts are right."""
    with torch.no_grad():
        weight = model.lm_head.weight
        weight[4], weight[:3], weight[5:] = -weight[3], 0, 0
    return model


def replay_decodes(monkeypatch, builder=GDNAttentionMetadataBuilder):
    """A CPU has no graphs. But a graph keeps the metadata of its capture, so keep that. Return the list of replays."""
    create, build, captured, replays = builder.__init__, builder.build, {}, []

    def with_buffers(self, spec, names, config, device):
        with monkeypatch.context() as patch:
            patch.setattr(config.compilation_config, "max_cudagraph_capture_size", None)
            create(self, spec, names, config, device)
        self.use_full_cuda_graph = True

    def replaying(self, *arguments, **options):
        step = build(self, *arguments, **options)
        if step.num_prefills or (step.num_decodes and step.num_spec_decodes):
            return step
        graph = self, step.num_decodes, step.num_spec_decodes, step.num_actual_tokens
        if graph in captured:
            replays.append(graph)
        return captured.setdefault(graph, step)

    monkeypatch.setattr(builder, "__init__", with_buffers)
    monkeypatch.setattr(builder, "build", replaying)
    return replays


def assert_resumes_from_a_checkpoint(llm, model, calls, cached):
    """Check a prompt that starts from a state which an earlier one stored in the middle of a chunk."""
    (prompt,) = models.prompts([cached + 6])
    prompt.reverse()  # unlike any other
    models.assert_same(model, models.generate(llm, [prompt]))
    for name in ("chunked_conv", "chunked_kda"):
        assert any("checkpoint_offsets" in options for _, options in calls[name])
    again = models.generate(llm, [[*prompt[: cached + 1], 5, 6, 7]])
    assert again[0].num_cached_tokens == cached
    models.assert_same(model, again)
