"""HAL_KERNELS, HAL_CHECK and `hal.checked`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal

TOO_LONG = torch.tensor([5, 6])


def test_hal_kernels_forces_a_kernel_unless_the_call_names_one(acme, scores, monkeypatch):
    acme.kernel("usual")
    acme.kernel("opt_in", preference=hal.Preference.BY_NAME)
    monkeypatch.setenv("HAL_KERNELS", " topk = opt_in ,")
    backend = acme.backend()
    backend.topk(scores, 2)
    backend.topk(scores, 2, kernel="usual")
    assert acme.ran == ["opt_in", "usual"]
    assert backend.explain("topk", scores, 2).kernel == "opt_in"


def test_a_forced_kernel_never_falls_back(acme, scores, monkeypatch):
    acme.kernel("usual")
    acme.kernel("unstable", options=())
    monkeypatch.setenv("HAL_KERNELS", "topk=unstable")
    with pytest.raises(hal.Unsupported, match="unstable on acme: does not honour stable=True"):
        acme.backend().topk(scores, 2)


def test_forcing_a_kernel_leaves_backends_without_it_alone(acme, scores, monkeypatch):
    acme.kernel("special")
    monkeypatch.setenv("HAL_KERNELS", "topk=special")
    assert acme.registry().get_backend("reference").topk(scores, 1).tolist() == [[1], [0]]


@pytest.mark.parametrize("value", ["torch", "topk=", "=torch", "topk=tourch", "sort=torch"])
def test_a_mistyped_hal_kernels_is_an_error(monkeypatch, value):
    monkeypatch.setenv("HAL_KERNELS", value)
    with pytest.raises(hal.InvalidInput, match=f"HAL_KERNELS must .*'{value}'"):
        hal.get_backend("reference")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ends": TOO_LONG}, r"ends\[1\] must be at most 5, the width of scores, got 6"),
        ({"ends": torch.tensor([6]), "next_n": 2}, r"ends\[0\] must be at most 5"),
        ({"starts": torch.tensor([-1, 0])}, r"starts\[0\] must be between 0 and 5, got -1"),
        ({"starts": torch.tensor([0, 4]), "ends": torch.tensor([5, 3])}, r"starts\[1\] must be at most its row's end"),
    ],
)
def test_checked_reports_what_would_be_clamped(scores, keywords, message):
    backend, out = hal.get_backend("reference"), torch.full((2, 2), 7, dtype=torch.int32)
    backend.topk(scores, 2, **keywords)
    with pytest.raises(hal.InvalidInput, match=message), hal.checked():
        backend.topk(scores, 2, out=out, **keywords)
    assert (out == 7).all()
    backend.topk(scores, 2, out=out, **keywords)
    assert (out != 7).all()


def test_checked_accepts_the_padding_rows_of_a_batch(scores):
    with hal.checked():
        result = hal.get_backend("reference").topk(scores, 2, ends=torch.tensor([0]), next_n=2)
    assert (result == -1).all()


def test_checked_holds_for_its_own_thread_only(scores):
    backend = hal.get_backend("reference")
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()  # started out here, so that it inherits nothing
        with hal.checked():
            assert other.submit(backend.topk, scores, 1, ends=TOO_LONG).result().tolist() == [[1], [0]]


def test_checked_does_not_sync_during_a_capture(acme, scores):
    acme.platform(is_capturing=lambda: True)
    acme.kernel("safe", graph_safe=True)
    with hal.checked():
        assert acme.backend().topk(scores, 1, ends=TOO_LONG).tolist() == [[1], [0]]


def test_hal_check_checks_every_call(scores, monkeypatch):
    monkeypatch.setenv("HAL_CHECK", "1")
    with pytest.raises(hal.InvalidInput, match=r"ends\[1\]"):
        hal.get_backend("reference").topk(scores, 1, ends=TOO_LONG)


@pytest.mark.parametrize("value", ["", "0", "False"])
def test_hal_check_can_be_switched_off(scores, monkeypatch, value):
    monkeypatch.setenv("HAL_CHECK", value)
    assert hal.get_backend("reference").topk(scores, 1, ends=TOO_LONG).tolist() == [[1], [0]]
