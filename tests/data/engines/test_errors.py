"""Invalid URLs, invalid cells, and tables that change or fail after they were loaded."""

import datetime
import functools
import importlib.util
import logging
import math
import traceback

import pytest

import veilsum
from tests import studies
from tests.aggregates.columns import make_column_reference, make_source_column
from tests.data.helpers import ID_COLUMN, UNIT_ID, count_by_category
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.features import fetch_matrix_with_units
from veilsum.aggregates.grouped import CountBlock, GroupedSums, SumBlock
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.config.schema import DataSource
from veilsum.data.loader import load_dataset
from veilsum.errors import DataError, Error, QueryError, StudyError
from veilsum.sql.expressions import Expr

pytestmark = pytest.mark.xdist_group("engines")

SECRET = "Zhang-San"


def load_url(url, *columns):
    return load_dataset(DataSource(None, columns, url=url))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@localhost/db?table=t",
        "postgresql://me:hunter2/x@localhost/db?table=t",
        "postgresql://me@localhost/db?table=t&password=hunter2",
        "postgresql://me@localhost/db?table=t&%70assword=hunter2",
    ],
)
def test_password_in_url_is_rejected_and_not_quoted(tmp_path, url):
    path = studies.write_study(tmp_path)
    studies.replace_in_file(path, "data.csv", url)
    with pytest.raises(StudyError, match="PGPASSWORD") as raised:
        veilsum.Study.load(path)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "extra"), [("postgresql:///db?table=t", "postgres"), ("spark+table://t", "spark")]
)
def test_missing_extra_error_names_the_install_command(monkeypatch, url, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _name: None)
    with pytest.raises(DataError, match=rf'pip install "\.\[{extra}\]"'):
        load_url(url)


def test_invalid_urls_and_columns_are_rejected(postgres, monkeypatch):
    url = postgres.create_table("kept", {"x": "int", "j": "jsonb"}, [(1, "{}")])
    for invalid_url, columns, message in [
        (url.replace("postgresql", "mysql"), [], "cannot be read from 'mysql'"),
        (postgres.base_url, [], "must set table once"),
        (f"{url}&options=x", [], "only sslmode"),
        (f"{url}&sslmode=prefer", [], "may not protect"),
        (postgres.get_table_url("absent"), [], "does not exist"),
        (postgres.get_table_url("kept; DROP TABLE kept"), [], "cannot be loaded|does not exist"),
        (url, [make_source_column("y")], "no column 'y'"),
        (url, [make_source_column("j", "text")], "its type, jsonb"),
        (url, [make_source_column("x", "date", formats=("%d %b %Y",))], "the format"),
    ]:
        with pytest.raises(DataError, match=message):
            load_url(invalid_url, *columns)
    assert load_url(url).compute_sums(GroupedSums((CountBlock(1),))).tolist() == [1]
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    with pytest.raises(DataError) as raised:
        load_url(url)
    assert "password authentication failed" in raised.value.redacted_message
    assert "hunter2" not in str(raised.value)


def test_only_the_url_can_weaken_tls(monkeypatch):
    postgres_module = pytest.importorskip("veilsum.data.engines.postgres")
    monkeypatch.setenv("PGSSLMODE", "disable")
    url = "postgresql://me@db.invalid/d?table=t"  # only parsed
    assert postgres_module.parse_url(url)[1]["sslmode"] == "verify-full"
    assert postgres_module.parse_url(f"{url}&sslmode=require")[1]["sslmode"] == "require"


def test_invalid_cell_is_rejected_and_redacted(engine):
    with pytest.raises(DataError, match=f"column 'x': '{SECRET}' is not a number") as raised:
        engine.load_table({"x": ["1", SECRET]}, (make_source_column("x"),))
    assert SECRET not in raised.value.redacted_message


def test_row_without_id_is_rejected(postgres):
    with pytest.raises(DataError, match="1 of its rows cannot be given to a person"):
        load_url(postgres.create_table("nameless", {"id": "text"}, [("a",), (" ",)]), ID_COLUMN)


