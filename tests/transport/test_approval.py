"""Manual approval in a running deployment. The owners of s0 and s1 decide each request, and s2 is automatic."""

import json

from tests import deployments
from tests.deployments import COUNT_SQL, LocalDeployment, wait_until
from veilsum.transport.client import AnalystClient

MANUAL_SITES = ("s0", "s1")


def start_deployment(directory, **options):
    deployment = LocalDeployment(deployments.write_deployment(directory, **options))
    deployment.start_party("coordinator")
    for site in deployment.sites:
        deployment.start_party(site, *(["--approval", "manual"] if site in MANUAL_SITES else []))
    return deployment.wait_until_online()


def start_analyst(deployment, command, *arguments, study=None):
    deployment.spawn_process(
        "analyst", command, study or deployment.path, *arguments, "--key", deployment.key
    )
    deployment.wait_for_log("analyst", "waiting for approval")


def approve_everywhere(deployment, request_id):
    for site in MANUAL_SITES:
        deployment.open_store(site).decide_request(request_id, "approved", "")


def read_json(command_outcome):
    exit_status, output = command_outcome
    assert exit_status == 0, output
    return json.loads(output)


def test_request_waits_through_restarts_and_one_approval_buys_one_charge(tmp_path):
    query = ("query", "SELECT COUNT(*) AS n FROM data WHERE old", "--epsilon", 1000, "--why", "Plan beds")
    with start_deployment(tmp_path, sites=2, interactive=False, budget="epsilon = 2500") as deployment:
        start_analyst(deployment, *query)
        assert "approval at sites 's0', 's1'" in deployment.read_log("analyst")
        (request,) = read_json(deployment.run_owner_command("s0", "list", "--format", "json"))["requests"]
        assert (request["analyst"], request["why"], request["declared"]) == ("ana", "Plan beds", False)
        assert request["columns"] == ["age", "old"]
        assert (request["charge"]["epsilon"], request["remaining"]["epsilon"]) == (1000, 1500)
        assert deployment.run_owner_command("s0", "approve", request["id"])[0] == 0

        deployment.kill_party("analyst")
        for party in ("coordinator", *MANUAL_SITES):
            deployment.start_party(party)  # with no --approval, which must not disable it
        analyst = AnalystClient(deployment.config, deployment.key)
        wait_until(
            lambda: (
                [release.progress.awaiting_approval for release in analyst.get_status().pending_releases]
                == [("s1",)]
            )
        )
        assert "Waiting for approval at site 's1'" in deployment.run_command("status")[1]
        assert deployment.get_spent_epsilons() == [0] * 3
        assert deployment.run_owner_command("s1", "approve", request["id"])[0] == 0
        deployment.wait_for_log("coordinator", "Released")
        assert deployment.load_study().query(query[1], 1000).rows[0]["n"] == 2
        assert deployment.get_spent_epsilons() == [1000] * 3
        assert "already run" in deployment.run_owner_command("s0", "decline", request["id"])[1]

        start_analyst(deployment, *query)
        (second_id,) = deployment.wait_for_requests("s0")
        assert deployment.run_owner_command("s0", "decline", second_id, "--reason", "Asked before")[0] == 0
        assert deployment.wait_for_exit("analyst") == 4
        assert "Site 's0' refused. Its owner declined the request: 'Asked before'" in deployment.read_log(
            "analyst"
        )
        assert deployment.run_command("query", COUNT_SQL, "--epsilon", 2000)[0] == 3
        assert deployment.get_spent_epsilons() == [1000] * 3

        for site, decision in (("s0", "declined"), ("s1", "withdrawn")):
            events = read_json(deployment.run_owner_command(site, "log", "--format", "json"))["events"]
            outcomes = [event["outcome"] for event in events]
            assert outcomes == ["queued", "approved", "accepted", "released", "queued", decision, "refused"]
            assert {event["analyst"] for event in events} == {"ana"}
            assert events[-1]["question"] == COUNT_SQL


def test_declined_release_blocks_no_other_and_only_the_analyst_declares_them(tmp_path):
    releases = "".join(
        f"[releases.{name}]\n{keys}\nepsilon = {epsilon}\n"
        for name, keys, epsilon in (
            ("range", 'find = "range"\ncolumn = "free"', 1),
            ("mean", 'sql = "SELECT AVG(free) FROM data"\nusing = "range"', 10),
            ("model", 'model = "linear"\ntarget = "age"\nfeatures = ["gain"]', 100),
            ("score", 'analysis = "evaluation"\nmodel = "model"', 1000),
        )
    )
    with start_deployment(tmp_path) as deployment:
        start_analyst(
            deployment, "run", study=deployment.copy_study_file("[coordinator]", f"{releases}[coordinator]")
        )
        range_id, model_id = deployment.wait_for_requests("s0", 2)
        assert deployment.wait_for_requests("s1", 2) == [range_id, model_id]
        approve_everywhere(deployment, model_id)
        deployment.wait_for_log("coordinator", "Released 'model'")
        deployment.open_store("s1").decide_request(range_id, "declined", "")
        (score_id,) = deployment.wait_for_requests("s1")
        wait_until(lambda: deployment.open_store("s0").get_request(score_id))
        approve_everywhere(deployment, score_id)
        assert deployment.wait_for_exit("analyst") == 4
        assert "'mean' was not released. It depends on 'range'" in deployment.read_log("analyst")
        assert deployment.get_spent_epsilons() == [1100] * 4


def test_joint_charge_is_shown_whole_until_it_is_paid(tmp_path):
    releases = "".join(
        f'[releases.{name}]\nsql = "SELECT AVG({name}) FROM data"\n' for name in ("age", "gain")
    )
    with start_deployment(
        tmp_path, sites=2, budget="epsilon = 2\nreserve = 0.5", extra=releases
    ) as deployment:
        start_analyst(deployment, "run")
        first_id, second_id = deployment.wait_for_requests("s1", 2)
        deployment.wait_for_requests("s0", 2)
        for request_id, expected_charge, expected_note in (
            (first_id, 1, "whole charge"),
            (second_id, 0, "paid"),
        ):
            request = read_json(deployment.run_owner_command("s0", "list", "--format", "json"))["requests"][0]
            assert (request["charge"]["epsilon"], request["remaining"]["epsilon"]) == (expected_charge, 1)
            assert expected_note in request["note"]
            approve_everywhere(deployment, request_id)
            wait_until(lambda: deployment.get_spent_epsilons() == [1] * 3)
        assert deployment.wait_for_exit("analyst") == 0
