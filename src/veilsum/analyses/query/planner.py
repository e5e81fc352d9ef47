"""Plan a SQL query: divide its cost over its measurements, and run them in order.

ε is never split over groups. It is split evenly over the expressions that are summed, the columns whose quantiles are
requested, and the columns whose groups need partition selection, in all of the query's measurements together.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from veilsum.analyses.base import choose_plan, uses_gaussian_noise
from veilsum.analyses.query import key_selection
from veilsum.analyses.query.measurement_plan import MeasurementPlan, estimate_measurement, plan_measurement
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.query.postprocessing import NoisyTable, PostProcessing
from veilsum.analyses.query.translator import Translator
from veilsum.analyses.query.views import Translation
from veilsum.config.schema import StudyConfig
from veilsum.plan import Plan, StepRunner, WeightedAggregates, calibrate_gaussian_plan, calibrate_laplace_plan
from veilsum.results.base import NOISE_INTERVAL, TOTAL_INTERVAL, StoredTable


class QueryPlan(NamedTuple):
    """A query's plan, with everything that is needed to estimate its result.

    Attributes:
        plan: The steps of each of `measurements`, in order.
        measurements: The plan of each aggregation over people.
        postprocessing: Computes the result from their noisy tables.
    """

    plan: Plan
    measurements: list[MeasurementPlan]
    postprocessing: PostProcessing

    @property
    def plain_measurement(self) -> MeasurementPlan | None:
        """The only measurement, if it reads the main table directly and the result shows just its columns."""
        first, *others = self.measurements
        return (
            None
            if others or first.measurement.relation or not self.postprocessing.has_only_measured_columns
            else first
        )


def plan_query(
    config: StudyConfig, request: QueryRequest
) -> tuple[Plan, Callable[[StepRunner], StoredTable]]:
    """Return the plan of a SQL query and its estimator."""
    query_plan = build_query_plan(config, request)
    return query_plan.plan, functools.partial(estimate_query, query_plan)


def build_query_plan(config: StudyConfig, request: QueryRequest) -> QueryPlan:
    """Parse and plan a SQL query."""
    translation = Translation(config)
    view = Translator(translation, request.table).translate_statement(request.sql)
    result = PostProcessing(translation, view)
    selection_count = sum(
        len(key_selection.list_unlisted_columns(measurement)) for measurement in translation.measurements
    )

    @functools.cache
    def plan_measurements(is_gaussian: bool) -> list[MeasurementPlan]:
        return [
            plan_measurement(config, request, measurement, selection_count, is_gaussian=is_gaussian)
            for measurement in translation.measurements
        ]

    def build_steps(is_gaussian: bool) -> WeightedAggregates:
        return [step for measurement in plan_measurements(is_gaussian) for step in measurement.steps]

    laplace_plans = plan_measurements(False)  # the descriptions are the same for both types of noise
    descriptions = list(
        dict.fromkeys(text for measurement in laplace_plans for text in measurement.bound_descriptions)
    )
    sites_per_person = config.trust.sites_per_person
    # On one table, partition selection and the exponential mechanism need Laplace noise. They gain more than Gaussian
    # noise would.
    if not config.sites and (selection_count or _is_mostly_quantiles(laplace_plans)):
        plan = calibrate_laplace_plan(build_steps(False), request.cost, sites_per_person, descriptions)
    elif selection_count:  # its many steps compose far better with Gaussian noise
        plan = calibrate_gaussian_plan(
            build_steps(True), request.cost, sites_per_person, descriptions, sites_per_person=sites_per_person
        )
    else:
        plan = choose_plan(
            build_steps, request.cost, sites_per_person, descriptions, sites_per_person=sites_per_person
        )
    return QueryPlan(plan, plan_measurements(uses_gaussian_noise(plan)), result)


def estimate_query(query_plan: QueryPlan, run_step: StepRunner) -> StoredTable:
    """Run the steps of `query_plan`, and return its result."""
    result = query_plan.postprocessing
    tables: dict[str, NoisyTable] = {}
    constants: list[float] = []
    notes = list(result.warnings)
    for measurement_plan in query_plan.measurements:
        measurement = measurement_plan.measurement
        for constant in result.constants[len(constants) : measurement.constant_count]:
            value = result.evaluate_constant(len(constants), tables)
            constants.append(math.nan if value is None else value)
            notes.append(
                f"{constant.text} was estimated as {'null' if value is None else f'{value:.6g}'}. The intervals treat "
                "that value as exact."
            )
        table = estimate_measurement(
            measurement_plan, run_step, np.array(constants[: measurement.constant_count])
        )
        tables[measurement.table] = table
        notes += table.notes
    columns, mostly_noise = result.compute_columns(tables)
    includes_sampling_error = query_plan.measurements[0].context.includes_sampling_error
    return StoredTable(
        columns,
        mostly_noise,
        TOTAL_INTERVAL if includes_sampling_error else NOISE_INTERVAL,
        tuple(dict.fromkeys(notes)),
    )


def _is_mostly_quantiles(measurements: list[MeasurementPlan]) -> bool:
    """Return whether the number of columns with quantiles is at least half of the steps' total weight."""
    plans = [plan for measurement in measurements for plan in measurement.aggregate_plans]
    quantile_column_count = sum(plan.calls[0].function == "quantile" for plan in plans)
    total_weight = sum(round(sum(weight for _, weight in plan.subplan.steps), 6) for plan in plans)
    return 2 * quantile_column_count >= total_weight
