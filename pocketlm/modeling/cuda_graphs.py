"""CUDA graphs: capture a function's kernel launches once, then replay them with new inputs.

A GPU finishes a small kernel before Python can launch the next one, so a small model leaves it
idle. A replay launches all the kernels at once, on the same memory and with the same shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_GRAPH_COUNT = 64


@cache
def get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Capture needs a non-default stream, and cuBLAS allocates a workspace for each stream."""
    return torch.cuda.Stream(device)


@dataclass
class CapturedCall:
    graph: torch.cuda.CUDAGraph
    static_inputs: Any
    static_outputs: Any


class CUDAGraphFunction:
    """Wrap a function that never synchronizes with the host. Each input shape gets a graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        generator: torch.Generator | None = None,
    ) -> None:
        self.function, self.device, self.generator = function, device, generator
        self.calls: dict[Any, CapturedCall | None] = {}
        self.memory_pool = torch.cuda.graph_pool_handle()  # shared, as replays never overlap

    def __call__(self, *inputs: Any) -> Any:
        leaves = tree_leaves(inputs)
        key = tuple(leaf.shape if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves)
        if key not in self.calls:
            if len(self.calls) < MAX_GRAPH_COUNT:
                self.calls[key] = None
            # Warmup: a library's first call with a shape initializes it, which cannot be captured.
            return self.run_on_capture_stream(inputs)
        call = self.calls[key] = self.calls[key] or self.capture(inputs)
        for static_leaf, leaf in zip(tree_leaves(call.static_inputs), leaves, strict=True):
            if isinstance(leaf, Tensor):
                static_leaf.copy_(leaf)
        call.graph.replay()
        return tree_map_only(Tensor, torch.clone, call.static_outputs)

    def run_on_capture_stream(self, inputs: Any) -> Any:
        stream, current = get_capture_stream(self.device), torch.cuda.current_stream(self.device)
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            result = self.function(*inputs)
        current.wait_stream(stream)
        return result

    def capture(self, inputs: Any) -> CapturedCall:
        graph, static_inputs = torch.cuda.CUDAGraph(), tree_map_only(Tensor, torch.clone, inputs)
        if self.generator and torch.__version__ < "2.14":  # later versions do this themselves
            graph.register_generator_state(self.generator)
        # Entering frees the memory that the warmup left cached, which the graph's pool then takes.
        stream = get_capture_stream(self.device)
        with torch.cuda.graph(graph, self.memory_pool, stream, capture_error_mode="thread_local"):
            static_outputs = self.function(*static_inputs)
        return CapturedCall(graph, static_inputs, static_outputs)
