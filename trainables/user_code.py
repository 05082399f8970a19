"""A user's model file with the local modules that it imports, executed from their text."""

import linecache
import re
import sys
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from types import CodeType, ModuleType

_NAME_PREFIX = "user_model_"


@dataclass(frozen=True)
class UserCode:
    """Source code that is sent with each fit, so workers need no shared disk.

    The fields are stored by name.

    Attributes:
        text: The source of the model's file.
        modules: The path, such as `lab/layers.py`, and the source of each local module.
        package: The package for the model file's relative imports; empty if it has none.
    """

    text: str
    modules: tuple[tuple[str, str], ...] = ()
    package: str = ""


class UserImporter:
    """Imports one `UserCode`. Its modules are in `sys.modules` only within `activate_modules`.

    Two models can thus have different modules of one name, and the process's modules are unchanged.
    """

    def __init__(self, code: UserCode) -> None:
        self._code = code
        self._model_name = f"{_NAME_PREFIX}{zlib.crc32(repr(code).encode()):08x}"
        self._texts: dict[str, str] = {}
        self._package_names: set[str] = set()
        for path, text in code.modules:
            parts = PurePosixPath(path).with_suffix("").parts
            self._texts[".".join(parts).removesuffix(".__init__")] = text
            self._package_names |= {".".join(parts[:end]) for end in range(1, len(parts))}
        self._root_names = {name.partition(".")[0] for name in self._texts}
        # PyG caches the code that it generates for a layer as the module MODULE_CLASS_propagate.
        roots = "|".join(map(re.escape, self._root_names))
        self._is_user_module_name = re.compile(
            rf"({roots})(\..+|_\w+_(propagate|edge_updater))?"
        ).fullmatch
        self._imported: dict[str, ModuleType] = {}

    def import_model_file(self) -> ModuleType:
        """Execute the model's file. Call it within `activate_modules`."""
        module = sys.modules[self._model_name] = ModuleType(self._model_name)
        module.__package__ = self._code.package
        module.__file__ = f"{self._model_name}.py"
        exec(_compile_text(self._code.text, module.__file__), module.__dict__)
        return module

    @contextmanager
    def activate_modules(self) -> Iterator[None]:
        """Make `import` resolve to the stored modules, including imports inside functions."""
        if not self._root_names:
            yield
            return
        is_shadowing = any(name in sys.modules for name in self._root_names)
        shadowed = self._pop_modules(list(sys.modules)) if is_shadowing else {}
        outer_names = set(sys.modules)
        sys.modules.update(self._imported)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._imported = self._pop_modules(list(sys.modules.keys() - outer_names))
            sys.modules.update(shadowed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of a stored module. A copy on disk supplies the directory, for data files."""
        if name not in self._texts and name not in self._package_names:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        disk_spec = next(filter(None, specs), ModuleSpec(name, None))
        file = Path(disk_spec.origin or "").parent / f"{self._model_name}.{name}.py"
        spec = ModuleSpec(name, self, origin=str(file))  # type: ignore[arg-type]
        spec.has_location = True
        if name in self._package_names:
            spec.submodule_search_locations = list(disk_spec.submodule_search_locations or [])
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Use the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        text = self._texts.get(module.__name__, "")  # a namespace package has none
        exec(_compile_text(text, str(module.__file__)), module.__dict__)

    def _pop_modules(self, names: list[str]) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in names if self._is_user_module_name(name)}


def locate_error(error: BaseException) -> str:
    """Return a message suffix that names the traceback's last line of user code, or ''."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.name.startswith(_NAME_PREFIX) and file.suffix == ".py":
            module_name = file.stem.partition(".")[2]
            location = f"the module {module_name}" if module_name else "the model's file"
            return f" (line {frame.lineno} of {location})"
    return ""


def _compile_text(text: str, filename: str) -> CodeType:
    """`filename` is not on disk, so tracebacks and `inspect` get the lines from `linecache`."""
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    return _compile_cached(text, filename)


@cache
def _compile_cached(text: str, filename: str) -> CodeType:
    return compile(text, filename, "exec")
