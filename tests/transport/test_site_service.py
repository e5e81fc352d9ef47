"""A site with manual approval against a coordinator that alters, repeats and delays requests, in one process."""

import datetime
import functools

import pytest
from msgspec.structs import replace

from tests import deployments, studies
from tests.deployments import COUNT_SQL
from veilsum.analyses import registry
from veilsum.config import identity
from veilsum.data.dataset import Table
from veilsum.errors import InputError, LedgerError, PartyError
from veilsum.protocol import authorization, messages
from veilsum.protocol.coordinator import Coordinator
from veilsum.protocol.session import MultiSiteSession, build_roster
from veilsum.transport import control, credentials, reloading, request_store
from veilsum.transport.reloading import StudyFile
from veilsum.transport.request_summary import summarize_request
from veilsum.transport.site_service import SiteService

RELEASE = registry.build_release(None, {"sql": COUNT_SQL, "epsilon": 1})


class Harness:
    """The sites s0, which is manual, and s1. `before_delivery` is called with each message to s0."""

    def __init__(self, directory, edit_study=lambda path: None):
        self.path = deployments.write_deployment(directory, sites=2)
        edit_study(self.path)
        self.config = registry.load_study_config(self.path)
        self.services = [
            SiteService(
                StudyFile(self.path), self.load_key(name), str(self.path.with_name(f"{name}.csv")), approval
            )
            for name, approval in (("s0", "manual"), ("s1", "automatic"))
        ]
        self.store = self.services[0].store
        self.before_delivery = lambda message: None
        session_factory = functools.partial(
            MultiSiteSession, self.deliver_messages, build_roster(self.config)
        )
        self.make_release = Coordinator(self.config, session_factory).make_release

    def load_key(self, name):
        return credentials.load_identity_key(self.path.with_name(f"{name}.key"))

    def deliver_messages(self, outgoing, stage, max_reply_bytes):
        if 0 in outgoing:
            self.before_delivery(messages.decode_request(outgoing[0]))
        return {index: self.services[index].handle_message(message) for index, message in outgoing.items()}

    def sign_release(self, release=RELEASE):
        digests = identity.compute_config_digests(self.config)
        return authorization.sign_release(release, digests, "ana", self.load_key("analyst"))

    def queue_release(self, signed_release):
        with pytest.raises(PartyError, match="awaits its owner"):
            self.make_release(signed_release)
        return self.store.find_request(signed_release.authorization.id).id

    def get_spent_epsilons(self):
        return [service.ledger.get_spent().epsilon for service in self.services]


def add_visits_table(path):
    """Replace the study's table by the tables people and visits, with one visit at each site."""
    text = path.read_text().replace('"row"', '{ table = "people", column = "id", max_rows = 2 }')
    tables = "[tables.people]\ncolumns = { age = { min = 0, max = 100 } }\n[tables.visits]\n"
    tables += 'foreign_key = { person = "people.id" }\ncolumns = { fee = { min = 0, max = 9 } }\n'
    text = text.replace(f"[columns]\n{studies.COLUMNS}", tables)
    for site in ("s0", "s1"):
        path.with_name(f"{site}.csv").write_text("id,age\n1,30\n")
        path.with_name(f"{site}-visits.csv").write_text("person,fee\n1,5\n")
        data = f'data = {{ people = "{site}.csv", visits = "{site}-visits.csv" }}'
        text = text.replace(f"[sites.{site}]", f"[sites.{site}]\n{data}")
    path.write_text(text)


@pytest.fixture
def harness(tmp_path):
    return Harness(tmp_path)


def test_no_row_is_read_and_nothing_is_charged_before_approval(harness, monkeypatch):
    signed_release = harness.sign_release()
    with monkeypatch.context() as patch:
        patch.setattr(Table, "run_query", lambda *_: pytest.fail("A row was read."))
        request_id = harness.queue_release(signed_release)
        assert harness.queue_release(harness.sign_release()) == request_id
    assert harness.get_spent_epsilons() == [0, 0]
    harness.store.decide_request(request_id, "approved", "")
    assert harness.make_release(signed_release).entry.answer


