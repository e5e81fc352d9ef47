"""Helpers that load a source and inspect the converted values."""

import math

from tests.aggregates.columns import make_column_reference
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.config.schema import UNIT_ID_COLUMN, DataSource, ReadOptions, SourceColumn
from veilsum.data.loader import load_dataset

ID_COLUMN = SourceColumn(UNIT_ID_COLUMN, "text", "id", is_unit_id=True)
UNIT_ID = make_column_reference(UNIT_ID_COLUMN, "text")


def load_rows(path, *columns, frame=None, where=None, **read_options):
    """Load `columns`, and return each row as a tuple of numbers, declared values and None."""
    table = load_dataset(DataSource(path, columns, ReadOptions(**read_options), where), frame)
    categories = [() if column.kind == "number" else column.values for column in columns]
    references = [make_column_reference(column.name, column.kind) for column in columns]
    matrix = table.fetch_matrix(
        [
            Grouping(reference, values) if values else reference
            for reference, values in zip(references, categories, strict=True)
        ]
    )
    return [tuple(map(_decode_element, row, categories, strict=True)) for row in matrix.tolist()]


def count_by_category(table, expression, categories):
    """Return the row count of each of `categories`, followed by that of the null group."""
    return table.compute_sums(GroupedSums((CountBlock(1),), (Grouping(expression, categories),))).tolist()


def build_unit_count(weight):
    """Return an aggregate to which each privacy unit contributes `weight`, if its row count divides `weight`."""
    return GroupedSums((CountBlock(weight),), contribution_bound=RowBound(UNIT_ID, 1))


def _decode_element(number, categories):
    if categories:
        return (*categories, None)[int(number)]
    return None if math.isnan(number) else number
