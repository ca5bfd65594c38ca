"""The file format of a saved call: a zip archive of `call.json` and each tensor's bytes. It holds no code."""

import dataclasses
import json
import math
import numbers
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hal import parts
from hal.errors import InvalidInput, summarize
from hal.ops import OPERATIONS
from hal.ops.mla_prefill import Layer
from hal.replay import compact, layouts
from hal.validation import FLOATS, FP8, INDICES, INT8, check_shape, check_tensor, integer

FORMAT, FORMAT_VERSION, INDEX = "hal call", 1, "call.json"
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, FP8, INT8, torch.uint8, *INDICES, torch.bool)}
TEXTS = ("op", "backend", "kernel", "device", "finding")
MERGED = ("outs", "lses")  # the keys of the index's "in_place", in the order of the outputs that they may alias
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, AttributeError, TypeError, ValueError, RuntimeError)


class SavedCall(NamedTuple):
    """A call that disagreed with the reference. Read its fields by name, as later versions add more."""

    op: str
    # for the `Backend` method, as they were before the call, with only the pages that it uses
    arguments: dict[str, Any]
    result: Any  # what the kernel returned
    backend: str
    kernel: str
    device: str  # the device's name, or "interpreted" or "simulated"
    workspace_bytes: int
    finding: str  # how the kernel differed from the reference


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """The weight and bias of a layer that was passed as an argument, such as `kv_b_proj`. A file cannot hold code."""

    weight: torch.Tensor
    bias: torch.Tensor

    @classmethod
    def of(cls, layer: Layer, like: torch.Tensor) -> "Linear":
        """Find the weight and bias by applying `layer` to the identity, in the dtype and on the device of `like`."""
        size = layer.shape[1]
        # the last input row is zero, and gives the bias
        product = layer(torch.eye(size + 1, size, dtype=like.dtype, device=like.device))
        return cls((product[:-1] - product[-1]).T.contiguous(), product[-1].clone())

    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(latents, self.weight, self.bias)


