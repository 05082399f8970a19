"""Brain-MGF+: several experts per modality, gated by their performance on held-out participants.

The paper's gate is trained on the training loss, so it favours the modality that overfits fastest.
Here the gate is computed from out-of-fold predictions on the outer training set.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from trainables.linear.edge_kernel import EdgeKernel
from trainables.linear.kernel_ridge import compute_predictions, encode_targets, fit_calibration
from trainables.models.controls import select_valid_rows
from trainables.models.experts import (
    Branch,
    Expert,
    assemble_graph_expert,
    create_graph_fits,
    fit_kernel_experts,
)
from trainables.nn.network import Batch, Output, SelfFitting
from trainables.preprocessing.adjustment import AdjustmentSpec
from trainables.preprocessing.edges import SHRINKAGE
from trainables.types import (
    BAND_POWER,
    FILTER_BANK,
    FITTED_FEATURE_KINDS,
    VECTOR,
    Data,
    Fit,
    Graphs,
    Result,
    Settings,
    Split,
    Weights,
)

# Evidence is the log-likelihood gain of out-of-fold scores over the prior, counting each participant
# once. It is noisy, so it is multiplied by this factor in the softmax that weights the experts.
INVERSE_TEMPERATURE = 0.5
# Graph networks are trained only if the RBF expert exceeds every linear expert by both margins: in
# evidence, so that the gain is reliable, and in the primary metric, so that it is relevant.
MIN_EVIDENCE_MARGIN, MIN_SCORE_MARGIN = 2.0, 0.02
# Prior weights in that softmax for EEG recordings. Selection among five noisy experts scored below
# the better control, so the mixture stays on the controls' features unless another leads clearly.
_EEG_PRIORS, _OTHER_EEG_PRIOR = {FILTER_BANK: 1.0, BAND_POWER: 0.5}, 0.05
_MIN_EVIDENCE = 0.01  # so that the gate is defined where no modality has any
_MIN_PARTICIPANTS = 3  # two remain when one is left out


@dataclass
class ExpertEnsemble:
    """One modality's experts, fitted on the rows of the outer training set that have the modality."""

    modality: str
    kernels: list[EdgeKernel]
    split: Split
    experts: list[Expert] = field(default_factory=list)

    @classmethod
    def create_for_modality(
        cls, modality: str, graphs: Graphs, split: Split, settings: Settings
    ) -> Self:
        outer_train = tuple(
            np.array(split.outer_train)[graphs.has_modality(split.outer_train)].tolist()
        )
        kinds = ["centred"] if graphs.shrinkage is None else list(SHRINKAGE)
        if graphs.vectors is not None:
            kinds = [VECTOR]
        elif graphs.band_covariances is not None:
            kinds += [FILTER_BANK, BAND_POWER]  # network inputs follow FITTED_FEATURE_KINDS' order
        adjustment_spec = AdjustmentSpec.create_from_settings(graphs, split, settings)
        return cls(
            modality,
            [EdgeKernel(graphs, kind, outer_train, adjustment_spec) for kind in kinds],
            split,
        )

    @property
    def participant_count(self) -> int:
        return len(np.unique(self.split.groups[self.kernels[0].outer_train]))

    @property
    def centred_targets(self) -> np.ndarray:
        """The encoded targets [outer_train, outputs], minus their mean."""
        targets = encode_targets(self.split.target, self.split.labels[self.kernels[0].outer_train])
        return targets - targets.mean(0)

    def compute_correlation(self, scores: np.ndarray) -> float:
        """Return the correlation of out-of-fold `scores` with the targets, clipped at 0."""
        rms_product = _compute_rms(scores) * _compute_rms(self.centred_targets)
        return float(np.clip((scores * self.centred_targets).mean() / rms_product, 0, 0.999))

    def compute_evidence(self, scores: np.ndarray) -> float:
        return (
            -self.participant_count / 2 * float(np.log1p(-(self.compute_correlation(scores) ** 2)))
        )

    def compute_posterior_evidence(self, expert: Expert) -> float:
        """Return the evidence for `expert`, with its prior weight on the same scale."""
        is_eeg = self.kernels[0].graphs.band_covariances is not None
        prior = _EEG_PRIORS.get(expert.kind, _OTHER_EEG_PRIOR) if is_eeg else 1.0
        return (
            self.compute_evidence(expert.out_of_fold) + float(np.log(prior)) / INVERSE_TEMPERATURE
        )

    def is_nonlinear(self) -> bool:
        target, y_true = self.split.target, self.split.labels[self.kernels[0].outer_train]
        *linear_scores, rbf_scores = (
            np.array(
                [
                    self.compute_posterior_evidence(e),
                    target.compute_score(y_true, compute_predictions(target, e.out_of_fold)),
                ]
            )
            for e in self.experts
        )
        return bool(
            (rbf_scores - np.max(linear_scores, 0) > [MIN_EVIDENCE_MARGIN, MIN_SCORE_MARGIN]).all()
        )

    def compute_mixture(self) -> "Mixture":
        """Weight the experts by a softmax of evidence, and scale the sum by its correlation with the targets."""
        out_of_fold, test = np.zeros((2, len(self.split.labels), self.split.target.output_count))
        if not self.experts:
            return Mixture(out_of_fold, test, _MIN_EVIDENCE, np.zeros(0), np.zeros(0))
        evidence = np.array([self.compute_posterior_evidence(expert) for expert in self.experts])
        expert_weights = np.exp(INVERSE_TEMPERATURE * (evidence - evidence.max()))
        expert_weights /= expert_weights.sum()
        gains = expert_weights / [_compute_rms(expert.out_of_fold) for expert in self.experts]
        mixed_scores = np.tensordot(gains, [expert.out_of_fold for expert in self.experts], 1)
        min_correlation = np.sqrt(2 * _MIN_EVIDENCE / self.participant_count)
        factor = max(self.compute_correlation(mixed_scores), min_correlation) / _compute_rms(
            mixed_scores
        )
        out_of_fold[self.kernels[0].outer_train] = factor * mixed_scores
        test[self.split.test] = np.tensordot(factor * gains, [e.test for e in self.experts], 1)
        return Mixture(
            out_of_fold,
            test,
            self.compute_evidence(mixed_scores) + _MIN_EVIDENCE,
            expert_weights,
            factor * gains,
        )

    def compute_branch_weights(self, gains: np.ndarray, settings: Settings) -> Weights:
        """Return the `Branch` weights, with each expert's scores multiplied by its entry of `gains`."""
        network_count = sum(len(expert.weights.get("gains", ())) for expert in self.experts)
        column_counts = [kernel.column_count for kernel in self.kernels]
        branch = Branch(self.kernels[0].graphs.node_count, settings, column_counts, network_count)
        weights = {name: tensor.numpy() for name, tensor in branch.state_dict().items()}
        for expert, gain in zip(self.experts, gains, strict=True):
            for name, array in expert.weights.items():
                weights[name] += gain * array
            for name in expert.fixed_weights.keys() & weights.keys():
                weights[name][...] = expert.fixed_weights[name]
        return weights


