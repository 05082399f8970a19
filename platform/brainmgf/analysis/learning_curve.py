"""Each variant's score after training on a fraction of the participants."""

from typing import Any

import pandas as pd

from brainmgf.analysis.results import Results


def build_learning_curve_frame(results: Results, summary: pd.DataFrame) -> pd.DataFrame:
    """Return a row per variant and fraction, including 1. Pending and failed rows have no scores."""
    primary = results.target.primary_metric_name
    score_columns = [f"{primary}_{suffix}" for suffix in ("mean", "low", "high")]
    score_columns += [f"{name}_mean" for name in results.target.metrics if name != primary]
    participant_ids = results.ground_truth.participant_ids
    rows: list[dict[str, Any]] = []
    for row in (
        summary.to_dict("records") if results.manifest.validation.subsample_fractions else ()
    ):
        task, name = row["task"], row["variant"]
        for fraction, key in results.get_subsample_keys((task, name)).items():
            run = results.store.runs.get(key)
            status = {"FINISHED": "finished"}.get(run.status, "failed") if run else "pending"
            metrics = run.metrics if run and status == "finished" else {}
            rows.append(
                metrics | {"task": task, "variant": name, "share": fraction, "status": status}
            )
        splits = [fold.split.inner[0] for fold in results.rows[task, name]]
        counts = [len({*participant_ids[split.train + split.valid]}) for split in splits]
        status = "pending" if pd.isna(row["verdict"]) else "finished"
        mean_count = sum(counts) / len(counts)
        rows.append(row | {"share": 1.0, "train_people": mean_count, "status": status})
    return pd.DataFrame(
        rows, columns=["task", "variant", "share", "train_people", *score_columns, "status"]
    )
