"""The aggregates of DP-SGD and federated averaging, and the calibration of their noise.

A contribution has one element for each trainable weight, with an L2 norm of at most `max_update_norm`, which
represents `clip_norm`. The last element holds `count_weight`. It counts the contributors with noise, so that no
divisor comes from the data without a charge. A contributor that has no valid gradient instead adds only
`max_update_norm`, to the element before that, so that failures are counted with noise too. The parameters are the
module's weights.

`clipping` enforces the bound. It is a separate module because planning must work without PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost, sgd_noise_multiplier
from veilsum.accounting.budget import round_rho_up
from veilsum.aggregates.base import BaseAggregate
from veilsum.aggregates.neural import factories
from veilsum.aggregates.neural.arrays import ExampleDataset, InputSpec, load_examples, validate_examples
from veilsum.noise import Gaussian, Noise
from veilsum.plan import (
    MAX_CONTRIBUTION,
    Aggregate,
    BoundedValues,
    Dataset,
    EvaluationContext,
    Float64Array,
    Int64Array,
    NoisyAggregate,
    Plan,
    PoissonSampling,
    Step,
)
from veilsum.sql.expressions import Expr

if TYPE_CHECKING:
    from torch import Tensor

    from veilsum.aggregates.neural.clipping import ClippingBound
    from veilsum.aggregates.neural.modules import IsolatedModule

TYPICAL_ELEMENT_SIZE = 2**11  # of a clipped gradient, in quantization steps
MIN_ELEMENT_SIZE = 2**9  # to which it may be lowered, so that sums fit 32 bits
MAX_NOISE_DEVIATIONS = 10  # a Gaussian exceeds this many with probability 2e-23

# Takes the weights, and returns a step's exact sums.
type Trainer = Callable[["Float64Array | Tensor"], "Tensor"]
type TrainerFactory = Callable[[ExampleDataset], Trainer]


class NeuralAggregate(BaseAggregate, frozen=True, kw_only=True):
    """A sum of clipped vectors over a Poisson sample of examples or clients."""

    tag: ClassVar[str]

    network: str  # a declared factory's fingerprint, or the digest of the caller's own module
    examples: InputSpec
    weight_count: int
    clip_norm: float
    sampling_rate: float
    max_contribution: int
    ring_bits: int = 64  # of the sums across sites

    @property
    def count_weight(self) -> int:
        return self.max_contribution // 16

    @property
    def max_update_norm(self) -> int:
        return math.isqrt(self.max_contribution**2 - self.count_weight**2)

    @property
    def output_size(self) -> int:
        return self.weight_count + 2

    @property
    def parameter_count(self) -> int:
        return self.weight_count

    @property
    def l1_sensitivity(self) -> int:
        return math.isqrt(self.output_size * self.l2_sensitivity_squared)

    @property
    def l2_sensitivity_squared(self) -> int:
        return self.max_contribution**2

    @property
    def contributions_per_unit(self) -> int:
        bound = self.examples.contribution_bound
        return bound.max_rows if bound else 1

    @property
    def row_condition(self) -> Expr | None:
        return self.examples.row_condition

    def get_mechanism_name(self, distribution: str) -> str:
        if self.sampling_rate < 1:
            return f"{distribution} on a Poisson sample at rate {self.sampling_rate:.6g}"
        return distribution

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        validate_examples(dataset, self.examples)
        self._get_trainer_factory(context)

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        return self._get_trainer(dataset, context)(parameters).cpu().numpy()

    def compute_noisy_total(
        self, dataset: Dataset, weights: Any, context: EvaluationContext, noise: Noise
    ) -> NoisyAggregate:
        """Return a single table's sums plus the full `noise`, as int64 on the device of the tensor `weights`."""
        from veilsum.noise.device import PendingNoise

        assert isinstance(noise, Gaussian)
        pending_noise = PendingNoise(noise, self.output_size, weights.device)
        exact_sums = self._get_trainer(dataset, context)(weights).to(weights.device)
        return NoisyAggregate(cast(Float64Array, pending_noise.add_to(exact_sums)), noise)

    def compute_bounded_values(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> BoundedValues:
        return replace(self, sampling_rate=1.0).compute_sums(dataset, parameters, context)

    def prepare_trainer(self, module: "IsolatedModule") -> TrainerFactory:
        """Do the work that needs no data, so that it precedes the charge."""
        raise NotImplementedError

    def build_clipping_bound(self) -> "ClippingBound":
        """Return the bound that `clipping` must enforce on each contribution."""
        from veilsum.aggregates.neural.clipping import ClippingBound

        element_size = self.max_contribution / math.sqrt(self.weight_count)
        return ClippingBound(self.clip_norm, self.max_update_norm, self.count_weight, element_size)

    def _get_trainer(self, dataset: Dataset, context: EvaluationContext) -> Trainer:
        return context.get_cached(
            ("trainer", self),
            lambda: self._get_trainer_factory(context)(self._load_examples(dataset)),
        )

    def _load_examples(self, dataset: Dataset) -> ExampleDataset:
        return load_examples(dataset, self.examples)

    def _get_trainer_factory(self, context: EvaluationContext) -> TrainerFactory:
        from veilsum.aggregates.neural.modules import isolate_module

        def build_factory() -> TrainerFactory:
            module, loss = factories.resolve_module(context.networks, self.network)
            device_name = factories.get_device_name(context.networks, self.network)
            return self.prepare_trainer(isolate_module(module, loss, self.examples, device_name))

        return context.get_cached(("trainer factory", self), build_factory)


class SampledGradients(NeuralAggregate, frozen=True, kw_only=True):
    """The sum of the sampled examples' clipped loss gradients, for DP-SGD (Abadi et al. 2016)."""

    tag: ClassVar[str] = "sampled_gradients"

    expected_batch_size: int | None  # a public estimate for one data owner, which affects only speed

    def prepare_trainer(self, module: "IsolatedModule") -> TrainerFactory:
        from veilsum.aggregates.neural.batches import GradientSampler, choose_batch_layout

        bound = self.build_clipping_bound()
        layout = choose_batch_layout(module, bound, self.expected_batch_size)
        return lambda examples: (
            GradientSampler(module, examples, bound, layout, self.sampling_rate).compute_sums
        )


class ClientUpdates(NeuralAggregate, frozen=True, kw_only=True):
    """The sum of the sampled clients' clipped weight changes, negated, for DP-FedAvg (McMahan et al. 2018)."""

    tag: ClassVar[str] = "client_updates"

    privacy_unit_id: Expr | None  # identifies a client; if None, all of a data owner's rows are one client
    epochs: int
    batch_size: int
    learning_rate: float

    @property
    def l2_sensitivity_squared(self) -> int:
        """A person's update is added or removed whole, but one row can turn a site's update into its opposite."""
        return self.max_contribution**2 if self.privacy_unit_id else 4 * self.max_contribution**2

    def prepare_trainer(self, module: "IsolatedModule") -> TrainerFactory:
        from veilsum.aggregates.neural.batches import ClientTrainer, LocalTraining

        return lambda examples: (
            ClientTrainer(
                module,
                examples,
                self.build_clipping_bound(),
                sampling_rate=self.sampling_rate,
                training=LocalTraining(self.epochs, self.batch_size, self.learning_rate),
                client_per_unit=self.privacy_unit_id is not None,
            ).compute_sums
        )

    def _load_examples(self, dataset: Dataset) -> ExampleDataset:
        return load_examples(dataset, self.examples, self.privacy_unit_id)


def get_wire_types(aggregate: Aggregate) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the dtypes in which the parameters and the masked sums of `aggregate` travel between parties."""
    if not isinstance(aggregate, NeuralAggregate):
        return np.dtype("<f8"), np.dtype(np.uint64)
    return np.dtype("<f4"), np.dtype(np.uint32 if aggregate.ring_bits == 32 else np.uint64)


def choose_max_contribution(weight_count: int, noise_multiplier: float) -> int:
    """Return the quantization steps in the bound. Fewer steps sum faster, and typical noise hides their rounding."""
    if noise_multiplier < 0.25:
        return MAX_CONTRIBUTION
    return max(2**20, TYPICAL_ELEMENT_SIZE * math.isqrt(weight_count))


def fit_32_bit_ring[A: NeuralAggregate](aggregate: A, max_count: float, noise_multiplier: float) -> A:
    """Return `aggregate` with 32-bit sums across sites if they are certain to fit, at a coarser grid if necessary.

    `max_count` bounds the contributors in a step, and `noise_multiplier` the noise of all parties together. If
    `max_count` is wrong, a sum may wrap around, which is post-processing and so cannot weaken privacy.
    """
    max_contribution = int(2**31 / (max_count + MAX_NOISE_DEVIATIONS * noise_multiplier))
    min_contribution = max(2**17, MIN_ELEMENT_SIZE * math.isqrt(aggregate.weight_count))
    if aggregate.max_contribution == MAX_CONTRIBUTION or max_contribution < min_contribution:
        return aggregate
    # A power of two does not depend on the last digits of `noise_multiplier`, which may differ between machines.
    power_of_two = 1 << max_contribution.bit_length() - 1
    return replace(
        aggregate,
        max_contribution=min(aggregate.max_contribution, max(power_of_two, min_contribution)),
        ring_bits=32,
    )


def calibrate_noise_multiplier(
    cost: PrivacyCost,
    sampling_rate: float,
    step_count: int,
    max_contributions: int,
    *,
    sites_per_person: int,
) -> float:
    """Return σ, as a multiple of one contribution's L2 sensitivity, at which the steps together cost `cost`.

    Claim: j of a person's k sites cost at most j/k of `cost`. A cost in ρ gets no amplification by sampling, and j
    sites cost (j/k)² of it.

    Args:
        cost: The cost of all steps together.
        sampling_rate: The probability that a contribution is included in a step.
        step_count: The number of steps.
        max_contributions: The most contributions of one person at all sites together, each sampled independently.
        sites_per_person: k, the number of sites over which those contributions are split equally.
    """
    if cost.rho:
        return max_contributions * math.sqrt(step_count / (2 * float(cost.rho))) * (1 + 1e-12)
    return sgd_noise_multiplier(
        cost.epsilon,
        sampling_rate,
        step_count,
        cost.delta,
        max_contributions,
        sites_per_person=sites_per_person,
    )


def build_sampled_plan(
    aggregate: NeuralAggregate,
    step_count: int,
    noise_multiplier: float,
    cost: PrivacyCost,
    max_contributions: int,
    bound_descriptions: Sequence[str],
) -> Plan:
    """Return a plan that repeats `aggregate`, with the `noise_multiplier` from `calibrate_noise_multiplier`.

    All steps are one object, so a long plan takes little more memory than a short one.
    """
    multiplier_squared = Fraction(noise_multiplier) ** 2
    rho = cost.rho or round_rho_up(step_count * max_contributions**2 / (2 * multiplier_squared))
    zcdp_cost = PrivacyCost(rho=rho)
    step = Step(aggregate, Gaussian(multiplier_squared * aggregate.l2_sensitivity_squared))
    return Plan(
        steps=(step,) * step_count,
        cost=zcdp_cost if cost.rho else cost,
        zcdp_cost=zcdp_cost,
        bound_descriptions=tuple(bound_descriptions),
        sampling=PoissonSampling(aggregate.sampling_rate, max_contributions),
    )
