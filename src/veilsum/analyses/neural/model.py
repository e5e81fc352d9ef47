"""A trained neural network: its weights, its module and its predictions. None of these costs any budget."""

import copy
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import torch

from veilsum.aggregates.features import NumericFeature, get_feature_input
from veilsum.aggregates.neural.arrays import encode_features
from veilsum.aggregates.neural.factories import require_torch_extra, resolve_module
from veilsum.analyses.neural.planner import NeuralRequest
from veilsum.analyses.neural.storage import StoredNetwork, load_weights
from veilsum.analyses.regression.design_matrix import build_feature, build_features
from veilsum.analyses.regression.prediction import compute_class_probabilities
from veilsum.config.columns import resolve_columns, select_required_declarations
from veilsum.config.overrides import override_declarations
from veilsum.config.schema import ColumnDeclaration, DataSource, StudyConfig
from veilsum.errors import InputError, PartyError
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.plan import Float64Array
from veilsum.results.base import ReleaseResult
from veilsum.sql.expressions import Column, find_column
lazy from veilsum.data.loader import load_dataset


class TrainedNetwork(ReleaseResult):
    """A released neural network.

    Attributes:
        loss: The name of the loss that was minimized, or None if version 0.1.0 made the release.
        steps: The number of training steps or federated rounds.
        sample_rate: The probability that an example or client took part in a step.
        noise_multiplier: The standard deviation of the noise, divided by the clipping norm.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredNetwork, config: StudyConfig) -> None:
        super().__init__(outcome, answer.notes)
        request = outcome.entry.charge.request_record.request
        if not isinstance(request, NeuralRequest):
            raise PartyError("The coordinator returned a neural network for a request of another kind.")
        self._request = request
        self._config = config
        self._answer = answer
        self.loss: str | None = answer.loss
        self.steps: int = answer.steps
        self.sample_rate: float = answer.sample_rate
        self.noise_multiplier: float = answer.noise_multiplier
        self.rows = [
            {
                "weights": answer.weight_count,
                "steps": self.steps,
                "sample_rate": self.sample_rate,
                "noise_multiplier": self.noise_multiplier,
            }
        ]
        if self.loss is not None:
            self.rows[0]["loss"] = self.loss

    @functools.cached_property
    def weights(self) -> dict[str, NDArray[np.float32]]:
        """The trainable weights as NumPy arrays, by parameter name."""
        return load_weights(self._config, self._answer)

    @functools.cached_property
    def module(self) -> torch.nn.Module:
        """The trained module: the caller's own, or a new one from the factory that the study lists."""
        fingerprint = self._entry.charge.request_record.network
        if fingerprint is None:
            raise InputError("The ledger holds this network's weights, but no code. Use load_into(module).")
        module, _ = resolve_module(self._config.networks, fingerprint)
        return self.load_into(module.eval())

    @property
    def classes_(self) -> NDArray[Any]:
        """The classes of the target column, in the order of the module's outputs."""
        return np.array(self._target_column.labels)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the trainable weights. Buffers and frozen weights are not released, so load it with `strict=False`."""
        require_torch_extra()
        return {name: torch.tensor(array) for name, array in self.weights.items()}

    def load_into(self, module: torch.nn.Module) -> torch.nn.Module:
        """Copy the released weights into a module, and use it as `module` from now on.

        Args:
            module: A module with the architecture that was trained.

        Returns:
            The same module.

        Raises:
            InputError: Its trainable parameters differ from the released ones.
        """
        module_shapes = {
            name: tuple(parameter.shape)
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        if module_shapes != self._answer.shapes:
            raise InputError("The module's trainable weights differ in name or shape from the released ones.")
        for name, array in self.weights.items():
            module.get_parameter(name).detach().copy_(torch.tensor(array))
        self.module = module
        return module

    def encode(self, frame: object) -> torch.Tensor:
        """Encode new rows as the module's input.

        Args:
            frame: A data frame or a dict of columns, with the columns that the features read.

        Returns:
            A tensor with a row for each row of `frame`.

        Raises:
            InputError: The network was trained on arrays, not on declared columns.
        """
        require_torch_extra()
        feature_names = self._request.features
        declarations = select_required_declarations(self._get_declarations(), feature_names)
        columns, source_columns = resolve_columns(declarations)
        features = build_features(columns, feature_names)
        table = load_dataset(DataSource(None, source_columns, self._config.source.read), frame)
        feature_matrix = table.fetch_matrix([get_feature_input(feature) for feature in features])
        return torch.from_numpy(encode_features(features, feature_matrix))

    def predict(self, frame: object) -> NDArray[Any]:
        """Predict the target of new rows.

        Args:
            frame: As for `encode`.

        Returns:
            Each row's most probable class, or its predicted value in the target's original units.
        """
        target = build_feature(self._target_column)
        predictions: NDArray[Any]
        if isinstance(target, NumericFeature):
            predictions = np.interp(self._compute_outputs(frame)[:, 0], (-1, 1), (target.low, target.high))
        else:
            predictions = self.classes_[self.predict_proba(frame).argmax(axis=1)]
        return predictions

    def predict_proba(self, frame: object) -> Float64Array:
        """Predict the class probabilities of new rows.

        Args:
            frame: As for `encode`.

        Returns:
            An array with a row for each row of `frame` and a column for each of `classes_`.

        Raises:
            InputError: The target is numeric.
        """
        if not len(self.classes_):
            raise InputError("The target is numeric, so it has no probabilities. Use predict.")
        return compute_class_probabilities(self._compute_outputs(frame))

    def _compute_outputs(self, frame: object) -> Float64Array:
        """Run a copy of the module, so that the original's device, type and mode do not change."""
        outputs = copy.deepcopy(self.module).cpu().float().eval()(self.encode(frame))
        return np.asarray(outputs.detach()[..., None].flatten(1), np.float64)

    def _get_declarations(self) -> dict[str, ColumnDeclaration]:
        if self._request.target is None:
            raise InputError(
                "This network was trained on arrays, not columns. Call its `module` on a tensor."
            )
        charge = self._entry.charge
        return override_declarations(charge.request_record.columns, charge.found_bounds)

    @functools.cached_property
    def _target_column(self) -> Column:
        columns, _ = resolve_columns(self._get_declarations())
        return find_column(columns, self._request.target or "")
