"""The enclave's handshake through the real verifier, and what its host can and cannot learn."""

import itertools
import types

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec.structs import replace

from tests import deployments, studies
from tests.attestation.authority import AUTHORITIES
from tests.protocol.dry_runs import COUNT_SQL, drop_party_after, get_site_epsilons, load_intercepted_study
from tests.studies import HUGE_EPSILON, SIMULATED
from veilsum import (
    AttestationError,
    BudgetExceeded,
    LedgerError,
    PartyError,
    Study,
    StudyError,
    attestation,
    secagg,
    trust,
)
from veilsum.analyses import registry
from veilsum.config.enclave import Policy
from veilsum.ledger import Ledger
from veilsum.protocol import messages, sealing
from veilsum.protocol.enclave import Enclave
from veilsum.study import backends

ENCLAVE_TRUST = 'model = "enclave"'
LAYERED_TRUST = 'model = "layered"\nfallback_epsilon = 4'
ENCLAVE_NAME = "[enclave]"


class RecordingHost:
    """An interceptor that records each party's (request, reply) pairs."""

    def __init__(self):
        self.handlers = {}
        self.transcripts = {}

    def __call__(self, party_name, handler):
        self.handlers[party_name] = handler
        transcript = self.transcripts.setdefault(party_name, [])

        def record(message):
            reply = handler(message)
            transcript.append((message, reply))
            return reply

        return record

    def get_replies(self, party_name):
        return [reply for _, reply in self.transcripts[party_name]]


@pytest.fixture(params=AUTHORITIES)
def authority(request):
    with AUTHORITIES[request.param].pin_root() as pinned_authority:
        yield pinned_authority


@pytest.fixture
def set_attester(monkeypatch):
    """Return a function that sets the source of the enclave's evidence."""
    return lambda attester: monkeypatch.setattr(attestation, "Attester", lambda *_: attester)


def write_enclave_study(
    directory, trust=ENCLAVE_TRUST, enclave_table=SIMULATED, extra="", sites=3, **options
):
    return studies.write_study(
        directory, sites=sites, trust=trust, extra=f"{enclave_table}\n{extra}", **options
    )


def get_first_site_charge(path, site_name):
    return Ledger.from_config(registry.load_study_config(path), site_name).list_entries()[0].charge


def assert_attestation_fails(path, check_name, interceptor=lambda party_name, handler: handler):
    """Assert that the sites refuse at the check `check_name`, having sent only nonces, with nothing charged."""
    host = RecordingHost()
    study = load_intercepted_study(
        path, lambda party_name, handler: host(party_name, interceptor(party_name, handler))
    )
    with pytest.raises(AttestationError, match=f"failed the {check_name} check.*Nothing was charged"):
        study.query(COUNT_SQL, 1)
    responses = [
        messages.decode_response(reply)
        for party_name in host.transcripts.keys() - {ENCLAVE_NAME}
        for request, reply in host.transcripts[party_name]
        if not isinstance(messages.decode_request(request), messages.GetState)
    ]
    body_sizes = {len(response.body) for response in responses if isinstance(response, messages.Reply)}
    assert body_sizes <= {0, sealing.GREETING_BYTES}
    assert (study.spent.epsilon, set(get_site_epsilons(path))) == (0, {0})


def tamper_with_attested_key(tamper):
    """Return an interceptor that replaces each site's `AttestedKey` with `tamper(site_name, attested_key)`."""

    def intercept(party_name, handler):
        def handle_message(message):
            request = messages.decode_request(message)
            if not isinstance(request, messages.Continue):
                return handler(message)
            try:
                attested_key = msgspec.msgpack.decode(request.body, type=sealing.AttestedKey)
            except msgspec.DecodeError:
                return handler(message)
            body = messages.encode_message(tamper(party_name, attested_key))
            return handler(messages.encode_message(messages.Continue(body)))

        return handler if party_name == ENCLAVE_NAME else handle_message

    return intercept


