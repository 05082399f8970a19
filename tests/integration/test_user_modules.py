"""Local modules of a user's model are part of its fit ids, and are stored with it."""

import importlib
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch

import brainmgf
from brainmgf.config.models import find_model
from brainmgf.prediction.predictor import Predictor
from support.helpers import create_small_data, create_small_fit, create_study_content
from trainables.training.batch_runner import run_batch

MODEL = """
from torch import nn
{imports}

class Net(nn.Module):
    def __init__(self, nodes):
        super().__init__()
        self.out = nn.Linear(nodes, 1)

    def forward(self, x, adj):
        {forward_imports}
        return self.out(act(x).mean(1))
"""
IDENTITY, ZEROS = "def act(x):\n    return x\n", "def act(x):\n    return 0 * x\n"
# The model's imports, the file that defines `act`, and other files. `library` is on sys.path.
LAYOUTS = {
    "sibling": ("from functions import act", "model/functions.py", {}),
    "package on sys.path": (
        "from lab import act",
        "library/lab/nn/functions.py",
        {"library/lab/__init__.py": "from .nn.functions import act"},
    ),
    "namespace package": ("import lab.a\nact = lab.a.act", "model/lab/a.py", {}),
    "relative": ("from .functions import act", "model/functions.py", {"model/__init__.py": ""}),
    "star": (
        "from lab import *\nact = functions.act",
        "model/lab/functions.py",
        {"model/lab/__init__.py": "__all__ = ['functions']"},
    ),
    "computed name": (
        "import importlib\nname = 'a'\nact = importlib.import_module(f'lab.{name}').act",
        "model/lab/a.py",
        {"model/lab/__init__.py": ""},
    ),
    "sys.path change": (
        "import sys, pathlib\nROOT = pathlib.Path(__file__).parent.parent\n"
        "sys.path.insert(0, str(ROOT / 'elsewhere'))\nfrom functions import act",
        "elsewhere/functions.py",
        {},
    ),
    "within forward": ("", "model/functions.py", {}),
}


@pytest.fixture(autouse=True)
def library_on_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "library")])


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_model(directory, imports, files, forward_imports=""):
    text = MODEL.format(imports=imports, forward_imports=forward_imports)
    write_files(directory, {"model/net.py": text})
    write_files(directory, files)
    return f"{directory}/model/net.py:Net"


def train_fit(fit):
    ((_, result),) = run_batch(
        create_small_data(), [pickle.loads(pickle.dumps(fit))], torch.device("cpu")
    )
    return result


@pytest.mark.parametrize("layout", LAYOUTS)
def test_local_module_affects_id_and_trains_without_source_file(tmp_path, layout):
    imports, act_file, other_files = LAYOUTS[layout]
    forward_imports = "" if imports else "from functions import act"
    commented = f'"""Docstring."""\n# comment\n{IDENTITY}\nif __name__ == "__main__":\n    import x'
    identities, fits = [], []
    for text in (IDENTITY, commented, ZEROS):
        name = write_model(tmp_path, imports, other_files | {act_file: text}, forward_imports)
        identities.append(find_model(name).identity)
        fits.append(create_small_fit(name, ("fmri",)))
    for directory in tmp_path.iterdir():
        shutil.rmtree(directory)

    assert identities[0] == identities[1] != identities[2]
    assert [len(set(train_fit(fit).test)) for fit in fits] == [6, 6, 1]
    assert not {"lab", "functions", "model"} & sys.modules.keys()


def test_id_depends_only_on_imported_code(tmp_path):
    files = {"model/lab/__init__.py": IDENTITY, "model/lab/plots.py": "dpi = 100"}
    identity = find_model(write_model(tmp_path / "a", "from lab import act", files)).identity
    files["model/lab/plots.py"] = "dpi = 300"
    moved = write_model(tmp_path / "b", "# comment\nfrom lab import (act)", files)
    assert find_model(moved).identity == identity


@pytest.mark.parametrize("is_from_index", [True, False])
def test_installed_package_is_identified_by_version_or_code(tmp_path, is_from_index):
    site_directory = tmp_path / "site-packages"
    sys.path.append(str(site_directory))
    name = write_model(tmp_path, "from lab import act", {})
    files = {"lab-1.dist-info/top_level.txt": "lab"}
    if not is_from_index:
        files["lab-1.dist-info/direct_url.json"] = '{"url": "file:///lab", "dir_info": {}}'
    versions = []
    for text, version in [(IDENTITY, 1), (IDENTITY, 2), (ZEROS, 2)]:
        metadata = f"Metadata-Version: 2.1\nName: lab\nVersion: {version}\n"
        write_files(site_directory, files | {"lab.py": text, "lab-1.dist-info/METADATA": metadata})
        assert not find_model(name).source.modules
        versions.append(find_model(name).version)
    assert [versions[0] != versions[1], versions[1] != versions[2]] == [
        is_from_index,
        not is_from_index,
    ]


