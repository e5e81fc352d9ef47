"""The coordinator's training loop, which sees only noisy aggregates and so has no effect on privacy."""

import contextlib
import dataclasses
import hashlib
import math
import time
from pathlib import Path
from typing import cast

import torch
from torch import nn

from veilsum.aggregates.neural.factories import get_local_options
from veilsum.aggregates.neural.modules import get_trainable_weights
from veilsum.aggregates.neural.updates import NeuralAggregate
from veilsum.analyses.neural import storage
from veilsum.analyses.neural.optimizer import OptimizerSettings, WeightOptimizer
from veilsum.config.schema import StudyConfig
from veilsum.errors import InputError
from veilsum.ledger.checkpoints import get_checkpointer
from veilsum.noise import Gaussian
from veilsum.plan import Float64Array, NoisyAggregate, Plan, StepRunner

MIN_SIGNAL_TO_NOISE = 20  # Below this ratio of all contributions to all noise, a network learns little.
MIN_INVALID_FRACTION = 0.01  # of the contributors, for a note
MIN_INVALID_DEVIATIONS = 6
MAX_CHECKPOINT_TIME_FRACTION = 0.02
MIN_CHECKPOINT_SECONDS = 1.0  # between checkpoints

NOISE_DOMINATED_NOTE = "The network is mostly noise: there are too few examples or clients for this ε."


@dataclasses.dataclass
class _ContributorCounts:
    """The sums over the steps of the noisy counts of valid and invalid examples or clients."""

    valid_count: float = 0.0
    invalid_count: float = 0.0
    variance: float = 0.0  # of the noise in one element of the totals

    def add_step(self, aggregate: NeuralAggregate, total: NoisyAggregate) -> None:
        invalid_sum, valid_sum = total.values[-2:].tolist()
        self.valid_count += valid_sum / aggregate.count_weight
        self.invalid_count += invalid_sum / aggregate.max_update_norm
        self.variance += total.variance

    def estimate_batch_size(self, aggregate: NeuralAggregate, step_count: int) -> float:
        """Return the mean count per step, but at least two standard errors, so that noise cannot inflate an update."""
        return (
            max(self.valid_count, 2 * math.sqrt(self.variance) / aggregate.count_weight, step_count)
            / step_count
        )

    def list_notes(self, aggregate: NeuralAggregate, public_count: float | None) -> list[str]:
        """Return the notes for a training that is expected to sample `public_count` contributors, if that is public."""
        deviation = math.sqrt(self.variance) / aggregate.max_contribution
        sampled_count = max(self.valid_count, 0) + self.invalid_count
        notes = []
        if self.invalid_count > max(MIN_INVALID_DEVIATIONS * deviation, MIN_INVALID_FRACTION * sampled_count):
            notes.append(
                f"About {self.invalid_count / sampled_count:.0%} of the sampled examples or clients added no "
                "gradient. Look for labels or tokens out of range, examples that fail to load, or a loss that is not "
                "finite."
            )
        elif (public_count or self.valid_count) < MIN_SIGNAL_TO_NOISE * deviation:
            notes.append(NOISE_DOMINATED_NOTE)
        if aggregate.ring_bits == 32 and public_count and sampled_count > 2 * public_count + 100 * deviation:
            notes.append("There are far more examples than rows states, so some sums may have overflowed.")
        return notes


class _Training:
    """The state of a training, which is saved beside the ledger and at the caller's `checkpoint` path."""

    def __init__(self, optimizer: WeightOptimizer, run_step: StepRunner, identity: str) -> None:
        self.optimizer = optimizer
        self.counts = _ContributorCounts()
        self._checkpointer = get_checkpointer(run_step)
        self._options = get_local_options()
        self._identity = identity
        self._next_save_time = 0.0

    def restore(self) -> int:
        """Load the last checkpoint, if there is one, and return the index of the next step."""
        step_index, path = self._checkpointer.restore() or (None, None)
        own_path = self._options.checkpoint_path
        if own_path is not None and not self._options.has_ledger and own_path.exists():
            path = own_path
        if path is None:
            try:
                self.save()
            except OSError as error:
                raise InputError(
                    f"The checkpoint cannot be written: {error}. Check the path and the disk."
                ) from None
            return 0
        self.counts = _ContributorCounts(**self.optimizer.restore(path, self._identity)["counts"])
        return self.optimizer.step_count if step_index is None else step_index

    def save(self) -> None:
        start_time = time.monotonic()
        self._checkpointer.save(self._write)
        if self._options.checkpoint_path is not None:
            storage.replace_file(self._options.checkpoint_path, self._write)
        end_time = time.monotonic()
        interval = max((end_time - start_time) / MAX_CHECKPOINT_TIME_FRACTION, MIN_CHECKPOINT_SECONDS)
        self._next_save_time = end_time + interval

    def save_if_due(self) -> None:
        if time.monotonic() >= self._next_save_time:
            self.save()

    def _write(self, path: Path) -> None:
        self.optimizer.save(path, {"identity": self._identity, "counts": dataclasses.asdict(self.counts)})


