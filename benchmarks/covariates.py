"""Check on simulated cohorts that covariate adjustment removes artefacts and preserves effects.

Each cohort has 120 participants at four sites, and series of 16 nodes. Artefacts and effects are
latent sources shared by nodes, so they change the correlations nonlinearly, as real ones do.
"""

import argparse
import multiprocessing
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from common import print_row
from threadpoolctl import threadpool_limits

from brainmgf.config.models import find_model
from brainmgf.config.schema import Validation
from brainmgf.data.graphs.connectivity import compute_correlations
from brainmgf.planning.splits import Splitter
from brainmgf.stats.estimates import ALPHA, Estimate, compare_with_chance
from brainmgf.stats.jackknife import FoldPredictions, GroundTruth, Scores
from trainables.targets import BinaryTarget
from trainables.training.batch_runner import run_batch
from trainables.types import Covariates, Fit, Graphs

PARTICIPANT_COUNT, NODE_COUNT, SAMPLE_COUNT = 120, 16, 120
MODELS = {
    "linear": ("linear", {}),
    "ridge": ("ridge", {}),
    "brain_mgf": ("mgf", {"hidden": 16, "depth": 1, "epochs": 15, "batch_size": 40, "lr": 0.02}),
}
ADJUSTMENTS = {
    "none": {"adjust": "none"},
    "regress": {"adjust": "regress"},
    "combat": {"adjust": "combat"},
    "controls": {"adjust": "regress", "adjust_on": "control"},
}


class Scenario(NamedTuple):
    site: float = 0  # loading of each site's latent source
    motion: float = 0  # loading of the motion source; patients have more motion
    effect: float = 0  # loading of the source that only patients have
    is_imbalanced: bool = False  # the sites have 20, 40, 60 and 80% patients, not 50% each


SCENARIOS = {
    "site": Scenario(site=0.5, is_imbalanced=True),
    "motion": Scenario(motion=0.5),
    "effect": Scenario(effect=0.22),
    "effect+site": Scenario(effect=0.22, site=0.5),
    "effect+uneven": Scenario(effect=0.22, site=0.5, is_imbalanced=True),
}


def simulate_cohort(scenario: Scenario, seed: int) -> tuple[Graphs, np.ndarray]:
    """Return graphs and labels. `seed` gives the same noise and sources in every scenario."""
    rng, participant_ids = np.random.default_rng(seed), np.arange(PARTICIPANT_COUNT)
    site = participant_ids % 4
    positive_fractions = np.array([0.2, 0.4, 0.6, 0.8])[site] if scenario.is_imbalanced else 0.5
    labels = (participant_ids // 4 < np.round(positive_fractions * PARTICIPANT_COUNT / 4)).astype(
        int
    )
    motion_shift = labels if scenario.motion else 0
    motion = np.exp(0.4 * (rng.normal(size=PARTICIPANT_COUNT) + motion_shift - 1))
    loadings = [
        scenario.site * rng.normal(size=(4, NODE_COUNT))[site],
        scenario.motion * np.sqrt(motion)[:, None] * rng.uniform(0, 1, NODE_COUNT),
        scenario.effect * labels[:, None] * (np.arange(NODE_COUNT) < 6),
    ]
    series = rng.normal(size=(PARTICIPANT_COUNT, SAMPLE_COUNT, NODE_COUNT))
    for loading in loadings:
        series += rng.normal(size=(PARTICIPANT_COUNT, SAMPLE_COUNT, 1)) * loading[:, None]
    covariates = Covariates(
        np.c_[site, motion], (True, False), participant_ids, ("control", "patient")
    )
    arrays = map(np.array, zip(*map(compute_correlations, series), strict=True))
    return Graphs(*arrays, covariates=covariates), labels


def estimate_auc(scenario: str, model: str, adjustment: str, seed: int) -> Estimate:
    """Return the AUC over five folds, using brainmgf's splits, models and significance test."""
    graphs, labels = simulate_cohort(SCENARIOS[scenario], seed)
    ground_truth = GroundTruth(BinaryTarget(), labels, np.arange(PARTICIPANT_COUNT))
    model_name, model_settings = MODELS[model]
    table = pd.DataFrame(
        {"participant": ground_truth.participant_ids, "label": labels, "task": "all"}
    ).astype(str)
    folds = Splitter(table, Validation(seed=seed), ground_truth.target).make_folds("all", labels)
    model_spec = find_model(model_name)
    settings = model_spec.defaults | model_settings | ADJUSTMENTS[adjustment]
    fits = [Fit("", model_spec.code, ("x",), fold.inner[0], settings, seed) for fold in folds]
    predictions = [
        FoldPredictions.from_predictions(
            ground_truth,
            0,
            np.array(fit.split.outer_train),
            (fit.split.test, np.array(result.test)),
        )
        for fit, result in run_batch({"x": graphs}, fits, torch.device("cpu"), vectorised=True)
    ]
    return compare_with_chance(Scores(ground_truth, predictions))


def compute_rates(estimates: list[Estimate]) -> tuple[float, float, float]:
    """Return the mean AUC, and the fractions of cohorts significantly above and below chance."""
    aucs, _, _, p_values = np.transpose(estimates)
    return aucs.mean(), *(
        np.mean((p_values < ALPHA) & direction_mask) for direction_mask in (aucs > 0.5, aucs < 0.5)
    )


def _limit_threads() -> None:
    threadpool_limits(1)
    torch.set_num_threads(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in {"worlds": SCENARIOS, "models": MODELS, "adjust": ADJUSTMENTS}.items():
        parser.add_argument(f"--{option}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--cohorts", type=int, default=100)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    print_row("scenario", "model", "adjust", "cohorts", "AUC", "above chance", "below chance")
    with multiprocessing.Pool(args.workers, _limit_threads) as pool:
        for row in ((w, m, a) for w in args.worlds for m in args.models for a in args.adjust):
            auc, *fractions = compute_rates(
                pool.starmap(estimate_auc, [(*row, n) for n in range(args.cohorts)])
            )
            print_row(
                *row, args.cohorts, f"{auc:.3f}", *(f"{fraction:.0%}" for fraction in fractions)
            )
