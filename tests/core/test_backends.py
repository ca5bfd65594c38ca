"""Getting a backend, and listing them."""

import pytest
import torch

import hal

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def test_the_best_backend_present_runs_a_topk(scores):
    backend = hal.get_backend()
    assert backend.name == ("cuda" if torch.cuda.is_available() else "reference")
    result = backend.topk(scores.to(backend.device), 2, order="index")
    assert result.dtype == torch.int32
    assert result.tolist() == [[1, 3], [0, 4]]


@pytest.mark.parametrize("which", ["reference", "cpu", torch.device("cpu")])
def test_a_name_or_a_device_selects_a_backend(which):
    backend = hal.get_backend(which)
    assert (backend.name, backend.device) == ("reference", torch.device("cpu"))


def test_a_device_without_a_plugin_gets_the_reference():
    backend = hal.get_backend(torch.device("meta"))
    assert (backend.name, backend.device.type) == ("reference", "meta")


def test_the_same_request_gives_the_same_object():
    assert hal.get_backend("reference") is hal.get_backend("reference")
    assert hal.get_backend("reference") is not hal.get_backend("reference", strict=True)


def test_the_list_has_the_built_in_backends():
    backends = {info.name: info for info in hal.list_backends()}
    assert (backends["reference"].available, backends["reference"].reason) == (True, None)
    assert "torch" in [kernel.name for kernel in backends["cuda"].kernels]


@without_gpu
@pytest.mark.parametrize("which", ["cuda", "cuda:0", torch.device("cuda")])
def test_cuda_without_a_gpu_says_what_is_missing(which):
    (info,) = [info for info in hal.list_backends() if info.name == "cuda"]
    assert not info.available
    with pytest.raises(hal.BackendUnavailable) as raised:
        hal.get_backend(which)
    assert info.reason in str(raised.value)


@pytest.mark.parametrize("name", ["acme", ""])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(hal.BackendUnavailable, match=f"no backend '{name}'.*'reference'"):
        hal.get_backend(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"which": 0}, "which must be .* got 0"),
        ({"workspace_bytes": 0}, "workspace_bytes must be a positive int, got 0"),
        ({"workspace_bytes": 1e9}, "workspace_bytes must be a positive int"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(hal.InvalidInput, match=message):
        hal.get_backend(**arguments)


def test_the_most_preferred_backend_comes_first(acme):
    acme.platform(preference=hal.Preference.BEST)
    registry = acme.registry()
    assert registry.list_backends()[0].name == "acme"
    assert registry.get_backend().name == "acme"
    assert registry.get_backend(torch.device("cpu")).name == "acme"


def test_a_backend_can_ask_to_be_used_by_name_only(acme):
    acme.platform(preference=hal.Preference.BY_NAME)
    registry = acme.registry()
    assert registry.get_backend("cpu").name == "reference"
    assert registry.get_backend("acme").name == "acme"


@pytest.mark.parametrize(
    ("missing", "reason"),
    [(lambda: ["no driver", "no card"], "no driver; no card"), (lambda: 1 / 0, "its check raised ZeroDivisionError")],
)
def test_an_unavailable_backend_is_passed_over_and_says_why(acme, missing, reason):
    acme.platform(preference=hal.Preference.BEST, missing=missing)
    registry = acme.registry()
    assert reason in registry.list_backends()[0].reason
    assert registry.get_backend().name != "acme"
    with pytest.raises(hal.BackendUnavailable, match=reason):
        registry.get_backend("acme")


def test_one_except_clause_catches_every_error():
    assert all(issubclass(error, hal.Error) for error in (hal.InvalidInput, hal.Unsupported, hal.BackendUnavailable))
    assert issubclass(hal.InvalidInput, ValueError)


def test_a_device_that_is_absent_has_no_backend():
    with pytest.raises(hal.BackendUnavailable, match="no device xpu:99"):
        hal.get_backend("xpu:99")
