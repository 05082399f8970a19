"""The precision of a training step, and its element-wise operations in plain torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from trainables.nn.dropout import Dropout
from trainables.training.optimiser import apply_adam
from trainables.types import Settings


@dataclass(frozen=True)
class Backend:
    """Weights, optimiser state and losses are float32 at every `precision`."""

    precision: str = "float32"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def gather_graphs(self, matrices: Tensor, rows: Tensor, cutoffs: Tensor | None) -> Tensor:
        """Return `matrices[rows]`, with `cutoffs` as adjacency: thresholded, with a unit diagonal."""
        graphs = matrices.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if cutoffs is not None:
            graphs *= graphs.abs().ge_(cutoffs[..., None, None])
            graphs.diagonal(0, -2, -1).fill_(1)
        return graphs.bfloat16() if self.precision == "bf16" else graphs

    def create_dropout(
        self, rate: float | Tensor = 0.0, seed: int | Tensor | None = None
    ) -> Dropout:
        return Dropout(rate, seed)

    def apply_adam(
        self, weights: Tensor, gradient: Tensor, moments: Tensor, factors: Tensor
    ) -> None:
        apply_adam(weights, gradient, moments, factors)

    def enable_autocast(self, device: torch.device) -> AbstractContextManager[object]:
        """For a forward pass. Cached casts would go stale in a CUDA graph."""
        if self.precision != "bf16":
            return nullcontext()
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

    @contextmanager
    def configure_tensor_cores(self, device: torch.device) -> Iterator[None]:
        """For both passes: whether float32 products and convolutions may round to TF32."""
        _allow_tf32(device.type == "cuda" and self.precision != "float32")
        try:
            yield
        finally:
            _allow_tf32(False)


FLOAT32 = Backend()


def _allow_tf32(allowed: bool) -> None:
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed


def resolve_precision(settings: Settings) -> str:
    """Return the `precision` setting. `auto` is float32, the one that is verified on a GPU."""
    precision = settings.get("precision", "auto")
    return "float32" if precision == "auto" else precision
