"""Evidence from real hardware, checked against the claims recorded beside it."""

import json
import shutil
from datetime import datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tests.conftest import skip_outside_ci
from veilsum.attestation import AttestationError, Evidence, Policy, verify, verify_evidence
from veilsum.attestation.certificates import PINNED_ROOTS, load_certificates
from veilsum.attestation.evidence import REPORT_FILES, load_evidence

SNP_CASES = [
    f"sev-snp/{name}" for name in ("milan-v2", "genoa-v3", "genoa-v5", "genoa-azure-crl", "turin-v5")
]
INTEL_CASES = ["tdx/phala-v4", "tdx/google-v5"]
NITRO_CASES = ["nitro/evervault-nonce", "nitro/anchorage-nonce-userdata"]
ACCEPTED_CASES = SNP_CASES + INTEL_CASES + NITRO_CASES
# The check that fails by default, and the policy keys that accept the evidence.
CONDITIONAL_CASES = {
    "sev-snp/milan-vlek": ("VMPL", {"vmpl": 1}),
    "tdx/automata-v4": ("TCB status", {"statuses": ["OutOfDate"]}),
    "sgx/phala-v3": ("TCB status", {"statuses": ["ConfigurationAndSWHardeningNeeded"]}),
}
REJECTED_CASES = {
    "sev-snp/milan-v2-debug": "debug",
    "tdx/trustee-v4-debug": "debug",
    "sgx/occlum-v3-debug": "debug",
    "nitro/evervault-debug": "debug",
    "tdx/phala-v5-outdated": "TCB",
    "tdx/alibaba-v5": "quote",
}


class HardwareCase:
    """A directory of recorded evidence, with the expected claims in expected.json."""

    def __init__(self, directory):
        self.directory = directory
        self.expected = json.loads((directory / "expected.json").read_text())
        self.platform = self.expected["platform"]
        self.verification_time = datetime.fromisoformat(self.expected["verify_at"])
        if "pcrs" in self.expected:
            registers = [self.expected["pcrs"][index] for index in "012"]
        else:
            keys = ("measurement", "mr_enclave", "mr_td", "rt_mr0", "rt_mr1", "rt_mr2")
            registers = [self.expected[key] for key in keys if key in self.expected]
        self.measurement = ":".join(registers)
        self.files = load_evidence(directory, self.platform).files
        self.report_file = REPORT_FILES[self.platform]

    def verify_directory(self, **overrides):
        defaults = {
            "platform": self.platform,
            "measurements": [self.measurement],
            "at": self.verification_time,
        }
        return verify(self.directory, **defaults | overrides)

    def verify_files(self, files):
        policy = Policy(self.platform, (self.measurement,))
        return verify_evidence(Evidence(self.platform, files), policy, None, self.verification_time)

    def verify_replacing(self, file_name, content):
        return self.verify_files(self.files | {file_name: content})


@pytest.fixture(scope="module")
def evidence_root(shared):
    if not (shared / "attestation").is_dir():
        skip_outside_ci("needs the hardware evidence in ../shared/attestation")
    return shared / "attestation"


@pytest.fixture
def case(evidence_root, name):
    return HardwareCase(evidence_root / name)


def expect_failure(check_name=""):
    return pytest.raises(AttestationError, match=f"{check_name} check")


def encode_pem(*items):
    return b"".join(item.public_bytes(Encoding.PEM) for item in items)


def test_listed_cases_exist_and_published_roots_are_pinned(evidence_root):
    available = {f"{path.parts[-3]}/{path.parts[-2]}" for path in evidence_root.glob("*/*/expected.json")}
    assert available >= {*ACCEPTED_CASES, *CONDITIONAL_CASES, *REJECTED_CASES}
    published_roots = json.loads((evidence_root / "roots" / "roots.json").read_text())
    assert set(PINNED_ROOTS) == {root["sha256_der"] for root in published_roots.values()}
    assert all(PINNED_ROOTS[root["sha256_der"]] in name for name, root in published_roots.items())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ACCEPTED_CASES)
