"""A captured step follows new lengths, also if its kernel takes them from the host."""

import contextlib
import copy
import gc
import types

import pytest
import torch

import hal
import hal_reference


def counting(backend):
    """The arguments of a decode in which a sequence of n keys gives (n - 1) / 2."""
    with backend.device:
        cache = backend.new_kv_cache(32, 1, 16, dtype=torch.float32, page_size=16)
        cache.v.copy_(torch.arange(32).view(2, 16, 1, 1))
        return torch.ones(2, 1, 16), cache, hal.Batch.from_lengths(torch.tensor([[0, 1], [0, 1]]), [3, 3])


def assert_means(out, expected):
    assert out[:, 0, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("fails", [False, True])
def test_the_garbage_collector_pauses_for_any_platforms_capture(acme, fails):
    def capture(step, device):
        step()
        result = step()
        if fails:
            raise RuntimeError("the capture failed")
        return result, lambda: None

    acme.platform(capture=capture)
    acme.kernel("any")
    collects, batch = [], hal.Batch.from_lengths(None, [1])
    backend = hal.Registry({"acme": acme.plugin}).get_backend("acme")
    with pytest.raises(RuntimeError, match="the capture failed") if fails else contextlib.nullcontext():
        backend.capture(lambda: collects.append(gc.isenabled()), batch)
    assert (collects, gc.isenabled()) == ([True, False], True)


@pytest.mark.parametrize("takes_batch", [False, True])
def test_a_replay_follows_the_lengths_into_the_same_tensors(takes_batch):
    backend = hal.get_backend()
    q, cache, batch = counting(backend)

    def step(batch):
        return backend.decode(q, cache, batch, return_lse=True)

    graph = backend.capture(step if takes_batch else lambda: step(batch), batch)
    out = graph.result[0]
    for kv_lens, expected in [([21, 0], [10, 0]), ([1, 32], [0, 15.5])]:
        batch.update_(kv_lens=kv_lens)
        assert graph.replay()[0] is out
        assert_means(out, expected)


class Device:
    """Graphs that freeze the arguments on the host, and a kernel that takes its lengths from there."""

    def __init__(self):
        self.launches = None  # a list during a capture

    def is_capturing(self):
        return self.launches is not None

    @contextlib.contextmanager
    def graph(self):
        self.launches = launches = []
        try:
            yield lambda: [launch() for launch in launches]
        finally:
            self.launches = None

    def capture(self, step, device):
        step()
        with self.graph() as replay:
            return step(), replay

    def decode(self, call):
        lengths = list(call.batch.host_kv_lens)

        def launch():
            batch = hal.Batch(call.batch.page_table, torch.tensor(lengths), call.batch.q_starts)
            hal_reference.decode(call._replace(batch=batch))

        def update(batch):
            lengths[:] = batch.host_kv_lens

        if self.is_capturing():
            hal.Recording.current().on_update(update)
        self.launch(launch, call.out)

    def launch(self, work, out):
        """A capture computes nothing, and leaves garbage in the result."""
        if self.is_capturing():
            self.launches.append(work)
            out.fill_(-777)
        else:
            work()


@pytest.fixture
def device():
    return Device()


@pytest.fixture
def backend(acme, device):
    acme.platform(is_capturing=device.is_capturing, capture=device.capture)
    declare = hal.kernel("decode", backend="acme", name="fused", graph_safe=True, needs_host_lengths=True)
    acme.plugin.fused = declare(lambda call: device.decode(call))
    return acme.backend(strict=True)


def test_capture_hands_new_lengths_to_the_kernel(backend):
    q, cache, batch = counting(backend)
    graph = backend.capture(lambda: backend.decode(q, cache, batch), batch)
    batch.update_(kv_lens=[21, 9])
    assert_means(graph.replay(), [10, 4])


def test_a_recording_does_so_for_the_engine_s_own_graph(backend, device):
    q, cache, batch = counting(backend)
    with backend.recording() as recording, device.graph() as replay:
        out = backend.decode(q, cache, batch)
    assert hal.Recording.current() is None
    batch.update_(kv_lens=[21, 9])
    replay()
    assert_means(out, [1, 1])
    recording.update(batch)
    replay()
    assert_means(out, [10, 4])


def test_a_capture_outside_a_recording_is_declined_even_after_an_eager_call(backend, device):
    arguments = counting(backend)
    assert_means(backend.decode(*arguments), [1, 1])
    with device.graph(), pytest.raises(hal.Unsupported, match=r"stale lengths: capture it inside recording\(\)"):
        backend.decode(*arguments)


def test_a_batch_without_host_lengths_is_declined_or_falls_back(backend, acme):
    q, cache, batch = counting(backend)
    backend.decode(q, cache, batch)
    bare = hal.Batch(batch.page_table, batch.kv_lens)
    with pytest.raises(hal.Unsupported, match="needs the batch's lengths on the host"):
        backend.decode(q, cache, bare)
    assert_means(acme.backend().decode(q, cache, bare), [1, 1])


@pytest.fixture
def plain(acme, device):
    """A backend with graphs whose kernels read all lengths on the device."""
    acme.platform(is_capturing=device.is_capturing, capture=device.capture)
    for op in ("decode", "mla_decode", "recurrent_kda"):
        declare = hal.kernel(op, backend="acme", name="plain", graph_safe=True)
        kernel = declare(lambda call: device.launch(lambda: getattr(hal_reference, call.op)(call), call.out))
        setattr(acme.plugin, op, kernel)
    return acme.backend(strict=True)


@pytest.fixture(params=["reference", "plain", "backend"])
def any_backend(request):
    return hal.get_backend("reference") if request.param == "reference" else request.getfixturevalue(request.param)


def drafts(backend, op="decode"):
    """A step of four sequences with two queries each, its batch, and values as in `counting`."""
    values = torch.arange(32.0).view(2, 16, 1).repeat(1, 1, 16)
    batch = hal.Batch.from_lengths(torch.tensor([[0, 1]] * 4), [5] * 4, [2] * 4)
    q, kv, latents = torch.zeros(8, 1, 16), hal.KVCache(*[values[:, :, None]] * 2), hal.MLACache(values, values)
    if op == "decode":
        return lambda batch: backend.decode(q, kv, batch), batch
    return lambda batch: backend.mla_decode(q, q, latents, batch, scale=1.0), batch


def assert_has_no_room(batch):
    for lengths in ({"q_lens": [3, 1, 1, 3], "kv_lens": [7] * 4}, {"kv_lens": [33, 1, 1, 1]}):
        with pytest.raises(hal.InvalidInput, match="a graph that captured this batch has no room"):
            batch.update_(**lengths)
    assert (batch.kv_lens.tolist(), batch.q_starts.tolist()) == ([5] * 4, [0, 2, 4, 6, 8])
    assert (batch.host_kv_lens, batch.host_q_lens) == ((5,) * 4, (2,) * 4)


def test_update_keeps_to_a_live_graph_and_forgets_a_dead_one(any_backend):
    step, batch = drafts(any_backend)
    graph = any_backend.capture(step, batch)
    assert_has_no_room(batch)
    assert copy.deepcopy(batch).update_(q_lens=[3, 1, 1, 3]).host_q_lens == (3, 1, 1, 3)
    batch.update_(kv_lens=[32, 3, 9, 5], q_lens=[2, 1, 1, 2])
    assert_means(graph.replay(), [15, 15.5, 1, 4, 1.5, 2, 0, 0])
    del graph
    assert batch.update_(q_lens=[3, 1, 1, 3]).host_q_lens == (3, 1, 1, 3)


@pytest.mark.parametrize("how", ["capture", "recording", "bare"])
@pytest.mark.parametrize("kind", ["decode", "mla_decode", "compiled"])
def test_update_keeps_to_any_capture_of_a_call_that_ran_before(plain, device, how, kind):
    step, batch = drafts(plain, "decode" if kind == "compiled" else kind)
    if kind == "compiled":
        torch.compiler.reset()
        step = torch.compile(step, fullgraph=True, backend="eager")
    step(batch)
    batch.update_(q_lens=[3, 1, 1, 3]).update_(q_lens=[2] * 4)  # an eager call binds nothing
    if how == "capture":
        holder = plain.capture(step, batch)
    else:
        with plain.recording() if how == "recording" else contextlib.nullcontext() as holder, device.graph():
            step(batch)
    assert_has_no_room(batch)
    del holder
    if how == "bare":  # nothing tells when such a graph ends
        assert_has_no_room(batch)
    else:
        batch.update_(q_lens=[3, 1, 1, 3])


def test_a_replay_checks_lengths_that_came_through_another_batch(any_backend):
    step, batch = drafts(any_backend)
    graph, other = any_backend.capture(step, batch), hal.Batch(batch.page_table, batch.kv_lens, batch.q_starts)
    other.update_(kv_lens=[9] * 4)
    assert_means(graph.replay(), [3.5, 4] * 4)
    other.update_(q_lens=[3, 1, 1, 3])
    with pytest.raises(hal.InvalidInput, match="T // B = 2 queries per sequence"):
        graph.replay()


def test_lengths_written_in_place_are_right_or_refused(any_backend, request):
    q, cache, batch = counting(any_backend)
    graph = any_backend.capture(lambda: any_backend.decode(q, cache, batch), batch)
    batch.kv_lens.fill_(21)
    for run in (graph.replay, lambda: any_backend.decode(q, cache, batch)):
        if request.node.callspec.params["any_backend"] == "backend":
            with pytest.raises(hal.Error, match="lengths on the host"):
                run()
        else:
            assert_means(run(), [10, 10])
    batch.update_(kv_lens=[9, 5])
    assert_means(graph.replay(), [4, 2])


def test_a_result_is_right_before_the_first_replay(any_backend):
    q, cache, batch = counting(any_backend)
    assert_means(any_backend.capture(lambda: {"out": any_backend.decode(q, cache, batch)}, batch).result["out"], [1, 1])


@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_capture_advances_a_state_once(plain, has_graphs):
    """With q = k = a unit vector, v = 1, beta 1/2 and no decay, each token halves the distance to 1."""
    backend = plain if has_graphs else hal.get_backend("reference")
    unit, state, gate = torch.eye(1, 16)[None], torch.zeros(2, 1, 16, 16), torch.full((1, 1, 16), -1e4)
    arguments = {"q": unit, "k": unit, "v": torch.ones(1, 1, 16), "raw_g": gate, "raw_beta": torch.zeros(1, 1)}
    arguments |= {"A_log": torch.zeros(1), "dt_bias": None, "lower_bound": None, "state": state, "cu_seqlens": None}
    graph = backend.capture(
        lambda: backend.recurrent_kda(**arguments, state_indices=torch.tensor([1])), counting(backend)[2]
    )
    assert [graph.result[0, 0, 0] * 4, state[1, 0, 0, 0]] == pytest.approx([0.5, 0.5], abs=1e-4)
    assert [graph.replay()[0, 0, 0] * 4, state[1, 0, 0, 0]] == pytest.approx([0.75, 0.75], abs=1e-4)


def test_a_recording_updates_and_replays_in_one_call(backend, device):
    q, cache, batch = counting(backend)
    with backend.recording() as recording, device.graph() as replay:
        out = backend.decode(q, cache, batch)
    graph = types.SimpleNamespace(replay=replay)
    recording.replay(graph, batch.update_(kv_lens=[21, 9]))
    assert_means(out, [10, 4])
    with pytest.raises(hal.InvalidInput, match="graph must have a replay method"):
        recording.replay(batch, graph)
    with pytest.raises(hal.InvalidInput, match="must be at most 32"):
        recording.replay(graph, hal.Batch(batch.page_table, batch.kv_lens, host_kv_lens=[33, 1]))
    assert_means(out, [10, 4])