def save(call: SavedCall, originals: Mapping[str, Any], directory: Path | None) -> Path:
    """Write `call` to a new file that only its owner can read, and return the path.

    The file records the strides and alignment of `originals`, which are the caller's own arguments.
    """
    arguments = call.arguments | ({} if call.result is None else {"out": call.result})
    layers = {name: value for name, value in arguments.items() if isinstance(value, Layer)}
    arguments |= {name: Linear.of(layer, compact.tensors_in(call.result)[0]) for name, layer in layers.items()}
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(".zip", f"hal-{call.op}-", directory)
    try:
        with os.fdopen(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            index = {
                "format": FORMAT,
                "format_version": FORMAT_VERSION,
                "torch": str(torch.__version__),
                **{name: getattr(call, name) for name in (*TEXTS, "workspace_bytes")},
                "arguments": {name: _write(archive, name, value, originals[name]) for name, value in arguments.items()},
                "in_place": _parts_overwritten(originals),
            }
            archive.writestr(INDEX, json.dumps(index, indent=1))
    except BaseException:
        Path(name).unlink()
        raise
    return Path(name)


def load_call(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> SavedCall:
    """Read a file of `hal.checked(compare=True)`, with the tensors on `device`. It runs no code from the file."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"path must be a str or a Path, got {type(path).__name__}")
    device = _usable(device)
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(INDEX))
            if index["format"] != FORMAT:
                raise ValueError(f"its format is {index['format']!r}")
            if (version := integer("format_version", index["format_version"], 1)) <= FORMAT_VERSION:
                return _read_call(archive, index, device)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror or error}") from error
    except torch.OutOfMemoryError:
        raise
    except DAMAGE as error:
        raise InvalidInput(f"{path} is damaged, or is no call that hal saved ({summarize(error)})") from error
    raise InvalidInput(f"{path} has format version {version}, and this hal reads up to {FORMAT_VERSION}: upgrade it")


def _usable(device: torch.device | str) -> torch.device:
    """Return `device` after a trial allocation on it, so that its failure is not later blamed on the file."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InvalidInput(f"device must be one that torch has here, got {device!r} ({summarize(error)})") from error


def _write(archive: zipfile.ZipFile, name: str, value: Any, original: Any) -> Any:
    """Store the tensors in `value`, and return its entry for the index."""
    if isinstance(value, torch.Tensor):
        values = value.detach().view(torch.uint8) if value.itemsize == 1 else value.detach()
        flat = values.cpu().clone(memory_format=torch.contiguous_format).view(-1)
        archive.writestr(name, flat.view(torch.uint8).numpy().tobytes() if len(flat) else b"")
        strides, alignment = layouts.of(value if original is None else original, value.shape)
        dtype = str(value.dtype).removeprefix("torch.")
        return {
            "kind": "tensor",
            "dtype": dtype,
            "shape": list(value.shape),
            "strides": strides,
            "alignment": alignment,
        }
    if isinstance(value, list | tuple):
        originals = original or [None] * len(value)
        return [_write(archive, f"{name}.{n}", item, originals[n]) for n, item in enumerate(value)]
    if (kind := parts.kind_of(value)) is not None:
        fields = parts.fields_of(value).items()
        return {"kind": kind} | {n: _write(archive, f"{name}.{n}", v, getattr(original, n)) for n, v in fields}
    if isinstance(value, Linear):
        return {"kind": "layer"} | {n: _write(archive, f"{name}.{n}", v, None) for n, v in vars(value).items()}
    if isinstance(value, bool | str | None):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _parts_overwritten(arguments: Mapping[str, Any]) -> dict[str, int]:
    """For an in-place `merge_attention`, return which of `outs` is its output, and which of `lses` its LSE."""
    if "outs" not in arguments or arguments["out"] is None:
        return {}
    return {
        name: n
        for name, out in zip(MERGED, arguments["out"], strict=True)
        for n, part in enumerate(arguments[name])
        if (part.data_ptr(), part.stride()) == (out.data_ptr(), out.stride())
    }


def _read_call(archive: zipfile.ZipFile, index: Mapping[str, Any], device: torch.device) -> SavedCall:
    if not all(isinstance(index[name], str) for name in TEXTS):
        raise TypeError(f"{', '.join(TEXTS)} must be text")
    operation = OPERATIONS[index["op"]]
    workspace_bytes = integer("workspace_bytes", index["workspace_bytes"], 1, math.inf)
    arguments = {name: _read(archive, name, entry, device) for name, entry in index["arguments"].items()}
    out = arguments.get("out")
    result = None if out is None else compact.copy(out)
    for tensor in compact.tensors_in(out):
        tensor.fill_(math.nan if tensor.is_floating_point() else -2)  # so that a kernel that writes nothing fails
    for name, n in index["in_place"].items():
        arguments["out"][MERGED.index(name)] = arguments[name][n]
    operation.prepare(**arguments, workspace_bytes=workspace_bytes)  # validates the arguments
    texts = {name: index[name] for name in TEXTS}
    return SavedCall(arguments=arguments, result=result, workspace_bytes=workspace_bytes, **texts)


def _read(archive: zipfile.ZipFile, name: str, entry: Any, device: torch.device) -> Any:
    if isinstance(entry, list):
        return [_read(archive, f"{name}.{n}", item, device) for n, item in enumerate(entry)]
    if not isinstance(entry, dict):
        return entry
    if (kind := entry["kind"]) == "tensor":
        return _read_tensor(archive, name, entry, device)
    fields = {n: _read(archive, f"{name}.{n}", item, device) for n, item in entry.items() if n != "kind"}
    if kind == "layer":
        outputs, inputs = fields["weight"].shape
        check_tensor("the layer's bias", fields["bias"], (fields["weight"].dtype,), None)
        check_shape("the layer's bias", fields["bias"], outputs)
        return Layer(Linear(**fields), (outputs, inputs))
    return parts.KINDS[kind](**fields)


def _read_tensor(archive: zipfile.ZipFile, name: str, entry: Mapping[str, Any], device: torch.device) -> torch.Tensor:
    dtype = DTYPES[entry["dtype"]]
    shape, strides = ([integer(f"{name}'s {key}", n, 0, 2**62) for n in entry[key]] for key in ("shape", "strides"))
    if (size := archive.getinfo(name).file_size) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name} has {size} bytes for a {dtype} {shape}")
    values = torch.empty(0, dtype=dtype, device="cpu")
    if size:
        values = torch.frombuffer(bytearray(archive.read(name)), dtype=dtype)
    return layouts.place(values.view(shape), strides, integer(f"{name}'s alignment", entry["alignment"], 0), device)