def can_recover_total(host, exact_total):
    """Return whether the 8 bytes at some offset in the sites' replies of one round add up to `exact_total`."""
    for replies in zip(*(host.get_replies(f"s{site_index}") for site_index in range(3)), strict=True):
        for offset in range(min(map(len, replies)) - 7):
            total = sum(int.from_bytes(reply[offset : offset + 8], "little") for reply in replies)
            if total % 2**64 == exact_total:
                return True
    return False


def record_unmasked_sums(monkeypatch):
    """Return a list that receives (step, vector) for each sum that the enclave unmasks, before its noise."""
    unmasked_sums = []
    add_enclave_noise = trust.add_enclave_noise

    def record(step, vector):
        unmasked_sums.append((step, vector.copy()))
        return add_enclave_noise(step, vector)

    monkeypatch.setattr(trust, "add_enclave_noise", record)
    return unmasked_sums


def has_totals(enclave_reply):
    return bool(msgspec.msgpack.decode(enclave_reply).get("totals"))


def test_evidence_in_vendor_format_is_accepted(tmp_path, authority, set_attester):
    set_attester(authority)
    result = Study.load(write_enclave_study(tmp_path, enclave_table=authority.toml)).query(
        COUNT_SQL, HUGE_EPSILON
    )
    assert (result.rows[0]["n"], result.simulated) == (6, False)
    assert "hardware and measured code" in result.guarantee


def test_each_evidence_fault_is_refused(tmp_path, authority, set_attester):
    """The faults include a forged root, a revoked chain, each outdated TCB component and a missing register."""
    path = write_enclave_study(tmp_path, f"{ENCLAVE_TRUST}\ndropouts = 1", authority.toml, sites=4)
    for faulty_authority, check_name in authority.list_faults().values():
        set_attester(faulty_authority)
        assert_attestation_fails(path, check_name)


def test_simulated_evidence_is_refused_by_hardware_policy(tmp_path, authority, set_attester):
    set_attester(attestation.Attester(Policy("simulated")))
    assert_attestation_fails(write_enclave_study(tmp_path, enclave_table=authority.toml), "platform")


def test_stale_nonce_swapped_key_and_other_context_are_refused(tmp_path, authority, set_attester):
    set_attester(authority)
    stale_keys = {}
    earlier_path = write_enclave_study(tmp_path, enclave_table=authority.toml)
    load_intercepted_study(earlier_path, tamper_with_attested_key(stale_keys.setdefault)).query(COUNT_SQL, 1)
    host_key = X25519PrivateKey.generate().public_key().public_bytes_raw()

    def attest_other_context(_, fresh):
        report_data = sealing.compute_report_data(bytes(32), fresh.key, fresh.nonces, fresh.sampler_digest)
        return replace(fresh, evidence=authority.get_evidence(report_data))

    path = write_enclave_study(tmp_path, enclave_table=authority.toml)
    for check_name, tamper in [
        ("nonce", lambda site_name, _: stale_keys[site_name]),
        ("report data", lambda site_name, fresh: replace(stale_keys[site_name], nonces=fresh.nonces)),
        ("report data", lambda _, fresh: replace(fresh, key=host_key)),
        ("report data", attest_other_context),
    ]:
        assert_attestation_fails(path, check_name, tamper_with_attested_key(tamper))


def test_each_attempt_uses_new_enclave_key(tmp_path):
    """A key that outlived its attempt could, if stolen, decrypt everything that the host had recorded."""
    public_keys = set()

    def record_key(_, attested_key):
        public_keys.add(attested_key.key)
        return attested_key

    study = load_intercepted_study(write_enclave_study(tmp_path), tamper_with_attested_key(record_key))
    for _ in range(3):
        study.query(COUNT_SQL, 1)
    assert len(public_keys) == 3


def test_enclave_with_different_study_file_refuses(tmp_path, monkeypatch):
    path = write_enclave_study(tmp_path)
    other_config = registry.load_study_config(
        write_enclave_study(tmp_path, columns="age = { min = 0, max = 1 }")
    )
    monkeypatch.setattr(backends, "Enclave", lambda _, *arguments: Enclave(other_config, *arguments))
    with pytest.raises(
        PartyError, match=r"enclave refused. Its study file differs in \[columns\].*Nothing was"
    ):
        Study.load(path).query(COUNT_SQL, 1)


