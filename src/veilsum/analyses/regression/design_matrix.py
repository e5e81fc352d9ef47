"""The design of a regression model: its columns, their encoding as terms, and its interactions.

A numeric feature is one term. A categorical feature has an indicator term for each category and one for null. An
interaction is coded as in R: a categorical factor omits its reference category if the other factor is a main effect.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.aggregates.features import Feature, LabeledExamples, NumericFeature, get_feature_input
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.terms import TermLayout
from veilsum.analyses.base import (
    Label,
    build_row_bound,
    describe_clipping,
    get_max_contributions,
    get_stored_labels,
    parse_filter,
)
from veilsum.analyses.clinical import CategoricalFactor, get_binary_column, get_categorical_column
from veilsum.analyses.regression.requests import (
    CoxRequest,
    LinearRequest,
    LogisticRequest,
    OrdinalRequest,
    PoissonRequest,
    RegressionRequest,
)
from veilsum.config.columns import MAX_MAGNITUDE
from veilsum.config.fitted_model import (
    MAX_CLASSES,
    MAX_TERMS,
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedPoisson,
    ModelTerm,
)
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError, suggest_name
from veilsum.sql.expressions import (
    Column,
    Expr,
    build_comparison,
    build_constant,
    build_predicate,
    coerce_type,
    find_column,
    normalize_name,
)

MIN_RANGE_WIDTH = 1e-60  # Coefficients are divided by the width of a column's range, and must stay finite.
MAX_STRATA = 100
MAX_ORDINAL_CLASSES = 50

type _Effect = tuple[int, ...]  # the index of a main effect's feature, or those of an interaction's two


class ModelDesign(NamedTuple):
    """The columns of a model, and the rows on which it is trained or evaluated.

    Attributes:
        target_column: The target, or a Cox model's event.
        feature_columns: The columns that the terms read.
        auxiliary_columns: The columns of `examples.auxiliary`.
        examples: The rows.
        max_contributions: The maximum number of rows of one privacy unit, over all sites.
        main_features: The indices of the features that are main effects, and not only factors of an interaction.
        references: The index of each categorical feature's reference term.
        treatment_terms: The indices of the terms whose coefficients get more of the budget.
    """

    target_column: Column
    feature_columns: list[Column]
    auxiliary_columns: list[Column]
    examples: LabeledExamples
    max_contributions: int
    main_features: frozenset[int] = frozenset()
    references: tuple[int, ...] = ()
    treatment_terms: tuple[int, ...] = ()

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.feature_columns)

    @property
    def layout(self) -> TermLayout:
        return TermLayout(self.examples.features, self.examples.products)

    @property
    def nullable_features(self) -> list[bool]:
        """For each feature, whether it can be null in a training row. A value outside all bins is null."""
        return [
            not self.examples.drops_incomplete and (column.nullable or bool(column.bins))
            for column in self.feature_columns
        ]

    @property
    def term_features(self) -> list[int]:
        """The index of each base term's feature."""
        return [
            index for index, block in enumerate(self.layout.blocks) for _ in range(block.start, block.stop)
        ]


def build_design(config: StudyConfig, request: RegressionRequest) -> ModelDesign:
    """Resolve and validate the columns that `request` names, and parse its filter."""
    if not request.features:
        raise QueryError("The model has no features. Name at least one declared column in `features`.")
    factor_lists = [_parse_effect(config.columns, text) for text in request.features]
    feature_columns = list({column.name: column for factors in factor_lists for column in factors}.values())
    design = _build_base_design(config, request, feature_columns)
    indices = {name: index for index, name in enumerate(design.feature_names)}
    effects = [tuple(indices[column.name] for column in factors) for factors in factor_lists]
    seen: set[frozenset[int]] = set()
    for effect in effects:
        if frozenset(effect) in seen:
            name = ":".join(feature_columns[index].name for index in effect)
            raise QueryError(f"The feature {name!r} is listed twice. List it once.")
        seen.add(frozenset(effect))

    design = design._replace(
        main_features=frozenset(effect[0] for effect in effects if len(effect) == 1),
        references=_find_references(design, request.reference or {}),
    )
    _check_term_count(design.layout.base_count)
    products: list[tuple[int, int]] = []
    terms_by_effect = {}
    for effect in effects:
        if len(effect) == 1:
            terms = _list_factor_terms(design, effect[0], omits_reference=True)
        else:
            start = design.layout.base_count + len(products)
            products += _list_products(design, effect)
            terms = list(range(start, design.layout.base_count + len(products)))
            _check_term_count(design.layout.base_count + len(products))
        terms_by_effect[frozenset(feature_columns[index].name for index in effect)] = tuple(terms)
    examples = replace(design.examples, products=tuple(products), drops_incomplete=request.missing == "drop")
    if request.treatment is None:
        return design._replace(examples=examples)
    treatment = frozenset(column.name for column in _parse_effect(config.columns, request.treatment))
    if treatment not in terms_by_effect:
        raise QueryError(f"The treatment {request.treatment!r:.60} is not in `features`. Add it there.")
    return design._replace(examples=examples, treatment_terms=terms_by_effect[treatment])


