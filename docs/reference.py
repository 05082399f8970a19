"""Write docs/settings.md and study.schema.json from the schema: python docs/reference.py"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from brainmgf.config import schema
from brainmgf.config.models import LARGE_COHORT_SIZE, find_model, get_built_in_models
from search_spaces.grammar import Dimension
from search_spaces.settings import Settings

ROOT = Path(__file__).resolve().parent.parent
SECTIONS: dict[str, type[BaseModel]] = {
    "Top level": schema.Study,
    "`data`": schema.DataSection,
    "`data.modalities.NAME`": schema.Modality,
    "`validation`": schema.Validation,
    "An entry of `variants`": schema.VariantEntry,
    "`settings`": Settings,
    "`search`": schema.Search,
    "`search.space.SETTING`": Dimension,
    "`tracking`": schema.Tracking,
}


def format_code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def render_section(title: str, model: type[BaseModel]) -> str:
    lines = [f"## {title}\n", "| key | default | meaning |", "|---|---|---|"]
    for name, field_schema in model.model_json_schema()["properties"].items():
        if "description" in field_schema and (
            model is Settings or name not in Settings.model_fields
        ):
            choices = [
                choice
                for values in field_schema.get("anyOf", [field_schema])
                for choice in values.get("enum", [])
            ]
            options = f" One of {', '.join(map(format_code, choices))}." if choices else ""
            default = (
                ""
                if field_schema.get("default") in (None, {}) or name == "name"
                else format_code(field_schema["default"])
            )
            lines.append(f"| `{name}` | {default} | {field_schema['description']}{options} |")
    return "\n".join(lines)


def render_models() -> str:
    lines = [
        "## The settings of each model\n",
        "| model | has | its own defaults |",
        "|---|---|---|",
    ]
    for name, entry in get_built_in_models().items():
        defaults, large_cohort_defaults = (
            ", ".join(f"{key} {value}" for key, value in entry.get(kind, {}).items())
            for kind in ("defaults", "large_cohort_defaults")
        )
        defaults += (
            f"; from {LARGE_COHORT_SIZE} participants also {large_cohort_defaults}"
            if large_cohort_defaults
            else ""
        )
        lines.append(
            f"| `{name}` | {', '.join(find_model(name).defaults) or 'none'} | {defaults} |"
        )
    return "\n".join(lines)


def render_files() -> dict[Path, str]:
    header = (
        "# Settings reference\n\nEvery key of a study file. [study.md](study.md) explains how they work "
        "together. `docs/reference.py`\nwrites this page from the schema."
    )
    page = "\n\n".join(
        [header, *(render_section(*item) for item in SECTIONS.items()), render_models()]
    )
    return {
        ROOT / "docs/settings.md": page + "\n",
        ROOT / schema.SCHEMA_FILE: schema.render_json_schema(),
    }


if __name__ == "__main__":
    for path, text in render_files().items():
        path.write_text(text)
