"""Sweeps on real Ray, with signals, crashes and memory leaks. BRAINMGF_KILLS=20 is the full test."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import brainmgf
from support.helpers import (
    SLOW_MODEL,
    assert_loopback_only,
    assert_same_tables,
    build_command,
    create_marked_environment,
    create_study_content,
    list_finished_fits,
    list_marked_processes,
    run_cli,
    search_mlflow_runs,
    wait_until,
    write_study,
)
from support.local_cluster import read_batch_log

KILL_COUNT = int(os.environ.get("BRAINMGF_KILLS", "3"))


@pytest.fixture
def start_sweep(unbroken, tmp_path):
    def start_sweep(*options, pause="1"):
        arguments = build_command("sweep", unbroken[0], "--out", tmp_path / "out", *options)
        return subprocess.Popen(
            arguments,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=create_marked_environment(tmp_path, PAUSE=pause),
        )

    yield start_sweep
    for process in list_marked_processes(tmp_path):
        process.kill()


def wait_for_more_fits(out):
    before = list_finished_fits(out)
    wait_until(lambda: list_finished_fits(out) > before)


def assert_completes(sweep, out, expected):
    stdout, stderr = sweep.communicate(timeout=300)
    assert sweep.returncode == 0, stderr
    assert_same_tables(out, expected)
    runs = search_mlflow_runs(out)[1]
    fits = [run.data.tags["fit"] for run in runs if run.data.tags["kind"] == "fit"]
    assert sorted(fits) == sorted(pd.read_csv(expected / "fits.csv")["fit"])
    assert {run.info.status for run in runs} == {"FINISHED"}
    return stdout, stderr


def test_a_sweep_uses_loopback_locks_its_directory_and_survives_a_killed_worker(
    start_sweep, unbroken, tmp_path
):
    sweep, out = start_sweep("--workers", 2, pause="0.6"), tmp_path / "out"
    wait_for_more_fits(out)
    processes = list_marked_processes(tmp_path)
    assert_loopback_only(processes)
    commands = [" ".join(process.cmdline()) for process in processes]
    assert not [line for line in commands if re.search(r"(dashboard|monitor)\.py", line)]
    next(p for p in processes if re.match(r"ray::(Batch|_Inner)", " ".join(p.cmdline()))).kill()

    second = run_cli("sweep", unbroken[0], "--out", out)
    assert second.returncode == 2 and "another sweep is running" in second.stderr
    assert "/3 folds" in str(brainmgf.summarise(out))
    stdout, stderr = assert_completes(sweep, out, unbroken[1])
    assert "Table 1" in stdout and "Verdicts" in stdout and not list_marked_processes(tmp_path)
    first, *bars = filter(None, stderr.splitlines())
    assert first == "Training on this machine: 2 CPU cores."
    assert all(re.search(r"\| \d+/72 \[", line) for line in bars)
    assert "Ray" in (out / "sweep.log").read_text()
    # Across search rounds, only the killed worker is replaced and only its trial is repeated.
    trial_ids, _, process_ids = zip(*read_batch_log(out), strict=True)
    assert len({*process_ids}) <= 3 < len(trial_ids) <= len({*trial_ids}) + 1


def test_ctrl_c_and_sigterm_keep_what_finished_and_one_worker_gives_the_same_tables(
    start_sweep, unbroken, tmp_path
):
    for number in (signal.SIGINT, signal.SIGTERM):
        sweep = start_sweep()
        wait_for_more_fits(tmp_path / "out")
        finished_ids = list_finished_fits(tmp_path / "out")
        sweep.send_signal(number)
        stderr = sweep.communicate(timeout=30)[1]
        assert (
            sweep.returncode == 130
            and "Run the same command again" in stderr
            and "Traceback" not in stderr
        )
        assert not list_marked_processes(tmp_path)
    assert_completes(start_sweep("--workers", 1, pause="0"), tmp_path / "out", unbroken[1])
    assert finished_ids <= list_finished_fits(tmp_path / "out")


def test_after_kill_9_at_random_moments_the_same_command_finishes_the_study(
    start_sweep, unbroken, tmp_path
):
    generator, out, finished_ids = random.Random(0), tmp_path / "out", set()
    for kill in range(KILL_COUNT):
        sweep = start_sweep(pause="2")
        if kill % 2:
            wait_for_more_fits(out)
        time.sleep(generator.uniform(0, 0.7 if kill % 2 else 6))
        assert sweep.poll() is None
        sweep.kill()
        sweep.wait()
        wait_until(lambda: not list_marked_processes(tmp_path), 30)
        assert finished_ids <= (finished_ids := list_finished_fits(out))
    stdout, _ = assert_completes(start_sweep(pause="0"), out, unbroken[1])
    assert f"Trained {72 - len(finished_ids)} fits" in stdout


def test_only_the_fit_that_crashes_its_workers_fails(cohort, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_MODEL)
    content = create_study_content(
        cohort,
        [{"model": "slow.py:Net"}],
        search={"space": {"crashes": [True, False]}},
        validation={"folds": 2},
    )
    arguments = [sys.executable, "-m", "platform.sweep", write_study(tmp_path, content)]
    completed = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert (
        completed.returncode == 1 and "its worker died 3 times" in completed.stdout.splitlines()[-1]
    )
    assert (
        list(pd.read_csv(tmp_path / "results/test/fits.csv")["status"])
        == ["failed", "finished"] * 2
    )
    assert "The actor died" in (tmp_path / "results/test/sweep.log").read_text()


LEAKING_MODEL = """
import builtins
from torch import nn

