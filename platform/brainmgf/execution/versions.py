"""Queries that run on each node. They are pickled by value, so they work without brainmgf."""

import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any

PACKAGES = ["brainmgf", "torch", "numpy", "scikit-learn", "torch-geometric"]


def get_versions(packages: list[str] = PACKAGES) -> dict[str, str]:
    """Return the version of each package, and a hash of the source of `trainables`."""
    versions = {}
    for package in packages:
        try:
            # A CPU head and CUDA workers differ only in the local version label.
            versions[package] = importlib.metadata.version(package).split("+")[0]
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "absent"
    if spec := importlib.util.find_spec("trainables"):
        paths = sorted(Path(spec.origin or "").parent.rglob("*.py"))
        source = "".join(path.read_text("utf-8") for path in paths)
        versions["trainables"] = hashlib.sha256(source.encode()).hexdigest()[:12]
    return versions


def describe_node() -> tuple[dict[str, str], dict[str, Any]]:
    """Return this node's versions and its launcher config, which only a head node has."""
    return get_versions(), _read_launcher_config()


def _read_launcher_config() -> dict[str, Any]:
    """Return the node types that Ray's launcher stored on this node. Ray has no API for them."""
    import yaml

    path = Path("~/ray_bootstrap_config.yaml").expanduser()
    config = yaml.safe_load(path.read_bytes()) if path.exists() else None
    keys = ("available_node_types", "head_node_type", "max_workers")
    return {key: value for key, value in (config or {}).items() if key in keys}


def format_node_name(hostname: str, node_id: str) -> str:
    return f"{hostname}/{node_id[:8]}"


def format_version_error(node_name: str, actual: dict[str, str], expected: dict[str, str]) -> str:
    """Return an empty string if the versions match."""
    differences = [
        f"{package} {actual.get(package, 'absent')}, not {version}"
        for package, version in expected.items()
        if actual.get(package) != version
    ]
    fix = "Install the driver's checkout and constraints.txt on every node."
    return f"the node {node_name} has {'; '.join(differences)}. {fix}" if differences else ""
