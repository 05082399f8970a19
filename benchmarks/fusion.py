"""brain_mgf_plus beside ridge and each single modality: fusion.py DATA [STUDY...] [--gaps].

Every model gets the same five folds, grouped by participant. The defaults were developed on
the folds of seed 0, so this uses seed 1.
"""

import argparse
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_row

from brainmgf.config.models import find_model
from brainmgf.config.schema import Modality
from brainmgf.data.graphs.connectome import build_graph
from trainables.folds import assign_folds
from trainables.targets import RegressionTarget, create_target
from trainables.training.batch_runner import run_batch
from trainables.types import Data, Fit, Graphs, Split

SEED, FOLD_COUNT = 1, 5


@dataclass(frozen=True)
class Study:
    cohort: str
    modalities: tuple[str, ...] = ("fmri",)
    column: str = "label"
    repeats: int = 10


STUDIES = {
    "abide": Study("abide", repeats=3),
    "epilepsy": Study("epilepsy", ("eeg", "fmri")),
    "lifespan": Study("lifespan", ("fmri", "dti")),
    "psilocybin": Study("psilocybin"),
    "cni": Study("cni", repeats=3),
    "propofol": Study("propofol"),
    "eeg-arithmetic": Study("eeg-arithmetic", ("eeg",)),
    "abide-age": Study("abide", column="age", repeats=3),
    "cni-sex": Study("cni", column="sex", repeats=3),
    "meg-epilepsy": Study("meg-epilepsy", ("meg", "fmri")),
}
TANGENT_STUDIES = ["eeg-arithmetic"]  # elsewhere it takes far longer than the rest
# Rest lasts three minutes and arithmetic one, so without the crop the length leaks the label.
READER_OPTIONS = {"eeg-arithmetic": Modality(crop=[0, 60], band=[1, 40])}


def read_graphs(files: pd.Series, directory: Path) -> Graphs:
    options = READER_OPTIONS.get(directory.name, Modality())
    graphs = [build_graph("", directory / name, options) for name in files.ffill().bfill()]
    pearson = np.stack([graph.pearson for graph in graphs])
    stacked_graphs = Graphs(pearson, pearson)
    if graphs[0].partial is not None:
        shrinkage = np.array([graph.shrinkage for graph in graphs])
        stacked_graphs = Graphs(pearson, np.stack([graph.partial for graph in graphs]), shrinkage)
    return (
        stacked_graphs
        if files.notna().all()
        else mask_graphs(stacked_graphs, files.notna().to_numpy())
    )


def mask_graphs(graphs: Graphs, present_mask: np.ndarray) -> Graphs:
    mask = present_mask[:, None, None]
    return Graphs(graphs.pearson * mask, graphs.partial * mask, graphs.shrinkage, present_mask)


def make_splits(table: pd.DataFrame, study: Study, repeat: int) -> list[Split]:
    y_true, participant_ids = table[study.column], pd.factorize(table["participant"])[0]
    target = RegressionTarget() if y_true.dtype.kind == "f" else create_target(y_true.nunique())
    labels = (
        y_true.to_numpy() if target == RegressionTarget() else pd.factorize(y_true, sort=True)[0]
    )
    fold_indices = assign_folds(
        target.assign_strata(labels), participant_ids, FOLD_COUNT, [SEED, repeat]
    )
    outer_trains = [np.flatnonzero(fold_indices != fold) for fold in range(FOLD_COUNT)]
    # These models split the outer training set themselves.
    return [
        Split(
            outer_train[1:],
            outer_train[:1],
            np.flatnonzero(fold_indices == fold),
            labels,
            participant_ids,
            target,
        )
        for fold, outer_train in enumerate(outer_trains)
    ]


def restrict_split(split: Split, train_mask: np.ndarray, test_mask: np.ndarray) -> Split:
    outer_train = np.array(split.outer_train)[train_mask[list(split.outer_train)]]
    return replace(
        split, train=outer_train[1:], valid=outer_train[:1], test=split.test[test_mask[split.test]]
    )


def score_model(
    data: Data, name: str, folds: list[Split], **settings: str
) -> tuple[float, float, float]:
    """Return the mean score, the fraction of folds with graph experts, and CPU seconds per fold."""
    model, start = find_model(name), time.process_time()
    fits = [
        Fit(str(i), model.code, tuple(data), split, model.defaults | settings, SEED + i)
        for i, split in enumerate(folds)
    ]
    scores, has_graph_experts = [], []
    for fit, result in run_batch(data, fits, torch.device("cpu")):
        if result.status != "finished":
            raise SystemExit(result.error)
        scores.append(fit.split.target.compute_score(fit.split.labels[fit.split.test], result.test))
        has_graph_experts.append(bool(result.curves))
    return np.nanmean(scores), np.mean(has_graph_experts), (time.process_time() - start) / len(fits)


def compare_models(name: str, table: pd.DataFrame, data: Data, study: Study) -> None:
    folds = [
        split for repeat in range(study.repeats) for split in make_splits(table, study, repeat)
    ]
    rows = {
        "ridge": score_model(data, "ridge", folds),
        "brain_mgf_plus": score_model(data, "plus", folds),
        "no graph experts": score_model(data, "plus", folds, branches="linear"),
    }
    if name in TANGENT_STUDIES:
        rows["tangent"] = score_model(data, "tangent", folds)
    if len(data) > 1 and all(graphs.present is None for graphs in data.values()):
        for modality, graphs in data.items():
            rows[f"ridge on {modality}"] = score_model({modality: graphs}, "ridge", folds)
            rows[f"brain_mgf_plus on {modality}"] = score_model({modality: graphs}, "plus", folds)
    for variant, (mean_score, expert_fraction, seconds) in rows.items():
        print_row(name, variant, f"{mean_score:.3f}", f"{expert_fraction:.0%}", seconds)


def compare_missing_modalities(name: str, table: pd.DataFrame, data: Data, study: Study) -> None:
    """Remove one modality from a third of the participants, and score the other participants."""
    scores_by_variant: dict[str, list[tuple[float, float, float]]] = {}
    for repeat in range(study.repeats):
        group_indices = np.random.default_rng([SEED, repeat]).permutation(len(table)) % 6
        incomplete_data = {
            modality: mask_graphs(graphs, group_indices != i)
            for i, (modality, graphs) in enumerate(data.items())
        }
        for model in ("ridge", "plus"):
            for missing, train_mask in (("drop", group_indices > 1), ("keep", group_indices >= 0)):
                folds = [
                    restrict_split(split, train_mask, group_indices > 1)
                    for split in make_splits(table, study, repeat)
                ]
                scores_by_variant.setdefault(f"{model}, {missing}", []).append(
                    score_model(incomplete_data, model, folds)
                )
    for variant, scores in scores_by_variant.items():
        mean_score, expert_fraction, seconds = np.mean(scores, 0)
        print_row(name, variant, f"{mean_score:.3f}", f"{expert_fraction:.0%}", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with one subdirectory per cohort")
    parser.add_argument("studies", nargs="*", default=STUDIES)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--gaps", action="store_true", help="for a study of two modalities")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print_row("study", "variant", "AUC or r", "folds with graph experts", "CPU seconds per fold")
    for name in args.studies:
        study = replace(STUDIES[name], repeats=args.repeats or STUDIES[name].repeats)
        table = pd.read_csv(args.data / study.cohort / "cohort.csv")
        data = {
            modality: read_graphs(table[modality], args.data / study.cohort)
            for modality in study.modalities
        }
        (compare_missing_modalities if args.gaps else compare_models)(name, table, data, study)
