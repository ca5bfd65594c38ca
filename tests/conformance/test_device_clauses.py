"""The clauses about streams and graphs: their logic on a stand-in device, and the real thing where there is a GPU."""

import contextlib
import types

import pytest
import torch

import hal_reference
from hal_conformance import trial
from hal_conformance.devices import Device
from hal_conformance.outcome import Status

CLAUSES = ["no-host-sync", "current-stream", "two-streams", "graph-replay", "device-guard"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class StandIn(Device):
    """Runs everything at once on the CPU. A stall lasts until someone synchronizes, and a replay calls again."""

    busy = capturing = False

    def synchronize(self):
        self.busy = False

    def new_stream(self):
        return contextlib.nullcontext

    def stall(self, milliseconds):
        self.busy = True
        return lambda: self.busy

    def capture(self, work):
        self.capturing = True
        work()
        self.capturing = False
        return work

    def sibling(self):
        return self


@pytest.fixture
def stand_in(monkeypatch):
    device = StandIn(torch.device("cpu"))
    monkeypatch.setattr(trial, "device_for", lambda where: device)
    return device


@pytest.mark.parametrize("clause", CLAUSES)
def test_a_right_kernel_passes(acme, judge, stand_in, clause):
    acme.kernel("right", graph_safe=True)
    assert judge(acme.registry(), "acme", "right", f"{clause}/short") == (Status.PASSED, "")


def test_a_sync_is_caught(acme, judge, stand_in):
    acme.kernel("waits", lambda call: (stand_in.synchronize(), hal_reference.topk(call)))
    assert judge(acme.registry(), "acme", "waits", "no-host-sync/short").reason.startswith("no host sync")


def test_lengths_frozen_at_capture_are_caught(acme, judge, stand_in):
    captured = {}

    def freezes(call):
        if stand_in.capturing:
            captured[call.out.data_ptr()] = call.ends.clone()
        hal_reference.topk(call._replace(ends=captured.get(call.out.data_ptr(), call.ends)))

    acme.kernel("freezes", freezes, graph_safe=True)
    assert judge(acme.registry(), "acme", "freezes", "graph-replay/short").reason.startswith("graph replay")


def reads_lengths_on_the_host(call, state):
    call.ends.max().item()
    hal_reference.topk(call)


def uses_the_default_stream(call, state):
    with torch.cuda.stream(torch.cuda.default_stream()):
        hal_reference.topk(call)


def shares_scratch_between_streams(call, state):
    state.scores = torch.empty_like(call.scores) if state.scores is None else state.scores
    state.scores.copy_(call.scores)
    torch.cuda._sleep(1_000_000)
    hal_reference.topk(call._replace(scores=state.scores))


def plans_outside_the_graph(call, state):
    if not torch.cuda.is_current_stream_capturing():
        state.ends.append(call.ends.clone())
    hal_reference.topk(call._replace(ends=state.ends[-1]))


def ignores_the_workspace(call, state):
    hal_reference.topk(call._replace(workspace_bytes=2**40))


@needs_gpu
@pytest.mark.parametrize(
    ("fault", "case", "clause"),
    [
        (reads_lengths_on_the_host, "no-host-sync/short", "no host sync"),
        (uses_the_default_stream, "current-stream/short", "current stream"),
        (shares_scratch_between_streams, "two-streams/short", "two streams"),
        (plans_outside_the_graph, "graph-replay/short", "graph replay"),
        (ignores_the_workspace, "bounded-memory/stable", "bounded memory"),
    ],
)
def test_a_fault_is_caught_on_the_gpu(acme, judge, fault, case, clause):
    state = types.SimpleNamespace(scores=None, ends=[])
    acme.platform(device_type="cuda")
    acme.kernel("right", graph_safe=True)
    acme.kernel("wrong", lambda call: fault(call, state), graph_safe=True)
    assert judge(acme.registry(), "acme", "right", case) == (Status.PASSED, "")
    status, reason = judge(acme.registry(), "acme", "wrong", case)
    assert (status, reason[: len(clause)]) == (Status.FAILED, clause)
