"""One layer's short convolution and delta rule, for a step that vLLM's `GDNAttentionMetadata` describes.

A step has up to three kinds of sequence: decodes with drafts, plain decodes and prompt chunks. Each kind is one *run*
of two calls, which read and write the states in vLLM's own pool. The first layer of a cache group finds the runs, and
the others reuse them. vLLM itself copies the states to and from the prefix cache, between steps.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

import hal
from hal_vllm import runtime

Rows = slice | torch.Tensor  # of a step's tokens. A list of them only if the kinds of sequence are interleaved


class Run(NamedTuple):
    rows: Rows
    is_prefill: bool
    conv_indices: tuple[torch.Tensor | None, ...]  # the arguments after `state`
    kda_indices: tuple[torch.Tensor | None, ...]
    checkpoints: dict[str, torch.Tensor]


@dataclass
class Mixer:
    """Runs one of vLLM's layers, whose heads on this rank are `shape`."""

    layer: Any
    shape: hal.KDA
    backend: hal.Backend

    def __post_init__(self) -> None:
        heads, size = self.shape.heads, self.shape.head_size
        key_heads, self.value_size = self.shape.key_heads or heads, self.shape.value_size or size
        self.widths = [key_heads * size, key_heads * size, heads * self.value_size]
        self.has_channels_first = is_conv_state_dim_first()

    def describe(self) -> list[hal.KDA | hal.Conv]:
        return [self.shape, hal.Conv(sum(self.widths), self.layer.conv1d.weight.shape[-1])]

    def mix(self, x: torch.Tensor, raw_g: torch.Tensor, raw_beta: torch.Tensor, out: torch.Tensor) -> None:
        """Mix `x [T, C]`, which is q, k and v before the convolution, into `out [T, H, V]`. Padding is left alone."""
        metadata = (get_forward_context().attn_metadata or {}).get(self.layer.prefix)
        if metadata is None:  # vLLM is profiling memory. At most, a step copies every input and has both results
            runtime.reserve_workspace(self.backend, 2 * x.nbytes + raw_g.nbytes + raw_beta.nbytes + out.nbytes)
            out.zero_()
            return
        for run in runs_of(metadata):
            inputs = x[run.rows], raw_g[run.rows], raw_beta[run.rows]
            if isinstance(run.rows, slice):
                self._run(run, *inputs, out[run.rows])
            else:
                out[run.rows] = self._run(run, *inputs, None)

    def _run(
        self, run: Run, x: torch.Tensor, raw_g: torch.Tensor, raw_beta: torch.Tensor, out: torch.Tensor | None
    ) -> torch.Tensor:
        layer, backend = self.layer, self.backend
        convolve: Any = backend.chunked_conv if run.is_prefill else backend.recurrent_conv
        recur: Any = backend.chunked_kda if run.is_prefill else backend.recurrent_kda
        windows, states = layer.kv_cache
        if self.has_channels_first:
            windows = windows.mT
        mixed = convolve(x, layer.conv1d.weight, layer.conv1d.bias, windows, *run.conv_indices, **run.checkpoints)
        sizes = self.shape.head_size, self.shape.head_size, self.value_size
        qkv = (part.unflatten(1, (-1, size)) for part, size in zip(mixed.split(self.widths, 1), sizes, strict=True))
        gate = raw_g, raw_beta, layer.A_log, layer.dt_bias, self.shape.lower_bound
        result: torch.Tensor = recur(*qkv, *gate, states, *run.kda_indices, **run.checkpoints, out=out)
        return result


def runs_of(metadata: Any) -> list[Run]:
    """Return a step's runs, which are kept on its metadata.

    A CUDA graph holds only decodes, and their runs have only views of vLLM's persistent buffers.
    """
    runs: list[Run] | None = getattr(metadata, "hal_runs", None)
    if runs is None:
        runs = metadata.hal_runs = _find_runs(metadata)
    return runs


def _find_runs(step: Any) -> list[Run]:
    runs, decodes = [], step.num_decodes
    draft_rows, other_rows = _split_rows(step)
    if step.num_spec_decodes:
        starts, slots, accepted = step.spec_query_start_loc, step.spec_state_indices_tensor, step.num_accepted_tokens
        runs.append(Run(draft_rows, False, (starts, slots[:, 0], accepted), (starts, slots, accepted), {}))
    if decodes:
        count = min(decodes, step.num_decode_tokens)  # vLLM may pad either to the size of a graph
        indices = None, step.non_spec_state_indices_tensor[:count]
        runs.append(Run(_part(other_rows, 0, count), False, indices, indices, {}))
    if step.num_prefills:
        runs.append(_prefill(step, _part(other_rows, decodes, decodes + step.num_prefill_tokens)))
    return runs


def _prefill(step: Any, rows: Rows) -> Run:
    """Describe the prompt chunks, which follow the plain decodes in vLLM's tensors."""
    first, end = step.num_decodes, step.num_decodes + step.num_prefills
    if step.num_spec_decodes:  # then there are no plain decodes, and empty sequences may be anywhere
        end = len(step.non_spec_state_indices_tensor)
    starts, slots = step.non_spec_query_start_loc[first : end + 1], step.non_spec_state_indices_tensor[first:end]
    indices = starts - first if first else starts, slots, slots * step.has_initial_state[first:end]
    checkpoints = {}
    if step.checkpoint is not None:
        checkpoints["checkpoint_offsets"] = step.checkpoint.checkpoint_offsets[first:end]
        checkpoints["checkpoint_indices"] = step.checkpoint.state_indices[first:end]
    return Run(rows, True, indices, indices, checkpoints)


def _split_rows(step: Any) -> tuple[Rows, Rows]:
    """Return the rows of the decodes with drafts, and those of the other sequences."""
    everything = slice(0, step.num_actual_tokens)
    if not (step.num_spec_decodes and (step.num_decodes or step.num_prefills)):
        return everything, everything
    if (has_drafts := step.spec_sequence_masks_cpu) is None:  # Kimi-K3's builder says where they start instead
        drafts_lead = step.spec_token_start == 0
    else:
        drafts_lead = bool(has_drafts[: step.num_spec_decodes].all())
    if drafts_lead:
        return slice(0, step.num_spec_decode_tokens), slice(step.num_spec_decode_tokens, step.num_actual_tokens)
    return step.spec_token_indx, step.non_spec_token_indx


def _part(rows: Rows, start: int, stop: int) -> Rows:
    return slice(rows.start + start, rows.start + stop) if isinstance(rows, slice) else rows[start:stop]
