"""Measure the coverage of intervals and the error rates of tests, on simulated cohorts.

Splits, scores, intervals and tests are brainmgf's. The default learner is ridge regression on 30
features of the outer training set; `network` trains a small brain_mgf with brainmgf's trainer.
`verdicts` runs the cohorts of confounded_cohorts.py through brainmgf's `ridge` and verdict code.
"""

import argparse
import itertools
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from common import print_row
from confounded_cohorts import SIMULATORS, SimulatedCohort, simulate_cohort
from threadpoolctl import threadpool_limits

from brainmgf.analysis.verdicts import Finding, PermutationTest, Verdict, assign_verdict
from brainmgf.config.models import find_model
from brainmgf.config.schema import Validation
from brainmgf.data.table.column_types import infer_column
from brainmgf.planning.batched_permutations import PermutationScorer
from brainmgf.planning.confound_columns import build_column
from brainmgf.planning.splits import Fold, Splitter
from brainmgf.stats.columns import Column
from brainmgf.stats.estimates import (
    ALPHA,
    adjust_holm,
    compare_with_chance,
    compute_permutation_p,
    estimate_difference,
)
from brainmgf.stats.jackknife import FoldPredictions, GroundTruth, Scores
from trainables.models.ridge import predict_labellings
from trainables.targets import create_target
from trainables.types import Covariates, Fit, Graphs

FEATURE_COUNT, SITE_COUNT, NODE_COUNT = 30, 4, 8
DESIGN_COUNT = 10  # draws of sites and folds that a setting's cohorts share, unlike features
SMALL_MODEL_SETTINGS = {
    "mgf": {"hidden": 8, "depth": 1, "epochs": 10, "batch_size": 64, "lr": 0.01},
    "plus": {"branches": "linear"},
}
SCHEMES = {
    "1 repeat": {},
    "5 repeats": {"repeats": 5},
    "leave one out": {"folds": "leave_one_out"},
    "held-out sites": {"folds": "leave_one_out", "group_by": "site"},
}


@dataclass(frozen=True)
class Setting:
    """A simulated study. Its repr seeds `Cohort`, so renaming a field changes every result."""

    people: int
    paired: bool  # whether each participant has every label
    scheme: str
    labels: int = 2  # 0 for regression
    features: int = FEATURE_COUNT
    effect: float = 0
    model: str = ""  # a brainmgf model, instead of the default learner


POWER_SETTINGS = [
    Setting(60, True, "1 repeat", effect=0.305),
    Setting(60, False, "1 repeat", effect=0.4),
]


PERMUTATION_SETTINGS = [
    Setting(20, False, "1 repeat"),
    Setting(20, False, "5 repeats"),
    Setting(60, False, "1 repeat"),
    Setting(20, True, "1 repeat"),
]


@lru_cache(DESIGN_COUNT)
def build_design(setting: Setting, seed: int) -> tuple[GroundTruth, Splitter, list[Fold]]:
    rng, target = np.random.default_rng(seed), create_target(setting.labels)
    recordings_per_participant = max(2, setting.labels) if setting.paired else 1
    participant_ids = np.repeat(np.arange(setting.people), recordings_per_participant)
    rows = np.arange(len(participant_ids))
    values = rows % setting.labels if setting.labels else rng.normal(size=len(rows))
    sites = rng.permutation(setting.people)[participant_ids] % SITE_COUNT
    table = pd.DataFrame({"participant": participant_ids, "label": values, "site": sites}).astype(
        str
    )
    validation = Validation(seed=seed, **SCHEMES[setting.scheme])
    splitter = Splitter(table.assign(task="all"), validation, target)
    return (
        GroundTruth(target, values, participant_ids),
        splitter,
        splitter.make_folds("all", values),
    )


