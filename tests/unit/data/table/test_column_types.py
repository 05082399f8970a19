from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from brainmgf.config.schema import DataSection, Validation
from brainmgf.data.table.loader import build_typed_table

ROWS = np.arange(96)
DATES = [date(2021, 1, 1) + timedelta(days=5 * int(row)) for row in ROWS]


def build_table(columns, /, validation=None, **data):
    table = pd.DataFrame(columns).astype(str)
    defaults = {"participant": [f"p{row}" for row in table.index], "label": "0", "task": "all"}
    table = table.assign(**{name: cells for name, cells in defaults.items() if name not in table})
    return build_typed_table(table, DataSection(cohort="cohort.csv", **data), [], validation)


@pytest.mark.parametrize(
    ("name", "cells", "expected_type"),
    [
        ("site", 1 + ROWS % 32, "category"),
        ("scan_site_no", 100 + 7 * (ROWS % 16), "category"),
        ("room", 1 + ROWS % 16, "category"),
        ("room", 100 + 7 * (ROWS % 16), "ordinal"),
        ("room", [1, 2, 3, "annex"] * 24, "category"),
        ("location", [f"L{row % 40}" for row in ROWS], "category"),
        ("location", ["A", "B"] * 24 + [f"L{row}" for row in range(48)], "category"),
        ("distance_to_site", ROWS / 7, "number"),
        ("age", 20 + ROWS % 16, "number"),
        ("age", [*(20 + ROWS[2:] / 2), "89+", "unknown"], "number"),
        ("age", [f"{20 + row % 50:03}Y" for row in ROWS], "number"),
        ("time", [f"{8 + row // 10}:{row % 60:02}" for row in ROWS], "number"),
        ("scanned", DATES, "date"),
        ("volume", [f"{1900 + row}.{1 + row % 9}" for row in ROWS], "number"),
        ("record_id", ROWS, "id"),
        ("remarks", [f"remark {row}" for row in ROWS], "text"),
    ],
)
def test_infers_column_type(name, cells, expected_type):
    typed = build_table({name: cells})
    assert (typed.schema[name].type, typed.errors) == (expected_type, [])
    assert typed.schema[name].is_confound_candidate == (expected_type not in ("id", "text"))


@pytest.mark.parametrize(
    "options",
    [
        {"categories": ["room"]},
        {"columns": {"room": "category"}},
        {"validation": Validation(group_by="room")},
        {"validation": Validation(permute_within="room")},
    ],
)
def test_declared_category_overrides_inference(options):
    assert build_table({"room": ROWS % 16 + 0.5}).schema["room"].type == "number"
    assert build_table({"room": ROWS % 16 + 0.5}, **options).schema["room"].type == "category"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,310", "961.5", "12"], [1310, 961.5, 12]),
        (["1,310", "961", "1,002,000"], [1310, 961, 1002000]),
        (["1,310", "0,5", "12"], [1.31, 0.5, 12]),
        (["1.310", "961,5", "1 200"], [1310, 961.5, 1200]),
        (["1.310", "2.425", "3"], [1.31, 2.425, 3]),
        (["41,5", "20.25", "1e-3"], [41.5, 20.25, 0.001]),
        (["89+", "<5", "\u221230", "≥ 70"], [89, 5, -30, 70]),
        (["24 y", "30 y", "18 m", "41 y"], [24, 30, np.nan, 41]),
        (["100", "-9999", "unknown", "120", "?"], [100, np.nan, np.nan, 120, np.nan]),
        (["9:30", "2:15 PM"], [9.5, 14.25]),
    ],
)
def test_parses_numbers(cells, expected):
    typed = build_table({"label": cells}, target="number")
    assert not typed.errors
    np.testing.assert_equal(typed.schema["label"].to_numbers(typed.table["label"]), expected)


@pytest.mark.parametrize("cells", [["1,310", "961"], ["1.310", "961"], ["1,310", "1,450"]])
def test_ambiguous_number_names_both_readings(cells):
    (error,) = build_table({"label": cells}, target="number", label_from="volume").errors
    assert f"column volume, {cells[-1 if ',' in cells[1] else 0]} can be read as 1." in error
    assert " or 1310" in error or " or 1450" in error