def test_approval_covers_no_other_request_and_no_second_charge(harness):
    first, second = harness.sign_release(), harness.sign_release()
    request_id = harness.queue_release(first)
    harness.queue_release(second)
    harness.store.decide_request(request_id, "approved", "")
    for changes in ({"sql": f"{COUNT_SQL} WHERE age = 30"}, {"epsilon": 2}, {"why": "Another purpose"}):
        other_release = registry.build_release(None, {"sql": COUNT_SQL, "epsilon": 1} | changes)
        assert harness.queue_release(harness.sign_release(other_release)) != request_id
    harness.make_release(first)
    assert harness.queue_release(second) != request_id
    assert harness.get_spent_epsilons() == [1, 1]


def test_approval_can_be_withdrawn_while_the_coordinator_holds_the_attempt_open(harness):
    signed_release = harness.sign_release()
    request_id = harness.queue_release(signed_release)
    harness.store.decide_request(request_id, "approved", "")

    def decline_after_proposal(message):
        if isinstance(message, messages.Continue):
            harness.store.decide_request(request_id, "declined", "")

    harness.before_delivery = decline_after_proposal
    with pytest.raises(PartyError, match="declined"):
        harness.make_release(signed_release)
    assert harness.get_spent_epsilons() == [0, 0]
    with pytest.raises(InputError, match="is declined"):
        harness.store.decide_request(request_id, "approved", "")


def test_forged_requests_are_logged_without_an_analyst_and_at_a_limited_rate(harness, monkeypatch):
    monkeypatch.setattr(request_store, "MAX_UNSIGNED_EVENTS_PER_HOUR", 2)
    forged_release = replace(harness.sign_release(), why="x" * 10_000)
    for _ in range(5):
        with pytest.raises(PartyError, match="signature does not match"):
            harness.make_release(forged_release)
    events = harness.store.list_events()
    assert [(event.outcome, event.analyst, len(event.why)) for event in events] == [
        ("refused", None, 500)
    ] * 3
    assert "not logged" in events[0].detail
    assert harness.store.list_requests() == []


def test_queue_is_limited_and_old_requests_expire(harness, monkeypatch):
    monkeypatch.setattr(request_store, "MAX_PENDING_PER_ANALYST", 1)
    signed_release = harness.sign_release()
    request_id = harness.queue_release(signed_release)
    with pytest.raises(PartyError, match="already await"):
        harness.make_release(harness.sign_release(replace(RELEASE, why="Second")))
    harness.store.decide_request(request_id, "approved", "")
    monkeypatch.setattr(request_store, "REQUEST_LIFETIME", datetime.timedelta(seconds=-1))
    with pytest.raises(PartyError, match="expired"):
        harness.make_release(signed_release)


def test_site_that_cannot_write_its_audit_log_refuses_before_any_charge(harness):
    harness.services[1].store.path.write_bytes(b"damaged" * 100)
    with pytest.raises(PartyError, match=r"Site 's1' refused\. The request database"):
        harness.make_release(harness.sign_release())
    assert harness.get_spent_epsilons() == [0, 0]
    with pytest.raises(LedgerError):
        harness.services[1].store.list_events()


def test_data_that_is_still_being_written_is_not_used(harness, monkeypatch):
    data_path = harness.path.with_name("s1.csv")

    def append_row(_seconds):
        with data_path.open("a") as file:
            file.write("30,1,a,1,1\n")

    def list_problems():
        request = control.GetReadiness(identity.compute_config_digests(harness.config), [])
        return list(
            control.decode_response(
                harness.services[1].handle_message(messages.encode_message(request))
            ).problems
        )

    append_row(0)
    monkeypatch.setattr(reloading, "MAX_WRITE_WAIT_SECONDS", 0)
    monkeypatch.setattr(reloading.time, "sleep", append_row)
    assert list_problems() == ["data"]
    monkeypatch.setattr(reloading.time, "sleep", lambda _: None)
    assert list_problems() == []


