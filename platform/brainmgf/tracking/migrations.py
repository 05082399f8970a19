"""Migrate the manifest of any release to the current format, so that no reader checks versions."""

from typing import Any

import pandas as pd

from brainmgf.config.schema import parse_ablation_group
from brainmgf.data.graphs.connectome import has_confound_step

type Json = dict[str, Any]


def migrate_manifest(manifest: Json) -> Json:
    """Return a copy with the fields that its release did not store and that have no fixed default."""
    if "columns" not in manifest:
        manifest = _migrate_from_756386d(manifest)
    variants = [
        {"ablation_group": parse_ablation_group(variant["name"])} | variant
        for variant in manifest["variants"]
    ]
    return manifest | {"variants": variants}


def _migrate_from_756386d(manifest: Json) -> Json:
    return manifest | {
        "columns": _encode_categories(manifest),
        "pooling_version": 0,
        "attribution_method": "gradient_times_input",
        "modalities": {
            name: {"confounds": has_confound_step(modality["steps"])} | modality
            for name, modality in manifest["modalities"].items()
        },
        # Only brain_mgf_plus trained on the validation recordings too.
        "variants": [
            {"whole_side": variant["model"] == "plus" and not variant["source"]} | variant
            for variant in manifest["variants"]
        ],
    }


def _encode_categories(manifest: Json) -> Json:
    """Return the confound columns. Only categorical ones were stored, as cells of `recordings`."""
    table = pd.DataFrame(manifest["recordings"])
    label_column = manifest["study"]["data"].get("label_from") or "label"
    names = table.columns.difference(["row", "participant", "label", "task", label_column])
    return {
        name: {"strata": pd.factorize(table[name])[0].tolist(), "ordered": False} for name in names
    }
