"""The experts of brain_mgf_plus for one modality, and the network that combines them.

An expert's score is linear in its `weights`, so a mixture of experts is stored as their sum.
These are edge weights and network parameters: no recording is stored.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.linear.edge_kernel import EdgeKernel
from trainables.linear.kernel_ridge import KernelRidge, encode_targets
from trainables.linear.logistic import assign_cross_fit_folds
from trainables.models.mgf import BrainMGF
from trainables.nn.network import Batch, Graph, Output
from trainables.preprocessing.preprocessor import Preprocessor
from trainables.types import TARGET_SCALING_KEY, Fit, Result, Settings, Split, Weights

COMPONENT_COUNT, FOURIER_FEATURE_COUNT = 4, 256
_GRAPH_EXPERT_SETTINGS = {
    "conv": "sage",
    "readout": "flatten",
    "identity_projection": False,
    "activation": "leaky_relu",
    "edges": "partial",
}


@dataclass
class Expert:
    """Holds centred scores [recordings, outputs] for the outer training set and the test set."""

    kind: str
    out_of_fold: np.ndarray
    test: np.ndarray
    weights: Weights  # `Branch` parameters that the scores are linear in
    fixed_weights: Weights = field(default_factory=dict)  # its other `Branch` parameters


class GraphExpert(BrainMGF):
    """A GraphSAGE network with a flattening readout, on features scaled to unit variance."""

    scale: Tensor

    def __init__(self, node_counts: dict[str, int], settings: Settings) -> None:
        super().__init__(node_counts, {**settings, **_GRAPH_EXPERT_SETTINGS})
        self.register_buffer("scale", torch.tensor(float(settings.get("feature_scale", 1))))

    def forward(self, batch: Batch) -> Output:
        return self.forward_at_scale(batch, self.scale)

    def forward_at_scale(self, batch: Batch, scale: Tensor) -> Output:
        graphs = {m: Graph(graph.x * scale, graph.adj) for m, graph in batch.graphs.items()}
        return super().forward(batch._replace(graphs=graphs))


class Branch(nn.Module):
    """One modality's mixture of experts. Its input is the concatenated features of its kernels."""

    def __init__(
        self, node_count: int, settings: Settings, column_counts: Sequence[int], network_count: int
    ) -> None:
        super().__init__()
        output_count = settings["outputs"]
        self.lines = nn.ParameterList(
            torch.zeros(output_count, node_count, n) for n in column_counts
        )
        self.components = nn.Parameter(torch.zeros(COMPONENT_COUNT, node_count, column_counts[0]))
        self.frequencies = nn.Parameter(torch.zeros(COMPONENT_COUNT, FOURIER_FEATURE_COUNT))
        self.amplitudes = nn.Parameter(torch.zeros(2 * FOURIER_FEATURE_COUNT, output_count))
        self.experts = nn.ModuleList(
            GraphExpert({"": node_count}, settings) for _ in range(network_count)
        )
        self.gains = nn.Parameter(torch.zeros(network_count))
        self.bias = nn.Parameter(torch.zeros(output_count))

    def forward(self, graph: Graph, batch: Batch) -> Tensor:
        """Return scores [batch, outputs]."""
        feature_blocks = graph.x.split(
            [linear_weights.shape[-1] for linear_weights in self.lines], 2
        )
        phases = (
            F.linear(feature_blocks[0].flatten(1), self.components.flatten(1)) @ self.frequencies
        )
        scores = torch.cat([phases.cos(), phases.sin()], 1) @ self.amplitudes + self.bias
        for x, linear_weights in zip(feature_blocks, self.lines, strict=True):
            scores = scores + F.linear(x.flatten(1), linear_weights.flatten(1))
        expert_batch = Batch({"": Graph(feature_blocks[0], graph.adj)}, batch.drop)
        for gain, expert in zip(self.gains, self.experts, strict=True):
            logits = expert(expert_batch).logits
            scores = scores + gain * (
                _centre_logits(logits) if logits.dim() > 1 else logits[:, None]
            )
        return scores


def fit_kernel_experts(kernels: Sequence[EdgeKernel], split: Split) -> list[Expert]:
    """Fit a ridge expert on each of `kernels`, and an RBF expert on the first."""
    outer_train = kernels[0].outer_train
    targets = encode_targets(split.target, split.labels[outer_train])[None]
    participant_ids = split.groups[outer_train]
    experts, rbf_experts = [], []
    for index, kernel in enumerate(kernels):
        train_matrix = kernel.compute_matrix(outer_train)
        test_matrix = kernel.compute_matrix(split.test)
        ridge = KernelRidge(train_matrix, participant_ids, kernel.covariate_design)
        solution = ridge.solve_targets(targets)
        weights = {f"lines.{index}": kernel.compute_primal_weights(solution.dual[0])}
        experts.append(
            Expert(
                kernel.kind, solution.held_out_scores[0], test_matrix @ solution.dual[0], weights
            )
        )
        if index == 0:
            directions = _compute_principal_directions(ridge)
            del ridge
            rbf_experts.append(
                _fit_rbf_expert(
                    kernel, train_matrix, test_matrix, directions, targets, participant_ids
                )
            )
    return experts + rbf_experts


