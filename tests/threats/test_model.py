import math
from decimal import Decimal
from pathlib import Path

import pytest

import veilsum
from scripts.generate_threat_model import render_markdown
from tests import deployments, studies
from veilsum import threats
from veilsum.accounting import PrivacyCost
from veilsum.threats.model import compute_max_attack_accuracy, format_percent

BUDGET = "epsilon = 1"
HARDWARE_ENCLAVE = f'[enclave]\nplatform = "sgx"\nmeasurements = ["{"a" * 64}"]'
ENCLAVE = 'model = "enclave"'
LAYERED = 'model = "layered"\nfallback_epsilon = 8'
COUNT_QUERY = f'sql = "{deployments.COUNT_SQL}"'


def build_threat_model(directory, write_study=studies.write_study, **options):
    return threats.plan(write_study(directory, **{"budget": BUDGET} | options)).threat_model


def list_epsilons(mitigation):
    return [threat.epsilon for threat in mitigation.threats]


def test_manual_page_matches_generator():
    committed = (Path(__file__).parents[2] / "docs/threat-model.md").read_text(encoding="utf-8")
    assert committed == render_markdown(), (
        "Run: python -m scripts.generate_threat_model > docs/threat-model.md"
    )


@pytest.mark.parametrize(
    ("options", "expected_epsilons", "expected_impact"),
    [
        ({"trust": 'model = "local"'}, [1, 1, 1, 1], "the same guarantee holds"),
        ({}, [1, 1, 1, 1], "No guarantee is claimed"),
        ({"trust": ENCLAVE, "enclave": HARDWARE_ENCLAVE}, [1, 1, 1, 1], "Exact totals are exposed"),
        ({"trust": LAYERED, "enclave": HARDWARE_ENCLAVE}, [1, 1, 1, 1], "ε = 8"),
        ({"trust": ENCLAVE, "enclave": studies.SIMULATED}, [1, None, 1, None], "Exact totals"),
        ({"trust": LAYERED, "enclave": studies.SIMULATED}, [1, 8, 1, 8], "no guarantee"),
    ],
    ids=["local", "distributed", "enclave", "layered", "simulated", "simulated layered"],
)
def test_guarantees_of_deployment(tmp_path, options, expected_epsilons, expected_impact):
    (mitigation,) = build_threat_model(tmp_path, deployments.write_deployment, **options).defences
    assert list_epsilons(mitigation) == expected_epsilons
    assert expected_impact in mitigation.threats[1].left
    assert "own sites" in mitigation.threats[3].holds


@pytest.mark.parametrize("trust", studies.TRUST_MODELS)
def test_single_machine_has_no_guarantee_against_operator(tmp_path, trust):
    (mitigation,) = build_threat_model(tmp_path, **studies.TRUST_MODELS[trust]).defences
    assert (mitigation.trust, list_epsilons(mitigation)) == (trust, [1, None, 1, None])


def test_each_trust_configuration_has_own_threat_table(tmp_path):
    robust_model = 'model = "logistic"\ntarget = "kind"\nfeatures = ["age"]\nrobust = true\ndelta = 1e-7'
    releases = {"a": COUNT_QUERY, "b": f'{COUNT_QUERY}\ntrust = "local"', "c": robust_model, "d": COUNT_QUERY}
    extra = "".join(f"[releases.{name}]\n{keys}\nepsilon = 0.2\n" for name, keys in releases.items())
    threat_model = build_threat_model(tmp_path, sites=6, extra=extra, budget=f"{BUDGET}\ndelta = 1e-7")
    assert [(mitigation.trust, mitigation.releases) for mitigation in threat_model.defences] == [
        ("distributed", ["a", "d"]),
        ("local", ["b"]),
        ("distributed", ["c"]),
    ]
    assert "1/5 of the noise" in threat_model.defences[0].flow[0].does
    assert "each of 3 groups" in threat_model.defences[2].threats[1].stopped_by
    assert "mixed trust" in [weakness.kind for weakness in threat_model.weaknesses]


def test_protection_of_person_at_two_sites(tmp_path):
    assert "two hospitals, is protected only at ε = 2." in build_threat_model(tmp_path, sites=3).protected[1]
    covered = build_threat_model(tmp_path, sites=3, trust="sites_per_person = 2")
    assert "has the same protection" in covered.protected[1]


@pytest.mark.parametrize(
    ("options", "expected_kinds"),
    [
        ({}, set()),
        ({"budget": "epsilon = 5\ndelta = 0.001"}, {"large ε", "large δ"}),
        ({"budget": "rho = 2\ndelta = 1e-7"}, {"large ε"}),
        ({"columns": 'who = { type = "text", source = "PatientID" }'}, {"people may repeat"}),
        ({"columns": "paid = { min = 0, max = 1 }"}, set()),
        ({"columns": 'visit = { type = "date" }', "unit": '{ column = "id", max_rows = 2 }'}, set()),
        ({"extra": f"[releases.a]\n{COUNT_QUERY}\nepsilon = 2"}, {"over budget"}),
        ({"sites": 3, "trust": "colluders = 0"}, {"rehearsal", "no colluders"}),
        ({"sites": 3, "trust": LAYERED, "extra": studies.SIMULATED}, {"rehearsal", "simulated enclave"}),
        (
            {"sites": 3, "trust": LAYERED.replace("8", "1.5"), "extra": HARDWARE_ENCLAVE},
            {"rehearsal", "untried enclave", "pointless enclave"},
        ),
    ],
    ids=lambda value: "+".join(sorted(value)),
)
def test_weak_configuration_gets_warning(tmp_path, options, expected_kinds):
    assert {
        weakness.kind for weakness in build_threat_model(tmp_path, **options).weaknesses
    } == expected_kinds


def test_roster_below_threshold_is_rejected(tmp_path):
    with pytest.raises(veilsum.StudyError, match="at least 4 sites"):
        build_threat_model(tmp_path, sites=3, trust="dropouts = 1")


def test_max_attack_accuracy_matches_randomized_response():
    pure_cost = PrivacyCost.from_amounts(math.log(3))
    assert compute_max_attack_accuracy(pure_cost) == pytest.approx(3 / 4)
    assert compute_max_attack_accuracy(pure_cost, unit_count=2) == pytest.approx(9 / 10)
    # With probability δ, the mechanism reveals the true value.
    approximate_cost = PrivacyCost.from_amounts(math.log(3), 0.2)
    assert compute_max_attack_accuracy(approximate_cost) == pytest.approx(0.2 + 0.8 * 3 / 4)
    assert compute_max_attack_accuracy(PrivacyCost(Decimal("1e12"), Decimal("0.1")), unit_count=2) == 1


def test_percentage_is_rounded_up():
    assert format_percent(0.7311) == "73.2%"
