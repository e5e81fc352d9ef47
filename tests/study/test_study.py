"""Tests of `Study`: loading, declared releases, stored results and the examples."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import veilsum
from tests import studies
from tests.studies import HUGE_EPSILON, TRUST_MODELS

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
RELEASES = """
[releases.n]
sql = "SELECT COUNT(*) AS n FROM data"
epsilon = 0.4
[releases.model]
model = "logistic"
target = "kind"
features = ["age", "old"]
epsilon = 0.6
"""


def test_public_names_exist_and_exceptions_derive_from_error():
    exports = [getattr(veilsum, name) for name in veilsum.__all__]
    exceptions = [export for export in exports if isinstance(export, type) and issubclass(export, Exception)]
    assert all(issubclass(exception, veilsum.Error) for exception in exceptions)


def test_data_argument_replaces_table_and_is_copied(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0, None]})
    study = veilsum.Study.load(studies.write_study(tmp_path, columns="x = { min = 0, max = 9 }"), data=frame)
    frame.loc[0, "x"] = 9
    result = study.query("SELECT SUM(x) AS x FROM data", HUGE_EPSILON)
    assert result.to_pandas()["x"][0] == result.to_polars()["x"][0] == pytest.approx(3)


def test_second_run_replays_stored_results(tmp_path):
    path = studies.write_study(tmp_path, budget="epsilon = 1", extra=RELEASES)
    first = veilsum.Study.load(path).run()
    replayed = veilsum.Study.load(path).run()
    assert list(first) == ["n", "model"]
    assert all(replayed[name].replayed and replayed[name].rows == first[name].rows for name in first)
    assert veilsum.Study.load(path).remaining.epsilon == 0


def test_result_is_retrieved_by_name_or_number(tmp_path):
    study = studies.load_study(tmp_path, extra=RELEASES)
    results = [study.count(epsilon=1, name=name) for name in ("people", None, "1")]
    stored_results = [study.result(identifier) for identifier in ("people", 1, 2, "2", "1")]
    assert [result.to_dict()["number"] for result in stored_results] == [1, 1, 2, 2, 3]
    assert (stored_results[0].rows, stored_results[0].replayed, study.spent.epsilon) == (
        results[0].rows,
        True,
        3,
    )
    expected_errors = {"peeple": "Did you mean 'people'", "model": "veilsum run", "4": "numbered 4"}
    for identifier, message in expected_errors.items():
        with pytest.raises(veilsum.InputError, match=message):
            study.result(identifier)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"age", "old"', '"free"', veilsum.StudyError),
        ("epsilon = 0.6", "epsilon = 0.7", veilsum.BudgetExceeded),
    ],
)
def test_run_charges_nothing_if_any_release_is_invalid(tmp_path, old, new, error):
    study = studies.load_study(tmp_path, budget="epsilon = 1", extra=RELEASES.replace(old, new))
    with pytest.raises(error):
        study.run()
    assert study.charges == []


def test_delta_beyond_budget_is_rejected(tmp_path):
    with pytest.raises(veilsum.BudgetExceeded, match="no δ"):
        studies.load_study(tmp_path).query("SELECT COUNT(*) FROM data", 1, 1e-6)


@pytest.mark.parametrize("trust", TRUST_MODELS)
@pytest.mark.parametrize("class_count", [2, 3])
def test_logistic_model_is_accurate_under_every_trust_model(tmp_path, trust, class_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=6000)
    rows = {"x": rng.normal(30 + 15 * labels, 4).tolist(), "y": labels.tolist()}
    columns = f'x = {{ min = 0, max = 100 }}\nz = {{ sql = "x / 2" }}\ny = {{ values = {list(range(class_count))} }}'
    budget = "epsilon = 2\ndelta = 1e-7"
    study = studies.load_study(tmp_path, rows=rows, columns=columns, budget=budget, **TRUST_MODELS[trust])
    model = study.train("logistic", target="y", features=["z"], epsilon=2, delta=1e-7)
    features = pd.DataFrame({"x": rows["x"]})
    assert model.classes_.tolist() == list(range(class_count))
    assert np.mean(model.predict(features) == labels) > 0.9
    assert model.predict_proba(features).sum(axis=1) == pytest.approx(1)


def test_salaries_example_has_noise_scale_400(tmp_path):
    directory = shutil.copytree(
        EXAMPLES_DIRECTORY / "salaries", tmp_path / "copy", ignore=shutil.ignore_patterns("*.ledger*")
    )
    table = tomllib.loads((directory / "study.toml").read_text(encoding="utf-8"))
    table["data"] = str(directory / table["data"])
    payroll = veilsum.Study.from_dict(table, directory=None).run()["payroll"]
    assert payroll.mechanism.startswith("discrete Laplace, scale 2 ×")
    study = veilsum.Study.from_dict(table | {"budget": {"epsilon": 1e12}}, directory=None)
    assert study.query("SELECT SUM(salary) AS s FROM data", HUGE_EPSILON).rows[0]["s"] == pytest.approx(948)
    rows = (study.query("SELECT SUM(salary) AS s FROM data", 0.5).rows[0] for _ in range(20))
    row = next(row for row in rows if row["s"] > 0)
    assert row["s_high"] - row["s"] == pytest.approx(400 * np.log(20), rel=1e-4)


def test_metabric_example_runs(tmp_path, shared):
    shutil.copy(EXAMPLES_DIRECTORY / "metabric/study.toml", tmp_path)
    shutil.copy(shared / "data/metabric/brca_metabric_clinical_data.tsv", tmp_path)
    results = veilsum.Study.load(tmp_path / "study.toml").run()
    assert sum(row["n"] for row in results["ages"].rows[:4]) == pytest.approx(1608, abs=250)
    assert results["classifier"].classes_.tolist() == ["LumA", "LumB", "Her2", "Basal"]
