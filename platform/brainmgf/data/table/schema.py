"""`ColumnSpec`: the type and role of a cohort column, and how its cells are parsed."""

from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from brainmgf.config.schema import ColumnType
from brainmgf.data.table.cells import (
    DecimalMark,
    format_number,
    is_missing,
    parse_dates,
    parse_numbers,
)

MAX_LEVELS = 10  # a column of numbers with more distinct values can be a quantity

Role = Literal[
    "participant",
    "label",
    "task",
    "modality",
    "family",
    "outcome",
    "covariate",
    "group",
    "confound",
    "ignored",
]


class ColumnSpec(BaseModel):
    """The manifest stores it, so it holds no participant's value and new fields need defaults."""

    model_config = ConfigDict(frozen=True)

    name: str
    type: ColumnType | Literal["file"]
    role: Role = "confound"
    decimal: DecimalMark | None = None  # None unless the cells are numbers, as codes may be too
    unit: str = ""
    date_order: str | None = None  # None unless the cells are dates
    missing_codes: list[float] = []
    bound_count: int = 0  # cells such as 89+, which are read as 89
    unreadable_count: int = 0  # cells of a number or date column that hold other text
    ambiguity: str = ""  # if set, the cells have two readings, which this names

    @property
    def is_numeric(self) -> bool:
        return self.type in ("number", "ordinal", "date")

    @property
    def is_confound_candidate(self) -> bool:
        return self.role in ("covariate", "group", "confound") and self.type not in ("id", "text")

    def is_quantity(self, cells: pd.Series) -> bool:
        """Whether the column could be a numeric target."""
        return self.decimal is not None and len(np.unique(self.to_numbers(cells))) > MAX_LEVELS

    def parse(self, cells: pd.Series) -> np.ndarray:
        """Return numbers, or days for dates, with missing-value codes still in place."""
        if self.date_order:
            return parse_dates(cells, self.date_order)
        return parse_numbers(cells, self.decimal or ".", self.unit)

    def to_numbers(self, cells: pd.Series) -> np.ndarray:
        """Return numbers, or days for dates, with NaN for every missing or unreadable cell."""
        numbers = self.parse(cells)
        return np.where(np.isin(numbers, self.missing_codes), np.nan, numbers)

    def to_categories(self, cells: pd.Series) -> pd.Series:
        """Return one text for each distinct value, and an empty one for a missing-value code."""
        if not self.is_numeric:
            return cells.mask(np.isin(self.parse(cells), self.missing_codes), "")
        texts = pd.Series(map(format_number, self.to_numbers(cells)), cells.index, dtype=object)
        return texts.mask(cells.index.isin(self.find_unreadable(cells).index), cells)

    def find_unreadable(self, cells: pd.Series) -> pd.Series:
        """Return the cells that are neither parsed nor marked as missing."""
        unparsed = cells[np.isnan(self.parse(cells))]
        return unparsed[~unparsed.map(is_missing).astype(bool)]


type Schema = dict[str, ColumnSpec]
