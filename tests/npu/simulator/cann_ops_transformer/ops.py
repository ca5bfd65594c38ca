"""The simulated CANN has `recurrent_kda` from version 9.2 on, so that runs on an older one cover its absence."""

import torch
import torch_npu  # noqa: F401 (the simulator defines the operator once this is imported)

from ascend_simulator.stand_ins import limits

if limits.cann() >= (9, 2):
    recurrent_kda = torch.ops.cann_ops_transformer.recurrent_kda
