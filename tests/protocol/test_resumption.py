"""Releases resume under their first charge, and nobody learns two different totals for one step."""

import collections
import contextlib
import itertools
import shutil
from fractions import Fraction

import numpy as np
import pytest
from msgspec.structs import replace

from tests import studies
from tests.protocol.crashes import DEPLOYMENTS, CrashingDeployment, Killed
from tests.protocol.dry_runs import COUNT_SQL
from tests.protocol.malicious_coordinator import COLLECT, CONFIRM, UNMASK
from tests.test_every_analysis import RELEASES, write_release_study
from veilsum import LedgerError, PartyError, Study
from veilsum.analyses import registry
from veilsum.errors import ReleaseInterrupted
from veilsum.ledger import Ledger
from veilsum.ledger.checkpoints import get_checkpointer
from veilsum.ledger.journal import Journal
from veilsum.noise import Gaussian, Laplace, csprng
from veilsum.protocol import aggregation, attempt, enclave, messages, recovery, resumption, session, site
from veilsum.protocol.coordinator import Coordinator
from veilsum.protocol.executor import AggregateEvaluator
from veilsum.secagg import messages as secagg_messages
from veilsum.study import maintenance

TRAINING_KEYS = {"target": "kind", "features": ["age"], "epsilon": 1}
QUERY = registry.build_release(None, {"sql": f"{COUNT_SQL} GROUP BY grade, band, kind", "epsilon": 1})
TRAINING = registry.build_release(None, {"model": "logistic", **TRAINING_KEYS})


def record_totals(monkeypatch):
    """Return the distinct totals that the coordinator ever sees, by the number of steps that it had completed."""
    totals = collections.defaultdict(set)
    sum_step = session.MultiSiteSession._sum_step

    def record(self, step_index, parameters):
        sums = sum_step(self, step_index, parameters)
        totals[step_index].add(tuple((vector.tobytes(), sites) for vector, sites in sums))
        return sums

    monkeypatch.setattr(session.MultiSiteSession, "_sum_step", record)
    return totals


def interrupt_after(step_count):
    def progress(_release, completed_steps, _step_count):
        if completed_steps == step_count:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("release", [QUERY, TRAINING], ids=["query", "training"])
@pytest.mark.parametrize(
    ("trust", "victim"),
    [
        (trust, victim)
        for trust, options in DEPLOYMENTS.items()
        for victim in ["site", "coordinator", *(["enclave"] if "enclave" in options else [])]
    ],
)
def test_party_killed_at_every_stage_finishes_with_one_charge(tmp_path, monkeypatch, trust, victim, release):  # noqa: C901
    """The victim dies before and after each message that it has not died at yet, so each attempt gets one further."""
    monkeypatch.setattr(session, "MAX_ATTEMPTS_PER_STEP", 100)
    options = DEPLOYMENTS[trust]  # with the fewest sites, to save time
    options = options | {
        "sites": options.get("sites", 3) - 1,
        "trust": f"{options.get('trust', '')}\ncolluders = 0",
    }
    deployment = CrashingDeployment(tmp_path, **options)
    totals = record_totals(monkeypatch)
    victim_index = deployment.enclave_index if victim == "enclave" else 1
    fatal_step = 0 if release is QUERY else 2
    position = {"step": 0, "message": 0}
    fatal_stages = set()

    def is_fatal(*stage):
        is_new = stage not in fatal_stages and (position["step"] == fatal_step or "close" in stage)
        if is_new:
            fatal_stages.add(stage)
        return is_new

    def deliver(party_index, message):
        if party_index == 0 and deployment.is_request(party_index, message, messages.GetState):
            position["message"] = 0
        if party_index != victim_index:
            return deployment.handle_message(party_index, message)
        position["message"] += 1
        is_close = message.startswith(b"\x85\xa4type\xa5close") and b"analysis" in message
        stage = "close" if is_close else position["message"]
        dies_before = is_fatal(stage, "before")
        reply = None if dies_before else deployment.handle_message(party_index, message)
        if not (dies_before or is_fatal(stage, "after")):
            return reply
        if victim == "coordinator":
            deployment.kill_coordinator()
        deployment.restart_party(party_index)
        # A site that stayed silent would count as a dropout where the study allows one.
        return deployment.handle_message(party_index, message) if "dropouts" in trust else None

    def write_values(journal, values, write=Journal.write_values, **options):
        is_total = victim == "coordinator" and f"step {fatal_step}" in values
        if is_total and is_fatal("total", "before"):
            deployment.kill_coordinator()
        write(journal, values, **options)
        if is_total and is_fatal("total", "after"):
            deployment.kill_coordinator()

    def progress(_release, completed_steps, _step_count):
        position.update(step=completed_steps, message=100)

    deployment.deliver = deliver
    monkeypatch.setattr(Journal, "write_values", write_values)
    # One analyst's client repeats its request. Another asks anew, and the name then finds the answer.
    release = deployment.sign_release(release) if release is QUERY else replace(release, name="model")
    outcome = None
    for _ in range(100):
        with contextlib.suppress(Killed, PartyError):
            outcome = deployment.make_release(release, progress)
            break
    assert outcome is not None
    assert len(fatal_stages) >= 8
    assert any("close" in stage for stage in fatal_stages)
    assert all(len(step_totals) == 1 for step_totals in totals.values())
    assert b"dropped out" not in outcome.entry.answer

    deployment.deliver = deployment.handle_message
    recovery.synchronize_sites(deployment.transport, deployment.config)
    for entries in deployment.list_all_entries():
        assert [(entry.charge.budget_charge.epsilon, entry.answer) for entry in entries] == [
            (1, outcome.entry.answer)
        ]
    assert not list(deployment.path.parent.glob("*.journal*"))


