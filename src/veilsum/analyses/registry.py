"""The static table of analyses, and the operations that dispatch on it.

Each row connects a request type to its planner, its stored answer and its result class. The table is static so that
a site never loads code by name. To add an analysis, write its module and add one row to `ANALYSES`.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from veilsum.analyses import bounds, hypothesis_tests, mann_whitney, table1
from veilsum.analyses.metrics.steps import StoredEvaluation
from veilsum.analyses.neural import planner as neural_planner
from veilsum.analyses.neural.model import TrainedNetwork
from veilsum.analyses.neural.storage import StoredNetwork
from veilsum.analyses.query import table_selection
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.query.planner import plan_query
from veilsum.analyses.regression import evaluation, requests
from veilsum.analyses.regression.model import Model
from veilsum.analyses.regression.training import plan_regression
from veilsum.analyses.survival import kaplan_meier
from veilsum.analyses.survival.result import SurvivalCurves
from veilsum.analyses.synthesis.planner import SynthesisRequest, plan_synthesis
from veilsum.analyses.synthesis.result import SyntheticData
from veilsum.analyses.synthesis.stored import StoredSynthesis
from veilsum.analyses.treatment_effect.estimation import StoredTreatmentEffect
from veilsum.analyses.treatment_effect.planner import TreatmentEffectRequest, plan_treatment_effect
from veilsum.analyses.treatment_effect.result import TreatmentEffect
from veilsum.config import loader, overrides
from veilsum.config.fitted_model import (
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedPoisson,
    FittedRegressor,
)
from veilsum.config.requests import BoundsEstimate, BoundsRequest, Release, Request, parse_release
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.ledger import ReleaseOutcome
from veilsum.plan import Plan, StepRunner
from veilsum.results.base import Finding, ReleaseResult, Result, StoredTable
from veilsum.results.labels import Labels

# Runs the steps of a plan, and post-processes their noisy totals into an answer of the analysis's stored type.
type Estimator = Callable[[StepRunner], Any]
type ResultBuilder = Callable[[ReleaseOutcome, Any, StudyConfig], ReleaseResult]


class Analysis(msgspec.Struct, frozen=True):
    """One row of the registry.

    Attributes:
        request_type: The request. Its tag is the value of `analysis` in a study file.
        stored_type: The answer as a ledger stores it. It has an explicit tag and a `notes` field.
        build_plan: Derives the plan and its estimator from public facts. It reads no data.
        build_result: Builds the public result from a stored answer.
        build_plan_without_code: Derives the same plan from a parameter count. It is required only if `build_plan`
            runs code that the study file names, which an enclave must not do.
    """

    request_type: type[Request]
    stored_type: type[msgspec.Struct]
    build_plan: Callable[[StudyConfig, Any], tuple[Plan, Estimator]]
    build_result: ResultBuilder
    build_plan_without_code: Callable[[StudyConfig, Any, int], Plan] | None = None

    @property
    def tag(self) -> str:
        return self.request_type.get_tag()


def _ignore_config(result_type: Callable[[ReleaseOutcome, Any], ReleaseResult]) -> ResultBuilder:
    return lambda outcome, answer, _: result_type(outcome, answer)


def _build_model(outcome: ReleaseOutcome, answer: FittedModel, config: StudyConfig) -> Model:
    return Model(outcome, answer, config.source.read)


ANALYSES = (
    Analysis(QueryRequest, StoredTable, plan_query, _ignore_config(Result)),
    Analysis(SynthesisRequest, StoredSynthesis, plan_synthesis, _ignore_config(SyntheticData)),
    Analysis(BoundsRequest, BoundsEstimate, bounds.plan_bounds, _ignore_config(Finding)),
    Analysis(table1.Table1Request, table1.StoredTable1, table1.plan_table1, _ignore_config(table1.Table1)),
    Analysis(
        hypothesis_tests.ChiSquareRequest,
        hypothesis_tests.StoredChiSquareTest,
        hypothesis_tests.plan_chi_square,
        _ignore_config(hypothesis_tests.ChiSquareTest),
    ),
    Analysis(
        hypothesis_tests.TTestRequest,
        hypothesis_tests.StoredTwoSampleTest,
        hypothesis_tests.plan_two_sample_test,
        _ignore_config(hypothesis_tests.TwoSampleTest),
    ),
    Analysis(
        hypothesis_tests.ProportionTestRequest,
        hypothesis_tests.StoredTwoSampleTest,
        hypothesis_tests.plan_two_sample_test,
        _ignore_config(hypothesis_tests.TwoSampleTest),
    ),
    Analysis(
        mann_whitney.MannWhitneyRequest,
        mann_whitney.StoredMannWhitneyTest,
        mann_whitney.plan_mann_whitney,
        _ignore_config(mann_whitney.MannWhitneyTest),
    ),
    Analysis(
        TreatmentEffectRequest, StoredTreatmentEffect, plan_treatment_effect, _ignore_config(TreatmentEffect)
    ),
    Analysis(
        kaplan_meier.SurvivalRequest,
        kaplan_meier.StoredSurvivalCurves,
        kaplan_meier.plan_survival,
        _ignore_config(SurvivalCurves),
    ),
    Analysis(requests.LogisticRequest, FittedClassifier, plan_regression, _build_model),
    Analysis(requests.LinearRequest, FittedRegressor, plan_regression, _build_model),
    Analysis(requests.PoissonRequest, FittedPoisson, plan_regression, _build_model),
    Analysis(requests.OrdinalRequest, FittedOrdinal, plan_regression, _build_model),
    Analysis(requests.CoxRequest, FittedCox, plan_regression, _build_model),
    Analysis(
        evaluation.EvaluationRequest,
        StoredEvaluation,
        evaluation.plan_evaluation,
        _ignore_config(evaluation.EvaluationResult),
    ),
    Analysis(
        neural_planner.DpSgdRequest,
        StoredNetwork,
        neural_planner.plan_neural,
        TrainedNetwork,
        neural_planner.plan_from_weight_count,
    ),
    Analysis(
        neural_planner.FederatedAveragingRequest,
        StoredNetwork,
        neural_planner.plan_neural,
        TrainedNetwork,
        neural_planner.plan_from_weight_count,
    ),
)

# Unions for decoders, as in `Release[AnyRequest]`. Other annotations use the base class `Request`.
AnyRequest: Any = functools.reduce(operator.or_, (analysis.request_type for analysis in ANALYSES))
StoredAnswer: Any = functools.reduce(operator.or_, (analysis.stored_type for analysis in ANALYSES))

_ANALYSES_BY_TAG = {analysis.tag: analysis for analysis in ANALYSES}
_REQUEST_TYPES = {analysis.tag: analysis.request_type for analysis in ANALYSES}
_RESULT_BUILDERS = {analysis.stored_type: analysis.build_result for analysis in ANALYSES}


def load_study_config(path: Path) -> StudyConfig:
    """Read and validate the study file at `path`."""
    return loader.load_config(path, _REQUEST_TYPES)


def build_study_config(table: Mapping[str, Any], directory: Path | None) -> StudyConfig:
    """Validate `table`, which has the keys of a study file. If `directory` is None, the ledgers are in memory."""
    return loader.build_config(table, directory, _REQUEST_TYPES)


def build_release(name: str | None, arguments: Mapping[str, object]) -> Release:
    """Build the release `name` from `arguments`, which has the keys of a table under [releases]."""
    return parse_release(name, arguments, _REQUEST_TYPES)


def plan_release(
    config: StudyConfig, request: Request, found_bounds: Sequence[BoundsEstimate] = ()
) -> tuple[Plan, Estimator]:
    """Return the plan, which every party derives, and the estimator, which the coordinator runs.

    `found_bounds` holds the answers of the releases in `request.using`. Planning reads no data.
    """
    analysis = _ANALYSES_BY_TAG[request.get_tag()]
    relation = None
    if not isinstance(request, QueryRequest):  # a query names its own tables
        config, relation = table_selection.select_table(config, request.table)
    plan, estimator = analysis.build_plan(_resolve_config(config, request, found_bounds), request)
    return table_selection.apply_relation(plan, relation), estimator


def plan_without_loading_code(
    config: StudyConfig, request: Request, found_bounds: Sequence[BoundsEstimate], parameter_count: int
) -> Plan:
    """Return the plan of `plan_release` without running any code that the study file names.

    `parameter_count` replaces the number of weights that building a neural network would give.
    """
    build_plan = _ANALYSES_BY_TAG[request.get_tag()].build_plan_without_code
    if build_plan is None:
        return plan_release(config, request, found_bounds)[0]
    config, relation = table_selection.select_table(config, request.table)
    plan = build_plan(_resolve_config(config, request, found_bounds), request, parameter_count)
    return table_selection.apply_relation(plan, relation)


def decode_answer(encoded_answer: bytes) -> Any:
    """Decode a ledger's JSON answer into one of the stored types. Raise ValueError if it is malformed."""
    return msgspec.json.decode(encoded_answer, type=StoredAnswer)


