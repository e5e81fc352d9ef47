"""Read a file with one row for each device, using the loader of a study's table."""

import re
import shlex
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.config.schema import DataSource, ReadOptions, SourceColumn
from veilsum.data.header_inference import infer_schema
from veilsum.data.loader import load_dataset
from veilsum.errors import DataError
from veilsum.plan import Float64Array
from veilsum.sql.expressions import Expr, normalize_text
from veilsum.survey.domains import AnswerValue, canonicalize_answer


def _format_row_option(match: re.Match[str]) -> str:
    """Return the command-line arguments for a matched `[read]` key and its TOML value."""
    option = "--" + match[1].replace("_", "-")
    value = tomllib.loads(f"value = {match[2]}")["value"]
    if value is True:
        return f"use {option}"
    items = value if isinstance(value, list) else [value]
    return "use " + " ".join(f"{option} {shlex.quote(str(item))}" for item in items)


# The loader's errors refer to study-file settings. These substitutions refer to command-line options instead.
_OPTION_HINTS: dict[str, str | Callable[[re.Match[str]], str]] = {
    (
        r"(?:add|set) (skip_footer|skip_after_header|skip_rows|keep_rows|row_names|trailing_delimiters) = "
        r'(\d+|true|\[(?:"(?:[^"\\]|\\.)*"(?:, )?)*\])(?: under \[read\])?'
    ): _format_row_option,
    r"set skip_footer or skip_rows under \[read\]": "use --skip-footer or --skip-rows",
    r"set skip_footer under \[read\]": "use --skip-footer",
    r"set header or delimiter under \[read\]": "use --header or --delimiter",
    r"Set delimiter under \[read\]": "Use --delimiter",
    r"header under \[read\]": "--header",
    r"set skip to pass": "set --skip to pass",
    r"set `source` of .*? to a unique header": "set --column to a unique header",
    r"Set \[read\] quoting = true": "Use --quoting",
    r"(?<=or )quoting = false": "--no-quoting",
    r"set quoting = false under \[read\]": "use --no-quoting",
    r"(?:[Ss]et|confirm with) (encoding|decimal|skip|sheet)(?: =)?( \S+)? under \[read\]": r"use --\1\2",
    r"(?<=\. )use --": "Use --",
    r"Under \[read\], give": "With --sheet, give",
    r"Set `source` of .*? to its header\.": "Name it with --column.",
    r'set decimal = ("."), thousands = (".") for the column .*?\'\.': r"use --decimal \1 --thousands \2.",
    r'set decimal = (".") for the column .*?\'\.': r"use --decimal \1.",
    r" If it means that the value is missing, .*": "",
    r" (?:Choose its value with|If .*?, set (?:prefix|suffix) =) .*": "",
    r"Check `data`, which.*": "Check its path.",
    r"is empty, so it has no .*": "is empty.",
    r"its first line looks like data.*": "its header cannot be told from its rows. Name it with --column.",
}


def read_answers(
    path: Path, column_names: Sequence[str], read_options: ReadOptions, values: Sequence[AnswerValue] | None
) -> Float64Array | list[str | None]:
    """Return the answers in `column_names`, or in all columns if it is empty.

    They are text if the survey has `values`, and otherwise a matrix of numbers.
    """
    try:
        headers = column_names or infer_schema(path, read_options).headers
        if values is None:
            return _read_numeric_answers(path, headers, read_options)
        if len(headers) != 1:
            raise DataError(f"A survey with values reads one column of {path}. Name it with --column.")
        if not column_names and canonicalize_answer(headers[0]) in map(canonicalize_answer, values):
            raise DataError(f"{path} starts with an answer, not a header. Add one, or name it with --column.")
        return _read_categorical_answers(path, headers[0], read_options, values)
    except DataError as error:
        message = str(error)
        for pattern, replacement in _OPTION_HINTS.items():
            message = re.sub(pattern, replacement, message)
        raise DataError(message) from None


def _read_numeric_answers(path: Path, headers: Sequence[str], read_options: ReadOptions) -> Float64Array:
    source_columns = tuple(
        SourceColumn(header, "number", header, decimal=read_options.decimal)
        for header in dict.fromkeys(headers)
    )
    dataset = load_dataset(DataSource(path, source_columns, read_options))
    return dataset.fetch_matrix([Expr("column", "number", value=header) for header in headers])


def _read_categorical_answers(
    path: Path, header: str, read_options: ReadOptions, values: Sequence[AnswerValue]
) -> list[str | None]:
    """A dataset returns text only as indices into a list, so this first lists the keys that occur."""
    declared_by_key = {normalize_text(value): value for value in values if isinstance(value, str)}
    source_column = SourceColumn(header, "text", header, values=tuple(declared_by_key.values()))
    dataset = load_dataset(DataSource(path, (source_column,), read_options))
    column = Expr("column", "text", value=header)
    keys, _ = dataset.count_units_by_key(PartitionSelection(column, 0, 0, max_contribution=1))
    answer_by_index = [*(declared_by_key.get(str(key), str(key)) for key in keys), None]
    key_indices = dataset.fetch_matrix([Grouping(column, tuple(keys) or ("",))])[:, 0]
    return [answer_by_index[index] for index in np.minimum(key_indices, len(keys)).astype(int).tolist()]