def test_absent_site_interrupts_release_and_is_named(tmp_path):
    deployment = CrashingDeployment(tmp_path, budget="epsilon = 1")

    def disconnect_site(_release, completed_steps, _step_count):
        if completed_steps == 2:
            deployment.deliver = lambda index, message: (
                None if index == 2 else deployment.handle_message(index, message)
            )

    with pytest.raises(ReleaseInterrupted, match=r"'s2' did not answer.*Ask again to resume") as error_info:
        deployment.make_release(TRAINING, disconnect_site)
    assert (error_info.value.sites, error_info.value.is_transient) == (("s2",), True)
    deployment.deliver = deployment.handle_message
    second_request = deployment.sign_release(TRAINING)
    answer = deployment.make_release(second_request).entry.answer
    assert deployment.make_release(second_request).entry.answer == answer
    assert deployment.get_spent_epsilons() == [1] * 3


def test_signed_survivor_list_is_repeated_when_the_dropout_returns(tmp_path, monkeypatch):
    deployment = CrashingDeployment(tmp_path, **DEPLOYMENTS["distributed with dropouts"])
    totals = record_totals(monkeypatch)
    deployment.deliver = lambda index, message: (
        None if index == 3 else deployment.handle_message(index, message)
    )
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(session.trust, "build_noisy_aggregate", lambda *_: deployment.kill_coordinator())
        deployment.make_release(QUERY)
    deployment.deliver = deployment.handle_message
    assert b"'s3' dropped out" in deployment.make_release(QUERY).entry.answer
    assert len(totals[0]) == 1
    assert deployment.get_spent_epsilons() == [1, 1, 1, 0]


@pytest.mark.parametrize("failing_write", ["ledger", "journal", "record"])
def test_site_that_cannot_write_costs_nobody_anything(tmp_path, monkeypatch, failing_write):
    deployment = CrashingDeployment(tmp_path)
    ledger = deployment.ledgers[2]
    if failing_write == "record":
        deployment.ledgers[2] = replace(
            ledger, record=replace(ledger.record, directory=deployment.path / "file")
        )
        deployment.restart_party(2)
    release = deployment.sign_release(QUERY)
    suffix = "-journal" if failing_write == "ledger" else f"-{release.authorization.id}.journal"
    if failing_write != "record":  # SQLite cannot create this file, as on a full or read-only disk
        ledger.path.with_name(ledger.path.name + suffix).symlink_to(tmp_path / "missing" / "file")
    for _ in range(2):
        with pytest.raises(PartyError, match=r"'s2' refused.*cannot be used.*Nothing was charged"):
            deployment.make_release(release)
    assert deployment.list_all_entries() == [[]] * 4


