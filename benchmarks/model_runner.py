"""Run a model's real plan, aggregates and estimator many times, without an engine, sites or a ledger."""

import math

import numpy as np
import pandas as pd

from veilsum.aggregates.features import NumericFeature
from veilsum.aggregates.grouped import GroupedSums
from veilsum.aggregates.row_batches import MAX_BATCH_ROWS, RowBatch, sum_batch_results
from veilsum.analyses import registry
from veilsum.analyses.regression.design_matrix import build_design
from veilsum.config.fitted_model import FittedModel
from veilsum.noise import Gaussian
from veilsum.plan import EvaluationContext, NoisyAggregate


class BatchList(list):
    """Batches in memory, which also serve as their own dataset and table."""

    def as_table(self) -> BatchList:
        return self

    def open_batches(self, *_: object) -> BatchList:
        return self

    def map_batches(self, function) -> BatchList:
        return BatchList(map(function, self))

    def sum_batches(self, function, output_size: int) -> np.ndarray:
        with np.errstate(under="ignore"):
            return sum_batch_results(self, function, output_size)


def split_batches(values: np.ndarray, rows_per_person: int = 1) -> BatchList:
    """Return the batches of `values`, shaped (columns, rows), in which each person's rows are adjacent."""
    size = MAX_BATCH_ROWS // rows_per_person * rows_per_person
    blocks = (
        np.ascontiguousarray(values[:, start : start + size]) for start in range(0, values.shape[1], size)
    )
    return BatchList(
        RowBatch(block, np.arange(0, block.shape[1], rows_per_person) if rows_per_person > 1 else None)
        for block in blocks
    )


class ModelRunner:
    """The release `keys` on a table that declares `columns`, with the noise that `site_count` sites would add.

    The noise has the plan's distribution and variance, but comes from `rng`, so that runs can be repeated.
    """

    def __init__(
        self, columns: dict, *, site_count: int = 5, rows_per_person: int = 1, **keys: object
    ) -> None:
        unit = {"column": "id", "max_rows": rows_per_person} if rows_per_person > 1 else "row"
        table = {
            "name": "runner",
            "unit": unit,
            "budget": {"epsilon": 1e12, "delta": 0.5},
            "columns": columns,
        }
        config = registry.build_study_config(table, None)
        request = registry.build_release(None, keys).request
        self.design = build_design(config, request)
        self.plan, self.estimator = registry.plan_release(config, request)
        self._rows_per_person = rows_per_person
        self._share_count = max(site_count - 1, 1)
        self._draw_count = site_count

    def encode_rows(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the model's inputs, shaped (columns, rows)."""
        design = self.design
        examples = design.examples
        columns = [*design.feature_columns, *design.auxiliary_columns, design.target_column]
        rows = []
        for column, feature in zip(
            columns, (*examples.features, *examples.auxiliary, examples.target), strict=True
        ):
            if isinstance(feature, NumericFeature):
                rows.append(frame[column.name].to_numpy(float))
            else:
                rows.append(pd.Index(feature.values).get_indexer(frame[column.name]) % feature.group_count)
        return np.array(rows, float)

    def fit(self, frame: pd.DataFrame, rng: np.random.Generator) -> FittedModel:
        values = self.encode_rows(frame)
        batches = split_batches(values, self._rows_per_person)
        context = EvaluationContext()
        remaining_steps = iter(self.plan.steps)

        def run_step(parameters: np.ndarray) -> NoisyAggregate:
            step = next(remaining_steps)
            aggregate = step.aggregate
            if isinstance(aggregate, GroupedSums):
                shape = [grouping.group_count for grouping in aggregate.groupings]
                cells = np.ravel_multi_index(values.astype(int), shape)
                sums = np.bincount(cells, minlength=math.prod(shape)) * aggregate.l1_sensitivity
            else:
                sums = aggregate.compute_sums(batches, parameters, context)
            variance = NoisyAggregate(sums, step.noise, self._share_count, self._draw_count).variance
            noise = (
                rng.normal(size=len(sums))
                if isinstance(step.noise, Gaussian)
                else rng.laplace(size=len(sums)) / 2**0.5
            )
            return NoisyAggregate(
                sums + noise * math.sqrt(variance), step.noise, self._share_count, self._draw_count
            )

        return self.estimator(run_step)
