"""Supplies the numbers of every operator that torch-npu implements.

Each gets a new kernel in torch's dispatcher. That calls the vendor's, which checks the arguments, allocates the results
and launches. If it launched anything, the same operator then runs on the CPU, in the same memory.
"""

import functools
import threading
import warnings

import torch

from ascend_simulator import graphs, runtime, stand_ins

CPU = torch.device("cpu")
# They launch nothing of their own, and neither do views.
UNTOUCHED = (
    "empty",
    "new_empty",
    "set_",
    "resize_",
    "is_",
    "record_stream",
    "contiguous",
    "clone",
    "_to_copy",
    "_pin_memory",
)

_libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "npu")}


class _Thread(threading.local):
    in_vendor = False  # the operators that the vendor's code calls need no numbers of their own
    takes_numbers = False


_thread = _Thread()


def start():
    with warnings.catch_warnings(action="ignore"):  # torch remarks on the replaced kernels
        for operator in _operators():
            kernel = functools.partial(_run, operator, torch.library.get_kernel(operator, "PrivateUse1"))
            _libraries[operator.namespace].impl(operator, kernel, "PrivateUse1", with_keyset=True, allow_override=True)


def _operators():
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace in _libraries and not name.startswith(UNTOUCHED):
            # Some of torch-npu's kernels belong to no operator.
            operator = getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)
            if operator and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                yield operator


def on_host(value):
    """The same bytes as a CPU tensor, which like a kernel's argument does not keep them alive."""
    if isinstance(value, torch.Tensor):
        if not value.is_npu:
            return value
        storage = value.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        return torch.empty(0, dtype=value.dtype, device=CPU).set_(
            same, value.storage_offset(), value.shape, value.stride()
        )
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    return CPU if isinstance(value, torch.device) else value


def _run(operator, vendor, keys, /, *args, **kwargs):
    if _thread.in_vendor:
        return _call_vendor(operator, vendor, keys, args, kwargs)
    if missed := [name for name in runtime.drain() if name.startswith("aclnn")]:
        raise RuntimeError(f"{missed} were launched by an operator that the simulator does not see")
    _thread.in_vendor = True
    try:
        results = _call_vendor(operator, vendor, keys, args, kwargs)
    finally:
        _thread.in_vendor, launched = False, runtime.drain()
    if not launched:
        return results

    function = stand_ins.find(operator) if operator.namespace == "npu" else operator
    compute = functools.partial(function, *on_host(args), **{name: on_host(value) for name, value in kwargs.items()})
    if any(name.startswith("aclrtSynchronize") for name in launched) and not _writes(operator):
        return _as_if_waited(results, compute())
    targets = None if _writes(operator) and operator.namespace == "aten" else on_host(results)
    graphs.submit(lambda: _store(operator, targets, compute()), launched)
    return results


def _call_vendor(operator, vendor, keys, args, kwargs):
    """A number may stand for a tensor, as in `x + 1`. torch converts it only while a call of the operator is open."""
    if _thread.takes_numbers or not any(isinstance(args[at], int | float) for at in _tensor_positions(operator)):
        _thread.takes_numbers = False
        return vendor.call_boxed(keys, *args, **kwargs)
    _thread.takes_numbers = True
    return operator(*args, **kwargs)


@functools.cache
def _tensor_positions(operator):
    return [at for at, a in enumerate(operator._schema.arguments) if str(a.type) == "Tensor" and not a.kwarg_only]


@functools.cache
def _writes(operator):
    return operator._schema.is_mutable


def _as_if_waited(results, values):
    """The vendor's code waited for a value or a shape, and read one that was never computed."""
    if isinstance(results, list | tuple):
        return type(results)(map(_as_if_waited, results, values))
    if not isinstance(results, torch.Tensor):
        return values
    if results.shape != values.shape:
        results = results.new_empty(values.shape)
    on_host(results).copy_(values)
    return results


def _store(operator, target, value):
    if isinstance(target, list):
        for pair in zip(target, value, strict=True):
            _store(operator, *pair)
    elif target is not None and value is not None:
        if target.shape != value.shape:
            raise RuntimeError(f"{operator} gave {list(target.shape)}, but {list(value.shape)} on the CPU")
        target.copy_(value)
