"""An optimised conventional GPU training loop: one fit at a time in each of several processes.

It has every optimisation except vectorisation and CUDA graphs: brainmgf's networks, graphs that are
already thresholded and embedded, fused Adam, TF32, and one device synchronisation per epoch.
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from trainables.nn.dropout import Dropout
from trainables.nn.network import Batch, Graph
from trainables.training.batch_runner import load_model
from trainables.types import Fit


@dataclass
class StockFit:
    fit: Fit
    epochs: int  # the number that brainmgf ran, so that both do the same work
    files: dict[str, tuple[Path, Path | None]]  # each modality's features and adjacency


class TorchDropout(Dropout):
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.dropout(x, self.rate)


@lru_cache(maxsize=16)
def _load_tensor(path: Path, device: str) -> torch.Tensor:
    return torch.from_numpy(np.load(path, mmap_mode="c")).to(device)


def train_fit(job: StockFit, device: str) -> float:
    """Train `job` on `device`, and return the best validation loss."""
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    fit, settings = job.fit, job.fit.settings
    tensors = {
        modality: [path and _load_tensor(path, device) for path in files]
        for modality, files in job.files.items()
    }
    node_counts = {modality: x.shape[1] for modality, (x, _) in tensors.items()}
    torch.manual_seed(fit.seed)
    network = load_model(fit)(node_counts, fit.network_settings).to(device)
    optimiser = torch.optim.Adam(
        network.parameters(), settings["lr"], weight_decay=settings["weight_decay"], fused=True
    )
    labels = torch.tensor(fit.split.labels, device=device).float()
    ones, dropout = torch.ones_like(labels), TorchDropout(settings["dropout"])
    rows, valid, test = (
        torch.tensor(rows, device=device)
        for rows in (fit.split.train, fit.split.valid, fit.split.test)
    )

    def gather_graphs(rows: torch.Tensor) -> dict[str, Graph]:
        return {
            modality: Graph(x[rows], adjacency if adjacency is None else adjacency[rows])
            for modality, (x, adjacency) in tensors.items()
        }

    best_loss, best_state = float("inf"), network.state_dict()
    for _ in range(job.epochs):
        for batch in rows[torch.randperm(len(rows), device=device)].split(settings["batch_size"]):
            y_true = labels[batch]
            output = network(Batch(gather_graphs(batch), dropout, ones[: len(batch)], y_true))
            loss = F.binary_cross_entropy_with_logits(output.logits, y_true)
            optimiser.zero_grad()
            (loss if output.penalty is None else loss + output.penalty).backward()
            optimiser.step()
        with torch.no_grad():
            logits = network(Batch(gather_graphs(valid), Dropout())).logits
            valid_loss = F.binary_cross_entropy_with_logits(logits, labels[valid]).item()
            if valid_loss < best_loss:
                best_loss = valid_loss
                best_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    network.load_state_dict(best_state)
    with torch.no_grad():
        network(Batch(gather_graphs(test), Dropout())).logits.cpu()
    return best_loss
