"""One server of each engine for the whole session. Under xdist, the tests that use them share a worker."""

import importlib.util
import itertools
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.conftest import skip_outside_ci
from tests.data.engines import servers
from veilsum.config.schema import DataSource, ReadOptions
from veilsum.data.loader import load_dataset

POSTGRES_TYPES = {
    "double": "float8",
    "float": "float4",
    "int64": "int8",
    "string": "text",
    "bool": "bool",
    "date32[day]": "date",
    "timestamp[us, tz=UTC]": "timestamptz",
    "decimal128(12, 2)": "numeric",
}
_table_numbers = itertools.count()


@pytest.fixture(scope="session")
def postgres_installed():
    if not (servers.find_postgres_bin_directory() and importlib.util.find_spec("psycopg")):
        skip_outside_ci("needs PostgreSQL's server programs and psycopg")


@pytest.fixture(scope="session")
def postgres(postgres_installed):
    # Non-default settings, which would change the results of SQL that depended on them.
    settings = [
        "TimeZone=Asia/Tokyo",
        "DateStyle=German",
        "extra_float_digits=-3",
        "standard_conforming_strings=off",
    ]
    with servers.run_postgres(*settings) as server:
        yield server


@pytest.fixture(scope="session")
def spark_installed():
    if not ((shutil.which("java") or os.environ.get("JAVA_HOME")) and importlib.util.find_spec("pyspark")):
        skip_outside_ci("needs Java and pyspark")


@pytest.fixture(scope="session")
def spark(spark_installed):
    with servers.run_spark() as session:
        session.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
        yield session


class EngineHarness:
    """Stores a table in one engine, and loads it as a dataset."""

    def __init__(self, name, server, directory):
        self.name = name
        self.server = server
        self._directory = directory

    def store_table(self, columns):
        """Store `columns` in the engine, and return the `data` argument for `Study.load`."""
        rows = pa.table(columns)
        name = f"t{next(_table_numbers)}"
        if self.name == "postgres":
            types = {field.name: POSTGRES_TYPES[str(field.type)] for field in rows.schema}
            return self.server.create_table(name, types, zip(*rows.to_pydict().values(), strict=True))
        directory = self._directory / name
        directory.mkdir()
        half = len(rows) // 2  # a file for each executor
        pq.write_table(rows[:half], directory / "0.parquet")
        pq.write_table(rows[half:], directory / "1.parquet")
        return directory / "*.parquet" if self.name == "duckdb" else self.server.read.parquet(str(directory))

    def load_table(self, columns, source_columns, **read_options):
        return self.open_table(self.store_table(columns), source_columns, **read_options)

    def open_table(self, data, source_columns, **read_options):
        if self.name == "spark":
            return load_dataset(DataSource(None, source_columns, ReadOptions(**read_options)), data)
        path, url = (None, data) if self.name == "postgres" else (data, None)
        return load_dataset(DataSource(path, source_columns, ReadOptions(**read_options), url=url))


@pytest.fixture(scope="session", params=["postgres", "spark"])
def engine(request, tmp_path_factory):
    return EngineHarness(
        request.param, request.getfixturevalue(request.param), tmp_path_factory.mktemp("engine")
    )


@pytest.fixture(scope="session")
def duckdb_engine(tmp_path_factory):
    return EngineHarness("duckdb", None, tmp_path_factory.mktemp("duck"))
