"""EXPLAIN: a query's bounds, its split of the budget and its expected errors. It reads no data, and costs nothing."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from veilsum import trust
from veilsum.analyses.base import describe_clipping
from veilsum.analyses.query import key_selection
from veilsum.analyses.query.measurement_plan import MeasurementPlan, compute_noise_margin
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.query.planner import build_query_plan
from veilsum.config.schema import StudyConfig
from veilsum.plan import NoisyAggregate, Plan, Step
from veilsum.results.base import NOISE_INTERVAL, Result
from veilsum.results.table import Block, ResultTable

_EXPLAIN_KEYWORD = re.compile(r"\s*explain\b", re.IGNORECASE)


class Explanation(Result):
    """The plan of a query, which has not been run.

    Each of `rows` has a `part` of the query, its `bounds`, its `share` of the cost, and the 95% `error` that noise
    adds to each group. An error `per_row` is to be divided by the group's number of rows.
    """

    def __init__(self, config: StudyConfig, request: QueryRequest) -> None:
        query_plan = build_query_plan(config, request)
        plan = self._plan = query_plan.plan
        total_weight = sum(
            weight for measurement in query_plan.measurements for _, weight in measurement.steps
        )
        noises = (_describe_noise(config, plan, step) for step in plan.steps)
        self.rows = [
            row
            for measurement in query_plan.measurements
            for row in _explain_measurement(measurement, noises, total_weight)
        ]
        self.name = None
        self.replayed = False
        self.epsilon = float(plan.cost.epsilon)
        self.delta = float(plan.cost.delta)
        self.bounds = plan.bound_descriptions
        self.mechanism = plan.mechanism
        self.guarantee = trust.describe_guarantee(config)
        self.simulated = config.simulated
        self.notes = tuple(query_plan.postprocessing.warnings)
        self.interval = NOISE_INTERVAL
        self.keys = list(self.rows[0])
        self.estimates = []
        self.mostly_noise = {}

    @property
    def columns(self) -> dict[str, list[Any]]:
        return {name: [row[name] for row in self.rows] for name in self.keys}

    def build_blocks(self) -> list[Block]:
        return [ResultTable.from_records(self.rows, significant_digits=3)]

    def caption(self) -> list[str]:
        return [
            f"Nothing was charged. The query would cost {self._plan.cost}; {'; '.join(self.bounds)}.",
            "error is the 95% bound on the noise in each group. If per_row, divide it by the group's rows. For a "
            "selection, it is about the number of people that a group needs.",
            *self.notes,
        ]

    def to_dict(self) -> dict[str, Any]:
        cost = {"epsilon": self.epsilon, "delta": self.delta}
        return cost | {
            "charged": False,
            "bounds": list(self.bounds),
            "mechanism": self.mechanism,
            "rows": self.rows,
        }

    def _parse_date_columns(self) -> dict[str, list[Any]]:
        return self.columns


def remove_explain_keyword(sql: object) -> str | None:
    """Return the statement that follows EXPLAIN, or None if `sql` does not start with it."""
    match = _EXPLAIN_KEYWORD.match(sql) if isinstance(sql, str) else None
    return match.string[match.end() :] if match else None


def _describe_noise(config: StudyConfig, plan: Plan, step: Step) -> NoisyAggregate:
    return trust.build_noisy_aggregate(config, plan, step, np.empty(0, np.uint64), len(config.sites) or 1)


def _explain_measurement(
    plan: MeasurementPlan, noises: Iterator[NoisyAggregate], total_weight: float
) -> Iterator[dict[str, Any]]:
    """Yield a row for each selection and call of `plan`, and consume the noise of each of its steps."""
    measurement = plan.measurement
    group_count = None if plan.selections else int(plan.domain.is_possible.sum())

    def build_row(
        part: str, bounds: str, weight: float, error: float | None, *, per_row: bool = False
    ) -> dict[str, Any]:
        row = {"part": part, "bounds": bounds, "max_rows": measurement.max_rows, "groups": group_count}
        return row | {"share": weight / total_weight, "error": error, "per_row": per_row}

    for column, selection in zip(
        key_selection.list_unlisted_columns(measurement), plan.selections, strict=True
    ):
        steps = key_selection.list_selection_steps(selection, is_single_table=plan.context.is_single_table)
        noise, *_ = (next(noises) for _ in steps)
        threshold = key_selection.predict_threshold(
            selection, noise, is_single_table=plan.context.is_single_table
        )
        part = ", ".join([f"selection of {column.name}", *(call.name for call in plan.selection_calls)])
        yield build_row(part, f"at most {selection.max_groups} group(s) each", 1, threshold)
    for aggregate_plan in plan.aggregate_plans:
        noise, *_ = (next(noises) for _ in aggregate_plan.subplan.steps)
        weight = sum(weight for _, weight in aggregate_plan.subplan.steps) / max(
            len(aggregate_plan.layout), 1
        )
        for call in aggregate_plan.calls:
            bounds = (
                describe_clipping(call.column)
                if call.column and call.function not in ("count", "people")
                else ""
            )
            margin = compute_noise_margin(call, aggregate_plan, noise)
            yield build_row(call.name, bounds, weight, margin, per_row=call.function == "avg")
