import csv
import io

import pytest

from tests import studies
from tests.studies import HUGE_EPSILON
from veilsum.cli.options import OutputFormat
from veilsum.cli.output import print_result
from veilsum.results.table import add_noise_columns


def test_csv_and_frames_have_noise_marks(tmp_path, capsys):
    result = studies.load_study(tmp_path).count(by="kind", epsilon=0.001)
    expected = [index in result.mostly_noise["count"] for index in range(len(result))]
    assert result.to_pandas()["count_mostly_noise"].tolist() == expected
    assert result.to_polars()["count_mostly_noise"].to_list() == expected
    print_result(result, OutputFormat.csv)
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row["count_mostly_noise"] == "true" for row in rows] == expected


def test_noise_column_does_not_overwrite_an_output():
    columns = add_noise_columns({"n": [1, 2], "n_mostly_noise": [3, 4]}, {"n": [1], "n_mostly_noise": []})
    assert columns == {"n": [1, 2], "n_mostly_noise": [3, 4], "n_mostly_noise_": [False, True]}


@pytest.mark.parametrize(
    ("interval", "expected"), [("noise", "95% noise interval"), ("total", "95% confidence interval")]
)
def test_heading_names_the_kind_of_interval(tmp_path, interval, expected):
    result = studies.load_study(tmp_path).count(interval=interval, epsilon=HUGE_EPSILON)
    assert result.table().splitlines()[0].endswith(expected)
    assert f">{expected}</th>" in result._repr_html_()