def _compute_principal_directions(ridge: KernelRidge) -> np.ndarray:
    """Return dual weights [outer_train, components] of the principal components, of total variance 1."""
    directions = np.zeros((len(ridge.eigenvectors), COMPONENT_COUNT))
    count = min(COMPONENT_COUNT, int((ridge.eigenvalues > 1e-9).sum()))
    values, vectors = ridge.eigenvalues[::-1][:count], ridge.eigenvectors[:, ::-1][:, :count]
    signs = np.where((vectors**3).sum(0) < 0, -1, 1)  # LAPACK's signs are arbitrary
    directions[:, :count] = signs * vectors / np.sqrt(values * values.sum() / len(vectors))
    return directions


def _fit_rbf_expert(
    kernel: EdgeKernel,
    train_matrix: np.ndarray,
    test_matrix: np.ndarray,
    directions: np.ndarray,
    targets: np.ndarray,
    participant_ids: np.ndarray,
) -> Expert:
    """Fit ridge on the mean of `kernel` and an RBF kernel on its leading principal components.

    The RBF kernel uses random Fourier features (Rahimi and Recht 2007), since the exact kernel would
    have to store the training recordings.
    """
    frequencies = np.random.RandomState(0).normal(size=(COMPONENT_COUNT, FOURIER_FEATURE_COUNT))
    phases = (products @ directions @ frequencies for products in (train_matrix, test_matrix))
    fourier_features, test_fourier_features = (
        np.c_[np.cos(phase), np.sin(phase)] for phase in phases
    )
    mean, std = fourier_features.mean(0), np.sqrt(fourier_features.var(0).sum()) or 1
    fourier_features = (fourier_features - mean) / std
    solution = KernelRidge(
        (train_matrix + fourier_features @ fourier_features.T) / 2,
        participant_ids,
        kernel.covariate_design,
    ).solve_targets(targets)
    dual = solution.dual[0] / 2
    amplitudes = fourier_features.T @ dual / std
    return Expert(
        "curved",
        solution.held_out_scores[0],
        test_matrix @ dual + (test_fourier_features - mean) @ amplitudes,
        {
            "lines.0": kernel.compute_primal_weights(dual),
            "amplitudes": amplitudes,
            "bias": -mean @ amplitudes,
        },
        {"components": kernel.compute_primal_weights(directions), "frequencies": frequencies},
    )


def create_graph_fits(kernel: EdgeKernel, modality: str, fit: Fit) -> list[Fit]:
    """Return one network fit per cross-fitting fold, with that fold among its test rows.

    Early stopping on that fold would inflate its evidence, and holding out further participants costs
    more than early stopping gains. So the validation rows are a subset of the training rows.
    """
    split, outer_train = fit.split, kernel.outer_train
    fold_indices = assign_cross_fit_folds(split, outer_train, fit.seed)
    test = split.test[kernel.graphs.has_modality(split.test)]
    feature_std = np.sqrt(kernel.variance / (kernel.graphs.node_count**2 / 2)) or 1
    settings = {k: v for k, v in fit.settings.items() if k not in ("branches", "prune_at")}
    settings |= _GRAPH_EXPERT_SETTINGS | {
        "features": kernel.kind,
        "feature_scale": float(np.float32(1 / feature_std)),
    }
    edge_preprocessor = Preprocessor.fit(kernel.graphs, split, settings | {"features": "identity"})
    preprocessor_state = kernel.preprocessor.get_state(modality) | edge_preprocessor.get_state(
        modality
    )
    fits = []
    for fold in np.unique(fold_indices).tolist():
        train_rows, seed = outer_train[fold_indices != fold], fit.seed + fold
        rows = train_rows, train_rows[::3], np.r_[outer_train[fold_indices == fold], test]
        fold_split = replace(split, train=rows[0], valid=rows[1], test=rows[2])
        content = [fit.id, modality, settings, seed, [r.tolist() for r in (*rows, split.labels)]]
        fit_id = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
        code = f"{__name__}:{GraphExpert.__name__}"
        fits.append(
            Fit(
                fit_id,
                code,
                (modality,),
                fold_split,
                settings,
                seed,
                preprocessor_state=preprocessor_state,
            )
        )
    return fits


def assemble_graph_expert(
    kernel: EdgeKernel, split: Split, subfit_results: Sequence[tuple[Fit, Result]]
) -> Expert:
    """Return the expert that averages the trained networks of `create_graph_fits`."""
    target = split.target
    out_of_fold, test = np.zeros((2, len(split.labels), target.output_count))
    gains, bias, fixed_weights = [], np.zeros(target.output_count), Weights()
    for index, (fit, result) in enumerate(subfit_results):
        rows, logits = fit.split.test, result.logits["test"].astype(float)
        scores = _centre_logits(logits) if logits.ndim > 1 else logits[:, None]
        is_held_out = np.isin(rows, kernel.outer_train)
        out_of_fold[rows[is_held_out]] = scores[is_held_out]
        test[rows[~is_held_out]] += scores[~is_held_out] / len(subfit_results)
        target_mean, target_std = result.weights.get(TARGET_SCALING_KEY, (0, 1))
        gains.append(target_std / len(subfit_results))
        bias += target_mean / len(subfit_results)
        fixed_weights |= {
            f"experts.{index}.{name}": array for name, array in result.weights.items()
        }
    mean = out_of_fold[kernel.outer_train].mean(0)
    weights = {"gains": np.array(gains), "bias": bias - mean}
    return Expert(
        "graph",
        out_of_fold[kernel.outer_train] - mean,
        test[split.test] - mean,
        weights,
        fixed_weights,
    )


def _centre_logits[Array: (np.ndarray, Tensor)](logits: Array) -> Array:
    """Subtract each row's mean, since multiclass logits are invariant to a shift."""
    return logits - logits.mean(1)[:, None]
