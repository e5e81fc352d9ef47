"""A mock vendor and its hardware, which sign evidence in the real formats.

with Authority("sev-snp", generation="turin").pin_root() as authority:
    study = f"...{authority.toml}"          # the [enclave] table that accepts it; more keys may follow
    authority.get_evidence(report_data)     # the same interface as Attester
    authority.with_changes(revoked=True).get_evidence(report_data)
    for name, (faulty_authority, check_name) in authority.list_faults().items(): ...
"""

import contextlib
import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from unittest import mock

from tests.attestation import evidence_builders
from veilsum.attestation import Evidence, certificates
from veilsum.config.enclave import parse_policy

MINIMUM_TCB = {"bootloader": 10, "tee": 2, "snp": 23, "microcode": 213}
REGISTER_COUNTS = {"sev-snp": 1, "tdx": 4, "sgx": 1, "nitro": 3}
BUILDERS = {
    "sev-snp": evidence_builders.build_snp_files,
    "tdx": evidence_builders.build_intel_files,
    "sgx": evidence_builders.build_intel_files,
    "nitro": evidence_builders.build_nitro_files,
}


@dataclass(frozen=True)
class Authority:
    platform: str = "sev-snp"
    generation: str = "genoa"  # SEV-SNP: milan, genoa or turin
    code: str = "veilsum"  # the measurement is a hash of this
    forged_root: bool = False  # a root with the same name and a different key
    revoked: bool = False  # not for Nitro, which has no CRL
    debug: bool = False
    issuer_is_ca: bool = True
    validity_days: float = 30  # until the CRL or the collateral expires
    missing_register: int | None = None  # Nitro omits it, and TDX leaves it at zero
    tcb: dict = field(default_factory=dict)  # SEV-SNP: levels that differ from the minimum
    certified_tcb: dict = field(default_factory=dict)  # SEV-SNP: levels that only the certificate has
    signer: str = "vcek"
    version: int | None = None
    path_length: int = 1  # Nitro
    status: str = "UpToDate"  # TDX and SGX
    evaluation_number: int = 18
    chip_signs_collateral: bool = False
    fields: dict = field(default_factory=dict)  # overrides before signing: by offset, key or Intel document

    with_changes = dataclasses.replace

    def get_evidence(self, report_data):
        return Evidence(self.platform, BUILDERS[self.platform](self, report_data))

    @contextlib.contextmanager
    def pin_root(self):
        root_name = {"sev-snp": self.generation, "nitro": "nitro"}.get(self.platform, "intel")
        fingerprint = hashlib.sha256(evidence_builders.get_root(root_name).der).hexdigest()
        with mock.patch.dict(certificates.PINNED_ROOTS, {fingerprint: root_name}):
            yield self

    @property
    def registers(self):
        hash_function = hashlib.sha256 if self.platform == "sgx" else hashlib.sha384
        indices = range(REGISTER_COUNTS[self.platform])
        return [hash_function(f"{self.code} {index}".encode()).digest() for index in indices]

    @property
    def measurement(self):
        return ":".join(register.hex() for register in self.registers)

    @property
    def minimum_tcb(self):
        return MINIMUM_TCB | ({"fmc": 4} if self.generation == "turin" else {})

    @property
    def policy_table(self):
        table = {"platform": self.platform, "measurements": [self.measurement]}
        if self.platform == "sev-snp":
            table |= {"require_crl": True, "tcb": {self.generation: self.minimum_tcb}}
        elif self.platform != "nitro":
            table["min_tcb_evaluation"] = 18
        return table

    @property
    def toml(self):
        lines = [f"{key} = {_format_toml(value)}\n" for key, value in self.policy_table.items()]
        return "[enclave]\n" + "".join(lines)

    @property
    def policy(self):
        return parse_policy(self.policy_table, deployed=True)

    def list_faults(self):
        """Return, by name, each authority whose evidence this one's policy must reject, and the check that fails."""
        faults = {
            "forged root": (self.with_changes(forged_root=True), "root"),
            "other code": (self.with_changes(code="other"), "measurement"),
            "debug": (self.with_changes(debug=True), "debug"),
            "issuer is not a CA": (self.with_changes(issuer_is_ca=False), "chain"),
        }
        if self.platform == "nitro":
            for index in range(3):
                faults[f"no PCR{index}"] = (self.with_changes(missing_register=index), "register")
            return faults
        faults["revoked"] = (self.with_changes(revoked=True), "revocation")
        faults["expired"] = (self.with_changes(validity_days=-0.5), "date")
        if self.platform == "sev-snp":
            for component, level in self.minimum_tcb.items():
                faults[f"low {component}"] = (self.with_changes(tcb={component: level - 1}), "TCB")
            return faults
        if self.platform == "tdx":
            for index in range(4):
                faults[f"register {index} unset"] = (self.with_changes(missing_register=index), "measurement")
        return faults | {
            "out of date": (self.with_changes(status="OutOfDate"), "TCB status"),
            "old evaluation": (self.with_changes(evaluation_number=17), "TCB evaluation"),
            "chip signs collateral": (self.with_changes(chip_signs_collateral=True), "chain"),
        }


def _format_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)


AUTHORITIES = {
    **{generation: Authority("sev-snp", generation) for generation in ("milan", "genoa", "turin")},
    **{platform: Authority(platform) for platform in ("tdx", "sgx", "nitro")},
}
GENOA = AUTHORITIES["genoa"]
TDX = AUTHORITIES["tdx"]
SGX = AUTHORITIES["sgx"]
NITRO = AUTHORITIES["nitro"]
REPORT_DATA = bytes(range(64))
