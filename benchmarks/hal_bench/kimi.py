"""The attention residual and the delta rule's decode, as a layer calls them, into an output that already exists."""

import abc
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from hal.validation import FLOATS
from hal_bench import KeywordWorkload, parse_fields, timing

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
EPS, LOWER_BOUND, LEAST_CAPACITY = 1e-5, -5.0, 8


class InPlace(KeywordWorkload):
    """A workload whose calls update their inputs. `check` therefore saves the inputs and repeats the last call."""

    def check(self, **options: Any) -> None:
        """Check that the whole output is finite, and compare a slice of the call with the oracle."""
        if not self.out.isfinite().all():
            raise AssertionError("the output is not finite")
        arguments = self.inputs[-1] | {"out": self.out.fill_(math.nan)}
        before = _copied(self._sample(arguments))
        self._call(**arguments)
        self._verify(before, _copied(self._sample(arguments)))

    @abc.abstractmethod
    def _sample(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return a slice of the arguments that is a valid call itself, and small enough for the oracle."""

    @abc.abstractmethod
    def _verify(self, before: dict[str, Any], after: dict[str, Any]) -> None: ...

    def _gaussian(self, *size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(size, generator=self._generator, dtype=dtype, device=self.device)


def _copied(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.to("cpu", copy=True) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


class ResidualShape(NamedTuple):
    tokens: int
    blocks: int
    hidden: int = 7168
    dtype: str = "bfloat16"


class AttnRes(InPlace):
    """`attn_res` with a delta and the output norm."""

    op = "attn_res"
    example = "tokens=64,blocks=8,hidden=7168,dtype=bfloat16"
    grids: ClassVar = {
        "accelerator": [ResidualShape(*sizes) for sizes in [(1, 8), (64, 4), (64, 8), (4096, 4), (4096, 8)]],
        "cpu": [ResidualShape(1, 8), ResidualShape(16, 4)],
    }

    def __init__(self, shape: ResidualShape, device: torch.device) -> None:
        super().__init__(shape, device)
        draw = functools.partial(self._gaussian, dtype=DTYPES[shape.dtype])
        tokens, blocks, hidden, _ = shape
        self.out = draw(tokens, hidden)
        self.nbytes = (blocks + 4) * self.out.nbytes
        layer = {
            "norm_weight": draw(hidden),
            "qk_weight": draw(hidden) / hidden**0.5,
            "output_norm_weight": draw(hidden),
        }
        scalars = {"num_blocks": blocks, "block_write_idx": -1, "eps": EPS, "output_norm_eps": EPS}
        bank = tokens, max(blocks, LEAST_CAPACITY), hidden
        self.inputs = [
            {"prefix": draw(tokens, hidden), "delta": draw(tokens, hidden), "blocks": draw(*bank), **layer, **scalars}
            for _ in range(timing.copies(self.nbytes))
        ]

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> ResidualShape:
        return ResidualShape(**parse_fields(fields, ResidualShape, DTYPES))

    def _sample(self, arguments: dict[str, Any]) -> dict[str, Any]:
        ends = slice(None, None, max(1, self.shape.tokens - 1))
        return arguments | {name: arguments[name][ends] for name in ("prefix", "delta", "blocks", "out")}

    def _verify(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        from hal_conformance.attn_res.problem import AttnResProblem

        AttnResProblem(before).check(after)


class KDAShape(NamedTuple):
    heads: int
    batch: int
    steps: int = 1
    head_size: int = 128
    dtype: str = "float32"  # of the state; the activations are bf16
    key_heads: int | None = None  # makes it Gated DeltaNet, with one softplus gate for each head


def delta_inputs(gaussian: Callable[..., torch.Tensor], shape: Any, tokens: int, slots: int) -> dict[str, Any]:
    """Draw the arguments of the delta rule from `q` to `state`."""
    heads, size, draw = shape.heads, shape.head_size, functools.partial(gaussian, dtype=torch.bfloat16)
    gates = [heads] if shape.key_heads else [heads, size]
    return {
        **{name: draw(tokens, shape.key_heads or heads, size) for name in "qk"},
        "v": draw(tokens, heads, size),
        "raw_g": draw(tokens, *gates),
        "raw_beta": draw(tokens, heads),
        "A_log": draw(heads, dtype=torch.float32),
        "dt_bias": draw(math.prod(gates), dtype=torch.float32),
        "lower_bound": None if shape.key_heads else LOWER_BOUND,
        "state": draw(slots, heads, size, size, dtype=DTYPES[shape.dtype]),
    }


def last_head(arguments: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Return the last head of the last `tokens`, in `out` and in the arguments from `q` to `lower_bound`."""
    heads = len(arguments["A_log"])
    return {
        **{name: arguments[name][-tokens:, -1:] for name in ("q", "k", "v", "raw_g", "raw_beta", "out")},
        **{name: arguments[name].view(heads, -1)[-1] for name in ("A_log", "dt_bias")},
        "lower_bound": arguments["lower_bound"],
    }


class RecurrentKDA(InPlace):
    """`recurrent_kda` on shuffled state slots."""

    op = "recurrent_kda"
    example = "heads=12,batch=32,steps=4,head_size=128,dtype=float32"
    grids: ClassVar = {
        "accelerator": [
            *(KDAShape(*sizes) for sizes in [(12, 1, 4), (12, 32, 4), (12, 128, 1), (12, 128, 4), (96, 32, 4)]),
            *(KDAShape(32, *sizes, key_heads=16) for sizes in [(1, 1), (64, 1), (32, 4)]),
        ],
        "cpu": [KDAShape(12, 1, 4), KDAShape(12, 4, 1)],
    }

    def __init__(self, shape: KDAShape, device: torch.device) -> None:
        super().__init__(shape, device)
        heads, batch, steps, size, dtype, key_heads = shape
        tokens = batch * steps
        self.out = self._gaussian(tokens, heads, size, dtype=torch.bfloat16)
        self.nbytes = (batch + tokens) * heads * size * size * DTYPES[dtype].itemsize
        self.nbytes += self.out.nbytes // heads * (2 * (heads + key_heads) if key_heads else 5 * heads)
        order = torch.randperm(tokens, generator=self._generator, dtype=torch.int32, device=device)
        shared = {
            "cu_seqlens": torch.arange(0, tokens + 1, steps, dtype=torch.int32, device=device),
            "state_indices": 1 + order.view(batch, steps),
            "num_accepted_tokens": order.new_ones(batch),
        }
        self.inputs = [
            delta_inputs(self._gaussian, shape, tokens, tokens + 1) | shared for _ in range(timing.copies(self.nbytes))
        ]

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> KDAShape:
        return KDAShape(**parse_fields(fields, KDAShape, DTYPES))

    def _sample(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the last head of the last sequence, with a state of only its own slots and the null slot."""
        steps, slots = self.shape.steps, arguments["state_indices"][-1].tolist()
        return {
            **last_head(arguments, steps),
            "state": arguments["state"][[0, *slots], -1:],
            "cu_seqlens": torch.tensor([0, steps]),
            "state_indices": torch.arange(1, steps + 1)[None],
            "num_accepted_tokens": None,
        }

    def _verify(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        from hal_conformance.recurrent_kda.problem import KDAProblem

        KDAProblem(before).check(after)
