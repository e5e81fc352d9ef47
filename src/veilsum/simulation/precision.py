"""Predict how much wider each interval will be than its non-private counterpart, and the power of each test.

A release's real estimator runs on simulated rows, with the noise of its trust model and with negligible noise.
Estimates and tests are read from the public result, so most analyses need no code here. The fields of the structs
are keys in the JSON output.

Power comes from the expected data, not from repeated samples. A test statistic that is computed from the expected
totals is the noncentrality of its χ² distribution, and noise divides the noncentrality by the squared width ratio.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
lazy from scipy import special

from veilsum.analyses.survival.result import SurvivalCurves
from veilsum.config.requests import Request
from veilsum.results.base import ReleaseResult
from veilsum.simulation.monte_carlo import Simulation, remove_noise
from veilsum.sql.expressions import normalize_name

TEST_LEVEL = 0.05
REFERENCE_POWER = 0.8  # of the non-private test, at the effect that is used if none is assumed
TRIAL_COUNT = 25
SEARCH_TRIAL_COUNT = 5
MAX_TRIAL_SECONDS = 3.0  # of CPU time; at least three trials run

_MAX_SEARCH_STEPS = 6
_SEARCH_MARGIN = 0.95  # A search aims this far below its target, to allow for the error of few trials.
# An interval that noise widens more than this has no sampling error, as for a number of patients.
_MAX_WIDTH_RATIO = 1000.0
_CONSTANT_TERM = re.compile(r"intercept|threshold .* \| .*")
_NON_LABEL_SUFFIXES = ("_low", "_high", "p_value", "df", "mostly_noise", "direction")
# If a release has estimates whose names end in one of these, they alone are its primary estimates.
_EFFECT_NAMES = ("_ratio", "coefficient", "difference", "superiority", "auc", "concordance", "rmse")


class EstimatePrecision(msgspec.Struct, frozen=True):
    """The predicted 95% interval of one estimate.

    Attributes:
        label: The estimate's name and row.
        half_width: Half the width of the interval, or None if it will usually be unbounded.
        is_log_scale: Whether the estimate is a ratio, so that widths are those of its logarithm.
        width_ratio: The width over that of the non-private confidence interval. A noise-only interval is first
            combined with the sampling error. It is None if the interval is unbounded or has no such counterpart.
        is_primary: Whether the estimate counts towards the release's own ratio.
    """

    label: str
    half_width: float | None
    is_log_scale: bool
    width_ratio: float | None
    is_primary: bool


class TestPower(msgspec.Struct, frozen=True):
    """The predicted power of one test at the 5% level.

    Attributes:
        label: The test's name and row.
        power: The probability that the private test rejects.
        non_private_power: The same without noise.
        is_assumed: Whether the effect is assumed or comes from the given rows. Otherwise it is the effect that the
            non-private test detects with `REFERENCE_POWER`.
    """

    label: str
    power: float
    non_private_power: float
    is_assumed: bool


class ReleasePrecision(NamedTuple):
    """The estimates and tests of one release. `width_ratio` is the median over its primary estimates."""

    estimates: list[EstimatePrecision]
    tests: list[TestPower]
    width_ratio: float | None


class _Interval(NamedTuple):
    half_width: float
    is_log_scale: bool
    is_primary: bool


class _Test(NamedTuple):
    noncentrality: float
    df: float
    estimate_labels: list[str]  # of the estimates that are tested
    term: str | None  # of a model
    tests_effect: bool  # as opposed to an interaction or an assumption


class ResultSummary(NamedTuple):
    """The intervals and tests of one result, by label."""

    intervals: dict[str, _Interval]
    tests: dict[str, _Test]
    is_noise_only: bool


class PrecisionPredictor:
    """Predict the intervals and tests of one simulated release."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        request = remove_noise(simulation.request)
        if getattr(request, "interval", None) == "noise":
            request = replace(request, interval="total")
        self._reference_request = request
        self._reference = self._summarize(request, has_noise=False)

    def predict(self, assumed_predictors: set[str] | None) -> ReleasePrecision:
        """Return the prediction. `assumed_predictors` have assumed effects; None means that all effects are real."""
        estimates = self._predict_estimates(self.simulation.request, self._reference, TRIAL_COUNT)
        tests = self._predict_tests(estimates, assumed_predictors) if self._reference.tests else []
        return ReleasePrecision(estimates, tests, _get_release_ratio(estimates))

    def find_cost_factor(self, current_ratio: float, target_ratio: float) -> float | None:
        """Return the multiple of the release's ε or ρ that brings its ratio to `target_ratio`, if one does."""
        request = self.simulation.request

        def compute_ratio(factor: float) -> float | None:
            cost = request.cost.scale_privacy_loss(Decimal(f"{factor:.4g}"))
            estimates = self._predict_estimates(
                replace(request, cost=cost), self._reference, SEARCH_TRIAL_COUNT
            )
            return _get_release_ratio(estimates)

        return _find_factor(compute_ratio, current_ratio, target_ratio, exponent=1 if request.cost.rho else 2)

    def find_row_factor(self, current_ratio: float, target_ratio: float) -> float | None:
        """Return the multiple of the row count that brings the release's ratio to `target_ratio`, if one does."""

        def compute_ratio(factor: float) -> float | None:
            with self.simulation.simulator.scale_rows(factor):
                reference = self._summarize(self._reference_request, has_noise=False)
                return _get_release_ratio(
                    self._predict_estimates(self.simulation.request, reference, SEARCH_TRIAL_COUNT)
                )

        return _find_factor(compute_ratio, current_ratio, target_ratio, exponent=1)

    def _summarize(self, request: Request, *, has_noise: bool) -> ResultSummary:
        self.simulation.simulator.reset_seed()
        return summarize_result(next(self.simulation.generate_results(request, has_noise=has_noise)), request)

    def _predict_estimates(
        self, request: Request, reference: ResultSummary, trial_count: int
    ) -> list[EstimatePrecision]:
        self.simulation.simulator.reset_seed()
        deadline = time.process_time() + MAX_TRIAL_SECONDS
        trials: list[ResultSummary] = []
        for result in self.simulation.generate_results(request, has_noise=True):
            trials.append(summarize_result(result, request))
            if len(trials) == trial_count or (len(trials) >= 3 and time.process_time() > deadline):
                break
        is_noise_only = trials[0].is_noise_only and not reference.is_noise_only
        estimates = []
        for label, interval in reference.intervals.items():
            if not math.isfinite(interval.half_width):
                continue
            half_widths = [
                trial.intervals[label].half_width if label in trial.intervals else math.inf
                for trial in trials
            ]
            half_width = sorted(half_widths)[len(trials) // 2]
            if not half_width:  # a reference level
                continue
            total_half_width = math.hypot(half_width, interval.half_width) if is_noise_only else half_width
            is_bounded = math.isfinite(half_width)
            has_ratio = total_half_width < _MAX_WIDTH_RATIO * interval.half_width
            estimates.append(
                EstimatePrecision(
                    label=label,
                    half_width=half_width if is_bounded else None,
                    is_log_scale=interval.is_log_scale,
                    width_ratio=total_half_width / interval.half_width if has_ratio else None,
                    is_primary=interval.is_primary and (has_ratio or not is_bounded),
                )
            )
        return estimates

    def _predict_tests(
        self, estimates: Sequence[EstimatePrecision], assumed_predictors: set[str] | None
    ) -> list[TestPower]:
        ratios = {
            estimate.label: estimate.width_ratio or math.inf
            for estimate in estimates
            if estimate.width_ratio or estimate.half_width is None
        }
        expected_tests = self._summarize(self.simulation.request, has_noise=False).tests
        powers = []
        for label, test in self._reference.tests.items():
            if test.estimate_labels and ratios.keys() >= set(test.estimate_labels):
                variances = np.square(
                    [self._reference.intervals[name].half_width for name in test.estimate_labels]
                )
                efficiency: float = variances.sum() / (
                    variances @ np.square([ratios[name] for name in test.estimate_labels])
                )
            elif test.noncentrality > 1:
                efficiency = (
                    expected_tests[label].noncentrality / test.noncentrality if label in expected_tests else 0
                )
            else:  # the rows have no effect on which to compare the two tests
                efficiency = float(np.median(list(ratios.values()) or [1.0])) ** -2
            if assumed_predictors is None:
                is_assumed = True
            elif test.term is None:
                is_assumed = bool(assumed_predictors) and test.tests_effect
            else:
                is_assumed = any(_is_term_of(test.term, name) for name in assumed_predictors)
            critical_value = special.chdtri(test.df, TEST_LEVEL)
            noncentrality = test.noncentrality
            if not is_assumed:
                noncentrality = special.chndtrinc(critical_value, test.df, 1 - REFERENCE_POWER)
            power, non_private_power = (
                1 - float(special.chndtr(critical_value, test.df, noncentrality * factor))
                for factor in (min(efficiency, 1), 1)
            )
            powers.append(TestPower(label, power, non_private_power, is_assumed))
        return powers


def _get_release_ratio(estimates: Sequence[EstimatePrecision]) -> float | None:
    """Return the median ratio of the primary estimates. It is infinite if most are unbounded."""
    ratios = [estimate.width_ratio or math.inf for estimate in estimates if estimate.is_primary]
    return float(np.median(ratios)) if ratios else None


def _find_factor(
    compute_ratio: Callable[[float], float | None], current_ratio: float, target_ratio: float, exponent: int
) -> float | None:
    """Return about the smallest factor above 1 at which `compute_ratio` is at most `target_ratio`, or None.

    The variance that noise adds, ratio² − 1, falls about as the factor to the power `exponent`. That gives each guess.
    """
    goal = (target_ratio**2 - 1) * _SEARCH_MARGIN**2
    factor = low = 1.0
    high = math.inf
    ratio = current_ratio
    for _ in range(_MAX_SEARCH_STEPS):
        factor *= min(max(ratio**2 - 1, 1e-3) / goal, 100) ** (1 / exponent)
        if not low < factor < high:
            factor = math.sqrt(low * high)
        ratio = compute_ratio(factor) or math.inf
        if ratio > target_ratio:
            low = factor
        else:
            high = factor
            if ratio**2 - 1 > 0.8 * goal or high < 1.15 * low:
                break
    return high if high < math.inf else None


def summarize_result(result: ReleaseResult, request: Request) -> ResultSummary:
    """Return the intervals and tests in the public form of `result`."""
    fields = result.to_dict()
    summary = ResultSummary({}, {}, is_noise_only=fields.get("interval") == "noise only")
    treatment = getattr(request, "treatment", None)
    effect_labels = set()
    for record, is_main in _list_records(result, fields):
        term = record.get("term")
        row_label = "" if record is fields else _build_row_label(record, getattr(result, "keys", ()))
        is_primary = is_main and record.get("subgroup") is None
        if term is not None and treatment:
            is_primary = _is_term_of(term, treatment)
        effect_label = None
        for name, half_width, is_log_scale in _list_intervals(record):
            label = _join_label(name, row_label)
            summary.intervals[label] = _Interval(half_width, is_log_scale, is_primary)
            if _get_measure(record, name).endswith(_EFFECT_NAMES):
                effect_labels.add(label)
                effect_label = effect_label or label
        # A treatment effect repeats its tests for each measure, and states the overall one by itself.
        if is_main and (record.get("measure"), is_primary) in (
            (None, True),
            (None, False),
            ("odds_ratio", False),
        ):
            _add_tests(summary.tests, record, row_label, effect_label)
    if any(summary.intervals[label].is_primary for label in effect_labels):
        for label in summary.intervals.keys() - effect_labels:
            summary.intervals[label] = summary.intervals[label]._replace(is_primary=False)
    return summary


def _list_records(result: ReleaseResult, fields: dict[str, Any]) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield each dict that may hold estimates or tests, and whether it is a main one, as opposed to a detail."""
    yield fields, True
    # Rows may repeat the result's own test and estimates, and those of their curve.
    repeated_keys = {key for key in fields if key.endswith(("_low", "p_value"))}
    if isinstance(result, SurvivalCurves):
        yield from ((group, True) for group in fields["groups"])
        repeated_keys |= {key for key in fields["groups"][0] if key.endswith("_low")}
    for row in fields["rows"]:
        if row.get("measure") == "number_needed_to_treat" or _CONSTANT_TERM.fullmatch(str(row.get("term"))):
            continue
        yield row if "measure" in row else {key: row[key] for key in row if key not in repeated_keys}, True
    yield from ((row, False) for row in fields.get("stratum_rows", ()))


def _add_tests(
    tests: dict[str, _Test], record: Mapping[str, Any], row_label: str, effect_label: str | None
) -> None:
    for key, p_value in record.items():
        if not (key.endswith("p_value") and isinstance(p_value, float)):
            continue
        prefix = key.removesuffix("p_value")
        # An interaction test is stated at each level of its subgroup, and compares the effects at those levels.
        label = _join_label(
            f"{prefix}test".replace("_", " "), record.get("subgroup") or "" if prefix else row_label
        )
        estimate_labels = [effect_label] if effect_label else []
        if label in tests:
            tests[label].estimate_labels.extend(estimate_labels)
            continue
        # The df beside a single effect is that of a t distribution.
        df = 1 if effect_label and not prefix else record.get(f"{prefix}df") or 1
        noncentrality = float(special.chdtri(df, max(p_value, 1e-300)))
        tests[label] = _Test(noncentrality, df, estimate_labels, record.get("term"), tests_effect=not prefix)


def _get_measure(record: Mapping[str, Any], name: str) -> str:
    """Return what the estimate `name` of `record` measures, which a table in long form has in another column."""
    return str(record.get("measure") or record.get("metric") or name)


def _list_intervals(record: Mapping[str, Any]) -> Iterator[tuple[str, float, bool]]:
    """Yield the name and half-width of each estimate in `record`, and whether the width is on the log scale."""
    names = [key for key in record if f"{key}_low" in record and f"{key}_high" in record]
    for name in names:
        if name == "coefficient" and any(other.endswith("_ratio") for other in names):
            continue
        is_log_scale = _get_measure(record, name).endswith("_ratio")
        yield (
            name,
            _compute_half_width(record[f"{name}_low"], record[f"{name}_high"], is_log_scale),
            is_log_scale,
        )


def _build_row_label(record: Mapping[str, Any], label_keys: Sequence[str]) -> str:
    """Return the fields that identify `record`. Text stands by itself, and other values follow their key."""
    parts = []
    for key, value in record.items():
        if f"{key}_high" in record or key.endswith(_NON_LABEL_SUFFIXES):
            continue
        if isinstance(value, str):
            parts.append(value)
        elif value is not None and (key in label_keys or key == "level" or isinstance(value, bool)):
            parts.append(f"{key} = {value}")
    return ", ".join(parts)


def _join_label(name: str, row_label: str) -> str:
    if name in ("value", "estimate") and row_label:
        return row_label
    return f"{name}: {row_label}" if row_label else name


def _is_term_of(term: str, column_name: str) -> bool:
    """Return whether `term` is a main effect of the column, as "age" and "arm=Y" are."""
    remainder = normalize_name(term).removeprefix(normalize_name(column_name))
    return remainder != normalize_name(term) and remainder[:1] in ("", "=", "[", " ") and ":" not in remainder


def _compute_half_width(low: float | None, high: float | None, is_log_scale: bool) -> float:
    if low is None or high is None or (is_log_scale and not (low > 0 and high > 0)):
        return math.inf
    half_width = (math.log(high) - math.log(low) if is_log_scale else high - low) / 2
    return half_width if half_width >= 0 else math.inf
