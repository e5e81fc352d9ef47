"""Totals are found from the numbers alone, whatever their label and however many rows they cover."""

import numpy as np
import pytest

from tests.aggregates.columns import make_source_column
from tests.data.helpers import load_rows
from veilsum.errors import DataError

WEIGHT = make_source_column("weight")


def write_groups(path, total_row, group_size, *, is_total_first=False, has_grand_total=False):
    """Write three groups with their totals, and return the records."""
    weights = np.random.default_rng(0).integers(500, 990, (3, group_size)) / 10
    lines = ["ward,weight,sex"]
    for ward, group in zip(["North", "South", "East"], weights, strict=True):
        rows = [f"{ward},{weight},F" for weight in group]
        rows.insert(
            0 if is_total_first else len(rows), total_row.format(ward=ward, total=f"{group.sum():.1f}")
        )
        lines += rows
    if has_grand_total:
        lines.append(total_row.format(ward="Hamısı", total=f"{weights.sum():.1f}"))
    path.write_text("\n".join(lines), encoding="utf-8")
    return [(weight,) for weight in weights.ravel().tolist()]


@pytest.mark.parametrize("group_size", [3, 2500])
@pytest.mark.parametrize("layout", [{}, {"is_total_first": True}, {"has_grand_total": True}])
@pytest.mark.parametrize(
    ("total_row", "options"),
    [("Yekun,{total},", {"skip_rows": ("Yekun",)}), ("{ward},{total},", {"skip_if_blank": "Sex"})],
)
def test_subtotals_stop_the_load_until_declared(tmp_path, group_size, layout, total_row, options):
    path = tmp_path / "data.csv"
    records = write_groups(path, total_row, group_size, **layout)
    with pytest.raises(DataError, match=r"is the sum of the rows .* skip_rows .* skip_if_blank"):
        load_rows(path, WEIGHT)
    assert load_rows(path, WEIGHT, **options) == records
    assert len(load_rows(path, WEIGHT, keep_rows=("*",))) > len(records)


def test_unlabeled_subtotals_of_large_groups_are_found(tmp_path):
    path = tmp_path / "data.csv"
    records = write_groups(path, ",{total},", 2500)
    with pytest.raises(DataError, match=r'line 2502: .*skip_rows = \[""\]'):
        load_rows(path, WEIGHT)
    assert load_rows(path, WEIGHT, skip_rows=("",)) == records


def test_total_in_a_data_frame_is_found_and_redacted():
    weights = list(range(50, 100))
    with pytest.raises(DataError, match="3725, in data row 51, is the sum of the rows above") as raised:
        load_rows(None, WEIGHT, frame={"weight": [*weights, sum(weights)]})
    assert not any(map(str.isdigit, raised.value.redacted_message))


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, 3] * 500,
        np.repeat(np.arange(40, 90), 2),
        [20_000, 30_000, 50_000],
        2.0 ** np.arange(60),
        [0] * 999,
    ],
    ids=["visit-numbers", "two-eyes", "round-numbers", "doubling", "zeros"],
)
def test_regular_values_are_not_totals(values):
    assert len(load_rows(None, WEIGHT, frame={"weight": values})) == len(values)


def test_skip_if_blank_must_name_a_header(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("ward,weight\nNorth,70\n")
    with pytest.raises(DataError, match=r"no column 'sex'\. Correct skip_if_blank"):
        load_rows(path, WEIGHT, skip_if_blank="sex")
