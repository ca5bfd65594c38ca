"""How dispatch, graphs, torch.compile and the warmup follow a tuned choice."""

import contextlib

import pytest
import torch

import hal
from hal import dispatch


def test_the_backend_that_tunes_forgets_its_earlier_choices(planted):
    planted.pair()
    backend, call = planted.backend(), planted.decode(1)
    backend.decode(*call)
    backend.tune(planted.spec, progress=False)
    planted.ran.clear()
    backend.decode(*call)
    assert planted.ran == ["small"]


def test_new_sizes_are_neither_chosen_nor_specialized_again(planted, monkeypatch):
    specialized, chosen, choose = [], [], dispatch.choose
    planted.pair(specializes=lambda call, run: specialized.append(len(call.batch)) or (lambda call: run))
    backend = planted.tuned()
    specialized.clear()
    monkeypatch.setattr(
        dispatch, "choose", lambda call, *a, **k: chosen.append(len(call.batch)) or choose(call, *a, **k)
    )
    q, cache, _ = planted.decode(30)  # other tensors could be aligned otherwise, which is another layout
    for sequences in (1, 8, 2, 9, 30, 1):
        backend.decode(q[:sequences], cache, planted.decode(sequences)[2])
    assert planted.ran == ["small", "large", "small", "large", "large", "small"]
    assert specialized == chosen == [1, 8]


def test_a_name_or_a_setting_comes_first(planted, monkeypatch):
    planted.pair()
    call = planted.decode(1)
    planted.tuned().decode(*call, kernel="large")
    monkeypatch.setenv("HAL_KERNELS", "decode=large")
    planted.backend().decode(*call)
    assert planted.ran == ["large", "large"]
    monkeypatch.delenv("HAL_KERNELS")
    monkeypatch.setenv("HAL_TUNING", "0")
    assert planted.backend().explain("decode", *call).kernel == "torch"


def test_batch_invariant_calls_keep_the_default_at_all_sizes(planted):
    planted.pair()
    backend = planted.tuned()
    assert {backend.explain("decode", *planted.decode(n), batch_invariant=True).kernel for n in (1, 8)} == {"torch"}


def test_a_call_that_the_winner_declines_goes_to_the_runner_up(planted):
    planted.kernel("planned", 0.2, needs_host_lengths=True)
    planted.kernel("second", 0.5)
    backend, (q, cache, batch) = planted.tuned(), planted.decode(1)
    backend.decode(q, cache, batch)
    backend.decode(q, cache, hal.Batch(batch.page_table, batch.kv_lens))
    assert planted.ran == ["planned", "second"]


@pytest.mark.parametrize("how", ["tuned", "preferred", "named"])
def test_a_kernel_with_max_keys_gets_no_longer_context_of_the_same_layout(planted, how):
    planted.kernel("short", 0.5, max_keys=lambda call: 64, preference=hal.Preference.BEST * (how == "preferred"))
    backend, (q, cache, _) = planted.tuned() if how == "tuned" else planted.backend(), planted.decode(1)
    table = torch.zeros(1, 8, dtype=torch.int32)

    def decode(max_kv_len):
        batch = hal.Batch.from_lengths(table, [9], max_kv_len=max_kv_len)
        backend.decode(q, cache, batch, kernel="short" if how == "named" else None)

    decode(64)
    with (
        pytest.raises(hal.Unsupported, match="at most 64 keys, got 65") if how == "named" else contextlib.nullcontext()
    ):
        decode(65)
    decode(10)
    assert planted.ran == ["short", "short"]


def test_an_empty_call_runs(planted):
    planted.pair()
    assert planted.tuned().decode(*planted.decode(0)).shape == (0, 2, 16)


def test_a_capture_goes_to_the_default_if_the_winner_cannot_be_captured(planted):
    capturing = []
    platform = hal.Platform(name="acme", device_type="cpu", is_capturing=lambda: bool(capturing))
    planted.plugin.hal_backend = hal.hookimpl(lambda: platform)
    planted.kernel("usual", 1, backend="acme", preference=hal.Preference.TUNED)
    planted.kernel("eager", 0.5, backend="acme", graph_safe=False)
    backend, call = planted.tuned("acme"), planted.decode(1)
    backend.decode(*call)
    capturing.append(True)
    backend.decode(*call)
    assert planted.ran == ["eager", "usual"]


def test_a_compiled_function_follows_the_size(planted):
    planted.pair()
    backend = planted.tuned()
    step = torch.compile(lambda *call: backend.decode(*call) + 1, backend="eager", fullgraph=True, dynamic=True)
    for call in map(planted.decode, (2, 8)):
        assert torch.equal(step(*call), backend.decode(*call, kernel="torch") + 1)
    assert planted.ran == ["small", "large"]


