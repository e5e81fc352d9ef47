"""Applies `non_records` to a delimited file, and checks its row widths, without parsing every row of a large file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from veilsum.config.schema import DataSource
from veilsum.data.csv_dialect import QUOTED_CONTENT, CsvLayout, create_reader, describe_ragged_row
from veilsum.data.non_records import SUMMARY_WORDS, RecordFilter, Row
from veilsum.errors import DataError

EDGE_ROWS = 1000  # validated at the start and at the end of a file
CONTEXT_ROWS = 100  # validated on each side of any other row that has a keyword or a single cell
MAX_KEYWORD_MATCHES = (
    3  # after this many valid rows, a keyword is a category, and a shape is a sparse record's
)
MIN_EDGE_BYTES = 2**16
MAX_PARSED_CHARACTERS = 100_000  # per row; below `csv.field_size_limit()`
CASE_BIT = 0x20  # set in a lowercase ASCII letter
PREFIX_MASK = 0x1F1F1F  # the bits of three bytes that do not depend on ASCII case


@dataclass(frozen=True)
class CsvChunk:
    """Whole rows of normalized UTF-8 text.

    Attributes:
        content: The rows, each of which ends in a line feed.
        first_number: The number of the first line.
        row_prefixes: The first four bytes of each row, in little-endian order, if known.
        mean_width: The mean number of cells in a row, if known.
    """

    content: bytes
    first_number: int
    row_prefixes: NDArray[np.uint32] | None = None
    mean_width: float | None = None


class CsvRecordFilter:
    """Empties the lines that `[read]` skips. `error` is set for the first row that must stop the load."""

    def __init__(self, path: Path, source: DataSource, layout: CsvLayout) -> None:
        self.error: DataError | None = None
        self._path = path
        self._options = source.read
        self._layout = layout
        self._filter = RecordFilter(str(path), source, layout.headers, "line")
        self._first_row: Row | None = None
        separator = re.escape(layout.separator)
        cell = rf'(?: ?"{QUOTED_CONTENT}")?+[^{separator}\n]*+'
        self._row_pattern = re.compile(rf"{cell}(?:{separator}{cell})*+\n")
        # The first header, or all of them if the first is short, marks a repeated header.
        header = layout.headers[0] if len(layout.headers[0]) > 2 else layout.separator.join(layout.headers)
        words = [
            *SUMMARY_WORDS,
            "source:",
            "note:",
            "notes:",
            "\ufeff",
            header,
            f'{layout.headers[0]}"{layout.separator}',
        ]
        self._match_counts = dict.fromkeys((word.lower() for word in words if len(word.encode()) > 2), 0)
        self._is_keyword_prefix = _create_prefix_table(self._match_counts)
        self._scanner = _CellScanner(layout)

    def filter_chunks(self, chunks: Iterable[CsvChunk]) -> Iterator[bytes]:
        """Yield the content of `chunks`."""
        # NumPy releases the GIL, so a thread scans each chunk while the caller writes one and reads the next.
        with ThreadPoolExecutor(max_workers=1) as executor:
            scans = (
                (chunk, executor.submit(self._scanner.find_lines, chunk))
                for chunk in self._merge_chunks(chunks)
            )
            current = next(scans, None)
            is_start = True
            while current is not None:
                chunk, scan = current
                current = next(scans, None)
                yield self._filter_chunk(chunk, scan.result(), is_start=is_start, is_end=current is None)
                is_start = False

    def _merge_chunks(self, chunks: Iterable[CsvChunk]) -> Iterator[CsvChunk]:
        """Yield `chunks` with the short ones merged, so that a header or footer is in one chunk."""
        min_length = MIN_EDGE_BYTES * (1 + self._options.skip_footer + self._options.skip_after_header)
        pending = None
        for chunk in chunks:
            if pending is None:
                pending = chunk
            elif any(
                len(part.content) < min_length or part.content.endswith(b"\n" * 1000)
                for part in (pending, chunk)
            ):
                pending = CsvChunk(pending.content + chunk.content, pending.first_number)
            else:
                yield pending
                pending = chunk
        if pending is not None:
            yield pending

    def _filter_chunk(
        self, chunk: CsvChunk, scanned_lines: Sequence[int], *, is_start: bool, is_end: bool
    ) -> bytes:
        options = self._options
        is_edge = is_start or is_end
        candidate_lines = {*self._find_keyword_lines(chunk), *scanned_lines}
        has_valid_widths = self._has_valid_widths(chunk)
        if self.error or (not (is_edge or candidate_lines or options.skips_by_content) and has_valid_widths):
            return chunk.content
        texts = self._split_rows(chunk)
        numbers = list(texts)
        last_number = numbers[-1] + texts[numbers[-1]].count("\n") if is_end and numbers else None
        content = chunk.content
        if (
            options.skips_by_content
            or (is_start and options.skip_after_header)
            or (is_end and options.skip_footer)
        ):
            try:
                rows = self._select_records(self._parse_rows(texts, numbers), is_start, is_end)
            except DataError as error:
                self.error = error
                return content
            numbers = [row.number for row in rows]
            content = _join_rows(texts, numbers, chunk)
        windows = [
            (index - CONTEXT_ROWS, index + CONTEXT_ROWS)
            for index in np.searchsorted(numbers, list(candidate_lines)).tolist()
        ]
        if is_start and is_end and len(numbers) <= 2 * EDGE_ROWS:
            windows = [(0, len(numbers))]
        else:
            windows += [(0, EDGE_ROWS)] * is_start + [(len(numbers) - EDGE_ROWS, len(numbers))] * is_end
        try:
            for start, stop in sorted(windows):
                self._filter.validate_records(
                    self._parse_rows(texts, numbers[max(start, 0) : stop]),
                    is_start=is_start and start <= 0,
                    last_number=last_number if stop >= len(numbers) else None,
                )
            if not has_valid_widths:
                self._validate_widths(texts, numbers)
        except DataError as error:
            self.error = error
        return content

    def _select_records(self, rows: Sequence[Row], is_start: bool, is_end: bool) -> list[Row]:
        """Return the `rows` that `[read]` does not skip, after validating those that it skips by position."""
        row_count = 2 * EDGE_ROWS + self._options.skip_after_header + self._options.skip_footer
        if len(rows) <= row_count:
            self._filter.validate_skipped_rows(rows, is_start=is_start, is_end=is_end)
        else:
            self._filter.validate_skipped_rows(rows[:row_count], is_start=is_start, is_end=False)
            self._filter.validate_skipped_rows(rows[-row_count:], is_start=False, is_end=is_end)
        return self._filter.select_records(rows, is_start=is_start, is_end=is_end)

    def _split_rows(self, chunk: CsvChunk) -> dict[int, str]:
        """Return the text of each non-blank row, by the number of its first line."""
        text = chunk.content.decode()
        if not (self._layout.quoting and '"' in text):
            return {number: line for number, line in enumerate(text.split("\n"), chunk.first_number) if line}
        texts = {}
        number = chunk.first_number
        for row in self._row_pattern.findall(text):
            if row != "\n":
                texts[number] = row[:-1]
            number += row.count("\n")
        return texts

    def _parse_rows(self, texts: dict[int, str], numbers: Sequence[int]) -> list[Row]:
        return [
            Row(number, number + texts[number].count("\n"), self._parse_cells(texts[number]))
            for number in numbers
        ]

    def _parse_cells(self, text: str) -> list[str]:
        if not (self._layout.quoting and '"' in text):
            return text.split(self._layout.separator)
        if len(text) > MAX_PARSED_CHARACTERS:  # shorten each run of ordinary characters
            text = re.sub(
                rf'([^"{re.escape(self._layout.separator)}]{{200}})[^"{re.escape(self._layout.separator)}]+',
                r"\1",
                text,
            )
        return next(create_reader([text[:MAX_PARSED_CHARACTERS]], self._layout.separator, quoting=True))

    def _find_keyword_lines(self, chunk: CsvChunk) -> list[int]:
        """Return the numbers of the lines that start with a summary word or the header."""
        if (prefixes := chunk.row_prefixes) is not None:
            if b'"' in chunk.content:
                prefixes = np.where(prefixes & 0xFF == ord('"'), prefixes >> 8, prefixes)
            # Digits collide with letters under the mask.
            matches = prefixes[self._is_keyword_prefix.take(prefixes & PREFIX_MASK)]
            if not (matches & 0xFF > ord("9")).any():
                return []
        text = "\n" + chunk.content.decode().lower()
        numbers = []
        offset = 0
        while self._match_counts:
            initials = re.escape("".join({word[0] for word in self._match_counts}))
            words = "|".join(map(re.escape, self._match_counts))
            pattern = re.compile(rf'\n"?(?=[{initials}])({words})(?:(?<!\w)|(?!\w))')
            if not (match := pattern.search(text, offset)):
                break
            offset = match.end()
            numbers.append(chunk.first_number + text.count("\n", 0, match.start()))
            self._match_counts[match[1]] += 1
            if self._match_counts[match[1]] == MAX_KEYWORD_MATCHES:
                del self._match_counts[match[1]]
                self._is_keyword_prefix = _create_prefix_table(self._match_counts)
        return numbers

    def _has_valid_widths(self, chunk: CsvChunk) -> bool:
        """Return True if `_validate_widths` is known to accept `chunk`."""
        if self._options.trailing_delimiters:
            return True
        if self._first_row is None:
            return False
        width = len(self._first_row.cells)
        if chunk.mean_width is not None:
            return chunk.mean_width == width
        endings = (f"{self._layout.separator}{cell}\n".encode() for cell in ("", '""'))
        return width == self._layout.width and not any(ending in chunk.content for ending in endings)

    def _validate_widths(self, texts: dict[int, str], numbers: Sequence[int]) -> None:
        """Reject empty cells beyond the header's width, which DuckDB ignores, unless every row has as many.

        An unquoted delimiter in a row whose last cell is empty produces such a cell, and shifts the others.
        """
        if not numbers:
            return
        layout = self._layout
        first_row = self._first_row = self._first_row or self._parse_rows(texts, numbers[:1])[0]
        width = len(first_row.cells)
        if width < layout.width or any(first_row.cells[layout.width :]):
            return  # the scan reports this row
        for number in numbers:
            text = texts[number]
            if text.count(layout.separator) + 1 == width == layout.width:
                continue
            cells = self._parse_cells(text)
            if (
                any(cells)
                and len(cells) != width
                and len(cells) >= layout.width
                and not any(cells[layout.width :])
            ):
                row = first_row if len(cells) == layout.width else Row(number, number, cells)
                raise DataError(f"{self._path}, line {row.number}: {describe_ragged_row(row.cells, layout)}")


class _CellScanner:
    """Finds the lines with a summary word in any cell, a single non-empty cell, or an unusual first cell.

    The search is vectorized, and it returns each word or row shape at most `MAX_KEYWORD_MATCHES` times.
    """

    def __init__(self, layout: CsvLayout) -> None:
        self._width = layout.width
        self._separator = layout.separator.encode()[0]
        self._is_padding = np.isin(np.arange(256), [self._separator, *b'" '])
        # A phrase such as "grand total" is found by its word "total".
        words = [word for word in SUMMARY_WORDS if len(word.encode()) > 2 and not re.search(r"\Wtotal", word)]
        self._word_counts = dict.fromkeys(words, 0)
        self._variants = {
            bytes(code | CASE_BIT for code in text): word for word in words for text in _encode_cases(word)
        }
        self._is_word_prefix = _create_prefix_table(self._word_counts)
        self._shape_counts: Counter[int] = Counter()

    def find_lines(self, chunk: CsvChunk) -> list[int]:
        """Return the numbers of the lines in `chunk` to validate."""
        if self._width == 1:
            return []
        codes = np.frombuffer(b"".join([b"\n", chunk.content, bytes(3)]), np.uint8)
        newlines = np.flatnonzero(codes == ord("\n"))
        offsets = [
            *self._find_words(codes),
            *self._find_sparse_rows(codes, newlines),
            *self._find_rare_letter_starts(codes, newlines),
        ]
        return [chunk.first_number + int(index) - 1 for index in np.searchsorted(newlines, offsets)]

    def _find_words(self, codes: NDArray[np.uint8]) -> Iterator[int]:
        """Yield the offsets of summary words."""
        is_letter = codes >= ord("A")
        if self._separator >= ord("A"):
            is_letter &= codes != self._separator
        starts = np.flatnonzero(is_letter[1:] > is_letter[:-1])
        starts += 1
        prefixes = np.ndarray(len(codes) - 3, "<u4", codes.data, strides=(1,))[starts] & PREFIX_MASK
        indices = np.flatnonzero(self._is_word_prefix.take(prefixes))
        if not len(indices):
            return
        starts, prefixes = starts[indices], prefixes[indices]
        found_prefixes = set(np.unique(prefixes).tolist())
        for variant, word in self._variants.items():
            if word not in self._word_counts or _get_prefix(variant) not in found_prefixes:
                continue
            offsets = starts[prefixes == _get_prefix(variant)]
            for index, code in reversed(list(enumerate(variant))):
                offsets = offsets[codes.take(offsets + index, mode="clip") | CASE_BIT == code]
            offsets = offsets[~is_letter[offsets + len(variant)]]
            yield from offsets[:MAX_KEYWORD_MATCHES].tolist()
            self._word_counts[word] += len(offsets)
            if self._word_counts[word] >= MAX_KEYWORD_MATCHES:
                del self._word_counts[word]
                self._is_word_prefix = _create_prefix_table(self._word_counts)

    def _find_rare_letter_starts(self, codes: NDArray[np.uint8], newlines: NDArray[np.intp]) -> list[int]:
        """Return the offsets of the first rows that start with a letter, if most rows start with a digit."""
        starts = newlines[:-1] + 1
        letter_starts = starts[codes.take(starts) >= ord("A")]
        return list(letter_starts[:MAX_KEYWORD_MATCHES]) if 3 * len(letter_starts) < len(starts) else []

    def _find_sparse_rows(self, codes: NDArray[np.uint8], newlines: NDArray[np.intp]) -> Iterator[int]:
        """Yield an offset in the first row of each shape.

        The shape of a row with a single cell is the length of its text, and the classes of its first and last
        byte. All other rows with an empty first cell have shape 0.
        """
        starts, ends = newlines[:-1] + 1, newlines[1:] - 1
        # If only the first cell is filled, the last `width - 1` bytes are padding.
        tail_starts = codes.take(ends - (self._width - 2), mode="clip")
        has_empty_tail = self._is_padding.take(tail_starts) & self._is_padding.take(codes.take(ends))
        first_codes = codes.take(starts)
        is_quoted = first_codes == ord('"')
        has_empty_head = self._is_padding.take(
            codes.take(starts + is_quoted) if is_quoted.any() else first_codes
        )
        indices = np.flatnonzero(has_empty_head | has_empty_tail)
        if not len(indices):
            return
        starts, leading_counts = self._skip_padding(codes, starts[indices], 1)
        ends, trailing_counts = self._skip_padding(codes, ends[indices], -1)
        is_single = leading_counts + trailing_counts >= self._width - 1
        indices = np.flatnonzero((is_single | (leading_counts > 0)) & (starts <= ends))
        starts, ends = starts[indices], ends[indices]
        first_classes, last_classes = (np.digitize(codes[edge], list(b"0:A")) for edge in (starts, ends))
        shapes = (16 * (ends - starts + 1) + 4 * first_classes + last_classes) * is_single[indices]
        for shape, index in zip(*np.unique(shapes, return_index=True), strict=True):
            self._shape_counts[int(shape)] += 1
            if self._shape_counts[int(shape)] <= MAX_KEYWORD_MATCHES:
                yield int(starts[index])

    def _skip_padding(
        self, codes: NDArray[np.uint8], offsets: NDArray[np.intp], step: int
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Advance `offsets` in place past separators, quotes and spaces. Return them and the separator counts."""
        separator_counts = np.zeros_like(offsets)
        active = np.flatnonzero(self._is_padding.take(codes.take(offsets)))
        while len(active):
            current = offsets[active]
            separator_counts[active] += codes.take(current) == self._separator
            offsets[active] = current = current + step
            active = active[self._is_padding.take(codes.take(current))]
        return offsets, separator_counts


def _encode_cases(word: str) -> set[bytes]:
    return {variant.encode() for variant in (word, word.upper(), word.title())}


def _get_prefix(text: bytes) -> int:
    return int.from_bytes(text[:3], "little") & PREFIX_MASK


def _create_prefix_table(words: Iterable[str]) -> NDArray[np.bool_]:
    """Return, for each masked prefix, whether one of `words` has it."""
    table = np.zeros(PREFIX_MASK + 1, bool)
    table[[_get_prefix(variant) for word in words for variant in _encode_cases(word)]] = True
    return table


def _join_rows(texts: dict[int, str], numbers: Sequence[int], chunk: CsvChunk) -> bytes:
    """Return the content of `chunk` with only the rows at `numbers`. Line numbers are preserved."""
    parts = []
    next_number = chunk.first_number
    for number in numbers:
        parts.append("\n" * (number - next_number) + texts[number] + "\n")
        next_number = number + texts[number].count("\n") + 1
    parts.append("\n" * (chunk.first_number + chunk.content.count(b"\n") - next_number))
    return "".join(parts).encode()
