"""The result of a survival analysis: its rows, tables and chart."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from veilsum.analyses.clinical import (
    ClinicalResult,
    describe_noisy_test,
    estimate_to_dict,
    format_chi_square,
    format_point_estimate,
    make_unique_key,
)
from veilsum.analyses.survival.kaplan_meier import StoredCurve, StoredSurvivalCurves
from veilsum.inference.intervals import Estimate
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.results.charts import Chart, SurvivalChart, SurvivalSeries, format_estimate, format_p_statement
from veilsum.results.table import (
    INTERVAL_SUFFIXES,
    Block,
    Cell,
    Number,
    Paragraph,
    ResultTable,
    format_estimate_cells,
)

_RESERVED_KEYS = (
    "time",
    "survival",
    "at_risk",
    "n",
    "events",
    "median",
    "hazard_ratio",
    "p_value",
    "restricted_mean",
    "restricted_mean_difference",
    "proportional_hazards_p_value",
)
_REFERENCE_HAZARD_RATIO = Estimate(1.0, 1.0, 1.0)
_REFERENCE_DIFFERENCE = Estimate(0.0, 0.0, 0.0)
_NOISY_RATIOS_NOTE = (
    "Hazard ratios marked ~ are mostly noise. A longer step or an earlier until adds less noise."
)


class SurvivalCurves(ClinicalResult):
    """Kaplan–Meier curves. `rows` has `survival` and `at_risk` for each group and `time`.

    Attributes:
        time: The name of the time column.
        by: The key of the group in `rows` and `groups`, or None if there is one curve.
        groups: Each group's `n`, `events`, `median` (None if not reached), `hazard_ratio`, `restricted_mean` and
            `restricted_mean_difference`, with intervals.
        reference: The group that hazard ratios and differences are relative to.
        horizon: The time up to which the restricted means are taken.
        statistic: The statistic of the log-rank test, or None if there is one curve.
        df: Its degrees of freedom, or None.
        p_value: Its p-value, or None.
        proportional_hazards_p_value: The p-value of the test that the hazard ratios are constant, or None.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredSurvivalCurves) -> None:
        self._stored = answer
        test = answer.test
        labels = answer.by.labels if answer.by else (None,)
        labeled_curves = list(zip(labels, answer.curves, strict=True))
        self.time: str = answer.time
        self.by: str | None = make_unique_key(answer.by.name, _RESERVED_KEYS) if answer.by else None
        self.reference = next(label for label, curve in labeled_curves if curve.hazard_ratio is None)
        self.statistic: float | None = test.statistic if test else None
        self.df: int | None = int(test.df) if test else None
        self.p_value: float | None = test.p_value if test else None
        self.horizon: float | None = answer.horizon
        hazards_test = answer.proportional_hazards_test
        self.proportional_hazards_p_value: float | None = hazards_test.p_value if hazards_test else None

        times = [int(time) if time.is_integer() else time for time in answer.times]
        keys: dict[str, list[Any]] = {}
        if self.by:
            keys[self.by] = [label for label in labels for _ in times]
        keys["time"] = times * len(labels)
        estimates = {
            "survival": [estimate for curve in answer.curves for estimate in curve.survival],
            "at_risk": [estimate for curve in answer.curves for estimate in curve.at_risk],
        }
        notes = describe_noisy_test(test)
        if any(curve.hazard_ratio and curve.hazard_ratio.mostly_noise for curve in answer.curves):
            notes += (_NOISY_RATIOS_NOTE,)
        if not answer.curves[0].noisy_size:
            notes += ("At risk counts the rows in the step that ends at each time, as veilsum 0.1.0 did.",)
        super().__init__(
            outcome,
            keys,
            estimates,
            (*notes, *answer.notes),
            count_names=["at_risk"],
            confidence=answer.confidence,
        )

        self.groups: list[dict[str, Any]] = [
            self._summarize_group(label, curve) for label, curve in labeled_curves
        ]
        test_fields = {"p_value": self.p_value} if test else {}
        if hazards_test:
            test_fields["proportional_hazards_p_value"] = hazards_test.p_value
        self.rows = [
            row | self.groups[index // len(times)] | test_fields for index, row in enumerate(self.rows)
        ]

    @property
    def hazard_ratios(self) -> dict[Any, float]:
        """The hazard ratio of each group other than the reference. Their intervals are in `groups`."""
        if not self.by:
            return {}
        return {
            group[self.by]: group["hazard_ratio"] for group in self.groups if group[self.by] != self.reference
        }

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict() | {"groups": self.groups, "horizon": self.horizon}
        if test := self._stored.test:
            fields |= {
                "statistic": self.statistic,
                "df": self.df,
                "p_value": self.p_value,
                "test_mostly_noise": test.mostly_noise,
                "reference": self.reference,
            }
        if hazards_test := self._stored.proportional_hazards_test:
            fields["proportional_hazards_p_value"] = hazards_test.p_value
            fields["proportional_hazards_df"] = int(hazards_test.df)
        return fields

    def build_charts(self) -> list[Chart]:
        stored = self._stored
        by = stored.by
        labels = [self.labels.format_group(by.name, label) for label in by.labels] if by else [""]
        series = [
            SurvivalSeries(label, curve.survival, curve.at_risk)
            for label, curve in zip(labels, stored.curves, strict=True)
        ]
        annotations = []
        if len(series) == 2:
            (ratio,) = filter(None, (curve.hazard_ratio for curve in stored.curves))
            annotations.append(f"Hazard ratio {format_estimate(ratio, is_ratio=True)}")
        if stored.test:
            annotations.append(f"Log-rank {format_p_statement(stored.test.p_value)}")
        return [SurvivalChart(stored.times, series, self.labels.format_heading(stored.time), annotations)]

    def build_blocks(self) -> list[Block]:
        stored = self._stored
        blocks: list[Block] = [self._build_curve_table(), self._build_group_table()]
        if stored.horizon is not None:
            blocks.append(self._build_restricted_mean_table())
        tests = {"Log-rank": stored.test, "Proportional hazards": stored.proportional_hazards_test}
        if lines := [format_chi_square(name, test) for name, test in tests.items() if test]:
            blocks.append(Paragraph(lines))
        return blocks

    def _find_noise_dominated_rows(self) -> dict[str, list[int]]:
        row_curves = [curve for curve in self._stored.curves for _ in self._stored.times]
        marks = {
            "n": [curve.at_risk[0].mostly_noise for curve in row_curves],
            "events": [curve.events.mostly_noise for curve in row_curves],
            "hazard_ratio": [
                (curve.hazard_ratio or _REFERENCE_HAZARD_RATIO).mostly_noise for curve in row_curves
            ],
            "median": np.repeat(
                list(map(_is_median_mostly_noise, self._stored.curves)), len(self._stored.times)
            ).tolist(),
        }
        for name in ("restricted_mean", "restricted_mean_difference"):
            marks[name] = [
                (getattr(curve, name) or _REFERENCE_DIFFERENCE).mostly_noise for curve in row_curves
            ]
        return self.mostly_noise | {name: np.flatnonzero(flags).tolist() for name, flags in marks.items()}

    def _summarize_group(self, label: object, curve: StoredCurve) -> dict[str, Any]:
        summary: dict[str, Any] = {self.by: label} if self.by else {}
        summary |= estimate_to_dict("n", curve.at_risk[0], is_count=True)
        summary |= estimate_to_dict("events", curve.events, is_count=True)
        summary |= {
            "median" + suffix: time for suffix, time in zip(INTERVAL_SUFFIXES, curve.median, strict=True)
        }
        if self._stored.test:
            summary |= estimate_to_dict("hazard_ratio", curve.hazard_ratio or _REFERENCE_HAZARD_RATIO)
        if curve.restricted_mean:
            summary |= estimate_to_dict("restricted_mean", curve.restricted_mean)
            if self._stored.test:
                difference = curve.restricted_mean_difference or _REFERENCE_DIFFERENCE
                summary |= estimate_to_dict("restricted_mean_difference", difference)
        return summary

    def _build_curve_table(self) -> ResultTable:
        rows_by_group: list[list[list[Cell]]] = [
            [
                [
                    f"{time:,.12g}",
                    format_point_estimate(survival, 3),
                    f"{survival.low:.3f} to {survival.high:.3f}",
                    format_point_estimate(at_risk, 0),
                ]
                for time, survival, at_risk in zip(
                    self._stored.times, curve.survival, curve.at_risk, strict=True
                )
            ]
            for curve in self._stored.curves
        ]
        return self._build_table(
            [self.time, "survival", self._get_interval_heading(), "at risk"],
            rows_by_group,
            numeric_columns=(0, 1, 3),
        )

    def _build_group_table(self) -> ResultTable:
        header = ["n", "events", "median", self._get_interval_heading()]
        numeric_columns = [0, 1, 2]
        if self._stored.test:
            numeric_columns.append(len(header))
            header += ["hazard ratio", self._get_interval_heading()]
        rows_by_group = []
        for curve in self._stored.curves:
            row = [
                format_point_estimate(curve.at_risk[0], 0),
                format_point_estimate(curve.events, 0),
                *_format_median(curve),
            ]
            if self._stored.test:
                row += _format_hazard_ratio(curve.hazard_ratio)
            rows_by_group.append([row])
        return self._build_table(header, rows_by_group, numeric_columns)

    def _build_restricted_mean_table(self) -> ResultTable:
        header: list[Cell] = [f"restricted mean to {self.horizon:,.12g}", self._get_interval_heading()]
        if self._stored.test:
            header += [t"difference from {self.reference}", self._get_interval_heading()]
        rows_by_group = [
            [
                [*_format_time(curve.restricted_mean), *_format_time(curve.restricted_mean_difference)][
                    : len(header)
                ]
            ]
            for curve in self._stored.curves
        ]
        return self._build_table(header, rows_by_group, range(0, len(header), 2))

    def _build_table(
        self,
        header: Sequence[Cell],
        rows_by_group: Sequence[Sequence[Sequence[Cell]]],
        numeric_columns: Sequence[int],
    ) -> ResultTable:
        """Return a table of every group's rows, with the group's label as the first column if there are groups."""
        by = self._stored.by
        if by is None:
            return ResultTable(header, rows_by_group[0], numeric_columns)
        rows = [
            [label, *row]
            for label, group_rows in zip(by.labels, rows_by_group, strict=True)
            for row in group_rows
        ]
        return ResultTable([self.by, *header], rows, [index + 1 for index in numeric_columns])


def _is_median_mostly_noise(curve: StoredCurve) -> bool:
    """Return the noise mark of `curve` at a survival probability of 1/2."""
    crossing = next((estimate for estimate in curve.survival if estimate.value <= 0.5), curve.survival[-1])
    return crossing.mostly_noise


def _format_median(curve: StoredCurve) -> list[Cell]:
    """Return the cells of the median and its interval."""
    median, low, high = ("not reached" if time is None else f"{time:,.5g}" for time in curve.median)
    interval = f"{low} or more" if curve.median[2] is None else f"{low} to {high}"
    return [Number(median, _is_median_mostly_noise(curve)), interval]


def _format_hazard_ratio(ratio: Estimate | None) -> list[Cell]:
    if ratio is None:
        return ["1", "reference"]
    return [format_point_estimate(ratio, 2), f"{ratio.low:,.2f} to {ratio.high:,.2f}"]


def _format_time(estimate: Estimate | None) -> Sequence[Cell]:
    if estimate is None:
        return ["0", "reference"]
    return format_estimate_cells(*estimate[:3], noise_dominated=estimate.mostly_noise)
