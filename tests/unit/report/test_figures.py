"""The content of the figures, for a numeric and a multiclass target. All data are simulated."""

import re

import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import brainmgf
from brainmgf.report.figures.common import FIGURES
from brainmgf.report.umap_projection import project_embeddings
from brainmgf.utils.processes import open_process_pool
from support.cohorts import NUMBER, STATES, write_labelled_cohort
from support.helpers import create_study_content, open_results

pytestmark = pytest.mark.usefixtures("in_process")


def get_figure_names(tables):
    assert not tables.warnings
    return {file.stem for file in tables.folder.glob("figures/*.png")}


def test_regression_figure_plots_predictions_despite_missing_modalities(tmp_path):
    age = np.random.default_rng(1).uniform(20, 80, 36).round(1)
    cohort = write_labelled_cohort(
        tmp_path, age, age / 50, lacks=lambda row, m: m == "eeg" and row % 9 == 0
    )
    content = create_study_content(
        cohort, ["eeg", "ridge", "chance"], NUMBER | {"missing": "keep"}, report=True
    )
    tables = brainmgf.run(content, tmp_path / "out")
    assert get_figure_names(tables) == {
        "scores",
        "predicted",
        "edges",
        "regions",
        "learning",
        "umap",
    }
    figure, _ = FIGURES["predicted"](open_results(tables), tables, "all")
    assert [axes.get_title() for axes in figure.axes] == ["eeg", "ridge"]
    for axes in figure.axes:
        predictions = tables.predictions[
            tables.predictions["variant"] == axes.get_title()
        ].sort_values("row")
        assert axes.lines[0].get_xydata() == pytest.approx(
            np.c_[age[predictions["row"]], predictions["prediction"]]
        )
    assert "AUC" not in re.sub('src="[^"]*"', "", (tables.folder / "report.html").read_text())
    planted = tables.edges.query("variant == 'ridge' and modality == 'fmri'").head(3)
    assert {*planted["node_b"]} == {"2", "3"} and {*planted["stronger_in"]} == {"higher label"}


def test_multiclass_figures_have_a_curve_per_label_and_a_confusion_matrix(tmp_path):
    cohort = write_labelled_cohort(
        tmp_path, STATES * 12, [0, 0.25, 0.5] * 12, participants=np.repeat(range(12), 3)
    )
    variants = ["linear", {"name": "brain_mgf_plus", "branches": "linear"}]
    tables = brainmgf.run(
        create_study_content(cohort, variants, {"labels": STATES}, report=True), tmp_path / "out"
    )
    assert get_figure_names(tables) >= {"roc", "calibration", "confusion"}
    results, predictions = open_results(tables), tables.predictions.query("variant == 'linear'")

    matrix = FIGURES["confusion"](results, tables, "all")[0].axes[0].images[0].get_array()
    expected = metrics.confusion_matrix(
        predictions["label"], predictions["called"], labels=STATES, normalize="true"
    )
    assert np.asarray(matrix) == pytest.approx(100 * expected) and expected.trace() < 3

    curves = FIGURES["roc"](results, tables, "all")[0].axes[0].lines
    for label, curve in zip(STATES, curves, strict=False):
        aucs = [
            metrics.roc_auc_score(fold["label"] == label, fold[f"probability_{label}"])
            for _, fold in predictions.groupby("fold")
        ]
        assert curve.get_label().strip() == label
        assert metrics.auc(*curve.get_data()) == pytest.approx(np.mean(aucs), abs=0.01)

    # This gate gives every recording the same weight, so the Wilcoxon test is undefined.
    legend = FIGURES["gates"](results, tables, "all")[0].legends[0]
    assert [text.get_text() for text in legend.get_texts()] == ["not tested", "mean"]


def test_projection_preserves_neighbours_and_accepts_degenerate_embeddings():
    digits = load_digits().data[:120].astype("f4")
    with open_process_pool(1) as pool:
        projected, *degenerate = pool.submit(
            project_embeddings, [digits, digits[:8], np.zeros((20, 4), "f4")]
        ).result()
    # umap-learn 0.6.1 reaches 0.978 on these, with a plain import.
    assert trustworthiness(digits, projected, n_neighbors=10) > 0.97
    assert all(np.isfinite(points).all() for points in degenerate)
