"""Migration of the manifest of release 756386d to the current format."""

import json
import tarfile

from brainmgf.tracking.manifest import Manifest
from support.helpers import ROOT


def test_migration_adds_the_fields_missing_in_756386d():
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        (name,) = [name for name in archive.getnames() if name.endswith("/manifest.json")]
        stored = json.load(archive.extractfile(name))
    stored["variants"][0]["name"] = "base[depth=1]"
    for index, recording in enumerate(stored["recordings"]):
        recording["scanner"] = "ab"[index % 2]

    manifest = Manifest.model_validate(stored)

    assert (manifest.pooling_version, manifest.attribution_method) == (0, "gradient_times_input")
    assert manifest.variants[0].ablation_group == "base[depth]"
    assert {variant.model for variant in manifest.variants if variant.carries_prior} == {"plus"}
    assert manifest.columns["scanner"].strata[:4] == [0, 1, 0, 1]
    assert not manifest.columns.keys() & {"row", "participant", "label", "task"}
    assert "columns" not in stored
