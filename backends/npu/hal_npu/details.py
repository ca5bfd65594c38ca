"""What a conformance report says about the machine, so that a failure can be mended without it."""

import importlib
import os
from platform import machine

import torch

from hal_npu import platform

COMPONENTS = ("CANN", "DRIVER", "OPP_KERNEL")  # as `get_cann_version` names them
# Those that change which kernels run, or when their errors show.
VARIABLES = ("TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING", "ASCEND_CUSTOM_OPP_PATH", "PYTORCH_NPU_ALLOC_CONF")


def versions() -> dict[str, str]:
    return {"torch-npu": importlib.import_module("torch_npu").__version__, **_cann_versions()}


def _cann_versions() -> dict[str, str]:
    utils = importlib.import_module("torch_npu.npu.utils")
    return {component: utils.get_cann_version(component) or "unknown" for component in COMPONENTS}


def details(device: torch.device) -> dict[str, str]:
    npu = platform.npu()
    return {
        "chip": f"{platform.device_name(device)}, SoC version {npu.get_soc_version()}, family {platform.family()}",
        "host": machine(),
        **_cann_versions(),
        "CANN's recurrent_kda": platform.kda_error() or "imports",
        "HF32 matmul": str(npu.matmul.allow_hf32),
        **{name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
