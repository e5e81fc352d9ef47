"""Reloading, preflight, status, metrics and duplicate sites, in one running deployment."""

import json
import os
import shutil

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import deployments
from tests.deployments import COUNT_SQL, LocalDeployment, wait_until
from veilsum import PartyError
from veilsum.transport import credentials, reloading

EPSILON = 10**6


def shorten_waits(party):
    reloading.MIN_FILE_AGE_SECONDS = 0.02
    if party == "copy":  # as on another machine
        os.environ["VEILSUM_STATE_DIR"] = "other-state"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    path = deployments.write_deployment(tmp_path_factory.mktemp("deployment"), sites=2, interactive=False)
    with LocalDeployment(path, shorten_waits) as deployment:
        deployment.metrics_ports = {party: deployments.find_free_port() for party in ("coordinator", "s0")}
        for party, port in deployment.metrics_ports.items():
            deployment.start_party(party, "--metrics", port)
        deployment.start_party("s1")
        yield deployment.wait_until_online()


def declare_count(deployment, name):
    with deployment.path.open("a") as file:
        file.write(f'[releases.{name}]\nsql = "{COUNT_SQL}"\nepsilon = {EPSILON}\n')


def release_count(deployment, name):
    declare_count(deployment, name)
    return deployment.load_study().run()[name].rows[0]["n"]


def read_metrics(deployment, party):
    text = httpx.get(f"http://127.0.0.1:{deployment.metrics_ports[party]}/metrics", trust_env=False).text
    families = text_string_to_metric_families(text)
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_new_releases_and_rows_need_no_restart(deployment):
    data_path = deployment.path.with_name("s0.csv")
    original_rows = data_path.read_text()
    assert release_count(deployment, "before") == 6
    data_path.write_text(original_rows + "30,1,a,1,1\n")
    assert release_count(deployment, "after") == 7

    metrics = read_metrics(deployment, "s0")
    data_path.write_text(original_rows + "secret,1,a,1,1\n")
    spent_before = deployment.get_spent_epsilons()
    exit_status, output = deployment.run_command("status")
    assert exit_status == 4
    assert "Site 's0': Its data is not ready" in output
    assert read_metrics(deployment, "s0") == metrics
    with pytest.raises(PartyError, match="not ready"):
        release_count(deployment, "later")
    assert deployment.get_spent_epsilons() == spent_before
    assert "secret" not in output + deployment.read_log("s0") + deployment.read_log("coordinator")
    data_path.write_text(original_rows)
    assert deployment.load_study().run()["later"].rows[0]["n"] == 6


def test_analysts_change_with_no_restart_and_invalid_file_stops_releases(deployment):
    original_text = deployment.path.read_text()
    key_line = credentials.generate_identity_key(deployment.path.with_name("bo.key"))
    copy_path = deployment.copy_study_file("[analysts.ana]", f"[analysts.bo]\n{key_line}\n[analysts.ana]")
    shutil.copy(copy_path, deployment.path)
    assert deployment.run_command("preflight", key="bo.key")[0] == 0
    for text, expected in (("[", "not valid TOML"), (original_text.replace('"t"', '"u"'), "name changed")):
        deployment.path.write_text(text)
        exit_status, output = deployment.run_command("status", study=copy_path)
        assert exit_status == 4
        assert expected in output
        assert "Site 's1': Its study file has changed" in output
    deployment.path.write_text(original_text)
    assert "does not accept this key" in deployment.run_command("status", key="bo.key", study=copy_path)[1]


def test_preflight_names_each_fault_and_charges_nothing(deployment):
    spent_before = deployment.get_spent_epsilons()
    exit_status, output = deployment.run_command("preflight", "--format", "json")
    assert exit_status == 0, output
    checks = {finding["check"] for finding in json.loads(output)["findings"] if finding["party"] == "s1"}
    assert checks >= {"version", "study file", "ledger", "data"}

    deployment.start_party("s1", study=deployment.copy_study_file("max = 100", "max = 99"))
    declare_count(deployment, "unknown")
    exit_status, output = deployment.wait_until_online().run_command("preflight")
    assert exit_status == 4
    assert "Site 's1': Its study file differs in [columns] age" in output
    assert "Site 's1': Its study file lacks or differs in 'unknown'" in output
    assert "Site 's0'" not in output

    deployment.kill_party("s1")
    exit_status, output = deployment.run_command("status", key="s0.key")
    assert exit_status == 4
    assert "Site 's1': It has been offline" in output
    deployment.start_party("s1")
    assert deployment.wait_until_online().run_command("status")[0] == 0
    assert deployment.get_spent_epsilons() == spent_before


def test_site_that_runs_twice_is_named_and_stopped(deployment, tmp_path):
    arguments = ("--key", deployment.path.with_name("s1.key"), "--data", deployment.path.with_name("s1.csv"))
    deployment.spawn_process("twin", "site", deployment.path, *arguments)
    deployment.spawn_process("copy", "site", shutil.copy(deployment.path, tmp_path), *arguments)
    assert deployment.wait_for_exit("twin") == 2
    assert f"Site 's1' is already running as process {deployment.processes['s1'].pid}" in deployment.read_log(
        "twin"
    )
    assert deployment.wait_for_exit("copy") == 4
    assert "Site 's1' is already running" in deployment.read_log("copy")
    assert "Site 's1' is running twice" in deployment.read_log("coordinator")
    assert "Site 's1': It was started twice" in deployment.run_command("status")[1]
    assert release_count(deployment, "once") == 6


def test_metrics_follow_the_ledger_and_the_connections(deployment):
    before = read_metrics(deployment, "coordinator")
    deployment.load_study().run()
    release_count(deployment, "measured")
    spent = float(deployment.get_spent_epsilons()[0])
    for party in ("coordinator", "s0"):
        assert read_metrics(deployment, party)["veilsum_budget_spent", "epsilon"] == spent
    after = read_metrics(deployment, "coordinator")
    assert after["veilsum_releases_total", "released"] > before["veilsum_releases_total", "released"]
    assert all(name.startswith("veilsum_") for name, *_ in after)
    deployment.kill_party("s1")
    wait_until(lambda: read_metrics(deployment, "coordinator")["veilsum_site_online", "s1"] == 0)
    deployment.start_party("s1")