def test_request_names_its_tables_and_a_related_table_is_reloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "MIN_FILE_AGE_SECONDS", 0)
    harness = Harness(tmp_path, add_visits_table)
    sql = "SELECT COUNT(*) AS n FROM visits WHERE fee > 0"
    signed_release = harness.sign_release(registry.build_release(None, {"sql": sql, "epsilon": 10**6}))
    request = harness.store.decide_request(harness.queue_release(signed_release), "approved", "")
    assert sorted(request.summary.tables) == ["people", "visits"]
    assert request.summary.columns == ["people.id", "visits.fee", "visits.person"]
    harness.path.with_name("s1-visits.csv").write_text("person,fee\n1,5\n1,6\n")
    result = registry.build_result(harness.make_release(signed_release), harness.config)
    assert result.rows[0]["n"] == 3


def test_summary_lists_the_columns_that_an_evaluated_model_reads_in_another_table(tmp_path):
    path = deployments.write_deployment(tmp_path, sites=2)
    add_visits_table(path)
    columns = (
        "age = { min = 0, max = 9 }, days = { min = 0, max = 9 }, unused = { min = 0, max = 9 }, fee = {"
    )
    model = '[releases.m]\nmodel = "linear"\ntable = "visits"\nepsilon = 1\n'
    model += 'target = "fee"\nfeatures = ["age", "days"]\n'
    path.write_text(f"{path.read_text().replace('fee = {', columns)}\n{model}")
    config = registry.load_study_config(path)
    release = registry.build_release(
        None, {"analysis": "evaluation", "model": "m", "table": "visits", "epsilon": 1}
    )
    summary = summarize_request(config, release, registry.plan_release(config, release.request)[0])
    assert summary.columns == ["people.id", "visits.age", "visits.days", "visits.fee", "visits.person"]


def test_study_file_with_an_invalid_roster_never_falls_back_to_the_previous_version(harness):
    harness.path.write_text(harness.path.read_text().replace("[trust]", "[trust]\ndropouts = 1"))
    for _ in range(2):
        with pytest.raises(PartyError, match="study file has changed and cannot be used"):
            harness.make_release(harness.sign_release())
    assert "[trust]" in harness.store.get_health().study_error


def test_open_attempt_is_not_charged_under_a_study_file_that_has_since_changed(harness):
    signed_release = harness.sign_release()
    harness.store.decide_request(harness.queue_release(signed_release), "approved", "")

    def remove_analyst_after_proposal(message):
        if isinstance(message, messages.Continue):
            harness.path.write_text(harness.path.read_text().replace("analysts.ana", "analysts.bob"))

    harness.before_delivery = remove_analyst_after_proposal
    with pytest.raises(PartyError, match="study file"):
        harness.make_release(signed_release)
    assert harness.get_spent_epsilons() == [0, 0]


def test_release_survives_a_compatible_edit_of_the_study_file_before_its_charge(harness):
    signed_release = harness.sign_release()
    harness.store.decide_request(harness.queue_release(signed_release), "approved", "")

    def add_comment_once(message):
        if isinstance(message, messages.Continue) and "# edited" not in harness.path.read_text():
            harness.path.write_text(f"{harness.path.read_text()}\n# edited\n")

    harness.before_delivery = add_comment_once
    assert harness.make_release(signed_release).entry.answer
    assert harness.get_spent_epsilons() == [1, 1]


def test_pending_request_that_runs_under_automatic_approval_can_no_longer_be_declined(harness):
    signed_release = harness.sign_release()
    request_id = harness.queue_release(signed_release)
    harness.services[0].approval = "automatic"
    harness.make_release(signed_release)
    with pytest.raises(InputError, match="already run"):
        harness.store.decide_request(request_id, "declined", "")
