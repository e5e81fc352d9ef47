"""Plan execution: what is charged, when, and in which order steps may run."""

import gc
import os
import weakref

import numpy as np
import pandas as pd
import pytest

import veilsum
from tests import studies
from veilsum import Study
from veilsum.analyses import registry
from veilsum.data.loader import load_dataset
from veilsum.errors import ProtocolError
from veilsum.ledger import Ledger
from veilsum.protocol.executor import AggregateEvaluator, PlanExecution

COUNT_QUERY = "SELECT COUNT(*) FROM data"
NO_PARAMETERS = np.empty(0)


def create_execution(directory, sql=COUNT_QUERY, delta=0):
    """Return an execution of `sql` at ε = 1 on a single table, and its ledger."""
    config = registry.load_study_config(studies.write_study(directory, budget="epsilon = 9\ndelta = 1e-3"))
    release = registry.build_release(None, {"sql": sql, "epsilon": 1, "delta": delta})
    plan, _ = registry.plan_release(config, release.request)
    ledger = Ledger.from_config(config)
    return PlanExecution(config, release, plan, load_dataset(config.source), ledger), ledger


@pytest.mark.parametrize("trust_model", studies.TRUST_MODELS)
def test_each_owner_is_charged_before_it_sums_a_row(tmp_path, monkeypatch, trust_model):
    """Summing can fail, for example if memory runs out, and such a failure reveals something about the rows."""
    path = studies.write_study(tmp_path, **studies.TRUST_MODELS[trust_model])
    config = registry.load_study_config(path)
    ledgers = [Ledger.from_config(config, site.name) for site in config.sites] or [Ledger.from_config(config)]
    compute_sums = AggregateEvaluator.compute_sums
    spent_at_each_sum = []

    def record_spending(*arguments):
        spent_at_each_sum.append(sum(ledger.get_spent().epsilon for ledger in ledgers))
        return compute_sums(*arguments)

    monkeypatch.setattr(AggregateEvaluator, "compute_sums", record_spending)
    Study.load(path).query(COUNT_QUERY, 1)
    assert spent_at_each_sum == list(range(1, len(ledgers) + 1))


def test_model_on_a_changed_file_is_rejected_without_a_charge(tmp_path):
    study_path = studies.write_study(tmp_path, columns="x = { min = 0, max = 1 }\ny = { values = [0, 1] }")
    data_path = study_path.with_name("data.parquet")
    rng = np.random.default_rng(0)
    pd.DataFrame({"x": rng.random(600_000), "y": rng.integers(0, 2, 600_000)}).to_parquet(data_path)
    study = Study.load(study_path, data_path)
    study.count(epsilon=1)
    os.utime(data_path, (0, 0))
    with pytest.raises(veilsum.DataError, match="changed after it was loaded"):
        study.train("logistic", target="y", features=["x"], epsilon=1)
    assert study.spent.epsilon == 1


def test_each_step_runs_once_and_in_order(tmp_path):
    execution, ledger = create_execution(tmp_path)
    with pytest.raises(ProtocolError, match="step_index=1; expected 0"):
        execution.compute_noisy_total(1, NO_PARAMETERS)
    assert ledger.get_spent().epsilon == 0
    execution.compute_noisy_total(0, NO_PARAMETERS)
    for step_index in (0, 1):
        with pytest.raises(ProtocolError, match="expected no more steps"):
            execution.compute_noisy_total(step_index, NO_PARAMETERS)
    assert ledger.get_spent().epsilon == 1


def test_wrong_parameter_count_is_rejected_without_a_charge(tmp_path):
    execution, ledger = create_execution(tmp_path)
    with pytest.raises(ProtocolError, match="takes 0 parameters"):
        execution.compute_noisy_total(0, np.zeros(1))
    assert ledger.get_spent().epsilon == 0


def test_selection_is_never_released_as_a_share(tmp_path):
    execution, _ = create_execution(tmp_path, f"{COUNT_QUERY} GROUP BY free", delta=1e-6)
    with pytest.raises(ProtocolError, match="one table only"):
        execution.compute_noisy_share(0, NO_PARAMETERS)


def test_execution_is_freed_without_garbage_collection(tmp_path):
    """It caches a model's rows, which can take most of the process's memory."""
    execution, _ = create_execution(tmp_path)
    execution.compute_noisy_total(0, NO_PARAMETERS)
    reference = weakref.ref(execution)
    gc.disable()
    try:
        del execution
        assert reference() is None
    finally:
        gc.enable()
