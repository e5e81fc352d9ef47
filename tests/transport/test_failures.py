"""Kill, stop or stall a party's process during a release. tests/protocol interrupts every stage in one process."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import deployments, studies
from tests.deployments import COUNT_SQL, LocalDeployment, wait_until
from tests.transport import faults
from tests.transport.test_deployment import TRAINING_ROWS
from veilsum import PartyError
from veilsum.ledger import Ledger
from veilsum.transport.client import AnalystClient

EPSILON = 10**6
ROW_COUNT = 200
FIRST_STEP_INDEX = 2


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    path = deployments.write_deployment(tmp_path_factory.mktemp("deployment"), sites=2, rows=TRAINING_ROWS)
    with LocalDeployment(path, faults.install_hooks) as deployment:
        yield deployment.start_all()


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def release_count(deployment):
    return deployment.load_study().query(COUNT_SQL, EPSILON).rows[0]["n"]


def assert_count_is_released(deployment):
    assert release_count(deployment) == ROW_COUNT


def assert_model_is_released(deployment):
    model = deployment.load_study().train(
        "logistic", target="kind", features=["age"], epsilon=EPSILON, delta=0
    )
    assert model.predict_proba({"age": [25, 55, 65, 95]}).argmax(axis=1).tolist() == [0, 0, 1, 1]


def assert_one_new_charge(deployment, spent_before):
    """Assert that every ledger has one new charge, and that it has its answer."""
    assert deployment.get_spent_epsilons() == [spent + EPSILON for spent in spent_before]
    for site in [None, *deployment.sites]:
        wait_until(lambda site=site: Ledger.from_config(deployment.config, site).list_entries()[-1].answer)


@pytest.mark.parametrize("party", ["s0", "coordinator"])
@pytest.mark.parametrize(
    ("assert_released", "timing", "step_index"),
    [(assert_count_is_released, "after", 0), (assert_model_is_released, "before", 3)],
)
def test_killed_party_resumes_with_one_charge(deployment, pool, party, assert_released, timing, step_index):
    spent_before = deployment.get_spent_epsilons()
    faults.set_fault(deployment, party, timing, FIRST_STEP_INDEX + step_index)
    future = pool.submit(assert_released, deployment)
    assert deployment.wait_for_exit(party) == -signal.SIGKILL
    faults.clear_fault(deployment)
    deployment.start_party(party)
    future.result()
    assert_one_new_charge(deployment, spent_before)
    for site in deployment.sites:
        sent_words = faults.read_sent_words(deployment, site)
        assert len(set(sent_words)) == len(sent_words)


@pytest.mark.parametrize("is_finished_unattended", [False, True])
def test_asking_again_attaches_to_the_release_of_a_killed_analyst(deployment, pool, is_finished_unattended):
    spent_before = deployment.get_spent_epsilons()
    faults.set_fault(deployment, "s1", "after", FIRST_STEP_INDEX, "pause")
    deployment.spawn_process(
        "analyst", "query", deployment.path, COUNT_SQL, "--epsilon", EPSILON, "--key", deployment.key
    )
    faults.wait_for_fault(deployment)
    deployment.kill_party("analyst")
    if is_finished_unattended:
        faults.clear_fault(deployment)
        assert_one_new_charge(deployment, spent_before)
        deployment.start_party("coordinator")
    study = deployment.load_study(progress=lambda *_: faults.clear_fault(deployment))
    assert study.query(COUNT_SQL.lower(), EPSILON).rows[0]["n"] == ROW_COUNT
    assert_one_new_charge(deployment, spent_before)


def test_restored_coordinator_recovers_charges_and_answers(deployment, tmp_path):
    ledger_path = Ledger.from_config(deployment.config).path
    backup_path = shutil.copy(ledger_path, tmp_path)
    expected_rows = deployment.load_study().query(COUNT_SQL, 0.01, name="later").rows
    deployment.kill_party("coordinator")
    shutil.copy(backup_path, ledger_path)
    deployment.start_party("coordinator")
    deployment.wait_for_log("coordinator", "Recovered 1 ledger entries")
    assert AnalystClient(deployment.config, deployment.key).recover_entries() == 0
    result = deployment.load_study().query(COUNT_SQL, 0.01, name="later")
    assert (result.rows, result.replayed) == (expected_rows, True)
    assert len(set(deployment.get_spent_epsilons())) == 1


def test_site_that_stays_away_is_left_out_within_dropouts(tmp_path):
    path = deployments.write_deployment(tmp_path, sites=4, rows=TRAINING_ROWS, trust="dropouts = 1")
    with LocalDeployment(path, faults.install_hooks) as deployment:
        deployment.start_all()
        faults.set_fault(deployment, "s0", "before", FIRST_STEP_INDEX)
        result = deployment.load_study().query(COUNT_SQL, EPSILON)
        assert result.rows[0]["n"] == 150
        assert any("'s0' dropped out" in note for note in result.notes)
        assert deployment.get_spent_epsilons() == [EPSILON, 0, EPSILON, EPSILON, EPSILON]
        assert [deployment.run_command(command)[0] for command in ("status", "preflight")] == [0, 4]


@pytest.mark.parametrize("party", ["s0", "coordinator"])
def test_sigterm_lets_release_finish(deployment, pool, party):
    faults.set_fault(deployment, "s1", "before", FIRST_STEP_INDEX, "pause")
    future = pool.submit(assert_count_is_released, deployment.wait_until_online())
    faults.wait_for_fault(deployment)
    deployment.processes[party].terminate()
    faults.clear_fault(deployment)
    future.result()
    assert deployment.wait_for_exit(party) == 0
    assert deployment.read_log(party).endswith("Stopped.\n")
    deployment.start_party(party)


@pytest.mark.parametrize(("party", "paused_site"), [("s0", "s0"), ("coordinator", "s1")])
def test_second_signal_stops_immediately_and_the_release_resumes(deployment, pool, party, paused_site):
    spent_before = deployment.get_spent_epsilons()
    faults.set_fault(deployment, paused_site, "before", FIRST_STEP_INDEX, "pause")
    future = pool.submit(assert_count_is_released, deployment.wait_until_online())
    faults.wait_for_fault(deployment)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        os.kill(deployment.processes[party].pid, signal_number)
    assert deployment.wait_for_exit(party) == 0
    faults.clear_fault(deployment)
    deployment.start_party(party)
    future.result()
    assert_one_new_charge(deployment, spent_before)


@pytest.mark.parametrize(("party", "signal_number"), [("s0", signal.SIGTERM), ("coordinator", signal.SIGINT)])
def test_idle_party_stops_cleanly(deployment, party, signal_number):
    os.kill(deployment.processes[party].pid, signal_number)
    assert deployment.wait_for_exit(party) == 0
    assert deployment.read_log(party).endswith("Stopped.\n")
    assert "ERROR" not in deployment.read_log(party)
    deployment.start_party(party)


def test_paused_site_times_out_and_the_release_finishes_when_it_returns(deployment, pool):
    deployment.start_party("coordinator")
    original_text = deployment.path.read_text()
    spent_before = deployment.wait_until_online().get_spent_epsilons()
    studies.replace_in_file(deployment.path, f"timeout = {deployments.TIMEOUT_SECONDS}", "timeout = 0.5")
    os.kill(deployment.processes["s1"].pid, signal.SIGSTOP)
    with pytest.raises(PartyError, match=r"'s1'.* did not answer.*Nothing was charged"):
        release_count(deployment)
    os.kill(deployment.processes["s1"].pid, signal.SIGCONT)

    deployment.path.write_text(original_text)
    faults.set_fault(deployment, "s1", "after", FIRST_STEP_INDEX + 2, "stall")
    future = pool.submit(assert_model_is_released, deployment.wait_until_online())
    deployment.wait_for_log("coordinator", "will resume")
    faults.clear_fault(deployment)
    future.result()
    assert_one_new_charge(deployment, spent_before)
