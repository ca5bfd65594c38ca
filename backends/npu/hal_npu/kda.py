"""`recurrent_kda` on CANN's kernel of that name, which comes in its package `cann_ops_transformer`.

The kernel works on the state where it lies. It knows no null slot: at a slot outside the state it silently stops, and
slot 0 is an ordinary one. It also stores each token's state, and can start only from the slot of one of those tokens.
So the tokens that may store are packed, and the other sequences get a length of 0.

That is one launch for a plain decode. With drafts, a token may have an output and no slot, so one launch computes the
outputs and stores nothing, and a second one stores the states.

Gated DeltaNet runs here too, with its gate copied to each channel. torch-npu's `npu_recurrent_gated_delta_rule` cannot
keep the contract's fp32: it takes beta and the normalized q and k only in bf16.
"""

import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

import hal
from hal_npu import platform
from hal_npu.declaring import aclnn, needs
from hal_reference import kda_head_ranges, kda_log_decay, kda_select_heads

OPTIONS = ["dt_bias", "lower_bound", "grouped", "head_gate", "cu_seqlens", "num_accepted_tokens"]
MAX_HEADS = 256
LOWEST_BOUND = -5.0  # of the kernel's own gate
OLD_MAX_TOKENS = 8  # of a sequence. Given a longer one, the kernel does nothing on an A5 or in its first version
BYTES_PER_CHANNEL = 32  # of a token's head: its gate in fp32 on the way to a decay, and the packed inputs

_loaded = threading.Event()
_skips_long: list[bool] = []  # whether the kernel has that limit, once it has been tried


def _declines(call: hal.RecurrentKDACall) -> Iterator[str]:
    _, heads, value_size, key_size = call.state.shape
    if (error := platform.kda_error()) is not None:
        yield f"needs recurrent_kda from CANN's package cann_ops_transformer ({error})"
    yield from needs("the dtype", call.q.dtype, [torch.bfloat16], "bf16")
    yield from needs("a state", call.state.dtype, [torch.bfloat16, torch.float32], "in bf16 or fp32")
    yield from needs("head sizes", (key_size, value_size), [(128, 128), (128, 256)], "of 128, and 128 or 256")
    slot_stride, head_stride, *inner = call.state.stride()
    is_nested = head_stride >= value_size * key_size and slot_stride >= heads * head_stride
    if not call.state.is_contiguous() and (inner != [key_size, 1] or not is_nested):
        yield f"needs a state with gaps only between heads and slots, got strides {call.state.stride()}"
    if (needed := _head_bytes(call)) > call.workspace_bytes:
        yield f"needs a workspace of {needed} bytes, got {call.workspace_bytes}"
    may_be_long = call.cu_seqlens is not None and len(call.q) >= OLD_MAX_TOKENS  # `_store_states` adds a token
    if error is None and may_be_long and not takes_long_sequences():
        yield f"needs fewer than {OLD_MAX_TOKENS} tokens, unless an eager call or a warmup shows that CANN takes more"


def _head_bytes(call: hal.RecurrentKDACall) -> int:
    return BYTES_PER_CHANNEL * (len(call.q) + len(call.state_indices)) * call.q.shape[2]


