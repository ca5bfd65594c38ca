"""Tuning on a device that another process uses for a while. The clock is made up, so no test depends on speed."""

import math

import pytest

import hal
from hal.tuning import contest, grid, timing

TRUE_SECONDS = {"usual": 3e-4, "slower": 4e-4}


@pytest.fixture
def tune_during(planted, monkeypatch):
    """Returns a function that tunes one size while a disturbance lasts, and returns the `Timing`."""
    monkeypatch.setattr(timing, "clock", lambda: planted.now)
    monkeypatch.setattr(grid, "SEQUENCES", (1,))
    planted.plugin.hal_backend = hal.hookimpl(lambda: hal.Platform(name="acme", device_type="cpu"))

    def tune_during(is_disturbed):
        """`is_disturbed` takes the number of a sample, and the kernel's name. Such a sample takes 9 times as long."""
        begun, sample = [], timing.Timer.sample
        monkeypatch.setattr(timing.Timer, "sample", lambda timer: begun.append(timer) or sample(timer))
        for (name, seconds), preference in zip(TRUE_SECONDS.items(), (hal.Preference.TUNED, 0), strict=True):

            def cost(call, name=name, seconds=seconds):
                return 1 + seconds * (9 if is_disturbed(len(begun) - 1, name) else 1)

            planted.kernel(name, cost, backend="acme", preference=preference)
        planted.tuned("acme")
        (found,) = planted.measured.timings
        return found

    return tune_during


@pytest.mark.parametrize(("first", "last"), [(0, 0), (0, 2), (0, 5), (0, 6), (1, 6), (3, math.inf)])
def test_a_passing_disturbance_changes_no_kernel(tune_during, first, last):
    found = tune_during(lambda sample, name: first <= sample <= last)
    assert found.faster == []
    assert found.nanoseconds == pytest.approx({name: 1e9 * time for name, time in TRUE_SECONDS.items()}, rel=1e-3)


def test_a_new_winner_is_confirmed(tune_during):
    first_rounds = contest.ROUNDS * len(TRUE_SECONDS)
    assert tune_during(lambda sample, name: name == "usual" and sample < first_rounds).faster == []


def test_a_kernel_that_is_really_faster_passes_the_confirmation(tune_during):
    assert tune_during(lambda sample, name: name == "usual").faster == ["slower"]
