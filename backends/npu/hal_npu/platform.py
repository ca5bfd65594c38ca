"""Detects what the Ascend backend needs: torch-npu, CANN and a chip."""

import functools
import importlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

# The chip families, by the value of `torch.npu.get_soc_version`.
FAMILIES = {"310P": range(200, 206), "A2": range(220, 226), "A3": range(250, 257), "A5": range(260, 261)}


@functools.cache
def npu() -> Any:
    """Return `torch.npu`, which exists once torch-npu is imported."""
    return importlib.import_module("torch_npu").npu


@functools.cache
def operators() -> Any:
    """Return CANN's own Python operators, which hold some that torch-npu lacks."""
    return importlib.import_module("cann_ops_transformer.ops")


def kda_error() -> str | None:
    """Return why CANN's `recurrent_kda` does not import, if it does not."""
    return _import_error(_recurrent_kda)


def _recurrent_kda() -> Any:
    return operators().recurrent_kda


@functools.cache
def family() -> str:
    """Return the family of this machine's chips, which are all alike. This starts a device context."""
    version = npu().get_soc_version()
    return next((name for name, versions in FAMILIES.items() if version in versions), f"SoC version {version}")


@functools.cache
def cann_version() -> tuple[int, ...]:
    """Return the installed CANN's major and minor version, or nothing if it is too old to tell."""
    version = importlib.import_module("torch_npu.npu.utils").get_cann_version()
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def has(operator: str) -> bool:
    """Return whether the installed torch-npu has that operator."""
    return hasattr(torch.ops.npu, operator)


@functools.cache
def takes(operator: str, argument: str) -> bool:
    """Return whether the installed torch-npu's operator has that argument."""
    return any(own.name == argument for own in getattr(torch.ops.npu, operator).default._schema.arguments)


def is_capturing() -> bool:
    return bool(npu().is_current_stream_capturing())


def weak_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias that does not keep the memory alive, as torch-npu's own graph updates use for arguments."""
    alias: torch.Tensor = importlib.import_module("torch_npu")._C._weak_ref_tensor(tensor)
    return alias


def device_name(device: torch.device) -> str:
    return str(npu().get_device_name(device))


def missing() -> Iterator[str]:
    if importlib.util.find_spec("torch_npu") is None:
        yield "needs torch-npu: install the `npu` extra of kernel-hal, beside a CPU build of torch"
    elif (error := _import_error(npu)) is not None:
        yield f"torch-npu does not load, as happens without CANN: install CANN and source its set_env.sh ({error})"
    elif npu().device_count() == 0:
        yield "no NPU is visible: check the Ascend driver and ASCEND_RT_VISIBLE_DEVICES"


@functools.cache
def _import_error(load: Callable[[], object]) -> str | None:
    try:
        load()
    except Exception as error:
        return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
    return None
