"""The calls that tuning checks and times: each signature of a model, with each option, and at a grid of sizes."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hal.caches import Cache
from hal.kernels.declarations import Platform
from hal.kernels.tuned import Size, bucket, signature, size_of
from hal.model.choices import Choices
from hal.model.layers.base import Sampler
from hal.model.spec import ModelSpec
from hal.ops import OPERATIONS
from hal.ops.mla_prefill import Layer
from hal.replay.compact import tensors_in
from hal.tuning.inputs import Inputs, Step

SEQUENCES = (1, 8, 64, 256)
CONTEXTS = (512, 4096, 32768)
CHUNKS = (256, 2048, 8192)  # the tokens of a prompt, alone or beside decodes
BESIDE_A_CHUNK = (0, 63)  # decodes
MAX_KEYS = 1 << 18  # of all the sequences that are not the longest
MAX_BYTES = 3 << 29  # of one call's tensors
# The operations that get no prompts.
PROMPTLESS = ("decode", "mla_decode", "find_prefixes", "recurrent_kda", "recurrent_conv")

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

    def timed_steps(self) -> dict[Size, Step]:
        """Return one step for each bucket of sizes. The first three are the smallest, the widest and the longest."""
        steps: dict[object, tuple[Size, Step]] = {}
        for step in self._grid():
            arguments, call = next(self.calls(self.variants[0], step, META))
            if nbytes(arguments, call) <= MAX_BYTES:
                steps.setdefault(bucket(*size_of(call)), (Size(*size_of(call)), step))
        if not (sizes := dict(steps.values())):
            return {}
        extremes = min(sizes), max(sizes), max(sizes, key=lambda size: size.tokens * (size.context + 1))
        return {size: sizes[size] for size in [*extremes, *sizes]}

    def _grid(self) -> Iterator[Step]:
        spec = self.spec
        for context in sorted({min(context, spec.max_context) for context in CONTEXTS}):
            for sequences, queries in itertools.product(SEQUENCES, sorted({1, spec.speculative_tokens + 1})):
                yield _step([queries] * min(sequences, spec.max_batch), context)
            for decodes, chunk in itertools.product(BESIDE_A_CHUNK, () if self.op in PROMPTLESS else CHUNKS):
                decodes = min(decodes, spec.max_batch - 1)
                yield _step([min(chunk, spec.max_tokens - decodes, spec.max_context), *[1] * decodes], context)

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


def _step(q_lens: list[int], context: int) -> Step:
    """Give the first sequence the whole context, and the others uneven lengths, as in a server."""
    rng, most = random.Random(0), min(context, MAX_KEYS // len(q_lens))
    lengths = [context, *(rng.randint(most // 4, most) for _ in q_lens[1:])]
    return Step(q_lens, list(map(max, q_lens, lengths)))
