"""Adam with a learning rate and step count per fit. `torch.optim.Adam` has them per tensor."""

import numpy as np
import torch
from torch import Tensor

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
NO_OP_FACTORS = np.array([0, 0, 0, 1, 0], np.float32)  # leave weights and moments unchanged


def compute_adam_factors(step: np.ndarray, lr: np.ndarray, weight_decay: np.ndarray) -> np.ndarray:
    """Return [..., 5]: weight decay, both moments' update rates, epsilon and signed step size."""
    correction = np.sqrt(1 - BETA2**step)
    step_size = -lr * correction / (1 - BETA1**step)
    factors = weight_decay, 1 - BETA1, 1 - BETA2, EPSILON * correction, step_size
    return np.stack(np.broadcast_arrays(*factors), -1, dtype=np.float32)


def apply_adam(weights: Tensor, gradient: Tensor, moments: Tensor, factors: Tensor) -> None:
    """Update `weights` [fits, parameters] and `moments` in place. `gradient` is overwritten."""
    decay, mean_rate, square_rate, epsilon, step_size = factors[..., None].unbind(1)
    mean, square = moments
    gradient.addcmul_(weights, decay)
    mean.lerp_(gradient, mean_rate)
    square.lerp_(gradient.square_(), square_rate)
    # MKL's `sqrt` takes 25 times as long on the tiny squares of weights that get no gradient.
    root = torch.rsqrt(square, out=gradient).reciprocal_()
    weights.addcmul_(torch.div(mean, root.add_(epsilon), out=root), step_size)
