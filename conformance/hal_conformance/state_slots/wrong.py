"""Faults in a prefill's slots. Each function changes a call into the one that a faulty kernel would compute."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

import hal_reference
from hal_conformance.harness.wrong import Implementation, declarer


def ignores_the_initial_state(call: Any) -> Any:
    return call._replace(initial_indices=None)


def reads_a_new_prompt_s_slot(call: Any) -> Any:
    origins = call.initial_indices
    return call if origins is None else call._replace(initial_indices=origins.where(origins > 0, call.state_indices))


def aligns_checkpoints(call: Any) -> Any:
    offsets = call.checkpoint_offsets
    return call if offsets is None else call._replace(checkpoint_offsets=offsets - offsets % 16)


def clamps_checkpoints(call: Any) -> Any:
    if call.checkpoint_offsets is None:
        return call
    return call._replace(checkpoint_offsets=call.checkpoint_offsets.clamp(min=1))


def takes_slots_past_the_end_for_null(call: Any) -> Any:
    return call._replace(state_indices=call.state_indices.where(call.state_indices < len(call.state), 0))


def padding_goes_to_the_last_slot(call: Any) -> Any:
    return call._replace(state_indices=call.state_indices.where(call.state_indices != -1, len(call.state) - 1))


def repairs_cu_seqlens(call: Any) -> Any:
    bounds = call.cu_seqlens
    return call if bounds is None else call._replace(cu_seqlens=torch.cummax(bounds.clamp(0, len(call.out)), 0).values)


SEQUENCES = (takes_slots_past_the_end_for_null, padding_goes_to_the_last_slot, repairs_cu_seqlens)
PROMPTS = (*SEQUENCES, ignores_the_initial_state, reads_a_new_prompt_s_slot, aligns_checkpoints, clamps_checkpoints)


def kernels(op: str, faults: Iterable[Callable[[Any], Any]]) -> dict[str, Implementation]:
    """Return a kernel of `op` with each fault, to be added to a plugin's `globals()`."""

    def kernel(fault: Callable[[Any], Any]) -> Implementation:
        return declarer(op)(functools.wraps(fault)(lambda call: getattr(hal_reference, op)(fault(call))))

    return {f"{op}_{fault.__name__}": kernel(fault) for fault in faults}
