"""Which kernel runs, and how a caller learns why."""

import pytest
import torch

import hal
from hal import Preference, dispatch


def needs_wide_rows(call):
    if call.scores.shape[1] < 8:
        yield f"needs 8 columns, got {call.scores.shape[1]}"


def test_the_most_preferred_kernel_that_accepts_a_call_runs_it(acme, scores):
    acme.kernel("portable")
    acme.kernel("wide", preference=Preference.BEST, declines=needs_wide_rows)
    backend = acme.backend()
    for argument in (scores, scores.repeat(1, 2), scores):
        backend.topk(argument, 2)
    assert acme.ran == ["portable", "wide", "portable"]


def test_a_preference_may_depend_on_the_call(acme, scores):
    acme.kernel("few", preference=lambda call: Preference.BEST if len(call.scores) == 1 else Preference.PORTABLE)
    acme.kernel("many", preference=Preference.TUNED)
    backend = acme.backend()
    backend.topk(scores[:1], 2)
    backend.topk(scores, 2)
    assert acme.ran == ["few", "many"]


def test_explain_gives_every_reason_and_runs_nothing(acme, scores):
    acme.kernel("winner", preference=Preference.TUNED)
    acme.kernel("second")
    acme.kernel("opt_in", preference=Preference.BY_NAME)
    acme.kernel("unfit", requires=lambda device: ["needs a card"], options=(), declines=needs_wide_rows)
    acme.kernel("wide", options=(), declines=needs_wide_rows)
    out = torch.full((2, 2), 7, dtype=torch.int32)
    explanation = acme.backend().explain("topk", scores, 2, out=out)
    assert (explanation.kernel, explanation.fell_back) == ("winner", False)
    assert explanation.reasons == {
        "second": ["winner is preferred for this call"],
        "opt_in": ["runs only when asked for by name"],
        "unfit": ["needs a card", "does not honour stable=True"],
        "wide": ["does not honour stable=True", "needs 8 columns, got 5"],
    }
    assert str(explanation).splitlines()[0] == "topk on acme runs winner"
    assert "unfit: needs a card; does not honour" in str(explanation)
    assert acme.ran == []
    assert (out == 7).all()


def test_explain_names_the_operations_it_knows(scores):
    with pytest.raises(hal.InvalidInput, match=r"op must be one of .*'topk'.*got 'sort'"):
        hal.get_backend("reference").explain("sort", scores)


def test_a_kernel_asked_for_by_name_runs(acme, scores):
    acme.kernel("usual")
    acme.kernel("opt_in", preference=Preference.BY_NAME)
    backend = acme.backend()
    for name in (None, "opt_in", None):
        backend.topk(scores, 2, kernel=name)
    assert acme.ran == ["usual", "opt_in", "usual"]
    assert backend.explain("topk", scores, 2, kernel="opt_in").reasons == {"usual": ["opt_in was asked for"]}


def test_a_kernel_asked_for_by_name_lists_its_needs_and_never_falls_back(acme, scores):
    acme.kernel("usual")
    acme.kernel("wide", options=(), declines=needs_wide_rows)
    backend, out = acme.backend(), torch.full((2, 2), 7, dtype=torch.int32)
    with pytest.raises(hal.Unsupported, match="wide on acme: does not honour stable=True; needs 8 columns, got 5"):
        backend.topk(scores, 2, kernel="wide", out=out)
    assert backend.explain("topk", scores, 2, kernel="wide").kernel is None
    assert acme.ran == []
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("option", "keywords", "reason"),
    [
        ("ends", {"ends": torch.tensor([5, 4])}, "does not honour ends"),
        ("starts", {"starts": torch.tensor([0, 1])}, "does not honour starts"),
        ("next_n", {"ends": torch.tensor([5]), "next_n": 2}, "does not honour next_n=2"),
        ("stable", {"stable": True}, "does not honour stable=True"),
        ("order", {"order": "index"}, "does not honour order='index'"),
    ],
)
def test_an_option_that_a_kernel_does_not_list_is_declined_for_it(acme, scores, option, keywords, reason):
    acme.kernel("old", options={"ends", "starts", "next_n", "stable", "order"} - {option})
    backend, keywords = acme.backend(), {"stable": False, **keywords}
    backend.topk(scores, 2, stable=False)
    backend.topk(scores, 2, **keywords)
    assert acme.ran == ["old"]
    assert backend.explain("topk", scores, 2, **keywords).reasons == {"old": [reason]}