# A cheating coordinator.


def assert_all_refuse(responses, reason):
    assert responses
    assert all(
        isinstance(response, messages.Refusal) and reason in response.reason
        for response in responses.values()
    )


@pytest.mark.parametrize("dropouts", [0, 1])
def test_repeated_step_has_same_total_after_restart_and_new_rows(tmp_path, dropouts):
    coordinator = CrashingDeployment(tmp_path, sites=4, trust=f"dropouts = {dropouts}")
    first_totals = coordinator.begin_release(coordinator.sign_release(QUERY)).run_until().totals
    coordinator._loaders[0] = coordinator._loaders[3]
    coordinator.restart_sites()
    coordinator.begin_release(coordinator.sign_release(QUERY), release_id=coordinator.release_id).run_until()
    np.testing.assert_array_equal(coordinator.totals, first_totals)
    assert np.abs(first_totals[0]).max() > 0
    assert coordinator.get_spent_epsilons() == [1] * 4


def test_step_cannot_be_repeated_with_other_parameters_or_after_a_later_one(tmp_path):
    coordinator = CrashingDeployment(tmp_path)
    release = coordinator.sign_release(TRAINING)
    coordinator.begin_release(release).run_until(COLLECT + 3)
    coordinator.restart_sites()
    assert_all_refuse(coordinator.begin_release(release, first_step=1).run_round(), "expected at least 2")
    coordinator.begin_release(
        release, lambda aggregate: np.zeros(aggregate.parameter_count).tobytes(), first_step=2
    )
    assert_all_refuse(coordinator.run_until(COLLECT).run_round(), "other parameters")


@pytest.mark.parametrize(("first_dropouts", "second_dropouts"), [((), (3,)), ((3,), ()), ((2,), (3,))])
def test_step_cannot_be_repeated_over_other_sites(tmp_path, first_dropouts, second_dropouts):
    """The difference of the two totals would be one site's vector."""
    coordinator = CrashingDeployment(tmp_path, sites=4, trust="dropouts = 1")
    release = coordinator.sign_release(QUERY)
    coordinator.begin_release(release).run_until(COLLECT).run_round(dropped_sites=first_dropouts)
    assert len(coordinator.run_until().totals) == 1
    coordinator.restart_sites()
    coordinator.begin_release(release).run_until(COLLECT).run_round(dropped_sites=second_dropouts)
    assert coordinator.round_index == CONFIRM
    responses = coordinator.run_round()
    assert_all_refuse(
        {index: responses[index] for index in responses.keys() - {*first_dropouts}}, "survivor list"
    )
    assert (coordinator.outgoing, coordinator.totals) == ({}, [])


def test_split_survivor_lists_reach_no_quorum_across_attempts(tmp_path):
    coordinator = CrashingDeployment(tmp_path, sites=4, trust="dropouts = 1")
    release = coordinator.sign_release(QUERY)
    coordinator.begin_release(release).run_until(CONFIRM)
    coordinator.run_round(lambda index, message: secagg_messages.Confirm((3,)) if index < 2 else message)
    for dropped_sites in [(), (2,), (3,)]:
        coordinator.begin_release(release).run_until(COLLECT).run_round(dropped_sites=dropped_sites)
        coordinator.run_round()
        assert (coordinator.round_index, coordinator.outgoing, len(coordinator.totals)) == (UNMASK, {}, 0)


def test_sites_at_different_steps_or_charges_share_no_session(tmp_path):
    coordinator = CrashingDeployment(tmp_path)
    for change in ({"first_step": 1}, {"release_id": "1" * 32}):
        coordinator.begin_release(coordinator.sign_release(TRAINING))

        def tamper(index, message, change=change):
            proposal = coordinator.build_proposal(secagg_messages.pack_message(message))
            return replace(proposal, **change) if index == 0 else proposal

        coordinator.run_round(tamper)
        assert not coordinator.outgoing  # the odd site's signature is not valid in this session


