import contextlib
import os
import shutil
import tempfile

import psutil
import pytest
from hypothesis import settings

import brainmgf
from brainmgf.execution.tune_process import RAY_SETTINGS, get_loopback_settings
from support import helpers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Ray skips its cloud metadata probe where this file exists, even if our own guard breaks."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("MLFLOW_", "RAY_", "AWS_", "XDG_")):
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("BRAINMGF_CACHE", str(home / "cache"))
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield home


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def in_process():
    """Train without Ray, which takes seconds to start. Yield the ids of the jobs that were run."""
    with helpers.replace_ray() as job_ids:
        yield job_ids


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Shared between tests, which must not modify it."""
    return helpers.write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture
def own_cohort(cohort, tmp_path):
    return shutil.copytree(cohort.parent, tmp_path / "cohort") / cohort.name


@pytest.fixture
def ray_environment(tmp_path):
    """Environment for a test's own Ray: loopback only, no outbound calls, killed at teardown."""
    with tempfile.TemporaryDirectory(
        prefix="r", dir="/tmp", ignore_cleanup_errors=True
    ) as temporary_directory:
        yield (
            helpers.create_marked_environment(tmp_path)
            | RAY_SETTINGS
            | get_loopback_settings(temporary_directory)
        )
        for process in helpers.list_marked_processes(tmp_path):
            with contextlib.suppress(psutil.Error):
                process.kill()


@pytest.fixture(scope="session")
def unbroken(cohort, tmp_path_factory):
    """A TPE study, and its results from one process with no Ray."""
    directory = tmp_path_factory.mktemp("unbroken")
    (directory / "slow.py").write_text(helpers.SLOW_MODEL)
    search = {
        "trials": 12,
        "prune": True,
        "space": {"lr": {"low": 1e-3, "high": 1e-1, "log": True}},
    }
    file = helpers.write_study(
        directory,
        helpers.create_study_content(
            cohort,
            [{"model": "slow.py:Net"}, "brain_mgf"],
            search=search,
            settings={"epochs": 5},
            validation={"inner_folds": 1},
        ),
    )
    with helpers.replace_ray():
        return file, brainmgf.run(file, directory / "out").folder
