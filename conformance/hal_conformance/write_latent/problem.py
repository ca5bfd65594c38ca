"""A call of `write_mla` or `write_indexer` with its expected result."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import hal
from hal_conformance.harness.golden import load_golden
from hal_conformance.harness.memory import bytes_of
from hal_conformance.harness.problem import Problem, Tensors, plain
from hal_conformance.harness.violation import Violation
from hal_conformance.write_kv.problem import compare, dense_slots
from hal_conformance.write_latent.oracle import Stored, oracle, unpack

PACKED = "cache.packed"  # the part that holds a whole cache in vLLM's packed bytes


class WriteProblem(Problem):
    def __init__(self, parts: Mapping[str, Any]) -> None:
        """`parts` make up the arguments of `Backend.write_mla`, or with `keys` of `Backend.write_indexer`."""
        self._plain = {name: plain(part) for name, part in parts.items()}
        self._new = {name: self._plain[name] for name in ("latent", "rope", "keys") if name in parts}
        tensors = {name: part for name, part in self._plain.items() if isinstance(part, torch.Tensor)}
        pools = [name for name, part in tensors.items() if name.startswith("cache.") and part.ndim]
        self.updated = {name: parts[name] for name in pools}
        self.inputs = {name: part for name, part in parts.items() if name not in pools}
        kind: Any = hal.IndexerCache if "keys" in parts else hal.MLACache
        self.classes = {"cache": kind.from_packed if PACKED in parts else kind}
        self._slots = dense_slots(parts["slots"], parts[pools[0]])
        self._places = self._plain[pools[0]].shape[:-1]
        self._channels = sum(rows.shape[1] for rows in self._new.values())
        self.work = len(self._slots) * 4 * self._channels
        self.empty = not (self._slots and self._places.numel())

    @property
    def written_bytes(self) -> int:
        return len(self._slots) * self._channels

    @functools.cached_property
    def expected(self) -> dict[str, Stored]:
        return oracle(_cache(self._plain), self._new, self._plain["scale_format"])

    def check(self, results: Tensors) -> None:
        size = self._places.numel()
        rows = [row for row, slot in enumerate(self._slots) if 0 <= slot < size]
        slots = [self._slots[row] for row in rows]
        written = torch.zeros(size, dtype=torch.bool)
        written[slots] = True
        before, got = _cache(self._plain), _cache({name: result.cpu() for name, result in results.items()})
        for name, (values, free) in self.expected.items():
            if values.shape[1]:
                after = before[name].reshape(size, values.shape[1]).clone()
                free_after = torch.zeros(after.shape, dtype=torch.bool)
                bytes_of(after)[slots], free_after[slots] = bytes_of(values)[rows], free[rows]
                compare(f"cache.{name}", got[name].reshape(after.shape), after, written, free_after)


def _cache(parts: Mapping[str, Any]) -> dict[str, Any]:
    if PACKED in parts:
        return unpack(parts[PACKED])
    return {name.removeprefix("cache."): part for name, part in parts.items() if name.startswith("cache.")}


class GoldenProblem(WriteProblem):
    """A write into a zeroed cache, whose expected bytes come from another project instead of the oracle."""

    def __init__(self, answer: torch.Tensor, **parts: torch.Tensor) -> None:
        super().__init__({PACKED: torch.zeros_like(answer), "scale_format": "ue8m0", **parts})
        self._answer = answer

    def check(self, results: Tensors) -> None:
        got = results[PACKED].cpu()
        if (wrong := got != self._answer).any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise Violation("bytes", f"expected {self._answer[at]:#04x} at {list(at)}, got {got[at]:#04x}")


def golden_mla(_: np.random.Generator) -> GoldenProblem:
    golden = load_golden("mla_fp8_cache.npz")
    latent, rope = golden["kv"].flatten(0, 1).bfloat16().split([512, 64], 1)
    return GoldenProblem(golden["cache_bytes"], latent=latent, rope=rope, slots=torch.arange(len(latent)))


def golden_v4(_: np.random.Generator) -> GoldenProblem:
    golden = load_golden("next/v4_fp8_cache.npz")
    answer = golden["cache_bytes"].unflatten(1, (int(golden["page_size"]), 584))
    latent, rope = golden["kv"].bfloat16().split([448, 64], 1)
    return GoldenProblem(answer, latent=latent, rope=rope, slots=golden["slot_mapping"])


def golden_indexer(_: np.random.Generator) -> GoldenProblem:
    golden = load_golden("indexer_paged.npz")
    answer = golden["cache_bytes"].unflatten(1, (int(golden["page_size"]), 132))
    return GoldenProblem(answer, keys=golden["k"].bfloat16(), slots=golden["slot_mapping"])
