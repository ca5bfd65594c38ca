"""The recipe of an MLA call: its sizes and options, from which a seed generates the tensors."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from hal_conformance.attention.paging import GARBAGE, Paged
from hal_conformance.attention.patterns import Tokens
from hal_conformance.attention.recipe import Layout, Placed, Sequences
from hal_conformance.harness.caches import FP8, INT8_STEP, in_int8_steps
from hal_conformance.harness.views import viewed
from hal_conformance.mla.layers import Linear
from hal_conformance.mla.picks import Pick, draw, top
from hal_conformance.mla.problem import MLAProblem

ONE_SCALE = 0.7
REAL: dict[str, Any] = {"sizes": (512, 64), "head_sizes": (128, 128)}  # DeepSeek's sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Sequences):
    op: Literal["mla_decode", "sparse_mla", "mla_prefill"] = "mla_decode"
    heads: int = 4
    sizes: tuple[int, int] = (128, 32)  # Dc and Dr
    packed: bool = True  # whether the cache is one tensor
    # one scale for the cache, as a float or a tensor, or per-tile scales in ue8m0, in fp32 or as exponent bytes
    fp8: Literal["float", "tensor", "ue8m0", "fp32", "exponents"] | None = None
    fp8_rope: bool = False
    fp8_q: bool = False  # in `mla_decode`, with `fp8_rope`
    int8: bool = False  # with per-tile scales: whether the latent is int8 in place of FP8
    scales_last: bool = False  # in a packed row with scales. Rows of int8 always have them last
    gain: float = 1.0  # an FP8 latent is stored multiplied by this, and its scales divide it out
    # In `sparse_mla`:
    k: int = 40
    picks: Sequence[Pick] = (top,)
    # In `mla_prefill`:
    head_sizes: tuple[int, int] = (32, 48)  # Dn and Dv
    layer: Callable[..., object] | None = None
    coarse: bool = True  # whether 16-bit latents and weights lie on a grid that makes their product exact

    def __call__(self, rng: np.random.Generator) -> MLAProblem:
        layout = self._lay_out(rng)
        (latent_size, rope_size), prefill = self.sizes, self.op == "mla_prefill"
        nope_size, value_size = self.head_sizes if prefill else (latent_size, latent_size)
        q = torch.full((layout.tokens, self.heads, rope_size + nope_size), math.nan)
        rows = torch.full((*layout.shape, rope_size + latent_size), self.unused)
        scales = torch.full((*layout.shape, self._tiles), self.unused)
        positions = torch.zeros(layout.tokens, self.k, dtype=torch.int64)  # padding rows select a real key
        used = torch.zeros(layout.shape, dtype=torch.bool)
        for sequence in (sequence for sequence in layout.sequences if sequence.rows):
            own, mine = self._own_rng(rng, sequence), slice(sequence.rows.start, sequence.rows.stop)
            q[mine], all_rows = self._tokens(own, sequence, q.shape[2])
            keys, slots = sequence.keys, sequence.slots
            if self.op == "sparse_mla":
                positions[mine] = draw(self.picks, own, len(sequence.rows), sequence.length, self.k)
                named = torch.isin(keys, positions[mine])
                keys, slots = keys[named], slots[named]
            rows.flatten(0, -2)[slots], used.view(-1)[slots] = all_rows[keys], True
            scales.flatten(0, -2)[slots] = self._tile_scales(own, sequence.length)[keys]

        q_rope, q_nope = (q.clamp(-448, 448).to(FP8) if self.fp8_q else q.to(self.dtype)).split(
            [rope_size, nope_size], -1
        )
        parts = self._cache(rows, scales) | layout.batch | self._common_parts(layout.tokens, self.heads, value_size)
        parts |= self._masks(layout)
        if self.scale is None:  # MLA has no default scale
            parts["scale"] = 1.1 * q.shape[2] ** -0.5
        if prefill:
            parts["q"] = torch.cat([q_nope, q_rope], -1)
            parts["kv_b_proj.weight" if self.layer else "kv_b_proj"] = self._weight().to(self.dtype)
        else:
            parts |= {"q_latent": q_nope.contiguous(), "q_rope": q_rope.contiguous()}
        if self.op == "sparse_mla":
            parts |= {"positions": positions.to(self.indices), **self._spoil_table(layout, used)}
        return MLAProblem(viewed(parts, self.views), self.layer or Linear)

    @property
    def _tiles(self) -> int:
        return self.sizes[0] // (64 if self.fp8 == "exponents" else 128)

    @property
    def _is_coarse(self) -> bool:
        return self.coarse and self.op == "mla_prefill" and self.dtype != torch.float32

    def _tokens(self, rng: np.random.Generator, sequence: Placed, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return queries and cache rows with the rope part first, since patterns set a score through channel 0."""
        shapes = (len(sequence.rows), self.heads, size), (sequence.length, 1, sum(self.sizes))
        q, rows = (torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes)
        latents = rows[..., self.sizes[1] :]
        self.pattern(Tokens(q, rows, latents))
        if self._is_coarse:
            latents.mul_(2).round_().div_(2)
        return q, rows[:, 0]

    def _tile_scales(self, rng: np.random.Generator, length: int) -> torch.Tensor:
        shape = length, self._tiles
        exponents = rng.uniform(-1, 0.5, shape) if self.fp8 == "fp32" else rng.integers(-1, 1, shape)
        return torch.from_numpy(2.0**exponents / self.gain).float()

    def _cache(self, rows: torch.Tensor, tile_scales: torch.Tensor) -> dict[str, Any]:
        latent_size, rope_size = self.sizes
        rope, latent = rows.split([rope_size, latent_size], -1)
        tiled = self.fp8 in ("ue8m0", "fp32", "exponents")
        if self.fp8 == "exponents":
            exponents = (127 + tile_scales.log2()).nan_to_num(255).round().to(torch.uint8)
            tile_scales = torch.nn.functional.pad(exponents, (0, -self._tiles % 8))
        if self.int8:
            latent, tile_scales = in_int8_steps(latent), tile_scales * INT8_STEP
        else:
            latent = (latent * self.gain).clamp(-448, 448).to(FP8) if self.fp8 else latent.to(self.dtype)
        rope = rope.to(FP8 if self.fp8_rope else torch.bfloat16 if tiled and self.packed else self.dtype)
        one = ONE_SCALE / self.gain
        scale = {"float": one, "tensor": torch.tensor(one)}.get(str(self.fp8))
        if not self.packed:
            fields = {
                "latent": latent.contiguous(),
                "rope": rope.contiguous(),
                "scales": tile_scales if tiled else scale,
            }
        elif self.fp8 == "exponents":  # a page holds all its tokens' values, and then their exponents
            values = torch.cat([latent.view(torch.uint8), rope.view(torch.uint8)], -1)
            fields = {"packed": torch.cat([values.flatten(1), tile_scales.flatten(1)], 1).unflatten(1, (-1, 584))}
        else:
            order = (latent, rope, tile_scales) if self.scales_last or self.int8 else (latent, tile_scales, rope)
            pieces = (
                [part.view(torch.int8 if self.int8 else torch.uint8) for part in order] if tiled else [latent, rope]
            )
            fields = {"packed": torch.cat(pieces, -1), "scales": scale, "latent_size": latent_size}
            fields |= {"rope_size": rope_size, "scales_last": self.scales_last}
        return {f"cache.{name}": part for name, part in fields.items()}

    def _weight(self) -> torch.Tensor:
        """Return `kv_b_proj`, the same in every problem. Each row sums to 1, so a constant latent expands to itself."""
        rng, latent_size = np.random.default_rng(0), self.sizes[0]
        count = self.heads * sum(self.head_sizes)
        if not self._is_coarse:
            weight = torch.from_numpy(rng.standard_normal((count, latent_size), np.float32)) / math.sqrt(latent_size)
            return weight - weight.mean(1, keepdim=True) + 1 / latent_size
        surplus = 1 << math.ceil(math.log2(latent_size) / 2)
        signs = np.resize([1] * surplus + [1, -1] * ((latent_size - surplus) // 2) + [0], latent_size)
        return torch.from_numpy(rng.permuted(np.tile(signs.astype(np.float32), (count, 1)), axis=1)) / surplus

    def _spoil_table(self, layout: Layout, used: torch.Tensor) -> dict[str, torch.Tensor]:
        """If the paging has `garbage`, return a table that also has it in place of each page that no query selects."""
        if not isinstance(self.paging, Paged) or not self.paging.garbage:
            return {}
        table = layout.batch["batch.page_table"]
        garbage = torch.from_numpy(np.resize(GARBAGE, table.shape)).to(table.dtype)
        return {"batch.page_table": table.where(torch.isin(table, used.any(1).nonzero()), garbage)}
