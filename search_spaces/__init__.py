"""The built-in models, variants and named search spaces as data, and the grammar of a space."""

from functools import cache
from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML


@cache
def load_catalogue(name: str) -> dict[str, Any]:
    """Return the parsed contents of this package's file `<name>.yaml`."""
    return YAML(typ="safe").load(files(__name__).joinpath(f"{name}.yaml").read_bytes())
