"""Parse the attestation policy in [enclave]: the hardware, code and firmware to which a site will send data."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, get_args

import msgspec
from msgspec.structs import replace

from veilsum.config.validation import convert_table, error_context
from veilsum.errors import StudyError, suggest_name

Platform = Literal["sev-snp", "tdx", "sgx", "nitro", "simulated"]
PLATFORMS: tuple[Platform, ...] = get_args(Platform)
GENERATIONS = ("milan", "genoa", "turin")
# Intel's TCB statuses, except Revoked, which no policy may allow.
STATUSES = (
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
)
# The registers that make up a measurement, and the hexadecimal digits in each.
REGISTERS = {
    "sev-snp": (("measurement",), 96),
    "tdx": (("mrtd", "rtmr0", "rtmr1", "rtmr2"), 96),
    "sgx": (("mrenclave",), 64),
    "nitro": (("pcr0", "pcr1", "pcr2"), 96),
}
# Keys that apply to only some platforms.
_PLATFORMS_BY_KEY = {
    "tcb": ("sev-snp",),
    "vmpl": ("sev-snp",),
    "require_crl": ("sev-snp",),
    "statuses": ("tdx", "sgx"),
    "min_tcb_evaluation": ("tdx", "sgx"),
}

SecurityVersion = Annotated[int, msgspec.Meta(ge=0, le=255)]


class MinimumTcb(msgspec.Struct, frozen=True, omit_defaults=True):
    """The minimum security version of each component of an AMD processor's firmware."""

    bootloader: SecurityVersion
    tee: SecurityVersion
    snp: SecurityVersion
    microcode: SecurityVersion
    fmc: SecurityVersion | None = None  # Turin only


class Policy(msgspec.Struct, frozen=True, omit_defaults=True):
    """The requirements that an enclave's evidence must meet."""

    platform: Platform
    measurements: Annotated[tuple[str, ...], msgspec.Meta(max_length=1000)] = ()
    tcb: dict[str, MinimumTcb] = {}  # by CPU model: genoa, genoa-MODEL or genoa-MODEL-STEPPING
    vmpl: Annotated[int, msgspec.Meta(ge=0, le=3)] = 0  # the highest allowed; 0 is the most privileged
    require_crl: bool = False
    statuses: tuple[str, ...] = ("UpToDate",)
    min_tcb_evaluation: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0

    @property
    def simulated(self) -> bool:
        return self.platform == "simulated"


def parse_policy(table: Mapping[str, object], deployed: bool) -> Policy:
    """Validate `table` as a policy. `platform = "simulated"` ignores the other keys, so one edit gives a dry run."""
    platform = table.get("platform")
    if platform not in PLATFORMS:
        cause = "It needs a platform" if platform is None else f"There is no platform {platform!r:.40}"
        raise StudyError(f"{cause}. {suggest_name(str(platform), PLATFORMS)}")
    policy = convert_table({**table, "tcb": _parse_minimum_tcbs(table.get("tcb", {}))}, Policy)
    if policy.simulated:
        return Policy("simulated")
    for key, platforms in _PLATFORMS_BY_KEY.items():
        if key in table and platform not in platforms:
            raise StudyError(
                f"{key} has no effect on {platform}, only on {' and '.join(platforms)}. Remove it."
            )
    if deployed and platform == "sev-snp" and not policy.tcb:
        raise StudyError(
            "AMD does not say which firmware is up to date, so a deployment must state a minimum TCB. Add, for each "
            "CPU model, a line like tcb.genoa = { bootloader = 10, tee = 0, snp = 23, microcode = 84 }, with the "
            "levels in AMD's latest security bulletins."
        )
    return replace(policy, measurements=_parse_measurements(policy), statuses=_parse_statuses(policy))


def _parse_measurements(policy: Policy) -> tuple[str, ...]:
    register_names, digit_count = REGISTERS[policy.platform]
    if not policy.measurements:
        raise StudyError(
            "The list of allowed measurements is empty, so no enclave could pass. Add your image's to "
            "measurements; veilsum attest report prints it."
        )
    measurements = [text.strip().lower() for text in policy.measurements]
    for text in measurements:
        if not re.fullmatch(":".join([f"[0-9a-f]{{{digit_count}}}"] * len(register_names)), text):
            layout = f"{':'.join(register_names)}, each " if len(register_names) > 1 else ""
            raise StudyError(
                f"The measurement {text[:20]!r}… is malformed. "
                f"For {policy.platform} write {layout}{digit_count} hexadecimal digits."
            )
    return tuple(sorted(set(measurements)))


def _parse_statuses(policy: Policy) -> tuple[str, ...]:
    """Return the allowed statuses. UpToDate is always included, so a patched platform is never rejected."""
    for status in policy.statuses:
        if status not in STATUSES:
            raise StudyError(f"The status {status!r:.50} cannot be allowed. {suggest_name(status, STATUSES)}")
    return tuple(status for status in STATUSES if status == "UpToDate" or status in policy.statuses)


def _parse_minimum_tcbs(tables: object) -> dict[str, MinimumTcb]:
    if not isinstance(tables, Mapping):
        raise StudyError("tcb must hold a table for each CPU model, such as tcb.genoa.")
    minimum_tcbs = {}
    for model, table in tables.items():
        if not re.fullmatch(rf"({'|'.join(GENERATIONS)})(-(0|[1-9][0-9]{{0,2}})){{0,2}}", str(model)):
            raise StudyError(
                f"tcb has no CPU model {model!r:.40}. Use {', '.join(GENERATIONS)}, or add the CPUID model "
                "and stepping in decimal, as in genoa-17 or genoa-17-1."
            )
        with error_context(f"tcb.{model}"):
            minimum_tcbs[model] = convert_table(table, MinimumTcb)
            if (minimum_tcbs[model].fmc is None) == model.startswith("turin"):
                raise StudyError("The key fmc is needed for Turin, and for no other CPU.")
    return dict(sorted(minimum_tcbs.items()))