class Cohort:
    def __init__(self, setting: Setting, seed: int) -> None:
        self.setting, self.rng = setting, np.random.default_rng([seed, *map(ord, repr(setting))])
        self.ground_truth, self.splitter, self.folds = build_design(setting, seed % DESIGN_COUNT)

    def sample_noise(self, *shape: int) -> np.ndarray:
        """Return noise with equal variance between and within participants."""
        participant_ids = self.ground_truth.participant_ids
        participant_noise = self.rng.normal(size=(self.setting.people, *shape))[participant_ids]
        return participant_noise + self.rng.normal(size=(len(participant_ids), *shape))

    def sample_graphs(self) -> Graphs:
        matrices = np.array(
            [np.corrcoef(series) for series in self.sample_noise(NODE_COUNT, 40)], "f4"
        )
        return Graphs(matrices, matrices)

    def sample_scores(self, effect: float = 0) -> Scores:
        """Return the cross-validated scores of a newly sampled modality."""
        predict_fold = (
            self._create_model_predictor()
            if self.setting.model
            else self._create_ridge_predictor(effect)
        )
        return Scores(self.ground_truth, [predict_fold(fold) for fold in self.folds])

    def _create_ridge_predictor(self, effect: float) -> Callable[[Fold], FoldPredictions]:
        ground_truth, target = self.ground_truth, self.ground_truth.target
        features = self.sample_noise(self.setting.features) + effect * ground_truth.values[:, None]

        def predict_fold(fold: Fold) -> FoldPredictions:
            split = fold.inner[0]
            outer_train = np.concatenate([split.train, split.valid])
            x = features - features[outer_train].mean(0)
            y = target.encode_values(ground_truth.values[outer_train])
            gram = x[outer_train].T @ x[outer_train] + 100 * np.eye(x.shape[1])
            weights = np.linalg.solve(gram, x[outer_train].T @ y)
            logits = target.convert_to_logits(y.mean(0)) + x[split.test] @ weights
            return FoldPredictions.from_predictions(
                ground_truth,
                fold.repeat,
                outer_train,
                (split.test, target.convert_to_predictions(logits)),
            )

        return predict_fold

    def _create_model_predictor(self) -> Callable[[Fold], FoldPredictions]:
        import torch

        from trainables.training.batch_runner import run_batch

        torch.set_num_threads(1)
        data = {"x": self.sample_graphs()}
        model = find_model(self.setting.model)
        model_settings = SMALL_MODEL_SETTINGS[self.setting.model]
        fits = {
            fold: Fit(
                str(seed), model.code, ("x",), fold.inner[0], model.defaults | model_settings, seed
            )
            for fold in self.folds
            for seed in [int(self.rng.integers(2**28))]
        }
        results = dict(run_batch(data, list(fits.values()), torch.device("cpu"), vectorised=True))

        def predict_fold(fold: Fold) -> FoldPredictions:
            split, result = fold.inner[0], results[fits[fold]]
            test, valid = (split.test, np.array(result.test)), (split.valid, np.array(result.valid))
            outer_train = np.array(split.outer_train)
            return FoldPredictions.from_predictions(
                self.ground_truth, fold.repeat, outer_train, test, [valid], model.whole_side
            )

        return predict_fold


def evaluate_null_cohort(setting: Setting, seed: int) -> list[float]:
    """Return the score and four flags: above chance, rejected, covered, equal models differ."""
    cohort = Cohort(setting, seed)
    target, scores = cohort.ground_truth.target, cohort.sample_scores()
    estimate, models_differ = compare_with_chance(scores), np.nan
    if not setting.model:
        jackknives = (
            draw.compute_jackknife(target.primary_metric)
            for draw in (scores, cohort.sample_scores())
        )
        models_differ = estimate_difference(*jackknives, target.primary_metric).p < ALPHA
    is_rejected = estimate.p < ALPHA
    is_covered = estimate.low <= target.chance_level <= estimate.high
    return [
        estimate.value,
        is_rejected and estimate.value > target.chance_level,
        is_rejected,
        is_covered,
        models_differ,
    ]


def evaluate_effect_cohort(setting: Setting, seed: int) -> list[float]:
    """Return the score, its interval, and its Holm significance beside seven null variants."""
    cohort = Cohort(setting, seed)
    estimates = [
        compare_with_chance(cohort.sample_scores(effect)) for effect in [setting.effect, *[0] * 7]
    ]
    return [
        *estimates[0][:3],
        adjust_holm(np.array([estimate.p for estimate in estimates]))[0] < ALPHA,
    ]


