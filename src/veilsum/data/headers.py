"""Finds a table's header row, and matches the declared columns to it."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from veilsum.config.schema import DataSource, SourceColumn
from veilsum.data.batches import RowUnit
from veilsum.errors import DataError, mark_private, suggest_name
from veilsum.sql.expressions import normalize_text

HEADER_SEARCH_LINES = 200
MAX_TITLE_DISTANCE = 10  # lines between a possible title and the header
PERSON_ID_PATTERN = re.compile(
    r"""
    (unique)?
    (patient|pat|pt|person|subject|subj|participant|respondent|user|customer|client|member|employee|student|individual)
    (u?id|identifier|no|nr|num|number|code|key)
    | patient | person | subject | participant | respondent
    | usubjid | pid | mrn | ssn | nhs(no|number) | medicalrecord(no|number)
    | (患者|病人|受试者|用户)(id|编号) | 病历号 | 身份证号码?
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class HeaderCandidate:
    """A row that may be the header.

    Attributes:
        cells: The text of its cells.
        start: The index of its first line.
        end: The index after its last line.
        delimiter: The delimiter that split it, or "" in a sheet.
    """

    cells: Sequence[str]
    start: int
    end: int
    delimiter: str = ""

    @property
    def nonblank_count(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def take_head[T](rows: Iterable[T], skip: int | None) -> list[T]:
    """Return the first `skip` of `rows`, and the rows after them that are searched for the header."""
    return list(itertools.islice(rows, (skip or 0) + HEADER_SEARCH_LINES))


def find_header(
    label: str, candidates: Iterable[HeaderCandidate], source: DataSource, unit: RowUnit
) -> HeaderCandidate:
    """Return the first of `candidates` that contains all columns of `source`.

    If none does, return the closest match, so that `find_column_indices` can name the column that it lacks.

    Raises:
        DataError: There are no candidates, or the first match may be a title. `label` names the table.
    """
    columns = source.columns
    skipped = []
    remaining = iter(candidates)
    for header in remaining:
        if has_all_columns(columns, header.cells):
            break
        skipped.append(header)
    else:
        if not skipped:
            raise DataError(f"{label} is empty. Even a table with no rows needs its header {unit}.")
        return max(skipped, key=lambda row: (count_matching_columns(columns, row.cells), row.nonblank_count))
    # A title such as "Age" contains all columns if that is the only declared column.
    if header.nonblank_count == 1 and source.read.skip is None:
        for other in itertools.takewhile(
            lambda row: row.start <= header.start + MAX_TITLE_DISTANCE, remaining
        ):
            if other.nonblank_count > 1 and has_all_columns(columns, other.cells):
                raise DataError(
                    f"{label}: {unit} {header.start + 1} or {unit} {other.start + 1} could be the header. "
                    f"Set skip under [read] to the number of {unit}s above the header."
                )
    return header


def is_person_id_header(header: str) -> bool:
    """Return whether `header` is named like a person's id. A bare "id" is not, because it often numbers rows."""
    return PERSON_ID_PATTERN.fullmatch(re.sub(r"[\W_]+", "", normalize_text(header))) is not None


def count_matching_columns(columns: Sequence[SourceColumn], headers: Sequence[str]) -> int:
    normalized_headers = set(map(normalize_text, headers))
    return sum(not normalized_headers.isdisjoint(_list_header_names(column)) for column in columns)


def has_all_columns(columns: Sequence[SourceColumn], headers: Sequence[str]) -> bool:
    return count_matching_columns(columns, headers) == len(columns)


def find_column_indices(
    label: str, columns: Sequence[SourceColumn], headers: Sequence[str], hint: str = ""
) -> list[int]:
    """Return the index in `headers` of each column's `source`, or else of its name.

    Raises:
        DataError: A header is missing or duplicated. `label` names the table, and `hint` ends the message
            for a missing header.
    """
    normalized_headers = [normalize_text(header) for header in headers]
    indices = []
    for column in columns:
        name = next((name for name in _list_header_names(column) if name in normalized_headers), None)
        if name is None:
            raise create_missing_column_error(label, column, headers, hint)
        if (match_count := normalized_headers.count(name)) > 1:
            raise DataError(
                f"{label} has {match_count} columns headed {name!r}. For a delimited file or a sheet, list distinct "
                "names in header under [read], and set skip to pass over the header line. For another format, set "
                f"{_describe_header_setting(column)} to a unique header, if one has the same values. Otherwise no "
                "declaration can select one of these columns: they need distinct names."
            )
        indices.append(normalized_headers.index(name))
    return indices


def create_missing_column_error(
    label: str, column: SourceColumn, headers: Sequence[str], hint: str = ""
) -> DataError:
    sentences = [f"{label} has no column {column.source!r}."]
    if suggestion := suggest_name(
        column.source, [header.strip()[:60] for header in headers if header.strip()]
    ):
        # In a file with no header line, `headers` are the cells of a row.
        sentences.append(mark_private(suggestion))
    sentences.append(f"Set {_describe_header_setting(column)} to its header.")
    if hint:
        sentences.append(hint)
    return DataError(" ".join(sentences))


def _describe_header_setting(column: SourceColumn) -> str:
    return "`column` of the unit" if column.is_unit_id else f"`source` of {column.name!r}"


def _list_header_names(column: SourceColumn) -> list[str]:
    """Return the normalized headers that `column` matches, in order of preference."""
    names = [column.source] if column.is_unit_id else [column.source, column.name]
    return [normalize_text(name) for name in names]