@pytest.mark.parametrize("check", ["requires", "declines", "preference"])
def test_a_check_that_crashes_counts_as_a_refusal(acme, scores, check):
    acme.kernel("crashes", **{"preference": Preference.BEST, check: lambda _: 1 / 0})
    acme.kernel("sound")
    backend = acme.backend()
    backend.topk(scores, 2)
    assert acme.ran == ["sound"]
    (reason,) = backend.explain("topk", scores, 2).reasons["crashes"]
    assert "ZeroDivisionError" in reason


def test_a_call_that_no_kernel_takes_runs_the_reference_with_one_warning(acme, scores, caplog):
    acme.kernel("wide", declines=needs_wide_rows)
    backend = acme.backend()
    assert backend.explain("topk", scores, 2).fell_back
    assert caplog.records == []
    assert backend.topk(scores, 2, order="index").tolist() == [[1, 3], [0, 4]]
    assert backend.topk(scores, 1).tolist() == [[1], [0]]
    (warning,) = caplog.records
    assert (warning.name, warning.levelname) == ("hal", "WARNING")
    assert warning.getMessage() == "topk on acme falls back to the reference\n  wide: needs 8 columns, got 5"


def test_a_backend_without_kernels_is_whole(acme, scores):
    assert acme.backend().topk(scores, 1).tolist() == [[1], [0]]


def test_strict_raises_instead_of_falling_back(acme, scores):
    acme.kernel("wide", declines=needs_wide_rows)
    backend, out = acme.backend(strict=True), torch.full((2, 2), 7, dtype=torch.int32)
    with pytest.raises(hal.Unsupported, match=r"(?s)strict=True.*wide: needs 8 columns, got 5"):
        backend.topk(scores, 2, out=out)
    assert (out == 7).all()
    backend.topk(scores.repeat(1, 2), 2)
    assert acme.ran == ["wide"]


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_an_empty_call_never_reaches_a_kernel(acme, shape):
    acme.kernel("only")
    assert acme.backend().topk(torch.empty(shape), 3).tolist() == [[-1] * 3] * shape[0]
    assert acme.ran == []


def test_a_graph_unsafe_kernel_steps_aside_while_capturing(acme, scores):
    capturing = False
    acme.platform(is_capturing=lambda: capturing)
    acme.kernel("eager_only", preference=Preference.BEST)
    acme.kernel("safe", graph_safe=True)
    backend = acme.backend()
    backend.topk(scores, 2)
    capturing = True
    backend.topk(scores, 2)
    assert backend.explain("topk", scores, 2).reasons == {"eager_only": ["cannot be captured in a graph"]}
    with pytest.raises(hal.Unsupported, match="cannot be captured in a graph"):
        backend.topk(scores, 2, kernel="eager_only")
    capturing = False
    backend.topk(scores, 2)
    assert acme.ran == ["eager_only", "safe", "eager_only"]


def test_a_choice_is_made_once_for_like_calls(acme, scores):
    asked = []
    acme.kernel("only", declines=lambda call: asked.append(call) or ())
    backend = acme.backend()
    for _ in range(3):
        backend.topk(scores.mul_(2), 2)
    assert (len(asked), len(acme.ran)) == (1, 3)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x: {"scores": x[1:17].view(2, 8)}, id="alignment"),
        pytest.param(lambda x: {"scores": x[:16].view(8, 2).T}, id="strides"),
        pytest.param(lambda x: {"scores": x[:16].view(2, 8).half()}, id="dtype"),
        pytest.param(lambda x: {"k": 3}, id="k"),
        pytest.param(lambda x: {"max_len": 4}, id="max_len"),
        pytest.param(lambda x: {"ends": torch.tensor([8, 8], dtype=torch.int32)}, id="index dtype"),
        pytest.param(lambda x: {"out": torch.empty(2, 5, dtype=torch.int32)[:, :2]}, id="out"),
    ],
)
def test_a_choice_is_made_anew_when_anything_it_may_depend_on_differs(acme, change):
    asked = []
    acme.kernel("only", declines=lambda call: asked.append(call) or ())
    backend, buffer = acme.backend(), torch.arange(17.0)
    usual = {"scores": buffer[:16].view(2, 8), "k": 2, "ends": torch.tensor([8, 8])}
    backend.topk(**usual)
    backend.topk(**usual | change(buffer))
    assert len(asked) == 2


def test_the_least_recently_used_choice_is_forgotten_so_that_memory_stays_bounded(acme, scores, monkeypatch):
    monkeypatch.setattr(dispatch, "CACHE_SIZE", 2)
    asked = []
    acme.kernel("only", declines=lambda call: asked.append(call.k) or ())
    backend = acme.backend()
    for k in (1, 2, 1, 3, 1, 2):
        backend.topk(scores, k)
    assert asked == [1, 2, 3, 2]