def test_missing_enclave_or_hardware_charges_nothing(tmp_path, set_attester):
    class MissingDevice:
        def get_evidence(self, _):
            raise AttestationError("There is no device.")

    path = write_enclave_study(tmp_path)
    with pytest.raises(PartyError, match=r"enclave did not answer.*Nothing was charged"):
        load_intercepted_study(path, drop_party_after(ENCLAVE_NAME, 0)).query(COUNT_SQL, 1)
    set_attester(MissingDevice())
    with pytest.raises(AttestationError, match=r"There is no device\. Nothing was charged"):
        Study.load(path).query(COUNT_SQL, 1)
    assert get_site_epsilons(path) == [0] * 3


def test_host_cannot_recover_exact_total(tmp_path, monkeypatch):
    path = write_enclave_study(tmp_path)
    sql = "SELECT SUM(age) FROM data"
    unmasked_sums = record_unmasked_sums(monkeypatch)
    host = RecordingHost()
    load_intercepted_study(path, host).query(sql, 1)
    exact_total = int(unmasked_sums[0][1][0])
    traffic = b"".join(request + reply for request, reply in itertools.chain(*host.transcripts.values()))
    assert exact_total > 2**24
    assert exact_total.to_bytes(8, "little") not in traffic
    assert not can_recover_total(host, exact_total)

    # Without encryption the same search succeeds, because the masks cancel.
    null_cipher = types.SimpleNamespace(
        encrypt=lambda message, *_: message, decrypt=lambda message, *_: message
    )
    monkeypatch.setattr(sealing, "_HPKE_SUITE", null_cipher)
    host = RecordingHost()
    load_intercepted_study(path, host).query(sql, 1)
    assert can_recover_total(host, exact_total)


@pytest.mark.parametrize("dropouts", [0, 1])
def test_replayed_requests_yield_no_second_total(tmp_path, dropouts):
    host = RecordingHost()
    path = write_enclave_study(tmp_path, f"{ENCLAVE_TRUST}\ndropouts = {dropouts}", sites=4)
    load_intercepted_study(path, host).query(COUNT_SQL, 1)
    assert sum(map(has_totals, host.get_replies(ENCLAVE_NAME))) == 1
    requests = [request for request, _ in host.transcripts[ENCLAVE_NAME]]
    for start_index in range(len(requests)):
        replies = [host.handlers[ENCLAVE_NAME](request) for request in requests[start_index:]]
        assert not any(map(has_totals, replies))


def test_step_runs_once_within_attempt(tmp_path):
    extra_replies = []

    def intercept(party_name, handler):
        def repeat_after_total(message):
            reply = handler(message)
            if has_totals(reply):
                extra_step = messages.encode_message(messages.RunStep(b""))
                extra_replies.extend(map(handler, [message, extra_step, message]))
            return reply

        return repeat_after_total if party_name == ENCLAVE_NAME else handler

    load_intercepted_study(write_enclave_study(tmp_path), intercept).query(COUNT_SQL, 1)
    assert [type(messages.decode_response(reply)) for reply in extra_replies] == [messages.Refusal] * 3


@pytest.mark.parametrize("reply_count", [0, 1, 2, 4])
def test_allowed_dropout_is_excluded_from_total(tmp_path, reply_count):
    path = write_enclave_study(tmp_path, f"{ENCLAVE_TRUST}\ndropouts = 1", sites=4)
    result = load_intercepted_study(path, drop_party_after("s3", reply_count)).query(COUNT_SQL, HUGE_EPSILON)
    assert result.rows[0]["n"] == 5
    assert "'s3' dropped out" in result.notes[0]


def test_disallowed_dropout_aborts_release(tmp_path):
    study = load_intercepted_study(write_enclave_study(tmp_path), drop_party_after("s1", 4))
    with pytest.raises(PartyError, match=r"Site 's1' did not answer.*charge stands"):
        study.query(COUNT_SQL, 1)


