"""Plan a regression model, and fit it from the plan's noisy totals.

The plan depends on public facts only. The estimator sees only noisy aggregates, so it has no effect on privacy.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.aggregates.likelihoods import CoxLikelihood, Likelihood, OrdinalLikelihood, PoissonLikelihood
from veilsum.aggregates.regression import RegressionStep
from veilsum.analyses.base import describe_row_truncation
from veilsum.analyses.clinical import describe_binary_column
from veilsum.analyses.regression import contingency
from veilsum.analyses.regression.coefficients import Fit, build_fitted_model, build_unit_conversion
from veilsum.analyses.regression.covariance import TYPICAL_SCORE_STDDEV
from veilsum.analyses.regression.design_matrix import ModelDesign, build_design, describe_feature_clipping
from veilsum.analyses.regression.families import build_family, build_likelihood
from veilsum.analyses.regression.gradient_ascent import fit_by_gradient_ascent
from veilsum.analyses.regression.imputation import (
    build_imputation,
    estimate_moments,
    is_imputed_by_regression,
    measure_complete_moments,
)
from veilsum.analyses.regression.newton import MAX_HESSIAN_NOISE, NewtonSolver, predict_hessian_noise
from veilsum.analyses.regression.objective import Objective
from veilsum.analyses.regression.requests import CoxRequest, RegressionRequest
from veilsum.analyses.regression.schedule import StepSchedule
from veilsum.analyses.regression.standardization import estimate_feature_statistics
from veilsum.analyses.regression.whitening import estimate_whitening
from veilsum.config.fitted_model import FittedModel
from veilsum.config.schema import StudyConfig
from veilsum.noise import Laplace
from veilsum.plan import (
    Plan,
    StepRunner,
    WeightedAggregates,
    calibrate_gaussian_plan,
    calibrate_laplace_plan,
)

LARGE_EPSILON = 4  # From this ε per row, a more precise fit is worth more steps.
MAX_OPTIMIZER_STEPS = 80
MIN_NEWTON_STEPS = 5
# The noise variance of a coefficient from an iterative fit, for each parameter, over that from a table for each of its
# covariate patterns, at the same cost.
ITERATIVE_VARIANCE_FACTOR = 3.0

NOISE_DOMINATED_NOTE = (
    "This model is mostly noise: there are too few rows for this ε, or the features are weak predictors of the "
    "target. Use more rows, a larger ε, or fewer features or classes."
)


def plan_regression(
    config: StudyConfig, request: RegressionRequest
) -> tuple[Plan, Callable[[StepRunner], FittedModel]]:
    """Return the plan, which every party derives, and the estimator, which the coordinator runs.

    Of Laplace and Gaussian noise, and of an iterative fit and one table, the plan is the most precise that is allowed.
    """
    design = build_design(config, request)
    epsilon = request.cost.effective_epsilon / design.max_contributions
    likelihood = build_likelihood(request, design, epsilon)
    plan = max(
        _list_plans(config, request.cost, design, likelihood, epsilon), key=lambda plan: plan.precision
    )
    return plan, functools.partial(_fit_model, request, plan, design, likelihood, epsilon)


def _list_plans(
    config: StudyConfig, cost: PrivacyCost, design: ModelDesign, likelihood: Likelihood, epsilon: float
) -> Iterator[Plan]:
    """Yield each possible plan. Its precision is the reciprocal of a coefficient's noise variance, in common units."""
    examples = design.examples
    clipping = describe_feature_clipping(
        [*design.feature_columns, *design.auxiliary_columns, design.target_column],
        [*examples.features, *examples.auxiliary, examples.target],
    )
    descriptions = [*clipping, "each row's gradient clipped at every step", *describe_row_truncation(config)]
    table_shape = contingency.list_table_shape(design)
    parameter_count = 1 + design.layout.term_count - 2 * len(design.references)
    effective_count = min(parameter_count, 2) if design.treatment_terms else max(parameter_count, 1)
    for is_gaussian in [False] * (not cost.prefers_gaussian) + [True] * cost.allows_gaussian:
        calibrate = calibrate_laplace_plan
        if is_gaussian:
            calibrate = functools.partial(
                calibrate_gaussian_plan, sites_per_person=config.trust.sites_per_person
            )
        # With so large an ε, noise is negligible even in the L2 norm's L1 bound, and rounding is finer in L2.
        step = RegressionStep(likelihood, 2)
        if not is_gaussian and epsilon < 300 * math.sqrt(step.output_size):
            step = RegressionStep(likelihood, 1)
        steps = _plan_steps(step, epsilon, is_gaussian=is_gaussian)
        plan = calibrate(steps, cost, design.max_contributions, descriptions)
        norm_factor = 1 if step.norm == 2 else max(0.64 * parameter_count, 1)
        yield _score_plan(plan, ITERATIVE_VARIANCE_FACTOR * effective_count * norm_factor)
        if table_shape:
            steps = [(contingency.build_table_aggregate(design), 1.0)]
            plan = calibrate(steps, cost, design.max_contributions, ["each row counts once"])
            pattern_count = math.prod(size - 1 for size in table_shape[:-1])
            class_factor = examples.class_count / 2 if isinstance(likelihood, OrdinalLikelihood) else 1
            yield _score_plan(plan, pattern_count * class_factor)