def test_other_columns_and_declarations_resolve_the_decimal_mark():
    def parse_first(columns, /, **data):
        typed = build_table(columns, target="number", **data)
        assert not typed.errors
        return typed.schema["label"].to_numbers(typed.table["label"])[0]

    assert parse_first({"label": ["1,310", "961"], "age": ["20.5", "31"]}) == 1310
    assert parse_first({"label": ["1,310", "1,450"], "age": ["20,5", "31"]}) == 1.31
    assert parse_first({"label": ["1.310", "961"]}, columns={"label": "number"}) == 1.31


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y%m%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d-%b-%y", "%B %d, %Y"),
        *("%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00:00Z", "%d%b%Y"),
    ],
)
def test_parses_dates(date_format):
    typed = build_table({"scanned": ["unknown", *(day.strftime(date_format) for day in DATES)]})
    days = typed.schema["scanned"].to_numbers(typed.table["scanned"])
    assert not typed.errors
    np.testing.assert_equal(days, [np.nan, *((day - date(1900, 1, 1)).days for day in DATES)])


def test_ambiguous_date_names_both_readings():
    (error,) = build_table(
        {"scanned": [f"03/{1 + n % 12:02}/{2010 + n}" for n in range(20)]}
    ).errors
    assert "03/01/2010 can be read as 2010-01-03 or 2010-03-01" in error


def test_category_spellings_are_unified():
    typed = build_table({"site": ["1", "01", "1.0", "Z\u00fcrich", "zu\u0308rich", "2"] * 4})
    assert typed.table["site"].nunique() == 3


@pytest.mark.parametrize(
    "formats", [("{:03}", "{}"), ("sub-b{}", "b{}"), ("{}", "{}.0"), ("\u00e9{}", "e\u0301{}")]
)
def test_spellings_of_one_participant_are_merged(formats):
    ids = [text.format(number) for number in range(10) for text in formats]
    typed = build_table({"participant": ids, "label": np.arange(20) // 2 % 2})
    assert not typed.errors
    assert pd.factorize(typed.table["participant"])[0].tolist() == list(np.arange(20) // 2)


@pytest.mark.parametrize(
    ("columns", "evidence"),
    [
        ({"participant": ["007", "7"], "label": [0, 1]}, "different label"),
        ({"participant": ["007", "7"], "site": ["A", "B"]}, "different site"),
        ({"participant": ["007", "7", "8", "9"]}, "every other id has one row"),
    ],
)
def test_spellings_that_may_be_two_participants_are_refused(columns, evidence):
    (error,) = build_table(columns).errors
    assert f"007 and 7 ({evidence})" in error


def test_labels_may_differ_between_spellings_in_a_within_participant_design():
    typed = build_table({"participant": ["007", "7", "8", "8"], "label": [0, 1, 0, 1]})
    assert (typed.errors, list(typed.table["participant"])) == ([], ["007", "007", "8", "8"])


@pytest.mark.parametrize(
    ("name", "options", "is_family"),
    [
        ("family", {}, True),
        ("rel_family_id", {}, True),
        ("famid", {}, True),
        ("family_income", {}, False),
        ("family", {"family_from": None}, False),
        ("pair", {"family_from": "pair"}, True),
        ("pair", {"validation": Validation(group_by="pair")}, True),
    ],
)
def test_detects_family_column(name, options, is_family):
    typed = build_table({name: ROWS // 2}, **options)
    assert (typed.schema[name].role == "family", typed.errors) == (is_family, [])


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"family": ["yes", "no"] * 20}, {}, "can be a family id or a category"),
        ({"family": [1, 2], "household": [1, 1]}, {}, "family, household could hold family ids"),
        ({"family": [1, 2], "participant": "a"}, {}, "participants a have more than one family"),
        ({"twins": [1, 2]}, {"family_from": "twin"}, "Did you mean twins?"),
        ({"age": [1, 2]}, {"family_from": "label"}, "label cannot hold family ids"),
        ({"age": [1, 2]}, {"columns": {"ages": "number"}}, "Did you mean age?"),
    ],
)
def test_rejects_invalid_column_settings(columns, options, message):
    (error,) = build_table(columns, **options).errors
    assert message in error


def test_column_nested_in_families_is_not_a_confound():
    schema = build_table({"family": ROWS // 2, "mother": [f"m{n // 2}" for n in ROWS]}).schema
    assert (schema["mother"].type, schema["mother"].role) == ("id", "ignored")
