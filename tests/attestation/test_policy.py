import msgspec
import pytest

from tests.attestation.authority import GENOA, MINIMUM_TCB, TDX
from veilsum.config.enclave import Policy, parse_policy
from veilsum.errors import StudyError

SNP_TABLE = GENOA.policy_table
TDX_TABLE = TDX.policy_table


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ({}, "It needs a platform"),
        ({"platform": "sev_snp"}, "Did you mean 'sev-snp'"),
        ({"platform": ["tdx"]}, "There is no platform"),
        ({"platform": "nitro"}, "allowed measurements is empty"),
        (SNP_TABLE | {"measurement": "a"}, "Did you mean 'measurements'"),
        (SNP_TABLE | {"measurements": "a" * 96}, "Expected array"),
        (SNP_TABLE | {"measurements": ["a" * 95]}, "96 hexadecimal digits"),
        (SNP_TABLE | {"measurements": ["g" * 96]}, "malformed"),
        (TDX_TABLE | {"measurements": ["a" * 96]}, "mrtd:rtmr0:rtmr1:rtmr2"),
        (SNP_TABLE | {"tcb": {}}, "must state a minimum TCB"),
        (SNP_TABLE | {"tcb": 3}, "a table for each CPU model"),
        (SNP_TABLE | {"tcb": MINIMUM_TCB}, "no CPU model 'bootloader'"),
        (SNP_TABLE | {"tcb": {"genoa-017": MINIMUM_TCB}}, "in decimal"),
        (SNP_TABLE | {"tcb": {"genoa": {"snp": 1}}}, "tcb.genoa: It needs the key bootloader"),
        (SNP_TABLE | {"tcb": {"genoa": MINIMUM_TCB | {"ucode": 1}}}, "'ucode' is unknown.*'microcode'"),
        (SNP_TABLE | {"tcb": {"genoa": MINIMUM_TCB | {"snp": 256}}}, "255"),
        (SNP_TABLE | {"tcb": {"genoa": MINIMUM_TCB | {"fmc": 1}}}, "fmc is needed for Turin"),
        (SNP_TABLE | {"tcb": {"turin": MINIMUM_TCB}}, "fmc is needed for Turin"),
        (SNP_TABLE | {"vmpl": 4}, "vmpl"),
        (SNP_TABLE | {"statuses": ["UpToDate"]}, "no effect on sev-snp"),
        (TDX_TABLE | {"require_crl": True}, "no effect on tdx"),
        (TDX_TABLE | {"statuses": ["Revoked"]}, "cannot be allowed"),
        (TDX_TABLE | {"statuses": ["outofdate"]}, "Did you mean 'OutOfDate'"),
    ],
)
def test_invalid_table_error_states_cause(table, expected_message):
    with pytest.raises(StudyError, match=expected_message):
        parse_policy(table, deployed=True)


def test_minimum_tcb_is_optional_outside_deployment():
    assert parse_policy(SNP_TABLE | {"tcb": {}}, deployed=False).tcb == {}


def test_equivalent_tables_have_same_encoding():
    first = SNP_TABLE | {
        "measurements": ["a" * 96, "b" * 96],
        "tcb": {"genoa": MINIMUM_TCB, "milan": MINIMUM_TCB},
    }
    second = SNP_TABLE | {
        "measurements": ["B" * 96, " " + "a" * 96],
        "tcb": {"milan": MINIMUM_TCB, "genoa": MINIMUM_TCB},
        "vmpl": 0,
    }
    assert msgspec.json.encode(parse_policy(first, deployed=True)) == msgspec.json.encode(
        parse_policy(second, deployed=True)
    )


def test_simulated_platform_ignores_other_keys():
    assert parse_policy(SNP_TABLE | {"platform": "simulated"}, deployed=True) == Policy("simulated")
