"""Time every command, model, target and search method at two sizes: features.py [PART ...]."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import measure_process, print_row
from growth import write_study
from make_cohort import write_cohort

from brainmgf.utils.processes import SINGLE_THREAD_ENVIRONMENT, kill_descendants

PARTICIPANT_COUNTS = {"24 recordings": 12, "1,200 recordings": 600}  # the paper has about 60
CLI = [Path(sys.executable).with_name("brainmgf")]
STUDY = {
    "data": {"cohort": "cohort.csv", "labels": ["baseline", "drug"]},
    "variants": ["brain_mgf", "linear", "chance"],
    "settings": {"epochs": 2},
    "validation": {"inner_folds": 1},
}
# Each command line, and its Python equivalent. They run in this order, and share a cache.
COMMANDS = {
    "init": ("init {0}/new.yaml --cohort cohort.csv", "init('{0}/new.yaml', 'cohort.csv')"),
    "check, from an empty cache": ("check study.yaml", "check('study.yaml')"),
    "check again": ("check study.yaml", "check('study.yaml')"),
    "prepare": ("prepare study.yaml --out {0}/prepared", "prepare('study.yaml', '{0}/prepared')"),
    "sweep --smoke": ("sweep study.yaml --smoke", "run('study.yaml', smoke=True)"),
    "sweep, with the first report": (
        "sweep study.yaml --out {0}/out",
        "run('study.yaml', '{0}/out')",
    ),
    "sweep again": ("sweep study.yaml --out {0}/out", "run('study.yaml', '{0}/out')"),
    "summarise": ("summarise {0}/out", "summarise('{0}/out')"),
    "predict, every recording": (
        "predict {0}/out cohort.csv --variant brain_mgf",
        "predict('{0}/out', 'cohort.csv', 'brain_mgf')",
    ),
    # The external cohort has another seed, so it is out of distribution and needs --extrapolate.
    "evaluate, on 24 other recordings": (
        "evaluate {0}/out ../others/cohort.csv --variant brain_mgf --out {0}/evaluated --extrapolate",
        "evaluate('{0}/out', '../others/cohort.csv', 'brain_mgf', out='{0}/evaluated', extrapolate=True)",
    ),
    "export": (
        "export {0}/out --variant brain_mgf --out {0}/model",
        "export('{0}/out', 'brain_mgf', out='{0}/model')",
    ),
    "ui, until it answers": ("ui {0}/out", "ui('{0}/out')"),
}


def write_cohorts(temporary_directory: Path) -> list[Path]:
    directories = [
        temporary_directory / str(participant_count)
        for participant_count in PARTICIPANT_COUNTS.values()
    ]
    for directory in (directory for directory in directories if not directory.exists()):
        write_cohort(directory, int(directory.name), seed=7)
        (directory / "study.yaml").write_text(json.dumps(STUDY))
    return directories


def time_commands(temporary_directory: Path) -> None:
    directories = write_cohorts(temporary_directory)
    external_cohort = write_cohort(temporary_directory / "others", 12, seed=8)
    table = pd.read_csv(external_cohort)
    table.assign(participant="other " + table["participant"]).to_csv(external_cohort, index=False)
    print_row(
        "command, s",
        *(
            f"{size}, {interface}"
            for size in PARTICIPANT_COUNTS
            for interface in ("command line", "Python")
        ),
    )
    for name, (command_line, call) in COMMANDS.items():
        seconds = []
        for directory in directories:
            os.chdir(directory)
            for interface, command in {
                "line": [*CLI, *command_line.format("line").split()],
                "python": [
                    sys.executable,
                    "-c",
                    f"import brainmgf; brainmgf.{call.format('python')}",
                ],
            }.items():
                if name.startswith("ui"):
                    seconds.append(time_first_output(command))
                else:
                    seconds.append(
                        measure_process(command, directory / interface / "cache").seconds
                    )
        print_row(name, *seconds)


def time_first_output(command: list[object]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline()
        seconds = time.perf_counter() - start
        kill_descendants(process.pid)
        process.kill()
    return seconds


def time_models(temporary_directory: Path) -> None:
    """Time one fold on one core, as in a worker. No model reuses another's cached values."""
    os.environ.update(SINGLE_THREAD_ENVIRONMENT, BRAINMGF_CACHE=str(temporary_directory / "cache"))
    from brainmgf.config.loader import load_study
    from brainmgf.config.models import get_built_in_variants
    from brainmgf.execution.jobs import AttributionJob, TrainingJob
    from brainmgf.execution.runner import run_jobs
    from brainmgf.planning.plan import Plan
    from brainmgf.planning.stages import make_design

    user_variant = {
        "model": f"{Path(__file__).parent.parent}/examples/my_models.py:MyNet",
        "density": 0.1,
    }
    conv_ablation = {
        "base": "brain_mgf",
        "ablate": {"conv": ["plain", "gcn", "gat", "gin", "sage"]},
    }
    non_edge_variants = ("covariates", "band_power", "filter_bank")
    edge_variants = [name for name in get_built_in_variants() if name not in non_edge_variants]
    overrides = {"variants": [*edge_variants, conv_ablation, user_variant]}
    directories = write_cohorts(temporary_directory)
    designs = [
        make_design(*load_study(path / "study.yaml", None, overrides)) for path in directories
    ]
    fits = [
        {search.variant.name: fit for search, fit in Plan(design).plan_next_fits({}, lambda _: [])}
        for design in designs
    ]
    print_row(
        "model, s",
        *(
            f"{size}, {work}"
            for size in PARTICIPANT_COUNTS
            for work in ("two epochs", "explaining")
        ),
    )
    for name in fits[0]:
        seconds = []
        for design, fit in [(designs[0], fits[0]), *zip(designs, fits, strict=True)]:
            job = TrainingJob(id=name, fit=fit[name])
            for step in ("train", "explain"):
                data, start = design.cohort.stack_graphs(), time.perf_counter()
                ((_, result),) = run_jobs(data, [job])
                assert not result.error, result.error
                seconds.append(time.perf_counter() - start)
                if step == "train":
                    job = AttributionJob.from_training_job(job, result.weights)
        print_row(name, *seconds[2:])  # the first round includes the imports


