"""Repeated trials of the clinical analyses, with new patients each time and the real plan, noise and estimator.

The exact sums are computed here with NumPy, because loading a table for each trial would take most of the time.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from veilsum.analyses import registry
from veilsum.config.schema import StudyConfig
from veilsum.inference.intervals import Estimate
from veilsum.plan import NoisyAggregate

STEP_LENGTH = 12
STEP_COUNT = 15
HORIZON_STEPS = 8
SIGNIFICANCE_LEVEL = 0.05

type BetaShape = tuple[float, float]
# Returns the exact cells, in rows, of an aggregate with its parameters.
type StepFunction = Callable[[Any, np.ndarray], np.ndarray]


class TrialRunner(NamedTuple):
    """The number of trials and the noise in each.

    Attributes:
        trial_count: The number of trials.
        epsilon: The ε of each.
        site_count: The number of sites that add shares of the noise, sized for one colluder. Zero is a single table.
        is_local: Whether each site adds all of the noise instead.
        rng: The generator of the patients.
    """

    trial_count: int
    epsilon: float
    site_count: int = 0
    is_local: bool = False
    rng: np.random.Generator = np.random.default_rng(0)

    def generate_answers(
        self, draw_sums: Callable[[], Sequence[np.ndarray | StepFunction]], **arguments: object
    ) -> Iterator[Any]:
        """Yield the stored answer of each trial. `draw_sums` gives each step's exact cells, or their function."""
        request = registry.build_release(None, {**arguments, "epsilon": self.epsilon}).request
        plan, estimator = registry.plan_release(_build_config(), request)
        draw_count = max(self.site_count, 1)
        share_count = 1 if self.is_local else max(self.site_count - 1, 1)
        noise_by_step = []
        for step in plan.steps:
            draws = step.noise.draw_samples(
                self.trial_count * draw_count * step.aggregate.output_size, share_count
            )
            noise_by_step.append(draws.reshape(self.trial_count, draw_count, -1).sum(axis=1))

        def run_step(inputs: Iterator[Any], parameters: np.ndarray) -> NoisyAggregate:
            step, noise, source = next(inputs)
            cells = source(step.aggregate, parameters) if callable(source) else source
            values = np.rint(cells.ravel() * step.aggregate.l1_sensitivity) + noise
            return NoisyAggregate(values, step.noise, share_count, draw_count)

        for trial_noise in zip(*noise_by_step, strict=True):
            inputs = zip(plan.steps, trial_noise, itertools.cycle(draw_sums()))
            yield estimator(functools.partial(run_step, inputs))


def simulate_chi_square(runner: TrialRunner, row_count: int, probabilities: np.ndarray) -> dict[str, float]:
    """Return the rejection rate on multinomial tables with these cell `probabilities`."""

    def draw_sums():
        counts = runner.rng.multinomial(row_count, probabilities.ravel()).reshape(probabilities.shape)
        return [np.pad(counts, (0, 1))]

    first_levels, second_levels = probabilities.shape
    answers = runner.generate_answers(
        draw_sums, analysis="chi_square", first=f"g{first_levels}", second=f"h{second_levels}"
    )
    return {"rejected": _compute_rejection_rate(answers)}


def simulate_t_test(
    runner: TrialRunner, sizes: Sequence[int], shapes: Sequence[BetaShape]
) -> dict[str, float]:
    """Return the rejection and coverage rates when each group's values follow a beta distribution."""
    answers = runner.generate_answers(
        lambda: [_draw_moments(runner, sizes, shapes)], analysis="t_test", column="x", by="g2"
    )
    return _summarize_two_sample_tests(list(answers), [a / (a + b) for a, b in shapes])


def simulate_proportion_test(
    runner: TrialRunner, sizes: Sequence[int], probabilities: Sequence[float]
) -> dict[str, float]:
    """Return the rejection and coverage rates for two binomial samples."""

    def draw_sums():
        successes = runner.rng.binomial(sizes, probabilities)
        return [np.pad(np.column_stack([successes, np.subtract(sizes, successes)]), (0, 1))]

    answers = runner.generate_answers(draw_sums, analysis="proportion_test", column="outcome", by="g2")
    return _summarize_two_sample_tests(list(answers), probabilities)


