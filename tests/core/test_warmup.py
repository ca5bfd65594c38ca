"""The `warmup` hook and `frozen()`, as a plugin with a compiler of its own meets them."""

import collections
import concurrent.futures
import json
import types

import pytest
import torch

import hal
from hal.warmup import search, watch
from hal_conformance.warmup import wrong

SPEC = hal.ModelSpec.from_config("gpt-oss-20b", tp=8, max_batch=8, max_tokens=64, max_context=256)
SPARSE = hal.ModelSpec.from_config("deepseek-v3.2")


@pytest.fixture(autouse=True)
def cold_process(monkeypatch):
    monkeypatch.setattr(watch, "_states", collections.defaultdict(watch._State))


def compiling_backend(forgets=lambda key: False):
    return hal.Registry({"acme": wrong.plugin("acme", forgets)}).get_backend("acme")


def decode(backend, sequences=4, heads=8, dtype=torch.bfloat16, **options):
    batch = hal.Batch.from_lengths(torch.zeros(sequences, 1, dtype=torch.int32), [3] * sequences)
    cache = backend.new_kv_cache(16, 1, 64, dtype=dtype)
    return backend.decode(torch.ones(sequences, heads, 64, dtype=dtype), cache, batch, **options)


def test_a_backend_without_the_hook_has_nothing_to_do():
    backend = hal.get_backend("reference")
    report = backend.warmup(SPEC)
    assert (report.compiled, report.loaded) == ((), ())
    with backend.frozen():
        assert decode(backend).shape == (4, 8, 64)


def test_the_report_tells_what_was_compiled_from_what_was_there(caplog):
    backend = compiling_backend()
    first, second = backend.warmup(SPEC), backend.warmup(SPEC)
    assert (len(first.compiled), len(first.loaded), len(second.compiled), len(second.loaded)) == (16, 0, 0, 16)
    assert str(first).startswith("gpt_oss on acme (cpu): compiled 16 and loaded 0 in ")
    stored = json.loads(json.dumps(first.to_dict()))
    assert (stored["format_version"], stored["compiled"][0]["name"]) == (1, "chunked_prefill")
    assert not caplog.records


def test_only_what_the_model_can_reach_is_compiled(caplog):
    backend = compiling_backend()
    llama = backend.warmup(hal.ModelSpec.from_config("llama-3-8b", max_batch=2, max_tokens=2))
    assert len(llama.compiled) == 4
    assert all("windowed=False, many=False" in item.key for item in llama.compiled)
    assert not backend.warmup(SPARSE).compiled
    assert len(backend.warmup(SPEC).compiled) == 12
    assert not caplog.records  # a second model's warmup is no late compilation


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dtype": torch.float16}, "q.dtype is torch.float16, but the warmup had torch.bfloat16"),
        ({"sequences": 9}, "q.shape[0] is 9, but the warmup had 1 to 8"),
        ({"heads": 16}, "q.shape[1] is 16, but the warmup had 8"),
        ({"window": 7}, "window is 7, but the warmup had 128 or None"),
        ({"alibi_slopes": torch.ones(8)}, "alibi_slopes is a tensor, but the warmup had None"),
        ({}, "the warmup covered each of its arguments"),
    ],
)
def test_frozen_names_the_kernel_and_the_argument(arguments, cause):
    backend = compiling_backend(forgets=lambda key: True)
    backend.warmup(SPEC)
    with backend.frozen(), pytest.raises(hal.CompileAfterWarmup) as raised:
        decode(backend, **arguments)
    assert str(raised.value).startswith("decode kernel compiled on acme would compile Key(op='decode', ")
    assert f"inside frozen(): {cause}" in str(raised.value)


def test_frozen_says_if_the_warmup_was_of_no_model_or_of_another():
    backend = compiling_backend()
    with backend.frozen(), pytest.raises(hal.CompileAfterWarmup, match="there was no warmup"):
        decode(backend)
    backend.warmup(SPARSE)
    with backend.frozen(), pytest.raises(hal.CompileAfterWarmup, match="warmed up has no decode"):
        decode(backend)


