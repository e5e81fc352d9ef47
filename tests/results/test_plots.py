"""Tests of `plot_estimates`."""

import datetime
import io
import itertools
from types import SimpleNamespace

import pytest
from matplotlib import pyplot

from tests import studies
from veilsum.errors import InputError
from veilsum.results.plots import plot_estimates


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def build_result(noise_dominated_rows=(), **keys):
    """Return a mock result with a row for each combination of `keys`. Row i has n = 10i, in [10i − 1, 10i + 2]."""
    rows = [
        dict(zip(keys, group, strict=True), n=10 * index, n_low=10 * index - 1, n_high=10 * index + 2)
        for index, group in enumerate(itertools.product(*keys.values()))
    ]
    return SimpleNamespace(
        rows=rows,
        keys=list(keys),
        estimates=["n"],
        mostly_noise={"n": list(noise_dominated_rows)},
        interval="total",
        epsilon=1.0,
        simulated=False,
    )


def render_axes(ax):
    ax.figure.savefig(io.BytesIO(), format="png")
    return ax


def get_error_bars(ax):
    return [[segment.tolist() for segment in collection.get_segments()] for collection in ax.collections]


def test_intervals_are_exact_and_noise_dominated_rows_are_faded():
    ax = render_axes(plot_estimates(build_result(noise_dominated_rows=[1], k=["a", None])))
    assert get_error_bars(ax) == [[[[0, -1], [0, 2]]], [[[1, 9], [1, 12]]]]
    assert ax.collections[1].get_alpha() < 0.5 < ax.collections[0].get_alpha()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "null"]


def test_second_key_creates_series():
    ax = render_axes(plot_estimates(build_result(k=["a", "b"], s=["_x", "y"])))
    assert [[low[1] for low, _ in series] for series in get_error_bars(ax)] == [[-1, 19], [9, 29]]
    assert [label.get_text() for label in ax.get_legend().get_texts()] == ["_x", "y"]


def test_date_keys_create_sorted_line():
    ax = render_axes(plot_estimates(build_result(day=["2020-03-01", "2020-01-01", None])))
    assert list(ax.lines[0].get_xdata()) == [datetime.date(2020, 1, 1), datetime.date(2020, 3, 1)]
    assert list(ax.lines[0].get_ydata()) == [10, 0]
    assert "null date" in ax.get_title("left")


def test_ungrouped_and_empty_results():
    assert get_error_bars(render_axes(plot_estimates(build_result()))) == [[[[-1, 0], [2, 0]]]]
    assert "No group" in render_axes(plot_estimates(build_result(k=[]))).get_title("left")


def test_many_groups_are_all_drawn_with_limited_labels():
    ax = render_axes(plot_estimates(build_result(k=range(30), s=range(20))))
    assert (len(get_error_bars(ax)[0]), len(ax.get_xticklabels())) == (600, 40)


def test_labels_are_not_parsed_as_mathtext():
    invalid_mathtext = r"$\nonsense{$"  # The mathtext parser raises on this.
    ax = render_axes(
        plot_estimates(
            build_result(
                **{invalid_mathtext: [invalid_mathtext], f"{invalid_mathtext} 2": [invalid_mathtext]}
            )
        )
    )
    assert ax.get_xticklabels()[0].get_text().replace(r"\$", "$") == invalid_mathtext


def test_each_estimate_has_a_panel(tmp_path):
    result = studies.load_study(tmp_path).query(
        "SELECT kind, COUNT(*) AS n, AVG(age) AS age FROM data GROUP BY kind", 1
    )
    assert [render_axes(ax).get_ylabel() for ax in plot_estimates(result)] == ["n", "age"]
    _, user_ax = pyplot.subplots()
    assert plot_estimates(result, "age", user_ax) is user_ax
    with pytest.raises(InputError, match="1 Axes for 2"):
        plot_estimates(result, ax=user_ax)
    with pytest.raises(InputError, match="Did you mean 'age'"):
        plot_estimates(result, ["ages"])


def test_simulated_enclave_is_marked_in_title():
    result = build_result()
    result.simulated = True
    assert "SIMULATED ENCLAVE" in " ".join(plot_estimates(result).get_title(loc="left").split())
