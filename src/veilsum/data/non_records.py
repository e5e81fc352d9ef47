"""Finds rows that are not records: totals, averages, notes, label rows and repeated headers.

A total depends on every privacy unit's values, which invalidates all sensitivity bounds. The heuristics compare
rows with each other, so they can only make the load fail. Only `ReadOptions` drops a row.
"""

import bisect
import itertools
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from veilsum.config.schema import DataSource
from veilsum.config.validation import format_toml_value
from veilsum.data.batches import RowLocation, RowUnit
from veilsum.data.conversion import DEFAULT_MISSING_CODES, is_valid_text
from veilsum.data.headers import find_column_indices
from veilsum.errors import DataError, mark_private
from veilsum.sql.expressions import normalize_text

# fmt: off
TOTAL_WORDS = (
    "total", "totals", "sum", "totale", "totaal", "totalt", "totaux", "gesamt", "insgesamt", "summe", "somme", "suma",
    "soma", "summa", "razem", "celkem", "toplam", "yhteensä", "итого", "всего", "合计",
    "总计", "合計", "總計", "総計", "합계",
)
SUBTOTAL_WORDS = (
    "subtotal", "subtotals", "sub-total", "sub total", "grand total", "sous-total", "zwischensumme", "gesamtsumme",
    "gesamtergebnis", "小计", "小計", "소계",
)
STATISTIC_WORDS = (
    "mean", "average", "avg", "median", "overall", "all", "count", "minimum", "maximum", "std", "stdev",
    "standard deviation", "mittelwert", "durchschnitt", "moyenne", "ensemble", "media", "média", "promedio",
    "gemiddelde", "среднее", "平均", "平均值", "평균",
)
AMBIGUOUS_WORDS = ("min", "max", "sd")  # also names and codes, so their position is no evidence
CATEGORY_WORDS = ("all", "media", "média")  # also common categories, so a position or a mean is no evidence
# fmt: on
SUMMARY_WORDS = (*SUBTOTAL_WORDS, *TOTAL_WORDS, *STATISTIC_WORDS, *AMBIGUOUS_WORDS)
SUMMARY_PATTERN = re.compile(
    rf"\W*(?:{'|'.join(SUMMARY_WORDS)})(?:\W.*)?"
    r"|.*\W(?:(?:sub)?total|average|mean|ergebnis)\W*|.+(?:[合小][计計]|汇总)"
)
NOTE_PATTERN = re.compile(
    r"(?:(?:data )?sources?|(?:foot)?notes?|quelle|fuente|注|备注|来源)\s*[:：].*", re.DOTALL
)
SENTENCE_PATTERN = re.compile(r"[*†‡#©(\[].*|.*[:：](?!\d).*|.*\s.*\w{4}[.。]|\d+ rows?\b.*", re.DOTALL)
AMOUNT_PATTERN = re.compile(r"[-+−$€£¥<>(\s]*[.,]?\d[\d\s.,']*(?:e[-+]?\d+)?[%$€£¥)\s]*")
SUMMARY_CAUSE = "a row of totals or averages"
MAX_LABEL_ROWS = 5  # directly below the header
MAX_SUMMARY_ROWS = 20  # consecutive; further ones are records
MAX_LISTED_LABELS = 20  # in an error message
MIN_CATEGORY_ROWS = 5  # with the same label, if they are also over a quarter of the rows
MIN_UNLABELED_TERMS = 4  # nonzero values whose sum identifies a last row with no summary word


class Row(NamedTuple):
    """A non-blank row, with the numbers of its first and last line."""

    number: int
    last_number: int
    cells: Sequence[str]


class _ColumnSums:
    """The running sum and the number of nonzero terms of each column, by cell index."""

    def __init__(self) -> None:
        self._sums: dict[int, float] = defaultdict(float)
        self._term_counts: Counter[int] = Counter()

    def add_amounts(self, amounts: Sequence[tuple[int, float]]) -> None:
        for index, amount in amounts:
            self._sums[index] += amount
            self._term_counts[index] += amount != 0

    def matches_amounts(self, amounts: Sequence[tuple[int, float]], min_terms: int) -> bool:
        """Return whether at least half of `amounts` equal their column's sum, and one sum has `min_terms` terms."""
        indices = [
            index for index, amount in amounts if math.isclose(amount, self._sums[index], rel_tol=1e-6)
        ]
        return 2 * len(indices) >= len(amounts) and any(
            self._term_counts[index] >= min_terms for index in indices
        )


