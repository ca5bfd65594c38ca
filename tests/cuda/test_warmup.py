"""A warmup finds every kernel that the serving trace needs on a GPU. The test compiles nothing to show that."""

import collections
import dataclasses
import functools
import sys

import pytest
import torch

import hal
from hal.kernels.settings import read_settings
from hal.registry import WORKSPACE_BYTES
from hal.warmup import watch
from hal.warmup.run import Hook
from hal_conformance.warmup import cases
from hal_cuda import libraries, platform
from hal_cuda.compile import tasks
from hal_cuda.compile.cute_cache import CuteTask
from hal_cuda.warmup import required_kernels

pytest.importorskip("triton")

MAX_KERNELS = 80  # with more, a cold warmup on 16 cores comes near a minute


@pytest.fixture(autouse=True)
def leave_no_warmup_behind(monkeypatch):
    monkeypatch.setattr(watch, "_states", collections.defaultdict(watch._State))


def check(preset, arch, **settings):
    """Run warmup and trace through the real backend on the meta device, binding kernels but not running them.

    Return the names of the kernels that the trace needs.
    """
    spec = hal.ModelSpec.from_config(preset, **settings) if settings else cases.spec_of(preset)
    collected, needed = set(), {}

    def stand_in(kernel):
        def function(call):
            needs = required_kernels(kernel, call)
            assert needs, f"{call.op} kernel {kernel.name} is bound without compiling"
            needed.update(dict.fromkeys(needs, call.op))

        return dataclasses.replace(kernel, function=function, specializes=False)

    def hook(call):
        collected.update(call.reachable(lambda kernel, record: required_kernels(real[kernel.op, kernel.name], record)))

    (info,) = (info for info in hal.list_backends() if info.name == "cuda")
    real, kernels = {(kernel.op, kernel.name): kernel for kernel in info.kernels}, list(map(stand_in, info.kernels))
    on_meta = hal.Platform(name="cuda", device_type="meta")
    strict = read_settings(strict=True, workspace_bytes=WORKSPACE_BYTES)
    with platform.targeting(platform.GPUS[arch]):
        kernels = [dataclasses.replace(kernel, requires=functools.cache(kernel.unavailable)) for kernel in kernels]
        backend = hal.Backend(on_meta, torch.device("meta"), kernels, [], strict, [Hook(hook, kernels)])
        backend.warmup(spec)
        for op, args, kwargs in cases.calls_of(preset, spec, on_meta, backend.device, cases.CALLS):
            getattr(backend, op)(*args, **kwargs)
    assert not [f"{needed[task, where]}: {task.name}({task.details})" for task, where in needed.keys() - collected]
    assert len(collected) <= MAX_KERNELS
    cute_tasks = [task for task, _ in collected if isinstance(task, CuteTask)]
    assert len({(task.compiler, repr(task.key)) for task in cute_tasks}) == len(cute_tasks), "two share a stored file"
    return {task.name for task, _ in needed}


@pytest.mark.parametrize("preset", [preset for preset in hal.ModelSpec.PRESETS if preset != "deepseek-v3"])
def test_the_trace_needs_nothing_more_on_sm90(preset):
    """V3.2 has all the layers of V3, and is served with the same settings."""
    check(preset, "sm90")


@pytest.mark.parametrize("model", cases.LAYERS)
def test_nor_for_layers_that_an_engine_describes(model):
    check(model, "sm90")


@pytest.mark.parametrize("fp8_format", ["fp8_ds_mla", "fp8_per_tensor"])
def test_nor_for_one_fp8_format_of_mla(fp8_format):
    check("deepseek-v3", "sm90", tp=8, cache_dtype=fp8_format)


def test_nor_for_shared_prefixes_which_take_two_choices_at_once():
    check("deepseek-v3", "sm90", tp=8, max_batch=16, max_tokens=2048, max_context=131072)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("limits", [(1, 256, 4096), (4, 512, 1024), (32, 2048, 4096)], ids=str)
def test_nor_where_all_steps_are_short(cache_dtype, limits):
    limits = dict(zip(["max_batch", "max_tokens", "max_context"], limits, strict=True))
    check("llama-3-8b", "sm90", cache_dtype=cache_dtype, **limits)


def test_widening_is_found_where_few_steps_use_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[required_kernels.__module__], "_build_missing", lambda *_: iter(()))
    limits = {"max_batch": 8, "max_tokens": 2048, "max_context": 4096}
    spec = hal.ModelSpec.from_config("gpt-oss-20b", cache_dtype="fp8", tp=8, **limits)
    report = hal.Registry().precompile(spec, arch="sm90", cache_dir=tmp_path, progress=False)
    assert "widen_keys" in {kernel.name for kernel in report.loaded}


def test_nor_on_another_gpu_with_keys_that_take_two_choices_at_once():
    check("glm-5", "sm80", tp=16, dcp=4, page_size=1)


def test_nor_where_a_library_goes_first(monkeypatch):
    monkeypatch.setattr(libraries, "version", lambda name: "1.0" if name == "vllm" else None)
    assert {"stage_varlen", "finish_rows"} < check("llama-3-8b", "sm80")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_warmup_allocates_nothing_and_frozen_covers_both_compilers(monkeypatch):
    def one_of_each_compiler(call, gpu, disk):
        """Run the whole search, but return few of the kernels, as all are loaded in the same way."""
        return list({type(task): (task, where) for task, where in reversed(call.reachable(required_kernels))}.values())

    monkeypatch.setattr(sys.modules[required_kernels.__module__], "_reachable", one_of_each_compiler)
    monkeypatch.setattr(tasks, "_loaded", {})  # whatever other tests have compiled
    backend, spec = hal.get_backend("cuda"), cases.spec_of("glm-5")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    backend.warmup(spec)
    assert torch.cuda.max_memory_allocated() == before
    assert len(tasks._loaded) == 1 + (not any(platform.needs_dsl()))

    scores = torch.zeros(3, 77, dtype=torch.float16, device="cuda")
    for kernel in ["per_row", *["persistent"] * (not any(platform.needs_dsl()))]:
        cause = rf"topk kernel {kernel} .* scores.dtype is .*float16"
        with backend.frozen(), pytest.raises(hal.CompileAfterWarmup, match=cause):
            backend.topk(scores, 5, kernel=kernel)


def test_a_search_is_stored_for_its_model_gpu_and_settings_alone(tmp_path, monkeypatch):
    module, searches = sys.modules[required_kernels.__module__], []
    monkeypatch.setattr(module, "_build_missing", lambda *_: iter(()))
    monkeypatch.setattr(module, "required_kernels", lambda *call: searches.append(1) or required_kernels(*call))

    def warm_up(arch="sm90", **settings):
        searches.clear()
        spec = hal.ModelSpec.from_config("llama-3-8b", max_batch=4, max_tokens=64, **settings)
        report = hal.Registry().precompile(spec, arch=arch, cache_dir=tmp_path, progress=False)
        return bool(searches), report.loaded

    (searched, first), (searched_again, second) = warm_up(), warm_up()
    assert (searched, searched_again) == (True, False)
    assert first == second != ()
    assert warm_up("sm80")[0] and warm_up(dtype="fp16")[0]
    monkeypatch.setenv("HAL_KERNELS", "decode=torch")
    assert warm_up()[0]
    monkeypatch.delenv("HAL_KERNELS")
    for stored in tmp_path.rglob("*.pickle"):
        stored.write_bytes(b"damaged")
    assert warm_up() == (True, first)
