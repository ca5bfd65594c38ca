"""The calls that tuning checks and times: each signature of a model, with each option."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hal.caches import Cache
from hal.kernels.declarations import Platform
from hal.kernels.tuned import Bucket, Size, bucket, signature, size_of
from hal.model.choices import Choices
from hal.model.layers.base import Sampler
from hal.model.spec import ModelSpec
from hal.ops import OPERATIONS
from hal.ops.mla_prefill import Layer
from hal.replay.compact import tensors_in
from hal.tuning import grid
from hal.tuning.grid import Point
from hal.tuning.inputs import Inputs, Step

MAX_BYTES = 3 << 29  # of one call's tensors
# The operations that get no prompts.
PROMPTLESS = ("decode", "mla_decode", "find_prefixes", "recurrent_kda", "recurrent_conv")
# Engines give large batches of decodes to `mla_decode`. The reference `mla_prefill` would take many seconds on one, as
# it expands the latents of every sequence.
MAX_SEQUENCES = {"mla_prefill": 8}

META = torch.device("meta")

Variant = Mapping[str, int]
"""The choices of a sampler that differ from its usual ones."""


@dataclasses.dataclass(frozen=True)
class Sample:
    """The calls of one signature."""

    op: str
    sampler: Sampler
    spec: ModelSpec
    platform: Platform
    workspace_bytes: int
    signature: str = ""
    variants: tuple[Variant, ...] = ()  # the first is timed, and each other one has other options

    def calls(self, variant: Variant, step: Step, device: torch.device) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yield the arguments and the record of one call after another, each on new tensors."""
        inputs = Inputs(self.spec, self.platform, Choices(variant), step, device)
        return (self._build(inputs) for _ in itertools.count())

    def edge_step(self) -> Step:
        """Return a small step with odd lengths and NaN in unused slots, and an empty sequence and padding if it may."""
        if self.op in PROMPTLESS:
            drafts = self.spec.speculative_tokens
            return Step([drafts + 1] * 3, [drafts + 131, drafts + 1, drafts + 37], is_poisoned=True)
        return Step([1, 0, 19, 3], [131, 0, 37, 3], padding=2, is_poisoned=True)

    def points(self) -> list[Point]:
        """Return a point for each bucket of the coarse grid. The first three are the smallest, widest and longest."""
        buckets: dict[Bucket, tuple[Size, Point]] = {}
        max_batch = min(self.spec.max_batch, MAX_SEQUENCES.get(self.op, self.spec.max_batch))
        for point in grid.coarse(self.spec, self.op not in PROMPTLESS, max_batch):
            if size := self.size_at(point):
                buckets.setdefault(bucket(*size), (size, point))
        if not (points := dict(buckets.values())):
            return []
        extremes = min(points), max(points), max(points, key=lambda size: size.tokens * (size.context + 1))
        return [points[size] for size in dict.fromkeys([*extremes, *points])]

    def size_at(self, point: Point) -> Size | None:
        """Return the size of the call at `point`, or None if its tensors are too large to time."""
        arguments, call = next(self.calls(self.variants[0], point.step(self.spec), META))
        return Size(*size_of(call)) if nbytes(arguments, call) <= MAX_BYTES else None

    def on_meta(self) -> list[Any]:
        """Return the calls at `edge_step` and at `points` on the meta device, so that plugins can compile for them."""
        steps = [(variant, self.edge_step()) for variant in self.variants]
        steps += [(self.variants[0], point.step(self.spec)) for point in self.points()]
        return [next(self.calls(variant, step, META))[1] for variant, step in steps]

    def _build(self, inputs: Inputs) -> tuple[dict[str, Any], Any]:
        operation = OPERATIONS[self.op]
        arguments = {**operation.defaults, **self.sampler(inputs)}
        if isinstance(layer := arguments.get("kv_b_proj"), Layer):  # the sampler's own computes nothing
            weight = inputs.tensor("kv_b_proj", *layer.shape)
            arguments["kv_b_proj"] = Layer(functools.partial(torch.nn.functional.linear, weight=weight), layer.shape)
        return arguments, operation.prepare(self.workspace_bytes, **arguments)

    def by_signature(self) -> Iterator["Sample"]:
        """Yield a sample for each signature of the sampler, found by changing one of its choices at a time."""
        found: dict[str, dict[frozenset[str], Variant]] = {}
        pending: list[Variant] = [{}]
        for variant in pending:  # the list grows in this loop
            choices = Choices(variant)
            _, call = self._build(Inputs(self.spec, self.platform, choices, self.edge_step(), META))
            if (name := signature(call)) not in found:
                pending += choices.neighbours()
            found.setdefault(name, {}).setdefault(frozenset(call.options()), variant)
        for name, variants in found.items():
            yield dataclasses.replace(self, signature=name, variants=tuple(variants.values()))


def of_model(spec: ModelSpec, platform: Platform, workspace_bytes: int) -> list[Sample]:
    found: dict[str, Sample] = {}
    for samplers in spec.samplers():
        for op, sampler in samplers.items():
            for sample in Sample(op, sampler, spec, platform, workspace_bytes).by_signature():
                found.setdefault(sample.signature, sample)
    return list(found.values())


def nbytes(arguments: Mapping[str, Any], call: Any) -> int:
    """Return the size of a call's inputs and results."""
    caches = [[*value.stored().values()] for value in arguments.values() if isinstance(value, Cache)]
    return sum(tensor.nbytes for value in [*arguments.values(), *caches, call.result] for tensor in tensors_in(value))
