"""Tests of Windows-specific behaviour that can be simulated on other platforms."""

import ntpath
import os
import tomllib

import pytest
from typer.testing import CliRunner

import veilsum
from tests import studies
from veilsum.cli import root_app
from veilsum.config import validation
from veilsum.config.schema import ReadOptions
from veilsum.onboarding import template


@pytest.mark.parametrize("name", ["nul", "Con", "COM1"])
def test_reserved_device_name_is_rejected_as_study_name(tmp_path, monkeypatch, name):
    path = studies.write_study(tmp_path)
    studies.replace_in_file(path, 'name = "t"', f'name = "{name}"')
    monkeypatch.setattr(validation, "IS_WINDOWS", False)
    assert veilsum.Study.load(path).name == name
    monkeypatch.setattr(validation, "IS_WINDOWS", True)
    with pytest.raises(veilsum.StudyError, match="for a device"):
        veilsum.Study.load(path)


def test_reserved_device_name_is_escaped_in_model_file_name(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "IS_WINDOWS", True)
    release = '{ model = "linear", target = "age", features = ["gain"], epsilon = 1 }'
    path = studies.write_study(tmp_path, extra=f"[releases]\naux = {release}\nauxiliary = {release}")
    monkeypatch.chdir(path.parent)
    for name in veilsum.Study.load(path).run():
        assert CliRunner().invoke(root_app, ["export", str(path), name]).exit_code == 0
    assert {file.name for file in path.parent.glob("*.json")} == {"%61ux.model.json", "auxiliary.model.json"}


def test_template_uses_absolute_path_for_data_on_another_drive(tmp_path, monkeypatch):
    data_path = tmp_path / "a.csv"
    data_path.write_text("age\n30\n")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/a.csv", "D:/"))
        text = template.render_template(str(data_path), ReadOptions(), tmp_path)
    assert tomllib.loads(text)["data"] == data_path.resolve().as_posix()
