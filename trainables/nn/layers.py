"""Dense graph convolutions. The tests compare them with PyG's.

Each takes features `x` [batch, nodes, width], an adjacency with a unit diagonal (None: no edges),
and `shift` [nodes, width], which is added to every graph's features. Each projects before it
aggregates, which is cheaper than aggregating at the input width.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Summands(NamedTuple):
    """A layer's output before its last additions, which a GPU fuses with the activation."""

    projected: Tensor  # [batch, nodes, width]
    offset: Tensor | None = None  # [width] or [nodes, width]
    aggregated: Tensor | None = None  # [batch, nodes, width]

    def add_in_place(self) -> Tensor:
        total = self.projected if self.offset is None else self.projected.add_(self.offset)
        return total if self.aggregated is None else self.aggregated.add_(total)


def project_features(linear: nn.Linear, x: Tensor, shift: Tensor | None) -> Tensor:
    """Return `linear(x + shift)`. Projecting `shift` separately avoids a gradient of the size of `x`."""
    return _compute_affine_summands(linear.weight, linear.bias, x, shift).add_in_place()


def _compute_affine_summands(
    weight: Tensor, bias: Tensor | None, x: Tensor, shift: Tensor | None
) -> Summands:
    return Summands(x @ weight.T, bias if shift is None else F.linear(shift, weight, bias))


def resolve_adjacency(adj: Tensor | None, x: Tensor) -> Tensor:
    """Return `adj`, or identity matrices if it is None."""
    if adj is None:
        return torch.eye(x.shape[1], device=x.device, dtype=x.dtype).expand(len(x), -1, -1)
    return adj


class DenseConv(nn.Module):
    def forward(self, x: Tensor, adj: Tensor | None, shift: Tensor | None = None) -> Tensor:
        return self.compute_summands(x, adj, shift).add_in_place()

    def compute_summands(self, x: Tensor, adj: Tensor | None, shift: Tensor | None) -> Summands:
        raise NotImplementedError


class PlainConv(DenseConv):
    """A H W: the paper's equation."""

    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.neighbours = nn.Linear(width, out_width, bias=False)

    def compute_summands(self, x: Tensor, adj: Tensor | None, shift: Tensor | None) -> Summands:
        messages = project_features(self.neighbours, x, shift)
        return Summands(messages if adj is None else torch.bmm(adj, messages))


class GraphConv(DenseConv):
    """A H W + H W_root + b: PyG's GraphConv, which the paper's figure names."""

    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.neighbours = nn.Linear(width, out_width, bias=False)
        self.root = nn.Linear(width, out_width)

    def compute_summands(self, x: Tensor, adj: Tensor | None, shift: Tensor | None) -> Summands:
        if adj is None:  # only self-loops, so one product covers both terms
            return _compute_affine_summands(
                self.neighbours.weight + self.root.weight, self.root.bias, x, shift
            )
        messages = self.aggregate_messages(adj, project_features(self.neighbours, x, shift))
        return _compute_affine_summands(self.root.weight, self.root.bias, x, shift)._replace(
            aggregated=messages
        )

    def aggregate_messages(self, adj: Tensor, messages: Tensor) -> Tensor:
        return torch.bmm(adj, messages)


class SAGEConv(GraphConv):
    """GraphSAGE's mean, weighted, and divided by the absolute degree since edges are signed."""

    def aggregate_messages(self, adj: Tensor, messages: Tensor) -> Tensor:
        return torch.bmm(adj, messages) / _compute_degrees(adj)


class GCNConv(DenseConv):
    """Kipf and Welling's layer. Edges stay signed, and degrees sum absolute weights to be positive."""

    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.neighbours = _create_glorot_linear(width, out_width)
        self.bias = nn.Parameter(torch.zeros(out_width))

    def compute_summands(self, x: Tensor, adj: Tensor | None, shift: Tensor | None) -> Summands:
        messages = project_features(self.neighbours, x, shift)
        if adj is not None:
            scale = _compute_degrees(adj).rsqrt().to(messages.dtype)
            messages = torch.bmm(adj, messages * scale) * scale
        return Summands(messages, self.bias)


class GINConv(DenseConv):
    """An MLP on the weighted sum of a node and its neighbours."""

    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.sum = PlainConv(width, out_width)
        self.bias = nn.Parameter(torch.zeros(out_width))
        self.out = nn.Linear(out_width, out_width)

    def compute_summands(self, x: Tensor, adj: Tensor | None, shift: Tensor | None) -> Summands:
        return Summands(self.out(F.relu(self.sum(x, adj, shift) + self.bias)))


class GATConv(DenseConv):
    """One head of attention over each node's edges. As in PyG, edge weights are ignored."""

    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.neighbours = _create_glorot_linear(width, out_width)
        self.attention = _create_glorot_linear(out_width, 2)
        self.bias = nn.Parameter(torch.zeros(out_width))

    def compute_summands(self, x: Tensor, adj: Tensor | None, shift: Tensor | None) -> Summands:
        messages = project_features(self.neighbours, x, shift)
        source, target = self.attention(messages).unbind(-1)  # [batch, nodes] each
        scores = F.leaky_relu(target[:, :, None] + source[:, None, :], 0.2)
        attention = scores.masked_fill(resolve_adjacency(adj, x) == 0, -torch.inf).softmax(-1)
        return Summands(torch.bmm(attention, messages), self.bias)


def _compute_degrees(adj: Tensor) -> Tensor:
    """Return absolute degrees. The explicit dtype stops autocast from upcasting the activations."""
    return adj.abs().sum(-1, keepdim=True, dtype=adj.dtype)


def _create_glorot_linear(width: int, out_width: int) -> nn.Linear:
    linear = nn.Linear(width, out_width, bias=False)
    nn.init.xavier_uniform_(linear.weight)
    return linear


CONVS: dict[str, Callable[[int, int], DenseConv]] = {
    "graphconv": GraphConv,
    "plain": PlainConv,
    "gcn": GCNConv,
    "gat": GATConv,
    "gin": GINConv,
    "sage": SAGEConv,
}
