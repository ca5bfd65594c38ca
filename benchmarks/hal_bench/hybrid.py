"""The prefill of the delta rule, and the convolution before it. Every sequence goes on from a stored state."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from hal_bench import parse_fields, timing
from hal_bench.kimi import DTYPES, InPlace, delta_inputs, last_head

SAMPLED_CHANNELS = 64


class PrefillShape(NamedTuple):
    heads: int
    prompts: int
    length: int
    head_size: int = 128
    dtype: str = "float32"  # of the state; the activations are bf16
    key_heads: int | None = None  # makes it Gated DeltaNet, with one softplus gate for each head


class ConvShape(NamedTuple):
    channels: int
    batch: int
    tokens: int = 1  # of each sequence
    width: int = 4
    dtype: str = "bfloat16"


class Stateful(InPlace):
    """A workload whose sequences have one length, and one slot each."""

    def check(self, **options: Any) -> None:
        # Repeating a prompt leaves the state as it is, which would hide a kernel that does not store it.
        self.inputs[-1]["state"].normal_(generator=self._generator)
        super().check(**options)

    def _indices(self, sequences: int, length: int) -> dict[str, Any]:
        slots = 1 + torch.randperm(sequences, generator=self._generator, dtype=torch.int32, device=self.device)
        starts = torch.arange(0, sequences * length + 1, length, dtype=torch.int32, device=self.device)
        initial = {"initial_indices": slots} if self.op.startswith("chunked") else {}
        return {"cu_seqlens": starts, "state_indices": slots, **initial}

    def _last_sequence(self, arguments: dict[str, Any], length: int) -> dict[str, Any]:
        """Return its indices, and a state of only the null slot and its own."""
        slots = dict.fromkeys(arguments.keys() & {"state_indices", "initial_indices"}, torch.tensor([1]))
        state = arguments["state"][[0, int(arguments["state_indices"][-1])]]
        return {"cu_seqlens": torch.tensor([0, length]), **slots, "state": state}


class ChunkedKDA(Stateful):
    op = "chunked_kda"
    example = "heads=32,prompts=1,length=8192,key_heads=16"
    grids: ClassVar = {
        "accelerator": [
            *(PrefillShape(*sizes) for sizes in [(12, 1, 8192), (12, 16, 512), (96, 1, 8192)]),
            *(PrefillShape(32, *sizes, key_heads=16) for sizes in [(1, 512), (1, 8192), (16, 512)]),
            PrefillShape(8, 1, 32768, key_heads=2),
        ],
        "cpu": [PrefillShape(2, 1, 128)],
    }

    def __init__(self, shape: PrefillShape, device: torch.device) -> None:
        super().__init__(shape, device)
        heads, prompts, length, size, dtype, _ = shape
        tokens, indices = prompts * length, self._indices(prompts, length)
        draw = functools.partial(delta_inputs, self._gaussian, shape, tokens, prompts + 1)
        first, self.out = draw(), self._gaussian(tokens, heads, size, dtype=torch.bfloat16)
        self.nbytes = 2 * prompts * heads * size * size * DTYPES[dtype].itemsize + self.out.nbytes
        self.nbytes += sum(first[name].nbytes for name in ("q", "k", "v", "raw_g"))
        self.flops = 6 * tokens * heads * size * size  # only the three products with the state
        self.inputs = [first | indices, *(draw() | indices for _ in range(1, timing.copies(self.nbytes)))]

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> PrefillShape:
        return PrefillShape(**parse_fields(fields, PrefillShape, DTYPES))

    def _sample(self, arguments: dict[str, Any]) -> dict[str, Any]:
        sequence = self._last_sequence(arguments, self.shape.length)
        return last_head(arguments, self.shape.length) | sequence | {"state": sequence["state"][:, -1:]}

    def _verify(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        from hal_conformance.chunked_kda.problem import ChunkedKDAProblem

        ChunkedKDAProblem(before).check(after)


class Conv(Stateful):
    def __init__(self, shape: ConvShape, device: torch.device) -> None:
        super().__init__(shape, device)
        channels, batch, tokens, width, dtype = shape
        draw, indices = functools.partial(self._gaussian, dtype=DTYPES[dtype]), self._indices(batch, tokens)
        is_decode = self.op == "recurrent_conv"
        rows = width - 1 + (tokens - 1) * is_decode
        if is_decode and tokens == 1:
            indices["cu_seqlens"] = None
        self.out = draw(batch * tokens, channels)
        self.nbytes = (batch * (2 * tokens + width - 1 + rows) + width) * channels * self.out.itemsize
        self.inputs = [
            {"x": draw(*self.out.shape), "weight": draw(channels, width), "state": draw(batch + 1, rows, channels)}
            | {"bias": None, "activation": "silu", **indices}
            for _ in range(timing.copies(self.nbytes))
        ]

    @classmethod
    def parse(cls, fields: Mapping[str, str]) -> ConvShape:
        return ConvShape(**parse_fields(fields, ConvShape, DTYPES))

    def _sample(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the last channels of the last sequence."""
        sequence, own = self._last_sequence(arguments, self.shape.tokens), slice(-SAMPLED_CHANNELS, None)
        rows = {name: arguments[name][-self.shape.tokens :, own] for name in ("x", "out")}
        return arguments | sequence | rows | {"weight": arguments["weight"][own], "state": sequence["state"][..., own]}

    def _verify(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        from hal_conformance.conv.problem import ConvProblem

        ConvProblem(before).check(after)


class ChunkedConv(Conv):
    op = "chunked_conv"
    example = "channels=8192,batch=1,tokens=8192"
    grids: ClassVar = {
        "accelerator": [ConvShape(8192, 1, 512), ConvShape(8192, 1, 8192), ConvShape(2048, 16, 512, 3)],
        "cpu": [ConvShape(1024, 2, 64)],
    }


class RecurrentConv(Conv):
    op = "recurrent_conv"
    example = "channels=8192,batch=32,tokens=4"
    grids: ClassVar = {
        "accelerator": [ConvShape(8192, *sizes) for sizes in [(1, 1), (64, 1), (256, 1), (32, 4)]],
        "cpu": [ConvShape(1024, 8)],
    }
