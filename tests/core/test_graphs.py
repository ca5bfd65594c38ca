"""A captured step follows new lengths, also if its kernel takes them from the host."""

import contextlib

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
            hal_reference.decode(call._replace(batch=hal.Batch.from_lengths(call.batch.page_table, lengths)))

        def update(batch):
            lengths[:] = batch.host_kv_lens

        if self.is_capturing():
            self.launches.append(launch)
            hal.Recording.current().on_update(update)
        else:
            launch()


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
