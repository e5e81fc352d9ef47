"""Estimated bounds as releases: storage, replay, validation, and use by later releases."""

import json
import math

import pytest

import veilsum
from tests import studies
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.query.parser import QueryRequest
from veilsum.config.requests import BoundsEstimate, BoundsRequest

PERSON_UNIT = '{ column = "free", max_rows = 2 }'
MEAN_SQL = "SELECT AVG(free) AS m FROM data"
RANGE_RELEASE = '[releases.span]\nfind = "range"\ncolumn = "free"\nepsilon = 1e9\n'
MEAN_RELEASE = f'[releases.mean]\nsql = "{MEAN_SQL}"\nusing = "span"\nepsilon = 1e9\n'


def test_finding_is_persistent_and_applies_only_where_named(tmp_path):
    path = studies.write_study(tmp_path)
    first = veilsum.Study.load(path).find("range", "free", epsilon=studies.HUGE_EPSILON)
    study = veilsum.Study.load(path)
    assert study.find("range", "free", epsilon=studies.HUGE_EPSILON).rows == first.rows
    assert len(study.charges) == 1
    result = study.query(MEAN_SQL, studies.HUGE_EPSILON, using="range of free")
    assert result.rows[0]["m"] == pytest.approx(3.5, abs=1e-4)
    assert f"free clipped to [{first.rows[0]['min']:g}, {first.rows[0]['max']:g}]" in str(result)
    with pytest.raises(veilsum.Error, match="min and max"):
        study.query(MEAN_SQL, 1)


@pytest.mark.parametrize("model", studies.TRUST_MODELS)
def test_declared_release_uses_declared_finding(tmp_path, model):
    study = studies.load_study(tmp_path, extra=RANGE_RELEASE + MEAN_RELEASE, **studies.TRUST_MODELS[model])
    for _ in range(2):
        assert study.run()["mean"].rows[0]["m"] == pytest.approx(3.5, abs=1e-4)
    assert len(study.charges) == 2


def test_declared_release_cannot_use_later_finding(tmp_path):
    study = studies.load_study(tmp_path, extra=MEAN_RELEASE + RANGE_RELEASE)
    with pytest.raises(veilsum.Error, match="no earlier release"):
        study.run()
    assert not study.charges


def test_find_and_using_work_on_command_line(tmp_path):
    path = studies.write_study(tmp_path)
    common_options = ("--epsilon", "1e9", "--format", "json")
    process = studies.run_command("find", path, "range", "free", "--name", "span", *common_options)
    (row,) = json.loads(process.stdout)["rows"]
    assert row["min"] <= 1 < 6 <= row["max"]
    process = studies.run_command(
        "query", path, "SELECT MEDIAN(free) AS m FROM data", "--using", "span", *common_options
    )
    assert json.loads(process.stdout)["rows"][0]["m"] == pytest.approx(3.5, abs=1e-5)


@pytest.mark.parametrize(("column", "mean"), [("band", 59), ("twice", 7)])
def test_range_of_binned_and_derived_columns(tmp_path, column, mean):
    study = studies.load_study(tmp_path, columns=studies.COLUMNS + 'twice = { sql = "2 * free" }')
    finding = study.find("range", column, epsilon=studies.HUGE_EPSILON)
    (row,) = study.mean(column, epsilon=studies.HUGE_EPSILON, using=finding).rows
    assert row["mean"] == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize(
    ("unit", "arguments", "message"),
    [
        (None, ("range",), "needs a column"),
        (None, ("range", "kind"), "Only numbers"),
        (None, ("range", "grade"), "lists its values"),
        (None, ("range", "aeg"), "age"),
        (None, ("width", "age"), "width"),
        (None, ("max_rows",), "each row is a unit"),
        (PERSON_UNIT, ("max_rows", "age"), "takes no column"),
        (PERSON_UNIT, ("max_groups",), "needs a column"),
        (PERSON_UNIT, ("max_total", "kind"), "needs min and max"),
    ],
)
def test_invalid_request_is_rejected_without_charge(tmp_path, unit, arguments, message):
    columns = studies.COLUMNS.replace('free = { type = "number" }', "")
    study = studies.load_study(tmp_path, unit=unit, columns=columns)
    with pytest.raises(veilsum.Error, match=message):
        study.find(*arguments, epsilon=1)
    assert not study.charges


@pytest.mark.parametrize("using", ["count", "unknown"])
def test_using_accepts_only_findings(tmp_path, using):
    study = studies.load_study(tmp_path)
    study.count(epsilon=1, name="count")
    with pytest.raises(veilsum.Error, match="no earlier release"):
        study.mean("age", epsilon=1, using=using)
    assert len(study.charges) == 1


@pytest.mark.parametrize(
    "estimate",
    [
        BoundsEstimate(ranges={"age": (5, 1)}),
        BoundsEstimate(ranges={"age": (0, math.nan)}),
        BoundsEstimate(ranges={"age": (0, math.inf)}),
        BoundsEstimate(max_rows=0),
        BoundsEstimate(max_groups=10**9),
        BoundsEstimate(max_totals={"age": -1}),
    ],
)
def test_invalid_bounds_estimate_is_rejected(tmp_path, estimate):
    config = registry.load_study_config(studies.write_study(tmp_path, unit='{ column = "id", max_rows = 2 }'))
    with pytest.raises(veilsum.Error):
        registry.plan_release(
            config,
            QueryRequest(sql="SELECT SUM(age) FROM data", cost=PrivacyCost.from_amounts(1), using=("f",)),
            [estimate],
        )


def test_noise_scales_with_estimated_bound(tmp_path):
    config = registry.load_study_config(studies.write_study(tmp_path, unit='{ column = "id", max_rows = 2 }'))
    request = BoundsRequest(find="range", column="age", cost=PrivacyCost.from_amounts(1), using=("f",))
    plan, _ = registry.plan_release(config, request, [BoundsEstimate(max_rows=50)])
    assert sum(50 * step.aggregate.row_weight / step.noise.scale for step in plan.steps) == 1
