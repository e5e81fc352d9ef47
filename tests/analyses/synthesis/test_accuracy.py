"""The estimator recovers distributions and relations. Its noise is seeded here, so that no test can flake."""

import datetime

import msgspec
import numpy as np
import pandas as pd
import pytest
from scipy.stats.contingency import association

from veilsum.analyses import registry
from veilsum.analyses.synthesis.rows import draw_table
from veilsum.data.loader import load_dataset
from veilsum.plan import NoisyAggregate
from veilsum.protocol.executor import AggregateEvaluator

FIVE_SITE_VARIANCE = 5 / 4  # with one colluder


def fit_answer(columns, rows, **keys):
    """Return the stored answer of a synthesis of `rows` at ε = 1 and δ = 1e-9, with five sites' noise."""
    table = {"name": "t", "unit": "row", "budget": {"epsilon": 1e12, "delta": 0.1}, "columns": columns}
    config = registry.build_study_config(table, None)
    release = registry.build_release(None, {"analysis": "synthesis", "epsilon": 1, "delta": 1e-9} | keys)
    plan, estimator = registry.plan_release(config, release.request)
    evaluator = AggregateEvaluator(load_dataset(config.source, rows))
    remaining_steps = list(plan.steps)
    rng = np.random.default_rng(1)

    def run_step(parameters):
        step = remaining_steps.pop(0)
        sums = evaluator.compute_sums(step.aggregate, parameters)
        noise = rng.normal(0, (FIVE_SITE_VARIANCE * step.noise.get_share_variance()) ** 0.5, len(sums))
        return NoisyAggregate(sums + noise, step.noise, 4, 5)

    answer = estimator(run_step)
    assert len(plan.steps) == 3
    assert not remaining_steps
    return registry.decode_answer(msgspec.json.encode(answer))


def draw_frame(answer, row_count=10_000):
    return pd.DataFrame({name: values.tolist() for name, values in draw_table(answer, row_count, 0).items()})


def test_small_table_keeps_strong_correlations_and_invents_none():
    rng = np.random.default_rng(0)
    latent, *others = rng.normal(size=(8, 2500))
    rows = {
        "age": np.round(60 + 10 * latent),
        "pressure": np.round(130 + 15 * (0.8 * latent + 0.6 * others[0])),
        "died": latent + 0.5 * others[1] > 0.3,
    }
    rows |= {f"flag{index}": values > 0 for index, values in enumerate(others[2:])}
    columns = {name: {"type": "bool"} for name in rows}
    columns |= {"age": {"min": 20, "max": 100}, "pressure": {"min": 60, "max": 220}}
    answer = fit_answer(columns, rows)
    expected = pd.DataFrame(rows).corr()
    actual = draw_frame(answer).corr()
    assert actual.age.pressure > 0.65 * expected.age.pressure
    assert actual.age.died > 0.7 * expected.age.died
    assert (actual - expected).iloc[3:].abs().max(axis=None) < 0.1
    assert answer == fit_answer(columns, rows)


def test_loose_bounds_precision_point_masses_dates_and_nulls_are_recovered():
    rng = np.random.default_rng(0)
    row_count = 20_000
    start = datetime.date(2021, 1, 1)
    rows = {
        "age": np.round(rng.normal(60, 10, row_count)),
        "cost": np.where(rng.random(row_count) < 0.6, 0, rng.lognormal(5, 1, row_count)),
        "heat": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(37, 1, row_count).round(1)),
        "seen": [start + datetime.timedelta(int(days)) for days in rng.integers(730, size=row_count)],
    }
    columns = {
        "age": {"min": 0, "max": 1e6},
        "cost": {"min": 0, "max": 1e7},
        "heat": {"min": -100, "max": 100},
        "seen": {"type": "date", "min": datetime.date(1990, 1, 1), "max": datetime.date(2030, 1, 1)},
    }
    answer = fit_answer(columns, rows)
    frame = draw_frame(answer)
    assert answer.row_count == pytest.approx(row_count, abs=100)
    assert frame.age.dtype == np.int64
    assert (frame.age.mean(), frame.age.std()) == pytest.approx((60, 10), abs=0.7)
    assert (frame.cost == 0).mean() == pytest.approx(0.6, abs=0.01)
    assert frame.cost.mean() == pytest.approx(rows["cost"].mean(), rel=0.1)
    assert frame.heat.isna().mean() == pytest.approx(0.2, abs=0.01)
    assert frame.heat.std() == pytest.approx(1, abs=0.15)
    assert frame.heat.equals(frame.heat.round(1))
    assert frame.seen.between(start, datetime.date(2023, 1, 1)).mean() > 0.93
    assert frame[["age", "cost", "seen"]].notna().all(axis=None)


