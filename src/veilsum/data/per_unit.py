"""Applies the value of a `per_unit` column to all rows of its privacy unit.

A row is filled only from rows with the same id, so adding or removing one unit changes no other unit's rows.
"""

from veilsum.config.schema import DataSource
from veilsum.data.batches import get_raw_column_name
from veilsum.data.duckdb import Connection
from veilsum.data.load_errors import format_column_location
from veilsum.errors import DataError, mark_private


def list_per_unit_indices(source: DataSource) -> list[int]:
    return [index for index, column in enumerate(source.columns) if column.per_unit and not column.is_unit_id]


def reject_per_unit_columns(source: DataSource) -> None:
    """Raise `DataError` if `source`, a table in a database, has a `per_unit` column."""
    for index in list_per_unit_indices(source):
        raise DataError(
            f"The column {source.columns[index].name!r} has per_unit = true, which a database table does not "
            "support. Set data to a view that repeats the value in each of a person's rows, and remove per_unit."
        )


def fill_per_unit_columns(connection: Connection, table_name: str, label: str, source: DataSource) -> None:
    """Update the converted rows in `table_name`. `label` names the data in messages."""
    id_name = next(
        (get_raw_column_name(index) for index, column in enumerate(source.columns) if column.is_unit_id), None
    )
    for index in list_per_unit_indices(source):
        column = source.columns[index]
        name = get_raw_column_name(index)
        location = format_column_location(label, column)
        if id_name is not None:
            units = (
                f"SELECT {id_name} AS unit_id, MIN({name}) AS low, MAX({name}) AS high FROM {table_name} "
                f"WHERE {id_name} IS NOT NULL GROUP BY 1"
            )
            conflicts = f"SELECT CAST(COLUMNS(*) AS TEXT) FROM ({units}) WHERE low <> high ORDER BY 1 LIMIT 1"
            for unit_id, low, high in connection.execute(conflicts).fetchall():
                raise DataError(
                    f"{location}: per_unit = true, but the person {mark_private(f'{unit_id!r:.60}')} has the "
                    f"values {mark_private(f'{low!r:.60} and {high!r:.60}')}. If they mean the same, add recode; "
                    "if one means missing, add it to missing; if the value can change, remove per_unit."
                )
            connection.execute(
                f"UPDATE {table_name} SET {name} = low FROM ({units}) WHERE {id_name} = unit_id AND {name} IS NULL"
            )
            if column.nullable:
                continue
        if connection.execute(f"SELECT 1 FROM {table_name} WHERE {name} IS NULL LIMIT 1").fetchall():
            raise DataError(
                f"{location}: nullable = false, but a person has no value in any row. Remove nullable = false."
                if id_name
                else f"{location}: per_unit = true and a value is missing, but no column identifies the person. "
                "Name that column: unit in a study file, or --id (id_column in Python) for a prediction."
            )
