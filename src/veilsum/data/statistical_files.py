"""Reads SAS, Stata and SPSS files through pyreadstat, with their value labels and missing-value codes.

Whether a code is read as its label depends only on the file's metadata and the declaration, never on the rows.
"""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pyreadstat

from veilsum.config.schema import DataSource, ReadOptions, SourceColumn
from veilsum.config.validation import format_toml_value
from veilsum.data import files
from veilsum.data.conversion import DEFAULT_MISSING_CODES, NUMBER_PATTERN
from veilsum.data.headers import find_column_indices
from veilsum.data.load_errors import format_column_location, require_extra
from veilsum.data.normalization import FALSE_WORDS, TRUE_WORDS
from veilsum.errors import DataError, mark_private
from veilsum.sql.expressions import ValueType, normalize_name, normalize_text

LEADING_VARIABLE_COUNT = 3  # read even if undeclared, because they identify rows that are not records
XPORT_RECORD_BYTES = 80
XPORT_MEMBER_HEADER = b"HEADER RECORD*******MEMB"
# The format's name and pyreadstat's function, by suffix.
_READERS = {
    ".dta": ("Stata", "read_dta"),
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".xpt": ("SAS transport", "read_xport"),
    ".sas7bdat": ("SAS", "read_sas7bdat"),
    ".sas7bcat": ("SAS catalog", "read_sas7bcat"),
}
_STATA_DATE_FORMAT = re.compile(r"%-?t?d")
_STATA_DATETIME_FORMAT = re.compile(r"%-?t[cC]")
_DATE_FORMAT = re.compile(r"^%-?(t?d|t[cC])|DAT[EX]|YYMMDD|MMDDYY|DDMMYY|8601D|YMDHMS|MDYAMPM")

type ValueLabels = Mapping[float | str, str]


class StatisticalTable(NamedTuple):
    """The cells of a file. A missing value of any kind is None."""

    variables: dict[str, list[object]]  # the leading and the declared variables, in file order
    columns: list[list[object]]  # one per declared column
    row_count: int


def read_column_types(path: Path, options: ReadOptions) -> dict[str, ValueType]:
    """Return the type of each variable of `path`, from its metadata. A variable with value labels is text."""
    _, metadata = _read_file(path, options, metadataonly=True)
    labels = _read_value_labels(path, options, metadata)
    value_types: dict[str, ValueType] = {}
    for name in metadata.column_names:
        if _DATE_FORMAT.search(metadata.original_variable_types[name] or ""):
            value_types[name] = "date"
        elif name in labels or metadata.readstat_variable_types[name] == "string":
            value_types[name] = "text"
        else:
            value_types[name] = "number"
    return value_types


def read_table(path: Path, source: DataSource) -> StatisticalTable:
    """Read the leading variables of `path` and the columns of `source`."""
    _, metadata = _read_file(path, source.read, metadataonly=True)
    headers = metadata.column_names
    names = [headers[index] for index in find_column_indices(str(path), source.columns, headers)]
    # pyreadstat recognizes only a few of Stata's display formats for dates.
    display_formats = set(filter(None, metadata.original_variable_types.values()))
    cells_by_name, metadata = _read_file(
        path,
        source.read,
        usecols=list(dict.fromkeys([*headers[:LEADING_VARIABLE_COUNT], *names])),
        extra_date_formats=list(filter(_STATA_DATE_FORMAT.match, display_formats)),
        extra_datetime_formats=list(filter(_STATA_DATETIME_FORMAT.match, display_formats)),
    )
    labels = _read_value_labels(path, source.read, metadata)
    columns = []
    for name, column in zip(names, source.columns, strict=True):
        cells = list(cells_by_name[name])
        if metadata.readstat_variable_types[name] == "float":  # so that its 0.1 equals the study's 0.1
            cells = [np.float32(cell) if isinstance(cell, float) else cell for cell in cells]
        if replacements := _select_labels(path, labels.get(name, {}), column, source.read):
            cells = [replacements.get(cell, cell) for cell in cells]
        _reject_unformatted_dates(path, column, cells)
        columns.append(cells)
    cells_by_name |= zip(names, columns, strict=True)
    variables = {name: cells_by_name[name] for name in headers if name in cells_by_name}
    return StatisticalTable(variables, columns, max(map(len, variables.values()), default=0))


def _read_file(path: Path, options: ReadOptions, **arguments: Any) -> tuple[dict[str, Any], Any]:
    """Call pyreadstat's reader for `path` with `arguments`, and return the cells by name and the metadata."""
    suffix = files.get_suffix(path)
    format_name, function_name = _READERS[suffix]
    require_extra(f"{path} is in {format_name} format, which", "pyreadstat", "readstat")
    content: Path | io.BytesIO = path
    if suffix == ".xpt":
        content = io.BytesIO(_read_transport_file(path))
    elif files.is_compressed(path):
        content = io.BytesIO(files.read_bytes(path))
    encoding = None if options.encoding == ReadOptions().encoding else options.encoding
    try:
        read = getattr(pyreadstat, function_name)
        cells_by_name, metadata = read(content, encoding=encoding, output_format="dict", **arguments)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError) as error:
        raise DataError(
            f"{path} cannot be read in {format_name} format ({mark_private(str(error))}). If the cause is its "
            'text encoding, set encoding under [read], such as "cp1252". Otherwise export it again.'
        ) from None
    return cells_by_name, metadata


