"""Column keys for notation, nullability and labels, and a site's overrides of them."""

import datetime

import msgspec
import pytest

from veilsum import StudyError
from veilsum.accounting import PrivacyCost
from veilsum.analyses.query.parser import QueryRequest
from veilsum.config.identity import RequestRecord, compute_config_digests
from veilsum.config.loader import build_config

PERSON_UNIT = {"column": "id", "max_rows": 2}


def make_config(columns, **keys):
    return build_config(
        {"name": "s", "unit": "row", "budget": {"epsilon": 1}, "columns": columns, **keys}, None, {}
    )


def make_site_config(north, **keys):
    columns = {"seen": {"type": "date", "format": "%d/%m/%Y", "missing": ["?"]}, "fee": {"min": 0, "max": 9}}
    return make_config(columns, trust={"sites_per_person": 1}, sites={"north": north, "south": {}}, **keys)


def make_record(declaration, sql):
    request = QueryRequest(sql=sql, cost=PrivacyCost.from_amounts(1))
    return RequestRecord.from_request(make_config({"g": declaration}), request)


def test_keys_reach_the_source_columns():
    dates = (datetime.date(2020, 1, 1), datetime.date(2021, 1, 1))
    config = make_config(
        {
            "fee": {"min": 0, "max": 500, "prefix": "$", "decimal": ",", "nullable": False, "label": "Fee"},
            "seen": {"min": dates[0], "max": dates[1], "format": ["excel", "%d/%m/%Y"], "per_unit": True},
        },
        unit=PERSON_UNIT,
        read={"thousands": ",", "skip_footer": 2},
    )
    fee, seen, _ = config.source.columns
    assert (fee.prefix, fee.decimal, fee.bounds, fee.dates, fee.nullable) == ("$", ",", (0, 500), None, False)
    assert (seen.formats, seen.bounds, seen.dates, seen.per_unit) == (
        ("excel", "%d/%m/%Y"),
        None,
        dates,
        True,
    )
    assert (config.columns["fee"].label, config.columns["fee"].nullable) == ("Fee", False)


def test_default_keys_are_not_stored():
    config = make_config({"x": {"type": "date", "format": "%Y%m%d", "nullable": True, "per_unit": False}})
    assert msgspec.json.encode(config.declarations) == b'{"x":{"type":"date","format":"%Y%m%d"}}'


@pytest.mark.parametrize(
    ("declaration", "read", "message"),
    [
        ({}, {"thousands": "."}, 'Set decimal = ","'),
        ({}, {"thousands": "0"}, "must be a comma"),
        ({}, {"skip_footer": -1}, "cannot be negative"),
        ({"thousands": ","}, {"decimal": ","}, "also the decimal mark"),
        ({"type": "text", "prefix": "$"}, {}, "prefix is for numbers"),
        ({"prefix": "-"}, {}, "must be a symbol"),
        ({"suffix": "00"}, {}, "must be a symbol"),
        ({"type": "date", "format": []}, {}, "one or more formats"),
        ({"per_unit": True}, {}, "per_unit of 'x'"),
        ({"case_sensitive": True}, {}, "is for text"),
        ({"sql": "1", "nullable": False}, {}, "Remove nullable"),
        ({"values": ["BB", "Bb"]}, {}, "add case_sensitive = true"),
        ({"values": ["Bb", " Bb"], "case_sensitive": True}, {}, "twice; spaces are ignored"),
        ({"values": ["Bb"], "recode": {"1": "bb"}, "case_sensitive": True}, {}, "undeclared value 'bb'"),
    ],
)
def test_invalid_declaration_is_rejected(declaration, read, message):
    with pytest.raises(StudyError, match=message):
        make_config({"x": declaration}, read=read)


@pytest.mark.parametrize("row_filter", [{}, {"where": "cohort = 2"}])
def test_site_overrides_apply_to_that_site_only(row_filter):
    overrides = {"Seen": {"format": "%m/%d/%Y"}, "fee": {"prefix": "$"}, "id": {"source": "MRN"}}
    config = make_site_config({"columns": overrides, **row_filter}, unit=PERSON_UNIT)
    north, south = ({column.name: column for column in site.source.columns} for site in config.sites)
    assert (north["seen"].formats, north["seen"].missing) == (("%m/%d/%Y",), ("?",))
    assert (north["fee"].prefix, north[""].source, "id" in north) == ("$", "MRN", False)
    assert (south["seen"].formats, south["fee"].prefix, south[""].source) == (("%d/%m/%Y",), None, "id")
    assert compute_config_digests(config) == compute_config_digests(make_site_config({}, unit=PERSON_UNIT))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fee": {"max": 99}}, "max must be the same at every site"),
        ({"fees": {"prefix": "$"}}, "does not declare it"),
        ({"seen": {"prefix": "$"}}, "prefix is for numbers"),
    ],
)
def test_invalid_site_override_is_rejected(overrides, message):
    with pytest.raises(StudyError, match=rf"\[sites.north\].*{message}"):
        make_site_config({"columns": overrides})


@pytest.mark.parametrize(("case_sensitive", "expected"), [(True, "sql"), (False, None)])
def test_case_of_a_constant_identifies_a_case_sensitive_request(case_sensitive, expected):
    declaration = {"type": "text", "case_sensitive": case_sensitive}
    record = make_record(declaration, "SELECT COUNT(*) FROM data WHERE g = 'Bb'")
    assert (
        record.find_difference(make_record(declaration, "select count(*) from data where G = 'Bb'")) is None
    )
    assert (
        record.find_difference(make_record(declaration, "SELECT COUNT(*) FROM data WHERE g = 'bb'"))
        == expected
    )


@pytest.mark.parametrize(
    ("source", "is_read"),
    [("(SELECT DISTINCT * FROM data)", True), ("data a NATURAL JOIN data b", True), ("data", False)],
)
def test_column_that_is_read_without_its_name_identifies_a_request(source, is_read):
    first, second = (make_record({"values": [value]}, f"SELECT COUNT(*) FROM {source}") for value in "ab")
    assert first.find_difference(second) == ("declaration of the column 'g'" if is_read else None)


def test_label_does_not_identify_a_request():
    sql = "SELECT COUNT(g) FROM data"
    assert make_record({"label": "Grade"}, sql).find_difference(make_record({}, sql)) is None
