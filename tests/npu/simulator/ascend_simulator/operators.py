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
FIRST_ADDRESS, ADDRESSES = 4096, 1 << 56
# They launch nothing of their own, and neither do views.
UNTOUCHED = ("empty", "new_empty", "set_", "resize_", "is_", "record_stream", "contiguous", "clone", "_to_copy", "_pin")
PRODUCTS = ("mm", "bmm", "addmm", "matmul", "linear")  # which many CPUs are very slow at in 16 bits

_libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "npu")}


class _Thread(threading.local):
    in_vendor = False  # the operators that the vendor's code calls need no numbers of their own
    takes_numbers = False


_thread = _Thread()


def start():
    with warnings.catch_warnings(action="ignore"):  # torch remarks on the replaced kernels
        for operator in _operators():
            kernel = _Kernel(operator).run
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


class _Kernel:
    def __init__(self, operator):
        self._operator, self._vendor = operator, torch.library.get_kernel(operator, "PrivateUse1").call_boxed
        self._writes = operator._schema.is_mutable
        self._writes_results = self._writes and operator.namespace == "aten"

    def run(self, keys, /, *args, **kwargs):
        if _thread.in_vendor:
            return self._call_vendor(keys, args, kwargs)
        if "aclnn" in (missed := runtime.drain()):
            raise RuntimeError(f"an operator that the simulator does not see launched {missed}")
        _thread.in_vendor = True
        try:
            results = self._call_vendor(keys, args, kwargs)
        finally:
            _thread.in_vendor = False
            launched = runtime.drain()
        if not launched:
            return results

        args, kwargs = on_host(args), {name: on_host(value) for name, value in kwargs.items()}
        if "aclrtSynchronize" in launched and not self._writes:
            return _as_if_waited(results, self._on_cpu(*args, **kwargs))
        targets = None if self._writes_results else on_host(results)
        graphs.submit(lambda: self._store(targets, self._on_cpu(*args, **kwargs)), launched)
        return results

    def _call_vendor(self, keys, args, kwargs):
        """A number may stand for a tensor, as in `x + 1`. torch allows that only within a call of the operator."""
        if not _thread.takes_numbers:
            for position in self._tensor_positions:
                if not isinstance(args[position], torch.Tensor):
                    _thread.takes_numbers = True
                    return self._operator._op(*args, **kwargs)
        _thread.takes_numbers = False
        return self._vendor(keys, *args, **kwargs)

    @functools.cached_property
    def _tensor_positions(self):
        parameters = self._operator._schema.arguments
        return [at for at, each in enumerate(parameters) if str(each.type) == "Tensor" and not each.kwarg_only]

    @functools.cached_property
    def _on_cpu(self):
        operator = self._operator
        if operator.namespace == "npu":
            return stand_ins.find(operator)
        if operator.overloadpacket.__name__ in PRODUCTS:
            return functools.partial(_in_fp32, operator.overloadpacket.default)
        return operator._op

    def _store(self, target, value):
        if isinstance(target, list):
            for pair in zip(target, value, strict=True):
                self._store(*pair)
        elif target is not None and value is not None:
            if target.shape != value.shape:
                raise RuntimeError(f"{self._operator} gave {list(target.shape)}, but {list(value.shape)} on the CPU")
            target.copy_(value)


def on_host(value):
    """The same bytes as a CPU tensor, which like a kernel's argument does not keep them alive."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu:
            return value
        offset = max(value.data_ptr() - FIRST_ADDRESS, 0) // value.itemsize
        return _all_memory(value.dtype).as_strided(value.shape, value.stride(), offset)
    if isinstance(value, (list, tuple)):
        return [on_host(item) for item in value]
    return CPU if isinstance(value, torch.device) else value


@functools.cache
def _all_memory(dtype):
    storage = torch._C._construct_storage_from_data_pointer(FIRST_ADDRESS, CPU, ADDRESSES)
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage)


def _in_fp32(product, *args, out=None, **kwargs):
    result = product(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)
    return result if out is None else out.copy_(result)


def _as_if_waited(results, values):
    """The vendor's code waited for a value or a shape, and read one that was never computed."""
    if isinstance(results, (list, tuple)):
        return type(results)(map(_as_if_waited, results, values))
    if not isinstance(results, torch.Tensor):
        return values
    if results.shape != values.shape:
        results = results.new_empty(values.shape)
    on_host(results).copy_(values)
    return results
