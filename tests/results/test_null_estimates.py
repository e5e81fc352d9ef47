import io
import math

import polars as pl
import pytest
from matplotlib import pyplot

from tests import studies
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.results.base import Result, StoredTable
from veilsum.results.render import write_csv
from veilsum.results.table import ResultTable


@pytest.fixture
def build_result(tmp_path):
    entry = studies.load_study(tmp_path).count(epsilon=1)._entry

    def build(values):
        columns = {"kind": list("ab")[: len(values)], "mean": values}
        for suffix, shift in {"_low": -1, "_high": 1}.items():
            columns["mean" + suffix] = [value and value + shift for value in values]
        return Result(ReleaseOutcome(entry, False), StoredTable(columns, {"mean": []}))

    return build


def test_null_estimate_is_rendered_as_null(build_result):
    result = build_result([5.0, None])
    assert result.table().splitlines()[-1].split() == ["b", "null", "null"]
    assert '<td class="number">null</td><td>null</td>' in result._repr_html_()
    file = io.StringIO()
    write_csv(ResultTable.from_columns(result.columns), file)
    assert file.getvalue().splitlines()[-1] == "b,,,"


@pytest.mark.parametrize("values", [[5.0, None], [None]])
def test_null_estimate_has_float_dtype_and_is_not_plotted(build_result, values):
    result = build_result(values)
    assert str(result.to_pandas()["mean_low"].dtype) == "float64"
    assert result.to_polars()["mean_low"].dtype == pl.Float64
    panel = result.plot()
    panel.figure.canvas.draw()
    assert "Null estimates are not drawn." in panel.get_title("left").replace("\n", " ")
    pyplot.close(panel.figure)


def test_float_of_null_estimate_is_nan(build_result):
    assert math.isnan(float(build_result([None])))
