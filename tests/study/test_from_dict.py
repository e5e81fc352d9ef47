import datetime
import inspect
import os
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest

import veilsum
from tests.studies import HUGE_EPSILON

CONFIG = {"name": "ages", "unit": "row", "budget": {"epsilon": 1}, "columns": {"age": {"min": 0, "max": 100}}}
ROWS = {"age": [30, 50, 170]}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_spending_persists_by_default(tmp_path):
    veilsum.Study.from_dict(CONFIG, data=ROWS).count(epsilon=0.75)
    assert [path.name for path in tmp_path.iterdir()] == ["ages.ledger"]
    with pytest.raises(veilsum.BudgetExceeded):
        veilsum.Study.from_dict(CONFIG, data=ROWS).count(epsilon=0.5)


def test_memory_ledger_enforces_budget_and_writes_no_file(tmp_path):
    study = veilsum.Study.from_dict(CONFIG, data=ROWS, directory=None)
    first = study.count(epsilon=0.75, name="n")
    assert study.count(epsilon=0.75, name="n").rows == first.rows
    assert study.remaining.epsilon == Decimal("0.25")
    with pytest.raises(veilsum.BudgetExceeded):
        study.count(epsilon=0.5)
    assert list(tmp_path.iterdir()) == []


def test_memory_ledger_cannot_be_charged_after_fork(monkeypatch):
    study = veilsum.Study.from_dict(CONFIG, data=ROWS, directory=None)
    child_process_id = os.getpid() + 1
    with monkeypatch.context() as patch:
        patch.setattr("veilsum.ledger.ledger.os", SimpleNamespace(getpid=lambda: child_process_id))
        with pytest.raises(veilsum.LedgerError, match="another process"):
            study.count(epsilon=1)
    assert study.spent.epsilon == 0


def test_python_values_are_accepted_and_paths_are_relative_to_directory(tmp_path):
    directory = tmp_path / "study"
    directory.mkdir()
    (directory / "rows.csv").write_text("age,day\n30,2024-01-01\n170,2024-01-01\n")
    columns = {
        "age": {"min": np.int64(0), "max": np.float64(100)},
        "day": {"values": (datetime.date(2024, 1, 1),)},
    }
    config = CONFIG | {"data": "rows.csv", "budget": {"epsilon": 1e12}, "columns": columns}
    result = veilsum.Study.from_dict(config, directory=directory).sum("age", by="day", epsilon=HUGE_EPSILON)
    assert result.rows[0]["sum"] == pytest.approx(130)


def test_declared_releases_run_across_sites():
    releases = {"total": {"sql": "SELECT SUM(age) FROM data", "epsilon": HUGE_EPSILON}}
    config = CONFIG | {
        "budget": {"epsilon": 1e12},
        "trust": {"sites_per_person": 1},
        "sites": {"north": {}, "south": {}, "west": {}},
        "releases": releases,
    }
    study = veilsum.Study.from_dict(config, data=dict.fromkeys(config["sites"], ROWS), directory=None)
    assert float(study.run()["total"]) == pytest.approx(540)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("study.toml", "use Study.load"),
        (CONFIG | {"budgett": {}}, "Did you mean 'budget'"),
        ({}, "needs the key name"),
    ],
)
def test_invalid_config_names_the_cause(config, message):
    with pytest.raises(veilsum.InputError, match=message):
        veilsum.Study.from_dict(config, data=ROWS)


def test_study_methods_have_explicit_parameters():
    for name, method in inspect.getmembers(veilsum.Study, inspect.isfunction):
        kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds, name
