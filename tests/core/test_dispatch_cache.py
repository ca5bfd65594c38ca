"""A kernel with `any_size=True` is chosen and specialized once per layout, and only planned again for new sizes."""

import pytest
import torch

import hal
import hal_reference
from hal import dispatch

HEADS, SIZE, PAGE, PAGES = 2, 8, 4, 64


class Counted:
    """Adds a kernel to a plugin, and records which calls it was asked about, specialized for and planned for."""

    def __init__(self, acme, op, any_size=True, name=None, **declaration):
        self.asked, self.specialized, self.planned = [], [], []
        reference = getattr(hal_reference, op).hal_kernel

        def declines(call):
            self.asked.append(call)
            return []

        def plan(call):
            self.planned.append(call)
            return reference.bind(call)

        def specialize(call):
            self.specialized.append(call)
            return plan if any_size else plan(call)

        claims = {"options": reference.options, "declines": declines, "specializes": True, "any_size": any_size}
        name = name or f"any_size_{any_size}"
        declare = hal.kernel(op, backend="acme", name=name, **claims, **declaration)
        setattr(acme.plugin, f"{op}_{name}", declare(specialize))

    def counts(self):
        return len(self.asked), len(self.specialized), len(self.planned)


@pytest.fixture
def cache():
    return hal.KVCache(*torch.randn(2, PAGES, PAGE, HEADS, SIZE))


def step(cache, q_lens, max_kv_len=None):
    """Return the arguments of `chunked_prefill`, with a new batch as an engine makes for each step."""
    table = torch.arange(PAGES, dtype=torch.int32).view(4, -1)[: len(q_lens)]
    kv_lens = [length + 3 for length in q_lens]
    batch = hal.Batch.from_lengths(table, kv_lens, q_lens, max_q_len=max(q_lens), max_kv_len=max_kv_len or max(kv_lens))
    return aligned(torch.randn(sum(q_lens), HEADS, SIZE)), cache, batch


def aligned(tensor):
    """Copy to a multiple of 128 bytes. Alignment is part of the layout, and the CPU's allocator promises only 64."""
    room = tensor.new_empty(tensor.numel() + 128)
    start = -room.data_ptr() % 128 // room.itemsize
    return room[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)


def test_new_token_counts_and_bounds_are_only_planned(acme, cache):
    kernel = Counted(acme, "chunked_prefill")
    backend, reference = acme.backend(strict=True), hal.get_backend("reference")
    steps = [step(cache, [5]), step(cache, [9]), step(cache, [2, 7, 1]), step(cache, [2, 7, 1], max_kv_len=40)]
    for number, arguments in enumerate(steps, 1):
        for _layer in range(3):
            assert torch.equal(backend.chunked_prefill(*arguments), reference.chunked_prefill(*arguments))
        assert kernel.counts() == (1, 1, number)
    assert [(len(call.q), call.batch.max_kv_len) for call in kernel.planned] == [(5, 8), (9, 12), (10, 10), (10, 40)]


@pytest.mark.parametrize(
    "change",
    [
        lambda q: {"q": aligned(q.repeat(1, 2, 1))},
        lambda q: {"q": aligned(q.repeat(1, 1, 2))[..., :SIZE]},
        lambda q: {"q": aligned(q.repeat(2, 1, 1))[1 : 1 + len(q)]},
        lambda q: {"q": q, "window": 4},
        lambda q: {"q": q, "out": aligned(q)},
    ],
    ids=["heads", "strides", "alignment", "option", "out"],
)
def test_another_layout_is_specialized_again(acme, cache, change):
    kernel = Counted(acme, "chunked_prefill")
    backend = acme.backend(strict=True)
    for tokens in (5, 6):
        q, _, batch = step(cache, [tokens])
        backend.chunked_prefill(q, cache, batch)
        backend.chunked_prefill(cache=cache, batch=batch, **change(q))
    assert kernel.counts() == (2, 2, 4)


