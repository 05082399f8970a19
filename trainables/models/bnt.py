"""The Brain Network Transformer (Kan et al. 2022), with its orthonormal clustering readout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.nn.dropout import Dropout
from trainables.nn.network import Batch, Network, Output
from trainables.types import Settings


class TransformerLayer(nn.Module):
    """torch's post-norm encoder layer, with dropout that can differ between vectorised fits."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = max(count for count in range(1, heads + 1) if width % count == 0)
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 1024), nn.Linear(1024, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        nn.init.xavier_uniform_(self.project.weight)

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        # Each is [batch, heads, nodes, width / heads].
        query, key, value = (
            self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attention = dropout((query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1))
        x = self.norm1(x + dropout(self.merge((attention @ value).transpose(1, 2).flatten(2))))
        return self.norm2(x + dropout(self.narrow(dropout(F.relu(self.widen(x))))))


class BrainNetworkTransformer(Network):
    centres: Tensor

    def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
        super().__init__()
        (node_count,) = node_counts.values()
        cluster_count = min(settings["clusters"], max(1, node_count // 2))
        self.layers = nn.ModuleList(
            TransformerLayer(node_count, settings["heads"]) for _ in range(settings["depth"])
        )
        self.bottleneck = _create_mlp(node_count**2, 32, 32, node_count**2)
        self.register_buffer("centres", nn.init.orthogonal_(torch.empty(cluster_count, node_count)))
        self.reduce = nn.Linear(node_count, 8)
        self.head = _create_mlp(8 * cluster_count, 256, 32, settings["outputs"])

    def forward(self, batch: Batch) -> Output:
        ((x, _),) = batch.graphs.values()
        for layer in self.layers:
            x = layer(x, batch.drop)
        z = self.bottleneck(x.flatten(1)).view(x.shape)
        pooled = (z @ self.centres.T).square().softmax(-1).mT @ z  # [batch, clusters, nodes]
        embedding = F.leaky_relu(self.reduce(pooled)).flatten(1)
        return Output(self.head(embedding).squeeze(1), embedding)


def _create_mlp(
    in_width: int, first_width: int, second_width: int, out_width: int
) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_width, first_width),
        nn.LeakyReLU(),
        nn.Linear(first_width, second_width),
        nn.LeakyReLU(),
        nn.Linear(second_width, out_width),
    )
