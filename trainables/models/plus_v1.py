"""The forward pass of version 1 of brain_mgf_plus, for stored checkpoints."""

import warnings

import torch
from torch import Tensor, nn

from trainables.models.experts import GraphExpert
from trainables.nn.network import Batch, Graph, Network, Output
from trainables.types import Settings, UnusableCheckpointError

_EXPERT_COUNT = 5
# Version 1 truncated its graph experts' input scale to an integer, and a results directory has no
# other copy. The maximum resulting error in a probability is compared with these thresholds: a
# checkpoint predicts silently, predicts with a warning, or raises.
_WARNING_THRESHOLD, _ERROR_THRESHOLD = 0.005, 0.05
_TRUNCATED_SCALE_MESSAGE = (
    "brainmgf 0.1.0 stored this model without the exact scale of its inputs, so a probability may "
    "be off by up to {:.2f}. The study's tables are unaffected. Run its sweep again with the same "
    "results directory, which retrains this variant."
)


class _Branch(nn.Module):
    """One modality's experts, already weighted. Its features are tangent, then centred Pearson."""

    def __init__(self, node_count: int, settings: Settings) -> None:
        super().__init__()
        self.lines = nn.Parameter(torch.zeros(node_count, 2 * node_count))
        expert_count = 0 if settings["branches"] == "linear" else _EXPERT_COUNT
        self.experts = nn.ModuleList(
            GraphExpert({"": node_count}, settings) for _ in range(expert_count)
        )
        self.shares = nn.Parameter(torch.zeros(expert_count))

    def forward(self, graph: Graph, batch: Batch, added_scale: float) -> Tensor:
        node_count, width = graph.x.shape[1:]
        logits = graph.x.flatten(1) @ self.lines[:, :width].flatten()
        expert_batch = Batch({"": Graph(graph.x[..., :node_count], graph.adj)}, batch.drop)
        for weight, expert in zip(self.shares, self.experts, strict=True):
            assert isinstance(expert, GraphExpert)
            logits = (
                logits
                + weight * expert.forward_at_scale(expert_batch, expert.scale + added_scale).logits
            )
        return logits


class BrainMGFPlus(Network):
    alpha: Tensor

    def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
        super().__init__()
        self.branches = nn.ModuleList(_Branch(count, settings) for count in node_counts.values())
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("alpha", torch.zeros(len(node_counts)))

    def forward(self, batch: Batch) -> Output:
        pairs = list(zip(self.branches, batch.graphs.values(), strict=True))
        logits, upper_scale_logits = (
            sum((branch(graph, batch, added_scale) for branch, graph in pairs), self.bias)
            for added_scale in (0, 1)
        )
        max_error = float((logits.sigmoid() - upper_scale_logits.sigmoid()).abs().max())
        if max_error > _ERROR_THRESHOLD:
            raise UnusableCheckpointError(_TRUNCATED_SCALE_MESSAGE.format(max_error))
        if max_error > _WARNING_THRESHOLD:
            warnings.warn(_TRUNCATED_SCALE_MESSAGE.format(_ERROR_THRESHOLD), stacklevel=1)
        gate = self.alpha.expand(len(logits), -1) if len(pairs) > 1 else None
        return Output(logits, gate=gate)
