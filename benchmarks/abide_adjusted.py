"""Autism and age on `abide`, raw and adjusted, with the sites mixed and with each held out."""

import argparse
from pathlib import Path

import pandas as pd
from common import EXAMPLES_DIRECTORY, print_row
from ruamel.yaml import YAML

import brainmgf

TARGETS = {
    "autism": ("auc", {}),
    "age": (
        "r",
        {
            "target": "number",
            "label_from": "age",
            "labels": None,
            "covariates": ["site", "sex", "motion"],
        },
    ),
}
SPLITS = {"mixed": {}, "held-out": {"folds": "leave_one_out", "group_by": "site"}}


def main(cohort_path: Path, output_directory: Path) -> None:
    example, columns = YAML(typ="safe").load(EXAMPLES_DIRECTORY / "abide-adjusted.yaml"), {}
    for target, (metric, data) in TARGETS.items():
        for split, validation in SPLITS.items():
            study = example | {"validation": validation, "report": False}
            study["data"] = example["data"] | data | {"cohort": str(cohort_path)}
            tables = brainmgf.run(study, output_directory / f"{target}-{split}")
            cells = {
                row["variant"]: "{:.3f} ({:.2f} to {:.2f}) {}".format(
                    *(row[f"{metric}_{suffix}"] for suffix in ("mean", "low", "high")),
                    row["verdict"],
                )
                for row in tables["summary"].to_dict("records")
            }
            added = tables["added"].set_index("variant").loc["ridge"]
            cells["what ridge adds"] = "{difference:+.3f} ({low:+.2f} to {high:+.2f})".format(
                **added
            )
            columns[f"{target}, sites {split}"] = cells
    print_row("", *columns)
    for name, row in pd.DataFrame(columns).iterrows():
        print_row(name, *row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path, help="abide's cohort.csv")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    main(args.cohort, args.out)
