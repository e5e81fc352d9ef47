"""A coordinator cannot substitute the bounds or the model that a release depends on."""

import functools

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from tests import deployments, studies
from tests.protocol.malicious_coordinator import COLLECT, EPSILON, MaliciousCoordinator
from veilsum import PartyError, Study
from veilsum.analyses.regression.evaluation import flatten_model
from veilsum.config import requests
from veilsum.config.requests import BoundsEstimate
from veilsum.ledger import Ledger
from veilsum.protocol import dependencies, messages, receipts
from veilsum.protocol.coordinator import Coordinator
from veilsum.protocol.session import MultiSiteSession
from veilsum.transport import api
from veilsum.transport.client import AnalystClient
from veilsum.transport.coordinator_service import CoordinatorService
from veilsum.transport.reloading import StudyFile

RELEASES = f"""
[releases.span]
find = "range"
column = "age"
epsilon = {EPSILON}
[releases.mean]
sql = "SELECT AVG(age) AS m FROM data"
using = "span"
epsilon = {EPSILON}
[releases.model]
model = "logistic"
target = "kind"
features = ["age"]
epsilon = {EPSILON}
[releases.quality]
analysis = "evaluation"
model = "model"
epsilon = {EPSILON}
"""
NARROW_BOUNDS = BoundsEstimate(ranges={"age": (64.0, 65.0)})


class InMemoryDeployment(MaliciousCoordinator):
    """Adds a real coordinator whose messages to the sites pass through `intercept`, which can drop them."""

    def __init__(self, directory, dropouts=0, extra=RELEASES, **options):
        trust = f"dropouts = {dropouts}"
        super().__init__(
            deployments.write_deployment(directory, sites=4, trust=trust, extra=extra, **options)
        )
        self.intercept = None
        self.coordinator = Coordinator(
            self.config, functools.partial(MultiSiteSession, self._deliver, self.roster)
        )

    def _deliver(self, outgoing, stage, max_reply_bytes):
        replies = {}
        for site_index, encoded in outgoing.items():
            request = messages.decode_request(encoded)
            if self.intercept:
                request = self.intercept(site_index, request)
            if request is not None:
                replies[site_index] = self.sites[site_index].handle_message(messages.encode_message(request))
        return replies

    def create_service(self):
        return CoordinatorService(StudyFile(self.path), self._deliver, get_site_statuses=dict)

    def attach_values(self, name):
        return dependencies.attach_values(self.config, self.config.releases[name], self.coordinator.get_entry)

    def run_release(self, name, intercept=None):
        self.intercept = intercept
        return self.coordinator.make_release(self.sign_release(self.attach_values(name))).entry

    def assert_release_refused(self, release, pattern, site_index=0, receipts=None):
        self.begin_release(release, receipts=receipts)
        self.assert_refused(site_index, self.get_honest_message(site_index), pattern)

    def get_receipt(self, site_index, name):
        return messages.decode_receipts(
            messages.encode_message(self.send_message(site_index, messages.GetReceipts([name])))
        )[0]


def drop_last_site(site_index, request):
    return None if site_index == 3 else request


def report_answer(answer):
    def intercept(site_index, request):
        return messages.Close(answer) if isinstance(request, messages.Close) else request

    return intercept


def shift_model(model):
    return replace(model, intercepts=(model.intercepts[0] + 1,))


def test_narrowed_range_is_refused(tmp_path):
    deployment = InMemoryDeployment(tmp_path)
    deployment.run_release("span")
    release = deployment.attach_values("mean")
    deployment.assert_release_refused(
        replace(deployment.sign_release(release), found_bounds=(NARROW_BOUNDS,)), "signature does not match"
    )
    deployment.assert_release_refused(
        deployment.sign_release(replace(release, found_bounds=(NARROW_BOUNDS,))), "differ from the answer"
    )
    assert deployment.run_release("mean").charge.found_bounds == release.found_bounds


@pytest.mark.parametrize(
    ("arguments", "changes"),
    [
        ('find = "max_rows"', {"max_rows": 7}),
        ('find = "max_groups"\ncolumn = "kind"', {"max_groups": 7}),
        ('find = "max_total"\ncolumn = "age"', {"max_totals": {"age": 7.0}}),
    ],
)
def test_changed_contribution_bound_is_refused(tmp_path, arguments, changes):
    deployment = InMemoryDeployment(
        tmp_path,
        extra=RELEASES.replace('find = "range"\ncolumn = "age"', arguments),
        unit='{ column = "free", max_rows = 2 }',
    )
    deployment.run_release("span")
    release = deployment.attach_values("mean")
    changed = (replace(release.found_bounds[0], **changes),)
    deployment.assert_release_refused(
        replace(deployment.sign_release(release), found_bounds=changed), "signature does not match"
    )
    deployment.assert_release_refused(
        deployment.sign_release(replace(release, found_bounds=changed)), "differ from the answer"
    )


