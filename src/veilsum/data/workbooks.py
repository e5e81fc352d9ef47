"""Reads one sheet of a workbook, with its merged ranges and the formulas that have no stored value.

calamine reads the cells. It reports neither formulas nor the merged ranges of OpenDocument files, so those are
read from the workbook's XML.
"""

import io
import re
import string
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

lazy from python_calamine import CalamineError, CalamineWorkbook

from veilsum.config.schema import SourceColumn
from veilsum.data import files
from veilsum.data.headers import count_matching_columns
from veilsum.data.load_errors import require_extra
from veilsum.errors import DataError, mark_private, suggest_name
from veilsum.sql.expressions import normalize_name

_FORMULA_TAG = re.compile(rb"[<:]f[\s>/]")
_XLS_1904_RECORD = bytes.fromhex("2200 0200 0100 0e00 0200")  # a set Date1904, then CalcPrecision's header
_XML_1904_ATTRIBUTE = re.compile(rb"""date1904=["'](?:1|true)|null-date [^>]*date-value=["']1904-""")
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


class UnevaluatedFormula(str):
    """The content of a cell whose formula has no stored value."""

    __slots__ = ()


class MergedRange(NamedTuple):
    """The row and column indices of a merged cell."""

    rows: range
    columns: range

    def format_reference(self) -> str:
        """Return the range in A1 notation, such as B2:B4."""
        first_cell = f"{_format_column_letters(self.columns.start)}{self.rows.start + 1}"
        return f"{first_cell}:{_format_column_letters(self.columns[-1])}{self.rows.stop}"


@dataclass
class Sheet:
    """A rectangular grid of cells that starts at A1. A merged cell's value is in the first cell of its range."""

    rows: list[list[Any]]
    merged_ranges: list[MergedRange] = field(default_factory=list)
    uses_1904_dates: bool = False  # whether the workbook counts serial dates from 1904-01-01

    def fill_merged_rows(self) -> None:
        """Copy each merged value to the other rows of its range.

        A row with no value of its own stays blank, because it is only the continuation of the row above.
        """
        for rows, columns in self.merged_ranges:
            for row in self.rows[rows.start + 1 : rows.stop]:
                if columns.start < len(row) and (len(row) == 1 or not is_blank_row(row)):
                    row[columns.start] = self.rows[rows.start][columns.start]

    def clear_merged_rows(self, start_index: int, id_index: int | None) -> None:
        """Undo `fill_merged_rows` from the row at `start_index`, except in the column at `id_index`."""
        for rows, columns in self.merged_ranges:
            for row in self.rows[max(rows.start + 1, start_index) : rows.stop]:
                if columns.start < len(row) and columns.start != id_index:
                    row[columns.start] = ""

    def fill_merged_columns(self) -> None:
        """Copy each merged value to the other columns of its range. A title then resembles a full row."""
        for rows, columns in self.merged_ranges:
            for row in self.rows[rows.start : rows.stop]:
                for column_index in range(columns.start + 1, min(columns.stop, len(row))):
                    row[column_index] = row[columns.start]

    def find_header_end(self, header_index: int) -> int:
        """Return the index of the first row below the merged cells of the row at `header_index`."""
        stops = (rows.stop for rows, _ in self.merged_ranges if header_index in rows)
        return max(stops, default=header_index + 1)

    def mark_formula(self, row_index: int, column_index: int) -> None:
        """Store an `UnevaluatedFormula` at the given indices, extending the grid if necessary."""
        width = len(self.rows[0]) if self.rows else 0
        self.rows.extend([""] * width for _ in range(len(self.rows), row_index + 1))
        if column_index >= width:
            for row in self.rows:
                row.extend([""] * (column_index + 1 - width))
        self.rows[row_index][column_index] = UnevaluatedFormula("=")


def read_sheet(path: Path, selector: str | int | None, columns: Sequence[SourceColumn] = ()) -> Sheet:
    """Return the sheet with the name or 1-based number `selector`, after `Sheet.fill_merged_rows`.

    If `selector` is None, this is the first sheet, and no other sheet may contain data.
    """
    require_extra(f"{path} is a spreadsheet, which", "python_calamine", "xlsx")
    content = io.BytesIO(files.read_bytes(path))
    try:
        with CalamineWorkbook.from_filelike(content) as workbook:
            name = _find_sheet_name(path, workbook.sheet_names, 1 if selector is None else selector)
            if selector is None:
                _reject_other_data_sheets(path, workbook, columns)
            sheet = _read_named_sheet(workbook, content, name)
    except (
        CalamineError,
        ElementTree.ParseError,
        zipfile.BadZipFile,
        zlib.error,
        KeyError,
        ValueError,
    ) as error:
        raise DataError(
            f"{path} cannot be read as a spreadsheet ({mark_private(str(error))}). Save it again as xlsx."
        ) from None
    sheet.fill_merged_rows()
    return sheet


def is_blank_row(row: Sequence[object]) -> bool:
    return not any(str(cell).strip() for cell in row)


def _format_column_letters(index: int) -> str:
    quotient, remainder = divmod(index, 26)
    return (_format_column_letters(quotient - 1) if quotient else "") + string.ascii_uppercase[remainder]


def _find_sheet_name(path: Path, names: list[str], selector: str | int) -> str:
    for number, name in enumerate(names, 1):
        if selector == number or (
            isinstance(selector, str) and normalize_name(selector) == normalize_name(name)
        ):
            return name
    raise DataError(
        f"{path} has no sheet {selector!r}. Under [read], give its name or its number from 1. "
        + suggest_name(str(selector), names)
    )


