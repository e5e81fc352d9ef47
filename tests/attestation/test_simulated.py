import msgspec
import pytest

from tests.attestation.authority import REPORT_DATA
from veilsum.attestation import AttestationError, Attester, Evidence, Policy, verify_evidence
from veilsum.errors import InputError

SIMULATED_POLICY = Policy("simulated")


@pytest.fixture
def evidence():
    return Attester(SIMULATED_POLICY, None).get_evidence(REPORT_DATA)


def test_simulated_evidence_survives_encoding_and_is_flagged(evidence):
    decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(evidence), type=Evidence)
    claims = verify_evidence(decoded, SIMULATED_POLICY, REPORT_DATA)
    assert claims.simulated
    assert claims.report_data == REPORT_DATA


def test_every_byte_of_report_data_is_compared(evidence):
    one_byte_changed = [REPORT_DATA[:index] + b"\xff" + REPORT_DATA[index + 1 :] for index in range(64)]
    for other_data in [b"", REPORT_DATA[:32], REPORT_DATA + b"\0", *one_byte_changed]:
        with pytest.raises(AttestationError, match="report data check"):
            verify_evidence(evidence, SIMULATED_POLICY, other_data)


@pytest.mark.parametrize("platform", ["sev-snp", "tdx", "sgx", "nitro"])
def test_simulated_and_hardware_platforms_are_not_interchangeable(platform, evidence):
    hardware_policy = Policy(platform, ("simulated",))
    relabeled = Evidence(platform, evidence.files)
    for candidate, policy in [
        (evidence, hardware_policy),
        (relabeled, hardware_policy),
        (relabeled, SIMULATED_POLICY),
    ]:
        with pytest.raises(AttestationError):
            verify_evidence(candidate, policy, REPORT_DATA)


def test_short_report_data_is_not_padded():
    with pytest.raises(InputError, match="exactly 64"):
        Attester(SIMULATED_POLICY, None).get_evidence(bytes(32))


def test_oversized_evidence_is_rejected_by_decoder_and_verifier():
    for files in [{"simulated.bin": bytes(2**18 + 1)}, {str(index): b"" for index in range(17)}]:
        oversized = Evidence("simulated", files)
        with pytest.raises(msgspec.ValidationError):
            msgspec.msgpack.decode(msgspec.msgpack.encode(oversized), type=Evidence)
        with pytest.raises(AttestationError, match="size check"):
            verify_evidence(oversized, SIMULATED_POLICY, None)
