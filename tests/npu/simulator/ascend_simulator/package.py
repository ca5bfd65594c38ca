"""The operator of CANN's package `cann_ops_transformer`, with its host code: it allocates the output, and launches."""

import torch

from ascend_simulator import runtime

NAMESPACE = "cann_ops_transformer"
TENSORS = ("cu_seqlens", "ssm_state_indices", "A_log", "dt_bias", "num_accepted_tokens")
SWITCHES = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "safe_gate", "state_v_first")

_library = torch.library.Library(NAMESPACE, "DEF")


def define():
    options = [f"Tensor? {name}=None" for name in TENSORS] + [f"bool? {name}=False" for name in SWITCHES]
    options += ['str layout="BSND"', "bool? inplace_final_state=True", "float? lower_bound=None"]
    inputs = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) initial_state"
    _library.define(f"recurrent_kda({inputs}, *, {', '.join(options)}) -> (Tensor, Tensor?)")
    _library.impl("recurrent_kda", _launch, "PrivateUse1")


def _launch(q, k, v, g, beta, initial_state, **options):
    runtime.library.note(b"aclnnRecurrentKda")
    return torch.empty_like(v), None