def test_charge_cannot_be_resumed_as_another_request_or_after_it_closed(tmp_path):
    coordinator = CrashingDeployment(tmp_path)
    release_id = (
        coordinator.begin_release(coordinator.sign_release(TRAINING)).run_until(COLLECT + 1).release_id
    )
    coordinator.begin_release(coordinator.sign_release(QUERY), release_id=release_id)
    assert_all_refuse(coordinator.run_round(), "paid for a different")
    coordinator.send_message(0, messages.Close(None, release_id, is_abandoned=True))
    coordinator.begin_release(coordinator.sign_release(TRAINING), release_id=release_id, first_step=1)
    coordinator.assert_refused(0, coordinator.get_honest_message(0), "release is closed")


@pytest.mark.parametrize("fault", ["deleted", "restored"])
def test_site_with_lost_or_old_journal_refuses(tmp_path, fault):
    coordinator = CrashingDeployment(tmp_path)
    release = coordinator.sign_release(TRAINING)
    coordinator.begin_release(release).run_until(COLLECT + 1).restart_sites()
    (journal_path,) = coordinator.path.parent.glob("t.s0.*.journal")
    old_content = journal_path.read_bytes()
    coordinator.begin_release(release, first_step=1).run_until(COLLECT + 1).restart_sites()
    journal_path.write_bytes(old_content) if fault == "restored" else journal_path.unlink()
    for _ in range(2):
        coordinator.begin_release(release, first_step=1)
        coordinator.assert_refused(0, coordinator.get_honest_message(0), "missing or out of date")


@pytest.mark.parametrize("noise", [Laplace(Fraction(2**24)), Gaussian(Fraction(2**50))])
def test_seed_determines_the_noise_of_a_large_step(noise):
    """A sampler that drew on other threads would give a restarted enclave fresh noise."""
    samples = []
    for seed in (bytes(32), bytes(32), bytes(31) + b"1"):
        with csprng.derive_from_seed(seed):
            samples.append(noise.draw_samples(300_000))
    np.testing.assert_array_equal(samples[0], samples[1])
    assert np.mean(samples[0] == samples[2]) < 0.01


def lose_enclave_total(deployment, monkeypatch):
    """Run QUERY until the host has seen its total, and make the host forget it."""
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(session.trust, "build_noisy_aggregate", lambda *_: deployment.kill_coordinator())
        deployment.make_release(QUERY)
    deployment.restart_party(deployment.enclave_index)
    deployment.restart_sites()


@pytest.mark.parametrize("change", ["a colluder's seed", "the sampler"])
def test_enclave_never_draws_other_noise_for_a_step(tmp_path, monkeypatch, change):
    deployment = CrashingDeployment(tmp_path, **DEPLOYMENTS["enclave"])
    totals = record_totals(monkeypatch)
    lose_enclave_total(deployment, monkeypatch)
    with monkeypatch.context() as patch:
        if change == "the sampler":
            patch.setattr(enclave, "_compute_sampler_digest", lambda _: b"other")
        else:
            with deployment.ledgers[0].open_journal(
                deployment.ledgers[0].list_entries()[0].release_id
            ) as journal:
                journal.write_values({resumption._SEED_KEY: bytes(32)})
            patch.setattr(attempt, "_COMMITMENTS_KEY", "forgotten")
        with pytest.raises(ReleaseInterrupted, match=r"'s1', 's2' refused.*other enclave noise"):
            deployment.make_release(QUERY)
    assert len(totals[0]) == 1


def test_enclave_withholds_total_unless_every_survivor_signed(tmp_path, monkeypatch):
    """Otherwise, with all other sites colluding, that site could be counted again among other survivors."""
    deployment = CrashingDeployment(tmp_path, **DEPLOYMENTS["layered with dropouts"])
    totals = record_totals(monkeypatch)
    deployment.deliver = lambda index, message: (
        None if index == 3 and b"confirm" in message else deployment.handle_message(index, message)
    )
    with pytest.raises(ReleaseInterrupted, match="'s3' did not answer"):
        deployment.make_release(QUERY)
    assert not totals