@pytest.fixture
def compiler(planted):
    """A backend `forge`, whose kernels compile a variant for each power of two of the batch. Returns the variants."""
    binaries = set()

    def key_of(name, call):
        return name, len(call.batch).bit_length()

    def compiled(name):
        def specialize(call, run):
            if (key := key_of(name, call)) not in binaries:
                hal.compiling("forge", str(key))
                binaries.add(key)
            return run

        return specialize

    @hal.hookimpl
    def warmup(call):
        keys = call.reachable(lambda kernel, record: [key_of(kernel.name, record)])
        binaries.update(keys)
        return [hal.Prepared(name, str(bits)) for name, bits in keys]

    def plant(name, seconds, work=None, **declaration):
        planted.kernel(name, seconds, work, backend="forge", specializes=compiled(name), any_size=False, **declaration)

    planted.plugin.hal_backend = hal.hookimpl(lambda: hal.Platform(name="forge", device_type="cpu"))
    planted.plugin.warmup = warmup
    return plant, binaries


def serve_frozen(planted, binaries):
    """Tune, start afresh, warm up, and serve each batch size. Returns the names of the kernels that were compiled."""
    planted.tuned("forge")
    binaries.clear()
    backend = planted.backend("forge")
    report = backend.warmup(planted.spec)
    with backend.frozen():
        for sequences in range(1, 9):
            backend.decode(*planted.decode(sequences))
    return {item.name for item in report.compiled}


def test_nothing_compiles_after_a_warmup(planted, compiler):
    plant, binaries = compiler
    plant("usual", 1, preference=hal.Preference.TUNED)
    plant("small", lambda call: 0.1 * len(call.batch))
    plant("large", 0.4)
    plant("loser", 2)
    assert serve_frozen(planted, binaries) == {"usual", "small", "large"}
    assert set(planted.ran) == {"small", "large"}


def test_tuning_has_the_warmup_hook_compile_every_rival_first(planted, compiler, monkeypatch):
    plant, binaries = compiler
    plant("usual", 1, preference=hal.Preference.TUNED)
    plant("rival", 2)
    monkeypatch.setattr(hal, "compiling", lambda backend, what: pytest.fail(f"{what} was compiled on its own"))
    planted.tuned("forge")
    assert {name for name, _ in binaries} == {"usual", "rival"}


def test_a_kernel_that_does_not_compile_fails_alone(planted, compiler):
    plant, _ = compiler
    plant("usual", 1, preference=hal.Preference.TUNED)

    def compile_badly(call, *_):
        raise RuntimeError("out of registers")

    planted.kernel("broken", 0.1, backend="forge", specializes=compile_badly)
    planted.plugin.warmup = hal.hookimpl(lambda call: compile_badly(call))
    planted.tuned("forge")
    assert planted.measured.failed == {"broken": "raised RuntimeError: out of registers"}
    assert set(planted.measured.checked) == {"usual"}


def test_an_eager_call_compiles_the_kernel_that_takes_its_place_in_a_graph(planted, compiler):
    plant, binaries = compiler
    capturing = []
    platform = hal.Platform(name="forge", device_type="cpu", is_capturing=lambda: bool(capturing))
    planted.plugin.hal_backend = hal.hookimpl(lambda: platform)
    plant("usual", 1, preference=hal.Preference.TUNED)
    plant("eager", 0.5, graph_safe=False)
    backend, call = planted.tuned("forge"), planted.decode(1)
    binaries.clear()
    backend.decode(*call)
    capturing.append(True)
    with backend.frozen():
        backend.decode(*call)
    assert planted.ran == ["eager", "usual"]


@pytest.mark.parametrize(("reasons", "default"), [([], "library"), (["not on this card"], "usual")])
def test_only_by_name_decides_on_each_device_what_tuning_must_beat(planted, reasons, default):
    planted.kernel("usual", 0.5, preference=hal.Preference.PORTABLE)
    planted.kernel("library", 0.5, preference=hal.Preference.TUNED, only_by_name=lambda device: reasons)
    backend = planted.tuned(kernels=[])
    assert backend.explain("decode", *planted.decode(1)).tuned.default == default
    assert ("decode library" in planted.report.skipped) == bool(reasons)


def test_a_warmup_covers_the_kernel_that_replaces_a_wrong_default(planted, compiler):
    plant, binaries = compiler
    plant("wrong", 0.1, lambda call: call.out.zero_(), preference=hal.Preference.BEST)
    plant("next", 1, preference=hal.Preference.TUNED)
    plant("fastest", 0.5)
    assert serve_frozen(planted, binaries) == {"wrong", "next", "fastest"}
