"""Read a study file, apply overrides, and format its validation errors."""

import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError, events

from brainmgf.config.schema import Study
from brainmgf.errors import InputError, suggest_name
from brainmgf.utils.files import resolve_sqlite_uri
from search_spaces.settings import Settings
from trainables.models import is_estimator

if TYPE_CHECKING:
    import pandas as pd

StudySource = str | os.PathLike[str] | Mapping[str, Any]

FRAME_NAME = "the data frame"  # the name of an in-memory cohort in messages
MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256_000, 20, 50_000


def load_study(
    source: StudySource,
    cohort: str | os.PathLike[str] | pd.DataFrame | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> tuple[Study, str, list[str]]:
    """Return the study with absolute paths, its name for messages, and its validation errors.

    Invalid keys are dropped, so that the caller can continue and report the data's errors too.
    """
    if isinstance(source, Mapping):
        if isinstance(data := source.get("data"), Mapping) and _is_frame(data.get("cohort")):
            cohort = data["cohort"] if cohort is None else cohort
            source = {**source, "data": {**data, "cohort": FRAME_NAME}}
        raw, origin, base_directory = _to_json_value(source), "the study", Path.cwd()
    else:
        path = Path(source)
        raw, origin, base_directory = _read_study_file(path), str(path), path.absolute().parent
        raw.setdefault("name", path.stem)
    for key, value in (overrides or {}).items():
        _set_dotted_key(raw, key, _to_json_value(value))
    if _is_frame(cohort):
        _set_dotted_key(raw, "data.cohort", FRAME_NAME)
    elif cohort is not None:
        _set_dotted_key(raw, "data.cohort", _resolve_path(os.fspath(cohort), Path.cwd()))
    raw = {
        key: value
        for key, value in raw.items()
        if value is not None or key not in Study.model_fields
    }
    errors: list[str] = []
    try:
        study = Study.model_validate(raw)
    except ValidationError as error:
        errors_by_path = _format_errors(error, raw)
        errors = [f"{origin}: {text}" for text in errors_by_path.values()]
        try:
            for key_path in sorted(errors_by_path, key=_get_deletion_priority, reverse=True):
                _delete_key(raw, key_path)
            study = Study.model_validate(raw)
        except ValidationError, LookupError:
            raise InputError(*errors) from None
        if any(
            key_path[0] == "data" for key_path in errors_by_path
        ):  # further errors would be side effects
            raise InputError(*errors) from None
    _resolve_study_paths(study, base_directory)
    if _is_frame(cohort):
        study.data.cohort, study.data._frame = FRAME_NAME, cohort
    return study, origin, errors


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        _check_size(text, origin)
        return _to_json_value(YAML(typ="safe", pure=True).load(text))
    except (YAMLError, ValueError, TypeError) as error:
        if isinstance(error, InputError):
            raise
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or error
        raise InputError(
            f"{origin}{line}: not valid YAML: {cause}. Check the indentation (spaces, not tabs), "
            "brackets and quotes."
        ) from None


def validate_setting(name: str, value: Any) -> Any:
    """Return `value` as the schema parses the built-in setting `name`, or raise ValueError."""
    try:
        return Settings.model_validate({name: value}).get_explicit_settings()[name]
    except ValidationError as error:
        raise ValueError(format_error_cause(error.errors()[0])) from None


def _is_frame(cohort: Any) -> bool:
    """Avoid importing pandas, so that errors in the study file are reported quickly."""
    return hasattr(cohort, "columns")


def _read_study_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = parse_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML study file.") from None
    if not isinstance(raw, dict):
        raise InputError(f"{path}: not a study file. It needs at least `data: {{cohort: PATH}}`.")
    return raw


def _check_size(text: str | bytes, origin: str) -> None:
    """Limit the size, depth and value count after alias expansion, without expanding aliases."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{origin}: larger than {MAX_BYTES:,} bytes. Is it the study file?")
    value_count = 0
    anchor_sizes = dict[str, int]()
    open_collections = list[tuple[str | None, int]]()
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.AliasEvent):
            value_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor], value_count = (
                MAX_VALUES + 1,
                value_count + 1,
            )  # a recursive alias is infinite
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor or ""] = value_count - start
        else:
            value_count += 1
        if value_count > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            raise InputError(
                f"{origin}: too large or too deeply nested. A study may have {MAX_VALUES:,} values, "
                f"aliases expanded, in {MAX_DEPTH} levels."
            )


def _to_json_value(value: Any, depth: int = 0) -> Any:
    """Return a copy with JSON types only, so that callers may pass paths, tuples and NumPy values."""
    if depth > MAX_DEPTH:
        raise InputError(f"the study is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, depth + 1) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)


def _set_dotted_key(raw: dict[str, Any], dotted_key: str, value: Any) -> None:
    *parents, last_key = dotted_key.split(".")
    for key in parents:
        if raw.get(key) is None:
            raw[key] = {}
        elif key == "modalities" and isinstance(raw[key], list):
            raw[key] = dict.fromkeys(map(str, raw[key]))
        if not isinstance(raw[key], dict):
            raise InputError(
                f"--set {dotted_key}: {key} is not a mapping. Set the entire value of {key}."
            )
        raw = raw[key]
    raw[last_key] = value


def _format_errors(error: ValidationError, raw: dict[str, Any]) -> dict[tuple[Any, ...], str]:
    """Return one message per key path. Of the errors of a union's members, keep the deepest."""
    messages: dict[tuple[Any, ...], str] = {}
    for detail in sorted(error.errors(), key=lambda detail: -len(detail["loc"])):
        key_path = _to_key_path(detail["loc"], raw)
        key = ".".join(str(p + 1 if isinstance(p, int) else p) for p in key_path)
        if detail["type"] == "extra_forbidden":
            valid_keys = _list_valid_keys(key_path[:-1])
            fix = suggest_name(key_path[-1], valid_keys)
            if key_path[-1] in Settings.model_fields:
                fix = "It belongs under `settings`."
            text = f"unknown key {key}. {fix}"
        elif detail["type"] == "missing":
            key_path = (*key_path, detail["loc"][-1])
            text = f"{'.'.join(key_path)} is missing. A study needs `data: {{cohort: PATH}}`."
        elif any(other[: len(key_path)] == key_path and other != key_path for other in messages):
            continue
        else:
            text = f"{key}: {format_error_cause(detail)}."
        messages.setdefault(key_path, text)
    return messages


def format_error_cause(detail: ErrorDetails) -> str:
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    expected = detail["msg"].replace("Input should", "it should").split(" or instance of")[0]
    return f"{repr(detail['input'])[:60]} is invalid: {expected[0].lower()}{expected[1:]}"


def _to_key_path(location: tuple[Any, ...], raw: Any) -> tuple[Any, ...]:
    """Return the pydantic `location` without the parts that name union members."""
    key_path = []
    for part in location:
        if isinstance(raw, dict | list) and part in (
            range(len(raw)) if isinstance(raw, list) else raw
        ):
            key_path.append(part)
            raw = raw[part]
    return tuple(key_path)


def _list_valid_keys(key_path: tuple[Any, ...]) -> list[str]:
    model: type[BaseModel] = Study
    for part in key_path:
        if part in model.model_fields:
            model = _find_model_class(model.model_fields[part].annotation) or model
    return list(model.model_fields)


def _find_model_class(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model_class, typing.get_args(annotation))), None)