def test_enclave_adds_noise_in_the_ring_of_the_sum(tmp_path, monkeypatch):
    """A colluder can shift the exact sum to 2^31. The output must not show whether that sum wrapped around."""
    deployment = CrashingDeployment(tmp_path, **DEPLOYMENTS["enclave"])
    totals = record_totals(monkeypatch)
    for module in (aggregation, site):
        monkeypatch.setattr(module, "get_wire_types", lambda _: (np.dtype("<f8"), np.dtype(np.uint32)))
    for exact_sum, noise in [(2**31 - 1, 2), (2**31, 1)]:
        shares = [exact_sum, 0, 0]
        monkeypatch.setattr(
            session.trust,
            "add_noise",
            lambda *args, shares=shares: np.full(len(args[-1]), shares.pop(), np.uint64),
        )
        monkeypatch.setattr(session.trust, "add_enclave_noise", lambda _, sums, noise=noise: sums + noise)
        deployment.make_release(QUERY)
    (((vector, _),),) = totals[0]
    assert set(np.frombuffer(vector, np.int64)) == {1 - 2**31}


# One table.


@pytest.mark.parametrize("name", [name for name in RELEASES if name not in ("torch", "fedavg")])
def test_every_estimator_replays_to_the_same_answer(tmp_path, monkeypatch, name):
    """A network is not replayed on one table: it resumes from a checkpoint."""
    path = write_release_study(tmp_path, name, "central")
    lost_answers = []

    def lose_answer(ledger, entry, answer, record_answer=Ledger.record_answer):
        if entry.charge.name != "tested" or lost_answers:
            return record_answer(ledger, entry, answer)
        lost_answers.append(answer)
        raise KeyboardInterrupt

    monkeypatch.setattr(Ledger, "record_answer", lose_answer)
    with pytest.raises(KeyboardInterrupt):
        Study.load(path).run()
    spent = Study.load(path).spent
    monkeypatch.setattr(AggregateEvaluator, "compute_sums", None)
    Study.load(path).run()
    assert (
        Ledger.from_config(registry.load_study_config(path)).get_answered_entry("tested").answer
        == lost_answers[0]
    )
    assert Study.load(path).spent == spent


@pytest.mark.parametrize("directory", ["disk", None])
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError])
def test_training_interrupted_in_every_step_computes_each_once(tmp_path, monkeypatch, directory, error_type):
    table = {"name": "t", "unit": "row", "budget": {"epsilon": 1}}
    table["columns"] = {"age": {"min": 20, "max": 100}, "kind": {"values": ["a", "b"]}}
    study = Study.from_dict(table, studies.ROWS, directory=directory and tmp_path)
    call_indices = itertools.count()
    compute_sums = AggregateEvaluator.compute_sums

    def fail_every_other_call(*arguments):
        if next(call_indices) % 2 == 0:
            raise error_type
        return compute_sums(*arguments)

    monkeypatch.setattr(AggregateEvaluator, "compute_sums", fail_every_other_call)
    failure_count = 0
    while not any(charge["answer"] for charge in study.charges):
        try:
            study.train("logistic", **TRAINING_KEYS)
        except error_type:
            failure_count += 1
    assert next(call_indices) == 2 * failure_count > 6
    assert (len(study.charges), study.remaining.epsilon) == (1, 0)


def test_selected_keys_survive_an_interruption(tmp_path):
    rows = {"day": ["2024-01-01", "2024-01-02"] * 30, "x": [1, 2] * 30}
    columns = 'day = { type = "date" }\nx = { min = 0, max = 2 }'
    path = studies.write_study(tmp_path, rows=rows, columns=columns, budget="epsilon = 1e6\ndelta = 1e-6")
    sql = "SELECT day, SUM(x) AS total FROM data GROUP BY day"
    with pytest.raises(KeyboardInterrupt):
        Study.load(path, progress=interrupt_after(1)).query(sql, 1e6, 1e-6)
    result = Study.load(path).query(sql, 1e6, 1e-6)
    assert [(row["day"], round(row["total"])) for row in result.rows] == [
        ("2024-01-01", 30),
        ("2024-01-02", 60),
    ]


def wrap_estimator(monkeypatch, wrap):
    plan_release = Coordinator._plan_release

    def plan_with_wrapper(coordinator, release):
        plan, estimator = plan_release(coordinator, release)
        return plan, lambda run_step: wrap(estimator, run_step)

    monkeypatch.setattr(Coordinator, "_plan_release", plan_with_wrapper)


