"""Files from each format version still open. They are never regenerated: a new version gets its own directory.

The keys here were made for this test, and protect nothing.
"""

import contextlib
import json
import shutil
import sqlite3
from decimal import Decimal
from pathlib import Path

import pytest
from msgspec.structs import replace

import veilsum
from tests import studies
from veilsum.analyses import registry
from veilsum.ledger import Ledger
from veilsum.survey import Device, Key
from veilsum.threats import model
from veilsum.transport import credentials

# Only the ledger has a version 2, which test_ledger_formats.py covers.
VERSION_DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def directory_copy(request, tmp_path):
    directory = shutil.copytree(request.param, tmp_path / "stored")
    for key in directory.glob("*.key"):
        key.chmod(0o600)
    return directory


@pytest.fixture
def expected(directory_copy):
    return json.loads((directory_copy / "expected.json").read_text("utf-8"))


def test_every_stored_answer_replays(directory_copy, expected):
    study = veilsum.Study.load(directory_copy / "study.toml")
    person_study = veilsum.Study.load(directory_copy / "people.toml")
    for name, result in (study.run() | person_study.run()).items():
        assert result.replayed
        assert json.loads(json.dumps(result.to_dict()["rows"], default=str)) == expected["rows"][name]
    assert (study.spent.epsilon, person_study.spent.rho) == (Decimal("52.5"), Decimal("0.1"))
    assert (
        Ledger.from_config(registry.load_study_config(directory_copy / "study.toml"), "s0").get_spent()
        == study.spent
    )


def test_stored_ledger_accepts_new_charge(directory_copy):
    study = veilsum.Study.load(
        directory_copy / "people.toml", {"id": [1], "city": ["a"], "seen": ["2024-01-01"]}
    )
    study.count(rho=0.4)
    assert study.remaining.rho == 0


def test_stored_models_give_same_predictions(directory_copy, expected):
    logistic, linear = (
        veilsum.Model.load(directory_copy / f"{name}.json") for name in ("logistic", "linear")
    )
    predictions = {
        "logistic": logistic.predict_proba({"x": [7]})[0, 1],
        "linear": linear.predict({"y": [1]})[0],
    }
    assert predictions == pytest.approx(expected["predictions"], rel=1e-12)


def test_stored_deployment_and_keys_load(directory_copy):
    config = registry.load_study_config(directory_copy / "deployment.toml")
    assert (
        credentials.get_public_key(credentials.load_identity_key(directory_copy / "s0.key"))
        == config.sites[0].key
    )
    assert config.deployment.certificate in (directory_copy / "coordinator.key").read_text()
    credentials.create_server_context(directory_copy / "coordinator.key", None)


def test_stored_survey_files_load(directory_copy, expected):
    local, shuffled = (veilsum.Survey.load(directory_copy / f"{name}.toml") for name in ("local", "shuffled"))
    assert (
        Device(directory_copy / "device.ledger", epsilon=3).report(local, "tea").hex() == expected["report"]
    )
    rows = shuffled.estimate(
        [(directory_copy / "batch.bin").read_bytes()], Key.load(directory_copy / "analyser.key")
    ).rows
    assert [row["count"] for row in rows] == pytest.approx(
        [row["count"] for row in expected["rows"]["survey"]]
    )
    with pytest.raises(veilsum.Error, match="20"):  # the shuffler's ledger marks these reports as forwarded
        shuffled.shuffle(
            [(directory_copy / "reports.bin").read_bytes()], Key.load(directory_copy / "shuffler.key")
        )


def test_person_level_ledger_ignores_stored_unit_description(directory_copy):
    with contextlib.closing(sqlite3.connect(directory_copy / "people.ledger")) as connection, connection:
        cursor = connection.execute(
            "UPDATE charges SET terms = replace(terms, 'the rows of one', 'reworded') WHERE terms LIKE '%of one%'"
        )
        assert cursor.rowcount == 1
    assert veilsum.Study.load(directory_copy / "people.toml").spent.rho == Decimal("0.1")


@pytest.mark.parametrize("add_charge", [False, True])
@pytest.mark.parametrize("unit", ['"row"', '{ column = "household", max_rows = 2 }'])
def test_person_level_ledger_rejects_changed_unit(directory_copy, unit, add_charge):
    path = directory_copy / "people.toml"
    if add_charge:
        veilsum.Study.load(path, {"id": [1], "city": ["a"], "seen": ["2024-01-01"]}).count(rho=0.1)
    studies.replace_in_file(path, '{ column = "id", max_rows = 2 }', unit)
    with pytest.raises(veilsum.LedgerError, match="unit changed"):
        veilsum.Study.load(path)


def test_changed_trust_settings_are_detected_without_guarantee_text(directory_copy):
    config = registry.load_study_config(directory_copy / "study.toml")
    charges = [
        replace(entry.charge, guarantee="Reworded.") for entry in Ledger.from_config(config).list_entries()
    ]
    assert not any(model.has_guarantee_changed(config, charge) for charge in charges)
    charge = next(charge for charge in charges if charge.trust == "layered")
    assert model.lacks_colluder_count(charge)
    assert model.has_guarantee_changed(config, replace(charge, colluders=config.trust.colluders + 1))
    assert model.has_guarantee_changed(config, replace(charge, simulated=False))
    assert model.has_guarantee_changed(
        replace(config, trust=replace(config.trust, fallback_epsilon=Decimal(300))), charge
    )
