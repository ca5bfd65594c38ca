"""`Backend.capture` for CUDA graphs."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch


def capture(step: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    """Run `step` once and then capture it. Return its captured result, and the function that replays the graph."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles kernels and lets libraries create their handles, which a capture does not allow
        with _without_collections(), torch.cuda.graph(graph, stream=stream):
            result = step()
    return result, graph.replay


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector. It could destroy an older graph, and that would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
