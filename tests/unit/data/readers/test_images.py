import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from nilearn.interfaces.fmriprep import load_confounds_strategy

from brainmgf.data.readers.denoising import clean_series
from support.helpers import require_real_data
from support.trees import (
    AFFINE,
    LABELS,
    compute_masker_pearson,
    load_graph_or_error,
    simulate_bold,
    write_atlas,
    write_confounds,
)

NAME = "sub-01_task-rest_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def atlas(tmp_path):
    return write_atlas(tmp_path)


def save_and_load_graph(directory, image, atlas, name=NAME, **options):
    nibabel.save(image, directory / name)
    return load_graph_or_error(directory / name, atlas=str(atlas), **options)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_parcels_equal_nilearns_masker_on_another_grid(tmp_path, atlas, dtype):
    flipped = np.diag([-1.0, 1, 1, 1]) + np.eye(4, k=3) * 7
    image = nibabel.Nifti1Image(
        np.asarray(simulate_bold(0).dataobj)[::-1], AFFINE @ flipped, dtype=dtype
    )
    graph = save_and_load_graph(tmp_path, image, atlas, t_r=2)
    np.testing.assert_allclose(
        graph.pearson, compute_masker_pearson(str(tmp_path / NAME), atlas), atol=1e-5
    )


def test_an_empty_parcel_keeps_its_column_and_empty_volumes_are_dropped(tmp_path, atlas):
    values = np.asarray(simulate_bold(0).dataobj).copy()
    expected = compute_masker_pearson(nibabel.Nifti1Image(values[..., 5:], AFFINE), atlas)
    values[..., :5] = 0
    values[np.asarray(nibabel.load(atlas).dataobj) == 3] = np.nan
    graph = save_and_load_graph(tmp_path, nibabel.Nifti1Image(values, AFFINE), atlas, t_r=2)
    expected[2] = expected[:, 2] = np.eye(8)[2]
    np.testing.assert_allclose(graph.pearson, expected, atol=1e-5)
    assert graph.notes[-1] == "constant nodes, left isolated: 7Networks_LH_Default_3"


@pytest.mark.parametrize(
    ("strategy", "preset", "overrides", "columns"),
    [
        (None, "simple", {}, "^(?!cosine)"),  # the band-pass filter replaces the cosines
        ("motion", "simple", {}, "^(trans|rot)_"),
        ("global", "simple", {"global_signal": "basic"}, "^(?!cosine)"),
        ("scrubbing", "scrubbing", {"wm_csf": "basic"}, "^(?!cosine)"),
        ("compcor", "compcor", {"n_compcor": 5}, "."),
    ],
)
def test_real_fmriprep_confounds_are_removed_as_nilearns_presets_do(
    tmp_path, atlas, strategy, preset, overrides, columns
):
    for suffix in ("tsv", "json"):
        shutil.copy(
            require_real_data("fmriprep") / f"desc-confounds_timeseries.{suffix}",
            tmp_path / f"sub-01_task-rest_desc-confounds_timeseries.{suffix}",
        )
    (tmp_path / NAME.replace(".nii.gz", ".json")).write_text(json.dumps({"RepetitionTime": 2}))
    graph = save_and_load_graph(tmp_path, simulate_bold(0, volumes=260), atlas, confounds=strategy)
    confounds, sample_mask = load_confounds_strategy(str(tmp_path / NAME), preset, **overrides)
    confounds = confounds.filter(regex=columns)
    np.testing.assert_allclose(
        graph.pearson,
        compute_masker_pearson(
            str(tmp_path / NAME), atlas, confounds=confounds, sample_mask=sample_mask
        ),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    "spike_indices",
    [[20, 21, 90, 109, 178, 179], [0, 1, 70, 129, 198, 199], list(range(5, 200, 9))],
)
def test_scrubbed_volumes_do_not_affect_the_result(spike_indices):
    noise, confounds = np.hsplit(np.random.default_rng(0).normal(size=(200, 12)), [10])
    spikes, sample_mask = np.zeros((200, 1)), np.delete(np.arange(200), spike_indices)
    spikes[spike_indices] = 100
    values, _ = clean_series(noise + spikes, [0.01, 0.1], 2, confounds + spikes, sample_mask)
    np.testing.assert_array_equal(
        values, clean_series(noise, [0.01, 0.1], 2, confounds, sample_mask)[0]
    )
    assert len(values) == len(sample_mask)
    assert abs(np.corrcoef(values.T)[np.triu_indices(10, 1)].mean()) < 0.05