def train_weights(
    config: StudyConfig,
    plan: Plan,
    settings: OptimizerSettings,
    module: nn.Module,
    run_step: StepRunner,
    *,
    loss_name: str,
    device: torch.device,
) -> storage.StoredNetwork:
    """Run the steps of `plan` that no checkpoint covers, starting from the trainable weights of `module`."""
    aggregate = plan.steps[0].aggregate
    noise = plan.steps[0].noise
    assert isinstance(aggregate, NeuralAggregate) and isinstance(noise, Gaussian)
    step_count = len(plan.steps)
    noise_multiplier = math.sqrt(noise.variance) / aggregate.max_contribution
    description = [aggregate, f"{noise_multiplier:.6g}", step_count, settings[:6]]
    identity = hashlib.sha256(repr(description).encode()).hexdigest()
    storage.check_weights_writable(config, aggregate.weight_count)
    with torch.inference_mode(False), torch.no_grad():
        # Across sites, resuming replays the journalled totals, which must give the same weights on any machine.
        optimizer = WeightOptimizer(
            module, settings, step_count, torch.device("cpu") if config.sites else device
        )
        training = _Training(optimizer, run_step, identity)
        _run_steps(training, aggregate, settings, run_step, step_count, is_single_table=not config.sites)
        final_weights = optimizer.compute_final_weights().numpy()
    public_count = settings.public_batch_size and settings.public_batch_size * step_count
    notes = training.counts.list_notes(aggregate, public_count)
    del optimizer, training
    shapes = {name: tuple(weight.shape) for name, weight in get_trainable_weights(module).items()}
    weights, weights_sha256 = storage.store_weights(config, shapes, final_weights)
    return storage.StoredNetwork(
        shapes=shapes,
        weights=weights,
        steps=step_count,
        sample_rate=aggregate.sampling_rate,
        noise_multiplier=noise_multiplier,
        notes=tuple(notes),
        version=2,
        weights_sha256=weights_sha256,
        loss=loss_name,
    )


def _run_steps(
    training: _Training,
    aggregate: NeuralAggregate,
    settings: OptimizerSettings,
    run_step: StepRunner,
    step_count: int,
    *,
    is_single_table: bool,
) -> None:
    optimizer = training.optimizer
    weights = optimizer.weights
    # On a GPU, the weights, the sums and the noise all stay there.
    parameters = cast(Float64Array, weights if weights.is_cuda else weights.numpy())
    first_step_index = training.restore()
    if first_step_index == step_count and not get_local_options().has_ledger:
        run_step(parameters)  # An answer needs a step. Its total is discarded, so nothing more is released.
    for step_index in range(first_step_index, step_count):
        if step_index > first_step_index:
            training.save_if_due()
        try:
            total = run_step(parameters)
        except BaseException:
            if is_single_table and step_index > first_step_index:  # across sites, the journal has every step
                with contextlib.suppress(Exception):
                    training.save()
            raise
        training.counts.add_step(aggregate, total)
        gradient = torch.as_tensor(total.values[:-2]).to(weights.device, torch.float32)
        del total
        batch_size = settings.public_batch_size or training.counts.estimate_batch_size(
            aggregate, step_index + 1
        )
        optimizer.update(gradient.mul_(aggregate.clip_norm / aggregate.max_update_norm / batch_size))
        del gradient
    # Before the final weights reach any file, a resumed release must be unable to draw different ones.
    if aggregate.weight_count > storage.MAX_INLINE_WEIGHTS or get_local_options().checkpoint_path:
        training.save()
