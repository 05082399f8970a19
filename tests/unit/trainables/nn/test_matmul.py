"""The NumPy matmul path for AMD CPUs with AVX-512, forced on any CPU, against torch's kernels."""

import numpy as np
import pytest
import torch

from support.helpers import create_small_data, create_small_fit
from trainables.nn import matmul
from trainables.training.batch_runner import run_batch


@pytest.fixture
def numpy_shapes(monkeypatch):
    """The shapes of the products that NumPy computed."""
    shapes = []

    def record_shape(a, b, product=matmul._multiply_with_numpy):
        shapes.append(a.shape)
        return product(a, b)

    monkeypatch.setattr(matmul, "is_numpy_faster", lambda: True)
    monkeypatch.setattr(matmul, "_MIN_MULTIPLICATIONS", 100)
    monkeypatch.setattr(matmul, "_multiply_with_numpy", record_shape)
    return shapes


@pytest.mark.parametrize("model", ["mgf", "braingnn", "brainnetcnn", "bnt"])
def test_fit_is_equal_with_numpy_and_torch_matmul(model, numpy_shapes, monkeypatch):
    def run_fit():
        fit = create_small_fit(model, ("fmri",), lr=1e-3, epochs=2)
        return next(run_batch(create_small_data(), [fit], torch.device("cpu")))[1]

    actual, count = run_fit(), len(numpy_shapes)
    monkeypatch.setattr(matmul, "is_numpy_faster", lambda: False)
    expected = run_fit()
    assert len(numpy_shapes) == count > 0, "torch's kernels were not restored"
    np.testing.assert_allclose(
        actual.valid + actual.test, expected.valid + expected.test, atol=1e-4
    )


def test_any_layout_and_dtype_multiplies_and_shape_mismatch_raises(numpy_shapes):
    a, b = torch.randn(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    cases = [
        lambda: a.mT @ b[:, :, ::2],
        lambda: a[:1, :1].expand(3, 20, 20) @ b,
        lambda: torch.addmm(b[0, 0], a[0], b[1].T),
        lambda: torch.addmm(b[0], a[0], b[1], beta=2, alpha=3),
        lambda: a.double() @ b.double(),
    ]
    expected = [case() for case in cases]
    with matmul.use_fastest_matmul():
        torch.testing.assert_close([case() for case in cases], expected, atol=1e-4, rtol=0)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            a[0] @ b[0, :5]
    assert len(numpy_shapes) == 3


@pytest.mark.parametrize(
    ("vendor", "capability", "expected"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)  # fmt: skip
def test_cpu_type_selects_matmul_library(vendor, capability, expected, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(matmul, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert matmul.is_numpy_faster.__wrapped__() == expected