@pytest.mark.parametrize(
    ("budget", "cost", "sum_count", "fallback_variance"),
    [
        ("epsilon = 1", {"epsilon": 0.5}, 1, 2 / 2**2),
        # At δ = 1e-6, ε = 0.5 needs σ = 8.058 and ε = 2 needs σ = 2.230. The 40 sums have a squared L2 norm of 40.
        ("epsilon = 1\ndelta = 1e-3", {"epsilon": 0.5, "delta": 1e-6}, 40, 40 * 2.2305**2),
        # ρ = 0.3130 implies ε = 4 at δ = 1e-6, and this release takes half the budget.
        ("rho = 0.01\ndelta = 2e-6", {"rho": 0.005}, 1, 1 / 0.3130),
    ],
    ids=["pure", "approximate", "concentrated"],
)
def test_compromised_layered_enclave_sees_fallback_noise(
    tmp_path, monkeypatch, budget, cost, sum_count, fallback_variance
):
    """Each of three sites adds one of two noise shares, so their total has 1.5 times the variance."""
    unmasked_sums = record_unmasked_sums(monkeypatch)
    columns = f"g = {{ values = {list(range(20_000 // sum_count))} }}\nx = {{ min = -1, max = 1 }}"
    path = write_enclave_study(
        tmp_path, LAYERED_TRUST, budget=budget, rows={"g": [], "x": []}, columns=columns
    )
    select_list = ", ".join(f"SUM({2**index} * x) AS x{index}" for index in range(sum_count))
    Study.load(path).query(f"SELECT {select_list} FROM data GROUP BY g", **cost)
    noise = np.concatenate(
        [vector.view(np.int64) / step.aggregate.blocks[0].max_contribution for step, vector in unmasked_sums]
    )
    assert np.mean(noise**2) == pytest.approx(1.5 * fallback_variance, rel=0.1)


def test_layered_charges_both_budgets_and_fallback_cannot_grow(tmp_path):
    path = write_enclave_study(tmp_path, LAYERED_TRUST, budget="epsilon = 0.8")
    result = Study.load(path).query(COUNT_SQL, 0.2)
    assert (result.epsilon, result.to_dict()["fallback"]["epsilon"]) == (0.2, 1)
    assert get_first_site_charge(path, "s0").fallback.epsilon == 1
    for weaker_trust in (LAYERED_TRUST.replace("4", "5"), ENCLAVE_TRUST, 'model = "distributed"'):
        studies.replace_in_file(path, LAYERED_TRUST, weaker_trust)
        with pytest.raises(LedgerError, match="fallback_epsilon was 4"):
            Study.load(path)
        studies.replace_in_file(path, weaker_trust, LAYERED_TRUST)


def test_fallback_cannot_be_added_after_enclave_release(tmp_path):
    path = write_enclave_study(tmp_path, budget="epsilon = 1")
    Study.load(path).query(COUNT_SQL, 0.1)
    studies.replace_in_file(path, ENCLAVE_TRUST, LAYERED_TRUST)
    with pytest.raises(LedgerError, match="cannot hold"):
        Study.load(path)


def test_lowered_fallback_must_cover_earlier_releases(tmp_path):
    path = write_enclave_study(tmp_path, LAYERED_TRUST, budget="epsilon = 1")
    Study.load(path).query(COUNT_SQL, 0.5)
    studies.replace_in_file(path, "fallback_epsilon = 4", "fallback_epsilon = 2.5")
    with pytest.raises(BudgetExceeded, match="would exceed fallback_epsilon"):
        Study.load(path).query(COUNT_SQL, 0.3)
    Study.load(path).query(COUNT_SQL, 0.2)
    studies.replace_in_file(path, "fallback_epsilon = 2.5", "fallback_epsilon = 2")
    with pytest.raises(LedgerError, match="cannot hold"):
        Study.load(path)


def test_run_that_would_exceed_fallback_spends_nothing(tmp_path):
    releases = "".join(
        f'[releases.r{tenths}]\nsql = "{COUNT_SQL}"\nepsilon = 0.{tenths}\n' for tenths in (1, 4)
    )
    path = write_enclave_study(tmp_path, LAYERED_TRUST, budget="epsilon = 1", extra=releases)
    Study.load(path).query(COUNT_SQL, 0.5)
    studies.replace_in_file(path, "fallback_epsilon = 4", "fallback_epsilon = 2.5")
    with pytest.raises(BudgetExceeded, match="would exceed fallback_epsilon"):
        Study.load(path).run()
    assert get_site_epsilons(path) == [0.5] * 3


