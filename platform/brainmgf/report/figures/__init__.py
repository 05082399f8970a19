"""The report's figures. Any module of this package may register a function that draws one."""

import importlib
import pkgutil

_LEADING_MODULES = ["scores", "predictions", "edges", "training"]  # in the report's order

for _name in [*_LEADING_MODULES, *(module.name for module in pkgutil.iter_modules(__path__))]:
    importlib.import_module(f"{__name__}.{_name}")