def time_targets(temporary_directory: Path) -> None:
    """Time sweeps of `ridge` and `brain_mgf` from cached graphs, without a report."""
    three_class_data = {"label_from": "three", "labels": ["a", "b", "c"]}
    studies = {
        "two labels": {},
        "three labels": {"data": three_class_data},
        "a number": {"data": {"label_from": "age", "labels": None, "target": "number"}},
        "a third lack EEG": {
            "data": {"missing": "keep", "modalities": {"eeg": {"column": "some"}, "fmri": {}}}
        },
        "site and age regressed": {"data": {"covariates": ["site", "age"]}},
        "the same by ComBat": {
            "data": {"covariates": ["site", "age"]},
            "settings": {"adjust": "combat"},
        },
    }
    directories = write_cohorts(temporary_directory)
    for directory in directories:
        table = pd.read_csv(directory / "cohort.csv")
        participant_indices = pd.factorize(table["participant"])[0]
        table["three"], table["site"] = np.array([*"abc"])[table.index % 3], participant_indices % 2
        table["age"] = np.random.default_rng(0).uniform(20, 80, len(table))[participant_indices]
        table["some"] = table["eeg"].where(participant_indices % 3 > 0)
        table.to_csv(directory / "more.csv", index=False)
        measure_process([*CLI, "check", directory / "study.yaml"], temporary_directory / "cache")
    print_row("study, s", *PARTICIPANT_COUNTS)
    for name, sections in studies.items():
        content = STUDY | {key: STUDY[key] | value for key, value in sections.items()}
        content |= {"variants": ["ridge", "brain_mgf"], "report": False}
        seconds = []
        for directory in directories:
            (study_path := directory / "more.yaml").write_text(json.dumps(content))
            command = [
                *CLI,
                "sweep",
                study_path,
                "--cohort",
                directory / "more.csv",
                "--out",
                directory / name,
            ]
            seconds.append(measure_process(command, temporary_directory / "cache").seconds)
        print_row(name, *seconds)


def time_searches(temporary_directory: Path) -> None:
    """Time searches of single-step fits, so that sampling, scheduling and recording dominate."""
    print_row(
        "search, s", *(f"{n} fits{suffix}" for n in (100, 1000) for suffix in ("", ", run again"))
    )
    lr_range = {"low": 1e-4, "high": 1e-2, "log": True}
    for name in ("grid", "random", "tpe", "tpe, pruned"):
        seconds = []
        for trial_count in (20, 200):
            search = {
                "method": name.split(",")[0],
                "trials": trial_count,
                "prune": "pruned" in name,
            }
            if name == "grid":
                search = {"space": {"lr": lr_range | {"points": trial_count}}}
            study = write_study(
                temporary_directory / f"{name}{trial_count}",
                24,
                8,
                search=search,
                settings={"epochs": 1, "lr": 1e-4},
                validation={"inner_folds": 1},
            )
            command = [*CLI, "sweep", study, "--out", study.with_name("out")]
            seconds += [
                measure_process(command, temporary_directory / "cache").seconds for _ in range(2)
            ]
        print_row(name, *seconds)


if __name__ == "__main__":
    parts = {
        "commands": time_commands,
        "models": time_models,
        "targets": time_targets,
        "search": time_searches,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    with tempfile.TemporaryDirectory() as directory:
        for part in parser.parse_args().parts:
            parts[part](Path(directory))
