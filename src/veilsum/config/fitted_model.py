"""The stored form of a released regression model: coefficients on the original scales of its columns.

Ledgers and model files store these types, so a new field needs a default. Their content is untrusted, so each type
validates its dimensions and magnitudes on construction.
"""

import itertools
from collections.abc import Iterator
from typing import Literal

import msgspec

# Limits under which every matrix product in `veilsum.aggregates` is exact.
MAX_TERMS = 1280
MAX_CLASSES = 100
MAX_MODEL_MAGNITUDE = 1e100  # for every number in a model, so that no score overflows
MAX_IMPUTATION_TERMS = 128  # A model with more terms imputes their means.

type ClassLabels = tuple[bool | int | float | str, ...]  # dates in ISO form


class ModelTerm(msgspec.Struct, frozen=True, omit_defaults=True):
    """One predictor: a number clipped to `bounds`, or the indicator of one `group`. The last group is for null.

    If the feature is null, the term is `imputed` + Σ `imputation` × (term − its `imputed`) over the model's terms,
    except that the null group's indicator is 1.
    """

    name: str
    feature: str
    coefficients: tuple[float, ...]
    bounds: tuple[float, float] | None = None
    imputed: float = 0.0
    group: int | None = None
    imputation: tuple[float, ...] = ()


class InteractionTerm(msgspec.Struct, frozen=True):
    """The product of two of a model's terms, which `factors` gives by index."""

    name: str
    factors: tuple[int, int]
    coefficients: tuple[float, ...]


class CoefficientEstimate(msgspec.Struct, frozen=True, omit_defaults=True):
    """A coefficient, relative to the feature's reference category and to the first class."""

    term: str
    coefficient: float
    interval: tuple[float, float] | None = None  # at the model's confidence level; None if it is unbounded
    outcome: int = 0  # the index among the classes after the first
    p_value: float | None = None
    factors: tuple[int, ...] = ()  # indices in the model's terms: one, two for an interaction, or none


class NoisyCount(msgspec.Struct, frozen=True):
    """An unrounded count, which may be negative, and the variance of its noise."""

    value: float
    variance: float


class _FittedModelBase(msgspec.Struct, frozen=True, kw_only=True, tag_field="analysis"):
    """A linear predictor: scores = intercepts + Σ coefficients × term, over `terms` and `interactions`.

    Attributes:
        features: The columns that the terms read, including those that occur only in interactions.
        references: The indices in `terms` of the reference categories. None means each feature's first category.
        missing: How training handled null features. Version 1 imputed means.
    """

    target: str
    features: tuple[str, ...]
    intercepts: tuple[float, ...]
    terms: tuple[ModelTerm, ...]
    interactions: tuple[InteractionTerm, ...] = ()
    effects: tuple[CoefficientEstimate, ...] = ()
    references: tuple[int, ...] | None = None
    confidence: float = 0.95
    missing: Literal["mean", "impute", "drop"] = "mean"
    row_count: NoisyCount | None = None
    event_count: NoisyCount | None = None
    notes: tuple[str, ...] = ()
    version: Literal[1, 2] = 1

    def _validate(self, score_count: int, outcome_count: int, *extra_numbers: float) -> None:
        all_terms: list[ModelTerm | InteractionTerm] = [*self.terms, *self.interactions]
        max_effect_count = (MAX_TERMS + MAX_CLASSES) * outcome_count
        if not self.terms or len(all_terms) > MAX_TERMS or len(self.effects) > max_effect_count:
            raise ValueError(f"a model has from 1 to {MAX_TERMS} terms")
        if {len(self.intercepts), *(len(term.coefficients) for term in all_terms)} != {score_count}:
            raise ValueError("its coefficients do not fit its classes")
        self._validate_terms()
        if not all(0 <= effect.outcome < outcome_count for effect in self.effects):
            raise ValueError("its effects do not fit its classes")
        if not 0 < self.confidence < 1 or not all(0 <= (e.p_value or 0) <= 1 for e in self.effects):
            raise ValueError("it holds a probability outside 0 to 1")
        if any(count and count.variance < 0 for count in (self.row_count, self.event_count)):
            raise ValueError("it holds a negative variance")
        if not all(
            abs(number) <= MAX_MODEL_MAGNITUDE for number in (*self._iterate_numbers(), *extra_numbers)
        ):
            raise ValueError("it holds a number beyond 1e100")

    def _validate_terms(self) -> None:
        term_count = len(self.terms)
        if list(self.features) != [name for name, _ in itertools.groupby(t.feature for t in self.terms)]:
            raise ValueError("its terms do not fit its features")
        if len(set(self.features)) < len(self.features):
            raise ValueError("its terms do not fit its features")
        imputation_sizes = {0, term_count} if term_count <= MAX_IMPUTATION_TERMS else {0}
        if not {len(term.imputation) for term in self.terms} <= imputation_sizes:
            raise ValueError("its imputation does not fit its terms")
        products: list[InteractionTerm | CoefficientEstimate] = [*self.interactions, *self.effects]
        term_indices = itertools.chain(self.references or (), *(product.factors for product in products))
        if not all(0 <= index < term_count for index in term_indices):
            raise ValueError("it refers to a term that it does not have")

    def _iterate_numbers(self) -> Iterator[float]:
        yield from self.intercepts
        for term in self.terms:
            yield from (*term.coefficients, *(term.bounds or ()), term.imputed, term.group or 0)
            yield from term.imputation
        for interaction in self.interactions:
            yield from interaction.coefficients
        for effect in self.effects:
            yield from (effect.coefficient, *(effect.interval or ()))
        for count in filter(None, (self.row_count, self.event_count)):
            yield from (count.value, count.variance)


