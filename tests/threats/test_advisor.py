import itertools
import tomllib

import pytest

import veilsum
from tests import studies
from veilsum import threats
from veilsum.survey import Survey

DEFAULT_ANSWERS = {
    "protect": "both",
    "parties": 5,
    "error": "medium",
    "basics": True,
    "vendor": True,
    "provable": True,
}


@pytest.mark.parametrize(
    ("overrides", "expected_model"),
    [
        ({}, "distributed"),
        ({"parties": 1}, "central"),
        ({"error": "high"}, "local"),
        ({"error": "high", "parties": 500}, "distributed"),
        ({"error": "low"}, "layered"),
        ({"error": "low", "vendor": False}, "distributed"),
        ({"error": "low", "vendor": False, "protect": "results"}, "central"),
        ({"error": "low", "basics": False}, "distributed"),
        ({"parties": 500_000}, "shuffled survey"),
        ({"parties": 500_000, "error": "high"}, "shuffled survey"),
        ({"parties": 500_000, "basics": False}, "local survey"),
    ],
    ids=str,
)
def test_answers_determine_recommended_model(overrides, expected_model):
    assert threats.advise(**DEFAULT_ANSWERS | overrides).model == expected_model


def test_advice_respects_every_combination_of_answers_and_gives_valid_study(tmp_path):
    choices = [
        ("results", "computation", "both"),
        (1, 2, 5, 12),
        ("low", "medium", "high"),
        *[(True, False)] * 3,
    ]
    models_by_settings = {}
    for values in itertools.product(*choices):
        answers = dict(zip(DEFAULT_ANSWERS, values, strict=True))
        advice = threats.advise(**answers)
        assert {advice.model, *advice.ruled_out} == {*studies.TRUST_MODELS, "masking alone"}
        assert advice.model not in advice.ruled_out
        assert answers["vendor"] or advice.model not in ("enclave", "layered")
        assert not answers["provable"] or advice.model != "enclave"
        assert answers["protect"] == "results" or answers["parties"] == 1 or advice.model != "central"
        assert bool(advice.first) != answers["basics"]
        site_count = 0 if advice.model == "central" else answers["parties"]
        models_by_settings[advice.toml, site_count] = advice.model
    for (toml, site_count), model in models_by_settings.items():
        extra = "" if site_count else toml
        if "[enclave]" in toml:
            extra += studies.SIMULATED
        path = studies.write_study(
            tmp_path, sites=site_count, trust=toml.removeprefix("[trust]"), budget="epsilon = 1", extra=extra
        )
        assert threats.plan(path).threat_model.defences[0].trust == model


def test_advice_for_devices_gives_valid_survey():
    settings = tomllib.loads(threats.advise(**DEFAULT_ANSWERS | {"parties": 2000}).toml)
    assert Survey(["tea", "coffee"], **settings).local_epsilon > 1


@pytest.mark.parametrize(
    ("name", "value"), [("protect", "all"), ("parties", 0), ("vendor", "no"), ("epsilon", -1)]
)
def test_error_names_invalid_argument(name, value):
    with pytest.raises(veilsum.InputError, match=name):
        threats.advise(**DEFAULT_ANSWERS | {name: value})
