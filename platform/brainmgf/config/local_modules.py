"""Find the code that a user's model file runs, by reading its imports. torch is not imported."""

import ast
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from brainmgf.errors import InputError
from brainmgf.utils.files import compute_checksum, compute_digest
from trainables.user_code import UserCode

# Releases up to 42ecd93 stored the text of the model's file alone.
StoredUserCode = Annotated[
    UserCode, BeforeValidator(lambda value: UserCode(value) if isinstance(value, str) else value)
]
# The built-in models run on these too, and upgrading them changes no fit's id.
_BASE_MODULES = sys.stdlib_module_names | {
    *("torch", "torch_geometric", "numpy", "scipy", "sklearn"),
    *("brainmgf", "trainables", "search_spaces", "__main__"),
}
_SITE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_EXTENSION_SUFFIXES = (".so", ".pyd")
_IMPORT_FUNCTION_NAMES = ("import_module", "__import__")


class ModelFile:
    """A user's model file and its transitive imports.

    Attributes:
        code: The file and its local modules, which are those outside site-packages.
        tree: The file's syntax tree.
        module_trees: The syntax tree of each local module, by its path in `code.modules`.
        module_files: The source path of each local module.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        text, self.tree = _parse_file(file)
        self.module_trees: dict[str, ast.Module] = {}
        self.module_files: list[Path] = []
        self._module_texts: dict[str, str] = {}
        self._installed_versions: dict[str, str] = {}
        self._locations: dict[str, list[Path]] = {}  # of each local module and package
        self._visited: set[tuple[str, bool]] = set()
        self._has_dynamic_import = False

        root = next(p for p in file.absolute().parents if not (p / "__init__.py").is_file())
        package = ".".join(file.absolute().parent.relative_to(root).parts)
        if not any(isinstance(n, ast.ImportFrom) and n.level for n in ast.walk(self.tree)):
            package = ""
        self._search_path = [str(file.absolute().parent), str(root), *sys.path]
        PathFinder.invalidate_caches()
        self._follow_imports(file, self.tree, package, is_required=True)
        if self._has_dynamic_import:  # it may name any module of the packages in use
            for name in [name for name in self._locations if "." not in name]:
                self._add_submodules(name, "**/*.py")
        self.code = UserCode(text, tuple(sorted(self._module_texts.items())), package)

    def compute_fingerprint(self) -> str:
        """Return a digest of the code, apart from comments, docstrings, layout and location."""
        modules = {path: ast.unparse(tree) for path, tree in self.module_trees.items()}
        return compute_digest(
            ast.unparse(self.tree), modules, self.code.package, self._installed_versions
        )

    def _follow_imports(
        self, file: Path, tree: ast.Module, package: str, is_required: bool
    ) -> None:
        """Add the imports of `tree`. `is_required` means that the model's import needs `file`."""
        self._search_path = _apply_path_changes(file, tree, self._search_path)
        for node in ast.walk(tree):
            must_exist = is_required and node in tree.body
            try:
                for name in self._list_imported_names(node, package):
                    self._add_module(name, must_exist)
            except ImportError as error:
                if must_exist:
                    raise InputError(f"{file}, line {node.lineno}: {error}") from None  # type: ignore[attr-defined]

    def _list_imported_names(self, node: ast.AST, package: str) -> list[str]:
        """Return absolute names. Each `from` name is listed, since it may be a submodule."""
        match node:
            case ast.Import(names=aliases):
                return [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                parent = _resolve_name("." * level + (module or ""), package)
                return [f"{parent}.{alias.name}" for alias in aliases]
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function), args=[argument, *_]
            ) if function in _IMPORT_FUNCTION_NAMES:
                self._has_dynamic_import |= not isinstance(argument, ast.Constant)
                match argument:
                    case ast.Constant(value=str(name)):
                        return [_resolve_name(name, package)]
                    case ast.JoinedStr(values=[ast.Constant(value=str(prefix)), *_]):
                        return [_resolve_name(prefix.rpartition(".")[0], package)]
        return []

    def _add_module(self, name: str, is_required: bool) -> None:
        """Add `name` and its parent packages, where they are local modules."""
        parent, _, last_name = name.rpartition(".")
        if not name or name in _BASE_MODULES or (name, is_required) in self._visited:
            return
        self._visited.add((name, is_required))
        if parent:
            self._add_module(parent, is_required)
        if last_name == "*":  # `__all__` may name submodules
            self._add_submodules(parent, "*.py")
            return
        locations = self._find_submodule(parent, last_name) if parent else self._find_root(name)
        if not locations:
            return
        self._locations[name] = locations
        is_package = locations[0].is_dir()
        file = locations[0] / "__init__.py" if is_package else locations[0]
        if file.is_file():  # a namespace package has none
            path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            self._module_texts[path], self.module_trees[path] = _parse_file(file)
            self.module_files.append(file)
            package = name if is_package else parent
            self._follow_imports(file, self.module_trees[path], package, is_required)

    def _add_submodules(self, package: str, pattern: str) -> None:
        for directory in self._locations.get(package, []):
            for file in sorted({*directory.glob(pattern)} - {self._file.absolute()}):
                parts = file.relative_to(directory).with_suffix("").parts
                name = ".".join([package, *parts]).removesuffix(".__init__")
                self._add_module(name, is_required=False)

    def _find_submodule(self, package: str, name: str) -> list[Path]:
        """Search in Python's order: a regular package, a file, then a namespace package."""
        candidates = [directory / name for directory in self._locations.get(package, [])]
        for candidate in candidates:
            if (candidate / "__init__.py").is_file():
                return [candidate]
            if (file := candidate.with_name(f"{name}.py")).is_file():
                return [file]
        return [candidate for candidate in candidates if candidate.is_dir()]

    def _find_root(self, name: str) -> list[Path]:
        """Return a top-level module's file or directories. For an installed one, record its version."""
        spec = PathFinder.find_spec(name, self._search_path)
        with suppress(ValueError):  # it is in sys.modules, and has no spec
            spec = spec or importlib.util.find_spec(name)  # an editable install's own finder
        if spec is None:
            raise ImportError(
                f"no module named {name} was found. Put it beside {self._file.name}, add its "
                "directory to PYTHONPATH, or install it."
            )
        locations = [Path(p) for p in spec.submodule_search_locations or [spec.origin or ""]]
        if not locations[0].exists() or _SITE_DIRECTORY_NAMES & {*locations[0].parts}:
            version = _get_index_version(name)
        elif spec.origin and any(f.suffix != ".py" for f in _list_code_files(locations)):
            version = None  # compiled, so it cannot be sent as text
            if not importlib.util.find_spec(name):
                raise ImportError(f"{name} has compiled modules, so it must be installed.")
        else:
            return locations
        self._installed_versions[name] = version or _digest_files(locations)
        return []