def evaluate_permutation_test(setting: Setting, seed: int) -> list[float]:
    """Return the score of `ridge` on noise, and whether it is significant in 39 permutations."""
    cohort = Cohort(setting, seed)
    ground_truth, splitter = cohort.ground_truth, cohort.splitter
    data, predictions = {"x": cohort.sample_graphs()}, []
    for fold in cohort.folds:
        split = fold.inner[0]
        test = split.test, predict_labellings(data, ["x"], split, ground_truth.values[None])[0]
        predictions.append(
            FoldPredictions.from_predictions(
                ground_truth, fold.repeat, np.array(split.outer_train), test
            )
        )
    score = Scores(ground_truth, predictions).compute_mean(ground_truth.target.primary_metric)
    scorer = PermutationScorer(
        find_model("ridge").permutes, ("x",), cohort.folds, splitter, ground_truth, 39
    )
    return [score, compute_permutation_p(score, np.array(scorer(data))) <= ALPHA]


def judge_cohort(kind: str, seed: int, effect_size: float = 0) -> Finding:
    """Split a simulated cohort, fit its model and return the verdict."""
    import torch

    from trainables.training.batch_runner import run_batch

    cohort = simulate_cohort(kind, seed, effect_size)
    target = create_target(cohort.label_count)
    validation = Validation(seed=seed, **cohort.validation)
    table, families = cohort.build_table(), cohort.families
    splitter = Splitter(table, validation, target, families=families)
    ground_truth = GroundTruth(target, cohort.y_true, splitter.participant_ids, families=families)
    folds, model = splitter.make_folds("all", ground_truth.values), find_model(cohort.model)

    matrices = cohort.build_matrices()
    data = {"x": Graphs(matrices, matrices, covariates=build_covariates(cohort, ground_truth))}
    settings = model.defaults | cohort.settings
    fits = [Fit("", model.code, ("x",), fold.inner[0], settings, seed) for fold in folds]
    results, predictions = dict(run_batch(data, fits, torch.device("cpu"))), []
    for fold, fit in zip(folds, fits, strict=True):
        split, result = fit.split, results[fit]
        test, valid = (split.test, np.array(result.test)), (split.valid, np.array(result.valid))
        predictions.append(
            FoldPredictions.from_predictions(
                ground_truth, fold.repeat, np.array(split.outer_train), test, [valid], True
            )
        )
    scores = Scores(ground_truth, predictions)
    finding = Finding.from_scores(scores)
    if count := validation.permutations:
        null_scores = np.array(
            PermutationScorer(model.permutes, ("x",), folds, splitter, ground_truth, count)(data)
        )
        p = compute_permutation_p(finding.estimate.value, null_scores)
        finding.permutation_test = PermutationTest(
            finding.estimate.value, null_scores, count, 0, p, p
        )
    assign_verdict(finding, scores, build_columns(cohort, table))
    return finding


def build_columns(cohort: SimulatedCohort, table: pd.DataFrame) -> list[Column]:
    """Build the confound columns. Floats skip type inference, which would take most of the time."""
    return [
        Column.from_numbers(name, values)
        if np.asarray(values).dtype.kind == "f"
        else build_column(infer_column(name, table[name], table["participant"]), table[name])
        for name, values in cohort.columns.items()
    ]


def build_covariates(cohort: SimulatedCohort, ground_truth: GroundTruth) -> Covariates | None:
    if not cohort.covariates:
        return None
    columns = [np.asarray(cohort.columns[name]) for name in cohort.covariates]
    is_categorical = tuple(column.dtype.kind == "U" for column in columns)
    values = [pd.factorize(column)[0] if column.dtype.kind == "U" else column for column in columns]
    return Covariates(np.column_stack(values) * 1.0, is_categorical, ground_truth.units, ("0", "1"))


def summarise_findings(findings: list[Finding]) -> list[str]:
    """Return the mean score, and the percentages of the verdicts above, confounded and below."""
    verdicts = np.array([finding.verdict for finding in findings])
    rates = (
        np.mean(verdicts == verdict)
        for verdict in (Verdict.ABOVE, Verdict.CONFOUNDED, Verdict.BELOW)
    )
    mean_score = np.mean([finding.estimate.value for finding in findings])
    return [f"{mean_score:z.2f}", *(f"{rate:.1%}" for rate in rates)]


