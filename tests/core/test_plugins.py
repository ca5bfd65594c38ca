"""Plugins, installed under the entry-point group `hal`."""

import pytest

import hal
import hal_reference

BACKEND = """
import hal

@hal.hookimpl
def hal_backend():
    return hal.Platform(name="{name}", device_type="cpu", preference=hal.Preference.BY_NAME)
"""
KERNEL = """
import hal
import hal_reference

@hal.kernel("{op}", backend="{backend}", name="{name}", options=["stable"])
def {name}({parameters}):
    hal_reference.topk(call)
"""


def backend(name):
    return BACKEND.format(name=name)


def kernel(backend, name="mine", op="topk", parameters="call"):
    return KERNEL.format(op=op, backend=backend, name=name, parameters=parameters)


def test_a_plugin_adds_a_backend(install, scores):
    install("acme", backend("acme") + kernel("acme"))
    acme = hal.get_backend("acme", strict=True)
    assert acme.explain("topk", scores, 1).kernel == "mine"
    assert acme.topk(scores, 1).tolist() == [[1], [0]]
    assert hal.default_registry().failures == ()


def test_a_plugin_adds_a_kernel_to_a_built_in_backend(install, scores):
    install("extra", kernel("reference"))
    assert hal.get_backend("reference").explain("topk", scores, 1).kernel == "mine"


def test_a_plugin_adds_a_kernel_to_a_backend_that_loads_after_it(install, scores):
    install("early", kernel("late"))
    install("late", backend("late"))
    assert hal.get_backend("late").explain("topk", scores, 1).kernel == "mine"
    assert hal.default_registry().failures == ()


def test_a_plugin_may_be_an_object(scores):
    class Plugin:
        @hal.kernel("topk", backend="reference", name="method", options=["stable"])
        def topk(self, call):
            call.out.fill_(self.answer)

    plugin = Plugin()
    plugin.answer = 4
    assert hal.Registry({"object": plugin}).get_backend("reference").topk(scores, 1).tolist() == [[4], [4]]


BROKEN = {
    "raises on import": ("raise OSError('libacme.so is missing')", "OSError: libacme.so is missing"),
    "exits on import": ("raise SystemExit('no licence')", "SystemExit: no licence"),
    "is not Python": ("def (", "SyntaxError"),
    "needs a newer contract": (backend("bad") + "HAL_CONTRACT = 99", "needs contract version 99"),
    "repeats a backend": (backend("reference"), "already is a backend named 'reference'"),
    "repeats another plugin's backend": (backend("acme"), "already is a backend named 'acme'"),
    "repeats a kernel": (backend("bad") + kernel("reference", "torch"), "already has a topk kernel named 'torch'"),
    "has an unknown operation": (backend("bad") + kernel("bad", op="sort"), "unknown hook"),
    "takes other arguments": (backend("bad") + kernel("bad", parameters="scores, k"), "scores"),
    "takes a keyword": (backend("bad") + kernel("bad", parameters="call, *, fast=True"), "must take one argument"),
    "skips the declaration": ("import hal\n@hal.hookimpl\ndef topk(call): ...", "must be declared with @hal.kernel"),
    "returns no platform": ("import hal\n@hal.hookimpl\ndef hal_backend(): return 'bad'", "must return a hal.Platform"),
    "raises in its hook": ("import hal\n@hal.hookimpl\ndef hal_backend(): 1 / 0", "ZeroDivisionError"),
    "states no contract version": (backend("bad") + "HAL_CONTRACT = '2'", "HAL_CONTRACT must be a whole number"),
    "names its backend badly": (backend("bad").replace('"bad"', "None"), "the name of its hal.Platform must be"),
    "has no number for a preference": (backend("bad").replace("hal.Preference.BY_NAME", "'high'"), "got 'high'"),
    "has reasons for a function": (kernel("reference").replace("options", "declines"), "declines of mine must be a"),
    "never does its work": (kernel("reference").replace("def ", "async def "), "without yield or async"),
    "has kernels for no backend": (kernel("absent"), "backend 'absent', which no plugin adds"),
}


@pytest.mark.parametrize(("source", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_reported_and_harms_no_other(install, scores, source, reason):
    install("acme", backend("acme") + kernel("acme"))
    install("bad", source)
    install("zeta", backend("zeta") + kernel("zeta"))
    (failure,) = hal.default_registry().failures
    assert failure.plugin == "bad"
    assert reason in failure.reason
    assert "bad" not in [info.name for info in hal.list_backends()]
    for name in ("acme", "zeta", "reference"):
        assert hal.get_backend(name, strict=True).topk(scores, 1).tolist() == [[1], [0]]


def test_asking_for_a_broken_plugins_backend_shows_why_it_is_absent(install):
    install("acme", "raise OSError('libacme.so is missing')")
    with pytest.raises(hal.BackendUnavailable, match=r"plugin acme did not load: OSError: libacme\.so is missing"):
        hal.get_backend("acme")


def test_a_misspelt_option_is_reported(acme):
    acme.kernel("typo", options=["stabel"])
    assert "stabel" in acme.registry().failures[0].reason


def test_a_plugin_that_declares_nothing_is_reported():
    assert "neither a backend nor a kernel" in hal.Registry({"empty": object()}).failures[0].reason


def test_a_device_type_that_torch_lacks_makes_a_backend_unavailable(acme):
    acme.platform(device_type="rocket", preference=hal.Preference.BEST)
    registry = acme.registry()
    assert "torch knows no device type 'rocket'" in registry.list_backends()[0].reason
    assert registry.get_backend().name != "acme"


def test_declaring_another_kernels_function_leaves_that_kernel_as_it_is(acme, scores):
    acme.plugin.same = hal.kernel("topk", backend="acme", name="same", options=["stable"])(hal_reference.topk)
    registry = acme.registry()
    assert registry.get_backend("acme", strict=True).topk(scores, 1).tolist() == [[1], [0]]
    assert registry.get_backend("reference").explain("topk", scores, 1).kernel == "torch"


def test_a_backend_by_name_takes_a_device(acme):
    registry = acme.registry()
    assert registry.get_backend("reference", device="meta").new_kv_cache(16, 1, 8).k.is_meta
    with pytest.raises(hal.InvalidInput, match="must be of type cpu for backend acme, got meta"):
        registry.get_backend("acme", device="meta")
    with pytest.raises(hal.BackendUnavailable, match="no device cuda:99"):
        registry.get_backend("reference", device="cuda:99")
