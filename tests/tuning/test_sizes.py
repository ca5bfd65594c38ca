"""Which calls tuning times, and whose times a later call follows."""

import pytest
import torch

import hal
from hal.tuning import contest, grid, samples, timing


def spec_of(planted, layer=None, **settings):
    return hal.ModelSpec.from_layers([layer or planted.layer], **{"max_batch": 8, "max_context": 64} | settings)


def step(q_lens):
    cache = hal.KVCache(*torch.randn(2, 4, 16, 1, 16, dtype=torch.bfloat16))
    table = torch.arange(4).repeat(len(q_lens), 1)
    batch = hal.Batch.from_lengths(table, [50] * len(q_lens), q_lens, max_q_len=max(q_lens))
    return torch.randn(sum(q_lens), 2, 16, dtype=torch.bfloat16), cache, batch


@pytest.mark.parametrize("last_win", [1, 2, 8, 16, 32])
def test_the_grid_gets_finer_where_the_winner_changes(planted, last_win):
    planted.kernel("small", lambda call: 0.3 if len(call.batch) <= last_win else 0.5)
    planted.kernel("large", 0.4)
    backend, batches = planted.tuned(spec=spec_of(planted, max_batch=64)), (1, 2, 4, 8, 16, 32, 64)
    chosen = [backend.explain("decode", *planted.decode(sequences)).kernel for sequences in batches]
    assert chosen == ["small" if sequences <= last_win else "large" for sequences in batches]
    assert len(planted.measured.timings) < len(batches)


def test_it_also_gets_finer_where_only_the_winner_in_a_graph_changes(planted):
    planted.pair()
    planted.kernel("eager", 0.05, graph_safe=False)
    planted.tuned()
    assert [timed.size.sequences for timed in planted.measured.timings] == [1, 2, 4, 8]


def test_it_stays_coarse_where_the_winners_differ_only_by_noise(planted):
    planted.kernel("small", lambda call: 0.5 + 0.001 * len(call.batch))
    planted.kernel("large", 0.504)
    planted.tuned()
    assert [timed.size.sequences for timed in planted.measured.timings] == [1, 8]


def test_a_prompt_beside_decodes_is_not_taken_for_drafts(planted, monkeypatch):
    monkeypatch.setattr(grid, "CHUNKS", (25,))
    planted.kernel("even", lambda call: 0.2 if len(set(call.batch.host_q_lens)) == 1 else 0.5, op="chunked_prefill")
    planted.kernel("mixed", 0.3, op="chunked_prefill")
    backend = planted.tuned(spec=spec_of(planted, speculative_tokens=3))
    steps = [4] * 8, [25, *[1] * 7]
    assert [backend.explain("chunked_prefill", *step(q_lens)).kernel for q_lens in steps] == ["even", "mixed"]
    for q_lens in steps:
        backend.chunked_prefill(*step(q_lens))
    assert planted.ran == ["even", "mixed"]


def test_a_kernel_that_is_slow_on_a_long_decode_loses_mixed_steps_but_not_prompts(planted):
    def seconds(call):
        lengths = zip(call.batch.host_q_lens, call.batch.host_kv_lens, strict=True)
        return 2 if (1, 256) in lengths else 0.2

    planted.kernel("unsplit", seconds, op="chunked_prefill")
    planted.tuned(spec=spec_of(planted, max_context=256, max_tokens=32))
    (measured,) = (found for found in planted.report.calls.values() if found.op == "chunked_prefill")
    winners = {timing.size.sequences: timing.faster for timing in measured.timings if timing.size.queries > 1}
    assert (winners[1], winners[8]) == (["unsplit"], [])


def test_short_drafts_follow_longer_ones_and_not_single_queries(planted, monkeypatch):
    monkeypatch.setattr(contest, "REFINEMENTS", 0)
    planted.kernel("single", lambda call: 0.5 if len(call.q) == len(call.batch) else 2)
    backend = planted.tuned(spec=spec_of(planted, speculative_tokens=7))
    assert [backend.explain("decode", *step([n] * 8)).kernel for n in (1, 2, 8)] == ["single", "torch", "torch"]


def test_a_decode_with_the_hint_follows_the_times_on_a_shared_prefix(planted):
    def seconds(call):
        hint, table = call.batch.prefix_lens, call.batch.page_table
        is_shared = hint is not None and hint.min() > 0 and (table[:, : int(hint[0]) // 16].diff(dim=0) == 0).all()
        return 0.2 if is_shared else 2

    planted.kernel("cascade", seconds)
    backend = planted.tuned(spec=spec_of(planted, max_context=256))
    hints = [32] * 8, None
    assert [backend.explain("decode", *planted.decode(8, prefix_lens=h)).kernel for h in hints] == ["cascade", "torch"]


@pytest.mark.parametrize("feature", [{"sinks": True}, {"key_ranges": True}, {"alibi": True}, {"softcap": 30.0}])
def test_a_kernel_that_lacks_a_layers_feature_is_timed_on_the_calls_without_it(planted, feature):
    planted.kernel("plain", 0.5, options=())
    backend = planted.tuned(spec=spec_of(planted, planted.layer._replace(**feature)))
    assert backend.explain("decode", *planted.decode(8)).kernel == "plain"


def test_a_kernel_is_not_hopeless_for_declining_the_longest_contexts(planted, monkeypatch):
    monkeypatch.setattr(grid, "CONTEXTS", (16, 64, 256))
    planted.kernel("short", lambda call: 5 if call.batch.most_keys(call.cache) < 64 else 0.5, max_keys=lambda call: 64)
    planted.kernel("rival", 2)
    backend = planted.tuned(spec=spec_of(planted, max_context=256))
    assert backend.explain("decode", *planted.decode(8)).kernel == "short"


@pytest.mark.parametrize(("seconds", "is_sampled"), [(0.01, False), (0.5, True)])
def test_a_slow_reference_is_sampled_only_if_it_has_a_chance(planted, monkeypatch, seconds, is_sampled):
    sampled, sample = set(), timing.Timer.sample
    monkeypatch.setattr(timing.Timer, "sample", lambda timer: sampled.add(timer.kernel.name) or sample(timer))
    monkeypatch.setattr(contest, "SLOW_SECONDS", 0.9)
    planted.kernel("rival", seconds)
    explanation = planted.tuned().explain("decode", *planted.decode(1))
    assert ("torch" in sampled) == is_sampled
    assert explanation.kernel == "rival"
    assert explanation.tuned.nanoseconds["torch"] == pytest.approx(1e9)


def test_mla_prefill_is_timed_on_few_sequences_and_mla_decode_on_many(planted):
    spec, platform = hal.ModelSpec.from_config("deepseek-v3"), planted.backend().platform
    found = {sample.op: sample for sample in samples.of_model(spec, platform, 1 << 29)}
    assert [max(point.sequences for point in found[op].points()) for op in ("mla_prefill", "mla_decode")] == [8, 256]
