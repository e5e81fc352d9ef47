"""The ledger under concurrency and crashes, replays of named releases, and changes to the study file."""

import contextlib
import json
import sqlite3
import subprocess
import sys
from decimal import Decimal

import pytest

from tests import studies
from veilsum import BudgetExceeded, LedgerError, QueryError, Study

COUNT_SQL = "SELECT COUNT(*) AS n FROM data"
MEAN_SQL = "SELECT AVG(age) AS age FROM data"
LARGE_ROWS = {name: cells * 50 for name, cells in studies.ROWS.items()}  # Enough for a mean that is not null.

QUERY_SCRIPT = """
import sys, veilsum
study = veilsum.Study.load(sys.argv[1])
print(flush=True)
sys.stdin.read()
try:
    print(study.query("SELECT SUM(gain) AS gain FROM data", 0.1, name=sys.argv[2] or None).rows[0]["gain"])
except veilsum.BudgetExceeded:
    print("refused")
"""

# For each N, a child process is killed at its Nth event: before a statement that writes, or after a noise draw.
CRASH_SCRIPT = """
import itertools, os, sqlite3, sys, veilsum
from veilsum import trust
from veilsum.study import Study

def run_until_crash(crash_index):
    event_indices = itertools.count()
    connect = sqlite3.connect
    add_noise = trust.add_noise
    def count_event(*_):
        if next(event_indices) == crash_index:
            os.kill(os.getpid(), 9)
    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(lambda sql: sql.startswith(("COMMIT", "INSERT", "UPDATE")) and count_event())
        return connection
    def add_noise_and_log(*arguments):
        vector = add_noise(*arguments)
        os.write(1, f"{crash_index} noised\\n".encode())
        count_event()
        return vector
    sqlite3.connect = connect_with_trace
    trust.add_noise = add_noise_and_log
    Study.load(f"{sys.argv[1]}/{crash_index}/study.toml").query("SELECT COUNT(*) FROM data", 0.1)
    os.write(1, f"{crash_index} answered\\n".encode())
    os._exit(0)

for crash_index in range(int(sys.argv[2])):
    if os.fork() == 0:
        run_until_crash(crash_index)
    if os.wait()[1] == 0:
        break
"""


def run_concurrent_queries(path, process_count, release_name=""):
    """Start one query in each process at the same moment, and return what each printed."""
    command = [sys.executable, "-c", QUERY_SCRIPT, path, release_name]
    processes = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for _ in range(process_count)
    ]
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.enter_context(process).stdout.readline()
        for process in processes:
            process.stdin.close()
        return [process.stdout.read().strip() for process in processes]


@pytest.mark.parametrize("sites", [0, 3])
def test_exactly_four_of_seven_concurrent_processes_succeed(tmp_path, sites):
    path = studies.write_study(tmp_path, budget="epsilon = 0.4", sites=sites)
    answers = run_concurrent_queries(path, 7)
    assert answers.count("refused") == 3
    study = Study.load(path)
    assert study.remaining.epsilon == 0
    recorded = [charge["answer"]["columns"]["gain"][0] for charge in study.charges]
    assert sorted(recorded) == sorted(float(answer) for answer in answers if answer != "refused")


def test_concurrent_requests_for_one_name_are_charged_once(tmp_path):
    path = studies.write_study(tmp_path, budget="epsilon = 0.1")
    answers = run_concurrent_queries(path, 4, "mean")
    assert len(set(answers)) == 1
    assert float(answers[0]) == Study.load(path).charges[0]["answer"]["columns"]["gain"][0]
    assert len(Study.load(path).charges) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_crash_never_leaves_noisy_output_without_charge(tmp_path):
    for crash_index in range(60):
        studies.write_study(tmp_path, budget="epsilon = 1").parent.rename(tmp_path / str(crash_index))
    process = subprocess.run(
        [sys.executable, "-c", CRASH_SCRIPT, tmp_path, "60"], capture_output=True, text=True, check=True
    )
    lines = [line.split() for line in process.stdout.splitlines()]
    last_index = int(lines[-1][0])
    noised_indices = {int(crash_index) for crash_index, _ in lines}
    assert lines[-1][1] == "answered"
    spent = [
        Study.load(tmp_path / str(crash_index) / "study.toml").spent.epsilon
        for crash_index in range(last_index + 1)
    ]
    assert all(spent[crash_index] == Decimal("0.1") for crash_index in noised_indices)
    assert spent == sorted(spent)
    assert spent[0] == 0
    assert len(noised_indices) > 2
    for crash_index in range(last_index):
        study = Study.load(tmp_path / str(crash_index) / "study.toml")
        was_answered = any(charge["answer"] for charge in study.charges)
        study.query("SELECT COUNT(*) FROM data", 0.1)
        assert study.spent.epsilon == Decimal("0.2" if was_answered else "0.1")


