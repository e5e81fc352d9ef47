"""Recommend a trust model from the answers to six questions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import msgspec

from veilsum.accounting import Amount, PrivacyCost
from veilsum.accounting.budget import format_decimal
from veilsum.errors import InputError, suggest_name
from veilsum.simulation.accuracy import DEFAULT_FALLBACK_FACTOR
from veilsum.threats.preview import validate_count
from veilsum.threats.text import Section, format_definitions, format_paragraphs, join_sections

PROTECTION_GOALS = ("results", "computation", "both")
MAX_ERROR_RATIOS = {"low": 1.1, "medium": 1.5, "high": 10.0}  # Relative to the central model.
MAX_ROSTER_SIZE = 1_000  # More parties cannot be expected to manage keys and be online together.
MAX_PARTIES = 10**10

# Ordered from the weakest trust assumption to the strongest.
_MODEL_RATIONALES = {
    "local": "Each site adds the full noise itself, so it does not need to trust any other party.",
    "distributed": (
        "Each site adds a share of the noise under secure aggregation. This needs no pooled data and no special "
        "hardware, and its guarantee is provable."
    ),
    "layered": (
        "An enclave keeps the error low. If it is compromised, the sites' own noise still gives a provable guarantee "
        "with a larger ε."
    ),
    "enclave": "An enclave adds the noise once. The guarantee depends entirely on its hardware and measured code.",
    "central": "The data owner adds the noise once, which gives the lowest error. The data owner must be trusted.",
}


@dataclass(frozen=True, repr=False)
class Advice:
    """A recommended trust model.

    Attributes:
        model: The name of a trust model, or for devices "local survey" or "shuffled survey".
        reasons: Paragraphs that justify the recommendation.
        ruled_out: The reason for rejecting each other technique, by name.
        first: Prerequisites to meet before any trust model helps.
        toml: The settings to copy into the study file or survey file.
    """

    model: str
    reasons: list[str]
    ruled_out: dict[str, str]
    first: list[str]
    toml: str

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `veilsum advise --format json` prints."""
        return dict(msgspec.to_builtins(vars(self)))

    def format_sections(self) -> Iterator[Section]:
        """Yield the title and body of each section of the terminal output."""
        if self.first:
            yield "Prerequisites", format_paragraphs(self.first)
        yield "Ruled out", format_definitions(self.ruled_out.items())
        yield f"Recommended: {self.model}", format_paragraphs(self.reasons)
        file_type = "survey" if "survey" in self.model else "study"
        yield f"Settings for your {file_type} file", self.toml.rstrip()

    def __repr__(self) -> str:
        return join_sections(self.format_sections())


@dataclass(frozen=True)
class TrustRequirements:
    """The validated arguments of `advise`."""

    results_only: bool
    party_count: int
    max_error_ratio: float
    has_security_basics: bool
    trusts_vendor: bool
    needs_proof: bool
    epsilon: Decimal

    @property
    def colluders(self) -> int:
        return max(1, self.party_count // 10)

    @property
    def dropouts(self) -> int:
        return self.party_count // 10

    def compute_error_ratio(self, model: str) -> float:
        """Return the RMSE of `model` relative to the central model, at the same pure ε."""
        distributed_variance = self.party_count / max(self.party_count - self.colluders - self.dropouts, 1)
        variances = {
            "local": self.party_count,
            "distributed": distributed_variance,
            "layered": 1 + distributed_variance / DEFAULT_FALLBACK_FACTOR**2,
            "enclave": 1,
            "central": 1,
        }
        return math.sqrt(variances[model])


def advise(
    *, protect: str, parties: int, error: str, basics: bool, vendor: bool, provable: bool, epsilon: Amount = 1
) -> Advice:
    """Recommend the trust model with the weakest trust assumption that meets the requirements.

    Args:
        protect: What must be protected: "results", "computation" or "both".
        parties: The number of sites or devices that hold data.
        error: The acceptable error: "low", "medium" or "high", for 1.1, 1.5 or 10 times that of the central model.
        basics: Whether TLS, key management and clean logs are in place.
        vendor: Whether the vendor of the enclave hardware is trusted.
        provable: Whether the guarantee must be mathematically provable.
        epsilon: The intended privacy budget.

    Returns:
        The recommended model, the reasons, and settings for the study file.

    Raises:
        InputError: If an argument is invalid.
    """
    _validate_choice("protect", protect, PROTECTION_GOALS)
    _validate_choice("error", error, tuple(MAX_ERROR_RATIOS))
    for name, value in {"basics": basics, "vendor": vendor, "provable": provable}.items():
        if not isinstance(value, bool):
            raise InputError(f"{name} is {value!r:.40}, but must be True or False.")
    requirements = TrustRequirements(
        results_only=protect == "results",
        party_count=validate_count("parties", parties, 1, MAX_PARTIES),
        max_error_ratio=MAX_ERROR_RATIOS[error],
        has_security_basics=basics,
        trusts_vendor=vendor,
        needs_proof=provable,
        epsilon=PrivacyCost.from_amounts(epsilon).epsilon,
    )
    advice = _advise_devices(requirements) if parties > MAX_ROSTER_SIZE else _advise_sites(requirements)
    masking = {
        "masking alone": "Exact totals expose individuals by differencing, so veilsum always adds noise."
    }
    prerequisite = (
        "Put TLS, key management and clean logs in place. No trust model compensates for their absence."
    )
    return replace(advice, ruled_out=masking | advice.ruled_out, first=[] if basics else [prerequisite])


def _validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} cannot be {value!r:.40}. {suggest_name(str(value), choices)}")