class FittedClassifier(_FittedModelBase, frozen=True, kw_only=True, tag="logistic"):
    """A logistic model, whose probabilities are the softmax of the scores.

    As in scikit-learn, two classes have one score, the log-odds of the second; more have one score each.
    """

    classes: ClassLabels

    def __post_init__(self) -> None:
        class_count = _count_classes(self.classes)
        self._validate(1 if class_count == 2 else class_count, class_count - 1)


class FittedRegressor(_FittedModelBase, frozen=True, kw_only=True, tag="linear"):
    """A linear model, whose prediction is the score clipped to the target's bounds."""

    bounds: tuple[float, float]
    centre: float  # an estimate of the target's mean

    def __post_init__(self) -> None:
        _check_bounds(self.bounds)
        self._validate(1, 1, *self.bounds, self.centre)


class FittedPoisson(_FittedModelBase, frozen=True, kw_only=True, tag="poisson"):
    """A Poisson model, whose expected count is exp(score), times the column `exposure` if there is one."""

    bounds: tuple[float, float]  # of the target
    centre: float  # an estimate of the target's mean
    exposure: str | None = None
    exposure_bounds: tuple[float, float] = (1.0, 1.0)

    def __post_init__(self) -> None:
        _check_bounds(self.bounds)
        self._validate(1, 1, *self.bounds, self.centre, *self.exposure_bounds)


class FittedOrdinal(_FittedModelBase, frozen=True, kw_only=True, tag="ordinal"):
    """A proportional-odds model: the log-odds of class k or a lower one is thresholds[k] − score."""

    classes: ClassLabels
    thresholds: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.thresholds) != _count_classes(self.classes) - 1 or not _is_sorted(self.thresholds):
            raise ValueError("its thresholds do not fit its classes")
        self._validate(1, 1, *self.thresholds)


class FittedCox(_FittedModelBase, frozen=True, kw_only=True, tag="cox"):
    """A proportional-hazards model, whose cumulative hazard is exp(score) times the stratum's baseline.

    Attributes:
        target: The event column.
        time: The time column.
        times: Increasing times, from the time column's lower bound to its upper bound.
        baselines: For each stratum, the cumulative hazard at each of `times`. It is linear between them.
        strata: The column whose categories have separate baselines, if any.
        stratum_labels: Those categories.
    """

    time: str
    times: tuple[float, ...]
    baselines: tuple[tuple[float, ...], ...]
    strata: str | None = None
    stratum_labels: ClassLabels = ()

    def __post_init__(self) -> None:
        stratum_count = 1 if self.strata is None else len(self.stratum_labels)
        if len(self.times) < 2 or not _is_sorted(self.times) or not 0 < stratum_count == len(self.baselines):
            raise ValueError("its baselines do not fit its times and strata")
        if not all(len(row) == len(self.times) and _is_sorted((0, *row)) for row in self.baselines):
            raise ValueError("its baselines are not cumulative hazards at its times")
        self._validate(1, 1, *self.times, *itertools.chain(*self.baselines))


FittedModel = FittedClassifier | FittedRegressor | FittedPoisson | FittedOrdinal | FittedCox


def _count_classes(classes: ClassLabels) -> int:
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(f"a model has from 2 to {MAX_CLASSES} classes")
    return len(classes)


def _check_bounds(bounds: tuple[float, float]) -> None:
    if not bounds[0] < bounds[1]:
        raise ValueError("its target's bounds are out of order")


def _is_sorted(values: tuple[float, ...]) -> bool:
    return all(first <= second for first, second in itertools.pairwise(values))
