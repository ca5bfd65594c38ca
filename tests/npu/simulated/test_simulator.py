"""The simulated card shows the faults that it is there to show."""

import math

import pytest
import torch
import torch_npu

import hal
import hal_reference
from ascend_simulator import runtime

pytestmark = pytest.mark.usefixtures("only_on_a2")

# In torch-npu 2.10 the fallback fails before its sync, as the simulator lacks its copy back to the device.
FALLBACK = "_copy_from_and_resize" if torch.__version__ < "2.11" else "aclrtSynchronize"
FAULTS = {
    "item": (lambda x: x[0, 0].item(), "aclrtSynchronize"),
    "boolean mask": (lambda x: x[x > 2], "aclrtSynchronize"),
    "cpu fallback": (lambda x: x.scatter_reduce(1, x.long() % 2, x, "amax"), FALLBACK),
    "upload": (lambda x: torch.ones(2).to(x.device, non_blocking=True), "aclrtMemcpy|aclrtSynchronize"),
    "aclop": (lambda x: torch_npu.npu_sort_v2(x), "aclop|has no stand-in"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_call_fails_if_a_graph_could_not_hold_it(acme, scores, name):
    fault, message = FAULTS[name]
    acme.platform(device_type="npu")
    acme.kernel("faulty", lambda call: (fault(call.scores), hal_reference.topk(call)))
    acme.kernel("sound")
    backend = acme.backend()
    assert backend.topk(scores.npu(), 2, order="index", kernel="sound").tolist() == [[1, 3], [0, 4]]
    with pytest.raises((AssertionError, NotImplementedError), match=message):
        backend.topk(scores.npu(), 2, kernel="faulty")


def test_an_upload_from_pinned_memory_is_allowed_outside_a_capture_only():
    source, target = torch.arange(3).pin_memory(), torch.zeros(3, dtype=torch.int64).npu()
    with runtime.tracing() as trace:
        target.copy_(source, non_blocking=True)
    assert (trace, target.tolist()) == (["pinnedUpload"], [0, 1, 2])
    with pytest.raises(RuntimeError, match="a graph cannot hold"), torch.npu.graph(torch.npu.NPUGraph()):
        target.copy_(source, non_blocking=True)


def test_fp8_is_moved_but_not_cast():
    values = torch.ones(4).to(torch.float8_e4m3fn).npu()
    assert values.clone().cpu().float().tolist() == [1] * 4
    for cast in (values.float, lambda: values.copy_(torch.ones(4).npu())):
        with pytest.raises(RuntimeError, match="cannot cast"):
            cast()


def test_the_trace_names_what_runs_on_the_ai_cpu():
    x = torch.arange(4).npu()
    with runtime.tracing() as trace:
        (x > 1).cumsum(0), (x > 1).cumsum(0, dtype=torch.int32), torch.searchsorted(x, x)
        x.cummax(0), x.sort(), x.float().sort()
    slow = [name.removeprefix("aiCpu:") for name in trace if name.startswith("aiCpu")]
    assert slow == ["cumsum", "searchsorted", "_cummax_helper", "sort"]


def test_checked_calls_may_sync(backend, scores):
    with hal.checked(), runtime.tracing() as trace:
        backend.topk(scores.npu(), 2, ends=torch.tensor([5, 3]).npu())
    assert runtime.uncapturable(trace)


def test_captured_work_runs_only_in_a_replay():
    x, graph = torch.ones(3).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.mul_(2).add_(1)
    assert x.tolist() == [1] * 3
    graph.replay()
    graph.replay()
    assert x.tolist() == [7] * 3


def test_a_capture_refuses_a_sync():
    x = torch.ones(3).npu()
    with pytest.raises(RuntimeError, match="a graph cannot hold"), torch.npu.graph(torch.npu.NPUGraph()):
        x.sum().item()


ODD = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0, 3e38, 0.1])
PICKS = torch.randint(len(ODD), (3, 400), generator=torch.Generator().manual_seed(0))
SHORTCUTS = {
    "sort": (lambda x: x.sort(stable=True), ODD[PICKS]),
    "sort down": (lambda x: x.sort(stable=True, descending=True), ODD[PICKS]),
    "rows": (lambda x: [x[1:, ::2][x[:2, :3, 0] % 2, x[:2, :3, 1] % 3]], torch.arange(288).view(3, 6, 16) * 7 % 101),
}


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_gives_the_bits_of_torchs_kernel(name):
    operation, x = SHORTCUTS[name]
    for ours, torchs in zip(operation(x.npu()), operation(x), strict=True):
        assert torch.equal(ours.cpu().view(torch.uint8), torchs.view(torch.uint8))
