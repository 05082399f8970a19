"""A custom model: any nn.Module. Its parameter names select the inputs that it receives."""

from torch import Tensor, nn
from torch_geometric.nn import SAGEConv, global_max_pool


class MyNet(nn.Module):
    # `nodes` is the width of the features. The other arguments are settings, and can be searched.
    def __init__(self, nodes: int, hidden: int = 32, hops: int = 2) -> None:
        super().__init__()
        widths = [nodes] + [hidden] * (hops - 1)
        self.convs = nn.ModuleList(SAGEConv(width, hidden) for width in widths)
        self.out = nn.Linear(hidden, 1)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.out(global_max_pool(x, batch))  # one logit per graph
