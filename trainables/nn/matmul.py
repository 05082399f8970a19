"""Selects the library for matrix products on a CPU, by CPU type and never by timing.

torch uses MKL, which does not use AVX-512 on AMD CPUs. NumPy's OpenBLAS does.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_CPU_INFO = Path("/proc/cpuinfo")
_MIN_MULTIPLICATIONS = 2_000_000  # below this, Python's overhead cancels the gain


@cache
def is_numpy_faster() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and _CPU_INFO.exists()
        and "AuthenticAMD" in _CPU_INFO.read_text()
    )


@contextmanager
def use_fastest_matmul() -> Iterator[None]:
    """Override torch's CPU matmul kernels, for every model and gradient, if NumPy is faster."""
    if not is_numpy_faster():
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a kernel is overridden
            for name, kernel in {
                "mm": _dispatch_mm,
                "bmm": _dispatch_bmm,
                "addmm": _dispatch_addmm,
            }.items():
                library.impl(name, kernel, "CPU")
        yield
    finally:
        del library  # restores torch's kernels


# The `out` overloads are separate operators, so calling them reaches torch's original kernels.
def _dispatch_mm(a: Tensor, b: Tensor) -> Tensor:
    return (
        _multiply_with_numpy(a, b)
        if _should_use_numpy(a, b, 2)
        else torch.mm(a, b, out=a.new_empty(0))
    )


def _dispatch_bmm(a: Tensor, b: Tensor) -> Tensor:
    return (
        _multiply_with_numpy(a, b)
        if _should_use_numpy(a, b, 3)
        else torch.bmm(a, b, out=a.new_empty(0))
    )


def _dispatch_addmm(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    if beta == alpha == 1 and _should_use_numpy(a, b, 2):
        return _multiply_with_numpy(a, b).add_(bias)
    return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))


def _should_use_numpy(a: Tensor, b: Tensor, dimension_count: int) -> bool:
    """Return False for incompatible shapes too, so that torch raises its usual error."""
    return (
        a.dtype == b.dtype == torch.float32
        and a.ndim == b.ndim == dimension_count
        and a.numel() * b.shape[-1] >= _MIN_MULTIPLICATIONS
        and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    )


def _multiply_with_numpy(a: Tensor, b: Tensor) -> Tensor:
    product = a.new_empty(*a.shape[:-1], b.shape[-1])
    with np.errstate(all="ignore"):  # the trainer reports divergence
        np.matmul(_convert_to_blas_array(a), _convert_to_blas_array(b), out=product.numpy())
    return product


def _convert_to_blas_array(tensor: Tensor) -> np.ndarray:
    """Copy `tensor` if BLAS cannot use its strides, as after `expand`: NumPy would be very slow."""
    (rows, columns), (row_stride, column_stride) = tensor.shape[-2:], tensor.stride()[-2:]
    has_blas_layout = (column_stride == 1 and row_stride >= columns) or (
        row_stride == 1 and column_stride >= rows
    )
    return (tensor if has_blas_layout else tensor.contiguous()).numpy(force=True)
