"""The programs in examples/survey."""

import runpy
import sys
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples" / "survey"


def run_example(file_name, monkeypatch, capsys):
    """Run an example, and return the number at the end of each printed line that starts with a letter."""
    monkeypatch.setattr(sys, "argv", [file_name])
    runpy.run_path(str(EXAMPLES_DIRECTORY / file_name))
    return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line[0].isalpha()]


def test_error_decreases_from_local_to_central_model(monkeypatch, capsys):
    local_error, hybrid_error, shuffled_error, central_error = run_example("compare.py", monkeypatch, capsys)
    assert local_error > hybrid_error > shuffled_error > central_error


def test_private_model_is_better_than_chance(monkeypatch, capsys):
    private_accuracy, non_private_accuracy = run_example("train.py", monkeypatch, capsys)
    assert 0.65 < private_accuracy < non_private_accuracy + 0.05