def test_accepted_evidence_has_recorded_claims(case):
    claims = case.verify_directory()
    expected = case.expected
    assert claims.measurement == case.measurement
    assert claims.report_data.hex() == (expected.get("report_data") or expected["user_data"] or "")
    assert claims.expires == datetime.fromisoformat(expected["valid_until"])
    assert claims.tcb == expected.get("reported_tcb", {})
    assert claims.status == expected.get("tcb_status")
    assert claims.details.get("nonce") == expected.get("nonce")


@pytest.mark.parametrize("name", CONDITIONAL_CASES)
def test_evidence_is_rejected_unless_policy_allows_it(case, name):
    check_name, policy_keys = CONDITIONAL_CASES[name]
    with expect_failure(check_name):
        case.verify_directory()
    assert list(case.verify_directory(**policy_keys).advisories) == case.expected.get("advisory_ids", [])


@pytest.mark.parametrize("name", REJECTED_CASES)
def test_insecure_evidence_is_rejected(case, name):
    with expect_failure(REJECTED_CASES[name]):
        case.verify_directory()


@pytest.mark.parametrize("name", ACCEPTED_CASES)
def test_measurement_must_be_on_allow_list(case):
    registers = case.measurement.split(":")
    other_measurements = [
        ":".join([*registers[:index], "1" * 96, *registers[index + 1 :]]) for index in range(len(registers))
    ]
    with expect_failure("measurement"):
        case.verify_directory(measurements=other_measurements)
    with expect_failure("policy"):
        case.verify_directory(measurements=[])
    claims = case.verify_directory(measurements=[*other_measurements, case.measurement.upper()])
    assert claims.measurement == case.measurement


@pytest.mark.parametrize("name", ACCEPTED_CASES)
def test_time_outside_validity_period_is_rejected(case):
    expiry = datetime.fromisoformat(case.expected["valid_until"])
    assert case.verify_directory(at=expiry - timedelta(seconds=1)).expires == expiry
    for at in (expiry + timedelta(seconds=1), expiry + timedelta(days=20_000), "2019-01-01", "1960-01-01"):
        with expect_failure("date"):
            case.verify_directory(at=at)


@pytest.mark.parametrize("name", ACCEPTED_CASES)
def test_modified_signed_byte_is_rejected(case, name):
    content = case.files[case.report_file]
    # A quote is signed up to the end of its body. A Nitro document is signed except for its empty unprotected header.
    signed_size = 632 if name in INTEL_CASES else len(content)
    stride = 37 if name in NITRO_CASES else 11
    for index in range(0, signed_size, stride):
        modified = bytearray(content)
        modified[index] ^= 1 << index % 8
        with expect_failure():
            case.verify_replacing(case.report_file, bytes(modified))