def get_null_settings(part: str) -> list[Setting]:
    designs = [(is_paired, scheme) for is_paired in (False, True) for scheme in SCHEMES]
    return {
        "ridge": [
            Setting(participant_count, *design)
            for participant_count in (20, 60, 200)
            for design in designs
        ],
        "one-feature": [Setting(60, False, "5 repeats", features=1)],
        "targets": [
            Setting(participant_count, is_paired, scheme, label_count)
            for label_count in (0, 3)
            for participant_count, is_paired, scheme in [
                (20, False, "5 repeats"),
                (20, True, "leave one out"),
                (60, False, "1 repeat"),
                (60, False, "leave one out"),
                (60, True, "5 repeats"),
                (200, False, "held-out sites"),
            ]
        ],
        "network": [
            Setting(*case, model="mgf")
            for case in [
                (20, False, "leave one out"),
                (60, False, "1 repeat"),
                (20, True, "5 repeats"),
            ]
        ],
        "plus": [Setting(40, False, "5 repeats", model="plus")],
    }[part]


def describe_setting(setting: Setting) -> list[object]:
    target = f"{setting.labels} labels" if setting.labels else "regression"
    return [target, setting.people, "within" if setting.paired else "between", setting.scheme]


if __name__ == "__main__":
    parts = ["ridge", "one-feature", "targets", "network", "plus", "power", "permutations"]
    parts += ["verdicts"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--cohorts", type=int, default=1000, help="fewer for brainmgf's models")
    parser.add_argument("--kinds", nargs="+", choices=SIMULATORS, default=list(SIMULATORS))
    parser.add_argument("--effect-sizes", nargs="+", type=float, default=[0, 1], help="of verdicts")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    headers = ["target", "participants", "varies", "folds", "cohorts", "score"]
    with multiprocessing.Pool(args.workers, threadpool_limits, [1]) as pool:
        for part in args.parts:
            print(f"\n{part}")
            divisors = {"network": 5, "plus": 5, "permutations": 2, "verdicts": 5}
            count = args.cohorts // divisors.get(part, 1)
            if part == "verdicts":
                print_row(
                    "kind", "effect", "cohorts", "score", "above chance", "confounded", "below"
                )
                for size, kind in itertools.product(args.effect_sizes, args.kinds):
                    results = pool.starmap(
                        judge_cohort, [(kind, seed, size) for seed in range(count)]
                    )
                    print_row(kind, size, count, *summarise_findings(results))
                continue
            if part == "power":
                print_row(*headers, "interval covers", "detected")
                for setting in POWER_SETTINGS:
                    results = pool.starmap(
                        evaluate_effect_cohort, [(setting, seed) for seed in range(count)]
                    )
                    score, low, high, detected = np.transpose(results)
                    covered = (low <= score.mean()) & (score.mean() <= high)
                    rates = (f"{flags.mean():.1%}" for flags in (covered, detected))
                    print_row(*describe_setting(setting), count, f"{score.mean():.3f}", *rates)
                continue
            if part == "permutations":
                print_row(*headers, "above chance")
                for setting in PERMUTATION_SETTINGS:
                    results = pool.starmap(
                        evaluate_permutation_test, [(setting, seed) for seed in range(count)]
                    )
                    score, above = np.mean(results, 0)
                    print_row(*describe_setting(setting), count, f"{score:.3f}", f"{above:.1%}")
                continue
            print_row(
                *headers, "above chance", "rejected", "interval covers", "equal models differ"
            )
            for setting in get_null_settings(part):
                results = pool.starmap(
                    evaluate_null_cohort, [(setting, seed) for seed in range(count)]
                )
                score, *rates = np.mean(results, 0)
                rate_cells = ("" if np.isnan(rate) else f"{rate:.1%}" for rate in rates)
                print_row(*describe_setting(setting), count, f"{score:.3f}", *rate_cells)
