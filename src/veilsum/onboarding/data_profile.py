"""Exact statistics of a table, for its owner. They are not private.

Raw cells are counted from the files, because loading stops at the first invalid one. Everything else is computed by the
aggregates that releases use, so it works on every engine and at any size.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress

import msgspec
import numpy as np

from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.contribution_bounds import MAX_UNIT_CONTRIBUTION, RowBound, SumBound
from veilsum.aggregates.grouped import GroupedSums, SumBlock
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.privacy_units import ContributionHistogram, DistinctUnitCount, PartitionSelection
from veilsum.config.schema import DataSource, PrivacyUnit, SourceColumn
from veilsum.data import duckdb, files, loader, local_tables, normalization
from veilsum.data.batches import SourceBatch, get_raw_column_name
from veilsum.data.conversion import CellConverter
from veilsum.data.dataset import Table
from veilsum.data.duckdb import DUCKDB_DIALECT
from veilsum.data.header_inference import infer_schema
from veilsum.data.load_errors import translate_scan_errors
from veilsum.errors import DataError
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node, SelectBuilder
from veilsum.sql.expressions import Bounds, Column, Expr, Scalar, normalize_text

MAX_VALUES_PER_BATCH = 100  # The number of most common texts that one batch reports.

type CellFilter = Callable[[SourceColumn, Node, str, SelectBuilder], Node | None]
"""Given a column, its raw cell, that cell's SQL type and a builder, returns which cells to count, or None for none."""


class ValueCounts(msgspec.Struct):
    """The number of matching cells, the counts of their most common texts, and the location of one of them."""

    count: int = 0
    counts_by_text: Counter[str] = msgspec.field(default_factory=Counter)
    location: str = ""


# Raw cells


def list_headers(source: DataSource) -> list[str]:
    """Return the headers of the table, declared or not. The list is empty if `veilsum init` would find none."""
    if source.url:
        return loader.list_remote_headers(source.url)
    if source.path:
        with suppress(DataError):
            return list(infer_schema(source.path, source.read).headers)
    return []


def count_invalid_cells(source: DataSource) -> dict[SourceColumn, ValueCounts]:
    """Count the cells that cannot be converted. The source's filter is ignored, because loading converts every row."""

    def build_is_invalid(
        column: SourceColumn, cell: Node, sql_type: str, builder: SelectBuilder
    ) -> Node | None:
        converter = CellConverter(DUCKDB_DIALECT, column, source.read, sql_type)
        invalid_text = converter.convert_cell(builder, cell).build_invalid_text()
        return None if invalid_text is None else sql.build_is_not_null(invalid_text)

    return _count_cells(source, build_is_invalid)


def find_raw_texts(
    source: DataSource, texts_by_column: Mapping[str, Collection[str]]
) -> dict[str, dict[str, str]]:
    """Return the most common spelling in the files of each normalised text in `texts_by_column`."""
    if not any(texts_by_column.values()):
        return {}

    def build_is_requested(
        column: SourceColumn, cell: Node, _sql_type: str, _builder: SelectBuilder
    ) -> Node | None:
        texts = texts_by_column.get(column.name)
        if not texts:
            return None
        text = sql.build_cast(cell, "TEXT")
        key = normalization.build_normalized_text(text, case_sensitive=column.case_sensitive)
        return sql.build_in(key, texts, column.case_sensitive)

    spellings = {}
    for column, counts in _count_cells(source, build_is_requested).items():
        least_common_first = reversed(counts.counts_by_text.most_common())
        spellings[column.name] = {
            normalize_text(text, column.case_sensitive): text.strip() for text, _ in least_common_first
        }
    return spellings


def _count_cells(source: DataSource, cell_filter: CellFilter) -> dict[SourceColumn, ValueCounts]:
    counts_by_column: dict[SourceColumn, ValueCounts] = {}
    try:
        connection = duckdb.open_connection()
        paths = files.find_files(source.path) if source.path else []
        with closing(local_tables.read_file_batches(connection, paths, source)) as batches:
            for batch in batches:
                with translate_scan_errors(batch, source), batch.register_arrays(connection):
                    for column_index, column in enumerate(source.columns):
                        if rows := _count_batch_cells(connection, batch, column, column_index, cell_filter):
                            _add_counts(
                                counts_by_column.setdefault(column, ValueCounts()), batch, column_index, rows
                            )
    except OSError:  # Loading reports the file that cannot be opened.
        return {}
    return counts_by_column