def simulate_mann_whitney(runner: TrialRunner, sizes: Sequence[int], log_shift: float) -> dict[str, float]:
    """Return the rejection and coverage rates for log-normal samples that fill a small part of their bounds."""

    def draw_sums():
        samples = [
            0.01 * np.exp(runner.rng.normal(shift, 1, size))
            for size, shift in zip(sizes, (log_shift, 0), strict=True)
        ]

        def count_bins(aggregate, parameters):
            points = [np.rint(np.minimum(sample, 1) * aggregate.grid.scale_factor) for sample in samples]
            groups = [*points, []] if aggregate.groupings else [np.concatenate(points)]
            edges = parameters[: aggregate.edge_count]
            bins = [np.searchsorted(edges, group, "right") for group in groups]
            return np.array([np.bincount(indices, minlength=len(edges) + 1) for indices in bins])

        return [count_bins]

    answers = list(runner.generate_answers(draw_sums, analysis="mann_whitney", column="x", by="g2"))
    superiority = NormalDist().cdf(log_shift / 2**0.5)
    return {
        "rejected": _compute_rejection_rate(answers),
        "superiority covered": np.mean(
            [_contains_value(answer.superiority, superiority) for answer in answers]
        ),
    }


def simulate_treatment_effect(
    runner: TrialRunner, row_count: int, risk: float, risk_ratio: float, treated_fraction: float = 0.5
) -> dict[str, float]:
    """Return the rejection rates, and the lowest coverage of any contrast, with five strata and two subgroups.

    The strata have very unequal sizes, and all rows of an arm have the same risk.
    """
    risks = np.array([risk, risk * risk_ratio])
    factors = (
        np.array([0.49, 0.27, 0.13, 0.06, 0.05]),
        np.array([1 - treated_fraction, treated_fraction]),
        np.ones(2),
        np.array([0.55, 0.45]),
        np.array([0.7, 0.25, 0.05]),
    )
    probabilities = functools.reduce(np.multiply.outer, factors)
    probabilities *= np.column_stack([risks, 1 - risks])[:, :, None, None]

    def draw_sums():
        cells = np.pad(
            runner.rng.multinomial(row_count, probabilities.ravel()).reshape(probabilities.shape), (0, 1)
        )

        def sum_margin(aggregate, _parameters):
            names = {grouping.value.value for grouping in aggregate.groupings}
            return cells.sum(axis=tuple(axis for axis, name in ((3, "h2"), (4, "h3")) if name not in names))

        return [sum_margin]

    answers = list(
        runner.generate_answers(
            draw_sums,
            analysis="treatment_effect",
            outcome="outcome",
            treatment="g2",
            strata="g5",
            subgroups=["h2", "h3"],
        )
    )
    true_values = {
        "risk_difference": risks[1] - risk,
        "risk_ratio": risk_ratio,
        "odds_ratio": risk_ratio * (1 - risk) / (1 - risks[1]),
    }

    def compute_coverage(comparisons_by_trial):
        is_covered = [
            [
                _contains_value(getattr(comparison, name), value)
                for comparison in trial
                for name, value in true_values.items()
            ]
            for trial in comparisons_by_trial
        ]
        return np.mean(is_covered, axis=0).min()

    def compute_max_level(tests_by_trial):
        p_values = np.array([[test.p_value for test in tests] for tests in tests_by_trial])
        return np.mean(p_values < SIGNIFICANCE_LEVEL, axis=0).max()

    return {
        "rejected": _compute_rejection_rate(answer.overall for answer in answers),
        "overall covered": compute_coverage([answer.overall] for answer in answers),
        "subgroups covered": compute_coverage(
            [level for subgroup in answer.subgroups for level in subgroup.levels] for answer in answers
        ),
        "heterogeneity rejected": compute_max_level(answer.strata.tests for answer in answers),
        "interaction rejected": compute_max_level(
            [test for subgroup in answer.subgroups for test in subgroup.tests] for answer in answers
        ),
    }


