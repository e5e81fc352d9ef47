"""Saving, loading and validating model files."""

import json

import numpy as np
import pytest

import veilsum
from tests import studies

COLUMNS = """
years = { min = 20, max = 100, source = "age", missing = [150] }
kind = { values = ["a", "b"], recode = { other = "b" } }
old = { sql = "years >= 45" }
gain = { min = -50, max = 10 }
secret = { min = 0, max = 9, source = "free" }
"""

# A file in format version 1, which every later version of veilsum must open.
VERSION_1 = """{"format": "veilsum model", "version": 1, "name": "risk", "number": 1,
"date": "2027-01-04T12:00:00Z", "epsilon": 0.5, "delta": 0.0, "rho": 0, "guarantee": "Protects each row.",
"trust": "central", "bounds": [], "mechanism": "discrete Laplace", "question": {"where": null},
"columns": {"age": {"min": 0, "max": 100}, "kind": {"values": ["a", "b"]}}, "read": {"missing": ["?"]},
"model": {"analysis": "logistic", "version": 1, "target": "y", "classes": [false, true],
"features": ["age", "kind"], "intercepts": [-1.0], "terms": [
{"name": "age", "feature": "age", "coefficients": [0.02], "bounds": [0, 100], "imputed": 50},
{"name": "kind = a", "feature": "kind", "coefficients": [0.5], "group": 0},
{"name": "kind = b", "feature": "kind", "coefficients": [1.5], "group": 1},
{"name": "kind = null", "feature": "kind", "coefficients": [0], "group": 2}]}}"""


@pytest.mark.parametrize(("model_type", "target"), [("logistic", "kind"), ("linear", "gain")])
def test_saved_model_round_trips_without_study(tmp_path, model_type, target):
    features = ["old", "years", "gain" if model_type == "logistic" else "kind"]
    model = studies.load_study(tmp_path, columns=COLUMNS).train(
        model_type, target=target, features=features, epsilon=1e4
    )
    path = tmp_path / "model.json"
    model.save(path)
    loaded = veilsum.Model.load(path)
    assert np.array_equal(loaded.predict(studies.ROWS), model.predict(studies.ROWS))
    assert (loaded.rows, loaded.epsilon, loaded.guarantee, loaded.date) == (
        model.rows,
        1e4,
        model.guarantee,
        model.date,
    )
    assert str(loaded) == str(model)
    resaved_path = tmp_path / "resaved.json"
    loaded.save(resaved_path)
    assert resaved_path.read_bytes() == path.read_bytes()
    assert "secret" not in path.read_text(encoding="utf-8")


def test_version_1_file_loads(tmp_path):
    path = tmp_path / "model.json"
    path.write_text(VERSION_1)
    model = veilsum.Model.load(path)
    probabilities = model.predict_proba({"age": ["?", "500"], "kind": ["b", "c"]})[:, 1]
    assert np.log(probabilities / (1 - probabilities)) == pytest.approx([1.5, 1])
    assert [row["coefficient"] for row in model.rows] == [-0.5, 0.02, 1, -0.5]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1, "name"', '"version": 3, "name"', "Upgrade"),
        ('"model": {', '"other": {', "holds no model"),
        ('{"format"', '[{"format"', "not a JSON object"),
        ('"rho": 0', '"rho": ' + "[" * 100_000, "not a JSON object"),
        ("[0.02]", "[NaN]", "not a JSON object"),
        ("[0.02]", "[1e300]", "beyond 1e100"),
        ("[0.02]", "[0.02, 1]", "do not fit its classes"),
        ("[false, true]", "[false]", "classes"),
        ('["age", "kind"]', '["age"]', "do not fit its features"),
        ('"group": 1', '"group": 7', "not declared as it was"),
        ('"age": {"min"', '"aged": {"min"', "no column 'age'"),
        ('{"min": 0', '{"sql": "read_text(\'cases.csv\')", "min": 0', "(?i)read_text"),
        ('{"min": 0', '{"min": {"a": 1}', "must be a number"),
        ('"missing": ["?"]', '"encoding": "zlib"', "no encoding"),
    ],
    ids=range(14),
)
def test_malformed_file_raises_input_error(tmp_path, old, new, message):
    assert old in VERSION_1
    path = tmp_path / "model.json"
    path.write_text(VERSION_1.replace(old, new))
    with pytest.raises(veilsum.InputError, match=message):
        veilsum.Model.load(path)


def test_model_is_selected_by_name_from_run_output(tmp_path):
    releases = {"a": json.loads(VERSION_1), "b": json.loads(VERSION_1) | {"epsilon": 2}, "n": {"rows": []}}
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"releases": releases}), encoding="utf-16")
    assert veilsum.Model.load(path, "b").epsilon == 2
    with pytest.raises(veilsum.InputError, match="several models"):
        veilsum.Model.load(path)


def test_prediction_file_header_is_optional_for_headerless_study(tmp_path):
    path = tmp_path / "model.json"
    path.write_text(VERSION_1.replace('"missing"', '"header": ["kind", "age"], "missing"'))
    for text in ("b,20\n", "age,kind\n20,b\n"):
        data_path = tmp_path / "cases.csv"
        data_path.write_text(text)
        assert veilsum.Model.load(path).predict_proba(data_path)[:, 1] == pytest.approx(
            [1 / (1 + np.exp(-0.9))]
        )


def test_exponentially_large_expression_is_rejected(tmp_path):
    content = json.loads(VERSION_1)
    doubling_columns = {f"a{n + 1}": {"sql": f"(a{n} + a{n}) / 2"} for n in range(10)}
    content["columns"] |= doubling_columns | {"a0": {"min": 0, "max": 100}, "age": {"sql": "a10"}}
    content["columns"]["kind"] = {"sql": "CASE WHEN a10 > 1 THEN 'a' ELSE 'b' END"}
    path = tmp_path / "model.json"
    path.write_text(json.dumps(content))
    with pytest.raises(veilsum.InputError, match="expression nodes"):
        veilsum.Model.load(path).predict({"a0": [1]})


def test_file_records_simulated_enclave(tmp_path):
    study = studies.load_study(tmp_path, **studies.TRUST_MODELS["layered"])
    study.train("logistic", target="kind", features=["age"], epsilon=1).save(tmp_path / "model.json")
    model = veilsum.Model.load(tmp_path / "model.json")
    assert (model.simulated, model.to_dict()["fallback"]["epsilon"]) == (True, 2)
