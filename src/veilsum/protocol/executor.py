"""Plan execution at a data owner: charge the ledger, compute each aggregate and add noise.

Claim: this is the only path by which anything derived from the data leaves its owner. The charge is on disk before
any row is read, and it pays for each step of one plan once and in order.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping

from veilsum import trust
from veilsum.aggregates.base import SelectionAggregate
from veilsum.aggregates.neural.arrays import ExampleDataset
from veilsum.aggregates.neural.datasets import is_example_file, load_example_file
from veilsum.aggregates.neural.updates import NeuralAggregate
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.config.identity import RequestRecord
from veilsum.config.requests import Release
from veilsum.config.schema import DataSource, NetworkFactory, StudyConfig
from veilsum.data import loader
from veilsum.errors import DataError, ProtocolError
from veilsum.ledger import Charge, Ledger, LedgerEntry
from veilsum.noise import Laplace
from veilsum.plan import (
    Aggregate,
    BoundedValues,
    Dataset,
    EvaluationContext,
    Float64Array,
    Int64Array,
    NoisyAggregate,
    Plan,
    Step,
)
from veilsum.sql.expressions import Expr, Scalar

type DatasetLoader = Callable[[], Dataset]


class AggregateEvaluator:
    """Computes exact aggregates of one dataset, and caches the work that a release's steps share.

    Its results are not private.
    """

    def __init__(self, dataset: Dataset, networks: Mapping[str, NetworkFactory] | None = None) -> None:
        self.dataset = dataset
        self.context = EvaluationContext(networks)

    def validate_aggregate(self, aggregate: Aggregate) -> None:
        """Raise if the dataset cannot compute `aggregate`. This reads no row."""
        aggregate.validate_dataset(self.dataset, self.context)

    def compute_sums(self, aggregate: Aggregate, parameters: Float64Array) -> Int64Array:
        """Return the exact sums of `aggregate`."""
        return aggregate.compute_sums(self.dataset, parameters, self.context)

    def compute_bounded_values(self, aggregate: Aggregate, parameters: Float64Array) -> BoundedValues:
        """Return the exact values whose change `aggregate`'s sensitivities bound, without sampling."""
        return aggregate.compute_bounded_values(self.dataset, parameters, self.context)


class StepExecutor:
    """Runs the steps of one plan on a single table, for a real release or a simulated one.

    Args:
        evaluator: The evaluator of the table.
        compute_total: Returns the noisy total of a step that is a sum, given the step and its parameters.
        row_multiplier: The number of times that each row counts in a selection. Only simulations change it.
    """

    def __init__(
        self,
        evaluator: AggregateEvaluator,
        compute_total: Callable[[Step, Float64Array], NoisyAggregate],
        row_multiplier: int = 1,
    ) -> None:
        self._evaluator = evaluator
        self._compute_total = compute_total
        self._row_multiplier = row_multiplier
        self._selected_keys: dict[Expr, tuple[Scalar, ...]] = {}

    def apply_selected_keys(self, step: Step) -> Step:
        """Return `step` with the keys that earlier steps selected as its groups. Those keys are already public."""
        if not self._selected_keys:
            return step
        return Step(step.aggregate.apply_selected_keys(self._selected_keys), step.noise)

    def run_step(self, step: Step, parameters: Float64Array) -> NoisyAggregate:
        """Return the noisy result of `step`."""
        step = self.apply_selected_keys(step)
        aggregate = step.aggregate
        if not (isinstance(aggregate, SelectionAggregate) and isinstance(step.noise, Laplace)):
            return self._compute_total(step, parameters)
        result = aggregate.run_selection(
            self._evaluator.dataset, parameters, self._evaluator.context, step.noise, self._row_multiplier
        )
        self._selected_keys.update(aggregate.get_selected_keys(result))
        return result

    def restore_step(self, step: Step, result: NoisyAggregate) -> None:
        """Take note of the keys that `step` selected in an earlier attempt."""
        if isinstance(step.aggregate, SelectionAggregate):
            self._selected_keys.update(step.aggregate.get_selected_keys(result))