def test_bounds_estimate_that_was_never_made_is_refused(tmp_path):
    deployment = InMemoryDeployment(tmp_path)
    release = replace(deployment.config.releases["mean"], found_bounds=(NARROW_BOUNDS,))
    deployment.assert_release_refused(deployment.sign_release(release), "received 0 valid receipts")


def test_withheld_answer_blocks_dependent_release_without_charge(tmp_path):
    deployment = InMemoryDeployment(tmp_path)
    deployment.run_release("span", report_answer(None))
    with pytest.raises(PartyError, match=r"no answer for 'span'.*Nothing was charged"):
        deployment.run_release("mean", report_answer(None))
    assert deployment.get_spent_epsilons() == [EPSILON] * 4
    assert deployment.coordinator.get_spent().epsilon == EPSILON
    assert deployment.run_release("mean").answer  # the sites first receive the answer that they missed


@pytest.mark.parametrize(
    "estimate",
    [
        BoundsEstimate(ranges={"gain": (0.0, 1.0)}),
        replace(NARROW_BOUNDS, max_rows=1),
        replace(NARROW_BOUNDS, notes=("x" * 9999,)),
    ],
)
def test_recorded_bounds_estimate_must_match_its_request(tmp_path, estimate):
    deployment = InMemoryDeployment(tmp_path, unit='{ column = "free", max_rows = 2 }')
    deployment.run_release("span", report_answer(msgspec.json.encode(estimate)))
    release = replace(deployment.config.releases["mean"], found_bounds=(estimate,))
    deployment.assert_release_refused(
        deployment.sign_release(release), "does not match that release's request"
    )
    assert deployment.get_receipt(0, "span") is None


@pytest.mark.parametrize(("dependency", "dependent"), [("span", "mean"), ("model", "quality")])
def test_dropout_joins_dependent_release_with_receipts(tmp_path, dependency, dependent):
    deployment = InMemoryDeployment(tmp_path, dropouts=1)
    deployment.run_release(dependency, drop_last_site)
    deployment.run_release(dependent)
    assert deployment.get_spent_epsilons() == [2 * EPSILON] * 3 + [EPSILON]


def test_dropout_requires_more_valid_receipts_than_colluders(tmp_path):
    deployment = InMemoryDeployment(tmp_path, dropouts=1)
    deployment.run_release("span", drop_last_site)
    release = deployment.attach_values("mean")
    signatures = {site_index: deployment.get_receipt(site_index, "span") for site_index in range(3)}
    narrowed = deployment.sign_release(replace(release, found_bounds=(NARROW_BOUNDS,)))
    deployment.assert_release_refused(narrowed, "received 0 valid receipts", 3, {"span": signatures})
    duplicates = dict.fromkeys((0, 1, -4, 9), signatures[0])
    deployment.assert_release_refused(
        deployment.sign_release(release), "received 1 valid receipts", 3, {"span": duplicates}
    )
    del signatures[2]
    assert (
        deployment.begin_release(deployment.sign_release(release), receipts={"span": signatures})
        .run_until()
        .totals
    )


def test_substituted_model_is_refused(tmp_path):
    deployment = InMemoryDeployment(tmp_path)
    deployment.run_release("model")
    release = deployment.attach_values("quality")
    shifted = shift_model(release.model)
    deployment.assert_release_refused(
        replace(deployment.sign_release(release), model=shifted), "signature does not match"
    )
    deployment.assert_release_refused(
        deployment.sign_release(replace(release, model=shifted)), "differ from the answer"
    )
    deployment.assert_release_refused(
        deployment.sign_release(replace(release, model=None)), "release.model must be set"
    )


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("step_index", [0, 1])
def test_step_parameters_must_encode_the_signed_model(tmp_path, by_name, step_index):
    deployment = InMemoryDeployment(tmp_path)
    deployment.run_release("model")
    release = deployment.attach_values("quality")
    model = release.model
    if not by_name:
        release = requests.Release(dependencies.inline_model(release))

    def encode_parameters(model, aggregate):
        prefix = flatten_model(model)
        return np.pad(prefix, (0, aggregate.parameter_count - len(prefix))).tobytes()

    deployment.begin_release(deployment.sign_release(release), functools.partial(encode_parameters, model))
    request = deployment.run_until(COLLECT + step_index).get_honest_message(0)
    parameters = encode_parameters(shift_model(model), deployment.plan.steps[step_index].aggregate)
    deployment.assert_refused(0, replace(request, parameters=parameters), "differ from the model")


