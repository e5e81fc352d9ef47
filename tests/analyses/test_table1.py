"""Table 1 on a trial with known counts: consistency, marks, blanks and standardised differences."""

import numpy as np
import pytest
from pytest import approx

import veilsum
from tests.studies import HUGE_EPSILON
from veilsum.analyses import registry
from veilsum.plan import NoisyAggregate

COLUMNS = {
    "arm": {"values": ["N", "Y"], "label": "Treatment", "value_labels": {"N": "Control", "Y": "Aspirin"}},
    "sex": {"values": ["F", "M"]},
    "age": {"min": 0, "max": 100, "label": "Age", "units": "years"},
}
STUDY = {"name": "trial", "unit": "row", "budget": {"epsilon": 1e12}, "columns": COLUMNS}
# The rows are the arms N, Y and none. The columns are F, M and missing.
SEX_BY_ARM = np.array([[2975, 3430, 0], [3074, 3333, 0], [0, 0, 0]])


def simulate_answers(counts, epsilon, trial_count, columns=COLUMNS):
    """Yield stored answers for a table of sex by arm, with seeded Laplace noise of the planned scale."""
    config = registry.build_study_config(STUDY | {"columns": columns}, None)
    arguments = {"analysis": "table1", "columns": ["sex"], "by": "arm", "epsilon": epsilon}
    plan, estimator = registry.plan_release(config, registry.build_release(None, arguments).request)
    (step,) = plan.steps
    rng = np.random.default_rng(0)
    for _ in range(trial_count):
        cells = counts.ravel() + np.rint(rng.laplace(0, float(step.noise.scale), counts.size))
        yield estimator(lambda _, cells=cells: NoisyAggregate(cells, step.noise))


def get_values(answer, *statistics):
    return np.array(
        [[each.value for each in row.estimates] for row in answer.rows if row.statistic in statistics]
    )


def test_complete_column_has_no_missing_values_and_counts_add_up():
    for answer in simulate_answers(SEX_BY_ARM, 0.01, 200):
        (sizes,) = get_values(answer, "n")
        counts = get_values(answer, "count")
        assert not get_values(answer, "missing").any()
        assert (counts.sum(axis=0) == sizes).all()
        assert (counts[:, 0] == counts[:, 1:].sum(axis=1)).all()
        assert all(estimate.mostly_noise for estimate in answer.rows[2].estimates[1:])


def test_percentages_are_unmarked_where_sampling_error_exceeds_noise():
    for answer in simulate_answers(SEX_BY_ARM, 0.1, 20):
        assert not any(estimate.mostly_noise for estimate in answer.rows[2].estimates)


def test_missing_values_and_rows_with_no_group_are_detected():
    counts = SEX_BY_ARM + np.array([[0, 0, 400], [0, 0, 400], [300, 300, 0]])
    for answer in simulate_answers(counts, 0.1, 20):
        (sizes,) = get_values(answer, "n")
        assert sizes[0] - sizes[1:].sum() == approx(600, abs=120)
        assert get_values(answer, "missing")[0, 1:] == approx(400, abs=100)
        assert "Overall includes rows with no arm." in answer.notes


@pytest.mark.parametrize("nullable", [True, False])
def test_size_interval_covers_noise_only(nullable):
    columns = COLUMNS | {"sex": {"values": ["F", "M"], "nullable": nullable}}
    sizes = np.array(
        [answer.rows[0].estimates[1] for answer in simulate_answers(SEX_BY_ARM, 0.1, 400, columns)]
    )
    assert 0.92 < np.mean((sizes[:, 1] <= 6405) & (sizes[:, 2] >= 6405)) < 0.98
    assert sizes[:, 0].std() == approx(np.sqrt(200 * (3 if nullable else 2)), rel=0.12)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(1)
    arm = np.arange(2000) % 2
    return {
        "arm": np.array(["N", "Y"])[arm],
        "sex": np.where(rng.random(2000) < 0.4 + 0.1 * arm, "M", "F"),
        "age": rng.normal(60 + 3 * arm, 10).round(),
    }


def test_standardised_differences_match_their_definitions(rows):
    table = veilsum.Study.from_dict(STUDY, data=rows).table1(["age", "sex"], "arm", epsilon=HUGE_EPSILON)
    differences = {row["level"]: row for row in table.rows if row["statistic"] == "smd"}
    for level, values, ddof in ((None, rows["age"], 1), ("M", rows["sex"] == "M", 0)):
        control, treated = values[::2], values[1::2]
        expected = (treated.mean() - control.mean()) / np.sqrt(
            (treated.var(ddof=ddof) + control.var(ddof=ddof)) / 2
        )
        margin = 1.96 * np.sqrt(2 / 1000 + expected**2 / 4000)  # Hedges and Olkin's large-sample variance
        row = differences[level]
        assert (row["group"], row["value"]) == ("Y", approx(expected, rel=1e-4))
        assert (row["value_high"] - row["value_low"]) / 2 == approx(margin, rel=0.15)
    assert [(row["value_low"], row["value_high"]) for row in table.rows[1:3]] == [(1000, 1000)] * 2
    assert all(text in table.table() for text in ("Treatment", "Aspirin", "Age, years", "SMD"))


def test_value_that_is_only_noise_is_blank(rows):
    table = veilsum.Study.from_dict(STUDY, data=rows).table1(["age"], "arm", quartiles=False, epsilon=1e-5)
    assert {row["value"] for row in table.rows if row["statistic"] in ("mean", "sd", "smd")} == {None}
    assert "  mean (SD)" in table.table().splitlines()
