"""A study without a directory keeps its ledgers in memory, under the same rules as on disk."""

import concurrent.futures
from decimal import Decimal

import pytest
from msgspec.structs import replace

from veilsum import BudgetExceeded, Study
from veilsum.analyses import registry
from veilsum.ledger import Ledger
from veilsum.study import backends

STUDY_TABLE = {
    "name": "t",
    "unit": "row",
    "budget": {"epsilon": 1},
    "columns": {"age": {"min": 0, "max": 99}},
}
SITES_TABLE = {"trust": {"sites_per_person": 1}, "sites": {"a": {}, "b": {}}}
ROWS = {"age": [30, 40]}


def create_study(config, data=ROWS):
    return Study(config, backends.create_backend(config, data))


def test_exactly_ten_of_sixteen_threads_succeed_and_no_file_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = registry.build_study_config(STUDY_TABLE, None)
    studies = [create_study(config) for _ in range(16)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(study.count, epsilon=0.1) for study in studies]
    errors = [future.exception() for future in futures if future.exception()]
    assert [type(error) for error in errors] == [BudgetExceeded] * 6
    assert studies[0].remaining.epsilon == 0
    assert list(tmp_path.iterdir()) == []


def test_derived_config_shares_ledger_and_new_config_does_not():
    config = registry.build_study_config(STUDY_TABLE, None)
    result = create_study(config).count(epsilon=1, name="n")
    derived_study = create_study(replace(config, releases={}))
    assert derived_study.count(epsilon=1, name="n").rows == result.rows
    with pytest.raises(BudgetExceeded):
        derived_study.count(epsilon=0.1)
    assert create_study(registry.build_study_config(STUDY_TABLE, None)).spent.epsilon == 0


def test_each_site_has_separate_ledger():
    config = registry.build_study_config(STUDY_TABLE | SITES_TABLE, None)
    create_study(config, {"a": ROWS, "b": ROWS}).count(epsilon=0.3)
    spent = [Ledger.from_config(config, site_name).get_spent().epsilon for site_name in (None, "a", "b")]
    assert spent == [Decimal("0.3")] * 3
