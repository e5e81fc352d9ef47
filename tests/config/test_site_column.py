"""The built-in column `site`."""

import pytest

import veilsum
from tests.studies import COLUMNS, HUGE_EPSILON, load_study, write_study
from veilsum.analyses import registry
from veilsum.config.identity import RequestRecord


def count_by(study, column):
    return {row[column]: row["count"] for row in study.count(by=column, epsilon=HUGE_EPSILON)}


def load_shared_table(frame, filters, **keys):
    config = {
        "name": "t",
        "unit": "row",
        "budget": {"epsilon": 1e12},
        "trust": {"sites_per_person": 1},
        "sites": {name: {"where": where} for name, where in filters.items()},
        "columns": {"x": {"min": 0, "max": 9}},
    }
    return veilsum.Study.from_dict(config | keys, frame, directory=None)


def test_site_groups_filters_and_derives(tmp_path):
    study = load_study(tmp_path, sites=4, columns=COLUMNS + "is_first = { sql = \"site = 'S0'\" }")
    assert count_by(study, "site") == {"s0": 2, "s1": 2, "s2": 1, "s3": 1}
    assert count_by(study, "is_first") == {False: 4, True: 2}
    assert float(study.sum("age", where="site IN ('s1', 's2')", epsilon=HUGE_EPSILON)) == pytest.approx(165)


@pytest.mark.parametrize(("cells", "literals"), [("abb", ("'a'", "'b'")), ((7, 8, 8), (7, 8))])
def test_filter_refers_to_a_header_named_site(cells, literals):
    filters = {"North": f"Site = {literals[0]}", "南部": f"site = {literals[1]}"}
    study = load_shared_table({"site": list(cells), "x": [1, 2, 3]}, filters)
    assert count_by(study, "site") == {"North": 1, "南部": 2}


def test_declared_column_replaces_the_built_in_column():
    columns = {"x": {"min": 0, "max": 9}, "Site": {"values": ["arm", "leg"]}}
    frame = {"site": ["leg", "leg", "arm"], "x": [1, 2, 3]}
    study = load_shared_table(frame, {"a": "x < 2", "b": "x >= 2"}, columns=columns)
    assert count_by(study, "Site") == {"arm": 1, "leg": 2, None: 0}


def test_single_table_has_no_site_column(tmp_path):
    with pytest.raises(veilsum.QueryError, match="site"):
        load_study(tmp_path).count(by="site", epsilon=1)


def test_site_cannot_override_the_notation_of_the_built_in_column(tmp_path):
    with pytest.raises(veilsum.StudyError, match="built-in"):
        load_study(tmp_path, sites=2, extra='[sites.s0.columns]\nsite = { source = "kind" }')


def test_stored_request_with_site_as_an_alias_still_matches(tmp_path):
    config = registry.load_study_config(write_study(tmp_path, sites=2))
    request = registry.build_release(None, {"sql": "SELECT COUNT(*) AS site FROM data", "epsilon": 1}).request
    assert RequestRecord.from_request(config, request).find_difference(RequestRecord(request, {})) is None
