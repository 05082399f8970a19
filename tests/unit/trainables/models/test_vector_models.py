"""Models of band power, the filter bank and feature vectors, with missing data and covariates."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from support.helpers import create_small_data, create_small_fit
from trainables.inference.attribution import compute_attributions
from trainables.inference.checkpoint import predict_rows
from trainables.linear.kernel_ridge import PENALTIES
from trainables.models.ridge import predict_band_power, predict_filter_bank
from trainables.preprocessing.vectors import compute_log_covariances, compute_log_power
from trainables.targets import BinaryTarget, MulticlassTarget, RegressionTarget
from trainables.training.batch_runner import run_batch
from trainables.types import Covariates, Graphs, Split

CPU, ROWS = torch.device("cpu"), np.arange(60)
LEVELS = ROWS % 3
TARGETS = {
    BinaryTarget(): 1 * (LEVELS > 0),
    MulticlassTarget(3): LEVELS,
    RegressionTarget(): 20.0 + 10 * LEVELS,
}
COVARIATES = Covariates(np.c_[ROWS // 3 % 2, np.sin(ROWS)], (True, False), ROWS)


def create_data():
    """Return modalities in which power and features follow `LEVELS`, and connectivity does not."""
    rng, is_present = np.random.default_rng(0), ROWS % 7 > 0
    signals = 1e-5 * rng.normal(size=(60, 5, 4, 100))
    signals[:, 2, :2] *= (1.0 + LEVELS)[:, None, None]
    covariances = (signals @ signals.mT / 100 * is_present[:, None, None, None]).astype("f4")
    pearson = np.array([np.corrcoef(np.hstack(list(bands[:2]))) for bands in signals], "f4")
    vectors = (rng.normal(size=(60, 7)) + 2 * LEVELS[:, None] + 50) * 10.0 ** np.arange(-3, 4)
    empty = np.zeros((60, 0, 0), "f4")
    return {
        "eeg": Graphs(pearson, pearson, np.full(60, 0.1), is_present, COVARIATES, covariances),
        "thickness": Graphs(empty, empty, None, ROWS % 7 != 1, COVARIATES, None, vectors),
        "fmri": replace(create_small_data(60, {"fmri": 5})["fmri"], covariates=COVARIATES),
    }


DATA = create_data()


def run_fit(model, modalities, target, data=DATA, labels=None, **settings):
    rows = ROWS[np.any([data[m].has_modality(ROWS) for m in modalities], 0)]
    labels = TARGETS[target] if labels is None else labels
    split = Split(rows[:30], rows[30:-15], rows[-15:], labels, ROWS, target)
    fit = replace(create_small_fit(model, modalities, **settings), split=split)
    ((_, result),) = run_batch(data, [fit], CPU)
    assert result.status == "finished", result.error
    return fit, result


@pytest.mark.parametrize(
    ("target", "adjust"),
    [(BinaryTarget(), None), (MulticlassTarget(3), "regress"), (RegressionTarget(), "combat")],
    ids=["binary", "multiclass-regress", "number-combat"],
)
@pytest.mark.parametrize(
    ("model", "modalities"),
    [
        *((model, ("eeg",)) for model in ["band_power", "filter_bank", "plus"]),
        *((model, ("thickness",)) for model in ["ridge", "linear", "plus", "SVM", "KNN"]),
        *((model, ("eeg", "fmri", "thickness")) for model in ["ridge", "plus", "SVM"]),
    ],
    ids=str,
)
def test_checkpoint_reproduces_predictions_that_follow_the_target(
    model, modalities, target, adjust
):
    model = {
        "SVM": f"sklearn.svm:LinearSV{'C' if target.class_count else 'R'}",
        "KNN": f"sklearn.neighbors:KNeighbors{'Classifier' if target.class_count else 'Regressor'}",
    }.get(model, model)
    fit, result = run_fit(model, modalities, target, adjust=adjust)
    assert target.compute_score(fit.split.labels[fit.split.test], result.test) > 0.7
    restored = predict_rows(DATA, fit, result.weights, fit.split.test)
    np.testing.assert_allclose(next(iter(restored.values())), result.test, atol=1e-4, rtol=1e-5)
    if ":" not in model:
        names = {
            name for name in compute_attributions(DATA, fit, result.weights, CPU) if "edges" in name
        }
        expected = set() if model == "band_power" else {*modalities} - {"thickness"}
        assert names == {f"edges.{modality}" for modality in expected}


def test_ridge_on_features_equals_scikit_learn_with_a_scaler_of_the_training_set():
    fit, result = run_fit("ridge", ("thickness",), RegressionTarget())
    train, vectors = list(fit.split.outer_train), DATA["thickness"].vectors
    scaled = StandardScaler().fit(vectors[train]).transform(vectors) / np.sqrt(7)
    ridge = RidgeCV(PENALTIES).fit(scaled[train], fit.split.labels[train])
    np.testing.assert_allclose(result.test, ridge.predict(scaled[fit.split.test]), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "predict_permutations"),
    [("band_power", predict_band_power), ("filter_bank", predict_filter_bank)],
)
def test_batched_permutations_equal_single_fits(model, predict_permutations):
    rng = np.random.default_rng(0)
    label_vectors = np.array([rng.permutation(TARGETS[BinaryTarget()]) for _ in range(3)])
    fits = [
        run_fit(model, ("eeg",), BinaryTarget(), labels=y, adjust="regress") for y in label_vectors
    ]
    actual = predict_permutations(DATA, ["eeg"], fits[0][0].split, label_vectors, "regress")
    np.testing.assert_allclose(actual, [result.test for _, result in fits], atol=1e-6)


def test_an_isolated_channel_gets_the_mean_log_power():
    covariances = np.diag([1e-12, 1e-10, 0])[None]
    np.testing.assert_allclose(compute_log_power(covariances)[:, 0], np.log([1e-12, 1e-10, 1e-11]))
    assert np.log(1e-12) < compute_log_covariances(covariances)[2, 2] < np.log(1e-10)