def simulate_table1(
    runner: TrialRunner, sizes: Sequence[int], probabilities: Sequence[float]
) -> dict[str, float]:
    """Return the lowest coverage of each statistic, overall or in any group. The numeric column is beta(2, 5)."""

    def draw_sums():
        counts = np.pad(runner.rng.multinomial(sizes, probabilities), (0, 1))
        return [_draw_moments(runner, sizes, [(2, 5)] * len(sizes)), counts]

    true_values = {("mean", None): 2 / 7, ("sd", None): (10 / 392) ** 0.5}
    true_values |= {("percent", level): 100 * probability for level, probability in enumerate(probabilities)}
    is_covered: dict[tuple, list] = {key: [] for key in true_values}
    answers = runner.generate_answers(
        draw_sums,
        analysis="table1",
        columns=["x", f"h{len(probabilities)}"],
        by=f"g{len(sizes)}",
        quartiles=False,
    )
    for answer in answers:
        for row in answer.rows:
            key = (row.statistic, row.level)
            if key in true_values:
                is_covered[key].append(
                    [_contains_value(estimate, true_values[key]) for estimate in row.estimates]
                )
    rates: dict[str, float] = {}
    for (statistic, _), trials in is_covered.items():
        name = f"{statistic} covered"
        rates[name] = min(rates.get(name, 1), np.mean(trials, axis=0).min())
    return rates