class PlanExecution:
    """One charged execution of a plan at one data owner.

    The constructor raises any error that can be found without reading a row, so such an error costs nothing.
    `ensure_charged` returns the entry that pays for the plan. By default it makes a charge that cannot be resumed.

    Attributes:
        entry: The ledger entry, once the first step has been charged.
    """

    def __init__(
        self,
        config: StudyConfig,
        release: Release,
        plan: Plan,
        dataset: Dataset,
        ledger: Ledger,
        ensure_charged: Callable[[], LedgerEntry] | None = None,
    ) -> None:
        self._config = config
        self._plan = plan
        self._ledger = ledger
        self._evaluator = AggregateEvaluator(dataset, config.networks)
        self._validate_steps()
        self._ensure_charged = ensure_charged or functools.partial(
            ledger.add_charge, build_charge(config, release, plan)
        )
        self._next_step_index = 0
        self.entry: LedgerEntry | None = None
        # A strong reference would form a cycle, and keep the cached rows in memory until a garbage collection.
        execution = weakref.proxy(self)
        self._step_executor = StepExecutor(
            self._evaluator, lambda step, parameters: execution._compute_total(step, parameters)
        )

    def compute_noisy_share(self, step_index: int, parameters: Float64Array) -> trust.RingArray:
        """Return this site's contribution to the total of step `step_index`."""
        return self._add_noise(self._begin_step(step_index, parameters), parameters)

    def compute_noisy_total(self, step_index: int, parameters: Float64Array) -> NoisyAggregate:
        """Return the result of step `step_index` in a study with a single table. The step may be a selection."""
        return self._step_executor.run_step(self._begin_step(step_index, parameters), parameters)

    def skip_to_step(self, step_index: int) -> None:
        """Give up the steps before `step_index`, which earlier attempts ran. No step can be returned to."""
        self._next_step_index = max(self._next_step_index, min(step_index, len(self._plan.steps)))
        self._check_step_index(step_index)

    def restore_step(self, step_index: int, total: NoisyAggregate) -> None:
        """Take note of the `total` that an earlier attempt released for step `step_index` of a single table."""
        self._step_executor.restore_step(
            self._step_executor.apply_selected_keys(self._plan.steps[step_index]), total
        )

    def _validate_steps(self) -> None:
        steps = self._plan.steps
        if isinstance(steps[0].aggregate, PartitionSelection):
            steps = steps[:1]  # the later steps' groups are not known yet
        for step, _ in itertools.groupby(steps):
            self._evaluator.validate_aggregate(step.aggregate)

    def _check_step_index(self, step_index: int) -> None:
        step_count = len(self._plan.steps)
        if step_index != self._next_step_index or step_index >= step_count:
            expected = self._next_step_index if self._next_step_index < step_count else "no more steps"
            raise ProtocolError(
                f"Received step_index={step_index}; expected {expected} (step_count={step_count}). "
                "Each step of a plan is answered once, in order."
            )

    def _begin_step(self, step_index: int, parameters: Float64Array) -> Step:
        """Check that `step_index` is next and that `parameters` fit it, charge the ledger once, and return the step."""
        self._check_step_index(step_index)
        self._next_step_index += 1
        step = self._step_executor.apply_selected_keys(self._plan.steps[step_index])
        parameter_count = step.aggregate.parameter_count
        if parameters.shape != (parameter_count,):
            raise ProtocolError(
                f"Step {step_index} takes {parameter_count} parameters, but received shape {parameters.shape}."
            )
        # The charge precedes reading any row, because an engine that runs out of memory reveals how many rows matched.
        if self.entry is None:
            self.entry = self._ensure_charged()
        return step

    def _compute_total(self, step: Step, parameters: Float64Array) -> NoisyAggregate:
        if isinstance(step.aggregate, NeuralAggregate) and getattr(parameters, "is_cuda", False):
            evaluator = self._evaluator
            return step.aggregate.compute_noisy_total(
                evaluator.dataset, parameters, evaluator.context, step.noise
            )
        noisy_sums = self._add_noise(step, parameters)
        return trust.build_noisy_aggregate(self._config, self._plan, step, noisy_sums, 1)

    def _add_noise(self, step: Step, parameters: Float64Array) -> trust.RingArray:
        exact_sums = self._evaluator.compute_sums(step.aggregate, parameters)
        return trust.add_noise(self._config, self._plan, step, exact_sums)


def build_charge(config: StudyConfig, release: Release, plan: Plan) -> Charge:
    """Return the ledger charge for running `plan` as `release`."""
    authorization = release.authorization
    return Charge(
        name=release.name,
        request_record=RequestRecord.from_request(config, release.request),
        why=release.why,
        cost=plan.cost.with_implied_epsilon(config.budget),
        budget_charge=plan.get_budget_charge(config.budget),
        bounds=plan.bound_descriptions,
        mechanism=plan.mechanism,
        trust=config.trust.model,
        guarantee=f"{trust.describe_guarantee(config)} {plan.extra_guarantee}".strip(),
        found_bounds=release.found_bounds,
        analyst=authorization.analyst if authorization else None,
        authorization_id=authorization.id if authorization else None,
        fallback=trust.compute_fallback_cost(config, plan),
        simulated=config.simulated,
        colluders=config.trust.colluders if config.sites else None,
        dropouts=config.trust.dropouts if config.sites else None,
        fallback_epsilon=config.trust.fallback_epsilon if config.trust.model == "layered" else None,
        allocation=plan.allocation,
    )


def create_dataset_loader(
    source: DataSource,
    frame: object | None,
    validate_dataset: Callable[[Dataset], None] = lambda _dataset: None,
) -> DatasetLoader:
    """Return a function that loads the dataset once, and passes it to `validate_dataset`.

    An in-memory `frame` is copied now. A file is read when it is first needed, because a replay reads no data.
    """

    @functools.cache
    def load() -> Dataset:
        dataset = _load_dataset(source, frame)
        validate_dataset(dataset)
        return dataset

    if frame is not None:
        load()
    return load


def _load_dataset(source: DataSource, frame: object | None) -> Dataset:
    if not isinstance(frame, ExampleDataset) and (frame is not None or not is_example_file(source.path)):
        if all(column.is_unit_id for column in source.columns):
            raise DataError("The study declares no columns to read from a table. Add [columns].")
        return loader.load_dataset(source, frame)
    if source.where is not None:
        raise DataError(
            "A site's where filters the rows of a table, but its data is arrays. Leave where out."
        )
    arrays = frame if isinstance(frame, ExampleDataset) else load_example_file(source.path)
    arrays.check_privacy_unit(any(column.is_unit_id for column in source.columns))
    return arrays
