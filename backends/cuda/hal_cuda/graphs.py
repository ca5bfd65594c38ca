"""`Backend.capture`, as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch


def capture(step: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], None]]:
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles, and lets libraries make their handles, which they cannot do during a capture
        with torch.cuda.graph(graph, stream=stream):
            result = step()
    return result, graph.replay