def test_frozen_holds_for_all_threads_until_the_last_block_ends_and_writes_nothing():
    backend, out = compiling_backend(), torch.full((4, 8, 64), 7.0, dtype=torch.bfloat16)
    with backend.frozen(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with backend.frozen():
            pass
        assert isinstance(pool.submit(decode, backend, out=out).exception(), hal.CompileAfterWarmup)
    assert (out == 7).all()
    with hal.get_backend("reference").frozen():
        assert (decode(backend, out=out) == 0).all()


def test_outside_frozen_a_late_compilation_is_logged_once_with_its_cause(caplog):
    backend = compiling_backend(forgets=lambda key: key.windowed)
    decode(backend)
    backend.warmup(SPEC)
    assert not caplog.records
    decode(backend, window=7), decode(backend, window=7)
    (record,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert "after the warmup: window is 7" in record.getMessage()


def spy_on_topk(plugin, seen):
    @hal.hookimpl
    def warmup(call):
        keys = call.reachable(lambda kernel, record: [(kernel.name, record.device.type)])
        seen.append((call.backend, call.device, call.arch, sorted(keys)))

    plugin.warmup = warmup


def test_a_hook_gets_the_calls_that_dispatch_would_give_its_own_kernels(acme, monkeypatch):
    own, added, extension = [], [], types.SimpleNamespace()
    acme.kernel("usual", requires=lambda device: [] if device.type == "cpu" else ["needs the device"])
    acme.kernel("by_name", preference=hal.Preference.BY_NAME)
    spy_on_topk(acme.plugin, own)
    extension.rare = hal.kernel(
        "topk",
        backend="acme",
        name="rare",
        preference=hal.Preference.BEST,
        options=("ends", "stable"),
        declines=lambda call: [] if 40 < len(call.scores) < 60 else ["needs about 50 rows"],
    )(lambda call: None)
    spy_on_topk(extension, added)
    registry = hal.Registry({"acme": acme.plugin, "extension": extension})
    registry.get_backend("acme").warmup(SPARSE)
    assert own == [("acme", torch.device("cpu"), None, [("usual", "meta")])]
    assert added == [("acme", torch.device("cpu"), None, [("rare", "meta")])]

    monkeypatch.setenv("HAL_KERNELS", "topk=by_name")
    registry.precompile(SPARSE, "mk2", backend="acme")
    assert own[1:] == [("acme", None, "mk2", [("by_name", "meta")])]
    assert not acme.ran


def test_a_kernel_with_several_needs_is_found(acme):
    def declines(call):
        needs = call.starts is not None, call.order == "index", not call.stable, call.ends is None
        return ["needs something else" for met in needs if not met]

    seen = []
    acme.kernel("choosy", declines=declines)
    spy_on_topk(acme.plugin, seen)
    acme.backend().warmup(SPARSE)
    assert seen[0][-1] == [("choosy", "meta")]


def test_a_hook_with_other_arguments_fails_its_plugin(acme):
    acme.plugin.warmup = hal.hookimpl(lambda call, spec=None: None)
    (failure,) = acme.registry().failures
    assert "must take one argument, `call`" in failure.reason


def test_the_search_finds_every_combination_that_matters_with_few_calls():
    seen = []

    def outcome(choices):
        flags = [choices.of(f"flag {n}", [False, True]) for n in range(20)]
        rows, length = choices.of("tokens", range(30)), choices.of("context", range(30))
        seen.append((flags[3], flags[7], flags[11], rows // 10, rows < 5 and length > 25))
        return seen[-1:]

    search.explore(outcome, set())
    assert len(set(seen)) == 8 * 4
    assert len(seen) < 32 * 100  # of a thousand million: a call has 82 neighbours


@pytest.mark.parametrize(
    ("arguments", "message"), [({"spec": "llama-3-8b"}, "spec must be a hal.ModelSpec"), ({"jobs": 0}, "jobs must be")]
)
def test_bad_arguments(arguments, message):
    with pytest.raises(hal.InvalidInput, match=message):
        hal.get_backend("reference").warmup(**{"spec": SPEC} | arguments)
