"""scikit-learn's estimators as variants."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, SVR

import brainmgf
from support.helpers import (
    create_small_data,
    create_small_fit,
    create_study_content,
    get_input_error,
)
from trainables.inference.checkpoint import predict_rows
from trainables.models.estimator import has_serialised_estimator
from trainables.targets import BinaryTarget, MulticlassTarget, RegressionTarget
from trainables.training.batch_runner import run_batch
from trainables.types import Split, UnusableCheckpointError

DATA, ROWS = create_small_data(), np.arange(30)
BINARY_LABELS, MULTICLASS_LABELS, AGES = (
    ROWS % 2,
    ROWS % 2 * (1 + ROWS // 2 % 2),
    40 + 10 * (ROWS % 2) + ROWS / 30,
)


def fit_estimator(model, labels, target, data=DATA, modalities=("eeg", "fmri"), **settings):
    split = Split(ROWS[:18], ROWS[18:24], ROWS[24:], labels, ROWS, target)
    fit = dataclasses.replace(
        create_small_fit(f"sklearn.{model}", modalities, **settings), split=split
    )
    ((_, result),) = run_batch(data, [fit], torch.device("cpu"))
    assert result.status == "finished", result.error
    return fit, result


def test_matches_sklearn_on_standardised_outer_training_set():
    x = np.array([matrix[np.triu_indices(12, 1)] for matrix in DATA["fmri"].pearson], float)
    x = (x - x[:24].mean(0)) / np.sqrt(x[:24].var(0).mean())
    _, result = fit_estimator(
        "svm:SVC", BINARY_LABELS, BinaryTarget(), modalities=("fmri",), C=3, gamma=0.01
    )
    expected = SVC(C=3, gamma=0.01).fit(x[:24], BINARY_LABELS[:24]).decision_function(x[24:])
    assert np.corrcoef(BinaryTarget().convert_to_logits(result.test), expected)[0, 1] > 1 - 1e-6

    _, result = fit_estimator("svm:SVR", AGES, RegressionTarget(), modalities=("fmri",))
    mean, deviation = AGES[:24].mean(), AGES[:24].std()
    expected = SVR().fit(x[:24], (AGES[:24] - mean) / deviation).predict(x[24:]) * deviation + mean
    np.testing.assert_allclose(result.test, expected, atol=1e-2)


@pytest.mark.parametrize(
    ("model", "labels", "target", "settings"),
    [
        (
            "svm:SVC",
            MULTICLASS_LABELS,
            MulticlassTarget(3),
            {"kernel": "linear"},
        ),  # one-vs-one voting is not linear
        ("svm:SVC", BINARY_LABELS, BinaryTarget(), {"kernel": "linear"}),
        ("svm:LinearSVC", MULTICLASS_LABELS, MulticlassTarget(3), {}),
        ("ensemble:RandomForestClassifier", BINARY_LABELS, BinaryTarget(), {"n_estimators": 15}),
        (
            "neighbors:KNeighborsClassifier",
            MULTICLASS_LABELS,
            MulticlassTarget(3),
            {"n_neighbors": 3},
        ),
        ("ensemble:GradientBoostingRegressor", AGES, RegressionTarget(), {"n_estimators": 9}),
        ("linear_model:ElasticNet", AGES, RegressionTarget(), {"alpha": 0.1}),
    ],
)
def test_estimator_trains_with_missing_modalities_and_reloads(model, labels, target, settings):
    data = {
        m: dataclasses.replace(graphs, present=i != ROWS % 7)
        for i, (m, graphs) in enumerate(DATA.items())
    }
    fit, result = fit_estimator(model, labels, target, data, **settings)
    effect = 1 - np.array(result.test)[:, 0] if target.output_count > 1 else result.test
    assert (
        BinaryTarget().compute_score(BINARY_LABELS[24:], effect) > 0.85
    )  # odd rows have the effect for every target
    reloaded_predictions = predict_rows(data, fit, result.weights, fit.split.test)
    np.testing.assert_allclose(next(iter(reloaded_predictions.values())), result.test, atol=1e-5)
    is_linear = model in ("svm:LinearSVC", "linear_model:ElasticNet") or (
        model == "svm:SVC" and target.output_count == 1
    )
    assert has_serialised_estimator(result.weights) != is_linear
    assert fit_estimator(model, labels, target, data, **settings)[1].test == result.test


def test_rejects_checkpoint_with_non_sklearn_types():
    fit, result = fit_estimator("svm:SVC", BINARY_LABELS, BinaryTarget())
    untrusted_estimator = np.frombuffer(
        skops.io.dumps(FunctionTransformer(create_small_data)), np.uint8
    )
    with pytest.raises(UnusableCheckpointError, match=r"helpers\.create_small_data"):
        predict_rows(DATA, fit, result.weights | {"estimator": untrusted_estimator}, ROWS)


def test_study_searches_estimator_and_predicts(cohort, tmp_path, in_process):
    variants = [{"name": "svm", "model": "sklearn.svm:SVC", "kernel": "linear"}]
    content = create_study_content(cohort, variants, search={"space": {"C": [0.001, 1]}})
    tables = brainmgf.run(content, tmp_path / "out")
    assert {*tables.fits["C"]} == {0.001, 1} and tables.summary["auc_mean"].item() > 0.9
    predictions = brainmgf.predict(tmp_path / "out", cohort, "svm")
    assert ((predictions["probability"] > 0.5) == (pd.read_csv(cohort)["label"] == "drug")).all()
    assert brainmgf.run(tmp_path / "out/study.yaml", tmp_path / "out").trained == 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"model": "sklearn.svm:SVCC"}, "sklearn.svm:SVC"),
        ({"model": "sklearn.svm:SVR"}, "cannot predict labels"),
        ({"model": "sklearn.decomposition:PCA"}, "makes no predictions"),
        ({"model": "sklearn.pipeline:Pipeline"}, "not a standalone estimator"),
        ({"model": "sklearn.svm:SVC", "kernel": "lineal"}, "'kernel' parameter"),
        ({"model": "sklearn.svm:SVC", "gama": 1}, "gamma"),
    ],
)
def test_rejects_invalid_estimator_before_training(cohort, entry, message):
    assert message in get_input_error(create_study_content(cohort, [{"name": "svm"} | entry]))
