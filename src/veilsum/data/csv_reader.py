"""Reads CSV, TSV and other delimited text, in the dialect that `csv_dialect` determines.

DuckDB scans a UTF-8 copy of the rows, because it supports few encodings and no mixed line endings. The copy is an
anonymous file, which the operating system frees however the process exits.

Only a quoted cell that spans lines can merge rows. This module finds each such cell while it copies the file.
"""

import csv
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TextIO

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from veilsum.config.schema import DataSource
from veilsum.data import csv_dialect, files
from veilsum.data.batches import MalformedRow, RowLocation, SourceBatch, get_raw_column_name
from veilsum.data.csv_dialect import QUOTED_CONTENT, WHITESPACE, CsvLayout
from veilsum.data.csv_records import CsvChunk, CsvRecordFilter
from veilsum.data.duckdb import get_temp_directory
from veilsum.data.headers import take_head
from veilsum.errors import DataError
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node

CHUNK_CHARACTERS = 2**20
SMALL_FILE_BYTES = 2**18
CELL_NEWLINE = "\r"  # placeholder for a line feed in a quoted cell; `open_text` yields no carriage return
CLOSING_QUOTE = re.compile(f'{QUOTED_CONTENT}"')
SPACES = re.compile(" *")
NEWLINE = ord("\n")
QUOTE = ord('"')

# Thresholds of the ambiguity check; docs/data.md states the rule.
MAX_MERGED_PER_RAGGED_LINE = 2
MERGED_LINE_LIMIT = 10  # per row
CONFIRMED_MERGED_LINE_LIMIT = 100  # per row, if quoting is confirmed
MIN_CONFIRMING_ROWS = 10


def read_csv_batches(path: Path, source: DataSource) -> Iterator[SourceBatch]:
    """Yield the rows of `path` as one batch, which is valid until the generator resumes or closes."""
    with tempfile.TemporaryFile(dir=get_temp_directory()) as copy:
        with files.open_text(path, source.read.encoding) as file:
            head_lines = take_head(files.read_lines(path, file), source.read.skip)
            layout = csv_dialect.find_layout(path, head_lines, source)
            normalizer = _CsvNormalizer(path, file, layout, source.keeps_blank_rows)
            record_filter = CsvRecordFilter(path, source, layout)
            # Write a synthetic header, so that DuckDB treats every row alike.
            copy.write(f"{layout.separator.join('h' * layout.width)}\n".encode())
            copy.writelines(
                record_filter.filter_chunks(normalizer.read_chunks(head_lines[layout.data_start :]))
            )
        copy.flush()
        byte_count = copy.tell()
        if source.read.quoting is None:
            _reject_ambiguous_quoting(path, source, head_lines, layout, normalizer.has_multiline_cell)
        if record_filter.error:
            raise record_filter.error
        yield SourceBatch(
            label=str(path),
            # DuckDB's parallel reader guesses where rows start, and can mistake a line of a cell for a row.
            source=_build_csv_scan(
                copy, layout, source.keeps_blank_rows, parallel=not normalizer.has_multiline_cell
            ),
            types=["VARCHAR"] * len(layout.column_indices),
            find_row=partial(_find_cell_line, copy, layout),
            find_scan_error=partial(_find_ragged_row, copy, layout),
            # Spreadsheets write semicolons where the comma is the decimal mark.
            has_ambiguous_decimal_mark=layout.delimiter == ";" and source.read.decimal is None,
            is_small=byte_count < SMALL_FILE_BYTES,
        )