@pytest.mark.parametrize("name", ACCEPTED_CASES)
def test_truncated_or_missing_file_is_rejected(case):
    for file_name, content in case.files.items():
        for length in (0, 1, len(content) // 2, len(content) - 100):
            with expect_failure():
                case.verify_replacing(file_name, content[:length])
    for missing_name in set(case.files) - {"crl.der"}:
        with expect_failure():
            case.verify_files({name: content for name, content in case.files.items() if name != missing_name})


@pytest.mark.parametrize("name", SNP_CASES)
def test_each_component_below_its_minimum_is_rejected(case):
    levels = case.expected["reported_tcb"]
    cpu = case.verify_directory().cpu
    assert case.verify_directory(tcb={cpu: levels}).tcb == levels
    for component, level in levels.items():
        with pytest.raises(AttestationError, match=f"TCB check: the reported {component} level is {level},"):
            case.verify_directory(tcb={cpu: levels | {component: level + 1}})


def test_genoa_models_have_separate_minimum_tcbs(evidence_root):
    genoa = HardwareCase(evidence_root / "sev-snp/genoa-v3")
    siena = HardwareCase(evidence_root / "sev-snp/genoa-v5")
    tcb = {"genoa": genoa.expected["reported_tcb"], "genoa-160": siena.expected["reported_tcb"]}
    assert [case.verify_directory(tcb=tcb).cpu for case in (genoa, siena)] == ["genoa-17-1", "genoa-160-2"]
    with expect_failure("TCB"):
        siena.verify_directory(tcb={"genoa": tcb["genoa"]})


@pytest.mark.parametrize("name", ["sev-snp/genoa-azure-crl"])
def test_certificates_may_be_pem_der_or_bundled(case, tmp_path):
    leaf, ask, ark = (
        load_certificates(case.files[name], name)[0] for name in ("vcek.der", "ask.pem", "ark.pem")
    )
    crl = x509.load_der_x509_crl(case.files["crl.der"])
    layouts = [
        {
            "vcek.pem": encode_pem(leaf),
            "ask.der": ask.public_bytes(Encoding.DER),
            "ark.der": ark.public_bytes(Encoding.DER),
            "crl.pem": encode_pem(crl),
        },
        {
            "vcek.der": encode_pem(leaf),
            "cert_chain.pem": encode_pem(ask, ark).replace(b"\n", b"\r\n"),
            "crl.der": encode_pem(crl),
        },
        {"vcek.pem": encode_pem(leaf, ask, ark), "crl.pem": crl.public_bytes(Encoding.DER)},
    ]
    for index, files in enumerate(layouts):
        directory = tmp_path / str(index)
        directory.mkdir()
        shutil.copy(case.directory / "report.bin", directory)
        for file_name, content in files.items():
            (directory / file_name).write_bytes(content)
        claims = verify(str(directory), "sev-snp", case.measurement, case.verification_time, require_crl=True)
        assert claims == case.verify_directory()


def test_files_of_another_chip_or_generation_are_rejected(evidence_root):
    genoa, other_genoa, milan = (
        HardwareCase(evidence_root / "sev-snp" / name) for name in ("genoa-v3", "genoa-azure-crl", "milan-v2")
    )
    # The other chip's certificate is usable only if it was already valid at the verification time.
    swapped_file = "vcek.der" if other_genoa.verification_time < genoa.verification_time else "report.bin"
    with expect_failure("signature"):
        genoa.verify_replacing(swapped_file, other_genoa.files[swapped_file])
    for file_name, check_name in {"ark.pem": "chain", "ask.pem": "chain", "crl.der": "revocation"}.items():
        with expect_failure(check_name):
            genoa.verify_replacing(file_name, milan.files[file_name])


@pytest.mark.parametrize("name", INTEL_CASES)
def test_quote_may_be_padded_but_must_match_platform_and_evaluation(case):
    padded_quote = case.files["quote.bin"].ljust(32_768, b"\0")
    assert case.verify_replacing("quote.bin", padded_quote) == case.verify_directory()
    with expect_failure("platform"):
        case.verify_directory(platform="sgx", measurements=[case.measurement[:64]])
    evaluation_number = case.expected["tcb_evaluation_data_number"]
    claims = case.verify_directory(min_tcb_evaluation=evaluation_number)
    assert claims.details["tcb_evaluation"] == evaluation_number
    with expect_failure("TCB evaluation"):
        case.verify_directory(min_tcb_evaluation=evaluation_number + 1)


@pytest.mark.parametrize("name", NITRO_CASES)
def test_document_may_have_sign1_tag_but_no_other_extra_bytes(case):
    content = case.files["document.cbor"]
    assert case.verify_replacing("document.cbor", b"\xd2" + content) == case.verify_directory()
    for modified in (content + b"\0", b"\xd1" + content, b"\xd2\xd2" + content, content[:-1]):
        with expect_failure("format"):
            case.verify_replacing("document.cbor", modified)
