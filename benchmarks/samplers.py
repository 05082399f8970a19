"""Validation loss reached against epochs spent, by search method: samplers.py DATA OUT [COHORT...].

Each seed searches the `wide` space on the first outer fold of its own split. A pruned fit is a
prefix of the unpruned one, so each candidate is trained once, cached in OUT, and truncated.
"""

import argparse
import json
import multiprocessing
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import EXAMPLES_DIRECTORY, print_row

from brainmgf.config.loader import load_study
from brainmgf.planning.outcome import Outcome
from brainmgf.planning.plan import Plan
from brainmgf.planning.stages import make_design
from brainmgf.utils.files import compute_digest
from trainables.training.batch_runner import run_batch
from trainables.training.trainer import TrainingState
from trainables.types import Data, Fit

COHORTS = {"epilepsy": ("eeg", 12), "abide": ("fmri", 4)}  # the variant, and the number of seeds
METHODS = [("random", False), ("random", True), ("tpe", False), ("tpe", True)]
BUDGET_FRACTIONS, CANDIDATE_COUNT = (1 / 6, 1 / 3), 40


def get_loss_curve(fit: Fit, data: Data, curve_directory: Path) -> list[float]:
    """Return the validation losses until the trainer stops, from the cache if it has enough."""
    settings = {name: value for name, value in fit.settings.items() if name != "prune_at"}
    curve_path, state = curve_directory / f"{compute_digest(settings)}.json", TrainingState(fit)
    for loss in json.loads(curve_path.read_text()) if curve_path.exists() else []:
        state.record_epoch(0, loss)
        if state.status != "running":
            return state.valid_loss
    ((_, result),) = run_batch(data, [fit])
    curve_path.write_text(json.dumps(result.curves["valid_loss"]))
    return result.curves["valid_loss"]


def compare_samplers(
    name: str, seed: int, data_directory: Path, output_directory: Path
) -> list[dict[str, object]]:
    torch.set_num_threads(1)
    (curve_directory := output_directory / name / str(seed)).mkdir(parents=True, exist_ok=True)
    overrides = {
        "variants": [COHORTS[name][0]],
        "reference": None,
        "validation.seed": seed,
        "validation.inner_folds": 1,
        "search": {"space": "wide", "trials": CANDIDATE_COUNT},
    }
    design = make_design(
        *load_study(
            EXAMPLES_DIRECTORY / f"{name}.yaml", data_directory / name / "cohort.csv", overrides
        )
    )
    data = design.cohort.stack_graphs()
    search = design.study.search
    rows = []
    epoch_budget = np.inf
    target_loss = 0.0
    for search.method, search.prune in METHODS:
        is_baseline = epoch_budget == np.inf
        search.trials = 1 + CANDIDATE_COUNT if is_baseline else 1000
        curves: dict[str, list[float]] = {}
        outcomes: dict[str, Outcome] = {}
        fold_search = Plan(design).searches[0]
        for fit in fold_search.advance_rounds(outcomes, curves.__getitem__):
            if fit.settings == fold_search.variant.default_configuration:  # not sampled
                outcomes[fit.id] = Outcome("failed")
                continue
            curves[fit.id] = get_loss_curve(fit, data, curve_directory)
            outcomes[fit.id] = Outcome("finished", float(np.nanmin([*curves[fit.id], 1e3])), 0.5)
            if sum(map(len, curves.values())) > max(BUDGET_FRACTIONS) * epoch_budget:
                break
        best_losses = np.fmin.accumulate(np.concatenate(list(curves.values())))
        if is_baseline:
            epoch_budget, target_loss = len(best_losses), best_losses[-1]
        losses_by_fraction = {
            f"{fraction:.2f}": best_losses[int(fraction * epoch_budget) - 1]
            for fraction in BUDGET_FRACTIONS
        }
        method = f"{search.method}, pruned" if search.prune else search.method
        rows.append(
            {
                "method": method,
                **losses_by_fraction,
                "target": target_loss,
                "budget": epoch_budget,
                "hit": losses_by_fraction["0.33"] <= target_loss,
            }
        )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with one subdirectory per cohort")
    parser.add_argument("out", type=Path)
    parser.add_argument("cohorts", nargs="*", default=list(COHORTS))
    args = parser.parse_args()
    print_row(
        "cohort",
        "method",
        *(f"at {fraction:.2f} of the epochs" for fraction in BUDGET_FRACTIONS),
        "40 random",
        "their epochs",
        "seeds that reach it in a third",
    )
    for cohort in args.cohorts:
        with multiprocessing.get_context("spawn").Pool() as pool:
            jobs = [(cohort, seed, args.data, args.out) for seed in range(COHORTS[cohort][1])]
            table = pd.DataFrame(
                [row for rows in pool.starmap(compare_samplers, jobs, chunksize=1) for row in rows]
            )
        for method, runs in table.groupby("method", sort=False):
            losses = [f"{loss:.3f}" for loss in runs.iloc[:, 1:4].mean()]
            print_row(
                cohort,
                method,
                *losses,
                round(runs["budget"].mean()),
                f"{runs['hit'].sum()} of {len(runs)}",
            )
