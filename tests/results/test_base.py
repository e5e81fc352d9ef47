import datetime

import pandas as pd
import polars as pl
import pytest

import veilsum
from tests import studies
from tests.studies import HUGE_EPSILON


def test_result_has_length_and_iterates_over_rows(tmp_path):
    result = studies.load_study(tmp_path).count(by="kind", epsilon=HUGE_EPSILON)
    assert len(result) == 3
    assert [(row["kind"], row["count"]) for row in result] == [("a", 2), ("b", 2), (None, 2)]


def test_float_requires_exactly_one_value(tmp_path):
    study = studies.load_study(tmp_path)
    assert float(study.sum("gain", epsilon=HUGE_EPSILON)) == pytest.approx(-54)
    with pytest.raises(veilsum.InputError, match="3 row"):
        float(study.count(by="kind", epsilon=1))
    with pytest.raises(veilsum.InputError, match="2 value"):
        float(study.query("SELECT COUNT(*), SUM(age) FROM data", 1))


def test_frames_have_date_integer_and_boolean_types(tmp_path):
    columns = """
    day = { values = [2024-01-01, 2024-01-02] }
    grade = { values = [1] }
    flag = { values = [true] }
    """
    rows = {"day": ["2024-01-02"], "grade": [1], "flag": [True]}
    study = studies.load_study(tmp_path, rows=rows, columns=columns)
    result = study.count(by=["day", "grade", "flag"], epsilon=HUGE_EPSILON)
    frame = result.to_pandas()
    assert list(map(str, frame.dtypes[:4])) == ["datetime64[s]", "Int64", "boolean", "int64"]
    assert frame[frame["count"] == 1].iloc[0, :3].tolist() == [pd.Timestamp("2024-01-02"), 1, True]
    assert result.to_polars().dtypes[:3] == [pl.Date, pl.Int64, pl.Boolean]
    assert result.to_polars()["day"][0] == datetime.date(2024, 1, 1)
    assert result.rows[0]["day"] == "2024-01-01"


def test_text_categories_that_look_like_dates_stay_text(tmp_path):
    study = studies.load_study(
        tmp_path, rows={"code": ["2024-01-01"]}, columns='code = { values = ["2024-01-01"] }'
    )
    assert study.count(by="code", epsilon=1).to_pandas()["code"][0] == "2024-01-01"


def test_notebook_html_has_values_and_guarantee(tmp_path):
    study = studies.load_study(tmp_path, rows={"tag": ["<i>"] * 7}, columns='tag = { values = ["<i>"] }')
    markup = study.count(by="tag", epsilon=HUGE_EPSILON)._repr_html_()
    assert '<td>&lt;i&gt;</td><td class="number">7</td>' in markup
    assert "Intervals are 95%, noise only." in markup