def test_column_with_hundreds_of_values_keeps_the_column_that_it_determines():
    rng = np.random.default_rng(0)
    towns = rng.integers(200, size=30_000)
    regions = rng.integers(5, size=200)
    columns = {"town": {"values": [f"t{town}" for town in range(200)]}, "region": {"values": list(range(5))}}
    frame = draw_frame(
        fit_answer(columns, {"town": [f"t{town}" for town in towns], "region": regions[towns]})
    )
    assert frame.town.nunique() == 200
    assert (regions[frame.town.str[1:].astype(int)] == frame.region).mean() > 0.85


def test_wide_table_measures_the_related_pairs_and_the_target_in_detail():
    rng = np.random.default_rng(0)
    cells = rng.random((40, 6000)) < 0.5
    for index in range(0, 10, 2):
        cells[39 - index] = cells[index] ^ (rng.random(6000) < 0.1)
    rows = {f"x{index}": values for index, values in enumerate(cells)}
    answer = fit_answer({name: {"type": "bool"} for name in rows}, rows, target="x20")
    detailed_pairs = {(pair.first, pair.second) for pair in answer.pairs if pair.round_count == 2}
    correlations = draw_frame(answer).corr().to_numpy()
    for index in range(0, 10, 2):
        assert (index, 39 - index) in detailed_pairs
        assert correlations[index, 39 - index] > 0.65
    widths = {(pair.first, pair.second): pair.measured_high - pair.measured_low for pair in answer.pairs}
    assert len(widths) == 780
    assert np.mean([widths[index, 20] for index in range(20)]) < np.mean(
        [widths[index, 21] for index in range(20)]
    )


@pytest.mark.parametrize("delta", [0, 1e-9])
def test_negligible_noise_gives_the_exact_pair_and_its_association(delta):
    counts = np.array([[900, 100, 0], [200, 500, 300]])
    first, second = np.indices(counts.shape).reshape(2, -1).repeat(counts.ravel(), axis=1)
    columns = {"first": {"values": [0, 1]}, "second": {"values": [0, 1, 2]}}
    answer = fit_answer(columns, {"first": first, "second": second}, epsilon=1e6, delta=delta)
    frame = draw_frame(answer, answer.row_count)
    assert pd.crosstab(frame["first"], frame["second"]).to_numpy() == pytest.approx(counts, abs=3)
    (pair,) = answer.pairs
    assert (pair.measured, pair.synthetic) == pytest.approx((association(counts),) * 2, abs=0.005)


@pytest.mark.parametrize("values", [[], [None] * 300, [0.0] * 300, [1e300, -np.inf] * 150])
@pytest.mark.parametrize(("bounds", "epsilon"), [((-1e30, 1e30), 1e-3), ((0, 1e-30), 1e9), ((0.5, 10.5), 5)])
def test_degenerate_table_gives_rows_within_the_bounds(values, bounds, epsilon):
    columns = {"x": {"min": bounds[0], "max": bounds[1]}, "kind": {"values": ["a"]}}
    answer = fit_answer(columns, {"x": np.array(values, float), "kind": ["a"] * len(values)}, epsilon=epsilon)
    frame = draw_frame(answer, 50)
    assert frame.x.dropna().astype(float).between(*bounds).all()
    assert set(frame.kind.dropna()) <= {"a"}