def _count_batch_cells(
    connection: duckdb.Connection,
    batch: SourceBatch,
    column: SourceColumn,
    column_index: int,
    cell_filter: CellFilter,
) -> list[tuple[str, int, int]]:
    """Return the most common texts that pass `cell_filter`, each with its count and the count of all such cells."""
    builder = SelectBuilder(batch.source)
    raw_name = get_raw_column_name(column_index)
    condition = cell_filter(column, sql.build_column(raw_name), batch.types[column_index], builder)
    if condition is None:
        return []
    text = sql.build_alias(sql.build_cast(sql.build_column(raw_name), "TEXT"), "cell")
    matching_cells = duckdb.format_sql(builder.build_select([text], condition))
    return connection.execute(
        f"SELECT cell, COUNT(*), SUM(COUNT(*)) OVER () FROM ({matching_cells}) "
        f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {MAX_VALUES_PER_BATCH}"
    ).fetchall()


def _add_counts(
    counts: ValueCounts, batch: SourceBatch, column_index: int, rows: list[tuple[str, int, int]]
) -> None:
    most_common_text, _, total_count = rows[0]
    counts.count += total_count
    counts.counts_by_text.update({text: count for text, count, _ in rows})
    if not counts.location:
        counts.location = ", ".join(
            filter(None, [batch.label, batch.locate_cell(column_index, most_common_text)])
        )


# Loaded tables


def find_most_common_values(table: Table, value: Expr, where: Expr, max_values: int) -> dict[Scalar, int]:
    """Return the row counts of the `max_values` most common values, in descending order. Text is normalised."""
    selection = PartitionSelection(value, delta=0.0, max_keys=max_values, max_contribution=1, where=where)
    values, counts = table.count_units_by_key(selection)
    return {values[index]: int(counts[index]) for index in np.argsort(-counts, kind="stable")[:max_values]}


def count_units(table: Table, unit: PrivacyUnit) -> tuple[int, int]:
    """Return the number of privacy units, and the number that have more than `unit.max_rows` rows."""
    histogram = ContributionHistogram(unit.id_expression, "rows", (unit.max_rows,), max_contribution=1)
    count_within, count_over = table.compute_sums(histogram).tolist()
    return count_within + count_over, count_over


def count_matching_units(table: Table, unit: PrivacyUnit, where: Expr) -> int:
    """Return the number of privacy units that have a row that meets `where`."""
    unit_count = DistinctUnitCount(max_contribution=1, privacy_unit_id=unit.id_expression, where=where)
    return int(table.compute_sums(unit_count)[0])


def count_units_over_max_groups(table: Table, unit: PrivacyUnit, column: Column) -> int:
    """Return the number of units in more than `unit.max_groups` groups of `column`.

    Raising the bound by one adds exactly one group membership for each such unit.
    """

    def count_memberships(max_groups: int) -> int:
        if column.labels:
            unit_count = DistinctUnitCount(
                (Grouping.from_column(column),),
                max_contribution=1,
                privacy_unit_id=unit.id_expression,
                max_groups=max_groups,
            )
            return int(table.compute_sums(unit_count).sum())
        selection = PartitionSelection(
            column.value,
            delta=0.0,
            max_keys=0,
            max_contribution=1,
            privacy_unit_id=unit.id_expression,
            max_groups=max_groups,
        )
        _, counts = table.count_units_by_key(selection)
        return int(counts.sum())

    return count_memberships(unit.max_groups + 1) - count_memberships(unit.max_groups)


def count_units_over_max_total(
    table: Table, unit: PrivacyUnit, column: Column, bounds: Bounds, max_total: float
) -> int:
    """Return the number of units whose total of `column`, clipped to `bounds`, exceeds `max_total`."""
    # A power of two keeps integer values exact.
    resolution = float(2.0 ** np.floor(np.log2(1 / _build_sum_block(column, bounds).scale_factor) + 1))
    low, high = bounds
    histogram = ContributionHistogram(
        unit.id_expression,
        "total",
        (max_total,),
        max_contribution=1,
        value=column.value,
        low=low,
        high=high,
        resolution=resolution,
    )
    return int(table.compute_sums(histogram)[1])


def compute_lost_fraction(table: Table, unit: PrivacyUnit, column: Column, bounds: Bounds) -> float | None:
    """Return the fraction of the clipped total of `column` that contribution bounding removes, or None if it is 0.

    The bound is the column's `max_total` if it has one, and otherwise `unit.max_rows`.
    """
    block = _build_sum_block(column, bounds)
    bound: RowBound | SumBound = RowBound(unit.id_expression, unit.max_rows)
    if column.max_total:
        bound = SumBound(
            unit.id_expression, min(round(column.max_total * block.scale_factor), MAX_UNIT_CONTRIBUTION)
        )
    total = int(table.compute_sums(GroupedSums((block,)))[0])
    bounded_total = int(table.compute_sums(GroupedSums((block,), contribution_bound=bound))[0])
    return 1 - bounded_total / total if total else None


def _build_sum_block(column: Column, bounds: Bounds) -> SumBlock:
    return SumBlock(column.value, *bounds, QUANTIZATION_LEVELS / (max(map(abs, bounds)) or 1))
