"""Parsing and validation of the study file."""

import re
import resource
import subprocess
import sys

import pytest

import brainmgf
from brainmgf.config.loader import load_study
from brainmgf.planning.plan import Plan
from brainmgf.tracking.manifest_builder import dump_study_with_defaults
from support.helpers import (
    ROOT,
    build_design,
    create_study_content,
    get_input_error,
    run_cli,
    write_cohort,
    write_study,
)


def resolve_variants_by_name(content):
    return {variant.name: variant for variant in build_design(content).variants}


def list_fits(content):
    return [fit for _, fit in Plan(build_design(content)).plan_next_fits({}, lambda _: [])]


def test_load_study_parses_scalars_paths_and_overrides(tmp_path):
    (tmp_path / "my.yaml").write_text(
        "data: {cohort: sub/c.csv, labels: [no, 1]}\nsettings: {lr: 3e-4}\nsearch:\n"
    )
    loaded, _, errors = load_study(tmp_path / "my.yaml", overrides={"validation.group_by": None})
    assert not errors
    assert (loaded.name, loaded.settings.lr, loaded.data.labels) == ("my", 0.0003, ["no", "1"])
    assert loaded.data.cohort == str(tmp_path / "sub/c.csv") and loaded.validation.group_by is None


def test_precedence_is_variant_then_search_then_settings(cohort):
    entries = [
        "brain_mgf",
        {"name": "pinned", "base": "brain_mgf", "density": 0.9},
        "no_edges",
        "linear",
        "braingnn",
    ]
    content = create_study_content(
        cohort,
        entries,
        settings={"density": 0.5, "depth": 2},
        search={"space": {"density": [0.1, 0.2]}},
    )
    variants_by_name = resolve_variants_by_name(content)
    assert [list(variant.space) for variant in variants_by_name.values()] == [
        ["density"],
        [],
        [],
        [],
        ["density"],
    ]
    assert (
        variants_by_name["pinned"].fixed_settings["density"] == 0.9
        and variants_by_name["pinned"].fixed_settings["depth"] == 2
    )
    assert (
        variants_by_name["linear"].fixed_settings == {}
        and variants_by_name["braingnn"].fixed_settings["lr"] == 0.01
    )
    assert len(list_fits(content)) == 3 * (3 + 1 + 1 + 1 + 3)  # density 0.5 is a candidate too


def test_ablate_creates_one_variant_per_change(cohort):
    entry = {
        "base": "brain_mgf",
        "ablate": {"density": [0.1, 0.2], "edges": ["none"], "modalities": [["eeg"]]},
    }
    variants_by_name = resolve_variants_by_name(create_study_content(cohort, [entry]))
    changes = ["density=0.1", "density=0.2", "edges=none", "modalities=eeg"]
    assert list(variants_by_name) == ["brain_mgf", *(f"brain_mgf[{change}]" for change in changes)]
    base = variants_by_name.pop("brain_mgf").settings.items()
    assert [dict(variant.settings.items() - base) for variant in variants_by_name.values()] == [
        {"density": 0.1},
        {"density": 0.2},
        {"edges": "none"},
        {},
    ]
    assert {variant.compare_to for variant in variants_by_name.values()} == {"brain_mgf"}


def test_ablated_variants_inherit_compare_to(cohort):
    entry = {"base": "brain_mgf", "compare_to": "no_edges", "ablate": {"density": [0.1]}}
    variants_by_name = resolve_variants_by_name(create_study_content(cohort, ["no_edges", entry]))
    assert (
        variants_by_name["brain_mgf[density=0.1]"].compare_to
        == variants_by_name["brain_mgf"].compare_to
        == "no_edges"
    )


def test_settings_of_invalid_entry_are_not_reported_as_unknown(cohort):
    entry = {"model": f"{ROOT}/examples/my_models.py:MyNet", "tasks": ["sleep"]}
    message = get_input_error(
        create_study_content(cohort, [entry], search={"space": {"hops": [1, 2]}})
    )
    assert "no task sleep" in message and "hops" not in message


def test_default_variants_include_paper_models_and_controls(cohort):
    content = create_study_content(cohort) | {"variants": None}
    expected = {
        "gcn",
        "braingnn",
        "brainnetcnn",
        "brain_mgf",
        "brain_mgf_plus",
        "chance",
        "linear",
        "ridge",
        "tangent",
        "global_mean",
        "no_edges",
    }
    assert resolve_variants_by_name(content).keys() == expected | {
        "eeg",
        "fmri",
        "late_fusion",
        "no_gate",
    }
    content["data"]["modalities"] = ["fmri"]
    assert resolve_variants_by_name(content).keys() == expected