def test_diverging_replay_fails_closed_until_abandoned(tmp_path, monkeypatch):
    path = studies.write_study(tmp_path, budget="epsilon = 2")
    with pytest.raises(KeyboardInterrupt):
        Study.load(path, progress=interrupt_after(3)).train("logistic", **TRAINING_KEYS)
    wrap_estimator(monkeypatch, lambda estimator, run_step: estimator(lambda values: run_step(values + 1e-9)))
    for _ in range(2):
        with pytest.raises(LedgerError, match=r"other parameters.*veilsum ledger abandon \S+study.toml 1"):
            Study.load(path).train("logistic", **TRAINING_KEYS)
    assert Study.load(path).spent.epsilon == 1
    maintenance.abandon_release(maintenance.list_targets(path, None)[0], 1)
    Study.load(path).train("logistic", **TRAINING_KEYS)
    assert Study.load(path).spent.epsilon == 2


def test_refusal_of_restored_ledger_keeps_the_journal(tmp_path, monkeypatch):
    monkeypatch.setattr("veilsum.ledger.ledger.UNCHARGED_JOURNAL_SECONDS", -1)
    path = studies.write_study(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        Study.load(path, progress=interrupt_after(1)).train("logistic", **TRAINING_KEYS)
    path.with_name("t.ledger").unlink()
    with pytest.raises(LedgerError, match="is missing"):
        Study.load(path).count(epsilon=1)
    maintenance.recover_ledgers(maintenance.list_targets(path, None), None)
    study = Study.load(path)
    study.train("logistic", **TRAINING_KEYS)
    assert study.spent.epsilon == 1


def test_copy_made_during_a_release_cannot_finish_it_again(tmp_path):
    path = studies.write_study(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        Study.load(path, progress=interrupt_after(1)).train("logistic", **TRAINING_KEYS)
    copy_directory = shutil.copytree(path.parent, tmp_path / "copy")
    Study.load(path).train("logistic", **TRAINING_KEYS)
    with pytest.raises(LedgerError, match="is a copy"):
        Study.load(copy_directory / path.name).train("logistic", **TRAINING_KEYS)
    shutil.copytree(copy_directory, path.parent, dirs_exist_ok=True)
    with pytest.raises(LedgerError, match="is behind"):
        Study.load(path).train("logistic", **TRAINING_KEYS)


@pytest.mark.parametrize(("sites", "expected_sum_count"), [(0, 2), (3, 3)])
def test_checkpoint_replaces_journalled_steps(tmp_path, monkeypatch, sites, expected_sum_count):
    """After the checkpoint at step 2, step 2 is replayed across sites, and is run again on one table."""
    path = studies.write_study(tmp_path, sites=sites)
    restored = []
    compute_sums = AggregateEvaluator.compute_sums
    sum_count = itertools.count()

    def run_four_steps(_estimator, run_step):
        checkpointer = get_checkpointer(run_step)
        checkpoint = checkpointer.restore()
        restored.append(checkpoint and (checkpoint[0], checkpoint[1].read_text()))
        for step_index in range(checkpoint[0] if checkpoint else 0, 4):
            run_step(np.ones(run_step._plan.steps[step_index].aggregate.parameter_count))
            if step_index < 2:
                checkpointer.save(lambda file_path, text=f"after {step_index}": file_path.write_text(text))
        raise Killed

    wrap_estimator(monkeypatch, run_four_steps)
    with pytest.raises(KeyboardInterrupt):
        Study.load(path, progress=interrupt_after(3)).train("logistic", **TRAINING_KEYS)
    monkeypatch.setattr(
        AggregateEvaluator, "compute_sums", lambda *args: (next(sum_count), compute_sums(*args))[1]
    )
    with pytest.raises(Killed):
        Study.load(path).train("logistic", **TRAINING_KEYS)
    assert restored == [None, (2, "after 1")]
    assert next(sum_count) == expected_sum_count
    assert len(list(path.parent.glob("*.checkpoint*"))) == 1
