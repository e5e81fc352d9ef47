"""Tests of the commands that train, export, evaluate and apply models."""

import csv
import inspect
import json

import polars as pl
import pytest
from typer.testing import CliRunner

import veilsum
from tests import studies
from veilsum.cli import root_app
from veilsum.cli.models import predict_rows
from veilsum.config.schema import ReadOptions

RELEASES = """
[releases."../risk"]
model = "logistic"
target = "kind"
features = ["age", "grade"]
epsilon = 100
[releases.n]
sql = "SELECT COUNT(*) FROM data"
epsilon = 1
"""


def invoke_cli(*arguments):
    return CliRunner().invoke(root_app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_all_model_file_sources_give_equal_predictions(tmp_path):
    study_path = studies.write_study(tmp_path, extra=RELEASES)
    data_path = study_path.with_name("data.csv")
    model_paths = [tmp_path / name for name in ("run", "shown", "exported")]
    model_paths[0].write_text(invoke_cli("run", study_path, "--format", "json"), encoding="utf-8")
    model_paths[1].write_text(invoke_cli("show", study_path, 1, "--format", "json"), encoding="utf-8")
    invoke_cli("export", study_path, "../risk", "--out", model_paths[2])
    study = veilsum.Study.load(study_path)
    expected = study.result(1).predict_proba(studies.ROWS)[:, 1]
    for model_path in (*model_paths, study_path.with_name("t.%2E%2E%2Frisk.model.json")):
        rows = json.loads(invoke_cli("predict", model_path, data_path, "--format", "json"))["rows"]
        assert [row["P(b)"] for row in rows] == pytest.approx(expected)
    assert [row["prediction"] for row in rows] == [
        "ab"[probability > 0.5] for probability in expected.tolist()
    ]
    assert invoke_cli("predict", model_path, data_path).split()[:4] == ["row", "prediction", "P(a)", "P(b)"]
    assert study.spent.epsilon == 101
    for name, message in (("n", "not a regression model"), ("risk", "Did you mean")):
        with pytest.raises(veilsum.InputError, match=message):
            invoke_cli("export", study_path, name)


def test_train_evaluate_and_predict(tmp_path):
    study_path = studies.write_study(tmp_path)
    model_path = tmp_path / "model.json"
    train_arguments = (
        "train",
        study_path,
        "linear",
        "--target",
        "age",
        "--features",
        "gain, kind",
        "--epsilon",
        "1e6",
    )
    with pytest.raises(veilsum.InputError, match="Nothing was charged"):
        invoke_cli(*train_arguments, "--out", tmp_path / "absent" / "model.json")
    assert "kind = b" in invoke_cli(*train_arguments, "--out", model_path)
    evaluations = [
        json.loads(
            invoke_cli("evaluate", study_path, model_reference, "--epsilon", "1e9", "--format", "json")
        )
        for model_reference in (model_path, 1)
    ]
    assert evaluations[0]["rows"][0] == pytest.approx(evaluations[1]["rows"][0], abs=0.1)
    rows = csv.DictReader(
        invoke_cli("predict", model_path, study_path.with_name("data.csv"), "--format", "csv").splitlines()
    )
    expected = veilsum.Model.load(model_path).predict(studies.ROWS).tolist()
    assert [float(row["prediction"]) for row in rows] == expected
    assert len(veilsum.Study.load(study_path).charges) == 3


def test_run_writes_model_files_and_show_accepts_a_name(tmp_path):
    release = '[releases.m]\nmodel = "logistic"\ntarget = "kind"\nfeatures = ["age"]\nepsilon = 1'
    path = studies.write_study(tmp_path, extra=release)
    assert studies.run_command("run", path).returncode == 0
    shown_result = json.loads(studies.run_command("show", path, "m", "--format", "json").stdout)
    assert veilsum.Model.load(path.with_name("t.m.model.json")).to_dict()["model"] == shown_result["model"]


def save_linear_model(tmp_path, features, **study_options):
    model = studies.load_study(tmp_path, **study_options).train(
        "linear", target="age", features=features, epsilon=1e6
    )
    model.save(tmp_path / "model.json")
    return model


def predict_text(tmp_path, text, *options):
    """Return the output rows and the standard error of `veilsum predict` for a file that holds `text`."""
    (tmp_path / "new.csv").write_text(text, encoding="utf-8")
    arguments = ["predict", tmp_path / "model.json", tmp_path / "new.csv", "--format", "json", *options]
    result = CliRunner().invoke(root_app, list(map(str, arguments)), catch_exceptions=False)
    return json.loads(result.stdout)["rows"], result.stderr


@pytest.mark.parametrize("blank_row", [",,", "", '"","",""'])
def test_predict_keeps_blank_rows_and_ids(tmp_path, blank_row):
    model = save_linear_model(tmp_path, ["gain", "kind"])
    text = f"Id,gain,kind\n{blank_row}\n007,1,a\n{blank_row}\n{blank_row}\nAb,-5,x\n\n"
    rows, stderr = predict_text(tmp_path, text, "--id", "Id")
    expected = model.predict({"gain": [None, 1, None, None, -5], "kind": [None, "a", None, None, "x"]})
    assert [row["prediction"] for row in rows] == pytest.approx(expected)
    assert [row["Id"] for row in rows] == [None, "007", None, None, "Ab"]
    assert "'kind' has an undeclared value in 1 of 5 rows" in stderr


def test_predict_keeps_empty_lines_of_a_single_column(tmp_path):
    model = save_linear_model(tmp_path, ["gain"])
    rows, _ = predict_text(tmp_path, "gain\n1\n\n-5\n")
    assert [row["prediction"] for row in rows] == pytest.approx(model.predict({"gain": [1, None, -5]}))


def test_predict_keeps_blank_rows_of_a_sheet(tmp_path):
    model = save_linear_model(tmp_path, ["gain", "kind"])
    frame = {"gain": [None, 1, None, -5], "kind": [None, "a", None, "b"]}
    pl.DataFrame(frame).write_excel(tmp_path / "new.xlsx")
    assert model.predict(tmp_path / "new.xlsx") == pytest.approx(model.predict(frame))


def test_predict_takes_read_options(tmp_path):
    model = save_linear_model(tmp_path, ["gain", "kind"])
    options = ["--header", "gain,kind", "--delimiter", "|", "--decimal", ",", "--skip", 1, "--missing", "?"]
    rows, _ = predict_text(tmp_path, "title\n1,5|a\n?|b\n", *options)
    expected = model.predict({"gain": [1.5, None], "kind": ["a", "b"]})
    assert [row["prediction"] for row in rows] == pytest.approx(expected)


@pytest.mark.parametrize("options", [("--skip-footer", 1), ("--skip-rows", "Total")])
def test_predict_skips_only_declared_non_records(tmp_path, options):
    save_linear_model(tmp_path, ["gain"])
    text = "id,gain\np1,1\n,\np2,2\nTotal,3\n"
    with pytest.raises(veilsum.DataError, match="skip_"):
        predict_text(tmp_path, text)
    rows, _ = predict_text(tmp_path, text, "--id", "id", *options)
    assert [row["id"] for row in rows] == ["p1", None, "p2"]


def test_predict_has_a_flag_for_each_read_option():
    parameter_names = set(inspect.signature(predict_rows).parameters)
    assert set(ReadOptions.__struct_fields__) - parameter_names == set()


def test_predict_fills_per_unit_features_by_id(tmp_path):
    model = save_linear_model(
        tmp_path,
        ["kind"],
        rows={"id": [1, 1, 2, 2], "kind": ["a", None, "b", None], "age": [30, 30, 70, 70]},
        columns='age = { min = 20, max = 100 }\nkind = { values = ["a", "b"], per_unit = true }',
        unit='{ column = "id", max_rows = 2 }',
    )
    rows, _ = predict_text(tmp_path, "id,kind\n1,a\n2,\n1,\n2,b\n", "--id", "id")
    assert [row["prediction"] for row in rows] == pytest.approx(model.predict({"kind": list("abab")}))
