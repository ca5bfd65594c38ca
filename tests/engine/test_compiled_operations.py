"""Every operation inside `torch.compile`, in one graph for all steps, and as an operator that keeps torch's rules."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hal

BACKEND = hal.get_backend()
FP8 = torch.float8_e4m3fn
LATER_STEPS = [((90, 12, 33), (1, 3, 8)), ((40, 41, 42, 9), (3, 3, 5, 9))]


@pytest.fixture(autouse=True)
def forget_compilations():
    torch.compiler.reset()


class Operators(TorchDispatchMode):
    """Notes the calls of hal's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "hal":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@torch._dynamo.config.patch(specialize_float=True)  # or torch traces twice, to learn that it must
def test_one_graph_serves_every_step_and_its_operator_passes_opcheck(op, Step, outcome):
    method, seen = getattr(BACKEND, op), Operators()

    def noting(graph, inputs):
        def run(*inputs):
            with seen:
                return graph(*inputs)

        return run

    def agrees(step):
        arguments = getattr(step, op)()
        torch.testing.assert_close(outcome(compiled, op, arguments), outcome(method, op, arguments), rtol=0, atol=0)

    compiled = torch.compile(lambda **arguments: method(**arguments), fullgraph=True, dynamic=True, backend=noting)
    agrees(Step(device=BACKEND.device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in LATER_STEPS:
            agrees(Step(*lengths, BACKEND.device))
    assert [operator.name() for operator, _ in seen.calls] == [f"hal::{op}"] * 3
    operator, (backend, kernel, form, read, *others) = seen.calls[0]
    read = [tensor.bfloat16() if tensor.dtype == FP8 else tensor for tensor in read]  # opcheck cannot compare FP8
    torch.library.opcheck(operator, (backend, kernel, form, read, *others))
