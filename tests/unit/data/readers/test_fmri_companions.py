"""The files that fMRIPrep and XCP-D write beside an image or a series."""

import json

import nibabel
import numpy as np
import pandas as pd
import pytest

from support.helpers import simulate_series
from support.trees import (
    AFFINE,
    LABELS,
    compute_masker_pearson,
    create_parents,
    load_graph_or_error,
    simulate_bold,
    write_atlas,
    write_confounds,
)

IMAGE_SUFFIX = "space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.nii.gz"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def read_image(root, entities, **options):
    path = create_parents(root / f"sub-01/func/sub-01_{entities}_{IMAGE_SUFFIX}")
    nibabel.save(simulate_bold(0, volumes=120), path)
    return load_graph_or_error(path, atlas=str(write_atlas(root)), **options)


def write_table(root, entities, suffix="timeseries", volume_count=120):
    path = create_parents(root / f"sub-01/func/sub-01_{entities}_desc-confounds_{suffix}.tsv")
    write_confounds(path, volume_count)
    return path


@pytest.mark.parametrize(
    ("image_entities", "table_entities", "suffix"),
    [
        ("run-1_echo-1", "run-1", "timeseries"),
        ("run-1", "run-1_echo-1", "regressors"),
        ("run-1_part-mag", "run-1", "timeseries"),
        ("run-1", "run-1_part-mag", "timeseries"),
        ("run-01_echo-2_part-mag", "run-1_echo-2", "timeseries"),
    ],
)
def test_confounds_are_matched_by_entities(tmp_path, image_entities, table_entities, suffix):
    table_path = write_table(tmp_path, f"task-rest_{table_entities}", suffix)
    write_table(tmp_path, "task-rest_run-2", volume_count=50)
    write_table(tmp_path, "task-rest", volume_count=50)
    inside = np.ones(LABELS.shape, "uint8")
    inside[0] = 0
    mask = nibabel.Nifti1Image(inside, AFFINE)
    mask_name = f"sub-01_task-rest_{table_entities}_{IMAGE_SUFFIX}"
    nibabel.save(mask, table_path.with_name(mask_name.replace("preproc_bold", "brain_mask")))
    graph = read_image(tmp_path, f"task-rest_{image_entities}", t_r=2)
    confounds = pd.read_csv(table_path, sep="\t").bfill().iloc[:, :26]
    expected = compute_masker_pearson(
        simulate_bold(0, volumes=120), tmp_path / "atlas.nii.gz", mask, confounds=confounds
    )
    np.testing.assert_allclose(graph.pearson, expected, atol=1e-4)
    assert graph.confounds and not graph.notes


def test_an_image_without_its_confounds_table_is_reported(tmp_path):
    assert "no confounds removed" in read_image(tmp_path, "task-rest_run-1", t_r=2).notes[0]
    other = write_table(tmp_path, "task-rest")
    assert other.name in read_image(tmp_path, "task-rest_run-1", t_r=2)
    assert not read_image(tmp_path, "task-rest_run-1", t_r=2, confounds="none").notes
    write_table(tmp_path, "task-rest_run-1_echo-1")
    assert read_image(tmp_path, "task-rest_run-1", t_r=2).confounds
    write_table(tmp_path, "task-rest_run-1_echo-2")
    assert "all match it" in read_image(tmp_path, "task-rest_run-1", t_r=2)


def test_an_inherited_repetition_time_is_used_and_checked(tmp_path):
    sidecar_name = f"sub-01_task-rest_{IMAGE_SUFFIX}".replace(".nii.gz", ".json")
    create_parents(tmp_path / "sub-01/func" / sidecar_name).write_text('{"SkullStripped": false}')
    for repetition_time in (2, 1.5):  # the second is not served from the cache
        (tmp_path / "task-rest_bold.json").write_text(
            json.dumps({"RepetitionTime": repetition_time})
        )
        assert read_image(tmp_path, "task-rest").length == 120 * repetition_time
    assert "repetition time of 1.5 s, and the study 2 s" in read_image(tmp_path, "task-rest", t_r=2)
    (tmp_path / "task-rest_bold.json").write_text('{"RepetitionTime": "2 s"}')
    assert "positive number" in read_image(tmp_path, "task-rest")


VALUES = simulate_series(np.random.default_rng(0), 5, 1)
IS_MOTION = np.arange(120) % 15 == 3
IS_CENSORED = IS_MOTION | (np.arange(120) < 3)


def read_series(directory, values, outliers, outlier_entities="run-1", **options):
    path = directory / "sub-01_task-rest_run-1_part-mag_space-fsLR_seg-X_stat-mean_timeseries.tsv"
    pd.DataFrame(values, columns=[*"abcde"]).to_csv(path, sep="\t", index=False)
    outliers_path = directory / f"sub-01_task-rest_{outlier_entities}_outliers.tsv"
    pd.DataFrame(outliers).astype(float).to_csv(outliers_path, sep="\t", index=False, na_rep="n/a")
    return load_graph_or_error(path, **options)


@pytest.mark.parametrize("is_removed", [False, True])
def test_the_denoising_column_selects_the_volumes(tmp_path, is_removed):
    outliers = {"framewise_displacement": IS_MOTION, "denoising": IS_CENSORED}
    graph = read_series(tmp_path, VALUES[~IS_CENSORED] if is_removed else VALUES, outliers)
    np.testing.assert_allclose(graph.pearson, np.corrcoef(VALUES[~IS_CENSORED].T), atol=1e-6)
    assert (graph.length, graph.excluded_length) == (109, 11)


@pytest.mark.parametrize(
    ("outliers", "entities", "message"),
    [
        ({"framewise_displacement": IS_MOTION}, "run-2", "no outliers table beside it has its"),
        ({"framewise_displacement": 0.3 * IS_MOTION}, "run-1", "0 or 1 for each volume"),
        ({"dvars": IS_MOTION}, "run-1", "0 or 1 for each volume"),
        ({"denoising": IS_MOTION[1:]}, "run-1", "lists 119"),
    ],
)
def test_an_unusable_outliers_table_is_reported(tmp_path, outliers, entities, message):
    assert message in read_series(tmp_path, VALUES, outliers, entities)


def test_a_series_takes_its_repetition_time_from_its_sidecar(tmp_path):
    arguments = tmp_path, VALUES, {"denoising": IS_MOTION}
    expected = read_series(*arguments, band=[0.01, 0.1], t_r=2).pearson
    (tmp_path / "sub-01_timeseries.json").write_text('{"RepetitionTime": 2}')
    np.testing.assert_array_equal(read_series(*arguments, band=[0.01, 0.1]).pearson, expected)
    assert "and the study 1 s" in read_series(*arguments, band=[0.01, 0.1], t_r=1)
