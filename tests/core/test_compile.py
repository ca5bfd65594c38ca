"""Calls inside `torch.compile`, without a graph break."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import hal

BACKENDS = [info.name for info in hal.list_backends() if info.available]


@pytest.fixture(autouse=True)
def forget_compilations():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", BACKENDS)
def test_a_compiled_call_passes_its_options_on(name, scores):
    backend = hal.get_backend(name)

    def select(scores, starts, ends):
        return backend.topk(-scores, 2, starts=starts, ends=ends, next_n=2, order="index", max_len=5) + 10

    arguments = (tensor.to(backend.device) for tensor in (scores, torch.tensor([1, 0]), torch.tensor([5])))
    assert compiled(select)(*arguments).tolist() == [[11, 12], [11, 13]]


def test_a_compiled_call_fills_out_with_the_kernel_asked_for(acme, scores):
    acme.kernel("usual")
    acme.kernel("opt_in", preference=hal.Preference.BY_NAME)
    backend, buffer = acme.backend(), torch.full((2, 2), 7, dtype=torch.int32)
    compiled(lambda scores, out: backend.topk(scores, 1, kernel="opt_in", out=out))(scores, buffer[:, :1])
    assert buffer.tolist() == [[1, 7], [0, 7]]
    assert acme.ran == ["opt_in"]


def test_one_graph_serves_every_shape():
    backend, counter = hal.get_backend("reference"), CompileCounterWithBackend("aot_eager")
    select = torch.compile(lambda scores: backend.topk(scores, 1), fullgraph=True, dynamic=True, backend=counter)
    for rows, columns in [(2, 5), (3, 40), (7, 9)]:
        assert select(torch.eye(rows, columns)).flatten().tolist() == list(range(rows))
    assert counter.frame_count == 1


def test_scores_may_require_grad(scores):
    backend = hal.get_backend("reference")
    best = compiled(lambda scores: scores.gather(1, backend.topk(scores, 1).long()))(scores.requires_grad_())
    best.sum().backward()
    assert scores.grad.nonzero().tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(("k", "message"), [(0, "k must be at least 1"), (True, "k must be an int"), (2.0, "an int")])
def test_a_bad_call_gets_the_same_error_as_an_eager_one(scores, k, message):
    backend = hal.get_backend("reference")
    with pytest.raises(hal.InvalidInput, match=message):
        torch.compile(lambda scores: backend.topk(scores, k), backend="aot_eager")(scores)


def test_calls_go_on_while_another_thread_compiles(scores):
    backend, results = hal.get_backend("reference"), []

    def compiler(graph, inputs):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(backend.topk, scores, 1).result())
        return graph

    torch.compile(torch.neg, backend=compiler)(scores)
    assert results[0].tolist() == [[1], [0]]


def test_compiled_calls_choose_their_kernel_once_and_are_still_checked(acme, scores):
    asked = []
    acme.kernel("counted", declines=lambda call: asked.append(call.k) or ())
    backend, out, ends = acme.backend(), torch.empty(2, 1, dtype=torch.int32), torch.tensor([5, 6])
    select = compiled(lambda: backend.topk(scores, 1, ends=ends, out=out))
    for _ in range(20):
        assert select().tolist() == [[1], [0]]
    assert len(asked) <= 2  # torch may copy `out` to memory that is aligned in either of two ways
    with hal.checked(), pytest.raises(hal.InvalidInput, match=r"ends\[1\] must be at most 5"):
        select()
