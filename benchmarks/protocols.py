"""Test scores of the networks on real cohorts, by precision and by use of the outer training set.

    python benchmarks/protocols.py record DATA_DIRECTORY FITS_DIRECTORY
    PYTHONPATH=. python benchmarks/protocols.py run FITS_DIRECTORY

`record` needs brainmgf, and saves each cohort's graphs and planned fits. `run` needs only what
`trainables` does, so it works on a bare GPU image.
"""

import argparse
import pickle
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from trainables.training import trainer
from trainables.training.batch_runner import run_batch
from trainables.types import Data, Fit, Result

COHORTS = ["abide", "cni", "lifespan", "epilepsy", "propofol"]
MODELS = ["brain_mgf", "gcn", "brainnetcnn", "braingnn", "bnt"]
REPEAT_COUNT = 3

Folds = list[list[Fit]]  # for each outer fold, a fit per inner fold


def record_cohort(name: str, data_directory: Path) -> tuple[Data, dict[tuple[str, int], Folds]]:
    """Return the graphs, and the fits by model and number of inner folds."""
    from ruamel.yaml import YAML

    from brainmgf.config.loader import load_study
    from brainmgf.planning.plan import Plan
    from brainmgf.planning.stages import make_design

    data = YAML(typ="safe").load(Path(__file__).parents[1] / "examples" / f"{name}.yaml")["data"]
    data["cohort"] = str(data_directory.resolve() / name / "cohort.csv")
    folds = defaultdict(list)
    for inner_folds in (3, 5):
        validation = {"repeats": REPEAT_COUNT, "inner_folds": inner_folds}
        study = {"name": name, "data": data, "variants": MODELS, "validation": validation}
        design = make_design(*load_study(study))
        plan = Plan(design)
        plan.plan_next_fits({}, lambda _: [])
        for search in plan.searches:
            folds[search.variant.name, inner_folds].append(search.fits)
    return design.cohort.stack_graphs(), dict(folds)


class FinalEpochState(trainer.TrainingState):
    def record_epoch(self, *losses):
        super().record_epoch(*losses)
        return True


def create_refit(fit: Fit, stopped_result: Result) -> Fit:
    """Return `fit` on the outer training set, for `stopped_result.best_epoch` epochs."""
    split = replace(fit.split, train=np.array(fit.split.outer_train), valid=fit.split.valid[:1])
    settings = {**fit.settings, "epochs": stopped_result.best_epoch, "patience": None}
    return replace(fit, split=split, settings=settings)


def train_folds(data: Data, folds: Folds) -> tuple[dict[Fit, Result], np.ndarray, int]:
    """Return the results, each fold's test score, and the number of recordings trained on."""
    results = dict(run_batch(data, [fit for fits in folds for fit in fits], vectorised=True))
    for result in results.values():
        assert result.status == "finished", result.error
        print(*result.log_messages, end="\n" if result.log_messages else "")
    scores = [
        fits[0].split.target.compute_score(
            fits[0].split.labels[fits[0].split.test],
            np.mean([results[fit].test for fit in fits], 0),
        )
        for fits in folds
    ]
    sample_count = sum(
        len(fit.split.train) * len(result.curves["train_loss"]) for fit, result in results.items()
    )
    return results, np.array(scores), sample_count


def compare_protocols(
    data: Data, folds: dict[tuple[str, int], Folds], model: str, precision_only: bool
) -> str:
    """Return a row with the hold-out score, and each other protocol's gain and relative cost."""
    holdout = [fits[:1] for fits in folds[model, 5]]
    stopped_results, baseline_scores, baseline_sample_count = train_folds(data, holdout)
    protocols = {}
    for precision in ("tf32", "bf16") if torch.cuda.is_available() else ():
        reduced_folds = [
            [replace(fit, settings={**fit.settings, "precision": precision})] for (fit,) in holdout
        ]
        protocols[precision] = train_folds(data, reduced_folds)[1:]
    if not precision_only:
        with patch.object(trainer, "TrainingState", FinalEpochState):
            _, scores, sample_count = train_folds(
                data, [[create_refit(fit, stopped_results[fit])] for (fit,) in holdout]
            )
        protocols["refit"] = scores, sample_count + baseline_sample_count
        protocols |= {f"{n} inner folds": train_folds(data, folds[model, n])[1:] for n in (3, 5)}
    cells = [
        f"{name} {np.mean(scores - baseline_scores):+.3f} ({sample_count / baseline_sample_count:.1f}x)"
        for name, (scores, sample_count) in protocols.items()
    ]
    return " | ".join([f"hold-out {baseline_scores.mean():.3f}", *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("command", choices=["record", "run"])
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--cohorts", nargs="+", default=COHORTS)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precision-only", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.cohorts:
        path = options.directories[-1] / f"{name}.pickle"
        if options.command == "record":
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(pickle.dumps(record_cohort(name, options.directories[0])))
            continue
        data, folds = pickle.loads(path.read_bytes())
        for model in options.models:
            start = time.perf_counter()
            row = compare_protocols(data, folds, model, options.precision_only)
            print(f"{name} | {model} | {row} | {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
