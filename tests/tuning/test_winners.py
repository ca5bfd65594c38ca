"""Which kernel tuning picks."""

import pytest
import torch

import hal
import hal_reference
from hal.tuning import contest, grid, timing


def spoiled(spoil, when=lambda call: True):
    def work(call):
        hal_reference.decode(call)
        if when(call):
            spoil(call)

    return work


def scale_out(call):
    call.out.mul_(1.1)


def multiply_masked_values(call):
    """As a kernel that masks by a weight of 0, which does not clear a NaN."""
    last_pages = call.batch.page_table.gather(1, (call.batch.kv_lens.long()[:, None] - 1) // 16)[:, 0]
    call.out.add_(0 * call.cache.v[last_pages].sum(1))


def crash(call):
    raise RuntimeError("no such instruction")


WRONG = {
    "everywhere": spoiled(scale_out),
    "writes nothing": lambda call: None,
    "only in a large batch": spoiled(scale_out, lambda call: len(call.batch) == 8),
    "only in the LSE": spoiled(lambda call: call.lse.div_(0.693), lambda call: call.lse is not None),
    "only with table_rows": spoiled(scale_out, lambda call: call.batch.table_rows is not None),
    "only with NaN in unused slots": spoiled(multiply_masked_values),
    "raises": crash,
}


@pytest.mark.parametrize("fault", WRONG)
def test_fast_and_wrong_is_never_chosen(planted, fault):
    planted.kernel("right", 0.5)
    planted.kernel("wrong", 0.01, WRONG[fault])
    backend = planted.tuned()
    for sequences in (1, 8):
        explanation = backend.explain("decode", *planted.decode(sequences))
        assert explanation.kernel == "right"
        assert explanation.reasons["wrong"][0].startswith("failed in hal tune: ")
    assert ("raised RuntimeError: no such instruction" in str(explanation)) == (fault == "raises")


def test_a_wrong_default_runs_only_by_name(planted):
    planted.kernel("wrong", 0.01, WRONG["everywhere"], preference=hal.Preference.BEST)
    backend, call = planted.tuned(), planted.decode(2)
    assert backend.explain("decode", *call).kernel == "torch"
    assert backend.explain("decode", *call, batch_invariant=True).kernel == "torch"
    assert backend.explain("decode", *call, kernel="wrong").kernel == "wrong"


@pytest.mark.parametrize(("seconds", "winner"), [(3, "torch"), (0.99, "torch"), (0.97, "other")])
def test_the_default_stays_unless_another_is_clearly_faster(planted, seconds, winner):
    planted.kernel("other", seconds)
    explanation = planted.tuned().explain("decode", *planted.decode(2))
    assert explanation.kernel == winner
    assert explanation.tuned.nanoseconds == pytest.approx({"torch": 1e9, "other": seconds * 1e9})


def test_each_size_takes_the_winner_of_the_nearest_timed_one(planted):
    planted.pair()
    backend = planted.tuned()
    for sequences in (1, 2, 7, 8, 100):
        backend.decode(*planted.decode(sequences))
    assert planted.ran == ["small", "small", "large", "large", "large"]
    first_line = str(backend.explain("decode", *planted.decode(8))).splitlines()[0]
    assert (
        first_line == "decode on reference runs large, tuned: large 400000.0 µs, small 800000.0 µs, torch 1000000.0 µs"
    )


def test_a_call_that_was_not_checked_keeps_the_default(planted):
    planted.pair()
    backend = planted.tuned()
    assert backend.explain("decode", *planted.decode(1), return_lse=True).kernel == "small"
    assert backend.explain("decode", *planted.decode(1), softcap=30.0).kernel == "torch"
    assert backend.explain("decode", *planted.decode(1), window=8).kernel == "torch"
    assert backend.explain("decode", *planted.decode(1, heads=4)).kernel == "torch"


def test_a_window_is_tuned_both_on_and_off(planted):
    planted.kernel("local", lambda call: 0.5 if call.window else 2)
    spec = hal.ModelSpec.from_layers([planted.layer._replace(window=8)], max_batch=1, max_context=64)
    backend, call = planted.tuned(spec=spec), planted.decode(1)
    assert [backend.explain("decode", *call, window=window).kernel for window in (8, None)] == ["local", "torch"]


def test_the_indexer_keeps_one_kernel_for_all_sizes(planted):
    planted.kernel("small", lambda call: 0.1 * len(call.q), op="indexer_scores")
    planted.kernel("large", 0.6, op="indexer_scores")
    layers = [hal.Indexer(heads=2, head_size=16, topk=4)]
    planted.tuned(spec=hal.ModelSpec.from_layers(layers, indexer_dtype="bf16", max_batch=8, max_context=64))
    for measured in planted.report.calls.values():
        assert {min(t.nanoseconds, key=t.nanoseconds.get) for t in measured.timings} == {"small", "large"}
        assert measured.rankings == {("small", "large")}


def test_an_indexer_must_beat_a_default_that_changes_with_the_size(planted):
    planted.kernel("small", lambda call: 0.1 * len(call.q), op="indexer_scores", preference=20)
    planted.kernel("large", 0.6, op="indexer_scores", preference=lambda call: 30 if len(call.q) > 6 else 15)
    layers = [hal.Indexer(heads=2, head_size=16, topk=4)]
    planted.tuned(spec=hal.ModelSpec.from_layers(layers, indexer_dtype="bf16", max_batch=8, max_context=64))
    for measured in planted.report.calls.values():
        assert {timing.default for timing in measured.timings} == {"small", "large"}
        assert measured.rankings == {()}


def test_each_kernel_starts_from_the_same_state(planted):
    planted.kernel("first", 0.5, op="recurrent_kda")
    planted.kernel(
        "idle",
        0.1,
        lambda call: hal_reference.recurrent_kda(call._replace(state=call.state.clone())),
        op="recurrent_kda",
    )
    planted.kernel("last", 0.3, op="recurrent_kda")
    planted.tuned(spec=hal.ModelSpec.from_layers([hal.KDA(heads=1, head_size=16)], max_batch=2, max_context=64))
    measured = planted.measured
    assert (measured.rankings, list(measured.failed)) == ({("last", "first")}, ["idle"])


def test_a_kernel_far_behind_at_the_extremes_is_not_timed_further(planted, monkeypatch):
    monkeypatch.setattr(grid, "CONTEXTS", (16, 32, 64))
    planted.kernel("slow", 5)
    planted.kernel("close", 2)
    planted.tuned()
    measured = planted.measured
    timed = [name for timing in measured.timings for name in timing.nanoseconds]
    assert (timed.count("slow"), timed.count("close")) == (contest.EXTREMES, 6)


def test_a_kernel_that_is_slow_to_start_is_tried_only_by_name(planted):
    planted.kernel("jit", 0.1, slow_start=lambda: ["compiles for an hour"])
    planted.kernel("ready", 0.5)
    planted.kernel("absent", 0.01, requires=lambda device: ["needs a library"])
    assert planted.tuned().explain("decode", *planted.decode(1)).kernel == "ready"
    assert planted.report.skipped == {
        "decode absent": "needs a library",
        "decode jit": "compiles for an hour; name it to try it",
    }
    assert planted.tuned(kernels=["jit"]).explain("decode", *planted.decode(1)).kernel == "jit"
    assert planted.report.skipped["decode ready"] == "was not named"


@pytest.mark.parametrize("kernels", [["typo"], "torch", 3])
def test_refuses_unknown_kernels_before_it_writes(planted, tmp_path, kernels):
    with pytest.raises(hal.InvalidInput, match=r"kernels must list some of \['torch'\]"):
        planted.tuned(kernels=kernels)
    assert not list(tmp_path.iterdir())


def test_says_why_there_is_nothing_to_tune(planted, tmp_path):
    planted.kernel("absent", 0.5, requires=lambda device: ["needs a library"])
    with pytest.raises(hal.Unsupported, match=r"only the reference's kernels .*\n  decode absent: needs a library"):
        planted.tuned()
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_blames_no_kernel(planted, tmp_path):
    def allocate(call):
        raise torch.OutOfMemoryError

    planted.kernel("other", 0.5, allocate)
    with pytest.raises(hal.BackendUnavailable, match="cpu has no room for decode"):
        planted.tuned()
    assert not list(tmp_path.glob("tuning/*"))


def test_a_kernel_that_raises_only_while_it_is_timed_fails_alone(planted, monkeypatch):
    sample = timing.Timer.sample
    monkeypatch.setattr(timing.Timer, "sample", lambda timer: (crash if timer.kernel.name == "torn" else sample)(timer))
    planted.kernel("right", 0.5)
    planted.kernel("torn", 0.1)
    assert planted.tuned().explain("decode", *planted.decode(1)).kernel == "right"
    assert planted.measured.failed == {"torn": "raised RuntimeError: no such instruction"}


def test_a_kernel_that_breaks_the_device_ends_the_run(planted, monkeypatch, tmp_path):
    def fault(call):
        monkeypatch.setattr(timing, "synchronize", crash)
        crash(call)

    planted.kernel("faulty", 0.5, fault)
    with pytest.raises(hal.BackendUnavailable, match="decode kernel faulty left cpu unusable"):
        planted.tuned()
    assert not list(tmp_path.glob("tuning/*"))


def test_a_quick_kernel_is_timed_in_a_graph_and_checked_there(planted, monkeypatch):
    """This platform's replay costs the device's time alone, and an eager call the host's too."""
    where = []

    def capture(step, device):
        def replay():
            where.append("graph")
            step()
            where.pop()

        return None, replay

    planted.plugin.hal_backend = hal.hookimpl(lambda: hal.Platform(name="acme", device_type="cpu", capture=capture))
    planted.kernel("stale", 1e-5, spoiled(scale_out, lambda call: where), backend="acme")
    for name, graph_safe in [("captured", True), ("eager", False)]:
        planted.kernel(name, lambda call: 1 + (3e-4 if where else 5e-4), backend="acme", graph_safe=graph_safe)
    monkeypatch.setattr(timing, "clock", lambda: planted.now)
    monkeypatch.setattr(contest, "ROUNDS", 2)
    planted.tuned("acme")
    measured = planted.measured
    assert measured.failed["stale"].startswith("in a graph, out: ")
    assert measured.timings[0].nanoseconds == pytest.approx({"captured": 3e5, "eager": 5e5}, rel=1e-3)


def test_the_reference_passes_every_sample_of_every_operation(planted):
    vars(planted.plugin).update(hal_reference.borrow(backend="reference", name="twin", preference=0))
    layers = [
        planted.layer._replace(window=8, sinks=True, cache_dtype="int8"),
        planted.layer._replace(paged=False, key_ranges=True, tree_mask=True),
        hal.MLA(
            heads=1, latent_size=128, rope_size=16, nope_size=16, value_size=16, scale=0.1, cache_dtype="fp8_ds_mla"
        ),
        hal.Indexer(heads=2, head_size=16, topk=4),
        hal.KDA(heads=1, head_size=16, lower_bound=-5.0),
        hal.KDA(heads=2, head_size=16, key_heads=1, head_gate=True),
        hal.Conv(channels=8, width=4),
        hal.AttnRes(blocks=2, block_size=2, eps=1e-5),
    ]
    sizes = {"hidden_size": 32, "max_batch": 1, "max_tokens": 2, "max_context": 20}
    planted.tuned(spec=hal.ModelSpec.from_layers(layers, dcp=2, speculative_tokens=1, indexer_dtype="fp8", **sizes))
    calls = dict(planted.report.calls)
    unsharded = [
        hal.CompressedAttention(1, 64, 16, 0.1, window=8, ratio=4, topk=3, entry_page_size=2, cache_dtype="fp8"),
        hal.Compressor(size=8, ratio=4, overlap=True),
        hal.Indexer(heads=2, head_size=16, topk=3, ratio=4),
    ]
    planted.tuned(spec=hal.ModelSpec.from_layers(unsharded, indexer_dtype="fp8", **sizes))
    calls |= planted.report.calls
    assert {measured.op for measured in calls.values()} == set(hal.ops.OPERATIONS)
    assert {name: measured.failed for name, measured in calls.items() if measured.failed} == {}
    assert all(measured.timings for measured in calls.values())