def _score_plan(plan: Plan, variance_factor: float) -> Plan:
    precision = sum(
        step.aggregate.l2_sensitivity_squared / (step.noise.get_share_variance() + 1e-100)
        for step in plan.steps
    )
    return replace(plan, precision=precision / variance_factor)


def _plan_steps(step: RegressionStep, epsilon: float, *, is_gaussian: bool) -> WeightedAggregates:
    """Return small steps for the preprocessing and the approach to the optimum, then larger ones.

    Splitting a Gaussian budget costs only round trips. Splitting a pure ε adds noise, so it gets fewer steps. A larger
    `epsilon` per row makes a more precise optimum worth finding.
    """
    growth = max(epsilon, 1) ** 0.4
    if is_gaussian:
        stages = [(round(16 * min(growth, 2.5)), 0.4), (round(12 * min(growth, 2.5)), 0.6)]
    else:
        outcome_steps = {CoxLikelihood: 2, PoissonLikelihood: 1}.get(type(step.likelihood), 0)
        preprocessing_steps = outcome_steps + (6 if epsilon >= LARGE_EPSILON else 3)
        optimizer_steps = min(round(MIN_NEWTON_STEPS * growth), MAX_OPTIMIZER_STEPS)
        stages = [(preprocessing_steps, 0.24 + 0.04 * outcome_steps), (optimizer_steps, 0.76)]
    return [(step, fraction / count) for count, fraction in stages for _ in range(count)]


def _fit_model(
    request: RegressionRequest,
    plan: Plan,
    design: ModelDesign,
    likelihood: Likelihood,
    epsilon: float,
    run_step: StepRunner,
) -> FittedModel:
    if isinstance(plan.steps[0].aggregate, RegressionStep):
        is_frugal = isinstance(plan.steps[0].noise, Laplace) and epsilon < LARGE_EPSILON
        schedule = StepSchedule(plan, run_step)
        objective, fit = _fit_iteratively(
            design, schedule, is_frugal=is_frugal, is_large=epsilon >= LARGE_EPSILON
        )
    else:
        objective, fit = contingency.fit_table(design, likelihood, run_step(np.empty(0)))
    if isinstance(request, CoxRequest):
        fit = fit._replace(notes=(*fit.notes, *describe_binary_column(design.target_column)))
    return build_fitted_model(request, objective, fit)


def _fit_iteratively(
    design: ModelDesign, schedule: StepSchedule, *, is_frugal: bool, is_large: bool
) -> tuple[Objective, Fit]:
    """Run the preprocessing stages, and then Newton's method or, if the Hessian would be noise, gradient ascent."""
    step = schedule.aggregate
    statistics = estimate_feature_statistics(schedule, max_step_count=2 if is_frugal else 4)
    # Any other column's null count is only noise. The outcome columns follow the features, and are never null.
    is_nullable = np.zeros(len(statistics.null_fractions), np.bool_)
    is_nullable[: len(design.feature_columns)] = design.nullable_features
    statistics = statistics._replace(null_fractions=statistics.null_fractions * is_nullable)
    whitening = estimate_whitening(schedule, design, statistics, round_count=2 if is_large else 1)
    family = build_family(step.likelihood, design, statistics, schedule)
    moments = estimate_moments(design, statistics, whitening)
    objective = Objective(
        family, statistics, whitening, build_imputation(design, statistics, whitening, moments), step.norm
    )
    hessian_noise = predict_hessian_noise(objective, schedule) if step.has_hessian else math.inf
    if hessian_noise > MAX_HESSIAN_NOISE:
        natural, is_noise_dominated = fit_by_gradient_ascent(objective, schedule)
        return objective, Fit(natural, None, (NOISE_DOMINATED_NOTE,) if is_noise_dominated else ())

    # A better imputation is worth its steps if its error would show in the intervals, or if the steps are cheap.
    null_fraction = statistics.null_fractions.max()
    imputation_variance = null_fraction**2 * moments.error_variance * TYPICAL_SCORE_STDDEV**2
    is_worthwhile = (
        imputation_variance * statistics.row_count * min(family.curvature, 1) > 0.05 or hessian_noise < 0.01
    )
    if (
        null_fraction
        and is_worthwhile
        and is_imputed_by_regression(design)
        and schedule.remaining_count >= MIN_NEWTON_STEPS
    ):
        moments = measure_complete_moments(schedule, statistics, whitening, moments)
        objective = objective._replace(imputation=build_imputation(design, statistics, whitening, moments))
    treatment_rows = [index + 1 for index in design.treatment_terms]
    treatment_contrasts = build_unit_conversion(design, whitening)[treatment_rows, 1:]
    return objective, Fit(*NewtonSolver(objective, schedule, treatment_contrasts).fit())