def build_result(outcome: ReleaseOutcome, config: StudyConfig) -> ReleaseResult:
    """Return the public result for the answer in `outcome`."""
    answer = decode_answer(outcome.entry.answer or b"")
    result = _RESULT_BUILDERS[type(answer)](outcome, answer, config)
    result.labels = Labels.from_config(config, outcome.entry.charge.request_record.request.table)
    return result


def _resolve_config(
    config: StudyConfig, request: Request, found_bounds: Sequence[BoundsEstimate]
) -> StudyConfig:
    """Run the checks that all analyses share, and return `config` with `found_bounds` applied."""
    if request.is_joint:
        raise QueryError(
            "The request states no cost. Plan it within its share, with analyses.joint.plan_release."
        )
    if request.cost.rho and not config.budget.rho and not request.cost.prefers_gaussian:
        raise QueryError("This study's budget is in epsilon, so state epsilon and not rho.")
    if len(found_bounds) != len(request.using):
        raise QueryError(
            f"The release carries {len(found_bounds)} bounds estimates; expected {len(request.using)}, one for "
            "each name in using."
        )
    # Raises if the sites cannot provide the requested trust model or robust training.
    overrides.get_site_groups(overrides.apply_trust_override(config, request), request)
    return overrides.apply_found_bounds(config, found_bounds)
