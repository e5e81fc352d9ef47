"""The rows on which a release is simulated: generated from assumptions, or read from a synthetic or public file."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from duckdb import Error as DuckDBError
from msgspec.structs import replace

from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.regression.evaluation import EvaluationRequest
from veilsum.analyses.regression.requests import CoxRequest, PoissonRequest, RegressionRequest
from veilsum.analyses.survival.kaplan_meier import SurvivalRequest
from veilsum.analyses.table1 import Table1Request
from veilsum.config.columns import select_required_declarations
from veilsum.config.identity import RequestRecord
from veilsum.config.requests import Request
from veilsum.config.schema import SITE_COLUMN, DataSource, StudyConfig
from veilsum.data import loader
from veilsum.data.dataset import Table
from veilsum.data.duckdb import open_connection
from veilsum.errors import DataError, InputError
from veilsum.simulation.assumptions import AssumedValues, ColumnAssumption, list_categories, parse_assumptions
from veilsum.simulation.synthetic_rows import (
    RowModel,
    convert_to_source_columns,
    generate_dataset,
    load_converted_values,
)
from veilsum.sql.expressions import find_column, normalize_name

# Above these row counts, each synthetic row represents several rows.
MAX_QUERY_ROWS = 100_000
ANALYSIS_ROWS = 2**14
MODEL_CORRELATION = 0.35  # gives a model of three features an AUC of about 0.75
MAX_CONVERTED_ROWS = 200_000  # of a synthetic file; these first rows represent the rest

_SYNTHETIC_MARK = "synthetic"  # the extra column of a CSV file that `veilsum synthesize` wrote


class SimulatedRows(NamedTuple):
    """Tables that together represent a study's rows.

    Attributes:
        config: The study, with its columns as the tables hold them.
        tables: The tables. There are several if a file is divided by the sites' filters.
        row_count: The number of rows in them.
    """

    config: StudyConfig
    tables: Sequence[Table]
    row_count: int


class Population:
    """The rows that predictions assume.

    Args:
        config: The study.
        assume: Assumed rates, means and effects, from which rows are generated.
        data: A file of synthetic or public rows to use instead.

    Attributes:
        assumptions: `assume`, by column name.
        data: The file, if there is one.
    """

    def __init__(
        self, config: StudyConfig, assume: AssumedValues | None = None, data: Path | None = None
    ) -> None:
        if assume and data is not None:
            raise InputError("Pass assume or data, but not both: the rows of data replace the assumptions.")
        if data is not None and not data.is_file():
            raise InputError(f"data is {data}, which is not a file. Check its path.")
        self.assumptions: Mapping[str, ColumnAssumption] = parse_assumptions(config, assume or {})
        self.data = data

    def load_rows(self, config: StudyConfig, requests: Sequence[Request], row_count: int) -> SimulatedRows:
        """Return rows with the columns of `requests`, to represent `row_count` rows.

        Raises:
            DataError: If the file cannot be read, or lacks a column.
        """
        if self.data is not None:
            return _read_rows(config, _list_columns(config, requests), self.data)
        is_query = isinstance(requests[0], QueryRequest)
        if is_query or isinstance(requests[0], Table1Request):
            # A quantile's selection needs each row to represent a whole number of rows.
            table_size = round(
                row_count / math.ceil(row_count / (MAX_QUERY_ROWS if is_query else ANALYSIS_ROWS))
            )
        elif isinstance(requests[0], RegressionRequest | EvaluationRequest):
            # A fit reads its rows at every step. Only power needs enough rows to hold an effect precisely.
            table_size = ANALYSIS_ROWS // (2 if self.list_assumed_predictors(config, requests[0]) else 4)
        else:
            table_size = ANALYSIS_ROWS
        time_columns = {}
        count_columns = set()
        for request in requests:
            if isinstance(request, SurvivalRequest | CoxRequest):
                event = (
                    find_column(config.columns, request.event) if _is_column(config, request.event) else None
                )
                if event and len(list_categories(event)) == 2 and _is_column(config, request.time):
                    time_columns[event.name] = find_column(config.columns, request.time).name
            elif isinstance(request, PoissonRequest):
                count_columns.add(find_column(config.columns, request.target).name)
        treatments = {
            find_column(config.columns, request.treatment).name
            for request in requests
            if isinstance(request, RegressionRequest)
            and _is_column(config, request.treatment or "")
            and request.treatment
        }
        correlation = self._choose_correlation(config, requests[0], row_count)
        model = RowModel(self.assumptions, correlation, time_columns, count_columns, treatments)

        generated_names = {*self.assumptions, *time_columns, *time_columns.values(), *count_columns}
        if not is_query:
            # A column that is derived from several would have an arbitrary distribution.
            generated_names |= {
                name
                for name, column in config.columns.items()
                if len(column.value.get_column_names()) > 1 and (list_categories(column) or column.bounds)
            }
        config = convert_to_source_columns(config, generated_names)
        names = _list_columns(config, requests)
        while (
            predictors := {
                predictor
                for name in names & self.assumptions.keys()
                for predictor in self.assumptions[name].effects
            }
            - names
        ):
            names |= predictors
        return SimulatedRows(config, [generate_dataset(config, names, table_size, model)], table_size)

    def count_rows(self, config: StudyConfig) -> int:
        """Return the number of rows that the file gives the study."""
        assert self.data is not None
        return _read_rows(config, (), self.data, max_rows=None).row_count

    def list_assumed_predictors(self, config: StudyConfig, request: Request) -> set[str]:
        """Return the columns of `request` that have an assumed effect on another of its columns."""
        names = _list_columns(config, [request])
        return {
            predictor
            for name in names & self.assumptions.keys()
            for predictor in self.assumptions[name].effects
        } & names

    def _choose_correlation(self, config: StudyConfig, request: Request, row_count: int) -> float:
        if isinstance(request, QueryRequest):
            return 0.0
        if isinstance(request, EvaluationRequest):
            return MODEL_CORRELATION
        # Real features predict their target, which makes the noise matter more. Stated effects replace that guess.
        if isinstance(request, RegressionRequest) and not self.list_assumed_predictors(config, request):
            return MODEL_CORRELATION
        # Tests can detect this, so their efficiency can be measured, and it hardly changes an interval.
        return min(MODEL_CORRELATION, 5 / math.sqrt(row_count))


def _is_column(config: StudyConfig, text: str) -> bool:
    return normalize_name(text) in map(normalize_name, config.columns)


def _list_columns(config: StudyConfig, requests: Sequence[Request]) -> set[str]:
    """Return the columns that `requests` name, and those from which they are derived."""
    names = [name for request in requests for name in RequestRecord.from_request(config, request).columns]
    return set(select_required_declarations(config.declarations, names))


def _read_rows(
    config: StudyConfig, names: Collection[str], path: Path, max_rows: int | None = MAX_CONVERTED_ROWS
) -> SimulatedRows:
    """Read `path` as the study's own data is read or, if that fails, as the output of `veilsum synthesize`."""
    converted = _ConvertedFile.open(path)
    if converted and _SYNTHETIC_MARK in converted.headers and not _is_column(config, _SYNTHETIC_MARK):
        return converted.load_rows(config, names, max_rows)
    site_sources = [site.source for site in config.sites]
    candidates = [site_sources] if site_sources and all(source.where for source in site_sources) else []
    candidates.append([config.source])
    errors = []
    for sources in candidates:
        try:
            tables = [loader.load_dataset(_redirect_source(source, names, path)) for source in sources]
        except DataError as error:
            errors.append(error)
            continue
        counter = GroupedSums((CountBlock(1),), (), None)
        if row_count := sum(int(table.compute_sums(counter)[0]) for table in tables):
            return SimulatedRows(config, tables, row_count)
    if converted and converted.headers.keys() & map(normalize_name, config.columns):
        return converted.load_rows(config, names, max_rows)
    raise errors[-1] if errors else DataError(f"{path} has no rows.")