class _CsvNormalizer:
    """Validates quotes, unpads quoted cells and empties blank rows. Cell contents and line numbers are preserved."""

    def __init__(self, path: Path, file: TextIO, layout: CsvLayout, keeps_blank_rows: bool) -> None:
        self.has_multiline_cell = False
        self._keeps_blank_rows = keeps_blank_rows
        self._path = path
        self._file = file
        self._layout = layout
        self._line_number = layout.data_start  # of the last line before the current chunk
        self._boundaries = "\n \t" if layout.delimiter == WHITESPACE else f"\n{layout.delimiter}"
        self._blank_row = _compile_blank_row(layout, layout.quoting)
        self._is_boundary = _create_byte_table(self._boundaries)
        self._is_blank = _create_byte_table(f" \t\x1a{layout.separator}")
        boundary = re.escape(self._boundaries)
        # DuckDB ignores one space before an opening quote, but not more.
        cell_start = rf'(?:(?<=[{boundary}]")|(?<=[{boundary}] "))'
        one_line_cell = rf'{cell_start}[^"\n]*+(?:""[^"\n]*+)*+"(?=[{boundary}])'
        literal_quote = rf'(?<=[^{boundary} ]")'
        self._unchanged_text = re.compile(rf'[^"]*+(?:"(?:{one_line_cell}|{literal_quote})[^"]*+)*+')

    def read_chunks(self, first_lines: list[str]) -> Iterator[CsvChunk]:
        """Yield `first_lines` and then the rest of the file as UTF-8, in chunks of whole rows."""
        has_fast_path = self._layout.delimiter != WHITESPACE and self._layout.delimiter.isascii()
        chunk = "".join(first_lines) or self._file.readline()
        while chunk:
            text = f"\n{chunk}" if chunk.endswith("\n") else f"\n{chunk}\n"
            # End on an empty line only at the end of the file.
            while self._keeps_blank_rows and text.endswith("\n\n") and (line := self._file.readline()):
                text += line.removesuffix("\n") + "\n"
            if has_fast_path and not self._keeps_blank_rows and (encoded := self._encode_if_normalized(text)):
                yield encoded
            else:
                first_number = self._line_number + 1
                yield CsvChunk(self._normalize_chunk(text).encode(), first_number)
            chunk = self._file.read(CHUNK_CHARACTERS) + self._file.readline()

    def _normalize_chunk(self, text: str) -> str:
        """Return `text` normalized. It starts with an extra line feed, which the result omits."""
        if self._layout.quoting and '"' in text:
            text = "".join(self._scan_quotes(text))
        text = csv_dialect.normalize_delimiter(text, self._layout.delimiter, self._layout.quoting)
        text = self._fill_blank_rows(text) if self._keeps_blank_rows else self._blank_row.sub("\n", text)
        text = text[1:].replace(CELL_NEWLINE, "\n")
        self._line_number += text.count("\n")
        return text

    def _fill_blank_rows(self, text: str) -> str:
        """Return `text` with each blank row as a row of empty cells, except empty lines at the end of the file."""
        empty_row = "\n" + self._layout.separator * (self._layout.width - 1)
        text = self._blank_row.sub(lambda _match: empty_row, text)
        rows = text.rstrip("\n")
        return re.sub(r"\n(?=\n)", lambda _match: empty_row, rows) + text[len(rows) :]

    def _encode_if_normalized(self, text: str) -> CsvChunk | None:
        """Return `_normalize_chunk(text)` as UTF-8 by a vectorized path, or None.

        The result is None unless `text` follows RFC 4180 and has no blank row.
        """
        content = text.encode()
        codes = np.frombuffer(content, np.uint8)
        newlines = np.flatnonzero(codes == NEWLINE)
        line_count = len(newlines) - 1
        is_row_end = np.ones(len(newlines), bool)
        quotes = newlines[:0]
        if self._layout.quoting and '"' in text:
            quotes = np.flatnonzero(codes == QUOTE)
            # Quotes alternate between opening and closing; an escaped quote closes the cell and reopens it.
            neighbors = np.concatenate([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
            if not (self._is_boundary[neighbors] | (neighbors == QUOTE)).all():
                return None
            is_row_end = np.searchsorted(quotes, newlines) % 2 == 0
            if not self.has_multiline_cell and not is_row_end.all():
                return None  # `_scan_quotes` sets `has_multiline_cell`
            line_count = int(np.flatnonzero(is_row_end)[-1])
        row_ends = newlines[is_row_end]
        starts = row_ends[:-1] + 1
        prefixes = np.ndarray(len(content), "<u4", content + bytes(3), strides=(1,))[starts]
        first, second = prefixes.view(np.uint8)[::4], prefixes.view(np.uint8)[1::4]
        last = codes[row_ends[1:] - 1]
        starts_blank = self._is_blank[first] | ((first == QUOTE) & (second == QUOTE))
        if (starts_blank & (self._is_blank[last] | (last == QUOTE))).any():
            return None
        first_number = self._line_number + 1
        self._line_number += line_count
        # If `text` ends inside a quoted cell, `_normalize_chunk` completes its last row.
        end = int(row_ends[-1])
        if end + 1 < len(content):
            last_row = self._normalize_chunk(content[end:].decode()).encode()
            return CsvChunk(content[1 : end + 1] + last_row, first_number)
        is_separator = codes == ord(self._layout.separator)
        separator_count = np.count_nonzero(is_separator)
        if len(quotes) and separator_count != len(starts) * (self._layout.width - 1):
            separator_count -= np.add.reduceat(is_separator, quotes, dtype=np.int32)[::2].sum()
        return CsvChunk(content[1:], first_number, prefixes, float(separator_count / len(starts) + 1))

    def _scan_quotes(self, text: str) -> Iterator[str]:
        """Yield `text` in pieces, with CELL_NEWLINE in quoted cells. Read more lines if `text` ends inside a cell."""
        line_number = self._line_number
        start = 0
        while (quote := _find_match_end(self._unchanged_text, text, start)) < len(text):
            prefix = text[start:quote]
            unpadded = prefix if " " in self._boundaries else prefix.rstrip(" ")
            line_number += prefix.count("\n")
            is_inside_unquoted_cell = not unpadded or unpadded[-1] not in self._boundaries
            if is_inside_unquoted_cell:
                yield prefix + '"'
                start = quote + 1
                continue
            if not (closing := CLOSING_QUOTE.match(text, quote + 1)):
                text = text[quote:] + self._read_to_closing_quote(line_number)
                quote = 0
            end = closing.end() if closing else _find_match_end(CLOSING_QUOTE, text, 1)
            start = end if " " in self._boundaries else _find_match_end(SPACES, text, end)
            if text[start] not in self._boundaries:
                raise csv_dialect.create_quote_error(self._path, line_number)
            cell = text[quote:end]
            if newline_count := cell.count("\n"):
                self.has_multiline_cell = True
                line_number += newline_count
            yield unpadded + cell.replace("\n", CELL_NEWLINE)
        yield text[start:]

    def _read_to_closing_quote(self, line_number: int) -> str:
        """Return the next lines of the file, through the one that closes the cell opened on `line_number`."""
        lines = []
        length = 0
        while length <= files.MAX_LINE_LENGTH and (line := self._file.readline()):
            lines.append(line.removesuffix("\n") + "\n")
            length += len(line)
            if CLOSING_QUOTE.match(line):
                return "".join(lines)
        raise csv_dialect.create_quote_error(self._path, line_number)


def _create_byte_table(characters: str) -> NDArray[np.bool_]:
    """Return, for each byte value, whether it occurs in `characters`."""
    return np.isin(np.arange(256), list(characters.encode()))


def _find_match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _compile_blank_row(layout: CsvLayout, quoting: bool) -> re.Pattern[str]:
    """Return a pattern for a line feed and a following row that holds only spaces and delimiters."""
    # Alone in one column, "" is a missing cell. Followed by a quote, it starts a cell that holds a quote.
    empty = '|""(?!")' if quoting and layout.width > 1 else ""
    return re.compile(rf"\n(?:[ \t\x1a{re.escape(layout.separator)}]{empty})++(?=\n|\Z)")


def _reject_ambiguous_quoting(
    path: Path, source: DataSource, head_lines: list[str], layout: CsvLayout, has_multiline_cell: bool
) -> None:
    """Raise `DataError` if quotes join lines that could be separate rows under `quoting = false`."""
    candidates = []  # the index of the first row and the width, both without quoting
    if has_multiline_cell:
        start = layout.data_start
        if source.read.header is not None and layout.width > 1:  # a title may hold the opening quote
            while (
                start < len(head_lines)
                and len(csv_dialect.split_unquoted(head_lines[start], layout.delimiter)) == 1
            ):
                start += 1
        candidates.append((start, layout.width))
    if layout.data_start > layout.header_start:
        width = len(csv_dialect.split_unquoted(head_lines[layout.header_start], layout.delimiter))
        if layout.data_start > layout.header_start + 1 or (has_multiline_cell and width != layout.width):
            candidates.append((layout.header_start + 1, width))
    for start, width in candidates:
        with files.open_text(path, source.read.encoding) as file:
            row = _find_ambiguous_row(_measure_rows(file, layout, start, width))
        if row:
            raise DataError(
                f"{path}, lines {row.first_line} to {row.last_line}: the quoting is ambiguous. These lines are "
                "one row if quotes enclose cells, and separate rows if quotes are ordinary characters. "
                "Set [read] quoting = true for one row, or quoting = false for separate rows."
            )


@dataclass(slots=True)
class _RowShape:
    """A row under `quoting = true`, with its lines classified under `quoting = false`."""

    first_line: int
    last_line: int
    ragged_count: int
    has_ragged_end: bool  # whether the first or the last line is ragged
    merged_count: int = 0  # full-width lines after the first line


def _measure_rows(file: TextIO, layout: CsvLayout, start: int, width: int) -> Iterator[_RowShape]:
    """Yield each multi-line or ragged row. Lines before index `start` count as blank."""
    blank_row = _compile_blank_row(layout, quoting=False)
    delimiters = " \t" if layout.delimiter == WHITESPACE else re.escape(layout.delimiter)
    cell = rf' *"{QUOTED_CONTENT}" *|(?! *")[^{delimiters}]*+'
    unclosed_line = re.compile(rf'(?:(?:{cell})[{delimiters}])*+ *"{QUOTED_CONTENT}')
    row = None  # set while a quoted cell is open
    for number, line in itertools.islice(enumerate(file, 1), layout.header_start, None):
        is_blank = number <= start or line == "\n" or bool(blank_row.match(f"\n{line}"))
        is_ragged = not is_blank and _is_ragged(csv_dialect.split_unquoted(line, layout.delimiter), width)
        if row is None:
            if '"' in line and unclosed_line.fullmatch(line):
                row = _RowShape(number, number, int(is_ragged), is_ragged)
            elif is_ragged:
                yield _RowShape(number, number, 1, True)
            continue
        row.ragged_count += is_ragged
        row.merged_count += not (is_blank or is_ragged)
        if '"' in line and not unclosed_line.fullmatch(f'"{line}'):
            row.last_line = number
            row.has_ragged_end |= is_ragged
            yield row
            row = None


def _find_ambiguous_row(rows: Iterator[_RowShape]) -> _RowShape | None:
    """If the quoting is ambiguous, return the first row with the highest `merged_count`."""
    largest = None
    ragged_count = merged_count = multiline_count = confirming_count = 0
    for row in rows:
        ragged_count += row.ragged_count
        if row.last_line > row.first_line:
            merged_count += row.merged_count
            multiline_count += 1
            confirming_count += row.has_ragged_end
            if largest is None or row.merged_count > largest.merged_count:
                largest = row
    if largest is None or ragged_count == 0:
        return largest
    # Damage to an unquoted file seldom falls on the lines with stray quotes. A multi-line cell usually
    # starts or ends on a ragged line, whatever its other lines hold.
    if confirming_count >= MIN_CONFIRMING_ROWS and 2 * confirming_count > multiline_count:
        return largest if largest.merged_count >= CONFIRMED_MERGED_LINE_LIMIT else None
    if merged_count > MAX_MERGED_PER_RAGGED_LINE * ragged_count or largest.merged_count >= MERGED_LINE_LIMIT:
        return largest
    return None


def _is_ragged(cells: list[str], width: int) -> bool:
    return len(cells) < width or any(cells[width:])


def _open_copy(copy: IO[bytes]) -> TextIO:
    """Return a text reader at the start of `copy`. Closing it leaves `copy` open."""
    os.lseek(copy.fileno(), 0, os.SEEK_SET)
    return open(copy.fileno(), encoding="utf-8", errors="replace", newline="", closefd=False)


def _get_copy_path(copy: IO[bytes]) -> Path:
    """Return a path by which DuckDB can open `copy`.

    On Windows the file keeps a name, and is deleted when its last handle closes.
    On macOS, opening /dev/fd/N shares the offset of `copy`. DuckDB reads at explicit offsets, so it is unaffected.
    """
    return Path(copy.name if sys.platform == "win32" else f"/dev/fd/{copy.fileno()}")


def _build_csv_scan(copy: IO[bytes], layout: CsvLayout, keeps_blank_rows: bool, *, parallel: bool) -> Node:
    """Return a query for the declared columns of `copy`, with DuckDB's dialect detection off."""
    field_types = [
        exp.PropertyEQ(this=exp.to_identifier(f"f{index}"), expression=sql.build_string("VARCHAR"))
        for index in range(layout.width)
    ]
    options = {
        "columns": sql.build_call("struct_pack", *field_types),
        "delim": sql.build_string(layout.separator),
        "max_line_size": sql.build_integer(files.MAX_LINE_LENGTH),
        "parallel": exp.Boolean(this=parallel),
        **dict.fromkeys(("quote", "escape"), sql.build_string('"' if layout.quoting else "")),
        **dict.fromkeys(("header", "strict_mode"), exp.true()),
        **dict.fromkeys(("auto_detect", "allow_quoted_nulls", "hive_partitioning"), exp.false()),
    }
    arguments = [exp.EQ(this=sql.build_column(name), expression=value) for name, value in options.items()]
    pattern = sql.build_string(files.escape_glob(_get_copy_path(copy)))
    rows = exp.Table(this=sql.build_call("read_csv", pattern, *arguments))
    columns = [
        sql.build_alias(sql.build_column(f"f{field_index}"), get_raw_column_name(column_index))
        for column_index, field_index in enumerate(layout.column_indices)
    ]
    # With one column, DuckDB reads an empty line as a row.
    where = (
        sql.build_is_not_null(sql.build_column("f0")) if layout.width == 1 and not keeps_blank_rows else None
    )
    return sql.build_select(columns, rows, where)


def _read_rows(copy: IO[bytes], layout: CsvLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells, stopping at a cell over `csv.field_size_limit()`.

    This is used only to locate errors.
    """
    with _open_copy(copy) as file, suppress(csv.Error):
        reader = csv_dialect.create_reader(file, layout.separator, layout.quoting)
        line_number = layout.data_start
        for cells in reader:
            if cells and reader.line_num > 1:
                yield line_number, cells
            line_number = layout.data_start + reader.line_num


def _find_cell_line(copy: IO[bytes], layout: CsvLayout, column_index: int, text: str) -> RowLocation | None:
    field_index = layout.column_indices[column_index]
    for line_number, cells in _read_rows(copy, layout):
        if field_index < len(cells) and cells[field_index].strip() == text.strip():
            return RowLocation("line", line_number)
    return None


def _find_ragged_row(copy: IO[bytes], layout: CsvLayout) -> MalformedRow | None:
    may_have_row_names = layout.data_start > layout.header_start
    for line_number, cells in _read_rows(copy, layout):
        may_have_row_names &= len(cells) == layout.width + 1
        if _is_ragged(cells, layout.width):
            description = csv_dialect.describe_ragged_row(cells, layout)
            if may_have_row_names:
                description += f" {csv_dialect.ROW_NAMES_HINT}"
            return MalformedRow(RowLocation("line", line_number), description)
    return None
