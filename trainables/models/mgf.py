"""Brain-MGF: a graph encoder per modality, fused by a learned gate. Every part is a setting."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.nn.dropout import Dropout
from trainables.nn.layers import CONVS, DenseConv
from trainables.nn.network import Batch, Graph, Network, Output
from trainables.types import Settings

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky_relu": F.leaky_relu_,
    "relu": F.relu_,
    "gelu": F.gelu,
    "tanh": torch.tanh,
}
READOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    # `mean`, or a sum that autocast widens, would cost a pass over the expanded gradient.
    "mean": lambda h: h.sum(1, dtype=h.dtype) / h.shape[1],
    "sum": lambda h: h.sum(1, dtype=h.dtype),
    "max": lambda h: h.amax(1),
    "flatten": lambda h: h.flatten(1),
}


class Encoder(nn.Module):
    """Maps one modality's graphs to embeddings [batch, hidden]."""

    def __init__(self, node_count: int, settings: Settings) -> None:
        super().__init__()
        hidden, readout = settings["hidden"], settings["readout"]
        self.identity = (
            nn.Linear(node_count, node_count) if settings["identity_projection"] else None
        )
        widths = [node_count] + [hidden] * (settings["depth"] - 1)
        self.convs = nn.ModuleList(CONVS[settings["conv"]](width, hidden) for width in widths)
        self.activation = ACTIVATIONS[settings["activation"]]
        self.readout = READOUTS[readout]
        self.out = nn.Linear(node_count * hidden, hidden) if readout == "flatten" else nn.Identity()

    def forward(self, graph: Graph, dropout: Dropout) -> Tensor:
        h = graph.x
        # psi(I), without multiplying by I.
        shift = None if self.identity is None else self.identity.weight.T + self.identity.bias
        for conv in self.convs:
            assert isinstance(conv, DenseConv)
            summands = conv.compute_summands(h, graph.adj, shift)
            h = dropout.apply_after_activation(self.activation, summands)
            shift = None
        return self.out(self.readout(h))


class BrainMGF(Network):
    def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
        super().__init__()
        hidden, joint_width = settings["hidden"], settings["hidden"] * len(node_counts)
        self.fusion = settings["fusion"] if len(node_counts) > 1 else "concat"
        self.encoders = nn.ModuleList(Encoder(count, settings) for count in node_counts.values())
        width = joint_width if self.fusion == "concat" else hidden
        self.head = nn.Sequential(
            nn.LayerNorm(width), *_create_mlp(width, hidden, settings.get("outputs", 1))
        )
        if self.fusion == "gate":
            self.gate = _create_mlp(joint_width, hidden, len(node_counts))

    def forward(self, batch: Batch) -> Output:
        pairs = zip(self.encoders, batch.graphs.values(), strict=True)
        z = torch.stack([encoder(graph, batch.drop) for encoder, graph in pairs], 1)
        if z.dtype != torch.bfloat16:
            return self._classify_embeddings(z, batch.present)
        with torch.autocast(z.device.type, enabled=False):  # too small to gain from bf16
            return self._classify_embeddings(z.float(), batch.present)

    def _classify_embeddings(self, z: Tensor, present: Tensor | None) -> Output:
        """Fuse the embeddings `z` [batch, modalities, hidden], and apply the head."""
        alpha = None
        if present is not None:
            z = z * present[..., None]
        if self.fusion == "gate":
            scores = self.gate(z.flatten(1))  # [batch, modalities]
            if present is not None:  # finite, in case a recording lacks them all
                scores = scores.masked_fill(present == 0, torch.finfo(scores.dtype).min)
            alpha = scores.softmax(1)
            fused = (alpha[..., None] * z).sum(1)
        elif self.fusion == "concat":
            fused = z.flatten(1)
        else:
            fused = z.mean(1) if present is None else z.sum(1) / present.sum(1, True).clamp(min=1)
        return Output(self.head(fused).squeeze(1), fused, alpha)


def _create_mlp(width: int, hidden: int, out_width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, out_width))
