"""Finds rows of totals by arithmetic alone, in the loaded numbers of a table of any format and size.

`non_records` recognizes a row from its words, and sees only the rows near it. This check needs no label, but it
requires that the totals account for every other row. It can only make the load fail.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from veilsum.config.schema import DataSource
from veilsum.data.batches import get_raw_column_name
from veilsum.data.duckdb import Connection
from veilsum.errors import DataError, mark_private
from veilsum.plan import Float64Array

RELATIVE_TOLERANCE = 1e-6
MIN_EVIDENCE = 1e5  # roughly the odds against a coincidence, if a table has only one total
FIRST_BLOCK_ROWS = 256  # an ordinary column is ruled out within its first block
BLOCK_ROWS = 2**17
_ADVICE = (
    "If such rows are totals, list their first non-blank cells in skip_rows under [read]; if records share those "
    "cells, set skip_if_blank to a header whose cell is blank only in the totals. A data frame, or a Parquet or "
    'JSON file, must be built without them. If they are records, add keep_rows = ["*"].'
)


class _Total(NamedTuple):
    """A value that equals the sum of the `term_count` nonzero values that follow it."""

    offset: int
    value: float
    term_count: int
    resolution: float  # of the terms, such as 1,000 if all are multiples of it


def reject_subtotals(
    connection: Connection, table_name: str, source: DataSource, row_ranges: Mapping[str, range]
) -> None:
    """Raise `DataError` if, in a numeric column, the rows of one file are groups that each have their total.

    `row_ranges` has the rows of `table_name` that came from each file or data frame, by its label.
    """
    columns = {
        get_raw_column_name(index): column
        for index, column in enumerate(source.columns)
        if column.kind == "number" and not column.values
    }
    if "*" in source.read.keep_rows or not columns:
        return
    for (label, rows), step in itertools.product(row_ranges.items(), (-1, 1)):
        fetch_block = functools.partial(_fetch_block, connection, table_name)
        first_blocks = fetch_block(list(columns), rows[::step][:FIRST_BLOCK_ROWS]) if rows else {}
        for name, first_block in first_blocks.items():
            later_blocks = (
                fetch_block([name], rows[::step][start : start + BLOCK_ROWS])[name]
                for start in range(FIRST_BLOCK_ROWS, len(rows), BLOCK_ROWS)
            )
            if total := _find_first_total(_iterate_nonzero(itertools.chain([first_block], later_blocks))):
                row_number = range(1, len(rows) + 1)[::step][total.offset]
                raise DataError(
                    f"{label}, column {columns[name].source!r}: {mark_private(f'{total.value:.15g}')}, in data row "
                    f"{mark_private(str(row_number))}, is the sum of the rows {'above' if step < 0 else 'below'} "
                    f"it. {_ADVICE}"
                )


def _fetch_block(
    connection: Connection, table_name: str, column_names: Sequence[str], rows: range
) -> dict[str, Float64Array]:
    """Return the values at `rows`, in that order, with 0 for a missing value."""
    low, high = sorted((rows[0], rows[-1]))
    selected = ", ".join(f"COALESCE({name}, 0) AS {name}" for name in column_names)
    arrays = connection.execute(
        f"SELECT {selected} FROM {table_name} WHERE rowid BETWEEN {low} AND {high}"
    ).fetchnumpy()
    return {name: np.asarray(values)[:: rows.step] for name, values in arrays.items()}


def _iterate_nonzero(blocks: Iterable[Float64Array]) -> Iterator[tuple[int, float]]:
    """Yield the offset and the value of each nonzero element of the consecutive `blocks`."""
    start = 0
    for block in blocks:
        indices = np.flatnonzero(block)
        yield from zip((start + indices).tolist(), block[indices].tolist(), strict=True)
        start += len(block)


def _find_first_total(items: Iterator[tuple[int, float]]) -> _Total | None:
    """Return the first total, if `items` are totals that are each followed by their terms, after any grand total."""
    with_first, without_first = itertools.tee(items)
    for candidate in (with_first, itertools.islice(without_first, 1, None)):
        totals = _parse_totals(candidate)
        # Values that repeat, such as the visit numbers 3, 2, 1 or one age for each eye, are no evidence.
        distinct_totals = {total.value: total for total in totals if total.term_count > 1}
        if 2 * sum(total.term_count > 1 for total in totals) <= len(totals):
            continue
        log_evidence = sum(
            math.log(total.value / total.resolution * (total.term_count - 1) ** 2)
            for total in distinct_totals.values()
        )
        if log_evidence >= math.log(MIN_EVIDENCE) / min(len(distinct_totals), 2):
            return totals[0]
    return None


def _parse_totals(items: Iterable[tuple[int, float]]) -> list[_Total]:
    """Return the totals among the nonzero `items`, or an empty list unless every other value is a term of one."""
    totals = []
    iterator = iter(items)
    for offset, value in iterator:
        if not 0 < value < math.inf:
            return []
        remainder, term_count, divisor = value, 0, 0
        for _, term in iterator:
            if not 0 < term <= remainder + RELATIVE_TOLERANCE * value or (term_count and term >= value):
                return []
            remainder -= term
            term_count += 1
            divisor = math.gcd(divisor, round(min(term, 1e15) * 1e6))
            if remainder <= RELATIVE_TOLERANCE * min(value, 1e5 * term):
                break
        else:
            return []
        totals.append(_Total(offset, value, term_count, max(divisor / 1e6, RELATIVE_TOLERANCE * value)))
    return totals
