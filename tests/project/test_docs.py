"""Run the examples in the docs. Each study file gets a small cohort with the columns that it names."""

import json
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig

import jsonschema
import mne
import nibabel
import numpy as np
import pandas as pd
import pytest

import brainmgf
from brainmgf import cli
from brainmgf.config.loader import parse_yaml
from brainmgf.report.writer import format_yaml
from brainmgf.tracking.ui.launcher import Server
from support import trees
from support.helpers import (
    ROOT,
    create_study_content,
    edit_table,
    simulate_series,
    write_cohort,
    write_study,
)

PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def list_code_blocks(language):
    return [
        block
        for text in PAGES.values()
        for block in re.findall(f"```{language}\n(.*?)```", text, re.S)
    ]


STUDIES = list_code_blocks("yaml") + [
    file.read_text() for file in [ROOT / "ablations.yaml", *sorted(ROOT.glob("examples/*.yaml"))]
]


@pytest.fixture(scope="module")
def recordings_directory(tmp_path_factory):
    """Twenty recordings of each kind."""
    directory, rng = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)
    for row in range(20):
        np.save(directory / f"{row}.npy", simulate_series(rng, 6))
        nibabel.save(
            trees.simulate_bold(row, volumes=110),
            directory / f"sub-{row}_space-MNI152NLin6Asym_desc-preproc_bold.nii.gz",
        )
        trees.write_confounds(directory / f"sub-{row}_desc-confounds_timeseries.tsv", 110)
        info = mne.create_info(trees.CHANNELS, 100, "eeg")
        mne.io.RawArray(simulate_series(rng, 8, samples=6000).T, info, verbose="error").save(
            directory / f"{row}_raw.fif", verbose="error"
        )
    return directory


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("text", STUDIES, ids=range(len(STUDIES)))
def test_every_study_file_fits_the_schema_and_checks(
    text, recordings_directory, tmp_path, monkeypatch
):
    content = parse_yaml(text, "the docs")
    if "cohort" not in content.get("data", {}):  # a few lines to add to a study
        labels = {} if "target" in content.get("data", {}) else {"labels": ["rest", "drug"]}
        content["data"] = {"cohort": "cohort.csv"} | labels | content.get("data", {})
        text = format_yaml(content)
    jsonschema.validate(content, json.loads((ROOT / "study.schema.json").read_text()))
    (tmp_path / "study.yaml").write_text(text)
    (tmp_path / "my_models.py").write_text((ROOT / "examples/my_models.py").read_text())
    (tmp_path / "regions.tsv").write_text("\n".join("abcdef"))
    data, cohort = content["data"], tmp_path / "cohort.csv"
    name = "sub-{}_space-MNI152NLin6Asym_desc-preproc_bold.nii.gz" if "atlas" in text else "{}.npy"
    labels = data.get("labels", ["0", "1"])
    table = pd.DataFrame(
        {
            "participant": np.arange(20) // len(labels),
            "label": np.arange(20) if "target" in data else np.resize(labels, 20),
            "site": np.arange(20) // len(labels) % 2,
        }
    )
    named_columns = [
        *data.get("outcomes", []),
        *data.get("covariates", []),
        *data.get("columns", []),
    ]
    for column in named_columns + ([data["family_from"]] if "family_from" in data else []):
        table[column] = table.get(column, table["participant"])
    for column in ("fmri", "eeg", "eeg_delta", "eeg_theta", "eeg_beta", "eeg_gamma", "dti", "meg"):
        template = "{}_raw.fif" if column == "eeg" and "band:" in text else name
        table[column] = [recordings_directory / template.format(row) for row in range(20)]
    table.to_csv(cohort, index=False)
    if "files:" in text:
        for row in table.itertuples():
            name = f"matrices/sub-{row.participant:03}_{row.label}_conn.csv"
            np.savetxt(trees.create_parents(tmp_path / name), np.load(row.fmri))
    if "atlas" in text:
        atlas = trees.write_atlas(tmp_path).rename(
            trees.create_parents(tmp_path / "atlases/aal.nii.gz")
        )
        monkeypatch.setattr("brainmgf.data.readers.atlas.fetch_default_atlas", lambda _: str(atlas))
    elif "label_from" in data:
        cohort = trees.write_bids_tree(tmp_path / "bids", "xcp_d")
    assert brainmgf.check(
        tmp_path / "study.yaml", cohort=None if data["cohort"] == "simulated" else cohort
    ).fits


def test_every_command_shown_runs(cohort, tmp_path, monkeypatch, in_process):
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(
        "brainmgf.tracking.ui.launcher.launch_ui", lambda *_: Server("", tmp_path)
    )  # test_report.py starts the real one
    commands = re.findall(
        r"(?m)(?:^|`)(?:brainmgf|python -m platform\.(?=sweep)) ?([a-z]+ [^`#\n]+)",
        "".join(PAGES.values()),
    )
    assert len(commands) > 10
    for index, line in enumerate(commands):
        (tmp_path / str(index)).mkdir()
        monkeypatch.chdir(tmp_path / str(index))
        line = re.sub(r"(?<!--out )results/\w+", "results/test", line)
        arguments = shlex.split(re.sub(r"ablations\.yaml|examples/\S+\.yaml", "study.yaml", line))
        arguments = [
            str(cohort) if previous == "--cohort" or argument == "new.csv" else argument
            for previous, argument in zip(["", *arguments], arguments, strict=False)
        ]
        if "elsewhere.csv" in arguments:
            external_cohort = write_cohort(tmp_path / str(index), 6, seed=1)
            edit_table(external_cohort, lambda t: t.assign(participant="other" + t["participant"]))
            external_cohort.rename("elsewhere.csv")
        if arguments[0] != "init":
            variants = ["brain_mgf", {"name": "mine", "base": "linear"}]
            write_study(tmp_path / str(index), create_study_content(cohort, variants))
        if "results/test" in arguments:
            brainmgf.run("study.yaml")
        assert cli.main(arguments) == 0, line
    write_study(tmp_path, create_study_content(cohort))
    monkeypatch.chdir(tmp_path)
    for code in list_code_blocks("python"):
        exec(code)


def test_generated_files_are_current_and_links_resolve():
    for path, text in runpy.run_path(str(ROOT / "docs/reference.py"))["render_files"]().items():
        assert path.read_text() == text, "run python docs/reference.py"
    for page, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_wheel_runs_a_study_to_its_report_outside_the_checkout(cohort, tmp_path):
    """The new environment borrows our dependencies, but not our editable install."""
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, site = tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/*/site-packages"))
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "-q",
            "--no-deps",
            "--no-index",
            *tmp_path.glob("*.whl"),
        ],
        check=True,
    )
    (site / "a_borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run_command(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=400)

    assert run_command(python, "-c", "import trainables; print(trainables.__file__)").startswith(
        str(site)
    )
    run_command(tmp_path / "env/bin/brainmgf", "init", "--cohort", cohort)
    assert "Table 1" in run_command(
        python,
        "-m",
        "platform.sweep",
        "study.yaml",
        "--set",
        "variants=[linear, chance]",
        "--workers",
        "1",
    )
    assert "linear scored highest" in (tmp_path / "results/study/report.html").read_text()
