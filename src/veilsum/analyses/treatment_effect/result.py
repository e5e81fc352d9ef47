"""The result of a treatment effect: its rows, tables and forest plot."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from veilsum.analyses.base import Label
from veilsum.analyses.clinical import (
    ClinicalResult,
    describe_noisy_test,
    format_chi_square,
    format_point_estimate,
    replace_infinities,
)
from veilsum.analyses.treatment_effect.estimation import (
    CONTRASTS,
    StoredBreakdown,
    StoredComparison,
    StoredTreatmentEffect,
)
from veilsum.inference.equations import to_unbounded_ratio
from veilsum.inference.intervals import Estimate
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.results.charts import Chart, ForestChart, ForestRow, format_estimate, format_rounded_p_value
from veilsum.results.table import INTERVAL_SUFFIXES, Block, Cell, Number, Paragraph, ResultTable

_ARM_ROLES = ("treated", "reference")
_COUNT_MEASURES = {f"{count}_{role}" for count in ("events", "n") for role in _ARM_ROLES}
_KEYS = ("subgroup", "level", "measure")

type _Record = tuple[dict[str, Any], Estimate]  # A row's keys, direction and p-values, and its estimate.


class TreatmentEffect(ClinicalResult):
    """The effect of a treatment on a binary outcome. Every contrast is of the treated arm against the reference.

    Each of `rows` has a `subgroup` and `level`, which are None overall, a `measure`, and its `estimate`. The measures
    are `events_treated`, `n_treated` and `risk_treated`, the same three for `reference`, then `risk_difference`,
    `risk_ratio`, `odds_ratio` and `number_needed_to_treat`. A contrast's row also has its `direction` and `p_value`,
    and in a subgroup its `interaction_p_value` and `interaction_df`. An unbounded limit is infinite.

    Attributes:
        outcome: The outcome whose risk is compared.
        treatment: The name of the treatment column.
        treated: The treated arm.
        reference: The reference arm.
        strata: The name of the column over which contrasts are pooled by Mantel and Haenszel's method, or None.
        overall: The estimate of each measure over all rows, with `_low` and `_high`, by name.
        statistic: The χ² statistic of the Cochran–Mantel–Haenszel test of no effect.
        p_value: Its p-value, which allows for the noise.
        stratum_rows: Like `rows`, for each stratum. Their `interaction_p_value` tests for heterogeneity.
        heterogeneity_p_value: The p-value of the test that all strata have one odds ratio, or None.
        interaction_p_values: For each subgroup column, that of the test that its levels have one odds ratio.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredTreatmentEffect) -> None:
        self._stored = answer
        self.outcome: str = answer.outcome
        self.treatment: str = answer.treatment.name
        self.treated: Label = answer.treatment.labels[0]
        self.reference: Label = answer.treatment.labels[1]
        self.strata: str | None = answer.strata.factor.name if answer.strata else None
        self.statistic: float = answer.overall.test.statistic
        self.p_value: float = answer.overall.test.p_value
        self.heterogeneity_p_value: float | None = answer.strata.tests[-1].p_value if answer.strata else None
        self.interaction_p_values: dict[str, float] = {
            subgroup.factor.name: subgroup.tests[-1].p_value for subgroup in answer.subgroups
        }
        overall_records = list(self._list_records(answer.overall))
        records = overall_records + self._list_level_records(answer.subgroups)
        super().__init__(
            outcome,
            {key: [fields[key] for fields, _ in records] for key in _KEYS},
            {"estimate": [estimate for _, estimate in records]},
            (*describe_noisy_test(answer.overall.test), *answer.notes),
            confidence=answer.confidence,
        )
        self.rows = list(map(_build_row, records))
        self.stratum_rows: list[dict[str, Any]] = list(
            map(_build_row, self._list_level_records([answer.strata] if answer.strata else []))
        )
        self.overall: dict[str, float] = {
            row["measure"] + suffix: row["estimate" + suffix]
            for row in self.rows[: len(overall_records)]
            for suffix in INTERVAL_SUFFIXES
        }

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "rows": list(map(replace_infinities, self.rows)),
            "treated": self.treated,
            "reference": self.reference,
            "statistic": self.statistic,
            "p_value": self.p_value,
            "test_mostly_noise": self._stored.overall.test.mostly_noise,
            "stratum_rows": list(map(replace_infinities, self.stratum_rows)),
            "heterogeneity_p_value": self.heterogeneity_p_value,
            "heterogeneity_df": int(self._stored.strata.tests[-1].df) if self._stored.strata else None,
            "interaction_p_values": self.interaction_p_values,
        }

    def build_blocks(self) -> list[Block]:
        stored = self._stored
        test_name = "Cochran–Mantel–Haenszel" if stored.strata else "Mantel–Haenszel"
        lines: list[Cell] = [format_chi_square(test_name, stored.overall.test)]
        if stored.strata:
            heterogeneity = format_chi_square("Heterogeneity", stored.strata.tests[-1])
            lines.append(t"Contrasts are Mantel–Haenszel estimates over {self.strata}. {heterogeneity}")
        blocks: list[Block] = [self._build_arm_table(), self._build_contrast_table(), Paragraph(lines)]
        if stored.subgroups:
            blocks.append(self._build_level_table(stored.subgroups, "subgroup", "interaction p"))
        return blocks

    def build_detail_blocks(self) -> list[Block]:
        strata = self._stored.strata
        return [self._build_level_table([strata], "stratum", "heterogeneity p")] if strata else []

    def build_charts(self) -> list[Chart]:
        """Return a forest plot of the odds ratio in each subgroup, or in each stratum if there are no subgroups."""
        stored = self._stored
        rows = []
        for breakdown in stored.subgroups or filter(None, [stored.strata]):
            name = breakdown.factor.name
            p_value = format_rounded_p_value(breakdown.tests[-1].p_value)
            rows.append(ForestRow(self.labels.format_heading(name), p_value=p_value))
            rows += [
                _build_forest_row(self.labels.format_level(name, label), level, is_summary=False)
                for label, level in zip(breakdown.factor.labels, breakdown.levels, strict=True)
            ]
        treated, reference = (
            self.labels.format_group(self.treatment, label) for label in stored.treatment.labels
        )
        chart = ForestChart(
            rows=[*rows, _build_forest_row("Overall", stored.overall, is_summary=True)],
            measure="Odds ratio",
            label_heading="Subgroup" if rows else "",
            headings=[f"{treated}\nevents/n", f"{reference}\nevents/n"],
            p_value_heading="P for\ninteraction" if rows else "",
            axis_label=f"Odds ratio, {treated} against {reference}",
            confidence=self.confidence,
        )
        return [chart]

    def _list_records(
        self,
        comparison: StoredComparison,
        breakdown: StoredBreakdown | None = None,
        level: Label | None = None,
    ) -> Iterator[_Record]:
        def build_fields(
            measure: str, direction: str | None = None, contrast_index: int = 0
        ) -> dict[str, Any]:
            interaction = breakdown.tests[contrast_index] if breakdown and direction else None
            return {
                "subgroup": breakdown.factor.name if breakdown else None,
                "level": level,
                "measure": measure,
                "direction": direction,
                "p_value": None if direction is None else comparison.test.p_value,
                "interaction_p_value": interaction.p_value if interaction else None,
                "interaction_df": int(interaction.df) if interaction else None,
            }

        for role, arm in zip(_ARM_ROLES, comparison.arms, strict=True):
            yield build_fields(f"events_{role}"), arm.events
            yield build_fields(f"n_{role}"), arm.size
            yield build_fields(f"risk_{role}"), arm.risk
        for index, (measure, estimate) in enumerate(zip(CONTRASTS, _list_contrasts(comparison), strict=True)):
            yield (
                build_fields(measure, f"{self.treated} {'/' if index else '−'} {self.reference}", index),
                estimate,
            )
        difference = comparison.risk_difference
        direction = f"for one {'more' if difference.value > 0 else 'fewer'} event with {self.treated}"
        yield build_fields("number_needed_to_treat", direction), _invert_difference(difference)

    def _list_level_records(self, breakdowns: Sequence[StoredBreakdown]) -> list[_Record]:
        return [
            record
            for breakdown in breakdowns
            for label, level in zip(breakdown.factor.labels, breakdown.levels, strict=True)
            for record in self._list_records(level, breakdown, label)
        ]

    def _build_arm_table(self) -> ResultTable:
        rows: list[list[Cell]] = [
            [
                label,
                format_point_estimate(arm.events, 0),
                format_point_estimate(arm.size, 0),
                *_format_cells(arm.risk),
            ]
            for label, arm in zip(self._stored.treatment.labels, self._stored.overall.arms, strict=True)
        ]
        header: list[Cell] = [self.treatment, "events", "n", t"risk of {self.outcome}"]
        return ResultTable([*header, self._get_interval_heading()], rows, (1, 2, 3))

    def _build_contrast_table(self) -> ResultTable:
        rows: list[list[Cell]] = []
        for fields, estimate in self._list_records(self._stored.overall):
            if fields["measure"] in CONTRASTS:
                cells = _format_cells(estimate, is_ratio=fields["measure"] != "risk_difference")
            elif fields["direction"]:
                cells = _format_number_needed(self._stored.overall.risk_difference)
            else:
                continue
            rows.append([fields["measure"].replace("_", " "), fields["direction"], *cells])
        return ResultTable(["contrast", "direction", "estimate", self._get_interval_heading()], rows, [2])

    def _build_level_table(
        self, breakdowns: Sequence[StoredBreakdown], heading: str, test_heading: str
    ) -> ResultTable:
        rows: list[list[Cell]] = []
        for breakdown in breakdowns:
            p_value = format_rounded_p_value(breakdown.tests[-1].p_value)
            for index, (label, level) in enumerate(
                zip(breakdown.factor.labels, breakdown.levels, strict=True)
            ):
                cells = _format_cells(to_unbounded_ratio(level.odds_ratio), is_ratio=True)
                name, test = ("", "") if index else (breakdown.factor.name, p_value)
                rows.append([name, label, *_format_counts(level), *cells, test])
        header: list[Cell] = [heading, "level", t"{self.treated} events/n", t"{self.reference} events/n"]
        header += ["odds ratio", self._get_interval_heading(), test_heading]
        return ResultTable(header, rows, (2, 3, 4, 6))