@dataclass
class Mixture:
    """A modality's scores [cohort rows, outputs], and the weights of its experts."""

    out_of_fold: np.ndarray
    test: np.ndarray
    evidence: float
    expert_weights: np.ndarray
    gains: np.ndarray


class BrainMGFPlus(SelfFitting):
    alpha: Tensor

    def __init__(self, branches: Sequence[Branch], output_count: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.bias = nn.Parameter(torch.zeros(output_count))
        self.register_buffer("alpha", torch.zeros(len(branches)))

    @classmethod
    def create_for_weights(
        cls, node_counts: dict[str, int], settings: Settings, weights: Weights
    ) -> Self:
        branches = [
            Branch(
                count,
                settings,
                [
                    weights[f"{k}.{m}"].shape[-1]
                    for k in FITTED_FEATURE_KINDS
                    if f"{k}.{m}" in weights
                ],
                network_count=len(weights[f"branches.{i}.gains"]),
            )
            for i, (m, count) in enumerate(node_counts.items())
        ]
        return cls(branches, settings["outputs"])

    def forward(self, batch: Batch) -> Output:
        pairs = zip(self.branches, batch.graphs.values(), strict=True)
        scores = torch.stack([branch(graph, batch) for branch, graph in pairs], 1)
        gate = self.alpha.expand(len(scores), -1)
        if batch.present is not None:
            gate = nn.functional.normalize(gate * batch.present, 1)
        logits = (gate[..., None] * scores).sum(1) + self.bias
        return Output(logits.squeeze(1), gate=gate if len(self.branches) > 1 else None)

    @classmethod
    def fit(cls, data: Data, fit: Fit, device: torch.device) -> Result:
        ensembles = [
            ExpertEnsemble.create_for_modality(modality, data[modality], fit.split, fit.settings)
            for modality in fit.modalities
        ]
        branches, graph_requests = fit.settings["branches"], []
        for ensemble in (e for e in ensembles if e.participant_count >= _MIN_PARTICIPANTS):
            is_graph = ensemble.kernels[0].kind != VECTOR
            if branches != "graph" or not is_graph:
                ensemble.experts = fit_kernel_experts(ensemble.kernels, fit.split)
            if is_graph and (
                branches == "graph" or (branches == "both" and ensemble.is_nonlinear())
            ):
                graph_requests.append(
                    (ensemble, create_graph_fits(ensemble.kernels[0], ensemble.modality, fit))
                )
        if graph_requests and fit.subfit_results is None:
            return Result(
                "waiting", subfits=[subfit for _, fits in graph_requests for subfit in fits]
            )
        for subfit_result in fit.subfit_results or ():
            if subfit_result.status != "finished":
                error = f"in a graph expert, {subfit_result.error}"
                return Result(subfit_result.status, error=error)

        subfit_results = iter(fit.subfit_results or ())
        for ensemble, fits in graph_requests:
            completed = [(subfit, next(subfit_results)) for subfit in fits]
            ensemble.experts.append(
                assemble_graph_expert(ensemble.kernels[0], fit.split, completed)
            )
        result = _fuse_modalities(data, fit, ensembles)
        for _, fits in graph_requests:  # the graph experts may also adjust the adjacency
            result.weights |= fits[0].preprocessor_state or {}
        subfit_modalities = [ensemble.modality for ensemble, fits in graph_requests for _ in fits]
        for number, (modality, subfit_result) in enumerate(
            zip(subfit_modalities, fit.subfit_results or (), strict=True), 1
        ):
            name = re.sub("[^A-Za-z0-9]", "_", f"{modality} expert {number}")  # a valid MLflow key
            result.curves[f"{name}.train_loss"] = subfit_result.curves["train_loss"]
        return result


def _fuse_modalities(data: Data, fit: Fit, ensembles: Sequence[ExpertEnsemble]) -> Result:
    """Weight each modality in proportion to its evidence, since modalities are complementary."""
    split, target, outer_train = fit.split, fit.split.target, list(fit.split.outer_train)
    mixtures = [ensemble.compute_mixture() for ensemble in ensembles]
    alpha = np.array([mixture.evidence for mixture in mixtures])
    alpha /= alpha.sum()
    gate = alpha[:, None] * [data[m].has_modality(range(len(split.labels))) for m in fit.modalities]
    gate /= gate.sum(0).clip(1e-12)
    out_of_fold = (gate[..., None] * [mixture.out_of_fold for mixture in mixtures]).sum(0)[
        outer_train
    ]
    test = (gate[..., None] * [mixture.test for mixture in mixtures]).sum(0)[split.test]
    slopes, biases = fit_calibration(
        target, out_of_fold[None], encode_targets(target, split.labels[outer_train])[None]
    )
    slope, bias = slopes.item(), biases[0, 0]

    weights = Weights(alpha=alpha.astype(np.float32), bias=bias.astype(np.float32))
    weight_by_kind = dict.fromkeys(
        [
            *(kernel.kind for ensemble in ensembles for kernel in ensemble.kernels),
            "curved",
            "graph",
        ],
        0.0,
    )
    for i, (ensemble, mixture) in enumerate(zip(ensembles, mixtures, strict=True)):
        branch = ensemble.compute_branch_weights(slope * mixture.gains, fit.network_settings)
        weights |= {f"branches.{i}.{name}": array for name, array in branch.items()}
        for kernel in ensemble.kernels:
            weights |= kernel.preprocessor.get_state(ensemble.modality)
        for expert, weight in zip(ensemble.experts, mixture.expert_weights, strict=True):
            weight_by_kind[expert.kind] += float(alpha[i] * weight)
    gates = dict(zip(fit.modalities, gate[:, split.test].tolist(), strict=True))
    return Result(
        valid=compute_predictions(
            target, select_valid_rows(split, slope * out_of_fold + bias)
        ).tolist(),
        test=compute_predictions(target, slope * test + bias).tolist(),
        gates=gates if len(gates) > 1 else {},
        fitted_parameters={f"share_{kind}": weight for kind, weight in weight_by_kind.items()},
        weights=weights,
    )


def _compute_rms(scores: np.ndarray) -> float:
    """Return the root mean square, or infinity if it is 0, so that dividing by it gives 0."""
    return float(np.sqrt(np.square(scores).mean())) or np.inf
