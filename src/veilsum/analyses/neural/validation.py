"""Checks the labels of a data owner's examples against the networks in the owner's own study file.

Claim: the outcome depends on the examples and that file, and on no request. It is decided once, at loading, so other
parties learn only whether the owner is ready. Checking against each request's network would let an analyst find the
largest label at no cost.
"""

import contextlib
from typing import TYPE_CHECKING

from veilsum.aggregates.neural.arrays import ExampleDataset
from veilsum.aggregates.neural.factories import build_module
from veilsum.analyses.neural.planner import NeuralRequest
from veilsum.config.schema import StudyConfig
from veilsum.errors import DataError, InputError
from veilsum.plan import Dataset
lazy from veilsum.aggregates.neural.modules import isolate_module

if TYPE_CHECKING:
    from veilsum.aggregates.neural.losses import TargetRange


def validate_declared_labels(config: StudyConfig, dataset: Dataset) -> None:
    """Raise `DataError` unless the labels suit every network of a declared release, and at least one listed network.

    A network that cannot run on examples of this shape is ignored, because a request for it fails without data.
    """
    if not isinstance(dataset, ExampleDataset) or dataset.is_callers_own:
        return
    target_ranges: dict[str, TargetRange | None] = {}
    for name, factory in config.networks.items():
        with contextlib.suppress(InputError):
            target_ranges[name] = isolate_module(build_module(factory), None, dataset.input_spec).target_range
    requests = [release.request for release in config.releases.values()]
    declared_names = {request.network for request in requests if isinstance(request, NeuralRequest)}
    target_values = dataset.list_target_values()
    errors = []
    for name, target_range in target_ranges.items():
        try:
            if target_range is not None:
                target_range.check_values(target_values, f"[networks.{name}]")
        except DataError as error:
            if name in declared_names:
                raise
            errors.append(error)
    if errors and len(errors) == len(target_ranges):
        raise errors[0]
