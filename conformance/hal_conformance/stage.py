"""One problem on a device, with the checks that every call gets."""

from collections.abc import Callable

import torch

from hal_conformance.memory import POISON, Region, bytes_of, place, poison, same_bits
from hal_conformance.problem import Problem, Spread, Tensors
from hal_conformance.violation import Violation


class Stage:
    def __init__(self, problem: Problem, operation: Callable[..., object], device: torch.device) -> None:
        self.problem = problem
        self.arguments = {**problem.inputs, **problem.outputs}
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs: dict[str, torch.Tensor] = {}
        self._operation = operation
        self._regions: dict[str, Region] = {}
        for name, value in self.arguments.items():
            if isinstance(value, torch.Tensor | Spread):
                output = name in problem.outputs
                tensors = self.outputs if output else self.inputs
                tensors[name], self._regions[name] = place(value, device, output=output)
        self.arguments |= self.inputs | self.outputs

    def launch(self, **instead: torch.Tensor) -> None:
        """Make the call, and wait for nothing."""
        self._operation(**self.arguments | instead)

    def launch_afresh(self) -> Tensors:
        """As `launch`, into new outputs, so that many calls can be under way at once."""
        results = {name: poison(out.new_empty(out.shape)) for name, out in self.outputs.items()}
        self.launch(**results)
        return results

    def run(self, **instead: torch.Tensor) -> Tensors:
        """Make the call, check all that it did, and return the outputs."""
        self.launch(**instead)
        return self.verify()

    def verify(self) -> Tensors:
        results = self.collect()
        self.problem.check(results)
        return results

    def collect(self) -> Tensors:
        """Check that the outputs were written and nothing else was. Returns them, and leaves poison in their place."""
        results = {name: out.clone() for name, out in self.outputs.items()}
        for name, out in self.outputs.items():
            unwritten = (bytes_of(out) == POISON).all(-1)
            if unwritten.any():
                raise Violation("output written", f"{name}{unwritten.nonzero()[0].tolist()} still holds the poison")
            poison(out)
        for name, region in self._regions.items():
            if region.is_intact():
                continue
            if name in self.outputs:
                raise Violation("guard bytes", f"memory around {name} was written")
            raise Violation("inputs unchanged", f"{name}, or memory around it, was written")
        return results

    def expect_again(self, results: Tensors, first: Tensors) -> None:
        """Check the `results` of a later call against the verified ones of the `first`."""
        if same_bits(results, first) or same_bits(self.problem.canonical(results), self.problem.canonical(first)):
            return
        self.problem.check(results)
        if self.problem.repeatable:
            raise Violation("same result", "two calls with the same arguments differ")

    def load(self, other: "Stage") -> None:
        """Take on the problem of `other`, which has the same layout, in place and on the current stream."""
        self.problem = other.problem
        for name, (live, _) in list(self._regions.items()):
            before = other._regions[name].before
            self._regions[name] = Region(live.copy_(before), before)