INVALID_CELLS = [
    SECRET,
    "1e",
    "--1",
    "1_0",
    "0x10",
    "1d",
    "1e99999x",
    "9" * 2000 + "x",
    "\\",
    "2021-02-29",
    "2020-13-01",
    "0000-00-00",
    "31/02/2020",
    "99/99/9999",
    "\u0301" * 99,
    "٣",
]
LIVE_COLUMNS = (
    make_source_column("n"),
    make_source_column("b", "bool"),
    make_source_column("d", "date"),
    make_source_column("f", "date", formats=("%d/%m/%Y",)),
    ID_COLUMN,
)
NON_NULL_COUNTS = GroupedSums(
    (
        CountBlock(1),
        *(CountBlock(1, make_column_reference(column.name, column.kind)) for column in LIVE_COLUMNS[:-1]),
    )
)


def test_invalid_cells_added_after_loading_are_null(engine, tmp_path):
    initial_cells = {"n": ["1"], "b": ["yes"], "d": ["2020-02-29"], "f": ["29/02/2020"], "id": ["a"]}
    added_cells = dict.fromkeys("nbdf", (*INVALID_CELLS, "1")) | {"id": [*"b" * len(INVALID_CELLS), None]}
    if engine.name == "postgres":
        url = engine.store_table(initial_cells)
        table = load_url(url, *LIVE_COLUMNS)
        engine.server.execute_sql(
            f"INSERT INTO {url.rpartition('=')[2]} TABLE {engine.store_table(added_cells).rpartition('=')[2]}"
        )
    else:
        engine.store_table(initial_cells).write.saveAsTable("growing")
        table = load_url("spark+table://growing", *LIVE_COLUMNS)
        engine.store_table(added_cells).write.insertInto("growing")
    assert table.compute_sums(NON_NULL_COUNTS).tolist() == [1 + len(INVALID_CELLS), 1, 1, 1, 1]


def test_postgres_specific_values_convert(postgres):
    postgres.execute_sql(
        "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level1', deterministic = false)"
    )
    types = {"n": "numeric", "d": "date", "t": "text COLLATE blind", "k": "numeric"}
    rows = [("NaN", "infinity", "é", "1.5"), ("-Infinity", "4000-01-01 BC", "e", "1.50")]
    rows += [("1e400", "99999-01-01", "e", "1.50"), ("1e-400", "2020-02-29", None, "-0.0")]
    columns = (
        make_source_column("n"),
        make_source_column("d", "date"),
        make_source_column("t", "text"),
        make_source_column("k", "text"),
    )
    table = load_url(postgres.create_table("odd", types, rows), *columns)

    numbers = make_column_reference("n")
    years = Expr("truncate", "date", (make_column_reference("d", "date"),), "year")
    texts = make_column_reference("t", "text")
    decimals = make_column_reference("k", "text")
    assert count_by_category(table, numbers, (-math.inf, 0, math.inf)) == [1, 1, 1, 1]
    assert count_by_category(table, years, (datetime.date(2020, 1, 1),)) == [1, 3]
    assert count_by_category(table, texts, ("é", "e")) == [1, 2, 1]
    assert count_by_category(table, decimals, ("1.5", "1.50", "0")) == [1, 2, 1, 0]


def test_spark_specific_values_convert(spark):
    cells = "explode(array('é', 'e', 'E', CAST(X'20ff' AS STRING), CAST(X'e4b920' AS STRING), 'a' || chr(0)))"
    frame = spark.sql(f"SELECT t COLLATE UNICODE_CI_AI AS t FROM (SELECT {cells} AS t)").cache()
    aggregate = PartitionSelection(
        make_column_reference("t", "text"), delta=0.0, max_keys=9, max_contribution=1
    )
    values, totals = load_dataset(
        DataSource(None, (make_source_column("t", "text"),)), frame
    ).count_units_by_key(aggregate)
    assert dict(zip(values, totals.tolist(), strict=True)) == {"é": 1, "e": 2, "\ufffd": 2, "a\0": 1}
    assert frame.storageLevel.useMemory  # the owner's cache is left alone