@pytest.mark.parametrize(
    ("budget", "cost"), [("epsilon = 0.9", {"epsilon": 0.3}), ("rho = 0.03", {"rho": 0.01})]
)
def test_whole_budget_can_be_spent_under_layered(tmp_path, budget, cost):
    study = Study.load(write_enclave_study(tmp_path, LAYERED_TRUST, budget=f"{budget}\ndelta = 1e-6"))
    for _ in range(3):
        study.query(COUNT_SQL, **cost)
    assert not (study.remaining.epsilon or study.remaining.rho)


def test_simulated_enclave_marks_every_result_and_entry(tmp_path):
    path = write_enclave_study(tmp_path)
    result = Study.load(path).query(COUNT_SQL, 1)
    assert result.simulated
    assert result.to_dict()["simulated"]
    assert "SIMULATED ENCLAVE" in repr(result)
    assert get_first_site_charge(path, "s1").simulated
    assert result.to_pandas().attrs["simulated"]
    assert "simulated" in studies.run_command("show", path, 1, "--format", "csv").stdout
    assert "simulated enclave" in studies.run_command("budget", path).stdout


def test_release_can_override_trust_model(tmp_path):
    host = RecordingHost()
    study = load_intercepted_study(write_enclave_study(tmp_path), host)
    result = study.query(COUNT_SQL, HUGE_EPSILON, trust="local")
    assert (result.to_dict()["trust"], result.simulated, host.transcripts[ENCLAVE_NAME]) == (
        "local",
        False,
        [],
    )
    step_reply = messages.decode_response(host.get_replies("s0")[3])
    assert secagg.extract_masked_vector(step_reply.body, np.uint64) is not None


@pytest.mark.parametrize(
    ("options", "release_trust", "message"),
    [
        ({"enclave_table": ""}, None, r"needs an \[enclave\] table"),
        ({"trust": 'model = "layered"'}, None, "needs fallback_epsilon"),
        ({"trust": LAYERED_TRUST, "budget": "epsilon = 4"}, None, "must exceed"),
        (
            {"trust": f"{ENCLAVE_TRUST}\nfallback_epsilon = 4", "budget": "epsilon = 1"},
            None,
            "would not hold",
        ),
        ({"trust": LAYERED_TRUST, "budget": "epsilon = 1"}, "enclave", "would not hold"),
        ({"trust": "", "enclave_table": ""}, "enclave", r"needs an \[enclave\] table"),
        ({}, "central", "does not fit"),
        ({"sites": 0}, None, r"need \[sites\]"),
    ],
)
def test_inconsistent_trust_settings_are_rejected(tmp_path, options, release_trust, message):
    with pytest.raises(StudyError, match=message):
        Study.load(write_enclave_study(tmp_path, **options)).query(COUNT_SQL, 1, trust=release_trust)


@pytest.mark.parametrize(
    "trust_table", ['model = "enclave"\ndropouts = 1', 'model = "layered"\nfallback_epsilon = 1e12']
)
def test_deployed_enclave_serves_releases_across_restart(tmp_path, trust_table):
    path = deployments.write_deployment(
        tmp_path, sites=4, trust=trust_table, budget="epsilon = 1e11", enclave=SIMULATED
    )
    with deployments.LocalDeployment(path).start_all() as deployment:
        study = deployment.load_study()
        assert study.query(COUNT_SQL, HUGE_EPSILON).rows[0]["n"] == 6
        assert study.train("logistic", target="kind", features=["age"], epsilon=1).simulated
        with pytest.raises(PartyError, match="Only a declared release may rely on distributed"):
            study.query(COUNT_SQL, 1, trust="distributed")
        deployment.start_party("enclave")
        assert study.query(COUNT_SQL, HUGE_EPSILON).rows[0]["n"] == 6
        assert deployment.get_spent_epsilons() == [2 * HUGE_EPSILON + 1] * 5
        assert int(studies.run_command("enclave", path, "--memory").stdout) > 240