def build_evaluation_design(
    config: StudyConfig, model: FittedModel | RegressionRequest, where: str | None
) -> ModelDesign:
    """Return the design with which to evaluate a fitted or a declared `model` on the rows that satisfy `where`.

    A model has its own clipping bounds, which an earlier release may have estimated, so the declared ones are ignored.
    """
    request = model if isinstance(model, RegressionRequest) else build_training_request(model)
    request = replace(request, where=where, missing="impute")
    event_name = find_column(config.columns, request.target).name if isinstance(request, CoxRequest) else None
    unbounded_columns = {
        name: replace(column, bounds=(0 if isinstance(request, PoissonRequest) else -1, MAX_MAGNITUDE))
        for name, column in config.columns.items()
        if column.value.kind == "number" and column.name != event_name
    }
    config = replace(config, columns=config.columns | unbounded_columns)
    if isinstance(model, RegressionRequest):
        return build_design(config, request)
    design = _build_base_design(
        config, request, [find_column(config.columns, name) for name in model.features]
    )
    check_columns_match_model(model, design.feature_columns, design.target_column)
    if isinstance(model, FittedCox) and model.strata is not None:
        check_strata_match_model(model, design.auxiliary_columns[1])
    products = tuple(interaction.factors for interaction in model.interactions)
    return design._replace(examples=replace(design.examples, products=products))


def build_training_request(model: FittedModel) -> RegressionRequest:
    """Return a request for the family and the columns of `model`, without its interactions, options or cost."""
    cost = PrivacyCost()
    match model:
        case FittedCox():
            return CoxRequest(model.time, model.target, model.features, strata=model.strata, cost=cost)
        case FittedPoisson():
            return PoissonRequest(model.target, model.features, exposure=model.exposure, cost=cost)
        case FittedOrdinal():
            return OrdinalRequest(model.target, model.features, cost=cost)
        case FittedClassifier():
            return LogisticRequest(model.target, model.features, cost=cost)
    return LinearRequest(model.target, model.features, cost=cost)


def describe_feature_clipping(columns: Sequence[Column], features: Sequence[Feature]) -> list[str]:
    """Describe the bounds of each of `columns` whose encoding in `features` is numeric."""
    return [
        describe_clipping(column)
        for column, feature in zip(columns, features, strict=True)
        if isinstance(feature, NumericFeature)
    ]


def build_feature(column: Column) -> Feature:
    """Return the encoding of `column`: categorical if it declares values or bins, and otherwise numeric."""
    if column.values or column.bins:
        return Grouping.from_column(column)
    if column.value.kind == "date":
        raise QueryError(
            f"The feature {column.name!r} is a date, which a model cannot use. Derive a column with `values` "
            "from it, such as whether it falls after a given day."
        )
    if column.value.kind != "number":
        raise QueryError(f"The feature {column.name!r} has no list of categories. Declare its `values`.")
    feature = _build_numeric_feature(column)
    if feature is None:
        raise QueryError(f"The feature {column.name!r} has no range. Declare its `min` and a larger `max`.")
    return feature


def build_features(columns: dict[str, Column], names: Sequence[str]) -> tuple[Feature, ...]:
    """Return the encoding of each of the columns in `names`."""
    return tuple(build_feature(find_column(columns, name)) for name in names)


def get_feature_inputs(columns: dict[str, Column], names: Sequence[str]) -> list[Expr | Grouping]:
    """Return the expressions that a dataset must evaluate for the features in `names`."""
    return [get_feature_input(feature) for feature in build_features(columns, names)]


def build_terms(columns: Sequence[Column]) -> list[ModelTerm]:
    """Return the terms of the feature `columns`, without coefficients."""
    terms = []
    for column in columns:
        feature = build_feature(column)
        if isinstance(feature, NumericFeature):
            terms.append(ModelTerm(column.name, column.name, (), bounds=(feature.low, feature.high)))
        else:
            for group, label in enumerate([*column.labels, "null"]):
                terms.append(ModelTerm(f"{column.name} = {label}", column.name, (), group=group))
    return terms