@pytest.mark.parametrize(
    ("trust_model", "model_type", "target"),
    [
        *((trust_model, "logistic", "kind") for trust_model in studies.TRUST_MODELS),
        ("distributed", "logistic", "grade"),
        ("distributed", "linear", "gain"),
    ],
)
def test_honest_evaluation_is_accepted(tmp_path, model_type, target, trust_model):
    releases = RELEASES.replace('"logistic"', f'"{model_type}"').replace('"kind"', f'"{target}"')
    releases = releases.replace('["age"]', '["age", "band"]')
    study = studies.load_study(tmp_path, extra=releases, **studies.TRUST_MODELS[trust_model])
    assert list(study.run()) == ["span", "mean", "model", "quality"]
    assert study.spent.epsilon == 4 * EPSILON


def test_analyst_does_not_sign_bounds_that_changed_after_it_was_shown(tmp_path, monkeypatch):
    deployment = InMemoryDeployment(tmp_path)
    entry = deployment.run_release("span")
    service = deployment.create_service()

    def answer_request(analyst, request, *timeout):
        assert not isinstance(request, api.SubmitRelease)
        if isinstance(request, api.GetEntry):
            return api.LedgerPage(
                entry.charge.cost, [replace(entry, answer=msgspec.json.encode(NARROW_BOUNDS))]
            )
        return service.handle_request(request)

    monkeypatch.setattr(AnalystClient, "_send_request", answer_request)
    study = Study.load(deployment.path, key=deployment.path.with_name("analyst.key"))
    study.result("span")
    with pytest.raises(PartyError, match="two different answers for 'span'"):
        study.mean("age", epsilon=1, using="span")


def load_study(deployment, monkeypatch, forged_entry=None):
    """Return a new Study whose coordinator, if `forged_entry` is given, substitutes it in each reply."""
    service = deployment.create_service()

    def answer_request(analyst, request, *timeout):
        assert not isinstance(request, api.SubmitRelease), "the analyst signed a release"
        reply = service.handle_request(request)
        if forged_entry and isinstance(reply, api.ReleaseDone):
            return replace(reply, entry=forged_entry)
        return replace(reply, entries=[forged_entry]) if forged_entry and reply.entries else reply

    monkeypatch.setattr(AnalystClient, "_send_request", answer_request)
    return Study.load(deployment.path, key=deployment.path.with_name("analyst.key"))


def test_bounds_estimate_that_sites_did_not_record_is_shown_as_unconfirmed(tmp_path, monkeypatch):
    deployment = InMemoryDeployment(tmp_path)
    deployment.run_release("span", report_answer(msgspec.json.encode(NARROW_BOUNDS)))
    study = load_study(deployment, monkeypatch)
    assert receipts.UNCONFIRMED_NOTE in study.result("span").notes
    with pytest.raises(PartyError, match="'span' is unconfirmed"):
        study.mean("age", epsilon=1, using="span")


@pytest.mark.parametrize("narrowed_site_count", [0, 1, 2])
def test_new_study_does_not_sign_a_second_value(tmp_path, monkeypatch, narrowed_site_count):
    deployment = InMemoryDeployment(tmp_path)
    narrow_answer = msgspec.json.encode(NARROW_BOUNDS)

    def intercept(site_index, request):
        return (
            report_answer(narrow_answer)(site_index, request) if site_index < narrowed_site_count else request
        )

    entry = deployment.run_release("span", intercept)
    notes = load_study(deployment, monkeypatch).result("span").notes
    assert (receipts.UNCONFIRMED_NOTE in notes) == (narrowed_site_count == 2)  # the quorum is 3 of 4
    study = load_study(deployment, monkeypatch, replace(entry, answer=narrow_answer))
    with pytest.raises(PartyError, match="'span' is unconfirmed"):
        study.mean("age", epsilon=1, using="span")


@pytest.mark.parametrize("name", ["span", "model"])
def test_receipts_survive_dropout_restart_and_offline_sites(tmp_path, monkeypatch, name):
    deployment = InMemoryDeployment(tmp_path, dropouts=1)
    deployment.run_release(name, drop_last_site)
    for sites_online, expected_unconfirmed in [(False, True), (True, False), (False, False)]:
        deployment.intercept = drop_last_site if sites_online else lambda *_: None
        notes = load_study(deployment, monkeypatch).result(name).notes
        assert (receipts.UNCONFIRMED_NOTE in notes) == expected_unconfirmed


def test_run_command_makes_dependent_releases_in_a_deployment(tmp_path):
    path = deployments.write_deployment(tmp_path, interactive=False, extra=RELEASES)
    with deployments.LocalDeployment(path) as deployment:
        status, output = deployment.start_all().run_command("run")
        assert status == 0, output
        assert deployment.get_spent_epsilons() == [4 * EPSILON] * 4
        expected = (30 + 50 + 70 + 100 + 45) / 5
        assert deployment.load_study().result("mean").rows[0]["m"] == pytest.approx(expected, abs=0.01)
        assert Ledger.from_config(deployment.config, "s0").get_answered_entry("mean").charge.found_bounds
