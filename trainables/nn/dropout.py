"""Dropout whose masks depend only on the fit, not on its batch of jobs or device.

A mask is a window, at a random offset, into one fixed table of uniform numbers. For a single fit
that is a view and costs nothing to draw; under `vmap` it is a gather with a rate per fit.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from trainables.nn.layers import Summands

PERIOD = 1_048_573  # prime, so that it is not a multiple of any layer's width
_STRIDE = 648_047  # spreads the windows of one forward pass over the table


class Dropout:
    """The dropout of one forward pass. If `seed` is None, as in evaluation, it is the identity."""

    def __init__(self, rate: float | Tensor = 0.0, seed: int | Tensor | None = None) -> None:
        self.rate, self.seed, self.call_count = rate, seed, 0

    def __call__(self, x: Tensor) -> Tensor:
        if self.seed is None:
            return x
        noise, start = self.draw_window(x)
        if isinstance(start, Tensor):
            mask = _compute_mask(noise.unfold(0, x.numel(), 1)[start[None]], self.rate)
        else:
            mask = _get_mask_table(self.rate, len(noise) // PERIOD, x.device)[
                start : start + x.numel()
            ]
        return (x * mask.view(x.shape)).to(x.dtype)

    def apply_after_activation(
        self, activation: Callable[[Tensor], Tensor], summands: Summands
    ) -> Tensor:
        """Return `dropout(activation(sum(summands)))`, which a subclass may fuse."""
        return self(activation(summands.add_in_place()))

    def draw_window(self, x: Tensor) -> tuple[Tensor, int | Tensor]:
        """Return the noise table, and the index in it where the mask for `x` starts."""
        assert self.seed is not None
        self.call_count += 1
        noise = _get_noise_table(1 + math.ceil(x.numel() / PERIOD), x.device)
        return noise, self.seed * (self.call_count * _STRIDE) % PERIOD


def _compute_mask(noise: Tensor, rate: float | Tensor) -> Tensor:
    return (noise >= rate) / (1 - rate)


@cache  # never evicted: a captured CUDA graph keeps reading it
def _get_noise_table(period_count: int, device: torch.device) -> Tensor:
    table = np.random.default_rng(0).random(PERIOD, dtype=np.float32)
    return torch.from_numpy(table).to(device).repeat(period_count)


@lru_cache(maxsize=4)
def _get_mask_table(rate: float, period_count: int, device: torch.device) -> Tensor:
    return _compute_mask(_get_noise_table(period_count, device), rate)
