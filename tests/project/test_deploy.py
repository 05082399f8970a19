"""The cloud and SLURM recipes, tested without a cloud: with Ray's validation and with mocks."""

import json
import os
import re
import runpy
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import boto3
import pytest
from filelock import FileLock
from moto import mock_aws
from ray.autoscaler._private import util
from ruamel.yaml import YAML

import brainmgf
from brainmgf.execution.capacity import Resources
from support.helpers import ROOT, create_study_content, list_finished_fits, require_program

DEPLOY = ROOT / "deploy"


def merge_ray_defaults(text):
    config = util.prepare_config(json.loads(json.dumps(YAML(typ="safe").load(text))))
    util.validate_config(config)
    return config


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_launcher_files_are_safe_once_merged_with_rays_defaults(cloud):
    config = merge_ray_defaults((DEPLOY / f"{cloud}.yaml").read_text())
    types = config["available_node_types"]
    commands = str([v for k, v in config.items() if k.endswith("_commands")])
    assert config["auth_mode"] == "token" and config["provider"]["cache_stopped_nodes"] is False
    assert "--dashboard-host=127.0.0.1" in commands and commands.count("--disable-usage-stats") == 2
    assert "0.0.0.0" not in commands and "pip install" not in commands
    assert types.keys() == {"head", "gpu"} and types["gpu"]["min_workers"] == 0
    assert "spot" in str(types["gpu"]).lower() and "spot" not in str(types["head"]).lower()
    assert all(
        {"aws": "SecurityGroupIds", "gcp": "networkInterfaces"}[cloud] in node_type["node_config"]
        for node_type in types.values()
    )
    assert Resources.from_launcher_config(config) == Resources(cores=32, gpus=8)
    assert all((ROOT / path).exists() for path in config["file_mounts"].values())


def test_gcp_gets_disk_types_as_paths_since_the_launcher_does_not_expand_them():
    config = merge_ray_defaults((DEPLOY / "gcp.yaml").read_text())
    zone = config["provider"]["availability_zone"]
    for node_type in config["available_node_types"].values():
        (disk,) = node_type["node_config"]["disks"]
        assert disk["initializeParams"]["diskType"].startswith(f"zones/{zone}/diskTypes/")


def test_aws_nodes_are_bootstrapped_created_and_terminated_against_moto(monkeypatch):
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    monkeypatch.setattr("ray.autoscaler._private.aws.config.time.sleep", lambda _: None)
    with mock_aws(config={"iam": {"load_aws_managed_policies": True}}):
        ec2 = boto3.resource("ec2", "us-west-2")
        group = ec2.create_security_group(
            GroupName="brainmgf", Description="brainmgf", VpcId=next(iter(ec2.vpcs.all())).id
        )
        text = (DEPLOY / "aws.yaml").read_text().replace("sg-CHANGE-ME", group.id)
        config = AWSNodeProvider.bootstrap_config(
            merge_ray_defaults(text.replace("ami-CHANGE-ME", next(iter(ec2.images.all())).id))
        )
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        for name, node_type in config["available_node_types"].items():
            extra = config["head_node"] if name == "head" else {}  # as `ray up` does
            provider.create_node(extra | node_type["node_config"], {"ray-user-node-type": name}, 1)
        head, worker = sorted(
            ec2.instances.all(), key=lambda node: node.instance_type, reverse=True
        )
        assert (
            head.iam_instance_profile
            and not worker.iam_instance_profile
            and worker.instance_lifecycle == "spot"
        )
        assert {entry["GroupId"] for node in (head, worker) for entry in node.security_groups} == {
            group.id
        }
        assert not any(entry.ip_permissions for entry in ec2.security_groups.all())
        provider.terminate_nodes([head.id, worker.id])
        assert {node.state["Name"] for node in ec2.instances.all()} == {"terminated"}


def write_script(path, text):
    path.write_text(f"#!/usr/bin/env bash\n{text}")
    path.chmod(0o755)
    return path


# A fake of Ray's launcher, whose head node is the directory $HEAD.
FAKE_RAY = """
echo "$1" >> "$HEAD/calls"; export HOME=$HEAD
case $1 in
    exec) PATH=$(dirname "$0"):$PATH bash -c "$3" ;;
    job) printf '%s\\n' "$@" > "$HEAD/job-$2" ;;
    rsync-up) cp -rT "$3" "${4/#\\~/$HEAD}" ;;
    rsync-down) cp -rT "${3/#\\~/$HEAD}" "$4"; [ ! -f "$4/$CORRUPT_FILE" ] || echo >> "$4/$CORRUPT_FILE" ;;
esac
"""