def test_brain_mask_is_applied_to_an_uncompressed_image(tmp_path, atlas):
    write_confounds(tmp_path / "sub-01_task-rest_desc-confounds_timeseries.tsv", 120)
    inside = np.ones(LABELS.shape, "uint8")
    inside[0] = 0
    values = np.asarray(simulate_bold(0, volumes=120).dataobj).copy()
    values[0] += 30 * np.random.default_rng(1).normal(size=120)  # the scalp
    image, mask = nibabel.Nifti1Image(values, AFFINE), nibabel.Nifti1Image(inside, AFFINE)
    unmasked = save_and_load_graph(tmp_path, image, atlas, t_r=2)
    nibabel.save(mask, tmp_path / NAME.replace("preproc_bold", "brain_mask"))
    graph = save_and_load_graph(tmp_path, image, atlas, NAME.removesuffix(".gz"), t_r=2)
    confounds = pd.read_csv(next(tmp_path.glob("*confounds*")), sep="\t").bfill().iloc[:, :26]
    expected = compute_masker_pearson(image, atlas, mask, confounds=confounds)
    np.testing.assert_allclose(graph.pearson, expected, atol=1e-4)
    assert "no desc-brain_mask" in unmasked.notes[0] and not graph.notes


def test_band_reduces_the_degrees_of_freedom(tmp_path, atlas):
    write_confounds(tmp_path / "sub-01_task-rest_desc-confounds_timeseries.tsv", 150)
    image = simulate_bold(0, volumes=150)
    assert "reduces to 22 degrees of freedom" in save_and_load_graph(
        tmp_path, image, atlas, t_r=0.8
    )
    assert save_and_load_graph(tmp_path, image, atlas, t_r=0.8, band=[0.01, None]).length == 120


def test_too_few_volumes_for_the_confounds_are_rejected(tmp_path, atlas):
    write_confounds(tmp_path / "sub-01_task-rest_desc-confounds_timeseries.tsv", 30)
    assert "too few for connectivity after removing 26 confounds" in save_and_load_graph(
        tmp_path, simulate_bold(0, volumes=30), atlas, t_r=2
    )


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (NAME, {}, "no sidecar gives its RepetitionTime. Set `t_r:`"),
        (NAME, {"t_r": 6}, "Nyquist"),
        (NAME, {"t_r": 2, "confounds": "motion"}, "desc-confounds_timeseries.tsv beside it"),
        (NAME.replace("MNI152NLin2009cAsym", "T1w"), {"t_r": 2}, "it is in the space T1w"),
        ("sub-01_task-rest_desc-preproc_bold.nii", {"t_r": 2}, "not in MNI space"),
    ],
)
def test_invalid_timing_confounds_or_space_is_rejected(tmp_path, atlas, name, options, expected):
    assert expected in save_and_load_graph(tmp_path, simulate_bold(0), atlas, name, **options)


def test_conflicting_sidecar_and_truncated_image_are_rejected(tmp_path, atlas):
    assert (
        save_and_load_graph(tmp_path, simulate_bold(0), atlas, "a.nii.gz", t_r=2).length == 2 * 60
    )
    (tmp_path / "a.json").write_text('{"RepetitionTime": 1}')
    assert "its sidecar gives a repetition time of 1 s" in save_and_load_graph(
        tmp_path, simulate_bold(0), atlas, "a.nii.gz", t_r=2
    )
    (tmp_path / "b.nii.gz").write_bytes((tmp_path / "a.nii.gz").read_bytes()[:-2000])
    assert "truncated" in load_graph_or_error(tmp_path / "b.nii.gz", atlas=str(atlas), t_r=2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("functional.nii", "14 of its 200 parcels"), ("sample_raw.nii.gz", "not in MNI space")],
)
def test_unusable_real_images_are_rejected_with_the_cause(name, expected):
    atlas = next(require_real_data("schaefer200").glob("*.nii.gz"))
    assert expected in load_graph_or_error(
        require_real_data("fmriprep") / name, atlas=str(atlas), t_r=2
    )
