"""Private estimates of max_rows, max_groups and max_total."""

import numpy as np
import pytest

from tests import studies

PERSON_UNIT = '{ column = "id", max_rows = 2 }'
COLUMNS = "x = { min = -10, max = 10 }\ng = { values = [0, 1, 2, 3] }"


def load_study_with_row_counts(directory, row_counts, **options):
    """Return a study in which person i has `row_counts[i]` rows. Rows go to the sites round-robin."""
    ids = np.repeat(np.arange(len(row_counts)), row_counts)
    rows = {"id": ids.tolist(), "x": [-7] * len(ids), "g": (np.arange(len(ids)) % 4).tolist()}
    return studies.load_study(directory, rows=rows, columns=COLUMNS, unit=PERSON_UNIT, **options)


@pytest.mark.parametrize(
    ("bound_name", "column", "bound", "sql", "declared_total", "estimated_total"),
    [
        ("max_rows", None, 15, "SELECT COUNT(*) AS n FROM data", 5, 18),
        ("max_groups", "g", 4, "SELECT COUNT(DISTINCT unit) AS n FROM data GROUP BY g", 5, 9),
        ("max_total", "x", 100, "SELECT SUM(x) AS n FROM data", -35, -126),
    ],
)
def test_bound_without_noise_is_next_round_number(
    tmp_path, bound_name, column, bound, sql, declared_total, estimated_total
):
    study = load_study_with_row_counts(tmp_path, [1, 5, 12])
    finding = study.find(bound_name, column, epsilon=studies.HUGE_EPSILON)
    assert finding.rows[0][bound_name] == bound
    for using, total in (((), declared_total), (finding, estimated_total)):
        rows = study.query(sql, studies.HUGE_EPSILON, using=using).rows
        assert sum(row["n"] for row in rows) == pytest.approx(total, abs=0.01)


@pytest.mark.parametrize("model", ["local", "distributed"])
def test_bound_across_sites_applies_to_one_site(tmp_path, model):
    study = load_study_with_row_counts(
        tmp_path, [3, 12], sites=3, trust=f'model = "{model}"\nsites_per_person = 3'
    )
    assert study.find("max_rows", epsilon=studies.HUGE_EPSILON).rows == [{"max_rows": 4}]


def test_bound_with_noise_covers_most_people_and_ignores_outlier(tmp_path):
    row_counts = np.append(np.random.default_rng(0).geometric(0.3, 3000), 5000)
    study = load_study_with_row_counts(tmp_path, row_counts)
    bound = np.median(
        [study.find("max_rows", epsilon=0.3, name=str(index)).rows[0]["max_rows"] for index in range(11)]
    )
    assert np.mean(row_counts > bound) < 0.02
    assert bound <= 100


def test_declared_bound_is_kept_when_no_rows_match(tmp_path):
    finding = load_study_with_row_counts(tmp_path, [1]).find(
        "max_rows", where="x > 0", epsilon=studies.HUGE_EPSILON
    )
    assert finding.rows == [{"max_rows": 2}]
    assert "too few people" in finding.notes[0]