class RecordFilter:
    """Applies the row options of `[read]` to one table, and rejects the remaining rows that may not be records."""

    def __init__(self, name: str, source: DataSource, headers: Sequence[str], unit: RowUnit) -> None:
        self._name = name
        self._unit: RowUnit = unit
        self._options = options = source.read
        self._headers = list(map(normalize_text, headers))
        self._first_index = next((index for index, header in enumerate(self._headers) if header), 0)
        self._skipped_labels = set(map(normalize_text, options.skip_rows))
        self._kept_labels = set(map(normalize_text, options.keep_rows))
        self._missing_codes = _normalize_values([*DEFAULT_MISSING_CODES, *options.missing])
        self._declared_values: dict[int, set[str]] = defaultdict(set)  # by cell index
        indices = find_column_indices(name, source.columns, headers)
        self._columns = list(zip(indices, source.columns, strict=True))
        required_header = normalize_text(options.skip_if_blank or "")
        if required_header and required_header not in self._headers:
            raise DataError(
                f"{name} has no column {options.skip_if_blank!r}. Correct skip_if_blank under [read]."
            )
        self._required_index = self._headers.index(required_header) if required_header else None
        self._table_sums = _ColumnSums()
        self._group_sums: _ColumnSums | None = None  # of the records since the last skipped row
        for index, column in self._columns:
            values = [*column.values, *dict(column.recode), *column.missing]
            self._declared_values[index] |= _normalize_values(values)

    def select_records(self, rows: Sequence[Row], *, is_start: bool = True, is_end: bool = True) -> list[Row]:
        """Return the consecutive `rows` without those that `[read]` skips.

        `is_start` and `is_end` tell whether `rows` include the first and the last row of the table. With
        `skip_rows`, successive calls must cover the table in order.
        """
        start, stop = self._find_body_range(rows, is_start, is_end)
        if not self._options.skips_by_content:
            return list(rows[start:stop])
        records = []
        for row in rows[start:stop]:
            cells = self._normalize(row)
            is_skipped = self._is_skipped(cells)
            if "" in self._skipped_labels:
                self._validate_unlabeled_total(row, cells, is_skipped)
            if not is_skipped:
                records.append(row)
        return records

    def validate_skipped_rows(self, rows: Sequence[Row], *, is_start: bool, is_end: bool) -> None:
        """Raise `DataError` if `skip_after_header` or `skip_footer` drops one of `rows` that may be a record."""
        start, stop = self._find_body_range(rows, is_start, is_end)
        for index in [*range(start), *reversed(range(stop, len(rows)))]:
            row = rows[index]
            cells = self._normalize(row)
            if self._is_skipped(cells) or not self._is_loadable(row):
                continue
            # The second context omits the outer rows, as when a smaller count was set and the error advised this one.
            if index < start:
                contexts = [rows[:stop], rows[index:stop]]
                key, count = "skip_after_header", index
            else:
                contexts = [rows[start:], rows[start : index + 1]]
                key, count = "skip_footer", rows[-1].last_number - row.last_number
            if any(self._is_non_record(row, context, is_start, is_end) for context in contexts):
                continue
            label = mark_private(format_toml_value([self._get_skip_label(cells)]))
            raise DataError(
                f"{self._describe_row(row)} looks like a record, but it is among the skipped rows. "
                f"If it is a record, set {key} = {count} under [read]. "
                f"If it is not a record, also add skip_rows = {label}."
            )

    def validate_records(self, rows: Sequence[Row], *, is_start: bool, last_number: int | None) -> None:
        """Raise `DataError` if one of the consecutive `rows` may not be a record.

        `last_number` is the table's last non-blank line, or None if `rows` do not reach the end of the table.
        """
        if "*" in self._kept_labels:
            return
        rows = [row for row in rows if any(row.cells)]  # predictions keep blank rows
        table = list(map(self._normalize, rows))
        label_row_count = self._count_label_rows(table) if is_start and self._options.header is None else 0
        causes = self._find_causes(rows, table, label_row_count, is_start, last_number is not None)
        if not causes:
            return
        first = min(causes)
        skip_labels = [self._get_skip_label(table[index]) for index in causes]
        if label_row_count and all(index in causes for index in range(label_row_count)):
            setting = f"skip_after_header = {self._options.skip_after_header + label_row_count}"
        elif last_number is not None and len(causes) == len(rows) - first:
            setting = f"skip_footer = {last_number - rows[first].number + 1}"
        else:
            setting = f"skip_rows = {_format_labels(skip_labels)}"
        keep_labels = _format_labels([self._get_keep_label(table[index]) for index in causes])
        empty_label_hint = ' The label "" matches a row with only numbers after an empty first cell.' * (
            "" in skip_labels
        )
        raise DataError(
            f"{self._describe_row(rows[first])} looks like {causes[first]}. "
            f"If it is not a record, add {setting} under [read]. "
            f"If it is a record, add keep_rows = {keep_labels}.{empty_label_hint}"
        )

    def _find_causes(
        self,
        rows: Sequence[Row],
        table: Sequence[list[str]],
        label_row_count: int,
        is_start: bool,
        is_end: bool,
    ) -> dict[int, str]:
        """Return the description of each non-record that `keep_rows` does not list, by ascending index."""
        causes = {
            **dict.fromkeys(self._find_notes(rows, table), "a note or a heading"),
            **dict.fromkeys(self._find_summaries(table, is_start, is_end), SUMMARY_CAUSE),
            **dict.fromkeys(self._find_words_among_ids(table), SUMMARY_CAUSE),
            **dict.fromkeys(
                self._find_footer_statistics(table) if is_start and is_end else (), SUMMARY_CAUSE
            ),
            **dict.fromkeys(range(label_row_count), "a row of column labels"),
            **dict.fromkeys(self._find_repeated_headers(table), "a repeated header"),
        }
        return {
            index: cause
            for index, cause in sorted(causes.items())
            if self._get_keep_label(table[index]) not in self._kept_labels
        }

    def _describe_row(self, row: Row) -> str:
        excerpt = mark_private(repr(", ".join(filter(None, row.cells))[:60]))
        return f"{self._name}, {RowLocation(self._unit, row.number)}: {excerpt}"

    def _find_body_range(self, rows: Sequence[Row], is_start: bool, is_end: bool) -> tuple[int, int]:
        """Return the start and stop index of the `rows` that `skip_after_header` and `skip_footer` leave."""
        start = min(self._options.skip_after_header if is_start else 0, len(rows))
        last_number = rows[-1].last_number - self._options.skip_footer if rows and is_end else math.inf
        return start, bisect.bisect(rows, last_number, lo=start, key=lambda row: row.number)

    def _is_loadable(self, row: Row) -> bool:
        """Return whether `row` is not blank, has the header's width, and has a valid cell in each declared column."""
        if not any(row.cells) or len(row.cells) < len(self._headers):
            return False
        return all(
            (
                self._unit == "row" and _is_numeric(row.cells[index].lower())
            )  # a sheet's typed cell has no notation
            or (
                bool(row.cells[index])
                if column.is_unit_id
                else is_valid_text(column, self._options, row.cells[index])
            )
            for index, column in self._columns
        )

    def _is_non_record(self, row: Row, context: Sequence[Row], is_start: bool, is_end: bool) -> bool:
        """Return whether the heuristics flag `row`, which is one of the consecutive rows in `context`."""
        rows = [
            other for other in context if any(other.cells) and not self._is_skipped(self._normalize(other))
        ]
        table = list(map(self._normalize, rows))
        label_row_count = self._count_label_rows(table) if is_start else 0
        return rows.index(row) in self._find_causes(rows, table, label_row_count, is_start, is_end)

    def _validate_unlabeled_total(self, row: Row, cells: Sequence[str], is_skipped: bool) -> None:
        """Update the running sums, and raise `DataError` if `row` is skipped for the label "" but is not a total."""
        amounts = list(self._parse_amounts(cells))
        group_sums = self._group_sums
        if not is_skipped:
            self._table_sums.add_amounts(amounts)
            if group_sums is not None:
                group_sums.add_amounts(amounts)
            return
        self._group_sums = _ColumnSums()
        is_total = self._table_sums.matches_amounts(amounts, 2) or (
            group_sums is not None and group_sums.matches_amounts(amounts, 1)
        )
        if amounts and not is_total and self._get_label(cells) == "":
            raise DataError(
                f'{self._describe_row(row)} has the skipped label "", but its numbers are not the sums of the rows '
                'above. If it is a record, do not skip the label "". For a footer, set skip_footer under [read].'
            )

    def _normalize(self, row: Row) -> list[str]:
        """Return the normalized cells of `row`, padded to the width of the header."""
        cells = [cell.strip().lower() if cell.isascii() else normalize_text(cell) for cell in row.cells]
        return cells + [""] * (len(self._headers) - len(cells))

    def _find_summary_index(self, cells: Sequence[str]) -> int | None:
        """Return the index of an undeclared summary word in the first three cells from the first non-blank one."""
        start = next((index for index, cell in enumerate(cells) if cell), 0)
        for index, cell in enumerate(cells[start : start + 3], start):
            if (
                not cell.isdigit()
                and SUMMARY_PATTERN.fullmatch(cell)
                and cell not in self._declared_values[index]
            ):
                return index
        return None

    def _get_label(self, cells: Sequence[str]) -> str:
        """Return the first non-blank cell, or "" if only numbers follow an empty first cell."""
        if (word_index := self._find_summary_index(cells)) is not None and word_index < self._first_index:
            return cells[word_index]  # in a column of row names
        named_cells = cells[self._first_index :]
        if not named_cells[0] and _has_only_amounts(named_cells) and any(map(_is_numeric, named_cells)):
            return ""
        return next(filter(None, named_cells), "")

    def _get_skip_label(self, cells: Sequence[str]) -> str:
        """Return the label with any later summary word appended, since records may share the label itself."""
        label, word = self._get_label(cells), self._get_keep_label(cells)
        return label if word == label else f"{label}, {word}"

    def _get_keep_label(self, cells: Sequence[str]) -> str:
        """Return the text that `keep_rows` matches: the summary word, or else the label."""
        index = self._find_summary_index(cells)
        return self._get_label(cells) if index is None else cells[index]

    def _is_skipped(self, cells: Sequence[str]) -> bool:
        if self._required_index is not None and not cells[self._required_index]:
            return True
        return bool(self._skipped_labels) and not self._skipped_labels.isdisjoint(
            (self._get_label(cells), self._get_skip_label(cells), ", ".join([*filter(None, cells)][:2]))
        )

    def _find_repeated_headers(self, table: Sequence[list[str]]) -> Iterator[int]:
        for index, cells in enumerate(table):
            is_header = [cells[0].lstrip("\ufeff"), *cells[1:]] == self._headers
            if is_header and cells[0] not in self._declared_values[0]:
                yield index

    def _count_label_rows(self, table: Sequence[list[str]]) -> int:
        """Return the number of leading rows that have words where the rows below have numbers or categories."""
        for count in range(min(MAX_LABEL_ROWS, len(table) - 1), 0, -1):
            if all(self._is_label_row(cells, table[count : count + 100]) for cells in table[:count]):
                return count
        return 0

    def _is_label_row(self, cells: Sequence[str], rows_below: Sequence[list[str]]) -> bool:
        # A row of dashes is a rule under the header, or has a placeholder for each column's unit.
        dashes = set(cells) - self._missing_codes
        has_label = bool(dashes) and all(re.fullmatch(r"\[?[-=:]+\]?", cell) for cell in dashes)
        has_label &= not any(dashes & values for values in self._declared_values.values())
        for index, cell in enumerate(cells[: len(self._headers)]):
            if cell in self._missing_codes or not re.search(r"\w", cell):
                continue
            declared = self._declared_values[index]
            values = {row[index] for row in rows_below} - self._missing_codes
            is_value = _is_numeric(cell) or re.fullmatch(r"\W*\d\S*( \S+)?", cell)  # such as "70 kg"
            if cell in declared or is_value or _mask_digits(cell) in map(_mask_digits, values):
                return False
            is_numeric_column = all(map(_is_numeric, values - declared)) and bool(values - declared)
            is_question = (
                bool(values) and values <= declared and (len(cell.split()) > 2 or cell.endswith("?"))
            )
            has_label |= is_numeric_column or is_question
        return has_label and len(self._headers) > 1

    def _find_notes(self, rows: Sequence[Row], table: Sequence[list[str]]) -> Iterator[int]:
        """Yield the rows whose only cell is text unlike the cells of the other rows in its column."""
        first = self._first_index
        is_single = [not any(cells[first + 1 :]) and len(self._headers) > first + 1 for cells in table]
        yield from self._find_column_notes(rows, table, first, is_single)
        # A later column has a note only if it has values to compare the note with.
        is_single = [len(cells) - cells.count("") == 1 for cells in table]
        for column_index in range(first + 1, len(self._headers)):
            is_alone = [
                single and bool(cells[column_index]) for cells, single in zip(table, is_single, strict=True)
            ]
            if 0 < sum(is_alone) < sum(bool(cells[column_index]) for cells in table):
                notes = self._find_column_notes(rows, table, column_index, is_alone)
                yield from (index for index in notes if is_alone[index])

    def _find_column_notes(
        self, rows: Sequence[Row], table: Sequence[list[str]], column_index: int, is_single: Sequence[bool]
    ) -> Iterator[int]:
        """Yield the notes in one column. `is_single` marks the rows that have no other cell."""
        values = {
            cells[column_index] for cells, single in zip(table, is_single, strict=True) if not single
        } - {""}
        max_word_count = max((len(value.split()) for value in values), default=math.inf)
        all_have_digits = bool(values) and all(re.search(r"\d", value) for value in values)
        has_sentences = any(map(SENTENCE_PATTERN.fullmatch, values))
        known_values = self._missing_codes | self._declared_values[column_index]
        is_after_gap = False  # whether only single cells lie between a blank line and this row
        for index, (row, cells) in enumerate(zip(rows, table, strict=True)):
            text = cells[column_index]
            has_gap = index > 0 and row.number > rows[index - 1].last_number + 1
            is_after_gap = is_single[index] and (is_after_gap or has_gap)
            if not is_single[index]:
                if NOTE_PATTERN.fullmatch(text) and not any(map(_is_numeric, cells)):
                    yield index
            elif (
                text not in values
                and text not in known_values
                and re.search(r"[^\W\d]|[-=_*]{3}", text)
                and (
                    (
                        len(row.cells) == 1 and not re.search(r"[\t,;|]", text)
                    )  # otherwise a quote may be the cause
                    or (is_after_gap and _mask_digits(text) not in map(_mask_digits, values))
                    or len(text.split()) > max_word_count + 1
                    or (all_have_digits and not re.search(r"\d", text))
                    or (not has_sentences and SENTENCE_PATTERN.fullmatch(text))
                )
            ):
                yield index

    def _find_summary_candidates(self, table: Sequence[list[str]]) -> dict[int, int | None]:
        """Return the rows with a summary word, or with only numbers after an empty first cell."""
        candidates: dict[int, int | None] = {}  # the index of each row's summary word, if it has one
        for index, cells in enumerate(table):
            word_index = self._find_summary_index(cells)
            if word_index is not None or (not cells[self._first_index] and _has_only_amounts(cells)):
                candidates[index] = word_index
        return candidates

    def _find_summaries(self, table: Sequence[list[str]], is_start: bool, is_end: bool) -> Iterator[int]:
        """Yield the rows that summarize others. A label that is mostly on ordinary rows is a category."""
        candidates = self._find_summary_candidates(table)
        records = [cells for index, cells in enumerate(table) if index not in candidates]
        if not records:
            return
        columns = list(zip(*records, strict=False))
        record_indices = [index for index in range(len(table)) if index not in candidates]
        is_full_column = list(map(all, columns))
        maximums = [
            max((amount for _, amount in self._parse_amounts(list(set(column)))), default=math.inf)
            for column in (columns if any(index is not None for index in candidates.values()) else ())
        ]
        label_counts = Counter(
            table[index][word_index] for index, word_index in candidates.items() if word_index is not None
        )
        evidence: dict[str, dict[int, bool]] = defaultdict(dict)
        group: Sequence[list[str]] = []  # the records since the previous candidate
        for previous, index in itertools.pairwise([-1, *candidates]):
            group = table[previous + 1 : index] or group
            cells, word_index = table[index], candidates[index]
            distance = (
                index - record_indices[bisect.bisect(record_indices, index) - 1]
            )  # from the previous record
            if distance > MAX_SUMMARY_ROWS:
                evidence["" if word_index is None else cells[word_index]][index] = False
                continue
            is_footer = is_end and index > record_indices[-1]
            if word_index is None:
                evidence[""][index] = self._is_aggregate(
                    cells, group, 2, is_partial=not is_start and previous < 0
                ) or (is_footer and self._is_aggregate(cells, records, 2, is_partial=not is_start))
                continue
            label = cells[word_index]
            words = {label, *re.findall(r"\w+", label)}
            is_total = not words.isdisjoint(TOTAL_WORDS)
            amount_cells = [""] * (word_index + 1) + cells[word_index + 1 :]
            has_only_amounts = _has_only_amounts(amount_cells)
            is_leading = has_only_amounts and not any(cells[:word_index])
            is_outlier = (
                is_total
                and is_leading
                and any(
                    amount > maximums[cell_index]
                    for cell_index, amount in self._parse_amounts(cells[: len(columns)])
                )
            )
            is_at_edge = is_footer or (is_start and is_total and index < record_indices[0])
            has_neighbor = any(
                candidates.get(other) == word_index and table[other][word_index] != label
                for other in (index - 1, index + 1)
            )
            has_id = any(re.search(r"\d", cell) for cell in cells[:word_index])
            is_name = not words.isdisjoint(AMBIGUOUS_WORDS)
            has_unusual_blank = any(
                is_full and not cell for cell, is_full in zip(cells, is_full_column, strict=False)
            )
            has_blank_evidence = has_unusual_blank and (
                (is_leading and not is_name) or (is_total and has_only_amounts and not has_id)
            )
            phrase = re.sub(r"^\W+|\W+$", "", label)
            if phrase in CATEGORY_WORDS or (phrase not in SUMMARY_WORDS and re.search(r"\W", phrase)):
                is_summary = self._is_aggregate(
                    amount_cells, group, 2, is_partial=not is_start and previous < 0
                ) or (
                    is_at_edge
                    and self._is_aggregate(amount_cells, records, 2, is_partial=not (is_start and is_end))
                )
            else:
                is_frequent = label_counts[label] >= MIN_CATEGORY_ROWS and 4 * label_counts[label] > len(
                    table
                )
                has_position_evidence = is_leading and (has_neighbor or (is_at_edge and not is_name))
                is_summary = (
                    phrase in SUBTOTAL_WORDS
                    or (not is_frequent and (is_outlier or has_position_evidence))
                    or (
                        not is_name
                        and self._is_aggregate(amount_cells, group, 2, allow_mean=is_leading or not is_total)
                    )
                )
            evidence[label][index] = len(self._headers) > 1 and (has_blank_evidence or is_summary)
        for has_evidence in evidence.values():
            if 2 * sum(has_evidence.values()) > len(has_evidence):
                yield from has_evidence
        if is_end and is_start and self._is_aggregate(table[-1], table[:-1], MIN_UNLABELED_TERMS):
            # With `skip_footer` set, a row that starts with a numeric id is a record whose value equals a sum.
            leading_cells = table[-1][: self._first_index + 1]
            has_id = leading_cells[-1].isdigit() and not self._is_aggregate(leading_cells, table[:-1], 2)
            if not (has_id and self._options.skip_footer):
                yield len(table) - 1

    def _find_words_among_ids(self, table: Sequence[list[str]]) -> Iterator[int]:
        """Yield the rows that have a word and then only numbers, if most rows start with an id, a date or a number."""
        first = self._first_index
        known_values = self._missing_codes | self._declared_values[first]
        indices = [
            index
            for index, cells in enumerate(table)
            if not re.search(r"\d", cells[first]) and cells[first] not in known_values
        ]
        id_count = sum(cells[first] not in known_values for cells in table) - len(indices)
        if not indices or id_count < max(MIN_UNLABELED_TERMS, 2 * len(indices)):
            return
        # In a column of free text or of codes, such as 12 or ABCD, some records start with a word.
        summaries = [
            index
            for index in indices
            if _has_only_amounts(table[index][first + 1 :]) and any(table[index][first + 1 :])
        ]
        is_full_column = [
            all(cells[column_index] for cells in table if re.search(r"\d", cells[first]))
            for column_index in range(len(self._headers))
        ]
        is_footer = indices[0] + len(indices) == len(table)
        for index in summaries:
            cells = table[index]
            has_unusual_blank = any(
                is_full and not cell for is_full, cell in zip(is_full_column, cells, strict=False)
            )
            if has_unusual_blank or is_footer:
                yield index

    def _find_footer_statistics(self, table: Sequence[list[str]]) -> Iterator[int]:
        """Yield the last rows that state a statistic of a column, under that column or beside a label."""
        for count in range(min(MAX_SUMMARY_ROWS, len(table) - MIN_UNLABELED_TERMS), 0, -1):
            if self._is_statistic(table[-count], table[:-count]):
                yield len(table) - count

    def _is_statistic(self, cells: Sequence[str], records: Sequence[list[str]]) -> bool:
        """Return whether `cells` have a new label, and a number that is a rounded mean or median of `records`."""
        label = self._get_label(cells)
        amounts = list(self._parse_amounts(cells[: len(self._headers)]))
        if (
            not amounts
            or re.search(r"\d", label)
            or any(self._get_label(row) == label for row in records[-100:])
        ):
            return False
        if any(label in values for values in self._declared_values.values()):
            return False
        words = re.findall(r"\w+", label)
        has_word = len(words) > 1 and not set(words).isdisjoint(set(STATISTIC_WORDS) - set(CATEGORY_WORDS))
        for index, amount in amounts:
            digit_count = self._count_decimals(cells[index])
            named_indices = [
                other for other, header in enumerate(self._headers) if header and header in label
            ]
            for column_index in [index, *named_indices] if has_word else [index]:
                column = [row[column_index] for row in records]
                if not has_word and digit_count <= max(map(self._count_decimals, set(column))):
                    continue  # without a word, only the additional decimals of a mean tell it from a record
                terms = [term for _, term in self._parse_amounts(column)]
                if len(terms) >= MIN_UNLABELED_TERMS and any(
                    abs(statistic(terms) - amount) <= 0.5 / 10**digit_count
                    for statistic in (statistics.fmean, statistics.median)
                ):
                    return True
        return False

    def _count_decimals(self, cell: str) -> int:
        return sum(map(str.isdigit, cell.partition(self._options.decimal_mark)[2][:15]))

    def _is_aggregate(
        self,
        cells: Sequence[str],
        group: Sequence[list[str]],
        min_terms: int,
        *,
        allow_mean: bool = False,
        is_partial: bool = False,
    ) -> bool:
        """Return whether at least half of the numbers in `cells` are column sums of `group`.

        With `allow_mean`, a mean also matches. With `is_partial`, `group` lacks rows, so a larger sum also matches.
        """
        matches = []
        for index, amount in self._parse_amounts(cells[: len(self._headers)]):
            terms = [value for _, value in self._parse_amounts([row[index] for row in group])]
            if sum(term > 0 for term in terms) < min_terms or min(terms) < 0:
                matches.append(False)
                continue
            total = sum(terms)
            tolerance = 1e-6 * (total - max(terms))  # so that a repeat of one large term does not match
            is_sum = amount > max(terms) and (
                abs(amount - total) <= tolerance or (is_partial and amount > total)
            )
            is_mean = min(terms) < max(terms) and math.isclose(amount, total / len(terms), rel_tol=2e-3)
            matches.append(is_sum or (allow_mean and is_mean))
        return any(matches) and 2 * sum(matches) >= len(matches)

    def _parse_amounts(self, cells: Sequence[str]) -> Iterator[tuple[int, float]]:
        """Yield the index and the approximate value of each number in `cells`."""
        mark = self._options.decimal_mark
        for index, cell in enumerate(cells):
            if AMOUNT_PATTERN.fullmatch(cell):
                try:
                    yield index, float(re.sub(rf"[^-\de{mark}]", "", cell).replace(",", "."))
                except ValueError:
                    continue


def select_table_records(record_filter: RecordFilter, rows: Sequence[Row]) -> list[Row]:
    """Return the records among all `rows` of a table, or raise `DataError` if one of them may not be a record."""
    record_filter.validate_skipped_rows(rows, is_start=True, is_end=True)
    records = record_filter.select_records(rows)
    record_filter.validate_records(records, is_start=True, last_number=rows[-1].last_number if rows else None)
    return records


def _format_labels(labels: Sequence[str]) -> str:
    return mark_private(format_toml_value(list(dict.fromkeys(labels))[:MAX_LISTED_LABELS]))


def _normalize_values(values: Sequence[object]) -> set[str]:
    return {normalize_text(str(value)) for value in values}


def _is_numeric(cell: str) -> bool:
    """Return whether `cell` is a number, a date or a time."""
    return bool(AMOUNT_PATTERN.fullmatch(cell) or re.fullmatch(r"\d[-\d/.:tz+ ]+", cell))


def _has_only_amounts(cells: Sequence[str]) -> bool:
    return all(AMOUNT_PATTERN.fullmatch(cell) or not re.search(r"\w", cell) for cell in cells)


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