def _parse_file(file: Path) -> tuple[str, ast.Module]:
    """Return the text, and its tree without docstrings and the `__main__` block, which do not run."""
    try:
        text = file.read_text("utf-8-sig")
        tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(
            f"{file} cannot be read as Python: {error}. Fix the file or its path."
        ) from None
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [s for s in node.body if not _is_inert(s)]  # type: ignore[attr-defined]
    return text, tree


def _is_inert(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Constant()):
            return True
        case ast.If(test=test, orelse=[]):
            return ast.unparse(test) == "__name__ == '__main__'"
    return False


def _resolve_name(name: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        raise ImportError(
            f"the relative import {name} leads outside any package. Write an absolute import, or "
            "add an __init__.py to the directory."
        ) from None


def _apply_path_changes(file: Path, tree: ast.Module, search_path: list[str]) -> list[str]:
    """Return `search_path` as the file's top-level changes to `sys.path` leave it.

    Only those statements run, after the standard imports and assignments that precede them.
    """
    changes = [s for s in tree.body if _is_path_change(s)]
    if not changes:
        return search_path
    namespace: dict[str, Any] = {"__file__": str(file.absolute())}
    process_path, sys.path = sys.path, list(search_path)
    try:
        for statement in tree.body[: tree.body.index(changes[-1]) + 1]:
            if statement in changes or _is_path_prerequisite(statement):
                with suppress(Exception):  # it uses a name from an import that was skipped
                    exec(ast.unparse(statement), namespace)
        return [p if p in search_path else str(file.absolute().parent / p) for p in sys.path]
    finally:
        sys.path = process_path


def _is_path_change(statement: ast.stmt) -> bool:
    return not isinstance(statement, ast.ClassDef | ast.FunctionDef) and any(
        isinstance(node, ast.Attribute) and ast.unparse(node) in ("sys.path", "site.addsitedir")
        for node in ast.walk(statement)
    )


def _is_path_prerequisite(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import(names=aliases):
            return any(a.name.partition(".")[0] in sys.stdlib_module_names for a in aliases)
        case ast.ImportFrom(module=str(module), level=0):
            return module.partition(".")[0] in sys.stdlib_module_names
        case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()):
            return True
    return False


def _get_index_version(module_name: str) -> str | None:
    """Return None for an install from a directory or URL, whose code can change under one version."""
    names = sorted({*_map_distributions(tuple(sys.path)).get(module_name, [])})
    distributions = [importlib.metadata.distribution(name) for name in names]
    if any(d.origin and "conda" not in (d.read_text("INSTALLER") or "") for d in distributions):
        return None
    return " ".join(d.version.partition("+")[0] for d in distributions) or None


@cache
def _map_distributions(search_path: tuple[str, ...]) -> dict[str, list[str]]:
    """Return distributions by module. Cached per `search_path`, as it reads every file list."""
    return dict(importlib.metadata.packages_distributions())


def _list_code_files(locations: list[Path]) -> Iterator[Path]:
    for location in locations:
        files = sorted(location.rglob("*")) if location.is_dir() else [location]
        yield from (f for f in files if f.suffix in (".py", *_EXTENSION_SUFFIXES) and f.is_file())


def _digest_files(locations: list[Path]) -> str:
    return compute_digest([(file.name, _digest_file(file)) for file in _list_code_files(locations)])


def _digest_file(file: Path) -> str:
    with suppress(InputError):
        if file.suffix == ".py":
            return compute_digest(ast.unparse(_parse_file(file)[1]))
    return compute_checksum(file.read_bytes())