def _advise_sites(requirements: TrustRequirements) -> Advice:
    ruled_out = _exclude_models(requirements)
    error_ratios = {
        model: requirements.compute_error_ratio(model)
        for model in _MODEL_RATIONALES
        if model not in ruled_out
    }
    accurate_models = [
        model for model, ratio in error_ratios.items() if ratio <= requirements.max_error_ratio
    ]
    chosen = (
        accurate_models[0] if accurate_models else min(reversed(error_ratios), key=error_ratios.__getitem__)
    )
    for model, ratio in error_ratios.items():
        if model == chosen:
            continue
        if model in accurate_models:
            ruled_out[model] = f"{chosen} is accurate enough, and needs less trust."
        else:
            ruled_out[model] = f"Its error is {ratio:.2f} times that of the central model."

    reasons = [_MODEL_RATIONALES[chosen]]
    if chosen != "central":
        reasons.append(
            f"Its error is {error_ratios[chosen]:.2f} times that of the central model at the same ε."
        )
    elif not requirements.results_only:
        reasons.append(
            "With a single table, nothing hides the computation from its owner. Restrict who can log in."
        )
    elif requirements.party_count > 1:
        reasons.append(
            "This requires pooling the rows. If that is not allowed, answer that both must be protected."
        )
    if not accurate_models:
        reasons.append(
            "That exceeds the error that you accept, but is the lowest among the remaining models. More rows or a "
            "larger ε would compensate."
        )
    return Advice(chosen, reasons, ruled_out, [], _format_trust_table(chosen, requirements))


def _exclude_models(requirements: TrustRequirements) -> dict[str, str]:
    """Return the reason for excluding each model that is unsuitable regardless of its error."""
    if requirements.party_count == 1:
        return {model: "It needs several sites." for model in _MODEL_RATIONALES if model != "central"}
    ruled_out = {}
    if not requirements.results_only:
        ruled_out["central"] = "The party that pools the rows sees all of them."
    if not requirements.trusts_vendor:
        ruled_out |= dict.fromkeys(("enclave", "layered"), "The hardware vendor is not trusted.")
    elif not requirements.has_security_basics:
        ruled_out |= dict.fromkeys(
            ("enclave", "layered"), "An enclave needs secure key management and operations."
        )
    elif requirements.needs_proof:
        ruled_out["enclave"] = "Its guarantee depends on hardware, whose security cannot be proved."
    return ruled_out


def _format_trust_table(model: str, requirements: TrustRequirements) -> str:
    lines = ["[trust]", f'model = "{model}"']
    if model != "central":
        lines += [
            _add_comment("sites_per_person = 1", "increase if one person can appear at several sites"),
            _add_comment(
                f"colluders = {requirements.colluders}", "sites that may collude with the coordinator"
            ),
            _add_comment(f"dropouts = {requirements.dropouts}", "sites that may fail during a release"),
        ]
    if model == "layered":
        setting = f"fallback_epsilon = {format_decimal(DEFAULT_FALLBACK_FACTOR * requirements.epsilon)}"
        comment = (
            f"holds if the enclave is compromised; for a budget of ε = {format_decimal(requirements.epsilon)}"
        )
        lines.append(_add_comment(setting, comment))
    if model in ("enclave", "layered"):
        lines.append("# Add an [enclave] table with the platform and measurements.")
    return _join_lines(lines)


def _advise_devices(requirements: TrustRequirements) -> Advice:
    device_count = requirements.party_count
    ruled_out = {
        "[trust] models": f"They need a fixed roster that is online together, which {device_count:,} devices are not."
    }
    lines = [
        "# A survey file has no [trust] table. Add its values or bounds.",
        f"epsilon = {format_decimal(requirements.epsilon)}",
    ]
    if requirements.has_security_basics:
        model = "shuffled survey"
        ruled_out["local survey"] = "Its error grows as the square root of the number of devices."
        reasons = [
            "A shuffler hides which device sent which report, so each device needs far less noise. If the shuffler "
            "colludes with the analyser, only a much larger local ε holds. `veilsum survey plan` predicts the error."
        ]
        lines += [
            f"delta = 1e-{max(6, len(str(device_count)) + 1)}",
            _add_comment(f"devices = {device_count // 2}", "the minimum number of honest devices in a batch"),
            "# Add shuffler and analyser: the lines that `veilsum survey keygen` prints.",
        ]
    else:
        model = "local survey"
        ruled_out["shuffled survey"] = "It needs two parties that manage keys securely and do not collude."
        error_ratio = f"{device_count**0.5:,.0f}"
        reasons = [
            "Each device randomises its own answer, so it does not need to trust any other party.",
            f"The error of a count grows as the square root of the number of devices: here, about {error_ratio}/ε.",
            f"That is about {error_ratio} times the error of the central model, which exceeds what you accept.",
        ]
    if requirements.results_only:
        reasons.append(
            "If one party may hold the raw answers, a central study of that table has a still lower error."
        )
    return Advice(model, reasons, ruled_out, [], _join_lines(lines))


def _add_comment(setting: str, comment: str) -> str:
    return f"{setting:<22}  # {comment}"


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
