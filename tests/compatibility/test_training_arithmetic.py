"""Stored fits are found by their model's `version`, so a change in rounding needs a new one too.

Training amplifies such a change until it moves the best epoch, yet in a fit as short as those of
golden.json it is smaller than the difference between two CPUs. These digests are therefore exact.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import ROOT

SCRIPT = Path(__file__).with_name("training_digests.py")
EXPECTED = json.loads((ROOT / "tests/fixtures/training_digests.json").read_text())
UPDATE_COMMAND = f"python {SCRIPT.relative_to(ROOT)} --update"


def test_training_arithmetic_changes_only_with_a_new_version():
    actual = json.loads(subprocess.check_output([sys.executable, SCRIPT]))
    assert actual["fits"].keys() == EXPECTED["fits"].keys(), f"run {UPDATE_COMMAND}"
    if actual["kernels"] != EXPECTED["kernels"]:
        pytest.skip("torch or NumPy rounds differently here than where the digests were stored")
    assert actual["fits"] == EXPECTED["fits"], (
        f"raise these models' version in search_spaces/models.yaml, then run {UPDATE_COMMAND}"
    )


def test_digests_match_pinned_library_versions():
    """Otherwise an upgrade would turn the test above into a skip."""
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    for name, version in EXPECTED["libraries"].items():
        assert f"{name}=={version}" in pins, f"run {UPDATE_COMMAND}"
