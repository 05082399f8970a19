"""Batched permutations of ridge. All data are simulated."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import brainmgf
from support.helpers import (
    build_design,
    create_study_content,
    edit_table,
    search_mlflow_runs,
    write_cohort,
)


@pytest.mark.parametrize("folds", [3, "leave_one_out"])
def test_batched_permutation_matches_a_study_on_permuted_labels(tmp_path, in_process, folds):
    """These folds do not depend on the labels, so the relabelled study has the same ones."""
    cohort = write_cohort(tmp_path / "c", participant_count=12, effect={"fmri": 1})
    if folds == "leave_one_out":  # one label per participant, so the folds are pooled
        edit_table(cohort, lambda table: table.assign(participant=table.index))
    validation = {"folds": folds, "permutations": 1005, "permute_variants": ["ridge"]}
    content = create_study_content(cohort, ["ridge"], validation=validation)
    tables = brainmgf.run(content, tmp_path / "out")
    assert len(in_process) == tables.summary.at[0, "folds"] + 1 == brainmgf.check(content).fits + 1
    client, (run,) = search_mlflow_runs(tmp_path / "out", "tags.kind = 'permutation'")
    file = tmp_path / "out/artifacts" / run.info.run_id
    file = next(file.rglob("result.json"))
    null = np.array(json.loads(file.read_text())["null"])
    assert len(client.get_metric_history(run.info.run_id, "null_auc")) == len(null) == 1005
    row = tables.summary.iloc[0]
    assert row["p"] == (1 + (null >= row["auc_mean"] - 1e-12).sum()) / 1006 < 0.01
    assert row["test"] == "permutations" and 0.4 < null.mean() < 0.55

    design = build_design(content)
    labels = design.splitter.permute_task_labels("all", design.ground_truth.values, [0, 1003, 0])
    permuted_cohort = shutil.copy(cohort, cohort.with_name("permuted.csv"))
    edit_table(
        permuted_cohort, lambda table: table.assign(label=np.array(["rest", "drug"])[labels])
    )
    permuted_tables = brainmgf.run(
        create_study_content(permuted_cohort, ["ridge"], validation={"folds": folds}),
        tmp_path / "other",
    )
    assert permuted_tables.summary.at[0, "auc_mean"] == pytest.approx(null[1002])

    assert brainmgf.run(content, tmp_path / "out").trained == 0
    file.write_text("{}")
    repaired = brainmgf.run(content, tmp_path / "out")
    assert repaired.trained == 1
    pd.testing.assert_frame_equal(repaired.permutations, tables.permutations)