def _reject_other_data_sheets(
    path: Path, workbook: CalamineWorkbook, columns: Sequence[SourceColumn]
) -> None:
    """Raise `DataError` unless each sheet after the first is empty, or is text with one cell per row."""
    first_name, *other_names = workbook.sheet_names
    for name in other_names:
        for row in workbook.get_sheet_by_name(name, load_merged_cells=False).to_python():
            cells = [cell for cell in row if str(cell).strip()]
            texts = [cell for cell in cells if isinstance(cell, str)]
            if len(cells) > 1 or len(texts) < len(cells) or count_matching_columns(columns, texts):
                raise DataError(
                    f"{path} has data on another sheet, {mark_private(repr(name))}, than its first, "
                    f"{mark_private(repr(first_name))}. Only one sheet is read: set sheet under [read] to its "
                    "name, or pass --sheet."
                )


def _read_named_sheet(workbook: CalamineWorkbook, content: io.BytesIO, name: str) -> Sheet:
    is_zip = content.getvalue().startswith(files.ZIP_MAGIC)  # otherwise it is a binary .xls file
    archive = zipfile.ZipFile(content) if is_zip else None
    is_ods = archive is not None and "content.xml" in archive.namelist()
    cells = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
    sheet = Sheet(cells.to_python(skip_empty_area=False), uses_1904_dates=_uses_1904_dates(content, archive))
    if archive is not None and is_ods:
        _apply_ods_attributes(sheet, archive, name)
        return sheet
    sheet.merged_ranges = [
        MergedRange(range(top, bottom + 1), range(left, right + 1))
        for (top, left), (bottom, right) in cells.merged_cell_ranges
    ]
    if archive is not None:
        for row_index, column_index in _find_unevaluated_formulas(archive, name):
            sheet.mark_formula(row_index, column_index)
    return sheet


def _uses_1904_dates(content: io.BytesIO, archive: zipfile.ZipFile | None) -> bool:
    """Return the workbook's date system. calamine applies it only to cells that are formatted as dates."""
    if archive is None:
        return _XLS_1904_RECORD in content.getvalue()
    member = "content.xml" if "content.xml" in archive.namelist() else "xl/workbook.xml"
    return bool(_XML_1904_ATTRIBUTE.search(archive.read(member)))


def _find_unevaluated_formulas(archive: zipfile.ZipFile, name: str) -> list[tuple[int, int]]:
    """Return the row and column index of each formula with no stored value in the xlsx sheet `name`."""
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    content = archive.read(_find_sheet_member(archive, workbook, name))
    if not _FORMULA_TAG.search(content):
        return []
    # Some writers store 0 for every formula, and request a calculation when the workbook is opened.
    is_uncalculated = any(
        element.get("fullCalcOnLoad") in ("1", "true") for element in workbook.iterfind("{*}calcPr")
    )
    unevaluated, zeros, evaluated_columns = [], [], set()
    for row_index, column_index, cell in _iterate_xlsx_formulas(content):
        value = cell.findtext("{*}v")
        if value == "0" and is_uncalculated and cell.get("t", "n") == "n":
            zeros.append((row_index, column_index))
        elif value or (value == "" and cell.get("t") == "str") or cell.find("{*}is") is not None:
            evaluated_columns.add(column_index)
        else:
            unevaluated.append((row_index, column_index))
    return unevaluated + [indices for indices in zeros if indices[1] not in evaluated_columns]


def _find_sheet_member(archive: zipfile.ZipFile, workbook: ElementTree.Element, name: str) -> str:
    """Return the name of the member of `archive` that stores the xlsx sheet `name`."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    target = {
        element.get("name"): targets[value]
        for element in workbook.iterfind("{*}sheets/{*}sheet")
        for key, value in element.items()
        if key.endswith("}id")
    }[name]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _iterate_xlsx_formulas(content: bytes) -> Iterator[tuple[int, int, ElementTree.Element]]:
    """Yield the row index, column index and element of each formula cell. The attribute `r` is optional."""
    row_number = 0
    for _, row in ElementTree.iterparse(io.BytesIO(content)):
        if row.tag.rpartition("}")[2] != "row":
            continue
        row_number = int(row.get("r", row_number + 1))
        column_number = 0
        for cell in row:
            letters = reversed(cell.get("r", "").rstrip("0123456789"))
            stated_number = sum(26**power * (int(letter, 36) - 9) for power, letter in enumerate(letters))
            column_number = stated_number or column_number + 1
            if cell.find("{*}f") is not None:
                yield row_number - 1, column_number - 1, cell
        row.clear()


def _apply_ods_attributes(sheet: Sheet, archive: zipfile.ZipFile, name: str) -> None:
    """Add the merged ranges and unevaluated formulas of the OpenDocument table `name` to `sheet`."""

    def get_range(element: ElementTree.Element, start: int, attribute: str) -> range:
        return range(start, start + int(element.get(f"{_ODS_TABLE}number-{attribute}", 1)))

    tables = ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS_TABLE}table")
    table = {element.get(f"{_ODS_TABLE}name"): element for element in tables}[name]
    rows = range(0)
    for row in table.iter(f"{_ODS_TABLE}table-row"):
        rows = get_range(row, rows.stop, "rows-repeated")
        columns = range(0)
        for cell in row:
            columns = get_range(cell, columns.stop, "columns-repeated")
            merged = MergedRange(
                get_range(cell, rows.start, "rows-spanned"), get_range(cell, columns.start, "columns-spanned")
            )
            if len(merged.rows) > 1 or len(merged.columns) > 1:
                sheet.merged_ranges.append(merged)
            if cell.get(f"{_ODS_TABLE}formula") and cell.get(_ODS_VALUE_TYPE) is None and len(cell) == 0:
                sheet.mark_formula(rows.start, columns.start)
