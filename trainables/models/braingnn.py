"""BrainGNN (Li et al. 2021): region-aware graph convolutions and top-k pooling."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.nn.layers import resolve_adjacency
from trainables.nn.network import Batch, Network, Output
from trainables.types import Settings

COMMUNITY_COUNT, LOSS_WEIGHT = 8, 0.1


class RegionConv(nn.Module):
    """Each region's weight matrix is a linear combination of shared bases, applied in factored form."""

    def __init__(self, regions: int, width: int, out_width: int) -> None:
        super().__init__()
        self.membership = nn.Parameter(
            torch.empty(regions, COMMUNITY_COUNT).uniform_(-1, 1) / regions**0.5
        )
        self.bases = nn.Linear(width, (COMMUNITY_COUNT + 1) * out_width, bias=False)
        self.bias = nn.Parameter(torch.zeros(out_width))

    def forward(self, x: Tensor, edges: Tensor, regions: Tensor) -> Tensor:
        """`edges` are non-negative with a unit diagonal; `regions` is one-hot [batch, nodes, regions]."""
        coefficients = F.pad(F.relu(regions @ self.membership), (0, 1), value=1.0)
        messages = (
            self.bases(x).unflatten(-1, (COMMUNITY_COUNT + 1, -1)) * coefficients[..., None]
        ).sum(-2)
        return edges.masked_fill(edges == 0, -torch.inf).softmax(-1) @ messages + self.bias


class MaskedBatchNorm(nn.Module):
    """Batch normalisation that ignores padding rows. A single row uses the running statistics."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        mean, variance = self.mean, self.variance
        if mask is not None:
            count = mask.sum()
            row_weights, has_batch_statistics = mask / count.clamp(min=1), count > 1
            mean = torch.where(has_batch_statistics, row_weights @ x, mean)
            variance = torch.where(
                has_batch_statistics, row_weights @ (x - mean).square(), variance
            )
            with torch.no_grad():
                unbiased = variance * count / (count - 1).clamp(min=1)
                self.mean += 0.1 * has_batch_statistics * (mean - self.mean)
                self.variance += 0.1 * has_batch_statistics * (unbiased - self.variance)
        return (x - mean) * (variance + 1e-5).rsqrt() * self.weight + self.bias


class BrainGNN(Network):
    def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
        super().__init__()
        (regions,), hidden = node_counts.values(), settings["hidden"]
        self.ratio = settings["pool_ratio"]
        self.convs = nn.ModuleList(
            RegionConv(regions, width, hidden) for width in (regions, hidden)
        )
        self.directions = nn.Parameter(torch.empty(2, hidden).uniform_(-1, 1) / hidden**0.5)
        self.dense = nn.ModuleList([nn.Linear(4 * hidden, hidden), nn.Linear(hidden, 512)])
        self.norms = nn.ModuleList([MaskedBatchNorm(hidden), MaskedBatchNorm(512)])
        self.out = nn.Linear(512, settings["outputs"])

    def forward(self, batch: Batch) -> Output:
        ((h, adj),) = batch.graphs.values()
        edges, regions = resolve_adjacency(adj, h).abs(), resolve_adjacency(None, h)
        readouts, all_scores = [], []
        for block, conv in enumerate(self.convs):
            h = conv(h, edges, regions)
            scores = torch.sigmoid(h @ F.normalize(self.directions[block], dim=0))
            node_indices = scores.topk(math.ceil(self.ratio * h.shape[1])).indices.sort().values
            h = _gather_nodes(h * scores[..., None], node_indices)
            if block == 0:
                regions = _gather_nodes(regions, node_indices)
                edges = _gather_nodes(_gather_nodes(edges, node_indices).mT, node_indices)
                eye = resolve_adjacency(None, h)
                edges = torch.bmm(edges, edges) * (1 - eye) + eye  # reconnects by two-hop paths
            readouts += [h.amax(1), h.mean(1)]
            all_scores.append(scores)
        z = embedding = torch.cat(readouts, 1)
        for dense, norm in zip(self.dense, self.norms, strict=True):
            z = batch.drop(norm(F.relu(dense(z)), batch.mask))
        penalty = None
        if batch.mask is not None:
            row_weights = batch.mask / batch.mask.sum().clamp(min=1)
            penalty = row_weights @ (
                compute_top_k_loss(all_scores[0], self.ratio)
                + compute_top_k_loss(all_scores[1], self.ratio)
            )
            if batch.labels is not None:
                labels = torch.arange(max(2, self.out.out_features), device=z.device).flip(0)
                members = (batch.labels == labels[:, None]) * batch.mask
                penalty = penalty + compute_consistency_loss(all_scores[0], members)
            penalty = LOSS_WEIGHT * penalty
        return Output(self.out(z).squeeze(1), embedding, penalty=penalty)


def compute_top_k_loss(scores: Tensor, ratio: float) -> Tensor:
    """Return a loss per graph that pushes the highest `scores` to 1 and the lowest to 0."""
    count = max(1, int(scores.shape[1] * min(ratio, 1 - ratio)))
    ranked = scores.sort().values
    highest, lowest = ranked[:, -count:], ranked[:, :count]
    return -(highest + 1e-10).log().mean(1) - (1 - lowest + 1e-10).log().mean(1)


def compute_consistency_loss(scores: Tensor, members: Tensor) -> Tensor:
    """Return the sum of the within-label variances of `scores`.

    A variance equals the sum of pairwise squared distances divided by the squared count.
    `members` [labels, batch] is 1 where a graph has that label.
    """
    row_weights = members / members.sum(1, keepdim=True).clamp(min=1)
    return (row_weights * (scores - (row_weights @ scores)[:, None]).square().sum(-1)).sum()


def _gather_nodes(x: Tensor, node_indices: Tensor) -> Tensor:
    return x.gather(1, node_indices[..., None].expand(-1, -1, x.shape[2]))