def test_charge_records_request_cost_and_answer(tmp_path):
    study = studies.load_study(tmp_path, rows=LARGE_ROWS, budget="epsilon = 1")
    result = study.query(MEAN_SQL, 0.5, name="mean", why="Table 1")
    (charge,) = study.charges
    assert (charge["name"], charge["why"], charge["epsilon"], charge["delta"]) == ("mean", "Table 1", 0.5, 0)
    assert charge["question"]["sql"] == MEAN_SQL
    assert "age clipped to [20, 100]" in charge["bounds"]
    assert charge["mechanism"].startswith("discrete Laplace, scale 2 ×")
    assert charge["answer"]["columns"]["age"] == [result.rows[0]["age"]]
    assert json.loads(json.dumps(charge)) == charge


def test_replay_is_free_and_reads_no_data(tmp_path):
    path = studies.write_study(tmp_path, rows=LARGE_ROWS, budget="epsilon = 0.5")
    first = Study.load(path).query(MEAN_SQL, 0.5, name="mean")
    (path.parent / "data.csv").unlink()
    replay = Study.load(path).query("select avg(AGE)  as age\nfrom data; -- again", "0.50", name="mean")
    assert (replay.rows, replay.date, replay.replayed, first.replayed) == (
        first.rows,
        first.date,
        True,
        False,
    )


def test_name_cannot_be_reused_for_different_request(tmp_path):
    path = studies.write_study(tmp_path, extra=f'[releases.later]\nsql = "{COUNT_SQL}"\nepsilon = 1')
    Study.load(path).query(f"{COUNT_SQL} WHERE old", 1, name="n")
    for sql, epsilon, name in [
        (COUNT_SQL, 1, "n"),
        (f"{COUNT_SQL} WHERE old", 2, "n"),
        (MEAN_SQL, 1, "later"),
    ]:
        with pytest.raises(QueryError, match="different"):
            Study.load(path).query(sql, epsilon, name=name)
    studies.replace_in_file(path, "min = -50", "min = -60")
    assert Study.load(path).query(f"{COUNT_SQL} WHERE old", 1, name="n").replayed
    studies.replace_in_file(path, "min = 20,", "min = 20, missing = [70],")
    with pytest.raises(QueryError, match="column 'age'"):
        Study.load(path).query(f"{COUNT_SQL} WHERE old", 1, name="n")
    assert Study.load(path).spent.epsilon == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epsilon = 1\n", "epsilon = 1.1\n", "budget grew"),
        ("epsilon = 1\n", "epsilon = 1\ndelta = 1e-9\n", "budget grew"),
        ("sites_per_person = 1", "sites_per_person = 2", "unit changed"),
    ],
)
def test_policy_cannot_be_weakened_after_first_charge(tmp_path, old, new, message):
    path = studies.write_study(tmp_path, budget="epsilon = 1", sites=3)
    original = Study.load(path)
    studies.replace_in_file(path, old, new)
    weakened = Study.load(path)
    original.query(COUNT_SQL, 0.1)
    with pytest.raises(LedgerError, match=message):
        weakened.query(COUNT_SQL, 0.1)
    with pytest.raises(LedgerError, match=message):
        Study.load(path)
    assert original.spent.epsilon == Decimal("0.1")


def test_budget_can_be_lowered(tmp_path):
    path = studies.write_study(tmp_path, budget="epsilon = 1")
    Study.load(path).query(COUNT_SQL, 0.5)
    studies.replace_in_file(path, "epsilon = 1\n", "epsilon = 0.4\n")
    assert Study.load(path).remaining.epsilon == 0
    with pytest.raises(BudgetExceeded):
        Study.load(path).query(COUNT_SQL, 0.1)


def test_damaged_or_newer_ledger_fails_closed(tmp_path):
    path = studies.write_study(tmp_path)
    Study.load(path).query(COUNT_SQL, 1)
    ledger_path = path.with_name("t.ledger")
    with contextlib.closing(sqlite3.connect(ledger_path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(LedgerError, match="format 99"):
        Study.load(path)
    ledger_path.write_bytes(b"not a database" * 100)
    with pytest.raises(LedgerError, match="damaged"):
        Study.load(path)
