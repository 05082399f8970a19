"""The Triton kernels against torch's operations. Without a GPU, Triton's interpreter runs them."""

import importlib

import pytest
import torch
import torch.nn.functional as F

from trainables.nn.layers import Summands
from trainables.training.backend import Backend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIT_COUNT = 3


@pytest.fixture(scope="module")
def triton_backend():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", str(int(DEVICE == "cpu")))
        pytest.importorskip("triton", reason="CPU-only builds of torch come without Triton")
        yield importlib.import_module("trainables.gpu.kernels").TritonBackend


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def draw_normal(*shape):
    return torch.randn(*shape, device=DEVICE)


@pytest.mark.parametrize("thresholded", [False, True])
def test_gathered_graphs_equal_torch(triton_backend, thresholded):
    matrices, rows = draw_normal(7, 37, 37), torch.randint(7, (FIT_COUNT, 4), device=DEVICE)[:, 1:]
    cutoffs = matrices[rows, 0, 1].abs() if thresholded else None  # so that one edge ties
    expected = Backend().gather_graphs(matrices, rows, cutoffs)
    assert torch.equal(triton_backend().gather_graphs(matrices, rows, cutoffs), expected)


def test_adam_step_equals_torch(triton_backend):
    weights, gradient = draw_normal(2, FIT_COUNT, 1501)
    moments, factors = draw_normal(2, FIT_COUNT, 1501).abs(), draw_normal(FIT_COUNT, 9).sigmoid()
    outputs = []
    for backend in (Backend(), triton_backend()):
        outputs.append((weights.clone(), moments.clone()))
        backend.apply_adam(outputs[-1][0], gradient.clone(), outputs[-1][1], factors[:, 4:])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("activation", [F.leaky_relu_, F.relu_])
@pytest.mark.parametrize("offset_shape", [(6,), (50, 6)])
@pytest.mark.parametrize("summand_count", [2, 3])
def test_fused_activation_and_dropout_equal_torch_with_gradients(
    triton_backend, activation, offset_shape, summand_count
):
    shapes = [(4, 50, 6), offset_shape, (4, 50, 6)][:summand_count]
    leaves = [draw_normal(FIT_COUNT, *shape).requires_grad_() for shape in shapes]
    rates = torch.tensor([0, 0.3, 0.6], device=DEVICE)
    seeds = torch.tensor([1, 500_000, 1_048_572], device=DEVICE)
    output_gradient = draw_normal(FIT_COUNT, *shapes[0])

    def run_layer(backend, *dropout_arguments):
        def forward(summands, arguments):
            summands = Summands(*(summand.clone() for summand in summands))
            return backend.create_dropout(*arguments).apply_after_activation(activation, summands)

        return torch.vmap(forward)(leaves, dropout_arguments)

    expected, actual = (run_layer(b, rates, seeds) for b in (Backend(), triton_backend()))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, leaves, output_gradient),
        torch.autograd.grad(expected, leaves, output_gradient),
        atol=1e-4,
        rtol=1e-4,
    )
    torch.testing.assert_close(run_layer(triton_backend()), run_layer(Backend()))
