"""Combine the counts that several releases estimate, so that each has one value and parts add up to their totals.

A *cell* is a set of (column, level) conditions, and the empty cell counts all rows. Releases have independent noise,
so each cell is the inverse-variance mean of its estimates. The tables of cells are then fitted to their margins, from
the total downwards. All of this is post-processing.

A release that leaves out rows with missing values may count fewer rows than another. It is combined with the others
only if the difference is within the noise. A smaller difference would bias a count downwards, so the upper limit of
an interval comes from the releases that leave out no rows.

A ledger records no version of the data. An update can keep the number of rows and change others, such as that of
events, so every cell that two releases share must also agree.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from veilsum.inference.intervals import NORMAL_CRITICAL_VALUE, Estimate
from veilsum.results.counts import compute_detection_limit, fit_to_margins, fit_to_totals, round_rows

# Releases whose sizes differ by more standard deviations than this are taken to count different rows.
MAX_SIZE_DIFFERENCE_STDDEVS = 3.5
# The probability that noise alone, even Laplace noise, makes any shared cell of two releases disagree.
CELL_MISMATCH_PROBABILITY = 1e-4

_MIN_VARIANCE = 1e-6
_UNMEASURED_VARIANCE = 1e12

type Cell = frozenset[tuple[str, str | None]]  # The level None is for missing values.
type Levels = Mapping[str, Sequence[str | None]]  # By column.

TOTAL: Cell = frozenset()


class Measurement(NamedTuple):
    """A noisy count and the variance of its noise."""

    value: float
    variance: float


class ReleaseCounts(NamedTuple):
    """The counts of one release.

    Attributes:
        tables: The columns of each table of counts. In a table of three, the first divides it into tables of two.
        cells: The measured cells. A cell of missing values is present only if it exceeds the noise.
        is_complete: Whether the release leaves out no row for a missing value.
        outcome: The column, if any, whose risks the release reports. Its counts are scaled and not shifted, so
            that they still agree with those risks.
    """

    tables: Sequence[tuple[str, ...]]
    cells: Mapping[Cell, Measurement]
    is_complete: bool
    outcome: str | None = None


class CombinedCounts(NamedTuple):
    """The indices of releases that count the same rows, and their consistent counts with noise-only intervals."""

    release_indices: list[int]
    cells: dict[Cell, Estimate]


def combine_counts(releases: Sequence[ReleaseCounts], declared_levels: Levels) -> list[CombinedCounts]:
    """Partition `releases`, which have the same filter, by the rows that they count, and combine each part."""
    null_columns = {column for release in releases for column in _find_null_columns(release, declared_levels)}
    levels = {
        column: [*values, None] if column in null_columns else values
        for column, values in declared_levels.items()
    }
    releases = [_derive_margins(release, levels) for release in releases]
    clusters: list[list[int]] = []
    for index in sorted(range(len(releases)), key=lambda index: not releases[index].is_complete):
        outcome = releases[index].outcome
        for cluster in clusters:
            # Two subsets of the rows are likely to be the same one only if the same outcome is missing from both.
            is_comparable = cluster is clusters[0] or (outcome and outcome == releases[cluster[0]].outcome)
            if not is_comparable:
                continue
            pooled = _pool_cells(releases[member] for member in cluster)
            if _has_same_size(releases[index], pooled, levels) and _has_same_cells(releases[index], pooled):
                cluster.append(index)
                break
        else:
            clusters.append([index])
    return [
        CombinedCounts(sorted(cluster), _fit_cells([releases[index] for index in cluster], levels))
        for cluster in clusters
    ]


def _list_cells(columns: Sequence[str], levels: Levels) -> list[Cell]:
    """Return the cells of a table in C order."""
    conditions = ([(column, level) for level in levels[column]] for column in columns)
    return list(map(frozenset, itertools.product(*conditions)))


def _list_partitions(table: tuple[str, ...], levels: Levels) -> Iterator[tuple[str, Cell, list[Cell]]]:
    """Yield each cell of the margins of `table`, with the column that divides it and its parts."""
    for column in table[-2:]:
        for parent in _list_cells([name for name in table if name != column], levels):
            yield column, parent, [parent | {(column, level)} for level in levels[column]]


def _add_measurements(measurements: Iterable[Measurement]) -> Measurement:
    return Measurement(*map(math.fsum, zip(*measurements, strict=True)))


def _find_null_columns(release: ReleaseCounts, declared_levels: Levels) -> Iterator[str]:
    """Yield the columns in which `release` finds missing values: as cells, or as parts short of their total."""
    cells = release.cells
    yield from (column for cell in cells for column, level in cell if level is None)
    for table in filter(None, release.tables):
        remainders = [
            (cells[parent], _add_measurements(cells[part] for part in parts))
            for column, parent, parts in _list_partitions(table, declared_levels)
            if column == table[-1] and all(cell in cells for cell in (parent, *parts))
        ]
        if remainders:
            totals, parts_total = map(_add_measurements, zip(*remainders, strict=True))
            if totals.value - parts_total.value > compute_detection_limit(
                totals.variance + parts_total.variance
            ):
                yield table[-1]


def _list_tables(tables: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Return `tables` and their margins, each once, from the smallest."""
    tables_by_columns: dict[frozenset[str], tuple[str, ...]] = {frozenset(): ()}
    pending = list(tables)
    for table in pending:
        if tables_by_columns.setdefault(frozenset(table), table) is table:
            pending += [tuple(name for name in table if name != column) for column in table[-2:]]
    return sorted(tables_by_columns.values(), key=len)


