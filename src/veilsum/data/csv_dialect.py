"""Determines a delimited file's dialect and layout from `ReadOptions` and the header line, never from the rows."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Final

from veilsum.config.schema import DataSource, ReadOptions
from veilsum.data import files
from veilsum.data.headers import HeaderCandidate, find_column_indices, find_header
from veilsum.errors import DataError
from veilsum.sql.expressions import normalize_name

if TYPE_CHECKING:
    from _csv import Reader

WHITESPACE = "whitespace"  # the delimiter that stands for any run of spaces and tabs
COMMON_DELIMITERS = (",", "\t", ";", "|")
QUOTED_CONTENT = r'[^"]*+(?:""[^"]*+)*+'  # between the opening and the closing quote of a cell
UNQUOTED_TOKEN = re.compile(r"[^ \t]+")
QUOTED_TOKEN = re.compile(rf'"{QUOTED_CONTENT}"(?![^ \t])|{UNQUOTED_TOKEN.pattern}')
QUOTING_HINT = "If quotes are ordinary characters in this file, set quoting = false under [read]."
ROW_NAMES_HINT = (
    "If each row starts with a name that has no header, as R writes, set row_names = true under [read]."
)
DIALECT_HINT = (
    "If the file has no header line, or an unusual delimiter, set header or delimiter under [read]."
)


@dataclass(frozen=True)
class CsvLayout:
    """The dialect of a delimited file and the position of its header, rows and declared columns.

    Attributes:
        delimiter: One character, or `WHITESPACE`.
        quoting: Whether quotes enclose cells.
        header_start: The index of the header's first line; equal to `data_start` if the file has no header.
        data_start: The number of lines before the first row.
        headers: The header of each cell in a row.
        column_indices: The index of each declared column within a row.
    """

    delimiter: str
    quoting: bool
    header_start: int
    data_start: int
    headers: Sequence[str]
    column_indices: Sequence[int]

    @property
    def width(self) -> int:
        return len(self.headers)

    @property
    def separator(self) -> str:
        """The character between cells after `normalize_delimiter`."""
        return get_separator(self.delimiter)


def find_layout(path: Path, head_lines: Sequence[str], source: DataSource) -> CsvLayout:
    """Return the layout of the file at `path`, whose first lines are `head_lines`."""
    options = source.read
    skip, delimiters = _get_skip_and_delimiters(path, head_lines, options, detect=options.header is None)
    candidates = _parse_candidates(head_lines, skip, delimiters, options)
    if options.header is None:
        header = find_header(str(path), candidates, source, "line")
        hint = DIALECT_HINT
    else:
        header = _place_declared_header(path, head_lines, candidates, options.header, delimiters[0])
        hint = "The headers are those of header under [read]."
    headers = ["", *header.cells] if options.row_names else header.cells
    layout = CsvLayout(
        delimiter=header.delimiter,
        quoting=options.quoting is not False,
        header_start=header.start,
        data_start=header.end,
        headers=headers,
        column_indices=find_column_indices(str(path), source.columns, headers, hint),
    )
    if options.header is None:
        _validate_header_quotes(path, head_lines, layout)
    return layout


def split_by_each_delimiter(
    path: Path, head_lines: Sequence[str], options: ReadOptions
) -> dict[str, list[HeaderCandidate]]:
    """Split the non-blank `head_lines` with each delimiter that the file could have."""
    skip, delimiters = _get_skip_and_delimiters(path, head_lines, options, detect=True)
    return {
        delimiter: list(_parse_candidates(head_lines, skip, [delimiter], options)) for delimiter in delimiters
    }


def get_separator(delimiter: str) -> str:
    return "\t" if delimiter == WHITESPACE else delimiter


def normalize_delimiter(text: str, delimiter: str, quoting: bool) -> str:
    """Rewrite whitespace-delimited `text` with one tab between cells. Other text is returned unchanged."""
    if delimiter != WHITESPACE:
        return text
    token = QUOTED_TOKEN if quoting else UNQUOTED_TOKEN
    return "\n".join("\t".join(token.findall(line)) for line in text.split("\n"))


def split_unquoted(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line` under `quoting = false`."""
    normalized = normalize_delimiter(line.removesuffix("\n"), delimiter, quoting=False)
    return normalized.split(get_separator(delimiter))


def create_reader(lines: Iterable[str], separator: str, quoting: bool) -> Reader:
    mode: Final = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", quoting=mode)


def create_quote_error(path: Path, line_number: int) -> DataError:
    return DataError(
        f"{path}, line {line_number}: a quote is stray or never closed. {QUOTING_HINT} "
        'Otherwise the file is malformed: a quote in a quoted cell must be written as "".'
    )