@pytest.mark.parametrize("participant_count", [299, 300])
def test_baselines_use_published_settings_only_in_large_cohorts(participant_count, tmp_path):
    training_settings = {"mixup": 1.0, "lr_schedule": "cosine", "stop_on": "auc"}
    override_entry = {"name": "plain", "model": "bnt", "heads": 2, "mixup": 0}
    cohort = write_cohort(tmp_path, participant_count, {"fmri": 1})
    content = create_study_content(cohort, ["brainnetcnn", "bnt", "brain_mgf", override_entry])
    actual = {
        name: {
            key: value for key, value in variant.fixed_settings.items() if key in training_settings
        }
        for name, variant in resolve_variants_by_name(content).items()
    }
    expected = training_settings if participant_count == 300 else {}
    assert actual["brainnetcnn"] == actual["bnt"] == expected and not actual["brain_mgf"]
    assert actual["plain"] == {key: value for key, value in expected.items() if key != "mixup"}
    completed_study = write_study(tmp_path, dump_study_with_defaults(build_design(content)))
    assert [fit.id for fit in list_fits(completed_study)] == [fit.id for fit in list_fits(content)]


def test_conditional_dimension_expands_only_matching_candidates(cohort):
    space = {
        "conv": ["gcn", "gat"],
        "depth": {"low": 1, "high": 3, "when": {"conv": "gat"}},
        "lr": {"low": 1e-4, "high": 1e-2, "log": True, "points": 3},
    }
    candidates = {
        (f.settings["conv"], f.settings["depth"], f.settings["lr"])
        for f in list_fits(create_study_content(cohort, search={"space": space}))
    }
    assert candidates == {
        (*shape, lr)
        for shape in [("gcn", 3), ("gat", 1), ("gat", 2), ("gat", 3)]
        for lr in (1e-4, 1e-3, 1e-2)
    } | {("graphconv", 3, 5e-4)}


@pytest.mark.parametrize(
    "search", [{"space": {"lr": [1e-3, 1e-2]}}, {"space": "wide", "trials": 2}]
)
def test_resolved_study_has_same_fit_ids(cohort, tmp_path, search):
    content = create_study_content(cohort, search=search) | {"variants": None}
    completed_study = write_study(tmp_path, dump_study_with_defaults(build_design(content)))
    assert [fit.id for fit in list_fits(completed_study)] == [fit.id for fit in list_fits(content)]


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"varients": []}, "unknown key varients. Did you mean variants?"),
        ({"epochs": 3}, "unknown key epochs. It belongs under `settings`"),
        ({"validation": {"fold": 3}}, "unknown key validation.fold. Did you mean folds?"),
        ({"validation": {"folds": 1}}, "validation.folds: 1 is invalid"),
        ({"validation": {"group_by": "sight"}}, "no column sight. Did you mean site?"),
        ({"settings": {"epoks": 3}}, "unknown key settings.epoks. Did you mean epochs?"),
        ({"settings": {"dropout": 1.5}}, "settings.dropout: 1.5 is invalid"),
        (
            {"data": {"modalities": {"eeg": {"corp": [0, 1]}}}},
            "data.modalities.eeg.corp. Did you mean crop?",
        ),
        ({"data": {"tasks": ["music"]}}, "no recording has the task music"),
        ({"variants": ["brain_mfg"]}, "brain_mfg is unknown. Did you mean brain_mgf?"),
        ({"variants": ["eeg", "eeg"]}, "two variants are named eeg"),
        (
            {"variants": [{"name": "a", "base": "eeg", "densty": 0.1}]},
            "unknown key densty. Did you mean density?",
        ),
        (
            {"variants": [{"name": "a", "base": "eeg", "fusion": "mean"}]},
            "fusion would change nothing, as it has one modality",
        ),
        (
            {"variants": [{"name": "a", "base": "no_edges", "density": 0.1}]},
            "density would change nothing, as it has no edges",
        ),
        ({"variants": [{"name": "a", "base": "linear", "lr": 0.1}]}, "lr would change nothing"),
        (
            {"variants": [{"base": "eeg", "ablate": {"density": [0.4]}}]},
            "density: 0.4 would change nothing for eeg",
        ),
        (
            {"variants": ["no_gate", {"name": "a", "base": "brain_mgf", "fusion": "mean"}]},
            "a would be the same as no_gate",
        ),
        (
            {"variants": [{"name": "a", "base": "gcn", "modalities": ["eeg", "fmri"]}]},
            "it takes one modality",
        ),
        (
            {"variants": [{"name": "a", "model": "absent.py:Net"}]},
            "absent.py cannot be read as Python",
        ),
        (
            {"search": {"space": {"learning_rate": [1]}}},
            "unknown key learning_rate in search.space",
        ),
        ({"search": {"space": {"density": [0.1, 7]}}}, "search.space.density: 7 is invalid"),
        ({"search": {"space": {"lr": {"low": 0.1, "high": 0.2}}}}, "a grid cannot cover a range"),
        ({"search": {"space": {"lr": {"low": 0.1, "hihg": 0.2}}}}, "Did you mean high?"),
        ({"search": {"space": "wider"}}, "Did you mean wide?"),
        ({"reference": "linear"}, "reference: linear is not a variant of this study"),
    ],
)
def test_validation_error_names_cause_and_fix(cohort, change, expected_message):
    assert expected_message in get_input_error(create_study_content(cohort, **change))


