"""The spill directory: its permissions, removal of stale directories, and recovery after deletion."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import duckdb
import pytest
import sqlglot

from veilsum.data import duckdb as duckdb_
from veilsum.data import temp_directory
from veilsum.data.duckdb import (
    DUCKDB_SETTINGS,
    DuckDBEngine,
    _DuckDBInstance,
    get_temp_directory,
    open_connection,
)
from veilsum.errors import Error
from veilsum.sql.builder import EngineQuery

ROW_COUNT = 3_000_000  # 24 MB of distinct values
MEMORY_LIMIT = "16MB"
VALUE_SQL = "i * i * 997"
EXPECTED_SUM = 997 * (ROW_COUNT - 1) * ROW_COUNT * (2 * ROW_COUNT - 1) // 6  # the sum of squares
CREATE_TABLE = f"CREATE TEMP TABLE loaded AS SELECT {VALUE_SQL} AS x FROM range({ROW_COUNT}) t(i)"
STALE_NAME = temp_directory.NAME_PREFIX + "0" * 32
SPILLING_SCRIPT = f"""
from veilsum.data.duckdb import get_temp_directory, open_connection
connection = open_connection()
connection.execute("SET threads = 1")
connection.execute({CREATE_TABLE!r})
print(get_temp_directory(), flush=True)
input()
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self/fd or POSIX ACLs")


