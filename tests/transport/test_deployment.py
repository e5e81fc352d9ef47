"""The public commands and calls, against running deployments."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import veilsum
from tests import deployments, studies
from tests.deployments import COUNT_SQL, LocalDeployment
from tests.transport import faults
from veilsum import BudgetExceeded, InputError, PartyError, QueryError
from veilsum.transport import credentials

DECLARED_RELEASE = f'[releases.n]\nsql = "{COUNT_SQL}"\nepsilon = 1000\n'
AGES = np.linspace(20, 100, 200).round(3).tolist()
TRAINING_ROWS = {name: [cells[0]] * 200 for name, cells in studies.ROWS.items()} | {
    "age": AGES,
    "kind": ["a" if age < 60 else "b" for age in AGES],
}


@pytest.fixture(scope="module")
def non_interactive(tmp_path_factory):
    """A running deployment that allows only its declared release."""
    directory = tmp_path_factory.mktemp("deployment")
    path = deployments.write_deployment(directory, interactive=False, extra=DECLARED_RELEASE)
    with LocalDeployment(path) as deployment:
        yield deployment.start_all()


def run_json_command(deployment, *arguments, key="analyst.key"):
    _, output = deployment.run_command(*arguments, "--format", "json", key=key)
    return json.loads(output)


def declare_release(path, name):
    studies.replace_in_file(
        path, DECLARED_RELEASE, DECLARED_RELEASE + DECLARED_RELEASE.replace(".n]", f".{name}]")
    )


@pytest.mark.parametrize("trust", ['model = "local"', 'model = "distributed"', "dropouts = 1"])
def test_query_and_training_succeed_and_log_no_secrets(tmp_path, trust):
    path = deployments.write_deployment(tmp_path, sites=4, rows=TRAINING_ROWS, trust=trust)
    with LocalDeployment(path, faults.install_hooks) as deployment:
        study = deployment.start_all().load_study()
        (row,) = study.query("SELECT COUNT(*) AS n, AVG(age) AS age FROM data", 1e6).rows
        assert (row["n"], row["age"]) == (200, pytest.approx(60, abs=0.01))
        model = study.train("logistic", target="kind", features=["age"], epsilon=100, delta=0)
        assert model.predict_proba({"age": [25, 95]}).argmax(axis=1).tolist() == [0, 1]
        assert deployment.get_spent_epsilons() == [study.spent.epsilon] * 5 == [1_000_100] * 5
        assert [charge["analyst"] for charge in study.charges] == ["ana", "ana"]
        for party in ["coordinator", *deployment.sites]:
            log = deployment.read_log(party).replace(str(deployment.path.parent), "")
            # A key, a masked word, an age or a result would each match this pattern.
            assert not re.search(r"[A-Za-z0-9+/]{16}|\d\.\d", log.replace("127.0.0.1", "")), log


def test_run_show_budget_and_status_commands(non_interactive):
    deployment = non_interactive
    exit_status, output = deployment.run_command("run")
    assert exit_status == 0, output
    assert deployment.get_spent_epsilons() == [1000] * 4
    assert deployment.load_study().run()["n"].replayed
    assert run_json_command(deployment, "show", 1)["rows"][0]["n"] == 6
    assert deployment.run_command("query", COUNT_SQL.lower(), "--epsilon", 1000, "--name", "n")[0] == 0
    for options, key in (([], "analyst.key"), ([], "s0.key"), (["--site", "s1"], "absent.key")):
        budget = run_json_command(deployment, "budget", *options, key=key)
        assert budget["spent"] == {"epsilon": 1000, "delta": 0}
    status = run_json_command(deployment, "status", key="s0.key")
    assert [site["site"] for site in status["sites"]] == deployment.sites
    assert all(site["online"] is True for site in status["sites"])
    assert deployment.get_spent_epsilons() == [1000] * 4


def test_undeclared_release_is_rejected_by_default(non_interactive):
    spent_before = non_interactive.get_spent_epsilons()
    exit_status, output = non_interactive.run_command("query", COUNT_SQL, "--epsilon", 1)
    assert exit_status == 4
    assert "does not declare this release" in output
    with pytest.raises(QueryError, match="different epsilon"):
        non_interactive.load_study().query(COUNT_SQL, 1001, name="n")
    assert non_interactive.get_spent_epsilons() == spent_before


def test_unlisted_key_and_wrong_role_are_rejected(non_interactive):
    deployment = non_interactive
    unlisted_key = deployment.path.with_name("unlisted.key")
    key_line = credentials.generate_identity_key(unlisted_key)
    assert deployment.run_command("status", key=unlisted_key)[0] == 4
    _, output = deployment.run_command("site", "--data", "s0.csv", key=unlisted_key)
    assert "lists no site with this key" in output
    with pytest.raises(InputError, match="lists no analyst"):
        veilsum.Study.load(deployment.path, key=unlisted_key).query(COUNT_SQL, 1)
    edited_path = deployment.copy_study_file(
        "[analysts.ana]", f"[analysts.intruder]\n{key_line}\n[analysts.ana]"
    )
    with pytest.raises(PartyError, match="does not accept this key"):
        veilsum.Study.load(edited_path, key=unlisted_key).run()
    with pytest.raises(PartyError, match="another role"):
        veilsum.Study.load(deployment.path, key=deployment.path.with_name("s0.key")).run()


def test_study_file_mismatch_is_named_before_any_charge(tmp_path):
    edits_by_setting = {
        r"\[columns\] age": ("max = 100", "max = 99"),
        r"\[budget\]": ("1e12", "1e11"),
        r"\[trust\]": ("[trust]", "[trust]\ncolluders = 0"),
        "interactive": ("interactive = true", ""),
    }
    path = deployments.write_deployment(tmp_path, sites=4, trust="dropouts = 1", extra=DECLARED_RELEASE)
    with LocalDeployment(path) as deployment:
        deployment.start_all()
        for setting, (old, new) in edits_by_setting.items():
            edited_path = deployment.copy_study_file(old, new)
            with pytest.raises(PartyError, match=f"coordinator's study file differs in {setting}"):
                veilsum.Study.load(edited_path, key=deployment.key).run()
            deployment.start_party("s2", study=edited_path)
            with pytest.raises(
                PartyError, match=f"Site 's2' refused.*differs in {setting}.*Nothing was charged"
            ):
                deployment.wait_until_online().load_study().run()
        assert deployment.get_spent_epsilons() == [0] * 5


def test_key_rotation_and_new_release_keep_ledgers(tmp_path):
    path = deployments.write_deployment(
        tmp_path, sites=2, interactive=False, budget="epsilon = 2500", extra=DECLARED_RELEASE
    )
    with LocalDeployment(path) as deployment:
        deployment.start_all().load_study().run()
        config = deployment.config
        old_public_keys = {"s0": config.sites[0].key, "analyst": config.deployment.analysts["ana"]}
        for party, old_public_key in old_public_keys.items():
            key_path = path.with_name(f"{party}.key")
            key_path.rename(key_path.with_suffix(".old"))
            old_line = f'key = "ed25519:{old_public_key.hex()}"'
            studies.replace_in_file(path, old_line, credentials.generate_identity_key(key_path))
        tls_key_path = path.with_name("coordinator.key")
        tls_key_path.unlink()
        old_certificate = f'certificate = """\n{config.deployment.certificate}"""'
        studies.replace_in_file(path, old_certificate, credentials.generate_coordinator_key(tls_key_path))

        declare_release(path, "second")
        results = deployment.start_all().load_study().run()
        assert results["n"].replayed
        assert not results["second"].replayed
        assert results["second"].rows[0]["n"] == 6
        assert deployment.run_command("status", key="analyst.old")[0] == 4

        declare_release(path, "third")
        assert deployment.start_all().run_command("run")[0] == 3
        assert deployment.get_spent_epsilons() == [2000] * 3


def test_concurrent_queries_and_lost_coordinator_ledger_never_overspend(tmp_path):
    path = deployments.write_deployment(tmp_path, budget="epsilon = 1")
    with LocalDeployment(path) as deployment, ThreadPoolExecutor(12) as pool:
        study = deployment.start_all().load_study()
        futures = [pool.submit(study.query, COUNT_SQL, 0.125) for _ in range(12)]
        errors = [future.exception() for future in futures]
        assert errors.count(None) == 8
        assert sum(isinstance(error, BudgetExceeded) for error in errors) == 4
        with pytest.raises(QueryError, match="height"):
            study.query("SELECT AVG(height) FROM data", 0.1)
        path.with_name("t.ledger").unlink()
        with pytest.raises(BudgetExceeded, match="nothing is left"):
            study.query(COUNT_SQL, 0.125)
        assert deployment.get_spent_epsilons() == [1, 1, 1, 1]


def test_site_load_error_names_column_but_not_cell(non_interactive):
    non_interactive.path.with_name("bad.csv").write_text("age,gain,kind,grade,free\nsecret,1,a,1,1\n")
    exit_status, output = non_interactive.run_command("site", "--data", "bad.csv", key="s0.key")
    assert exit_status == 2
    assert "age" in output
    assert "secret" not in output


def test_site_with_only_undeclared_values_does_not_start(non_interactive):
    path = non_interactive.path.with_name("undeclared.csv")
    path.write_text("age,gain,kind,grade,free\n30,1,secret,1,1\n")
    exit_status, output = non_interactive.run_command("site", "--data", path.name, key="s0.key")
    assert exit_status == 2
    assert "allow_undeclared" in output
    assert "secret" not in output


def test_network_demo_succeeds_and_stops_its_processes(tmp_path):
    process = studies.run_command("demo", "--network", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "bytes over TLS" in process.stdout
    assert "Refused" in process.stdout
    logs = [path.read_text(encoding="utf-8") for path in (tmp_path / "veilsum-demo").glob("*.log")]
    assert [log.endswith("Stopped.\n") for log in logs] == [True] * 6
