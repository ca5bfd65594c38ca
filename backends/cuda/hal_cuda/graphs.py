"""`Backend.capture` for CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch


def capture(step: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    """Run `step` once and then capture it. Return its captured result, and the function that replays the graph."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles kernels and lets libraries create their handles, which a capture does not allow
        with torch.cuda.graph(graph, stream=stream):
            result = step()
    return result, graph.replay