def test_another_value_size_in_kv_b_proj_is_another_layout(acme):
    """The value size shows only in the weight's first axis, which for other tensors counts tokens."""
    kernel = Counted(acme, "mla_prefill")
    backend = acme.backend(strict=True)
    cache = backend.new_mla_cache(PAGES * PAGE, 16, 4, dtype=torch.float32, page_size=PAGE)
    for tokens in (5, 6):
        for value_size in (4, 12):
            weight = aligned(torch.randn(HEADS * (SIZE - 4 + value_size), 16))
            q, _, batch = step(cache, [tokens])
            backend.mla_prefill(q, cache, weight, batch, scale=1.0)
    assert [call.out.shape[-1] for call in kernel.specialized] == [4, 12]


def test_one_kernel_without_any_size_makes_each_size_a_new_choice(acme, cache):
    first, second = Counted(acme, "chunked_prefill"), Counted(acme, "chunked_prefill", any_size=False)
    backend = acme.backend(strict=True)
    for arguments in [step(cache, [tokens]) for tokens in (5, 6, 7)] * 2:
        backend.chunked_prefill(*arguments)
    assert len(first.asked) == len(second.asked) == 3


def test_a_preference_may_follow_the_sizes_and_each_kernel_is_still_specialized_once(acme, cache):
    usual = Counted(acme, "chunked_prefill")
    large = Counted(acme, "chunked_prefill", name="large", preference=lambda call: 30 if len(call.q) > 6 else 10)
    backend = acme.backend(strict=True)
    for tokens in (5, 7, 6, 8, 1):
        backend.chunked_prefill(*step(cache, [tokens]))
    assert [[len(call.q) for call in kernel.planned] for kernel in (usual, large)] == [[5, 6, 1], [7, 8]]
    assert len(usual.specialized) == len(large.specialized) == 1


def test_changing_token_counts_evict_no_specialization_and_no_plan_in_use(acme, cache, monkeypatch):
    monkeypatch.setattr(dispatch, "CACHE_SIZE", 4)
    prefill, decode = Counted(acme, "chunked_prefill"), Counted(acme, "decode")
    backend = acme.backend(strict=True)
    in_use, idle = step(cache, [1, 1]), step(cache, [1, 1, 1])
    backend.decode(*idle, window=2)
    for tokens in range(1, 21):
        backend.chunked_prefill(*step(cache, [tokens]))
        backend.decode(*in_use)
    assert prefill.counts() == (1, 1, 20)
    assert decode.counts() == (2, 2, 2)
    backend.decode(*idle, window=2)  # its plan was evicted, but not its specialization
    assert decode.counts() == (2, 2, 3)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        (lambda q: {"out": aligned(torch.empty(len(q) + 1, HEADS, SIZE))}, "out must have shape"),
        (lambda q: {"sinks": aligned(torch.zeros(HEADS + 1))}, "sinks must have shape"),
        (lambda q: {"q": q[:-1], "out": aligned(q[:-1])}, "q must have the batch's 9 tokens"),
        (lambda q: {"out": q}, "must not share memory"),
    ],
    ids=["out", "sinks", "too few queries", "overlap"],
)
def test_a_bad_call_of_a_known_layout_and_new_sizes_is_rejected(acme, cache, wrong, error):
    kernel = Counted(acme, "chunked_prefill")
    backend = acme.backend(strict=True)

    def arguments(tokens):
        q, _, batch = step(cache, [tokens])
        return {"q": q, "cache": cache, "batch": batch, "sinks": aligned(torch.zeros(HEADS)), "out": aligned(q)}

    backend.chunked_prefill(**arguments(5))
    valid = arguments(9)
    for _ in range(2):  # a rejected call must leave no launcher behind
        with pytest.raises(hal.InvalidInput, match=error):
            backend.chunked_prefill(**valid | wrong(valid["q"]))
    backend.chunked_prefill(**valid)
    assert len(kernel.specialized) == 1