def describe_ragged_row(cells: Sequence[str], layout: CsvLayout) -> str:
    """Return the cause and the fix for a row whose `cells` do not match the width of `layout`."""
    sentences = [f"there are {len(cells)} cells, but the header has {layout.width}."]
    if len(cells) < layout.width:
        sentences.append("If it is not a record, set skip_footer or skip_rows under [read].")
    elif any(cells[layout.width :]):
        sentences.append(f"A cell may contain an unquoted {layout.separator!r}.")
    else:
        sentences.append(
            f"An unquoted {layout.separator!r} in a cell may have shifted the cells after it. Only if every cell "
            "is under its own header, set trailing_delimiters = true under [read]."
        )
    if layout.quoting and any(layout.separator in cell or "\n" in cell for cell in cells):
        sentences.append(QUOTING_HINT)
    return " ".join(sentences)


def _get_skip_and_delimiters(
    path: Path, head_lines: Sequence[str], options: ReadOptions, *, detect: bool
) -> tuple[int, list[str]]:
    """Return the number of lines to skip, and the delimiters to try: several only if `detect` is true."""
    skip = options.skip or 0
    delimiter = options.delimiter
    # Excel states the delimiter in a first line such as sep=;
    if head_lines and (directive := re.match(r'"?sep=(.)', head_lines[0], re.IGNORECASE)):
        skip = max(skip, 1)
        delimiter = delimiter or directive[1]
    if delimiter:
        if delimiter != WHITESPACE and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
            raise DataError(
                f'{path}: {delimiter!r} cannot be a delimiter. Give one character, or "whitespace".'
            )
        return skip, [delimiter]
    if files.get_suffix(path) in (".tsv", ".tab"):
        default = "\t"
    elif options.decimal == ",":
        default = ";"
    else:
        default = ","
    if not detect:
        return skip, [default]
    return skip, list(dict.fromkeys([default, *COMMON_DELIMITERS]))


def _parse_candidates(
    head_lines: Sequence[str], skip: int, delimiters: Sequence[str], options: ReadOptions
) -> Iterator[HeaderCandidate]:
    """Yield the non-blank row that starts on each line after `skip`, under each of the `delimiters`."""
    quoting = options.quoting is not False
    for start in range(skip, len(head_lines)):
        for delimiter in delimiters:
            lines = (normalize_delimiter(line, delimiter, quoting) for line in head_lines[start:])
            reader = create_reader(lines, get_separator(delimiter), quoting)
            try:
                cells = next(reader)
            except csv.Error:  # a cell too long to be a header
                cells = [head_lines[start]]
            if any(cell.strip() for cell in cells):
                yield HeaderCandidate(cells, start, start + reader.line_num, delimiter)


def _place_declared_header(
    path: Path,
    head_lines: Sequence[str],
    candidates: Iterator[HeaderCandidate],
    headers: Sequence[str],
    delimiter: str,
) -> HeaderCandidate:
    """Position the `headers` of `[read]` directly above the first row.

    Leading lines with no `delimiter` are titles. The next line is the first row, unless it repeats `headers`.
    """
    has_title = False
    for candidate in candidates:
        # A row that starts with a stray quote parses as one cell, but it is not a title.
        unquoted_width = len(split_unquoted(head_lines[candidate.start], delimiter))
        if len(candidate.cells) > 1 or len(headers) == 1 or unquoted_width > 1:
            repeats_headers = list(map(normalize_name, candidate.cells)) == list(map(normalize_name, headers))
            end = candidate.end if repeats_headers else candidate.start
            return HeaderCandidate(headers, candidate.start, end, delimiter)
        has_title = True
    if has_title:
        raise DataError(f"{path}: no line is separated by {delimiter!r}. Set delimiter under [read].")
    return HeaderCandidate(headers, len(head_lines), len(head_lines), delimiter)


def _validate_header_quotes(path: Path, head_lines: Sequence[str], layout: CsvLayout) -> None:
    """Reject an unclosed quote, which `csv.reader` accepts by making the following rows part of the header."""
    lines = head_lines[layout.header_start : layout.data_start]
    if len(lines) <= 1:
        return
    separator = re.escape(layout.separator)
    cell = rf'(?: *"{QUOTED_CONTENT}" *|(?! *")[^{separator}\n]*)(?=[{separator}\n]|\Z)'
    text = normalize_delimiter("".join(lines), layout.delimiter, layout.quoting)
    if not re.fullmatch(rf"(?>{cell})(?:{separator}{cell})*+\n?", text):
        raise create_quote_error(path, layout.header_start + 1)
