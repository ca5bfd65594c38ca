"""ACL Graph. Work that is captured does not run, and a replay runs it with the host's arguments as they were.

All work is done as soon as it is submitted. Mistakes that would hang a card or race on it raise instead.
"""

import atexit
import contextlib
import ctypes
import functools
import itertools
import threading

import torch

from ascend_simulator import operators, runtime

ERROR = 500000

_stream, _graph = (ctypes.c_void_p.in_dll(runtime.library, f"capturing_{what}") for what in ("stream", "graph"))
_handles = itertools.count(8, 8)
_steps = {}  # by the handle of a graph or of a task group: its functions, in order
_owners = {}  # the graph of each task group
_launches = {}  # how many kernels each task group was captured with
_under_way = set()  # the graphs that were replayed since the host last waited for the device


class _Thread(threading.local):
    open = None  # the steps that this thread's work is added to


_thread = _Thread()


def submit(work):
    if _thread.open is None:
        work()
    else:
        _thread.open.append(work)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p)
def _hold(work, launched):
    if runtime.uncapturable(launched.decode().split()):
        return False
    submit(functools.partial(torch.ops.stand_in.perform.default, work))
    return True


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p)
def _drop(work, launched):
    return True


@contextlib.contextmanager
def computing_nothing():
    """Let this thread's operators launch as usual, but leave their results unwritten. Any size is then quick."""
    operators.library.hold_with(_drop)
    try:
        yield
    finally:
        operators.library.hold_with(None)


def _open(handle):
    _thread.open = _steps[handle] = []
    operators.library.hold_with(_hold)


def _close():
    _thread.open = None
    operators.library.hold_with(None)


def _perform(handle):
    for step in _steps[handle]:
        step()


def _wait(event, value):
    """Wait for an external event, which is a word in device memory."""
    if event.value != value:
        raise RuntimeError("the graph waits for an event that was not recorded, and would hang")


class _Runtime:
    """The handlers, named like CANN's functions and with their arguments."""

    def aclmdlRICaptureBegin(self, stream, *_):
        _stream.value, _graph.value = stream, next(_handles)
        _open(_graph.value)

    def aclmdlRICaptureEnd(self, stream, graph, _):
        ctypes.c_void_p.from_address(graph).value = _graph.value
        _stream.value = None
        _close()

    def aclmdlRICaptureTaskGrpBegin(self, *_):
        self.group = next(_handles)
        _owners[self.group] = _graph.value
        submit(functools.partial(_perform, self.group))
        _open(self.group)

    def aclmdlRICaptureTaskGrpEnd(self, stream, group, _):
        ctypes.c_void_p.from_address(group).value = self.group
        _launches[self.group] = len(_steps[self.group])
        _thread.open = _steps[_graph.value]

    def aclmdlRICaptureTaskUpdateBegin(self, stream, group, _):
        if _owners[group] in _under_way:
            raise RuntimeError("a task was updated while its graph may still be running")
        self.group = group
        _open(group)

    def aclmdlRICaptureTaskUpdateEnd(self, *_):
        _close()
        if len(_steps[self.group]) != _launches[self.group]:
            raise RuntimeError(f"an update must launch {_launches[self.group]} kernels, got {len(_steps[self.group])}")

    def aclmdlRIExecuteAsync(self, graph, *_):
        _under_way.add(graph)
        with torch.inference_mode():
            _perform(graph)

    def aclmdlRIDestroy(self, graph, *_):
        _steps[graph].clear()

    def aclrtValueWrite(self, address, value, _):
        submit(functools.partial(setattr, ctypes.c_uint64.from_address(address), "value", value or 0))

    def aclrtValueWait(self, address, value, _):
        submit(functools.partial(_wait, ctypes.c_uint64.from_address(address), value or 0))

    def synchronize(self, *_):
        if _thread.open is not None:
            raise RuntimeError("a graph cannot hold a wait for the device")
        _under_way.clear()


_runtime = _Runtime()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
def _handle(name, *arguments):
    message = (ctypes.c_char * 1024).in_dll(runtime.library, "message")
    try:
        getattr(_runtime, name.decode())(*arguments)
    except Exception as error:  # it cannot pass through C, so torch-npu raises it again
        message.value = repr(error).encode()[:1023]
        return ERROR
    return 0


def start():
    handler = ctypes.c_void_p.in_dll(runtime.library, "handler")
    handler.value = ctypes.cast(_handle, ctypes.c_void_p).value
    atexit.register(setattr, handler, "value", None)