def test_cloud_steps_run_and_down_verifies_the_results_first(
    cohort, tmp_path, monkeypatch, in_process
):
    head = tmp_path / "head"
    results = tmp_path / "results"
    main = runpy.run_path(str(DEPLOY / "cloud.py"))["main"]
    head.mkdir()
    monkeypatch.setenv("HEAD", str(head))
    ray = write_script(tmp_path / "ray", FAKE_RAY)
    prepared = brainmgf.prepare(
        create_study_content(cohort, ["linear"]), tmp_path / "my $tudy"
    ).parent

    def run_step(*arguments):
        main([str(DEPLOY / "aws.yaml"), *map(str, arguments)], ray)

    with pytest.raises(SystemExit, match="CHANGE-ME"):
        run_step("up")
    for name in ("send", "submit", "watch"):
        run_step(name, prepared)
    job = (head / "job-submit").read_text().splitlines()
    assert (
        job[:4] == ["job", "submit", "--no-wait", "--submission-id"]
        and job[4] in (head / "job-logs").read_text()
    )
    assert job[6:8] + job[-2:] == ["brainmgf", "sweep", "--address", "auto"]
    head_directory = brainmgf.run(job[8], job[10]).folder

    with FileLock(head_directory / ".lock"), pytest.raises(SystemExit, match="still running"):
        run_step("down", results)
    monkeypatch.setenv("CORRUPT_FILE", f"{head_directory.name}/mlflow.db")
    with pytest.raises(SystemExit, match="failed checksum verification"):
        run_step("down", results)
    monkeypatch.delenv("CORRUPT_FILE")
    (tmp_path / "other" / head_directory.name).mkdir(parents=True)
    with pytest.raises(SystemExit, match="holds other results"):
        run_step("down", tmp_path / "other")
    assert "down" not in (head / "calls").read_text().split()

    # Fetch during a transaction, then leave a hot journal beside the local copy for the next fetch.
    local_directory = results / head_directory.name
    with closing(sqlite3.connect(head_directory / "mlflow.db")) as db:
        db.execute("UPDATE runs SET lifecycle_stage = 'deleted'")
        run_step("fetch", results)
        assert (
            not (local_directory / "mlflow.db-journal").exists()
            and len(list_finished_fits(local_directory)) == 3
        )
        db.execute("PRAGMA cache_size = 1")
        db.execute("CREATE TABLE spilt AS SELECT zeroblob(1000000)")  # makes the journal hot
        shutil.copy(head_directory / "mlflow.db-journal", local_directory)
    (local_directory / "tables/mine.tex").write_text("mine")
    brainmgf.run(job[8], job[10], overrides={"variants": ["linear", "chance"]})
    database = (head_directory / "mlflow.db").read_bytes()
    (head_directory / "mlflow.db").write_bytes(database[:-8192] + bytes(8192))
    with pytest.raises(SystemExit, match="is corrupt"):
        run_step("down", results)
    (head_directory / "mlflow.db").write_bytes(database)
    assert "down" not in (head / "calls").read_text().split()
    run_step("down", results)
    assert (
        len(list_finished_fits(local_directory)) == 6
        and (local_directory / "tables/mine.tex").read_text() == "mine"
    )
    assert not list(local_directory.glob("*backup*")) and not local_directory.stat().st_mode & 0o007
    assert (head / "calls").read_text().split()[-1] == "down"
    assert brainmgf.summarise(results / head_directory.name).summary["auc_mean"].tolist() == [
        1,
        0.5,
    ]


@pytest.mark.parametrize("head_status", [None, "up-to-date", "update-failed", "setting-up"])
def test_up_calls_the_launcher_only_if_there_is_no_head(tmp_path, monkeypatch, capsys, head_status):
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    main = runpy.run_path(str(DEPLOY / "cloud.py"))["main"]
    monkeypatch.setenv("HEAD", str(tmp_path))
    ray = write_script(tmp_path / "ray", FAKE_RAY)
    config_file = tmp_path / "aws.yaml"
    config_file.write_text((DEPLOY / "aws.yaml").read_text().replace("CHANGE-ME", "1"))
    with mock_aws():
        ec2 = boto3.resource("ec2", "us-west-2")
        node_config = {
            "ImageId": "ami-1",
            "InstanceType": "t3.micro",  # not the file's, so `ray up` would relaunch it
            "SubnetIds": [next(iter(ec2.subnets.all())).id],
        }
        tags = {"ray-node-type": "head", "ray-node-status": head_status or "up-to-date"}
        provider_config = merge_ray_defaults(config_file.read_text())["provider"]
        cluster_name = "brainmgf" if head_status else "another-cluster"
        AWSNodeProvider(provider_config, cluster_name).create_node(node_config, tags, 1)

        if head_status in (None, "up-to-date"):
            main([str(config_file), "up"], ray)
            assert ("already running" in capsys.readouterr().out) == bool(head_status)
        else:
            with pytest.raises(SystemExit, match=head_status):
                main([str(config_file), "up"], ray)

        assert [node.state["Name"] for node in ec2.instances.all()] == ["running"]
    assert (tmp_path / "calls").exists() == (head_status is None)


