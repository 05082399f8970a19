"""The fits that brainmgf sends to a GPU for four studies, loadable without the brainmgf package.

gpu_workloads.json is recorded from the real plan, and a test checks that it and the cohort equal
brainmgf's. After changing the plan, the splits or a default: python benchmarks/gpu_workloads.py
"""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from trainables.types import Fit, Graphs, Split

RECORD_PATH = Path(__file__).with_suffix(".json")
SHAPES = {"eeg": (2000, 64), "fmri": (450, 200)}  # samples x nodes
TASKS = ("meditation", "rest")

SearchRounds = list[list[Fit]]  # a round is planned when the previous one has completed


def simulate_graphs(
    shapes: dict[str, tuple[int, int]] = SHAPES, stride: int = 1
) -> dict[str, Graphs]:
    """Return the graphs of brainmgf's simulated cohort, on which early stopping depends."""
    from sklearn.covariance import ledoit_wolf

    data, recordings = {}, json.loads(RECORD_PATH.read_text())["recordings"][::stride]
    for key, (modality, (sample_count, node_count)) in enumerate(shapes.items()):
        mean_mixing, shift, *states = np.random.default_rng([1, key]).normal(
            size=(4, 12, node_count)
        )
        parts = []
        for participant, dose, task in recordings:
            participant_mixing = np.random.default_rng([2, key, participant]).normal(
                size=mean_mixing.shape
            )
            rng = np.random.default_rng([3, key, participant, dose, task])
            response = dose + 1.1 * rng.normal()
            mixing = (
                mean_mixing
                + 0.6 * participant_mixing
                + 0.2 * states[task]
                + 0.25 * response * shift
            )
            series = rng.normal(size=(sample_count, 12)) @ mixing
            series += 3 * rng.normal(size=series.shape)
            covariance, shrinkage = ledoit_wolf((series - series.mean(0)) / series.std(0))
            precision = np.linalg.inv(covariance)
            partial = -precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
            np.fill_diagonal(partial, 1)
            parts.append((np.corrcoef(series.T).astype("f4"), partial.astype("f4"), shrinkage))
        data[modality] = Graphs(*map(np.array, zip(*parts, strict=True)))
    return data


def load_workloads() -> dict[str, SearchRounds]:
    record = json.loads(RECORD_PATH.read_text())
    participant_ids, doses, _ = np.array(record["recordings"]).T
    splits = [
        Split(*map(np.array, row_sets), doses, participant_ids) for row_sets in record["splits"]
    ]
    rounds_by_workload: dict[str, SearchRounds] = {}
    for name, round_index, model, modalities, shared_settings, members in record["stacks"]:
        rounds = rounds_by_workload.setdefault(name, [])
        rounds += [[] for _ in range(round_index + 1 - len(rounds))]
        for split, seed, member_settings in members:
            fit_id = f"{name} {round_index} {len(rounds[round_index])}"
            rounds[round_index].append(
                Fit(
                    fit_id,
                    model,
                    tuple(modalities),
                    splits[split],
                    shared_settings | member_settings,
                    seed,
                )
            )
    return rounds_by_workload


def _build_studies() -> dict[str, Any]:
    from search_spaces import load_catalogue

    def build_study(variants: list[dict[str, Any]], **sections: Any) -> dict[str, Any]:
        """Run `variants` on one task. A control on both tasks gives every study the same cohort."""
        data = {"cohort": "simulated", "labels": ["baseline", "psilocybin"], "tasks": [*TASKS]}
        single_task_variants = [variant | {"tasks": [TASKS[0]]} for variant in variants]
        return {
            "name": "gpu",
            "data": data,
            "variants": [*single_task_variants, "chance"],
            **sections,
        }

    overrides = [
        {"model": model} | ({"branches": "graph"} if "branches" in entry["settings"] else {})
        for model, entry in load_catalogue("models").items()
        if entry.get("trained") and "code" in entry
    ]
    overrides += [{"model": "mgf", "conv": conv} for conv in ("plain", "gcn", "gat", "gin", "sage")]
    overrides += [{"model": "mgf", "features": "tangent", "activation": "gelu", "readout": "max"}]
    holdout = {"validation": {"inner_folds": 1}}
    learning_rates = [round(1e-4 + 1e-5 * i, 5) for i in range(100)]
    return {
        "models": build_study(
            [{"name": f"v{i}"} | override for i, override in enumerate(overrides)], **holdout
        ),
        "grid": build_study(
            [{"name": "brain_mgf"}],
            settings={"epochs": 20, "patience": None},
            **holdout,
            search={"method": "grid", "space": {"lr": learning_rates}},
        ),
        "study": RECORD_PATH.parent.parent / "ablations.yaml",
        "search": build_study([{"name": "brain_mgf"}], search={"method": "tpe", "space": "wide"}),
    }


def record_workloads() -> tuple[dict[str, list], dict[str, Graphs]]:
    """Return the content of gpu_workloads.json and the graphs, from brainmgf's plan.

    Nothing is trained: TPE is told an arbitrary loss for each candidate, so it converges on one
    architecture later than in a real search, and vectorised models are no larger than real ones.
    """
    from brainmgf.config.loader import load_study
    from brainmgf.planning.outcome import Outcome
    from brainmgf.planning.plan import Plan
    from brainmgf.planning.stages import make_design

    splits: dict[str, int] = {}
    vectorised_groups = []
    for name, study in _build_studies().items():
        design = make_design(*load_study(study))
        plan, outcomes, round_index = Plan(design), {}, 0
        while pending_fits := list(plan.plan_next_fits(outcomes, lambda _: [])):
            fits_by_key: dict[Any, list[Fit]] = {}
            for search, fit in pending_fits:
                loss = zlib.crc32(json.dumps(fit.settings, sort_keys=True).encode()) / 2**32
                outcomes[fit.id] = Outcome("finished", loss, 0.5)
                if search.variant.model.trained:
                    fits_by_key.setdefault(fit.vectorisation_key, []).append(fit)
            for first_fit, *other_fits in fits_by_key.values():
                shared_settings = {
                    setting: value
                    for setting, value in first_fit.settings.items()
                    if all(other.settings[setting] == value for other in other_fits)
                }
                members = [
                    [
                        splits.setdefault(_serialise_split(fit.split), len(splits)),
                        fit.seed,
                        {
                            setting: value
                            for setting, value in fit.settings.items()
                            if setting not in shared_settings
                        },
                    ]
                    for fit in [first_fit, *other_fits]
                ]
                vectorised_groups.append(
                    [
                        name,
                        round_index,
                        first_fit.model,
                        list(first_fit.modalities),
                        shared_settings,
                        members,
                    ]
                )
            round_index += 1
    table = design.cohort.table
    recordings = [
        [int(participant.removeprefix("sim-")) - 1, int(dose), TASKS.index(task)]
        for participant, dose, task in zip(table["participant"], fit.split.labels, table["task"], strict=True)
    ]  # fmt: skip
    content = {
        "recordings": recordings,
        "splits": [*map(json.loads, splits)],
        "stacks": vectorised_groups,
    }
    return content, design.cohort.stack_graphs()


def _serialise_split(split: Split) -> str:
    return json.dumps([rows.tolist() for rows in (split.train, split.valid, split.test)])


if __name__ == "__main__":
    RECORD_PATH.write_text(json.dumps(record_workloads()[0], separators=(",", ":")) + "\n")