def _read_transport_file(path: Path) -> bytes:
    """Return the content of `path`. The format stores no row count, so pyreadstat cannot detect these errors."""
    content = files.read_bytes(path)
    if len(content) % XPORT_RECORD_BYTES:
        raise DataError(
            f"{path} is not a complete SAS transport file: its size is not a multiple of {XPORT_RECORD_BYTES} "
            "bytes. Copy or export it again."
        )
    if (member_count := content.count(XPORT_MEMBER_HEADER)) > 1:
        raise DataError(f"{path} contains {member_count} SAS data sets. Export one data set per file.")
    return content


def _read_value_labels(path: Path, options: ReadOptions, metadata: Any) -> dict[str, ValueLabels]:
    """Return the value labels by variable name. SAS stores them in a catalog in the directory of `path`."""
    if files.get_suffix(path) != ".sas7bdat":
        return dict(metadata.variable_value_labels)
    catalog_paths = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    catalog_path = next(filter(files.is_file, catalog_paths), None)
    if catalog_path is None:
        return {}
    labels_by_format = _read_file(catalog_path, options)[1].value_labels
    return {
        name: labels_by_format[format_name]
        for name, format_name in metadata.variable_to_label.items()
        if format_name in labels_by_format
    }


def _select_labels(
    path: Path, labels: ValueLabels, column: SourceColumn, options: ReadOptions
) -> dict[object, str]:
    """Return those `labels` that replace their codes in `column`."""
    if column.is_unit_id or not labels:
        return {}
    keys = [*column.values, *dict(column.recode), *column.missing, *options.missing]
    if column.kind == "bool":
        keys += [*TRUE_WORDS, *FALSE_WORDS]
    declared = {_normalize_code(key) for key in keys}
    missing = {_normalize_code(code) for code in (*DEFAULT_MISSING_CODES, *column.missing, *options.missing)}
    pairs = {code: (_normalize_code(code), _normalize_code(label)) for code, label in labels.items()}
    uses_labels = _get_declared_label_use(path, column, options)
    if uses_labels is None and any(
        isinstance(label, float) and label != code for code, label in pairs.values()
    ):
        # As from Stata's `encode`: the code 1 with the label "2019". A text label is evidence only if declared.
        evidence = [
            (code, label)
            for code, label in pairs.values()
            if code != label and (isinstance(label, float) or label in declared - missing)
        ]
        uses_labels = _infer_label_use(path, column, evidence, declared)

    def is_label_used(code: float | str, label: float | str) -> bool:
        if label == "":
            return False
        if isinstance(label, float):
            return bool(uses_labels)
        if uses_labels is not None:
            return label in missing or (uses_labels and code not in missing)
        return label in declared or (code not in declared and (column.kind == "text" or label in missing))

    return {code: labels[code] for code, pair in pairs.items() if is_label_used(*pair)}


def _get_declared_label_use(path: Path, column: SourceColumn, options: ReadOptions) -> bool | None:
    """Return True if `use_labels` lists `column`, False if `use_codes` does, and otherwise None."""
    names = {normalize_name(column.name), normalize_name(column.source)}
    uses_labels = not names.isdisjoint(map(normalize_name, options.use_labels))
    uses_codes = not names.isdisjoint(map(normalize_name, options.use_codes))
    if uses_labels and uses_codes:
        raise DataError(
            f"{format_column_location(str(path), column)}: both use_labels and use_codes under [read] list it. "
            "Remove it from one of them."
        )
    return uses_labels if uses_labels or uses_codes else None


def _infer_label_use(
    path: Path, column: SourceColumn, pairs: list[tuple[float | str, float | str]], declared: set[float | str]
) -> bool:
    """Return whether `column` declares the labels of the (code, label) `pairs`. Raise `DataError` if ambiguous."""
    if column.kind == "text" and not (column.values or column.recode):
        return True
    bounds = None if column.values else column.bounds

    def is_declared(value: float | str) -> bool:
        is_in_range = bounds is not None and isinstance(value, float) and bounds[0] <= value <= bounds[1]
        return is_in_range or value in declared

    if bounds is not None or column.values or column.recode or column.kind == "bool":
        matches = {(is_declared(code), is_declared(label)) for code, label in pairs}
        if bounds is None:  # a range clips values, so a partial match with it remains ambiguous
            matches.discard((True, True))
        matches.discard((False, False))
        if matches in ({(True, False)}, {(False, True)}):
            return (False, True) in matches
    names = format_toml_value([column.name])
    raise DataError(
        f"{format_column_location(str(path), column)}: its value labels are numbers, and its declaration does not "
        f"determine whether to read the labels or the codes. Add use_labels = {names} or use_codes = {names} "
        "under [read]."
    )


def _normalize_code(code: object) -> float | str:
    """Return `code` as a number if it is one, and otherwise as normalized text."""
    text = normalize_text(str(code))
    return float(text) if NUMBER_PATTERN.fullmatch(text) else text


def _reject_unformatted_dates(path: Path, column: SourceColumn, cells: list[object]) -> None:
    """Reject numbers in a date column, whose epoch and unit differ from those of a spreadsheet's serial dates."""
    has_numbers = column.kind == "date" and any(isinstance(cell, int | float | np.floating) for cell in cells)
    if has_numbers and not column.formats:
        raise DataError(
            f"{format_column_location(str(path), column)}: it contains numbers with no date format. If they are "
            'written as 20241231, set format = "%Y%m%d". If they count days or seconds, declare it as a number.'
        )
