import pytest

import veilsum
from tests import studies
from tests.studies import HUGE_EPSILON


@pytest.mark.parametrize("min_months", [-12, 0])
def test_negative_survival_time_is_excluded(tmp_path, min_months):
    rows = {"months": [-7, -1, 2, 4, 4], "status": [1, 0, 1, 0, 0]}
    columns = f"months = {{ min = {min_months}, max = 4 }}\nstatus = {{ values = [0, 1] }}"
    study = studies.load_study(tmp_path, rows=rows, columns=columns)
    curves = study.survival("months", "status", step=1, epsilon=HUGE_EPSILON)
    assert [row["survival"] for row in curves.rows[:3]] == pytest.approx([1, 1, 2 / 3], abs=1e-4)
    assert curves.groups[0]["n"] == 3
    assert "rows with a negative months left out" in str(curves)


def test_codes_other_than_zero_and_one_are_excluded(tmp_path):
    rows = {"months": [1] * 12, "status": [0, 0, 1, 2, -1, 0.7] * 2, "arm": ["a"] * 6 + ["b"] * 6}
    columns = 'months = { min = 0, max = 2 }\nstatus = { min = 0, max = 1 }\narm = { values = ["a", "b"] }'
    study = studies.load_study(tmp_path, rows=rows, columns=columns)
    test = study.proportion_test("status", by="arm", epsilon=HUGE_EPSILON)
    assert (test.rows[0]["n"], test.rows[0]["proportion"]) == (3, pytest.approx(1 / 3, abs=1e-4))
    curves = study.survival("months", "status", step=1, epsilon=HUGE_EPSILON)
    assert (curves.groups[0]["n"], curves.groups[0]["events"]) == (6, 2)
    for result in (test, curves):
        assert "status is neither 0 nor 1 are left out" in " ".join(result.notes)


@pytest.mark.parametrize("declaration", ["values = [1, 2]", "min = 1, max = 2", "min = 0, max = 2"])
def test_event_declared_with_other_codes_is_rejected(tmp_path, declaration):
    columns = f"months = {{ min = 0, max = 2 }}\nstatus = {{ {declaration} }}"
    study = studies.load_study(tmp_path, rows={"months": [1, 2], "status": [1, 2]}, columns=columns)
    with pytest.raises(veilsum.QueryError, match="must be true or false, or 0 or 1"):
        study.survival("months", "status", epsilon=1)
