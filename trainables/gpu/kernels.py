"""`Backend`'s element-wise operations as Triton kernels, each one pass over memory.

`torch.compile` would derive them, but its compilation per architecture outlasts a study's training.
These compile once per dtype. They take the vectorised axis of fits first, and compute in float32.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as the types of its arguments.

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from trainables.nn.dropout import Dropout
from trainables.nn.layers import Summands
from trainables.training.backend import Backend

_BLOCK = 1024
_NEGATIVE_SLOPES: dict[Callable[[Tensor], Tensor], float] = {F.leaky_relu_: 0.01, F.relu_: 0.0}


class TritonBackend(Backend):
    """For vectorised fits only."""

    def gather_graphs(self, matrices: Tensor, rows: Tensor, cutoffs: Tensor | None) -> Tensor:
        graphs = matrices.new_empty(*rows.shape, *matrices.shape[1:], dtype=self.dtype)
        size, diagonal_stride = matrices.shape[1:].numel(), matrices.shape[-1] + 1
        _gather_kernel[rows.numel(), triton.cdiv(size, _BLOCK)](
            graphs, matrices, rows.contiguous(), cutoffs, size, diagonal_stride, _BLOCK
        )
        return graphs

    def create_dropout(
        self, rate: float | Tensor = 0.0, seed: int | Tensor | None = None
    ) -> Dropout:
        return _FusedDropout(rate, seed)

    def apply_adam(
        self, weights: Tensor, gradient: Tensor, moments: Tensor, factors: Tensor
    ) -> None:
        mean, square = moments
        _adam_kernel[_get_grid(weights)](
            weights, gradient, mean, square, factors, factors.stride(0), weights.shape[1], _BLOCK
        )


class _FusedDropout(Dropout):
    def apply_after_activation(
        self, activation: Callable[[Tensor], Tensor], summands: Summands
    ) -> Tensor:
        if activation not in _NEGATIVE_SLOPES or summands.offset is None:
            return super().apply_after_activation(activation, summands)
        noise = start = rate = None
        if self.seed is not None:
            (noise, start), rate = self.draw_window(summands.projected), self.rate
        return _Rectifier.apply(*summands, start, rate, noise, _NEGATIVE_SLOPES[activation])


class _Rectifier(torch.autograd.Function):
    """dropout(leaky_relu(projected + offset + aggregated)). The output's sign gives its gradient."""

    @staticmethod
    def forward(
        projected: Tensor,
        offset: Tensor,
        aggregated: Tensor | None,
        starts: Tensor | None,
        rates: Tensor | None,
        noise: Tensor | None,
        slope: float,
    ) -> Tensor:
        output = torch.empty_like(projected)
        sizes = projected.shape[1:].numel(), offset.shape[1:].numel()
        _rectifier_kernel[_get_grid(output)](
            output, projected, offset, aggregated, starts, rates, noise, slope, *sizes, _BLOCK
        )
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, offset, aggregated, _, rates, _, ctx.slope = inputs
        ctx.offset_axes = tuple(range(1, 1 + output.dim() - offset.dim()))
        ctx.has_aggregated = aggregated is not None
        ctx.save_for_backward(output, rates)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, rates = ctx.saved_tensors
        gradient, size = torch.empty_like(output), output.shape[1:].numel()
        _rectifier_gradient_kernel[_get_grid(output)](
            gradient, output_gradient.contiguous(), output, rates, ctx.slope, size, _BLOCK
        )
        offset_gradient = gradient.sum(ctx.offset_axes, dtype=torch.float32)
        return gradient, offset_gradient, gradient if ctx.has_aggregated else None, *[None] * 4

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        projected, offset, *others = (
            value if axis is None else value.movedim(axis, 0).contiguous()
            for value, axis in zip(inputs, axes, strict=True)
        )
        return _Rectifier.apply(projected, offset.float(), *others), 0


def _get_grid(tensor: Tensor) -> tuple[int, int]:
    """Return the launch grid: blocks per fit, and fits."""
    return triton.cdiv(tensor.shape[1:].numel(), _BLOCK), len(tensor)


@triton.jit
def _locate_block(size, BLOCK: tl.constexpr):
    fit = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return fit, index, fit * size + index, index < size


@triton.jit
def _rectifier_kernel(
    output,
    projected,
    offset,
    aggregated,
    starts,
    rates,
    noise,
    slope,
    size,
    offset_size,
    BLOCK: tl.constexpr,
):
    fit, index, address, mask = _locate_block(size, BLOCK)
    value = tl.load(projected + address, mask).to(tl.float32)
    value += tl.load(offset + fit * offset_size + index % offset_size, mask)
    if aggregated is not None:
        value += tl.load(aggregated + address, mask).to(tl.float32)
    value = tl.where(value > 0, value, slope * value)
    if rates is not None:
        rate = tl.load(rates + fit)
        uniform = tl.load(noise + tl.load(starts + fit) + index, mask)
        value *= tl.where(uniform >= rate, 1 / (1 - rate), 0.0)
    tl.store(output + address, value, mask)


@triton.jit
def _rectifier_gradient_kernel(
    gradient, output_gradient, output, rates, slope, size, BLOCK: tl.constexpr
):
    fit, _, address, mask = _locate_block(size, BLOCK)
    value = tl.load(output + address, mask).to(tl.float32)
    derivative = tl.where(value > 0, 1.0, tl.where(value < 0, slope, 0.0))
    derivative *= 1 / (1 - tl.load(rates + fit))
    tl.store(gradient + address, derivative * tl.load(output_gradient + address, mask), mask)


@triton.jit(do_not_specialize=["diagonal_stride"], do_not_specialize_on_alignment=["rows"])
def _gather_kernel(graphs, matrices, rows, cutoffs, size, diagonal_stride, BLOCK: tl.constexpr):
    graph = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(matrices + tl.load(rows + graph) * size + index, index < size)
    if cutoffs is not None:
        value = tl.where(tl.abs(value) >= tl.load(cutoffs + graph), value, 0.0)
        value = tl.where(index % diagonal_stride == 0, 1.0, value)
    tl.store(graphs + graph * size + index, value, index < size)


@triton.jit(
    do_not_specialize=["factor_stride", "size"],
    do_not_specialize_on_alignment=["squares", "factors"],
)
def _adam_kernel(
    weights, gradients, means, squares, factors, factor_stride, size, BLOCK: tl.constexpr
):
    fit, _, address, mask = _locate_block(size, BLOCK)
    row = factors + fit * factor_stride  # in the order of `compute_adam_factors`
    weight = tl.load(weights + address, mask)
    gradient = tl.load(gradients + address, mask) + tl.load(row) * weight
    mean, square = tl.load(means + address, mask), tl.load(squares + address, mask)
    mean += tl.load(row + 1) * (gradient - mean)
    square += tl.load(row + 2) * (gradient * gradient - square)
    weight += tl.load(row + 4) * mean / (tl.sqrt(square) + tl.load(row + 3))
    tl.store(means + address, mean, mask)
    tl.store(squares + address, square, mask)
    tl.store(weights + address, weight, mask)
