"""Several real Ray nodes on loopback. Run as a script: a line of JSON in, a line of JSON out."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent


def add_logical_gpu(environment, mode="sequential"):
    """Return `environment` with logical_gpu/sitecustomize.py enabled. `mode` may be "vectorised"."""
    paths = [environment.get("PYTHONPATH"), SUPPORT_DIRECTORY / "logical_gpu", SUPPORT_DIRECTORY]
    python_path = os.pathsep.join(str(path) for path in paths if path)
    return environment | {"PYTHONPATH": python_path, "LOGICAL_GPU": mode}


def read_batch_log(output_directory):
    """Return (trial id, resource, process id) for each batch in sweep.log."""
    log = (output_directory / "sweep.log").read_text("utf-8")
    return re.findall(r"Trial (\w+): batch size \d+, (\w+) worker (\d+)", log)


class LocalCluster:
    """`environment` must be the ray_environment fixture's. `launcher` starts an autoscaler."""

    def __init__(self, environment, launcher=None):
        self.process = subprocess.Popen(
            [sys.executable, __file__, json.dumps(launcher)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        self.address = json.loads(self.process.stdout.readline())

    def send_request(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def configure_autoscaled_head(launcher):
    """Return the arguments of a head whose autoscaler starts the launcher's node types as processes."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]
    provider = dict.fromkeys([*switches, "launch_multiple"], True) | {
        "type": "external",
        "module": "local_provider.LocalProvider",
        "head_node_id": FAKE_HEAD_NODE_ID,
        "gcs_address": f"127.0.0.1:{port}",
    }
    types = launcher["available_node_types"]
    types["ray.head.default"] = types.pop(launcher["head_node_type"]) | {"max_workers": 0}
    config = (
        launcher
        | {key: [] for key in launcher if key.endswith("_commands")}
        | {"provider": provider, "head_node_type": "ray.head.default"}
        | {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    )
    file = Path.home() / "ray_bootstrap_config.yaml"
    file.write_text(json.dumps(config))
    os.environ.update(
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
    )
    return {"gcs_server_port": port, "no_monitor": False, "autoscaling_config": str(file)}


def serve_requests(launcher):
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray
    from ray.cluster_utils import Cluster

    from brainmgf.execution.cluster import disable_metadata_probe

    disable_metadata_probe()
    sys.modules["aiohttp_cors"] = None  # as in `start_local_cluster`
    head = {
        "num_cpus": 0,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
    }
    if launcher:
        head |= configure_autoscaled_head(launcher)
    cluster = Cluster(initialize_head=True, head_node_args=head)
    nodes = {}
    print(json.dumps(cluster.address), file=responses, flush=True)
    for request in map(json.loads, sys.stdin):
        response = None
        if "add" in request:
            node = cluster.add_node(**request["add"])
            nodes[response := node.node_id[:8]] = node
        elif "kill" in request:
            cluster.remove_node(nodes[request["kill"]], allow_graceful=False)
        elif "count" in request:
            ray.init(cluster.address, ignore_reinit_error=True)
            response = sum(
                n["Resources"].get(request["count"], 0) for n in ray.nodes() if n["Alive"]
            )
        else:
            ray.init(cluster.address, ignore_reinit_error=True)
            groups = ray.util.placement_group_table().values()
            response = [
                group["bundles"]["0" if "0" in group["bundles"] else 0]
                for group in groups
                if group["state"] != "REMOVED"
            ]
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    serve_requests(json.loads(sys.argv[1]))