def _redirect_source(source: DataSource, names: Collection[str], path: Path) -> DataSource:
    """Return `source` at `path`, with only the columns in `names` and those that its filter needs."""
    required_names = {*names, *(source.where.get_column_names() if source.where else ())}
    columns = tuple(column for column in source.columns if column.is_unit_id or column.name in required_names)
    return replace(source, path=path, url=None, columns=columns or source.columns[:1])


class _ConvertedFile(NamedTuple):
    """A CSV or Parquet file whose headers are declared column names, and whose values are already recoded."""

    path: Path
    relation: Any
    headers: dict[str, int]  # the index of each normalized header

    @classmethod
    def open(cls, path: Path) -> _ConvertedFile | None:
        """Return the file, or None if it has another format."""
        connection = open_connection()
        try:
            if path.suffix.lower() == ".parquet":
                relation = connection.read_parquet(str(path))
            else:
                relation = connection.read_csv(
                    str(path), header=True, sep=",", quotechar='"', all_varchar=True
                )
        except DuckDBError:
            return None
        return cls(
            path, relation, {normalize_name(name): index for index, name in enumerate(relation.columns)}
        )

    def load_rows(self, config: StudyConfig, names: Collection[str], max_rows: int | None) -> SimulatedRows:
        try:
            if max_rows is None:
                return SimulatedRows(config, [], len(self.relation))
            rows = self.relation.limit(max_rows).fetchall()
        except DuckDBError:
            raise DataError(f"{self.path} is not a well-formed CSV or Parquet file.") from None
        if not rows:
            raise DataError(f"{self.path} has no rows.")
        values: dict[str, list[Any]] = {
            name: [row[self.headers[normalize_name(name)]] for row in rows]
            for name in names
            if normalize_name(name) in self.headers
        }
        for name, cells in values.items():
            # CSV output puts an apostrophe before text that a spreadsheet would take for a formula.
            escaped = {f"'{value}": value for value in config.columns[name].values}
            values[name] = [escaped.get(cell, cell) for cell in cells]
        if SITE_COLUMN in config.built_in_columns and SITE_COLUMN not in values:
            values[SITE_COLUMN] = [config.sites[index % len(config.sites)].name for index in range(len(rows))]
        for name in names:
            if name not in values and config.declarations[name].sql is None:
                raise DataError(f"{self.path} has no column {name!r}.")
        return SimulatedRows(config, [load_converted_values(config, values, range(len(rows)))], len(rows))
