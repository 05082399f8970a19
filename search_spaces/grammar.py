"""The grammar of a search space: per setting, a list of choices or a range."""

import math
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Scalar = bool | int | float | str | None


class Dimension(BaseModel):
    """The values of one setting. A bare list stands for `choices`."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    choices: list[Any] | None = Field(None, min_length=1, description="The values to choose from.")
    low: float | None = Field(None, description="The lower end of a range.")
    high: float | None = Field(None, description="The upper end of a range.")
    log: bool = Field(False, description="Sample the range on a logarithmic scale.")
    integer: bool = Field(False, description="Integers only; implied if the setting is an integer.")
    points: int | None = Field(None, ge=2, le=10_000, description="Points of the range in a grid.")
    when: dict[str, Scalar | list[Scalar]] = Field(
        {}, description="Search this only where these other settings have these values."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict | cls):
            return value
        return {"choices": value if isinstance(value, list) else [value]}

    @model_validator(mode="after")
    def _validate_choices_or_range(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None:
                raise ValueError("give either choices or a range, not both")
        elif self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give a list of values, or a range with low below high")
        elif self.log and self.low <= 0:
            raise ValueError("a log range must be positive; raise low or remove log")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        assert self.low is not None and self.high is not None
        if self.integer:
            return math.ceil(self.low), math.floor(self.high)
        return self.low, self.high

    def count_grid_points(self) -> int | None:
        """Return the number of grid points, or None for a continuous range without `points`."""
        if self.choices is not None:
            return len(self.choices)
        low, high = self.bounds
        return self.points or (int(high - low) + 1 if self.integer else None)

    def list_grid_points(self) -> list[Any]:
        if self.choices is not None:
            return self.choices
        low, high = self.bounds
        if self.points is None:
            return list(range(int(low), int(high) + 1))
        fractions = [i / (self.points - 1) for i in range(self.points)]
        values = [
            low * (high / low) ** s if self.log else low + (high - low) * s for s in fractions
        ]
        return [round(v) if self.integer else float(f"{v:.10g}") for v in values]

    def has_value(self, value: Any) -> bool:
        """Return whether `value` is a grid point, or lies within the range."""
        if self.choices is not None or self.points:
            return value in self.list_grid_points()
        return isinstance(value, int | float) and self.bounds[0] <= value <= self.bounds[1]

    def is_active(self, settings: Mapping[str, Any]) -> bool:
        return all(
            name in settings
            and settings[name] in (expected if isinstance(expected, list) else [expected])
            for name, expected in self.when.items()
        )


Space = dict[str, Dimension]


def sort_by_dependency(space: Space) -> Space:
    """Sort `space` topologically by `when`, and otherwise by name, independent of the file's order."""
    dependencies = {name: sorted(space[name].when.keys() & space.keys()) for name in sorted(space)}
    return {name: space[name] for name in TopologicalSorter(dependencies).static_order()}


def iterate_grid(space: Space, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `settings` merged with each combination of `space`, which is sorted by dependency."""
    if not space:
        yield settings
        return
    (name, dimension), *rest = space.items()
    if not dimension.is_active(settings):
        yield from iterate_grid(dict(rest), settings)
        return
    for value in dimension.list_grid_points():
        yield from iterate_grid(dict(rest), settings | {name: value})
