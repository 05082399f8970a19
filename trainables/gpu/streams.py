"""A CUDA stream with a memory pool for its CUDA graphs. It runs one vectorised model at a time.

Streams are reused, because torch retains a cuBLAS workspace for every stream, and frees a deleted
graph's memory only by synchronising the whole device.
"""

from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from trainables.training.step import Operation


class Stream:
    """The CPU implementation, which runs operations synchronously."""

    def make_current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def is_idle(self) -> bool:
        return True

    def capture_graph(self, operation: Operation) -> Operation | None:
        return None

    def release_memory(self) -> None:
        """Release the memory pool of this stream's graphs."""


class CudaStream(Stream):
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self._latest_graph: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive
        with self.make_current():
            matrix = torch.ones(8, 8, device=device)
            torch.addmm(matrix[0], matrix, matrix @ matrix)  # allocates the cuBLAS workspaces

    def make_current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self.stream)

    def is_idle(self) -> bool:
        return self.stream.query()

    def capture_graph(self, operation: Operation) -> Operation:
        """Capture `operation` without running it. `torch.cuda.graph` would synchronise every stream."""
        pool = self._latest_graph.pool() if self._latest_graph else torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with torch.autograd.set_multithreading_enabled(False):
                operation()
            graph.capture_end()
        except BaseException:
            self._abort_capture(graph, pool)
            raise
        self._latest_graph = graph
        return graph.replay

    def release_memory(self) -> None:
        self._latest_graph = None

    def _abort_capture(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch leaves its allocator and its random generator in capture mode. These calls reset
            # the allocator, and completing any capture resets the generator.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.stream.device_index, pool)
                torch._C._cuda_releasePool(self.stream.device_index, pool)
            dummy_tensor = torch.zeros(1, device=self.stream.device)
            dummy_graph = torch.cuda.CUDAGraph()
            dummy_graph.capture_begin(capture_error_mode="thread_local")
            dummy_tensor.zero_()
            dummy_graph.capture_end()
        self.release_memory()  # the pool is not used again