@pytest.fixture
def start_database(tmp_path, monkeypatch):
    """Return a function that replaces the process's database with one that spills under `tmp_path`."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("VEILSUM_MEMORY", MEMORY_LIMIT)
    monkeypatch.setitem(DUCKDB_SETTINGS, "threads", 1)
    with ExitStack() as stack:
        stack.callback(os.umask, os.umask(0))

        def start_instance(*, use_descriptor=True):
            if not use_descriptor:  # as on macOS
                monkeypatch.setattr(temp_directory, "DESCRIPTOR_DIRECTORY", tmp_path / "missing")
            database = _DuckDBInstance()
            stack.callback(database.connection.close)
            monkeypatch.setattr(duckdb_, "_get_instance", lambda pid: database)
            return get_temp_directory()

        yield start_instance


def create_spilled_table():
    connection = open_connection()
    connection.execute(CREATE_TABLE)
    assert list(get_temp_directory().glob("*.tmp"))
    return DuckDBEngine(connection, ROW_COUNT)


def compute_sum(table):
    query = EngineQuery(sqlglot.parse_one("SELECT CAST(SUM(x) AS TEXT) AS total FROM loaded"), {})
    return int(table.run_query("sum", lambda: query)["total"][0])


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def delete_files(directory):
    for path in directory.iterdir():
        path.unlink()


@linux_only
def test_spill_files_are_owner_only_under_any_umask(start_database, tmp_path):
    try:
        os.setxattr(tmp_path, "system.posix_acl_access", temp_directory.OWNER_ONLY_ACL)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        pytest.skip("needs a file system with POSIX ACLs")
    directory = start_database()
    table = create_spilled_table()
    assert compute_sum(table) == EXPECTED_SUM
    assert get_mode(directory) == 0o700
    assert {get_mode(path) for path in directory.iterdir()} == {0o600}


@pytest.mark.parametrize("use_descriptor", [True, False])
@pytest.mark.parametrize("delete", [shutil.rmtree, delete_files])
@pytest.mark.parametrize("spill_first", [True, False])
def test_queries_and_loads_work_after_deletion(start_database, use_descriptor, delete, spill_first):
    directory = start_database(use_descriptor=use_descriptor)
    old_table = create_spilled_table() if spill_first else None

    delete(directory)

    if old_table:
        assert compute_sum(old_table) == EXPECTED_SUM
    assert compute_sum(create_spilled_table()) == EXPECTED_SUM
    assert get_mode(get_temp_directory()) == 0o700


def test_closing_a_table_after_deletion_leaves_other_tables_readable(start_database):
    directory = start_database()
    closed_table = create_spilled_table()
    open_table = create_spilled_table()
    shutil.rmtree(directory)
    del closed_table
    assert compute_sum(open_table) == EXPECTED_SUM


@linux_only
@pytest.mark.parametrize("replaced", [True, False])
def test_running_statement_never_spills_to_the_deleted_path(start_database, replaced):
    directory = start_database()
    connection = open_connection()
    shutil.rmtree(directory)
    if replaced:
        directory.mkdir()

    with pytest.raises(duckdb.IOException):
        connection.execute(CREATE_TABLE)

    assert compute_sum(create_spilled_table()) == EXPECTED_SUM
    assert get_temp_directory() != directory
    assert directory.exists() == replaced
    assert not list(directory.glob("*"))


@linux_only
def test_query_is_retried_if_directory_is_deleted_after_the_check(start_database, monkeypatch):
    directory = start_database()
    connection = open_connection()
    connection.execute("SET memory_limit = '48MB'")
    connection.execute(
        f"CREATE TEMP VIEW loaded AS SELECT DISTINCT {VALUE_SQL} AS x FROM range({ROW_COUNT}) t(i)"
    )
    table = DuckDBEngine(connection, ROW_COUNT)
    prepare = table._prepare_statement

    def prepare_then_delete(statement):
        prepare(statement)
        shutil.rmtree(directory)

    monkeypatch.setattr(table, "_prepare_statement", prepare_then_delete)
    assert compute_sum(table) == EXPECTED_SUM


def test_replaced_directory_is_rejected_without_descriptor_alias(start_database):
    directory = start_database(use_descriptor=False)
    table = create_spilled_table()
    shutil.rmtree(directory)
    directory.mkdir(mode=0o700)
    with pytest.raises(Error, match="replaced by another process"):
        compute_sum(table)
    assert not list(directory.iterdir())


def test_missing_parent_directory_raises_error_until_it_is_restored(start_database, tmp_path):
    start_database()
    shutil.rmtree(tmp_path)
    with pytest.raises(Error, match="Set TMPDIR"):
        open_connection()
    tmp_path.mkdir()
    assert compute_sum(create_spilled_table()) == EXPECTED_SUM


def test_directory_is_removed_at_next_start_only_after_its_process_dies(start_database, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", SPILLING_SCRIPT]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        directory = Path(process.stdout.readline().strip())
        start_database()
        assert list(directory.glob("*.tmp"))
        process.kill()
    assert list(directory.glob("*.tmp"))
    start_database()
    assert not directory.exists()


def test_restored_directory_is_locked_as_systemd_tmpfiles_expects(start_database):
    shutil.rmtree(start_database())
    descriptor = os.open(get_temp_directory(), os.O_RDONLY)
    try:
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)


def test_directory_removed_before_it_is_locked_is_created_again(start_database, tmp_path, monkeypatch):
    flock = fcntl.flock

    def remove_stale_then_lock(descriptor, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        temp_directory.remove_stale_directories(tmp_path)
        assert not list(tmp_path.iterdir())
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", remove_stale_then_lock)
    assert [start_database()] == list(tmp_path.iterdir())


def test_cleanup_skips_directory_of_another_user(tmp_path, monkeypatch):
    directory = tmp_path / STALE_NAME
    directory.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
        temp_directory.remove_stale_directories(tmp_path)
    assert not list(directory.iterdir())
    temp_directory.remove_stale_directories(tmp_path)
    assert not directory.exists()


def test_cleanup_skips_symlinks_and_other_names(tmp_path):
    for name in ("veilsum-a1b2c3d4", "veilsum-spill-notes"):
        (tmp_path / name).mkdir()
    (tmp_path / STALE_NAME).symlink_to(tmp_path / "veilsum-spill-notes")
    expected_paths = set(tmp_path.rglob("*"))
    temp_directory.remove_stale_directories(tmp_path)
    assert set(tmp_path.rglob("*")) == expected_paths
