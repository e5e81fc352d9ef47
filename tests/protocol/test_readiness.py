"""Tests of the conditions under which a site refuses to start."""

import pytest

import veilsum
from tests import studies
from tests.onboarding.test_validation import run_check
from tests.protocol.dry_runs import COUNT_SQL, get_site_epsilons
from veilsum.analyses import registry
from veilsum.config import identity
from veilsum.errors import DataError, StudyError

COLUMNS = 'sex = { values = ["F", "M"] }\narm = { values = [1, 2] }'
SITE_LINE = 'data = "s1.csv"\n'
SHARED_ROWS = {"id": [1, 1, 2, 3], "year": [2020, 2021, 2021, 2022], "sex": list("FFMM")}


def write_sites(tmp_path, site_text):
    """Write a study of three sites, in which the file of s1 holds `site_text`."""
    path = studies.write_study(
        tmp_path, rows={"sex": list("FMF"), "arm": [1, 2, 1]}, columns=COLUMNS, sites=3
    )
    path.with_name("s1.csv").write_text(site_text, encoding="utf-8")
    return path


def write_filtered_sites(tmp_path, filters, sites_per_person, unit=None):
    path = studies.write_study(
        tmp_path,
        rows=SHARED_ROWS,
        columns='sex = { values = ["F", "M"] }',
        sites=len(filters),
        trust=f"sites_per_person = {sites_per_person}",
        unit=unit,
    )
    studies.write_csv(path.with_name("all.csv"), SHARED_ROWS)
    for index, where in enumerate(filters):
        studies.replace_in_file(path, f'data = "s{index}.csv"', f'data = "all.csv"\nwhere = "{where}"')
    return path


def query_row_count(path, data=None):
    result = veilsum.Study.load(path, data=data).query(COUNT_SQL, epsilon=studies.HUGE_EPSILON)
    return round(float(result))


@pytest.mark.parametrize(
    ("site_text", "declaration", "row_count"),
    [
        ("sex,arm\n", "allow_empty = true", 2),
        ("sex,arm\nFemale,1\n,2\n", 'allow_undeclared = ["sex"]', 4),
        ("sex,arm\nFemale,7\n", 'allow_undeclared = ["sex", "arm"]', 3),
    ],
)
def test_site_starts_only_after_confirmation(tmp_path, site_text, declaration, row_count):
    path = write_sites(tmp_path, site_text)
    digests = identity.compute_config_digests(registry.load_study_config(path))
    with pytest.raises(DataError, match="Site 's1' is not ready") as error_info:
        query_row_count(path)
    assert declaration in str(error_info.value)
    assert "female" not in str(error_info.value).lower()
    assert get_site_epsilons(path) == [0, 0, 0]
    assert run_check(path)["s1", "table", "not ready"].level == "error"

    studies.replace_in_file(path, SITE_LINE, f"{SITE_LINE}{declaration}\n")
    assert query_row_count(path) == row_count
    assert ("s1", "table", "not ready") not in run_check(path)
    assert identity.compute_config_digests(registry.load_study_config(path)) == digests


@pytest.mark.parametrize("site_text", ["sex,arm\n,1\n,2\n", "sex,arm\nFemale,1\nM,7\n"])
def test_missing_or_partly_declared_column_needs_no_confirmation(tmp_path, site_text):
    assert query_row_count(write_sites(tmp_path, site_text)) == 4


def test_site_recode_makes_the_site_ready(tmp_path):
    path = write_sites(tmp_path, "sex,arm\nFemale,1\n")
    studies.replace_in_file(path, SITE_LINE, f'{SITE_LINE}columns.sex.recode = {{ Female = "F" }}\n')
    assert query_row_count(path) == 3


def test_confirmation_must_name_a_declared_column(tmp_path):
    path = write_sites(tmp_path, "sex,arm\nF,1\n")
    studies.replace_in_file(path, SITE_LINE, f'{SITE_LINE}allow_undeclared = ["sexx"]\n')
    with pytest.raises(StudyError, match="Did you mean 'sex'"):
        veilsum.Study.load(path)


@pytest.mark.parametrize("data", [None, SHARED_ROWS])
@pytest.mark.parametrize(
    ("filters", "unit", "row_count"),
    [
        (["year <= 2021", "year = 2021", "id = '3'"], None, 6),
        (["year = 2020", "year = 2021", "year = 2022"], '{ column = "id", max_rows = 2 }', 4),
    ],
)
def test_filters_may_overlap_only_within_sites_per_person(tmp_path, filters, unit, row_count, data):
    path = write_filtered_sites(tmp_path, filters, 1, unit)
    with pytest.raises(DataError, match=r"overlap.*sites_per_person = 1"):
        query_row_count(path, data)
    assert get_site_epsilons(path) == [0, 0, 0]
    assert run_check(path)["study", "overlap"].level == "error"
    assert query_row_count(write_filtered_sites(tmp_path, filters, 2, unit), data) == row_count


def test_disjoint_filters_may_read_one_header_as_different_types(tmp_path):
    path = write_filtered_sites(tmp_path, ["year = 2020", "year = '2021'", "year > 2021"], 1)
    assert query_row_count(path) == 4
