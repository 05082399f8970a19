"""The interface between a network and the trainer."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from trainables.nn.dropout import Dropout
from trainables.types import Data, Fit, Result, Settings, Weights


class Graph(NamedTuple):
    x: Tensor  # [batch, nodes, nodes]: row i is node i's features
    adj: Tensor | None  # [batch, nodes, nodes]: signed, symmetric, unit diagonal; None: no edges


class Batch(NamedTuple):
    graphs: dict[str, Graph]
    drop: Dropout
    mask: Tensor | None = None  # [batch], in training: 0 for the padding rows of a vectorised fit
    labels: Tensor | None = None  # [batch], in training: label indices; None for regression
    present: Tensor | None = None  # [batch, modalities]: 0 if missing; None if all are present


class Output(NamedTuple):
    logits: Tensor  # [batch], or [batch, outputs] where `settings["outputs"]` is above 1
    embedding: Tensor | None = None  # [batch, width]: the classifier's input
    gate: Tensor | None = None  # [batch, modalities]
    penalty: Tensor | None = None  # a scalar added to the training loss


class Network(nn.Module):
    """Built as `Network(node_counts, settings)`; maps a `Batch` to an `Output`."""

    is_vectorisable = True  # whether `forward` runs under `torch.vmap`

    @classmethod
    def create_for_weights(
        cls, node_counts: dict[str, int], settings: Settings, weights: Weights
    ) -> Self:
        """Return an untrained network whose shapes match the checkpoint `weights`."""
        return cls(node_counts, settings)


class SelfFitting(Network):
    """A network whose weights are computed by its `fit` method instead of the trainer."""

    @classmethod
    def fit(cls, data: Data, fit: Fit, device: torch.device) -> Result:
        raise NotImplementedError
