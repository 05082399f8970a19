"""Real Ray nodes with logical GPUs, and a real autoscaler that starts them."""

import re
import subprocess

import pandas as pd
import pytest
import torch
from ruamel.yaml import YAML

import brainmgf
from brainmgf.tracking.local_backend import LocalBackend
from support.helpers import (
    ROOT,
    assert_loopback_only,
    assert_same_tables,
    build_command,
    create_study_content,
    list_finished_fits,
    list_marked_processes,
    run_cli,
    wait_until,
    write_study,
)
from support.local_cluster import LocalCluster, add_logical_gpu, read_batch_log

GPU_NODE = {"num_cpus": 1, "num_gpus": 1}
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")


def get_used_nodes(out):
    runs = LocalBackend(out, "").list_runs() if (out / "mlflow.db").exists() else []
    return {run.tags["node"][-8:] for run in runs if "node" in run.tags}


def test_lost_and_added_nodes_give_the_same_tables_as_one_machine(
    unbroken, tmp_path, ray_environment
):
    cluster, out = (
        LocalCluster(add_logical_gpu(ray_environment) | {"PAUSE": "0.7"}),
        tmp_path / "out",
    )
    first, second = cluster.send_request(add=GPU_NODE), cluster.send_request(add=GPU_NODE)
    cluster.send_request(add={"num_cpus": 2})
    sweep = subprocess.Popen(
        build_command("sweep", unbroken[0], "--out", out, "--address", cluster.address),
        env=ray_environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert all(bundle == {"GPU": 1} for bundle in wait_until(cluster.send_request))
    wait_until(lambda: get_used_nodes(out) == {first, second})
    finished_ids = list_finished_fits(out)
    for node in (first, second):
        cluster.send_request(kill=node)
    third = cluster.send_request(add=GPU_NODE)
    stderr = sweep.communicate(timeout=400)[1]
    assert sweep.returncode == 0, stderr
    assert stderr.startswith(
        "Training on the cluster: networks on 2 GPUs, the rest on 4 CPU cores."
    )
    assert re.search(f"The node .*/({first}|{second}) was lost", stderr)
    assert_same_tables(out, unbroken[1])
    fits = pd.read_csv(out / "fits.csv")
    assert finished_ids <= {*fits["run_id"]} and {*fits["node"].str[-8:]} == {first, second, third}
    wait_until(
        lambda: not cluster.send_request()
    )  # nothing stays reserved, so an autoscaler can scale down
    assert not any(
        ray_environment["RAY_AUTH_TOKEN"].encode() in file.read_bytes()
        for file in out.rglob("*")
        if file.is_file()
    )


@without_gpu
def test_a_version_mismatch_a_wrong_token_and_an_unusable_gpu_are_rejected_before_training(
    unbroken, tmp_path, ray_environment
):
    (tmp_path / "old/torch-2.11.0.dist-info").mkdir(parents=True)
    (tmp_path / "old/torch-2.11.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.11.0\n")
    cluster = LocalCluster(ray_environment)
    node = cluster.send_request(add=GPU_NODE)
    sweep = ("sweep", unbroken[0], "--out", tmp_path / "out", "--address", cluster.address)
    # Only the driver sees this directory, as if it had another torch than the nodes.
    completed = run_cli(*sweep, env=ray_environment | {"PYTHONPATH": str(tmp_path / "old")})
    assert (
        completed.returncode == 2
        and f"{node} has torch " in completed.stderr
        and "not 2.11.0" in completed.stderr
    )
    completed = run_cli(*sweep, env=ray_environment | {"RAY_AUTH_TOKEN": "0" * 64})
    assert (
        completed.returncode == 2
        and "cannot join a Ray cluster" in completed.stderr
        and "token" in completed.stderr
    )
    completed = run_cli(*sweep, env=ray_environment)
    assert (
        completed.returncode == 2 and f"{node} cannot train on its GPU: torch" in completed.stderr
    )
    assert not list_finished_fits(tmp_path / "out")


# Fits block until two GPU nodes have started one. The second node's then block until `resume` exists.
BLOCKING_MODEL = """
import os, pathlib, time, ray
from torch import nn

class Net(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.out, started_nodes = nn.Linear(nodes, 1), pathlib.Path(os.environ["STARTED_NODES"])
        node = started_nodes / ray.get_runtime_context().get_node_id()
        if ray.get_gpu_ids():
            node.touch()
        print("built on a worker")
        while len(list(started_nodes.iterdir())) < 2:
            time.sleep(0.1)
        while node == max(started_nodes.iterdir()) and not started_nodes.with_name("resume").exists():
            time.sleep(0.1)

    def forward(self, x, adj):
        return self.out(x.mean(1))
"""


def test_an_autoscaler_scales_up_from_zero_despite_a_failed_launch_and_scales_down(
    cohort, tmp_path, ray_environment
):
    launcher = YAML(typ="safe").load(ROOT / "deploy/aws.yaml") | {"idle_timeout_minutes": 0.05}
    launcher["available_node_types"]["gpu"]["resources"] |= {"CPU": 1, "object_store_memory": 10**8}
    started_nodes, home, out = tmp_path / "started_nodes", tmp_path / "head", tmp_path / "out"
    started_nodes.mkdir()
    home.mkdir()  # the head's, which the driver does not share
    on_head = add_logical_gpu(ray_environment) | {
        "HOME": str(home),
        "STARTED_NODES": str(started_nodes),
    }
    cluster = LocalCluster(on_head, launcher)
    (tmp_path / "net.py").write_text(BLOCKING_MODEL)
    search = {"space": {"lr": [0.1, 0.01, 0.001, 0.0005]}}
    content = create_study_content(cohort, [{"model": "net.py:Net"}, "linear"], search=search)
    file = write_study(tmp_path, content | {"validation": {"folds": 4, "inner_folds": 1}})
    assert cluster.send_request(count="GPU") == 0
    sweep = subprocess.Popen(
        build_command("sweep", file, "--out", out, "--address", cluster.address),
        env=ray_environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_until(lambda: any(started_nodes.iterdir()) or sweep.poll() is not None)
    assert_loopback_only(list_marked_processes(tmp_path))
    for gpus in (2, 1):  # the first node is terminated while the second still trains
        wait_until(
            lambda gpus=gpus: cluster.send_request(count="GPU") == gpus or sweep.poll() is not None
        )
    (tmp_path / "resume").touch()
    stderr = sweep.communicate(timeout=300)[1]
    assert sweep.returncode == 0, stderr
    assert stderr.startswith("Training on the cluster: networks on up to 8 GPUs (0 now)")
    assert "Waiting for a node with a GPU: requested 2 GPUs from the autoscaler" in stderr
    assert len(list(started_nodes.iterdir())) == 2
    assert list(pd.read_csv(out / "fits.csv")["status"]) == ["finished"] * 20
    assert "built on a worker" in (out / "sweep.log").read_text()
    gpu_process_ids = {pid for _, resource, pid in read_batch_log(out) if resource == "GPU"}
    assert len(gpu_process_ids) == 2
    wait_until(lambda: cluster.send_request(count="GPU") == 0)


def test_one_machine_vectorises_networks_on_its_gpu_and_trains_the_rest_on_cpus(
    cohort, tmp_path, ray_environment, in_process
):
    variants = ["brain_mgf", {"name": "brain_mgf_plus", "branches": "graph", "epochs": 3}, "linear"]
    file = write_study(
        tmp_path, create_study_content(cohort, variants, validation={"folds": 2, "repeats": 2})
    )
    environment = add_logical_gpu(ray_environment, "vectorised") | {
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'
    }
    completed = run_cli("sweep", file, "--out", tmp_path / "out", "--workers", 2, env=environment)
    assert completed.returncode == 0, completed.stderr
    assert completed.stderr.startswith(
        "Training on this machine: networks on 1 GPU (logical), the rest"
    )
    fits = pd.read_csv(tmp_path / "out/fits.csv")
    assert len(fits) == 12  # the experts are not among them
    batches = read_batch_log(tmp_path / "out")
    gpu_pids, cpu_pids = ({pid for _, r, pid in batches if r == kind} for kind in ("GPU", "CPU"))
    # The second core gets a worker only if CPU jobs are still queued when the GPU falls idle.
    assert len(batches) > 3 and len(gpu_pids) == 1 and 1 <= len(cpu_pids) <= 2
    stacks = fits.groupby("variant")["stack"].min()
    assert stacks["brain_mgf"] == 4 and stacks["brain_mgf_plus"] >= 5 and stacks["linear"] == 1
    sequential = brainmgf.run(file, tmp_path / "sequential").folder
    tables = [
        pd.read_csv(directory / "predictions.csv") for directory in (tmp_path / "out", sequential)
    ]
    pd.testing.assert_frame_equal(*tables, atol=1e-3)


@without_gpu
def test_an_unusable_local_gpu_is_reported_and_cpus_are_used(cohort, tmp_path, ray_environment):
    file = write_study(tmp_path, create_study_content(cohort, validation={"folds": 2}))
    environment = ray_environment | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    completed = run_cli("sweep", file, "--out", tmp_path / "out", "--workers", 1, env=environment)
    expected = "Training on this machine: 1 CPU core. Its GPU cannot be used: torch"
    assert (
        completed.returncode == 0
        and completed.stderr.startswith(expected)
        and expected in completed.stdout
    )
    assert {*pd.read_csv(tmp_path / "out/fits.csv")["device"]} == {"cpu"}
