"""BrainNetCNN (Kawahara et al. 2017), with the widths of Kan et al. 2022.

An edge-to-edge layer's output is a row term plus a column term, so it is stored as those two
[batch, nodes, channels] factors.
"""

import torch.nn.functional as F
from torch import nn

from trainables.nn.edge_convolutions import (
    NEGATIVE_SLOPE,
    convolve_edge_to_edge,
    convolve_edge_to_node,
)
from trainables.nn.network import Batch, Network, Output
from trainables.types import Settings


class BrainNetCNN(Network):
    def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
        super().__init__()
        (node_count,), second_width = node_counts.values(), settings["hidden"]
        first_width = max(1, second_width // 2)
        self.rows1 = nn.Linear(node_count, first_width)
        self.columns1 = nn.Linear(node_count, first_width, bias=False)
        self.rows2 = nn.Linear(node_count * first_width, second_width)
        self.columns2 = nn.Linear(node_count * first_width, second_width, bias=False)
        self.to_node = nn.Linear(second_width * node_count, 1)
        self.dense = nn.ModuleList(
            [nn.Linear(node_count, 256), nn.Linear(256, 128), nn.Linear(128, 30)]
        )
        self.out = nn.Linear(30, settings["outputs"])

    def forward(self, batch: Batch) -> Output:
        (graph,) = batch.graphs.values()
        row, column = self.rows1(graph.x), self.columns1(graph.x.mT)
        row, column = convolve_edge_to_edge(self.rows2, self.columns2, row, column)
        weights = self.to_node.weight.view(-1, graph.x.shape[1])
        z = F.leaky_relu(
            convolve_edge_to_node(row.mT, column.mT, weights) + self.to_node.bias, NEGATIVE_SLOPE
        )
        for dense in self.dense:
            z = batch.drop(F.leaky_relu(dense(z), NEGATIVE_SLOPE))
        return Output(self.out(z).squeeze(1), z)