def simulate_survival(
    runner: TrialRunner, sizes: Sequence[int], hazards: Sequence[float]
) -> dict[str, float]:
    """Return the rejection rate, coverage and bias for exponential times with these `hazards` per step.

    Censoring is uniform, and leaves the last two steps empty.
    """

    def draw_sums():
        samples = []
        for size, hazard in zip(sizes, hazards, strict=True):
            event_times = runner.rng.exponential(STEP_LENGTH / hazard, size)
            censoring_times = runner.rng.uniform(0, STEP_LENGTH * (STEP_COUNT - 2), size)
            samples.append((np.minimum(event_times, censoring_times), event_times < censoring_times))
        return [functools.partial(count_survival_cells, samples)]

    answers = list(
        runner.generate_answers(
            draw_sums,
            analysis="survival",
            time="time",
            event="outcome",
            by=f"g{len(sizes)}",
            step=STEP_LENGTH,
            horizon=STEP_LENGTH * HORIZON_STEPS,
        )
    )
    true_survival = np.exp(-np.outer(hazards, np.arange(1, STEP_COUNT + 1)))
    curves = np.array([[curve.survival[1:] for curve in answer.curves] for answer in answers])
    survival, low, high, _ = np.moveaxis(curves, -1, 0)
    band_coverage = ((low <= true_survival) & (true_survival <= high)).mean(axis=0)

    true_medians = STEP_LENGTH * np.log(2) / np.array(hazards)
    medians = np.array([[curve.median for curve in answer.curves] for answer in answers], float)
    _, median_low, median_high = np.moveaxis(np.nan_to_num(medians, nan=np.inf), -1, 0)
    is_ratio_covered = [
        [
            _contains_value(curve.hazard_ratio, hazard / hazards[0])
            for curve, hazard in zip(answer.curves[1:], hazards[1:], strict=True)
        ]
        for answer in answers
    ]
    true_areas = -STEP_LENGTH * np.expm1(-HORIZON_STEPS * np.array(hazards)) / hazards
    is_area_covered = [
        [
            _contains_value(answer.curves[-1].restricted_mean, true_areas[-1]),
            _contains_value(answer.curves[-1].restricted_mean_difference, true_areas[-1] - true_areas[0]),
        ]
        for answer in answers
    ]
    return {
        "rejected": _compute_rejection_rate(answers),
        "proportional hazards rejected": np.mean(
            [answer.proportional_hazards_test.p_value < SIGNIFICANCE_LEVEL for answer in answers]
        ),
        "restricted mean covered": np.mean(is_area_covered, axis=0).min(),
        "ratio covered": np.mean(is_ratio_covered, axis=0).min(),
        "band covered": band_coverage[:, : STEP_COUNT - 2].mean(),
        "at its worst point": band_coverage.min(),
        "median covered": ((median_low <= true_medians) & (true_medians <= median_high)).mean(axis=0).min(),
        "bias at midpoint": (survival - true_survival)[..., STEP_COUNT // 2 - 1].mean(),
    }


def simulate_crossing_hazards(runner: TrialRunner) -> dict[str, float]:
    """Return the geometric mean hazard ratio of one fixed sample whose second group has the later events."""
    quantiles = -np.log((np.arange(1000) + 0.5) / 1000)
    times = [STEP_LENGTH * 4 * quantiles**power for power in (1.3, 0.6)]
    samples = [(group_times, np.ones(len(group_times), bool)) for group_times in times]
    answers = list(
        runner.generate_answers(
            lambda: [functools.partial(count_survival_cells, samples)],
            analysis="survival",
            time="time",
            event="outcome",
            by="g2",
            step=STEP_LENGTH,
        )
    )
    return {
        "mean ratio": np.exp(np.mean([np.log(answer.curves[1].hazard_ratio.value) for answer in answers])),
        "proportional hazards rejected": np.mean(
            [answer.proportional_hazards_test.p_value < SIGNIFICANCE_LEVEL for answer in answers]
        ),
    }


def count_survival_cells(
    samples: Sequence[tuple[np.ndarray, np.ndarray]], aggregate: Any, _parameters: np.ndarray
) -> np.ndarray:
    """Return the exact cells of a survival analysis. `samples` has each group's times and event indicators."""
    end = STEP_LENGTH * STEP_COUNT
    cells = [
        np.histogram(
            np.where(is_event & (times <= end), times, np.minimum(times, end) + end + STEP_LENGTH),
            aggregate.groupings[-1].edges,
        )[0]
        for times, is_event in samples
    ]
    return np.pad(cells, (0, 1))


@functools.cache
def _build_config() -> StudyConfig:
    """Return a study whose columns g1 to g6 and h1 to h6 have that many levels."""
    columns = {
        "x": {"min": 0, "max": 1},
        "time": {"min": 0, "max": STEP_LENGTH * STEP_COUNT},
        "outcome": {"values": [False, True]},
    }
    columns |= {
        f"{prefix}{count}": {"values": list(range(count))} for prefix in "gh" for count in range(1, 7)
    }
    table = {"name": "trials", "unit": "row", "budget": {"epsilon": 1e12}, "columns": columns}
    return registry.build_study_config(table, None)


def _draw_moments(runner: TrialRunner, sizes: Sequence[int], shapes: Sequence[BetaShape]) -> np.ndarray:
    """Return the Bernstein cells of a beta sample for each group, with empty cells for nulls and the null group."""
    samples = (runner.rng.beta(*shape, size) for size, shape in zip(sizes, shapes, strict=True))
    return np.pad([[x @ x, 2 * x @ (1 - x), (1 - x) @ (1 - x)] for x in samples], (0, 1))


def _summarize_two_sample_tests(answers: Sequence[Any], true_means: Sequence[float]) -> dict[str, float]:
    true_difference = true_means[0] - true_means[1]
    return {
        "rejected": _compute_rejection_rate(answers),
        "difference covered": np.mean(
            [_contains_value(answer.difference, true_difference) for answer in answers]
        ),
        "group covered": np.mean([_contains_value(answer.means[0], true_means[0]) for answer in answers]),
    }


def _compute_rejection_rate(answers: Iterable[Any]) -> float:
    return float(np.mean([answer.test.p_value < SIGNIFICANCE_LEVEL for answer in answers]))


def _contains_value(estimate: Estimate, true_value: float) -> bool:
    return estimate.low <= true_value <= estimate.high
