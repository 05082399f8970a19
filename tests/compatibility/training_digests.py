"""Bit-exact digests of small fits, with the same CPU kernels on every x86-64 machine with AVX2.

    python tests/compatibility/training_digests.py           prints them as JSON
    python tests/compatibility/training_digests.py --update  adds the missing ones to the fixture

`--update` replaces a stored digest only after an upgrade of torch or NumPy.
"""

import hashlib
import json
import os
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

# The libraries read these when they are loaded.
os.environ |= {
    "ATEN_CPU_CAPABILITY": "avx2" if os.uname().machine == "x86_64" else "default",
    "MKL_CBWR": "COMPATIBLE",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
from torch import nn

from search_spaces import load_catalogue
from support.helpers import NODES, ROOT, create_small_fit, simulate_series
from trainables.targets import create_target
from trainables.training.batch_runner import run_batch
from trainables.types import Graphs

FIXTURE = ROOT / "tests/fixtures/training_digests.json"
USER_MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(nodes, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, x, adj):
        return self.layers(adj @ x).mean(1)
"""
# Each model's cases, by their settings. `label_count` chooses the target, and 0 is regression.
CASES = {
    "mgf": [
        {},
        {"label_count": 0},
        {"label_count": 3},
        {"mixup": 1.0, "lr_schedule": "cosine", "stop_on": "auc"},
        {"conv": "plain", "activation": "relu", "fusion": "mean", "edges": "pearson"},
        {"conv": "gcn", "readout": "sum", "fusion": "concat", "edges": "shuffled"},
        {"conv": "gat", "activation": "gelu", "readout": "max", "features": "centred"},
        {"conv": "gin", "activation": "tanh", "features": "identity"},
        {"conv": "sage", "readout": "flatten", "features": "tangent"},
        {"edges": "none"},
    ],
    "braingnn": [{}],
    "brainnetcnn": [{}],
    "bnt": [{}],
    "plus": [{"branches": "graph"}],
    "user": [{}],
}


def compute_digest(arrays):
    content = b"".join(np.asarray(array).tobytes() for array in arrays)
    return hashlib.sha256(content).hexdigest()[:16]


def make_graphs():
    """Return graphs from NumPy alone, rounded so that every machine has the same bits."""
    rng, data = np.random.default_rng(0), {}
    for modality, node_count in NODES.items():
        pearson = np.array(
            [np.corrcoef(simulate_series(rng, node_count, i % 2).T) for i in range(30)]
        )
        pearson = pearson.round(3).astype("float32")
        data[modality] = Graphs(pearson, pearson * np.abs(pearson), np.full(30, 0.125))
    return data


def compute_kernel_digest():
    """Digest torch's and NumPy's arithmetic. If this differs, the fits' digests do too."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 4, (1, 12)),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(12, 2, activation="gelu"),
        nn.Tanh(),
        nn.Linear(12, 64),
        nn.LogSigmoid(),
    )
    outputs = network(torch.randn(8, 1, 12, 12))
    gradients = torch.autograd.grad(outputs.exp().sqrt().log().sum(), list(network.parameters()))
    matrix = np.random.default_rng(0).normal(size=(12, 30))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix @ matrix.T)
    return compute_digest([*gradients, eigenvectors, np.exp(matrix), np.log(eigenvalues)])


def compute_fit_digest(data, model, entry, label_count=2, **settings):
    modalities = ("fmri",) if entry.get("single") or entry["role"] == "user" else tuple(data)
    fit = create_small_fit(model, modalities, lr=0.01, epochs=4, **settings)
    labels = np.arange(30) % label_count if label_count else np.arange(30) % 4 / 2
    fit = replace(fit, split=replace(fit.split, labels=labels, target=create_target(label_count)))
    ((_, result),) = run_batch(data, [fit], torch.device("cpu"))
    assert result.status == "finished", result.error
    values = [result.valid, result.test, result.curves.get("train_loss", [])]
    return compute_digest(np.array(value, "float32") for value in values)


def compute_all_digests():
    torch.backends.mkldnn.enabled = False  # its blocking depends on the CPU's cache sizes
    data, digests = make_graphs(), {}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "net.py").write_text(USER_MODEL)
        for name, entry in load_catalogue("models").items():
            model = f"{directory}/net.py:Net" if name == "user" else name
            for case in CASES[name] if entry.get("trained") else []:
                key = " ".join(
                    [name, str(entry["version"]), *(f"{k}={v}" for k, v in case.items())]
                )
                digests[key] = compute_fit_digest(data, model, entry, **case)
    return {
        "libraries": {name: version(name).partition("+")[0] for name in ("torch", "numpy")},
        "kernels": compute_kernel_digest(),
        "fits": digests,
    }


def update_fixture(computed):
    stored = json.loads(FIXTURE.read_text())
    if stored["libraries"] == computed["libraries"]:
        if stored["kernels"] != computed["kernels"]:
            sys.exit("This machine's kernels differ from the fixture's. Use Linux on x86-64.")
        computed["fits"] = {k: stored["fits"].get(k, v) for k, v in computed["fits"].items()}
    FIXTURE.write_text(json.dumps(computed, indent=1) + "\n")


if __name__ == "__main__":
    if "--update" in sys.argv:
        update_fixture(compute_all_digests())
    else:
        print(json.dumps(compute_all_digests()))