def test_the_images_and_cloud_nodes_use_the_projects_python():
    python_version = (ROOT / ".python-version").read_text().strip()
    versions = {
        re.search(r"python[: ](3\.[\d.]+)", file.read_text())[1]
        for file in [DEPLOY / "install.sh", *DEPLOY.rglob("Dockerfile")]
    }
    assert len(versions) == 1 and versions.pop().startswith(f"{python_version}.")


def test_torch_compiles_no_kernels_with_the_images_environment():
    """torch otherwise sends a `bmm` of vectorised fits to Triton, which needs a C compiler."""
    from torch._native.registry import get_dsl_operations

    if "bmm" not in get_dsl_operations("triton"):
        pytest.skip("this build of torch has no Triton kernel for bmm")
    variables = dict(re.findall(r"\b(TORCH_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
    code = "from torch._native import registry; print(registry.get_dsl_operations('triton'))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    assert output.strip() == b"[]"


@pytest.mark.parametrize(
    ("ray_starts", "sweep_status", "expected", "hosts_entry", "head"),
    [(True, 0, 0, "", "node1"), (True, 2, 2, "127.0.1.1", "192.0.2.7"), (False, 0, 1, "", "")],
)
def test_slurm_script_exits_with_the_sweep_status(
    tmp_path, ray_starts, sweep_status, expected, hosts_entry, head
):
    write_script(tmp_path / "getent", f"echo {hosts_entry}")
    write_script(tmp_path / "hostname", "echo 192.0.2.7 192.0.2.8")
    write_script(tmp_path / "scontrol", "echo node1; echo node2")
    write_script(tmp_path / "srun", 'while [[ $1 = --* ]]; do shift; done; "$@"')
    ray_script = (
        '[ "$1" = symmetric-run ] || exit 0; while [ "$1" != -- ]; do shift; done; shift; "$@"'
    )
    write_script(tmp_path / "ray", ray_script if ray_starts else "")
    write_script(
        tmp_path / "brainmgf",
        f'printf \'%s\\n\' "$RAY_AUTH_MODE" "$@" > called; exit {sweep_status}',
    )
    environment = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
    }
    assert (
        subprocess.run(
            ["bash", DEPLOY / "slurm.sh", "my study.yaml", "out", "--device=cuda"],
            cwd=tmp_path,
            env=environment,
        ).returncode
        == expected
    )
    if ray_starts:
        assert (tmp_path / "called").read_text().splitlines() == [
            "token",
            "sweep",
            "my study.yaml",
            "--out",
            "out",
            "--address",
            f"{head}:6379",
            "--device=cuda",
        ]


def test_shell_scripts_pass_shellcheck():
    subprocess.run(
        [require_program("shellcheck"), *DEPLOY.rglob("*.sh"), ROOT / ".ci/run"], check=True
    )


def test_dockerfiles_pass_a_linter_and_copy_existing_paths():
    for file in DEPLOY.rglob("Dockerfile"):
        copied_paths = [
            path
            for line in file.read_text().splitlines()
            if line.startswith("COPY")
            for path in shlex.split(line)[1:-1]
        ]
        assert all(
            (ROOT / path).exists() and f"!{path}\n" in (ROOT / ".dockerignore").read_text()
            for path in copied_paths
        )
        assert not subprocess.check_output(
            [require_program("dockerfile-utils"), "lint", file]
        ).strip()


def test_the_compose_file_needs_its_secrets_and_publishes_only_on_loopback():
    command = [require_program("docker-compose"), "-f", DEPLOY / "tracking/compose.yaml", "config"]
    assert subprocess.run(command, capture_output=True).returncode
    names = re.findall(r"\$\{(\w+):\?", command[2].read_text())
    services = YAML(typ="safe").load(
        subprocess.check_output(command, env=os.environ | dict.fromkeys(names, "x"))
    )["services"]
    assert [
        port["host_ip"] for service in services.values() for port in service.get("ports", [])
    ] == ["127.0.0.1"]