def check_columns_match_model(
    model: FittedModel, feature_columns: Sequence[Column], target_column: Column | None = None
) -> None:
    """Raise QueryError unless the columns declare the categories and classes of `model` in the same order.

    The order matters because a model identifies categories and classes by index.
    """
    for name, column in zip(model.features, feature_columns, strict=True):
        model_terms = [term for term in model.terms if term.feature == name]
        declared_terms = build_terms([replace(column, name=name)])
        if _get_term_signatures(model_terms) != _get_term_signatures(declared_terms):
            raise _build_mismatch_error(column)
    if (
        target_column
        and isinstance(model, FittedClassifier | FittedOrdinal)
        and model.classes != get_stored_labels(target_column)
    ):
        raise _build_mismatch_error(target_column)


def check_strata_match_model(model: FittedCox, strata_column: Column) -> None:
    """Raise QueryError unless `strata_column` declares the strata of `model` in the same order."""
    if get_stored_labels(strata_column) != model.stratum_labels:
        raise _build_mismatch_error(strata_column)


def _parse_effect(columns: Mapping[str, Column], text: str) -> list[Column]:
    """Return the column that `text` names, or the two columns of the interaction "a:b"."""
    if ":" not in text or normalize_name(text) in map(normalize_name, columns):
        return [find_column(columns, text)]
    factors = [find_column(columns, name.strip()) for name in text.split(":", 2)[:2]]
    if text.count(":") > 1 or factors[0].name == factors[1].name:
        raise QueryError(
            f"The interaction {text!r:.60} must name two different columns. For a square or a product of three, "
            "derive a column in [columns]."
        )
    return factors


def _build_base_design(
    config: StudyConfig, request: RegressionRequest, feature_columns: list[Column]
) -> ModelDesign:
    """Return the design of `feature_columns`, without interactions."""
    target_column = find_column(config.columns, request.target)
    condition = parse_filter(request.where, config.columns)
    auxiliary: dict[str, tuple[Column, Feature]] = {}
    target: Feature
    if isinstance(request, CoxRequest):
        target = Grouping(coerce_type(get_binary_column(config, request.event), "number").value, (0, 1))
        auxiliary["time"] = _build_nonnegative_column(config, "time", request.time)
        condition = _require_comparison(condition, ">=", auxiliary["time"][0])
        if request.strata is not None:
            strata_column = get_categorical_column(config, request.strata, MAX_STRATA)
            auxiliary["strata"] = strata_column, Grouping.from_column(strata_column)
    elif isinstance(request, PoissonRequest):
        _, target = _build_nonnegative_column(config, "target", request.target)
        if request.exposure is not None:
            auxiliary["exposure"] = _build_nonnegative_column(config, "exposure", request.exposure)
            condition = _require_comparison(condition, ">", auxiliary["exposure"][0])
    elif isinstance(request, LinearRequest):
        target = _build_numeric_target(target_column)
    else:
        max_classes = MAX_ORDINAL_CLASSES if isinstance(request, OrdinalRequest) else MAX_CLASSES
        target = _build_class_target(target_column, max_classes)

    roles = {target_column.name: "event" if isinstance(request, CoxRequest) else "target"}
    for role, (column, _) in auxiliary.items():
        if column.name in roles:
            raise QueryError(f"{column.name!r} is both the {roles[column.name]} and the {role}. Use it once.")
        roles[column.name] = role
    # A stratum can modify another feature's effect, and an exposure can also predict the rate.
    main_names = set(map(normalize_name, request.features if isinstance(request, CoxRequest) else ()))
    for column in feature_columns:
        role = roles.get(column.name, "")
        is_stratum_effect = role == "strata" and normalize_name(column.name) in main_names
        if role in ("target", "event", "time") or is_stratum_effect:
            raise QueryError(
                f"{column.name!r} is the {role}, so it cannot be a feature. Remove it from `features`."
            )
    examples = LabeledExamples(
        tuple(map(build_feature, feature_columns)),
        target,
        condition,
        build_row_bound(config),
        auxiliary=tuple(feature for _, feature in auxiliary.values()),
    )
    auxiliary_columns = [column for column, _ in auxiliary.values()]
    return ModelDesign(
        target_column, feature_columns, auxiliary_columns, examples, get_max_contributions(config)
    )