@aclnn("recurrent_kda", options=OPTIONS, declines=_declines)
def recurrent_kda(call: hal.RecurrentKDACall) -> None:
    is_plain = call.cu_seqlens is None and call.num_accepted_tokens is None
    for heads in kda_head_ranges(call, min(MAX_HEADS, call.workspace_bytes // _head_bytes(call))):
        (_decode if is_plain else _with_drafts)(kda_select_heads(call, heads))


def _decode(call: hal.RecurrentKDACall) -> None:
    """Run one token of each sequence, which starts from the slot that it stores to."""
    slots, tokens = call.state_indices[:, 0], len(call.q)
    is_broken = slots >= len(call.state)
    is_live = (slots > 0) & ~is_broken
    ends = is_live.cumsum(0, dtype=torch.int32)
    sources = hal.sequence_of_rows(ends, tokens).clamp_(max=tokens - 1)
    gate, options = _gate(call)
    inputs = (x.index_select(0, sources) for x in (call.q, call.k, call.v, gate, call.raw_beta))
    out = _launch(*inputs, call.state, cu_seqlens=pad(ends, (1, 0)), ssm_state_indices=slots[sources], **options)
    _store_output(call, out.index_select(0, (ends - 1).clamp_(min=0)), is_live, is_broken)


def _gate(call: hal.RecurrentKDACall) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return the kernel's gate, and the arguments that say what it is. Its own softplus overflows above 88."""
    if call.lower_bound is None or call.lower_bound < LOWEST_BOUND or call.raw_g.shape[2] == 1:
        return _log_decay(call), {}
    bias = None if call.dt_bias is None else call.dt_bias.float().flatten()
    options = {"use_gate_in_kernel": True, "safe_gate": True, "lower_bound": call.lower_bound}
    return call.raw_g, {**options, "A_log": call.A_log.float(), "dt_bias": bias}


def _log_decay(call: hal.RecurrentKDACall) -> torch.Tensor:
    return kda_log_decay(call, call.raw_g.float()).expand(-1, -1, call.q.shape[2])


def _with_drafts(call: hal.RecurrentKDACall) -> None:
    tokens, sequences, slots = len(call.q), len(call.state_indices), len(call.state)
    (bounds, in_order), origins = call.sorted_bounds(), call.origins()
    runs = in_order & (origins > 0) & (origins < slots)
    rows, owners = torch.arange(tokens, device=call.device), hal.sequence_of_rows(bounds[1:], tokens)
    is_token, owners = owners < sequences, owners.clamp_(max=sequences - 1)
    is_live = runs[owners] & is_token
    is_broken = ~in_order[owners] | ((origins >= slots)[owners] & is_token)
    log_decay, starts = _log_decay(call), pad(bounds[1:], (1, 0))
    from_slots = origins.clamp(1, slots - 1)[owners]  # a sequence that does not run reads any slot but the null one
    inputs = call.q, call.k, call.v, log_decay, call.raw_beta
    out = _launch(*inputs, call.state, cu_seqlens=starts, ssm_state_indices=from_slots, inplace_final_state=False)

    steps = (rows - bounds[owners]).clamp_(0, call.state_indices.shape[1] - 1)
    targets = call.state_indices[owners, steps].long()
    stores = is_live & (targets > 0) & (targets < slots)
    _store_states(call, log_decay, bounds, origins, targets, stores)
    is_broken |= is_live & (targets >= slots)
    _store_output(call, out, is_live, is_broken)


def _store_states(
    call: hal.RecurrentKDACall,
    log_decay: torch.Tensor,
    bounds: torch.Tensor,
    origins: torch.Tensor,
    targets: torch.Tensor,
    stores: torch.Tensor,
) -> None:
    """Store the state after each token that `stores` in its slot among `targets`.

    A sequence is cut after its last such token, whose slot the tokens without one borrow. It gets a first token that
    changes nothing, and has the slot to start from, since that slot need not be among its own tokens'.
    """
    tokens, sequences = len(call.q), len(origins)
    counts = pad(stores.cumsum(0, dtype=torch.int32), (1, 0))
    storing = hal.sequence_of_rows(counts[1:], tokens).clamp_(max=tokens - 1)  # the rows that store, in order
    before, through = counts[bounds[:-1]], counts[bounds[1:]]
    last = storing[(through - 1).clamp_(min=0)]
    lengths = (last - bounds[:-1] + 2).masked_fill_(before == through, 0)
    starts = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))

    owners = hal.sequence_of_rows(starts[1:], tokens + sequences).clamp_(max=sequences - 1)
    steps = torch.arange(tokens + sequences, device=call.device) - starts[owners]
    rows, is_added = (bounds[owners] + steps - 1).clamp_(0, tokens - 1), steps == 0
    slots = origins[owners].where(is_added, targets[rows.where(stores[rows], last[owners])])
    k, v, g = (x.index_select(0, rows).masked_fill_(is_added[:, None, None], 0) for x in (call.k, call.v, log_decay))
    beta = call.raw_beta.index_select(0, rows).masked_fill_(is_added[:, None], 0)
    _launch(k, k, v, g, beta, call.state, cu_seqlens=starts, ssm_state_indices=slots)


def takes_long_sequences() -> bool:
    """Return whether the kernel is known to take more than `OLD_MAX_TOKENS`, which no version number tells.

    The first call outside a capture tries whether a long sequence decays a state. That is one sync in a process.
    """
    if not (_skips_long or platform.is_capturing()):
        with torch.inference_mode():
            zeros = torch.zeros(OLD_MAX_TOKENS + 1, 1, 128, dtype=torch.bfloat16, device="npu")
            _launch(zeros, zeros, zeros, zeros - 1, zeros[..., 0], state := zeros.new_ones(1, 1, 128, 128))
            _skips_long.append(bool(state.cpu()[0, 0, 0, 0] == 1))
    return _skips_long[:1] == [False]


def _launch(*inputs: torch.Tensor, **options: Any) -> torch.Tensor:
    """Run the kernel on q, k, v, the gate, the raw beta and the state, and return its output."""
    if not is_loaded():
        hal.compiling("npu", "the binding of CANN's recurrent_kda")
    out: torch.Tensor = platform.operators().recurrent_kda(
        *inputs,
        layout="TND",
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
        **options,
    )[0]
    _loaded.set()
    return out


def _store_output(
    call: hal.RecurrentKDACall, out: torch.Tensor, is_live: torch.Tensor, is_broken: torch.Tensor
) -> None:
    call.out.copy_(out.masked_fill_(~is_live[:, None, None], 0).masked_fill_(is_broken[:, None, None], math.nan))


def is_loaded() -> bool:
    return _loaded.is_set()


def load(device: torch.device) -> None:
    """Run the kernel once. Its package compiles a binding on first use."""
    zeros = torch.zeros(1, 1, 128, dtype=torch.bfloat16, device=device)
    _launch(zeros, zeros, zeros, zeros, zeros[..., 0], zeros.new_zeros(1, 1, 128, 128))
    takes_long_sequences()
