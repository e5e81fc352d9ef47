"""Declared number and date notations give exact values, and each error suggests a declaration that does."""

import datetime
import re
import tomllib

import msgspec
import numpy as np
import pytest

from tests.aggregates.columns import make_source_column
from tests.data.helpers import ID_COLUMN, load_rows
from tests.data.notation_cases import DAY, INVALID_CASES, VALID_CASES, make_column, make_date_column
from veilsum.errors import DataError


def load_values(column, cells, **options):
    return [value for (value,) in load_rows(None, column, frame={"v": cells}, **options)]


def get_error(column, cells, **options):
    with pytest.raises(DataError) as raised:
        load_values(column, cells, **options)
    return str(raised.value)


def apply_each_suggestion(column, cells, **options):
    """Return the values of `cells` under each declaration that their load error suggests."""
    results = []
    for settings in re.findall(r"set (.*?) for the column 'v'", get_error(column, cells, **options)):
        for choice in settings.split(" or "):
            fields = tomllib.loads(f"v = {{ {choice} }}")["v"]
            if formats := fields.pop("format", None):
                fields["formats"] = (formats,) if isinstance(formats, str) else tuple(formats)
            results.append(load_values(msgspec.structs.replace(column, **fields), cells, **options))
    return results


@pytest.mark.parametrize(("column", "cells", "expected"), VALID_CASES)
def test_declared_notation_gives_exact_values(column, cells, expected):
    assert load_values(column, cells) == expected


@pytest.mark.parametrize(("column", "cell", "message"), INVALID_CASES)
def test_invalid_cell_stops_the_load(column, cell, message):
    assert message in get_error(column, [cell])


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["48,000", "39500"], {}, [[48000, 39500], [48, 39500]]),
        (["48,000", "39500"], {"decimal": ","}, [[48000, 39500], [48, 39500]]),
        (["48.000"], {"decimal": ","}, [[48000], [48]]),
        (["0,125"], {}, [[0.125]]),
        (["21.5"], {"decimal": ","}, [[21.5]]),
        (["1,234,567"], {"decimal": ","}, [[1234567]]),
        (["1.825,23"], {}, [[1825.23]]),
        (["1 234"], {"decimal": ","}, [[1234]]),
        (["12.5%"], {}, [[12.5]]),
        (["-$20.00"], {}, [[-20]]),
    ],
)
def test_suggested_number_declarations_give_each_reading(cells, options, expected):
    assert apply_each_suggestion(make_column(), cells, **options) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("44722", [DAY]),
        ("10/06/2022 14:30", [DAY, datetime.date(2022, 10, 6)]),
        ("June 10, 2022", [DAY]),
        ("20220610", [DAY]),
    ],
)
def test_suggested_date_formats_give_each_reading(cell, expected):
    column = make_column("date", values=(DAY, datetime.date(2022, 10, 6)))
    assert apply_each_suggestion(column, [cell]) == [[date] for date in expected]


@pytest.mark.parametrize(
    "cell", ["<0.5", "≥ 90", "85+", "<LOD", "BLQ", "not detected", "12k", "120/80", "5-"]
)
def test_measurement_is_never_suggested_as_missing(cell):
    message = get_error(make_column(), [cell])
    assert f'recode = {{ "{cell}" = ' in message
    assert "missing" not in message


def test_decimal_comma_is_confirmed_by_another_cell_or_the_range():
    assert load_values(make_column(), ["1,650", "1,7"], decimal=",") == [1.65, 1.7]
    assert load_values(make_column(bounds=(0, 3)), ["1,650"], decimal=",") == [1.65]


def test_column_marks_override_read_options_also_for_typed_cells():
    assert load_values(make_column(decimal=","), ["1,500", 2.125], thousands=",") == [1.5, 2.125]
    assert load_values(make_column(), ["1.500", 2.125], decimal=",", thousands=".") == [1500, 2.125]


@pytest.mark.parametrize(
    ("date_format", "cell"),
    [
        ("%a %b %d %H:%M:%S %z %Y", "Fri Jun 10 23:15:00 -0800 2022"),
        ("%a %b %d %H:%M:%S %Z %Y", "Fri Jun 10 01:15:00 JST 2022"),
        ("%d-%b-%Y %I:%M %p %Z", "10-Jun-2022 11:15 PM America/Los_Angeles"),
        ("%d%b%Y", "10JUN2022:23:15:00"),
    ],
)
def test_named_fields_keep_the_local_day(date_format, cell):
    assert load_values(make_date_column(date_format), [cell]) == [DAY]


def test_typed_xpt_zero_is_zero():
    assert load_values(make_column(), np.array([2.0**-260, 1e-80])) == [0, 1e-80]


def test_missing_code_that_matches_an_id_is_named_with_its_line(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("id,weight\n98,70\n99,80\n100,99\n")
    with pytest.raises(DataError, match=r"line 3, column 'id': '99' .* `missing` under \[read\]"):
        load_rows(path, ID_COLUMN, make_source_column("weight"), missing=(99,))