def _build_nonnegative_column(config: StudyConfig, role: str, name: str) -> tuple[Column, NumericFeature]:
    """Return a count, a time or an exposure."""
    column = find_column(config.columns, name)
    if column.value.kind == "bool":
        column = coerce_type(column, "number")
    feature = _build_numeric_feature(column)
    if feature is None or feature.high <= 0:
        raise QueryError(
            f"The {role} {column.name!r} is not a number with a positive range. Declare its `min` as 0 or more, "
            "and a larger `max`."
        )
    return column, replace(feature, low=max(feature.low, 0))


def _require_comparison(condition: Expr | None, operator: Literal[">", ">="], column: Column) -> Expr:
    """Return `condition`, and that `column` compares to zero by `operator`."""
    comparison = build_comparison(operator, column, build_constant(0.0)).value
    return comparison if condition is None else build_predicate("and", condition, comparison).value


def _find_references(design: ModelDesign, labels: Mapping[str, Label]) -> tuple[int, ...]:
    """Return the index of each categorical feature's reference term. It is the first unless `labels` names another."""
    columns = {column.name: column for column in design.feature_columns if column.labels}
    names = {normalize_name(name): name for name in columns}
    levels = {}
    for key, label in labels.items():
        if (name := names.get(normalize_name(key))) is None:
            raise QueryError(
                f"reference names {key!r:.60}, which is not a categorical feature. {suggest_name(key, columns)}"
            )
        levels[name] = CategoricalFactor.from_column(columns[name]).find_level_index(label)
    return tuple(
        block.start + levels.get(column.name, 0)
        for column, block in zip(design.feature_columns, design.layout.blocks, strict=True)
        if column.labels
    )


def _list_factor_terms(design: ModelDesign, feature_index: int, *, omits_reference: bool) -> list[int]:
    """Return the indices of a feature's terms, except its null category."""
    block = design.layout.blocks[feature_index]
    if isinstance(design.examples.features[feature_index], NumericFeature):
        return [block.start]
    terms = range(block.start, block.stop - 1)
    return [term for term in terms if not (omits_reference and term in design.references)]


def _list_products(design: ModelDesign, effect: _Effect) -> list[tuple[int, int]]:
    """Return the pairs of base terms that code the interaction `effect`."""
    # The baseline hazards take the place of the strata's main effect.
    strata_names = [column.name for column in design.auxiliary_columns[1:]]
    margins = [
        index in design.main_features or design.feature_names[index] in strata_names for index in effect
    ]
    first_terms = _list_factor_terms(design, effect[0], omits_reference=margins[1])
    second_terms = _list_factor_terms(design, effect[1], omits_reference=margins[0])
    products = itertools.product(first_terms, second_terms)
    # With neither main effect, the cell of both reference categories is the intercept.
    return [pair for pair in products if not set(pair) <= set(design.references)]


def _check_term_count(term_count: int) -> None:
    if term_count > MAX_TERMS:
        raise QueryError(
            f"The features expand to at least {term_count:,} terms (one for each number, category, null category "
            f"and product); the maximum is {MAX_TERMS:,}. Use fewer features, or merge categories."
        )


def _build_numeric_feature(column: Column) -> NumericFeature | None:
    """Return the numeric encoding of `column`, or None if it is not a number with a range."""
    if column.value.kind != "number" or column.bounds is None:
        return None
    low, high = column.bounds
    return None if high - low < MIN_RANGE_WIDTH else NumericFeature(column.value, low, high)


def _build_class_target(column: Column, max_classes: int) -> Grouping:
    class_count = len(column.values) or max(len(column.bins) - 1, 0)
    if not 2 <= class_count <= max_classes:
        raise QueryError(
            f"The target {column.name!r} needs from 2 to {max_classes} classes, but declares {class_count}. "
            "Declare its `values` or `bins`, or derive a column that has them. For a number, use the linear model."
        )
    return Grouping.from_column(column)


def _build_numeric_target(column: Column) -> NumericFeature:
    target = _build_numeric_feature(column)
    if target is None:
        raise QueryError(
            f"The target {column.name!r} is not a number with a range. Declare its `min` and a larger `max`. "
            "For classes, use the logistic model."
        )
    return target


def _get_term_signatures(terms: Sequence[ModelTerm]) -> list[tuple[str, int | None, bool]]:
    """Return the name, category index and kind of each term, which must match between a model and a study."""
    return [(term.name, term.group, term.bounds is None) for term in terms]


def _build_mismatch_error(column: Column) -> QueryError:
    return QueryError(
        f"The column {column.name!r} is not declared as it was when the model was trained. Give it the same "
        "`values` or `bins`, in the same order."
    )