def test_stored_module_is_isolated_from_caller_and_finds_data_files(tmp_path, request):
    reader = "import pathlib\nassert pathlib.Path(__file__).with_name('atlas.txt').exists()\n"
    files = {"library/lab/__init__.py": reader + ZEROS, "library/lab/atlas.txt": ""}
    fit = create_small_fit(write_model(tmp_path, "from lab import act", files), ("fmri",))
    write_files(tmp_path, {"library/lab/__init__.py": IDENTITY})
    callers_module = importlib.import_module("lab")
    request.addfinalizer(lambda: sys.modules.pop("lab"))

    assert len(set(train_fit(fit).test)) == 1
    assert sys.modules["lab"] is callers_module


def test_same_named_pyg_layers_keep_separate_signatures(tmp_path):
    layers = """
from torch_geometric.nn import MessagePassing

class Conv(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, {argument}):
        return {argument}
"""
    imports = (
        "import torch\nfrom layers import Conv\nconv = Conv()\n"
        "act = lambda x: conv(x, torch.tensor([[0], [1]]))"
    )
    for argument in ("x_i", "x_j"):
        name = write_model(tmp_path, imports, {"model/layers.py": layers.format(argument=argument)})
        result = train_fit(create_small_fit(name, ("fmri",)))
        assert result.status == "finished", result.error


def test_arguments_are_inherited_from_local_base_class(tmp_path):
    write_model(
        tmp_path, IDENTITY, {"model/child.py": "from net import Net\nclass Child(Net): ..."}
    )
    assert (
        train_fit(create_small_fit(f"{tmp_path}/model/child.py:Child", ("fmri",))).status
        == "finished"
    )


def test_errors_name_the_module_and_the_line(tmp_path):
    def write_module(text):
        return write_model(tmp_path, "from functions import act", {"model/functions.py": text})

    with pytest.raises(brainmgf.InputError, match=r"functions.py, line 2: no module named absent"):
        find_model(write_module("import os\nimport absent.layers"))
    with pytest.raises(brainmgf.InputError, match=r"functions.py cannot be read as Python"):
        find_model(write_module("def act("))
    with pytest.raises(brainmgf.InputError, match=r"line 1: the relative import \.other"):
        find_model(write_module("from .other import act"))
    name = write_module("try: import absent\nexcept ImportError: pass\nact = lambda x: 1 / 0")
    assert "(line 3 of the module functions)" in train_fit(create_small_fit(name, ("fmri",))).error


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("layout", ["package on sys.path", "relative"])
def test_modules_are_prepared_stored_exported_and_trusted(cohort, tmp_path, monkeypatch, layout):
    imports, act_file, other_files = LAYOUTS[layout]

    def write_act(text):
        return write_model(tmp_path, imports, other_files | {act_file: text})

    def predict_probabilities(**options):
        return brainmgf.predict(results_directory, cohort, "Net", **options)["probability"]

    content = create_study_content(
        cohort, [{"model": write_act(IDENTITY)}], validation={"folds": 2}
    )
    results_directory = brainmgf.run(content, tmp_path / "results").folder
    expected = predict_probabilities()
    prepared = brainmgf.prepare(content, tmp_path / "prepared")
    brainmgf.export(results_directory, "Net", tmp_path / "exported")

    with monkeypatch.context() as patch:  # as another user, who has not trained it
        patch.setenv("BRAINMGF_CACHE", str(tmp_path / "cache"))
        assert predict_probabilities().equals(expected)
        write_act(ZEROS)
        with pytest.raises(brainmgf.InputError, match="trust_code"):
            predict_probabilities()
        assert predict_probabilities(trust_code=True).equals(expected)
    assert predict_probabilities().equals(expected)
    exported = Predictor.load(tmp_path / "exported/data/predictor")
    np.testing.assert_array_equal(exported.predict(cohort)["probability"], expected)
    assert brainmgf.run(prepared, results_directory).trained == 0

    changed = brainmgf.run(content, results_directory)
    assert changed.trained == 2 and changed.summary["auc_mean"].item() == 0.5
