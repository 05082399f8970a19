"""A simulated EEG cohort with two conditions per file, from `init` to an exported model."""

import sys

import mne
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import brainmgf
from support.helpers import (
    build_design,
    create_study_content,
    get_input_error,
    replace_ray,
    simulate_series,
)
from trainables.linear.kernel_ridge import PENALTIES

mne.set_log_level("error")
CHANNELS, RATE, SECONDS = ["Fp1", "Fp2", "T7", "Cz", "P8", "O1"], 128, 8
BANDS = [(1, 4), (4, 8), (8, 13), (13, 30), (30, 45)]
DATA = {"event_from": "condition"}


def write_eeg_cohort(directory, participant_ids, volts=1e-5):
    """Write two rows per file. The drug raises each channel's alpha power, and no correlation."""
    rows = []
    for participant_id in participant_ids:
        rng = np.random.default_rng(participant_id)
        values = simulate_series(rng, 6, 1, 2 * SECONDS * RATE).T
        alpha = mne.filter.filter_data(values[:, SECONDS * RATE :], RATE, 8, 13)
        values[:, SECONDS * RATE :] += 0.6 * alpha
        raw = mne.io.RawArray(volts * values, mne.create_info(CHANNELS, RATE, "eeg"))
        raw.set_annotations(mne.Annotations([0, SECONDS], SECONDS, ["first", "second"]))
        raw.save(path := directory / f"{participant_id}_raw.fif", overwrite=True)
        rows += [(participant_id, "rest", "first", path), (participant_id, "drug", "second", path)]
    table = pd.DataFrame(rows, columns=["participant", "label", "condition", "eeg"])
    table.to_csv(directory / "cohort.csv", index=False)
    return directory / "cohort.csv"


@pytest.fixture(scope="module")
def eeg_cohort(tmp_path_factory):
    return write_eeg_cohort(tmp_path_factory.mktemp("eeg"), range(15))


@pytest.fixture(scope="module")
def sweep_tables(eeg_cohort, tmp_path_factory):
    variants = ["brain_mgf_plus", "chance", "ridge", "band_power", "filter_bank"]
    validation = {"permutations": 99, "permute_variants": ["band_power", "filter_bank"]}
    with replace_ray():
        content = create_study_content(eeg_cohort, variants, DATA, validation=validation)
        return brainmgf.run(content, tmp_path_factory.mktemp("results"))


def compute_reference_features(table, variant):
    from pyriemann.estimation import Covariances, Shrinkage
    from pyriemann.tangentspace import TangentSpace

    raws = [mne.io.read_raw(path, preload=True) for path in table["eeg"]]
    for raw, start in zip(raws, SECONDS * (table["condition"] == "second"), strict=True):
        raw.crop(start, start + SECONDS - 1 / RATE).apply_function(lambda x: x - x.mean())
    blocks = []
    for low, high in BANDS:
        options = {"h_trans_bandwidth": 5} if high == 45 else {}
        filtered = np.array([raw.copy().filter(low, high, **options).get_data() for raw in raws])
        if variant == "band_power":
            blocks.append(np.log(filtered.var(2)))
        else:
            covariances = Shrinkage(0.03).transform(Covariances("scm").transform(1e6 * filtered))
            # At the identity, the tangent vector is the matrix logarithm.
            blocks.append(TangentSpace().fit(np.eye(6)[None]).transform(covariances))
    return np.hstack(blocks)


