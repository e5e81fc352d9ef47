"""Plans and runs partition selection: the private choice of groups for a column that has no public ones.

On one table, it is one step that thresholds the count of each key. Across sites, the coordinator grows the keys one
byte at a time from `PrefixCounts`, and sends those that it finds as parameters of the later steps.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from veilsum.accounting import PrivacyCost
from veilsum.aggregates import prefix_selection
from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.prefix_selection import (
    END_SYMBOL,
    MAX_CANDIDATES,
    MAX_KEY_BYTES,
    SYMBOL_COUNT,
    PrefixCounts,
)
from veilsum.aggregates.privacy_units import PartitionSelection, compute_selection_threshold
from veilsum.analyses.query.parser import Measurement
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.noise import Laplace
from veilsum.plan import Float64Array, NoisyAggregate, StepRunner, WeightedAggregates
from veilsum.sql.expressions import Column, Expr, Scalar

MAX_SELECTED_GROUPS = 1_000_000
PREFIX_STEP_COUNT = MAX_KEY_BYTES + 2  # the lengths, each byte, and the end of the longest key
MIN_SEARCHED_BYTES = 5
THRESHOLD_DEVIATIONS = 4.0
MIN_THRESHOLD = 1.5  # privacy units, so that no ε selects one person's value


class SelectedGroups(NamedTuple):
    """The sorted `keys` of a column. `counts` has their noisy counts, if they were selected on one table."""

    keys: tuple[Scalar, ...]
    counts: NoisyAggregate | None
    note: str


def list_unlisted_columns(measurement: Measurement) -> list[Column]:
    """Return the GROUP BY columns that have no public list of groups."""
    return [column for column in measurement.groups if Grouping.from_column(column).uses_selected_keys]


def plan_selections(
    config: StudyConfig,
    cost: PrivacyCost,
    columns: list[Column],
    where: Expr | None,
    *,
    selection_count: int,
    max_key_combinations: int,
) -> list[PartitionSelection]:
    """Return the selection of each of `columns`. The query's `selection_count` selections split δ evenly.

    The selected keys multiply the cells of later steps by at most `max_key_combinations`.
    """
    if not columns:
        return []
    if not cost.delta and not (config.sites and cost.rho):
        raise QueryError(
            f"{columns[0].name} has no public groups. Declare its values or bins in [columns], or give the query a "
            "delta so that its groups can be selected privately."
        )
    unit = config.privacy_unit
    # Rounded down, so that the steps together never exceed the δ that is charged.
    delta = math.nextafter(float(cost.delta) / selection_count, 0) * (1 - 1e-12)
    max_keys = max(1, int(min(max_key_combinations, MAX_SELECTED_GROUPS) ** (1 / len(columns))) - 1)
    return [
        PartitionSelection(
            value=column.value,
            delta=0.0 if config.sites else delta,
            max_keys=min(max_keys, MAX_CANDIDATES) if config.sites else max_keys,
            max_contribution=QUANTIZATION_LEVELS,
            privacy_unit_id=unit.id_expression if unit else None,
            max_groups=unit.max_groups if unit else 1,
            where=where,
        )
        for column in columns
    ]


def list_selection_steps(selection: PartitionSelection, *, is_single_table: bool) -> WeightedAggregates:
    """Return the steps of `selection`, whose weights add up to 1."""
    return (
        [(selection, 1.0)]
        if is_single_table
        else [(PrefixCounts(selection), 1 / PREFIX_STEP_COUNT)] * PREFIX_STEP_COUNT
    )


def predict_threshold(
    selection: PartitionSelection, noise: NoisyAggregate, *, is_single_table: bool
) -> float:
    """Return the count that a key needs if each step has `noise`. Across sites, this is for the shortest keys."""
    if is_single_table:
        assert isinstance(noise.noise, Laplace)
        return compute_selection_threshold(selection, noise.noise) / QUANTIZATION_LEVELS
    return _compute_prefix_threshold(noise.variance, (PREFIX_STEP_COUNT - 1) // (MIN_SEARCHED_BYTES + 1))


def select_groups(
    column: Column, selection: PartitionSelection, run_step: StepRunner, *, is_single_table: bool
) -> SelectedGroups:
    """Run the steps of `selection`."""
    counts = None
    if is_single_table:
        counts = run_step(np.empty(0))
        keys = counts.keys
        threshold = predict_threshold(selection, counts, is_single_table=True)
        limit = ""
    else:
        keys, threshold, max_length = _search_keys(selection, run_step)
        limit = f" Values of over {max_length} bytes are left out too."
    omitted = (
        f"all but the {selection.max_keys:,} commonest"
        if len(keys) == selection.max_keys
        else "missing and rare"
    )
    note = (
        f"The groups of {column.name} were selected privately: {omitted} values are left out. A value needs about "
        f"{math.ceil(threshold):,} people.{limit}"
    )
    return SelectedGroups(keys, counts, note)


def _search_keys(
    selection: PartitionSelection, run_step: StepRunner
) -> tuple[tuple[Scalar, ...], float, int]:
    """Return the sorted frequent keys, the highest threshold that they had to pass, and the most bytes searched."""
    lengths, threshold = _measure_prefixes(run_step, -1, [], 1)
    frequent_lengths = np.flatnonzero(lengths[0, : MAX_KEY_BYTES + 1] > threshold)
    max_length = max([MIN_SEARCHED_BYTES, *frequent_lengths.tolist()])
    found: dict[bytes, float] = {}
    prefixes = [b""]
    thresholds = []
    # Short keys need few steps, so each of their bytes is measured several times.
    for length, steps in enumerate(np.array_split(np.arange(PREFIX_STEP_COUNT - 1), max_length + 1)):
        counts, threshold = _measure_prefixes(run_step, length, prefixes, len(steps))
        thresholds.append(threshold)
        extensions = dict(_list_frequent_extensions(prefixes, counts, threshold))
        found |= {key[:-1]: count for key, count in extensions.items() if key[-1] == END_SYMBOL}
        prefixes = sorted(
            (key for key in extensions if key[-1] != END_SYMBOL), key=extensions.__getitem__, reverse=True
        )[:MAX_CANDIDATES]
    decoded = (
        prefix_selection.decode_key(key, selection.value.kind)
        for key in sorted(found, key=found.__getitem__, reverse=True)
    )
    keys = [key for key in decoded if key is not None][: selection.max_keys]
    return tuple(sorted(keys)), max(thresholds), max_length


def _measure_prefixes(
    run_step: StepRunner, length: int, prefixes: list[bytes], step_count: int
) -> tuple[Float64Array, float]:
    """Return the mean over `step_count` steps of each symbol's count after each of `prefixes`, and its threshold."""
    parameters = np.full(1 + MAX_CANDIDATES, -1.0)
    parameters[: 1 + len(prefixes)] = [length, *map(prefix_selection.hash_prefix, prefixes)]
    results = [run_step(parameters) for _ in range(step_count)]
    size = max(len(prefixes), 1) * SYMBOL_COUNT
    counts = np.mean([result.values[:size] for result in results], axis=0).reshape(-1, SYMBOL_COUNT)
    return counts / QUANTIZATION_LEVELS, _compute_prefix_threshold(results[0].variance, step_count)


def _compute_prefix_threshold(variance: float, step_count: int) -> float:
    return max(THRESHOLD_DEVIATIONS * math.sqrt(variance / step_count) / QUANTIZATION_LEVELS, MIN_THRESHOLD)


def _list_frequent_extensions(
    prefixes: list[bytes], counts: Float64Array, threshold: float
) -> Iterator[tuple[bytes, float]]:
    for index, symbol in np.argwhere(counts[: len(prefixes)] > threshold).tolist():
        yield prefixes[index] + bytes([symbol]), float(counts[index, symbol])