def _get_deletion_priority(key_path: tuple[Any, ...]) -> tuple[int, int]:
    """Rank deep keys and high list indices first, so that a deletion shifts no other path."""
    return len(key_path), key_path[-1] if isinstance(key_path[-1], int) else 0


def _delete_key(raw: Any, key_path: tuple[Any, ...]) -> None:
    if key_path[:2] == ("search", "space"):
        key_path = key_path[:3]
    for part in key_path[:-1]:
        raw = raw[part]
    del raw[key_path[-1]]


def _resolve_study_paths(study: Study, base_directory: Path) -> None:
    study.data.cohort = _resolve_path(study.data.cohort, base_directory)
    study.tracking.uri = study.tracking.uri and resolve_sqlite_uri(
        study.tracking.uri, base_directory
    )
    for options in (study.data.modalities or {}).values():
        options.atlas = options.atlas and _resolve_path(options.atlas, base_directory)
        options.names = options.names and _resolve_path(options.names, base_directory)
    for entry in study.variants or []:
        for key, levels in [*entry.ablate.items(), *entry.cross.items()]:
            if key.rpartition(".")[2] == "atlas":
                _resolve_paths(levels, base_directory)
        if entry.model and ":" in entry.model and not is_estimator(entry.model):
            file, _, name = entry.model.rpartition(":")
            entry.model = f"{_resolve_path(file, base_directory)}:{name}"


def _resolve_paths(paths: Any, base_directory: Path) -> None:
    """Make the strings in the list or mapping `paths` absolute, in place."""
    for key, path in paths.items() if isinstance(paths, dict) else enumerate(paths):
        paths[key] = _resolve_path(path, base_directory) if isinstance(path, str) else path


def _resolve_path(path: str, base_directory: Path) -> str:
    if path == "simulated":
        return path
    return str((base_directory / Path(path.replace("\\", "/")).expanduser()).resolve())