def _derive_margins(release: ReleaseCounts, levels: Levels) -> ReleaseCounts:
    """Add each cell that `release` does not state but whose parts it has."""
    cells = dict(release.cells)
    for table in reversed(_list_tables(release.tables)):
        for _, parent, parts in _list_partitions(table, levels):
            if parent not in cells and all(part in cells for part in parts):
                cells[parent] = _add_measurements(cells[part] for part in parts)
    return release._replace(cells=cells)


def _pool_cells(releases: Iterable[ReleaseCounts]) -> dict[Cell, Measurement]:
    """Return the inverse-variance mean of each cell."""
    sums: dict[Cell, tuple[float, float]] = {}
    for release in releases:
        for cell, (value, variance) in release.cells.items():
            weight = 1 / max(variance, _MIN_VARIANCE)
            weighted_sum, total_weight = sums.get(cell, (0.0, 0.0))
            sums[cell] = weighted_sum + weight * value, total_weight + weight
    return {
        cell: Measurement(weighted_sum / weight, 1 / weight) for cell, (weighted_sum, weight) in sums.items()
    }


def _has_same_size(release: ReleaseCounts, pooled: Mapping[Cell, Measurement], levels: Levels) -> bool:
    """Compare the totals or, if either is unknown, the sums of the groups that both have."""
    for table in _list_tables(release.tables):
        shared = [cell for cell in _list_cells(table, levels) if cell in release.cells and cell in pooled]
        if shared:
            own, other = (
                _add_measurements(cells[cell] for cell in shared) for cells in (release.cells, pooled)
            )
            limit = compute_detection_limit(
                own.variance + other.variance, stddevs=MAX_SIZE_DIFFERENCE_STDDEVS
            )
            return abs(own.value - other.value) <= limit
    return False


def _has_same_cells(release: ReleaseCounts, pooled: Mapping[Cell, Measurement]) -> bool:
    """Return whether each cell of `release` that is also in `pooled` agrees with it within the noise."""
    pairs = [(own, pooled[cell]) for cell, own in release.cells.items() if cell in pooled]
    # Laplace noise exceeds z standard deviations with probability exp(−√2·z).
    stddevs = math.log(max(len(pairs), 1) / CELL_MISMATCH_PROBABILITY) / math.sqrt(2)
    return all(
        abs(own.value - other.value)
        <= compute_detection_limit(own.variance + other.variance, stddevs=stddevs) + 1
        for own, other in pairs
    )


def _fit_cells(releases: Sequence[ReleaseCounts], levels: Levels) -> dict[Cell, Estimate]:
    pooled = _pool_cells(releases)
    _, *tables = _list_tables(table for release in releases for table in release.tables)
    counts: dict[Cell, float] = {}
    if TOTAL in pooled:
        counts[TOTAL] = max(round(pooled[TOTAL].value), 0)
    outcomes = {release.outcome for release in releases}
    for table in tables:
        for outer in _list_cells(table[:-2], levels):
            counts |= _fit_table(table[-2:], outer, levels, pooled, counts, is_scaled=table[-1] in outcomes)
    complete = _pool_cells(release for release in releases if release.is_complete)
    return {
        cell: _build_estimate(count, pooled[cell], complete.get(cell, pooled[cell]))
        for cell, count in counts.items()
        if cell in pooled
    }


def _fit_table(
    columns: tuple[str, ...],
    outer: Cell,
    levels: Levels,
    pooled: Mapping[Cell, Measurement],
    fitted: Mapping[Cell, float],
    *,
    is_scaled: bool,
) -> dict[Cell, float]:
    """Fit the table of one or two `columns` within the cell `outer` to those of its margins that are `fitted`."""
    cells = [outer | cell for cell in _list_cells(columns, levels)]
    if not any(cell in pooled for cell in cells):
        return {}
    measurements = [pooled.get(cell, (0.0, _UNMEASURED_VARIANCE)) for cell in cells]
    values, variances = np.array(measurements).T.reshape(2, -1, len(levels[columns[-1]]))
    if is_scaled:
        variances = np.where(variances < _UNMEASURED_VARIANCE, np.maximum(values, 1), variances)
    row_totals, column_totals = (
        np.array([fitted.get(outer | cell, np.nan) for cell in _list_cells(margin, levels)])
        for margin in (columns[:-1], columns[-1:])
    )
    if np.isnan(row_totals).any():
        counts = np.maximum(np.rint(values), 0)
    elif np.isnan(column_totals).any() or row_totals.sum() != column_totals.sum():
        counts = round_rows(fit_to_totals(values, row_totals, variances))
    else:
        counts = fit_to_margins(values, variances, row_totals, column_totals)
    return dict(zip(cells, counts.ravel().tolist(), strict=True))


def _build_estimate(count: float, pooled: Measurement, complete: Measurement) -> Estimate:
    margin, complete_margin = (
        NORMAL_CRITICAL_VALUE * math.sqrt(each.variance) for each in (pooled, complete)
    )
    low = max(round(pooled.value - margin), 0)
    high = round(max(max(pooled.value, 0) + margin, complete.value + complete_margin))
    value = round(count)
    return Estimate(value, min(low, value), max(high, value), margin > max(value / 2, 0.6))