def _list_contrasts(comparison: StoredComparison) -> list[Estimate]:
    """Return the estimate of each of `CONTRASTS`."""
    ratios = comparison.risk_ratio, comparison.odds_ratio
    return [comparison.risk_difference, *map(to_unbounded_ratio, ratios)]


def _invert_difference(difference: Estimate) -> Estimate:
    """Return 1 / |risk difference|. It has no upper limit if the interval of the difference contains 0."""
    value, low, high, mostly_noise = difference
    smallest = 0.0 if low <= 0 <= high else min(abs(low), abs(high))
    magnitudes = abs(value), max(abs(low), abs(high)), smallest
    value, low, high = (1 / magnitude if magnitude > 1e-300 else math.inf for magnitude in magnitudes)
    return Estimate(value, low, high, mostly_noise)


def _build_row(record: _Record) -> dict[str, Any]:
    fields, estimate = record
    is_count = fields["measure"] in _COUNT_MEASURES
    values = {
        "estimate" + suffix: round(value) if is_count else value
        for suffix, value in zip(INTERVAL_SUFFIXES, estimate, strict=False)
    }
    return {key: fields[key] for key in _KEYS} | values | fields


def _build_forest_row(label: str, comparison: StoredComparison, *, is_summary: bool) -> ForestRow:
    estimate = to_unbounded_ratio(comparison.odds_ratio)
    return ForestRow(
        label, estimate, _format_counts(comparison), is_indented=not is_summary, is_summary=is_summary
    )


def _format_counts(comparison: StoredComparison) -> list[str]:
    return [f"{arm.events.value:,.0f}/{arm.size.value:,.0f}" for arm in comparison.arms]


def _format_cells(estimate: Estimate, *, is_ratio: bool = False) -> list[Cell]:
    """Return the cells of `estimate` and of its interval."""
    value, _, limits = format_estimate(estimate, is_ratio=is_ratio).replace("−", "-").partition(" (")
    return [Number(value, estimate.mostly_noise), limits.removesuffix(")")]


def _format_number_needed(difference: Estimate) -> list[Cell]:
    """Return the cells of the number needed to treat. An interval through no effect is written as by Altman (1998)."""

    def format_number(risk_difference: float) -> str:
        number = 1 / abs(risk_difference) if abs(risk_difference) > 1e-12 else math.inf
        return "∞" if math.isinf(number) else f"{number:,.{0 if number >= 10 else 1}f}"

    low, high = map(format_number, (difference.low, difference.high))
    if difference.low <= 0 <= difference.high:
        interval = f"{low} (fewer) to ∞ to {high} (more)"
    else:
        interval = f"{low} to {high}" if difference.high < 0 else f"{high} to {low}"
    return [Number(format_number(difference.value), difference.mostly_noise), interval]