def test_spark_depth_error_names_the_setting(spark):
    table = load_dataset(DataSource(None, (make_source_column("id"),)), spark.range(1))
    x = make_column_reference("id")
    nested = functools.reduce(lambda inner, _: Expr("least", "number", (inner, x)), range(70), x)
    with pytest.raises(QueryError, match=r"nested too deeply.*maxIterations"):
        table.validate_aggregate(GroupedSums((CountBlock(1, nested),)))


def test_validation_detects_lost_connection_or_table(postgres, monkeypatch):
    table = load_url(postgres.create_table("doomed", {"x": "int"}, [(1,)]), make_source_column("x"))
    count = GroupedSums((CountBlock(1),))
    table.validate_aggregate(count)
    assert table.compute_sums(count).tolist() == [1]
    with monkeypatch.context() as patch:
        patch.setenv("PGPASSWORD", "hunter2")
        with pytest.raises(Error, match="cannot be read"):
            table.validate_aggregate(count)
    postgres.execute_sql("DROP TABLE doomed")
    with pytest.raises(Error, match="cannot be read"):
        table.validate_aggregate(count)


def test_contribution_bound_holds_when_scans_differ(engine):
    """One unit has all 60 rows, with a new id in each scan."""
    if engine.name == "postgres":
        engine.server.execute_sql(
            "CREATE VIEW shifting AS SELECT (SELECT gen_random_uuid()) AS id, 1 AS x FROM generate_series(1, 60)"
        )
        data = engine.server.get_table_url("shifting")
    else:
        volatile_id = "reflect('java.lang.System', 'nanoTime') AS id"
        data = (
            engine.server.range(0, 1, 1, 1)
            .selectExpr(volatile_id)
            .selectExpr("id", "explode(array_repeat(1, 60)) AS x")
        )
    table = engine.open_table(data, (make_source_column("x"), ID_COLUMN))
    assert table.compute_sums(
        GroupedSums(
            (SumBlock(make_column_reference("x"), 0, 1, 600),), contribution_bound=RowBound(UNIT_ID, 2)
        )
    ).tolist() == [1200]


def test_engine_error_is_neither_raised_nor_logged(engine, monkeypatch):
    """The owner's own cast fails on a cell, in a column that loading need not read."""
    if engine.name == "postgres":
        name = engine.store_table({"x": ["1", SECRET]}).rpartition("=")[2]
        engine.server.execute_sql(f"CREATE VIEW failing AS SELECT x::int AS x FROM {name}")
        data = engine.server.get_table_url("failing")
    else:
        data = engine.store_table({"x": ["1", SECRET]}).selectExpr("CAST(x AS INT) AS x")
    table = engine.open_table(data, (make_source_column("x"),))
    logged = []
    monkeypatch.setattr(
        logging.Logger, "callHandlers", lambda _logger, record: logged.append(record.getMessage())
    )
    table.validate_aggregate(GroupedSums((SumBlock(make_column_reference("x"), 0, 1, 1),)))  # reads no row
    with pytest.raises(Error, match="cannot be read") as raised:
        table.compute_sums(GroupedSums((SumBlock(make_column_reference("x"), 0, 1, 1),)))
    assert raised.value.__context__ is None
    assert SECRET not in "".join([*traceback.format_exception(raised.value), *logged])


def test_row_access_is_rejected(postgres):
    table = load_url(
        postgres.create_table("unfetched", {"x": "int", "id": "int"}, [(1, 1)]),
        make_source_column("x"),
        ID_COLUMN,
    )
    for fetch in (
        table.fetch_matrix,
        lambda values: fetch_matrix_with_units(table, values, None, UNIT_ID),
    ):
        with pytest.raises(QueryError, match="only sums come back from PostgreSQL"):
            fetch([make_column_reference("x")])


def test_similar_ids_are_rejected_and_redacted(engine):
    with pytest.raises(DataError, match="'0ab and AB' differ only in letter case") as raised:
        engine.load_table({"id": ["AB", "c", "0ab"]}, (ID_COLUMN,))
    assert "0ab" not in raised.value.redacted_message