class Net(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.out = nn.Linear(nodes, 1)
        vars(builtins).setdefault("leaked", []).append(b"x" * 600 * 2**20)

    def forward(self, x, adj):
        return self.out(x.mean(1))
"""


def test_a_worker_with_a_memory_leak_is_restarted_and_no_fit_fails(cohort, tmp_path):
    (tmp_path / "net.py").write_text(LEAKING_MODEL)
    content = create_study_content(cohort, [{"model": "net.py:Net"}], validation={"folds": 4})
    out = tmp_path / "out"
    completed = run_cli("sweep", write_study(tmp_path, content), "--out", out, "--workers", 1)
    assert completed.returncode == 0, completed.stderr
    assert list(pd.read_csv(out / "fits.csv")["status"]) == ["finished"] * 4
    assert "its memory grew" in (out / "sweep.log").read_text()
    assert len({pid for _, _, pid in read_batch_log(out)}) == 2


# It prints, blocks until the test has read that from the log, and then reads standard input.
INTERACTIVE_MODEL = """
import os, pathlib, time
from torch import nn

class Net(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        print("from Python: \\N{BRAIN}")
        os.write(2, b"from C\\n")
        while not pathlib.Path(os.environ["READ"]).exists():
            time.sleep(0.1)
        input("Go on? ")

    def forward(self, x, adj):
        return x
"""


def test_model_output_is_logged_immediately_and_reading_stdin_fails(cohort, tmp_path):
    (tmp_path / "net.py").write_text(INTERACTIVE_MODEL)
    file = write_study(
        tmp_path, create_study_content(cohort, [{"model": "net.py:Net"}], validation={"folds": 2})
    )
    log, read = tmp_path / "out/sweep.log", tmp_path / "read"
    sweep = subprocess.Popen(
        build_command("sweep", file, "--out", log.parent, "--workers", 1),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=create_marked_environment(tmp_path, READ=str(read)),
    )
    try:
        wait_until(lambda: log.exists() and "from Python: 🧠\nfrom C\n" in log.read_text("utf-8"))
        read.touch()
        assert sweep.wait(120) == 1 and "EOFError" in sweep.stdout.read()
    finally:
        sweep.kill()


CALLER_SCRIPT = """
import json, logging, os, random, signal, sys
import numpy as np, ray, torch, brainmgf
from brainmgf.execution.cluster import start_local_cluster

start_local_cluster(1)
own = ray.put("mine")

def get_state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    logger = logging.getLogger()
    process = dict(os.environ), os.getcwd(), signal.getsignal(2), torch.get_num_threads()
    return *process, generators, logger.level, list(logger.handlers)

before, study = get_state(), json.loads(sys.argv[1])
for trials in (1, 2):
    changes = {"search.trials": trials, "validation.inner_folds": 1}
    assert brainmgf.run(study, "out", overrides=changes, workers=1).trained == 3
brainmgf.predict("out", study["data"]["cohort"], "brain_mgf")
assert get_state() == before, [name for name in os.environ.keys() - before[0].keys()]
assert ray.get(own) == "mine" and ray.get(ray.remote(lambda: 7).remote()) == 7
"""


def test_the_libraries_that_a_call_imports_set_nothing_in_the_callers_environment(cohort):
    script = (
        "import json, os, sys, brainmgf; before = dict(os.environ)\n"
        "brainmgf.check(json.loads(sys.argv[1]))\n"
        "assert 'joblib' in sys.modules and os.environ == before"
    )
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("KMP_")}
    subprocess.run(
        [sys.executable, "-c", script, json.dumps(create_study_content(cohort))],
        env=fresh,
        check=True,
    )


def test_python_calls_preserve_the_callers_state_and_ray_session(cohort, tmp_path, ray_environment):
    content = json.dumps(create_study_content(cohort, search={"space": "paper"}))
    completed = subprocess.run(
        [sys.executable, "-c", CALLER_SCRIPT, content],
        cwd=tmp_path,
        env=ray_environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert completed.returncode == 0, completed.stderr
