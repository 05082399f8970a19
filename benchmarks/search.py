"""Test scores of candidate selection rules: search.py DATA OUT METHOD COHORT:VARIANT:SEED...

Each outer fold trains 20 candidates of the `wide` space on five inner folds, and OUT caches their
predictions. Every rule then chooses among the same fits. Fewer inner folds are subsets of the five,
which is fair only with the method `random`: TPE was guided by all of them.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import EXAMPLES_DIRECTORY, print_row

from brainmgf.config.loader import load_study
from brainmgf.planning.outcome import Outcome
from brainmgf.planning.plan import Plan
from brainmgf.planning.stages import make_design
from trainables.targets import create_target

INNER_FOLD_COUNT = 5


def select_significantly_lowest(loss: np.ndarray, _: np.ndarray) -> int:
    best_index = int(loss.mean(1).argmin())
    gains = loss[0] - loss[best_index]
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else 0
    return best_index if gains.mean() > standard_error else 0


# Each rule maps validation losses and scores [candidates, inner folds] to a candidate's index.
# Index 0 is the default configuration.
RULES: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "untuned": lambda loss, score: 0,
    "lowest loss": lambda loss, score: loss.mean(1).argmin(),
    "highest score": lambda loss, score: np.lexsort((loss.mean(1), -score.mean(1)))[0],
    "lowest loss, if a tenth lower": lambda loss, score: (
        loss.mean(1).argmin() if loss.mean(1).min() < 0.9 * loss[0].mean() else 0
    ),
    "lowest loss, if a standard error lower": select_significantly_lowest,
}


def train_candidates(data_directory: Path, method: str, job: str) -> Iterator[dict[str, Any]]:
    """Yield each outer fold's labels and predictions."""
    import torch

    from trainables.training.batch_runner import run_batch

    torch.set_num_threads(1)
    cohort, variant, seed = job.split(":")
    overrides = {
        "variants": [variant],
        "reference": None,
        "validation": {"inner_folds": INNER_FOLD_COUNT, "seed": int(seed)},
        "search": {"method": method},
    }
    study = load_study(
        EXAMPLES_DIRECTORY / f"{cohort}.yaml", data_directory / cohort / "cohort.csv", overrides
    )
    design = make_design(*study)
    graphs = design.cohort.stack_graphs()
    for fold_search in Plan(design).searches:
        outcomes: dict[str, Outcome] = {}
        results = {}
        for fit in fold_search.advance_rounds(outcomes, lambda _: []):
            ((_, result),) = run_batch(graphs, [fit])
            outcomes[fit.id] = Outcome.from_result(fit, result)
            results[fit.id] = result.valid, result.test
        splits = fold_search.fold.inner
        yield {
            "classes": design.ground_truth.target.class_count,
            "valid": [split.labels[split.valid].tolist() for split in splits],
            "test": splits[0].labels[splits[0].test].tolist(),
            "predictions": [[results[fit.id] for fit in fits] for fits in fold_search.candidates],
        }


def score_rules(fold: dict[str, Any], inner_count: int) -> Iterator[dict[str, float]]:
    """Yield each rule's test score, for each window of `inner_count` consecutive inner folds."""
    target = create_target(fold["classes"])
    usable_candidates = [
        candidate for candidate in fold["predictions"] if all(valid for valid, _ in candidate)
    ]
    loss, score = (
        np.array(
            [
                [
                    compute_metric(y_true, fit[0])
                    for y_true, fit in zip(fold["valid"], candidate, strict=True)
                ]
                for candidate in usable_candidates
            ]
        )
        for compute_metric in (target.compute_loss, target.compute_score)
    )
    test_predictions = np.array(
        [[test for _, test in candidate] for candidate in usable_candidates]
    )
    for start in range(INNER_FOLD_COUNT if inner_count < INNER_FOLD_COUNT else 1):
        fold_indices = (start + np.arange(inner_count)) % INNER_FOLD_COUNT
        selected_indices = {
            name: rule(loss[:, fold_indices], score[:, fold_indices])
            for name, rule in RULES.items()
        }
        yield {
            name: target.compute_score(fold["test"], test_predictions[index, fold_indices].mean(0))
            for name, index in selected_indices.items()
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with one subdirectory per cohort")
    parser.add_argument("out", type=Path)
    parser.add_argument("method", choices=["random", "tpe"])
    parser.add_argument("jobs", nargs="+", metavar="COHORT:VARIANT:SEED")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for job in args.jobs:
        cache_path = args.out / f"{args.method}-{job.replace(':', '-')}.json"
        if not cache_path.exists():
            cache_path.write_text(json.dumps(list(train_candidates(args.data, args.method, job))))
        rows += [
            {"inner": inner_count, "cohort": job.rpartition(":")[0]} | scores
            for fold in json.loads(cache_path.read_text())
            for inner_count in (
                (1, 3, INNER_FOLD_COUNT) if args.method == "random" else (INNER_FOLD_COUNT,)
            )
            for scores in score_rules(fold, inner_count)
        ]
    means = pd.DataFrame(rows).groupby(["inner", "cohort"], sort=False).mean()
    print_row("inner folds", "rule", *means.loc[INNER_FOLD_COUNT].index, "mean")
    for inner_count, rule_means in means.groupby("inner"):
        for rule in RULES:
            print_row(
                inner_count,
                rule,
                *(f"{value:.3f}" for value in [*rule_means[rule], rule_means[rule].mean()]),
            )