@pytest.mark.parametrize("variant", ["band_power", "filter_bank"])
def test_control_equals_mne_pyriemann_and_scikit_learn(eeg_cohort, sweep_tables, variant):
    table = pd.read_csv(eeg_cohort)
    features, labels = compute_reference_features(table, variant), table["label"] == "drug"
    predictions = sweep_tables.predictions.query("variant == @variant and fold == 1")
    test = predictions["row"].to_numpy()
    train = table.index.difference(test)
    features /= np.sqrt(features[train].var(0).sum())
    x, y, groups = features[train], 1.0 * labels[train], table["participant"][train]
    errors = [
        np.square(cross_val_predict(Ridge(p), x, y, groups=groups, cv=LeaveOneGroupOut()) - y).sum()
        for p in PENALTIES
    ]
    expected = Ridge(PENALTIES[np.argmin(errors)]).fit(x, y).predict(features[test])
    logits = np.log(predictions["probability"] / (1 - predictions["probability"]))
    # Calibration is one positive slope and a bias.
    actual, expected = ((a - a.mean()) / np.std(a) for a in (logits, expected))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_answer_and_table_report_that_band_power_scored_higher(sweep_tables):
    summary = sweep_tables.summary.set_index("variant")
    assert summary.at["band_power", "verdict"] == "above_chance"
    assert summary.at["band_power", "test"] == "permutations"
    assert summary.at["brain_mgf_plus", "auc_mean"] > summary.at["band_power", "auc_mean"] - 0.01
    (line,) = (line for line in sweep_tables.answers["all"] if "band power" in line)
    assert line.startswith("Connectivity did not beat band power, which scored higher. ridge,")
    rows = {row[1]: row for row in sweep_tables.formatted["band_power"].rows}
    assert rows.keys() == {"brain_mgf_plus", "ridge", "filter_bank"}
    assert rows["ridge"][2] == "connectivity"
    assert rows["ridge"][5] in line and rows["ridge"][6] in line


def test_controls_are_default_variants_only_with_eeg_recordings(eeg_cohort, cohort, tmp_path):
    controls = {"band_power", "filter_bank"}
    for number, (table, data) in enumerate([(eeg_cohort, DATA), (cohort, {})]):
        content = create_study_content(table, data=data)
        del content["variants"]
        names = {variant.name for variant in build_design(content).variants}
        template = brainmgf.init(tmp_path / f"{number}.yaml", cohort=str(table)).read_text()
        assert (controls <= names) == ("- filter_bank" in template) == bool(data)
    assert "it needs EEG recordings, and eeg has none" in get_input_error(
        create_study_content(cohort, ["band_power"])
    )
    assert "event_from is for EEG" in get_input_error(
        create_study_content(cohort, data={"event_from": "site"})
    )


def test_predict_evaluate_and_export_give_equal_probabilities(sweep_tables, tmp_path, monkeypatch):
    import mlflow.pyfunc

    monkeypatch.setattr(sys, "path", [*sys.path])
    new_cohort = write_eeg_cohort(tmp_path, range(100, 106))
    expected = brainmgf.predict(sweep_tables.folder, new_cohort, "filter_bank")["probability"]
    assert expected[1::2].min() > expected[::2].max()
    evaluation = brainmgf.evaluate(sweep_tables.folder, new_cohort, "filter_bank")
    np.testing.assert_allclose(evaluation.predictions["probability"], expected)
    exported = brainmgf.export(sweep_tables.folder, "filter_bank", tmp_path / "model")
    actual = mlflow.pyfunc.load_model(str(exported.folder)).predict(
        pd.read_csv(new_cohort, dtype=str)
    )
    np.testing.assert_allclose(actual["probability"], expected)


def test_prepared_study_reuses_the_fits(eeg_cohort, sweep_tables, tmp_path):
    prepared = brainmgf.prepare(
        create_study_content(eeg_cohort, ["filter_bank"], DATA), tmp_path / "prepared"
    )
    with replace_ray():
        tables = brainmgf.run(prepared, tmp_path / "results")
    assert list(tables.fits["fit"]) == list(
        sweep_tables.fits.query("variant == 'filter_bank'")["fit"]
    )
    assert list(tables.summary["verdict"]) == ["above_chance"]


def test_band_power_rejects_another_amplitude_unit(sweep_tables, tmp_path):
    volts_table = pd.read_csv(write_eeg_cohort(tmp_path, range(100, 110)))
    table = write_eeg_cohort(tmp_path, [110], volts=10)
    with pytest.raises(brainmgf.InputError, match="seems to have other units"):
        brainmgf.predict(sweep_tables.folder, table, "band_power")
    assert len(brainmgf.predict(sweep_tables.folder, table, "ridge")) == 2
    pd.concat([volts_table, pd.read_csv(table)]).to_csv(table, index=False)
    assert "110_raw.fif: its amplitude differs" in get_input_error(
        create_study_content(table, ["band_power"], DATA)
    )
    build_design(create_study_content(table, ["ridge"], DATA))
