"""Runs PostgreSQL and Spark for tests, reachable only from this machine, each in a temporary directory."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path
from unittest import mock

lazy import psycopg
lazy import pyspark
lazy from psycopg import sql
lazy from pyspark.sql import SparkSession

SUPERVISOR = Path(__file__).with_name("supervisor.py")
# For short runs, the optimizing compiler costs more time than it saves.
FAST_START_JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def find_postgres_bin_directory():
    """Return the directory of the server's programs, or None. On Debian it is not on the PATH."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return initdb and Path(initdb).resolve().parent


class PostgresServer:
    def __init__(self, directory, password):
        self.password = password
        self.base_url = f"postgresql://owner@{urllib.parse.quote(str(directory), safe='')}/postgres"

    def get_table_url(self, create_table):
        return f"{self.base_url}?table={urllib.parse.quote(create_table)}"

    def open_connection(self):
        return psycopg.connect(self.base_url, password=self.password, autocommit=True)

    def execute_sql(self, statement):
        with self.open_connection() as connection:
            connection.execute(statement)

    def create_table(self, name, types, rows):
        """Create a table with the SQL `types` by header, insert `rows`, and return the table's URL."""
        columns = sql.SQL(", ").join(
            sql.Identifier(header) + sql.SQL(f" {sql_type}") for header, sql_type in types.items()
        )
        with self.open_connection() as connection:
            connection.execute(sql.SQL("CREATE TABLE {} ({})").format(sql.SQL(name), columns))
            with connection.cursor().copy(f"COPY {name} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            connection.execute(f"ANALYZE {name}")
        return self.get_table_url(name)


@contextlib.contextmanager
def run_postgres(*settings):
    """Run a server on a Unix socket in a private directory, with its password in PGPASSWORD."""
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    password = secrets.token_hex()
    with tempfile.TemporaryDirectory(dir="/tmp") as name, mock.patch.dict(os.environ, PGPASSWORD=password):
        directory = Path(name)  # under /tmp, because a socket's path must be short
        (directory / "password").write_text(password)
        if user:
            shutil.chown(directory, user)
            shutil.chown(directory / "password", user)

        bin_directory = find_postgres_bin_directory()
        run_options = {"cwd": directory, "user": user, "stdout": subprocess.DEVNULL}
        initdb_options = ["-N", "-Uowner", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "--no-locale"]
        subprocess.run([bin_directory / "initdb", "-Ddata", *initdb_options], check=True, **run_options)
        options = ["listen_addresses=", f"unix_socket_directories={directory}", "fsync=off", *settings]
        command = [bin_directory / "postgres", "-Ddata", *(f"--{option}" for option in options)]
        # The supervisor's stdin closes when this block exits or this process dies.
        with subprocess.Popen(
            [sys.executable, "-I", SUPERVISOR, directory, user or "", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
        ) as supervisor:
            while subprocess.run(
                [bin_directory / "pg_isready", "-h", directory, "-Uowner"], **run_options
            ).returncode:
                assert supervisor.poll() is None, "PostgreSQL did not start"
                time.sleep(0.05)
            yield PostgresServer(directory, password)


@contextlib.contextmanager
def run_spark(jvm_options=FAST_START_JVM_OPTIONS):
    """Run a driver and two executors, each in its own process."""
    with tempfile.TemporaryDirectory() as home:  # workers write under SPARK_HOME
        for subdirectory in ("bin", "jars", "python"):
            Path(home, subdirectory).symlink_to(Path(pyspark.__file__).with_name(subdirectory))
        Path(home, "RELEASE").touch()
        environment = {
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_HOME": home,
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
            "SPARK_SCALA_VERSION": "2.13",
        }
        settings = {
            "spark.master": "local-cluster[2,1,1024]",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.log.level": "OFF",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.master.rest.enabled": "false",
            "spark.driver.extraJavaOptions": jvm_options,
            "spark.executor.extraJavaOptions": jvm_options,
            "spark.local.dir": f"{home}/local",
            "spark.sql.warehouse.dir": f"{home}/warehouse",
            "spark.sql.shuffle.partitions": "2",
            "spark.task.maxFailures": "1",
        }
        with mock.patch.dict(os.environ, environment):
            session = SparkSession.builder.config(map=settings).getOrCreate()
        try:
            yield session
        finally:
            session.stop()