def test_sweep_reports_study_and_data_errors_without_creating_output(own_cohort, tmp_path):
    (own_cohort.parent / "003_drug_eeg.npy").unlink()
    (own_cohort.parent / "004_drug_fmri.npy").write_bytes(b"\x93NUMPY")
    file = write_study(
        tmp_path, create_study_content(own_cohort, ["brain_mgf", "nogate"], validation={"seeed": 1})
    )
    process = run_cli("sweep", file, "--out", tmp_path / "out")
    assert (
        process.returncode == 2
        and "Traceback" not in process.stderr
        and not (tmp_path / "out").exists()
    )
    for part in (
        "4 errors",
        "validation.seeed",
        "nogate",
        "003_drug_eeg.npy",
        "004_drug_fmri.npy",
    ):
        assert part in process.stderr


@pytest.mark.parametrize("typo", [None, {"settings": {"epoks": 1}}, {"variants": ["nogate"]}])
def test_help_and_validation_errors_skip_heavy_imports(cohort, tmp_path, typo):
    argument = write_study(tmp_path, create_study_content(cohort, **typo)) if typo else "--help"
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "platform.sweep", argument],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    imported = set(re.findall(r"\| +(\w+)", process.stderr))
    assert process.returncode == (2 if typo else 0)
    assert "argparse" in imported and not imported & {"torch", "ray", "mlflow"}


def test_stdlib_platform_module_is_unchanged_in_other_programs():
    code = "import platform, sys; print(hasattr(platform, '__path__'), 'brainmgf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"


ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)
)
HUGE_GRID = ", ".join(
    f"{name}: {{low: 0.1, high: 0.5, points: 9999}}" for name in ("lr", "dropout", "density")
)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (ALIAS_BOMB, "too large or too deeply nested"),
        ("a: &a [*a]", "too large or too deeply nested"),
        ("a: " + "[" * 5000, "too large or too deeply nested"),
        ("#" * 300_000, "larger than 256,000 bytes"),
        (
            f"data: {{cohort: simulated}}\nsearch: {{space: {{{HUGE_GRID}}}}}",
            "the limit is 200,000",
        ),
        (
            "data: {cohort: simulated, modalities: {eeg: {nodes: 100000}}}",
            "less than or equal to 2000",
        ),
        ("data:\n\tcohort: x", "line 2: not valid YAML"),
        ("data: {cohort: a}\ndata: {cohort: b}", "duplicate key"),
    ],
    ids=lambda value: value[:20],
)
def test_rejects_oversized_or_malformed_study_within_memory_limit(tmp_path, text, expected_message):
    (tmp_path / "study.yaml").write_text(text)
    process = run_cli(
        "check",
        tmp_path / "study.yaml",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (10**9,) * 2),
    )
    assert process.returncode == 2 and expected_message in process.stderr


def test_init_writes_valid_study_and_never_overwrites(cohort, tmp_path):
    file = brainmgf.init(tmp_path / "new.yaml", cohort)
    assert "labels: [rest, drug]" in file.read_text()
    # 5 repeats of 5 folds, each with 5 networks on 5 inner folds and 4 closed-form models.
    assert brainmgf.check(file).fits == 5 * 5 * (5 * 5 + 4)
    with pytest.raises(brainmgf.InputError, match="never overwritten"):
        brainmgf.init(file)
