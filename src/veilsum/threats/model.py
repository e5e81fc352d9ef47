"""A study's threat model as data, which `veilsum plan`, the report and docs/threat-model.md each render.

Data can leak in four ways. For each, a `Threat` states the mitigation, its assumption, the guarantee and the impact of
a failure. No text in this module may claim more than docs/privacy.md proves.

The fields of the structs, except those of `TrustConfiguration`, are keys in the JSON output.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

import msgspec
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.config.overrides import apply_trust_override, get_site_groups
from veilsum.config.requests import Request, TrainingRequest
from veilsum.config.schema import StudyConfig
from veilsum.ledger import Charge

WIRE = "The wire"
AGGREGATOR = "A curious aggregator"
RESULTS = "The published results"
OPERATOR = "The machine's operator"
LEAKS = (WIRE, AGGREGATOR, RESULTS, OPERATOR)

THREAT_HEADINGS = ("Mitigation", "Assumption", "Guarantee", "If it fails")
"""The heading of each of `Threat.cells`."""

NOT_COVERED = {
    "Timing": "The time taken by loading, aggregation and noise sampling depends on the data and the noise.",
    "Readiness": "Other parties learn whether a site's data loaded, and which sites took part in a release.",
    "Running out of memory": (
        "A query engine can run out of memory, disk space or time after the charge. Whether it does depends on the "
        "rows, and other parties see that the release failed."
    ),
    "Temporary files": (
        "Large tables spill, unencrypted, to a temporary directory that only the owner can read. If the process is "
        "killed, the directory remains until veilsum next loads data. A CSV file is copied to an anonymous "
        "temporary file while it loads."
    ),
    "The link to a database": (
        "Exact sums travel from PostgreSQL or Spark to the data owner. Protect that connection as you protect the rows."
    ),
    "Poisoning": (
        "A site can send incorrect sums, and masking prevents anyone from detecting that. Robust training tolerates "
        "only a minority of poisoned groups."
    ),
    "A lying coordinator": (
        "It can report any result, or abandon a release that was charged. It can choose the thresholds of a search "
        "and the weights of a training step. A named range, contribution bound or model needs signatures from a "
        "quorum of sites, which only one value per name can obtain. Without them it is shown as unconfirmed, and no "
        "release can refer to it. That one value can be false from the start: the analyst then sees the value that "
        "is used, and it changes what later releases measure. Each release's ε and δ still hold under the "
        "assumptions in the threat table."
    ),
    "Facts about the population": (
        "A study exists to reveal statistics such as a higher cancer rate among smokers, and these allow inferences "
        "about any smoker."
    ),
    "Wrong declarations": (
        "If the privacy unit is a row, a person with m rows is protected only at m times ε. The same applies to a "
        "person at more sites than were declared. Bounds or categories that were derived from the data leak it."
    ),
    "A deleted ledger": (
        "A lost, old or copied ledger is refused, unless the spending record in the owner's state directory is lost "
        "too. Other studies of the same people add to the privacy loss, and are noticed only if they read the same "
        "file or table under the same user. Each release's guarantee adds those that previous_studies names."
    ),
    "Enclave side channels": "Leaks through caches, memory access patterns, power use and timing are not covered.",
    "Broken cryptography": "Masking, encryption and noise depend on X25519, Ed25519, AES and SHA-256.",
}
"""The risks that no trust model covers. This is the only place that lists them."""

PUBLIC_INFORMATION = (
    "The study file: its sites, columns, bounds and categories, including groups that turn out to be empty.",
    "Each request, with its purpose, date, cost and analyst, and whether it finished.",
    "Which sites were ready and took part.",
    "The shapes and types of a site's training examples, including which axes vary.",
)

_NO_GUARANTEE = "No guarantee."
_EXACT_TOTALS_EXPOSED = "Exact totals are exposed, and differencing then exposes individual sites."
_ENCLAVE_MODELS = ("enclave", "layered")
_NOISE_SHARING_MODELS = ("distributed", "layered")
_MAX_EXPONENT = 700  # math.exp overflows slightly above this.


class TrustConfiguration(msgspec.Struct, frozen=True):
    """The settings that determine a threat table. A study has several if its releases override them.

    Attributes:
        model: The name of the trust model.
        budget: The study's lifetime budget, as (ε, δ).
        group_count: The number of separately aggregated groups of sites. It exceeds 1 in robust training.
        platform: The enclave's platform, or None if the model uses no enclave.
        is_dry_run: Whether one machine runs all sites.
    """

    model: str
    budget: PrivacyCost
    site_count: int = 0
    colluders: int = 0
    dropouts: int = 0
    group_count: int = 1
    fallback_epsilon: Decimal | None = None
    platform: str | None = None
    is_dry_run: bool = False

    @property
    def is_simulated(self) -> bool:
        return self.platform == "simulated"

    @property
    def shares_noise(self) -> bool:
        return self.model in _NOISE_SHARING_MODELS

    @property
    def honest_site_count(self) -> int:
        """The number of sites whose noise shares add up to the full noise, in the smallest group."""
        return self.site_count // self.group_count - self.colluders - self.dropouts

    @property
    def title(self) -> str:
        qualifiers = []
        if self.is_simulated:
            qualifiers.append("simulated enclave")
        if self.group_count > 1:
            qualifiers.append(f"{self.group_count} groups of sites")
        if self.is_dry_run:
            qualifiers.append("dry run")
        return f"{self.model} ({', '.join(qualifiers)})" if qualifiers else self.model


class Threat(msgspec.Struct, frozen=True):
    """One row of a threat table.

    Attributes:
        leak: One of `LEAKS`.
        stopped_by: The mitigation.
        assuming: The assumption on which the mitigation depends.
        holds: The guarantee under that assumption.
        left: The impact if the mitigation fails.
        epsilon: The ε that holds in this configuration, or None if there is no guarantee.
    """

    leak: str
    stopped_by: str
    assuming: str
    holds: str
    left: str
    epsilon: float | None

    @property
    def cells(self) -> tuple[str, str, str, str]:
        return self.stopped_by, self.assuming, self.holds, self.left


class DataFlowStage(msgspec.Struct, frozen=True):
    """One party in the data flow of a release.

    Attributes:
        does: A description of the party's work.
        leaks: The row numbers, from 1, of the threats that apply at this party.
        sends: What the party sends to the next stage.
        wire: Whether the `WIRE` threat applies to what it sends.
    """

    party: str
    does: str
    leaks: tuple[int, ...]
    sends: str = ""
    wire: bool = False


class Mitigation(msgspec.Struct, frozen=True):
    """The data flow and threat table of one trust configuration, and the names of the releases that use it."""

    trust: str
    title: str
    releases: list[str]
    flow: list[DataFlowStage]
    threats: list[Threat]


class Weakness(msgspec.Struct, frozen=True):
    """A warning about a valid but weak configuration. docs/planning.md lists the values of `kind`."""

    kind: str
    text: str


class ThreatModel(msgspec.Struct, frozen=True):
    """The threat model of a study.

    Attributes:
        protected: Paragraphs that state who is protected.
        meaning: Paragraphs that explain the budget's ε.
        best_guess: The maximum accuracy of membership inference on one privacy unit, with a prior of 50%.
        defences: One entry for each trust configuration in use.
        weaknesses: The warnings about the study.
        not_covered: A description of each risk that no trust model covers, by name.
    """

    protected: list[str]
    meaning: list[str]
    best_guess: float
    defences: list[Mitigation]
    weaknesses: list[Weakness]
    not_covered: dict[str, str]


def build_threat_model(
    config: StudyConfig,
    releases_by_configuration: Mapping[TrustConfiguration, Sequence[str]],
    weaknesses: Iterable[Weakness],
) -> ThreatModel:
    """Return the threat model of `config`, with one threat table for each key of `releases_by_configuration`."""
    budget = get_lifetime_guarantee(config)
    mitigations = [
        Mitigation(trust.model, trust.title, list(names), build_data_flow(trust), list_threats(trust))
        for trust, names in releases_by_configuration.items()
    ]
    return ThreatModel(
        protected=describe_protection(config),
        meaning=explain_epsilon(budget),
        best_guess=compute_max_attack_accuracy(budget),
        defences=mitigations,
        weaknesses=list(weaknesses),
        not_covered=dict(NOT_COVERED),
    )


def get_lifetime_guarantee(config: StudyConfig) -> PrivacyCost:
    """Return the (ε, δ) of the study's whole budget, converting a budget in ρ."""
    total = config.budget.get_spendable().with_implied_epsilon(config.budget)
    return PrivacyCost(total.epsilon, total.delta)


def get_trust_configuration(config: StudyConfig, request: Request | None = None) -> TrustConfiguration:
    """Return the trust configuration of `request`, or the study's default if `request` is None."""
    budget = get_lifetime_guarantee(config)
    if request:
        config = apply_trust_override(config, request)
    if not config.sites:
        return TrustConfiguration("central", budget)
    return TrustConfiguration(
        model=config.trust.model,
        budget=budget,
        site_count=len(config.sites),
        colluders=config.trust.colluders,
        dropouts=config.trust.dropouts,
        group_count=len(get_site_groups(config, request)) if request else 1,
        fallback_epsilon=config.trust.fallback_epsilon if config.trust.model == "layered" else None,
        platform=config.enclave.policy.platform if config.enclave and config.trust.uses_enclave else None,
        is_dry_run=config.deployment is None,
    )


def get_recorded_configuration(config: StudyConfig, charge: Charge) -> TrustConfiguration:
    """Return the trust configuration of a past release. Where `charge` and `config` differ, `charge` wins."""
    if charge.trust == "central":
        return TrustConfiguration("central", get_lifetime_guarantee(config))
    request = charge.request_record.request
    return replace(
        get_trust_configuration(config),
        model=charge.trust,
        colluders=config.trust.colluders if charge.colluders is None else charge.colluders,
        dropouts=config.trust.dropouts if charge.dropouts is None else charge.dropouts,
        group_count=(request.groups or 3) if isinstance(request, TrainingRequest) and request.robust else 1,
        fallback_epsilon=config.trust.fallback_epsilon if charge.fallback else None,
        platform=_get_recorded_platform(config, charge),
        is_dry_run=charge.analyst is None,
    )


def has_guarantee_changed(config: StudyConfig, charge: Charge) -> bool:
    """Return whether `config` gives the trust model of `charge` another guarantee than the one recorded.

    The privacy unit and `sites_per_person` are not compared, because the ledger does not open if they change.
    """
    if charge.trust in _NOISE_SHARING_MODELS and charge.colluders not in (None, config.trust.colluders):
        return True
    if charge.trust == "layered" and charge.fallback_epsilon != config.trust.fallback_epsilon:
        return True
    has_simulated_enclave = config.enclave is not None and config.enclave.policy.simulated
    return charge.trust in _ENCLAVE_MODELS and charge.simulated != has_simulated_enclave


def lacks_colluder_count(charge: Charge) -> bool:
    """Return whether the guarantee of `charge` depends on `colluders`, which older ledger rows do not store."""
    return charge.trust in _NOISE_SHARING_MODELS and charge.colluders is None


def group_by_configuration(
    config: StudyConfig, releases: Iterable[tuple[str, TrustConfiguration]]
) -> dict[TrustConfiguration, list[str]]:
    """Return the names in `releases` by trust configuration. With no releases, the only key is the study's default."""
    names_by_configuration: dict[TrustConfiguration, list[str]] = {}
    for name, trust in releases:
        names_by_configuration.setdefault(trust, []).append(name)
    return names_by_configuration or {get_trust_configuration(config): []}


def list_threats(trust: TrustConfiguration) -> list[Threat]:
    """Return one threat for each of `LEAKS`."""
    if trust.model == "central":
        return _list_central_threats(trust)
    wire = _build_wire_threat(trust)
    aggregator = _build_aggregator_threat(trust)
    results = _build_results_threat(trust)
    if not trust.is_dry_run:
        return [wire, aggregator, results, _build_operator_threat(trust, aggregator)]
    return [
        replace(
            wire, stopped_by=f"In a dry run, no message leaves the machine. When deployed: {wire.stopped_by}"
        ),
        replace(
            aggregator,
            holds=f"None in a dry run, where the aggregator can read the rows. When deployed: {aggregator.holds}",
            epsilon=None,
        ),
        results,
        _build_unmitigated_threat(
            OPERATOR, "in a dry run, one machine holds every site's rows and keys", "the machine"
        ),
    ]


def build_data_flow(trust: TrustConfiguration) -> list[DataFlowStage]:
    """Return the parties that the data of a release passes through, in order."""
    readers = DataFlowStage(
        "Analysts and the public", "see results with confidence intervals", _get_threat_numbers(RESULTS)
    )
    aggregation_leaks = _get_threat_numbers(AGGREGATOR, OPERATOR)
    if trust.model == "central":
        work = "holds the rows; clips, sums and adds the full noise"
        return [
            DataFlowStage("Data owner", work, aggregation_leaks, sends="noisy results", wire=True),
            readers,
        ]
    sites = DataFlowStage(
        f"{trust.site_count:,} sites",
        f"keep their rows; clip and sum; {_describe_site_noise(trust)}",
        _get_threat_numbers(OPERATOR),
        sends="masked, encrypted sums" if trust.platform else "masked sums",
        wire=True,
    )
    total = "the total" if trust.group_count == 1 else "each group's total"
    if not trust.platform:
        coordinator = DataFlowStage(
            "Coordinator", f"unmasks only {total}", aggregation_leaks, "noisy results"
        )
        return [sites, coordinator, readers]
    enclave = DataFlowStage(
        f"Enclave ({trust.platform})",
        f"unmasks {total}; adds the full noise",
        aggregation_leaks,
        "noisy totals",
    )
    coordinator = DataFlowStage(
        "Coordinator", "relays messages; computes results", aggregation_leaks, "noisy results"
    )
    return [sites, enclave, coordinator, readers]


def draw_data_flow(stages: Sequence[DataFlowStage]) -> str:
    """Return `stages` as a column of boxes in monospaced text."""
    width = max(len(text) for stage in stages for text in (stage.party, stage.does)) + 2
    lines = []
    for stage in stages:
        labels = " ".join(f"[{number}]" for number in stage.leaks)
        outlet = "──┬" if stage.sends else ""
        lines += [
            f"┌{f' {stage.party} ':─<{width}}┐",
            f"│ {stage.does:<{width - 1}}│ ◀ {labels}",
            f"└{outlet:─<{width}}┘",
        ]
        if stage.sends:
            wire_label = f" ◀ [{_get_threat_numbers(WIRE)[0]}]" if stage.wire else ""
            lines.append(f"   ▼ {stage.sends}{wire_label}")
    return "\n".join(lines)


def compute_max_attack_accuracy(cost: PrivacyCost, unit_count: int = 1) -> float:
    """Return the maximum accuracy of telling apart two equally likely datasets that differ by `unit_count` units.

    The error rates α and β of any test satisfy α + e^ε β ≥ 1 − δ, and the same with α and β exchanged (Kairouz, Oh and
    Viswanath 2015). Adding the two inequalities bounds the accuracy by (e^ε + δ) / (e^ε + 1).
    """
    epsilon, delta = _apply_group_privacy(cost, unit_count)
    return 1 - (1 - delta) / (1 + math.exp(min(epsilon, _MAX_EXPONENT)))


def format_percent(probability: float) -> str:
    """Return `probability` as a percentage, rounded up because it is an upper bound on an attacker's success."""
    return f"{math.ceil(probability * 1000 - 1e-9) / 10:g}%"


def explain_epsilon(cost: PrivacyCost) -> list[str]:
    """Return paragraphs that explain `cost` to a non-specialist, as bounds on attacks against one privacy unit."""
    membership_accuracy = format_percent(compute_max_attack_accuracy(cost))
    attribute_accuracy = format_percent(compute_max_attack_accuracy(cost, unit_count=2))
    return [
        "Consider an attacker who knows everyone else's data, and who thinks it equally likely that a given person is "
        "or is not in the data. Without the results, the attacker guesses correctly 50% of the time. With all the "
        f"results, at {cost}, the attacker is correct at most {membership_accuracy} of the time.",
        "An attacker who knows that the person is in the data, and who guesses between two equally likely versions "
        f"of their record, is correct at most {attribute_accuracy} of the time. This bound is higher because "
        "changing a record counts as one removal and one addition.",
    ]


def describe_protection(config: StudyConfig) -> list[str]:
    """Return paragraphs that state the privacy unit, and the guarantee for a person who appears at several sites."""
    budget = get_lifetime_guarantee(config)
    guarantee = f"is protected at {budget}, across all releases combined."
    if config.privacy_unit:
        paragraph = (
            f"The privacy unit is a person: all rows with the same {config.privacy_unit.column}, however many there "
            f"are. A person's presence in the data {guarantee}"
        )
    else:
        location = " at one site" if config.trust.sites_per_person > 1 else ""
        paragraph = (
            f"The privacy unit is a row. A row's presence in the data {guarantee} A person with two rows{location} "
            f"is protected only at {_format_two_unit_cost(budget)}."
        )
    return [paragraph, _describe_cross_site_protection(config, budget)] if config.sites else [paragraph]


def _describe_cross_site_protection(config: StudyConfig, budget: PrivacyCost) -> str:
    sites_per_person = config.trust.sites_per_person
    if sites_per_person == 1:
        return (
            "The study declares that nobody appears at more than one site. A person at two sites, such as a patient "
            f"of two hospitals, is protected only at {_format_two_unit_cost(budget)}. To cover such people, set "
            "sites_per_person = 2 before the first release."
        )
    row_limit = "" if config.privacy_unit else ", with one row at each"
    paragraph = (
        f"A person at up to {sites_per_person} sites{row_limit}, such as a patient of two hospitals, has the same "
        f"protection, because the noise is scaled by {sites_per_person}."
    )
    if sites_per_person < len(config.sites):
        paragraph += " A person at more sites has less protection."
    return paragraph


def _apply_group_privacy(cost: PrivacyCost, unit_count: int) -> tuple[float, float]:
    """Return (ε, δ) for m = `unit_count` units: mε and δ (1 + e^ε + … + e^((m − 1) ε))."""
    epsilon = float(cost.epsilon)
    delta_factor = sum(math.exp(min(index * epsilon, _MAX_EXPONENT)) for index in range(unit_count))
    return unit_count * epsilon, min(float(cost.delta) * delta_factor, 1.0)


def _format_two_unit_cost(cost: PrivacyCost) -> str:
    epsilon_text = str(PrivacyCost(2 * cost.epsilon))
    _, delta = _apply_group_privacy(cost, 2)
    if not delta:
        return epsilon_text
    # Adding 5% ensures that rounding to two digits never understates δ.
    delta_text = f"{min(delta * 1.05, 1):.2g}".replace("e-0", "e-")
    return f"{epsilon_text}, δ = {delta_text}"


def _get_recorded_platform(config: StudyConfig, charge: Charge) -> str | None:
    if charge.trust not in _ENCLAVE_MODELS:
        return None
    if charge.simulated:
        return "simulated"
    if config.enclave and not config.enclave.policy.simulated:
        return config.enclave.policy.platform
    return "hardware"


def _get_threat_numbers(*leaks: str) -> tuple[int, ...]:
    return tuple(LEAKS.index(leak) + 1 for leak in leaks)


def _describe_site_noise(trust: TrustConfiguration) -> str:
    if trust.model == "enclave":
        return "add no noise"
    if trust.model == "local":
        return "each adds the full noise"
    if trust.honest_site_count == 1:
        share = "all"
    elif trust.group_count == 1:
        share = f"1/{trust.honest_site_count}"
    else:
        share = "a share"
    noise = "the fallback noise" if trust.model == "layered" else "the noise"
    return f"each adds {share} of {noise}"


def _describe_collusion_limit(trust: TrustConfiguration) -> str:
    match trust.colluders:
        case 0:
            return "no site colludes with the coordinator"
        case 1:
            return "at most 1 site colludes with the coordinator"
        case count:
            return f"at most {count} sites collude with the coordinator"


def _describe_fallback(trust: TrustConfiguration) -> str:
    """Return the guarantee that holds if the enclave is compromised."""
    if trust.fallback_epsilon is None:
        return _NO_GUARANTEE
    cost = PrivacyCost(trust.fallback_epsilon, trust.budget.delta)
    return f"{cost}, from the sites' own noise, if {_describe_collusion_limit(trust)}."


def _build_mitigated_threat(
    leak: str, trust: TrustConfiguration, *, mitigation: str, assumption: str, impact: str
) -> Threat:
    """Return a threat against which the study's budget holds."""
    return Threat(leak, mitigation, assumption, f"{trust.budget}.", impact, float(trust.budget.epsilon))


def _build_unmitigated_threat(leak: str, reason: str, trusted_system: str) -> Threat:
    return Threat(
        leak=leak,
        stopped_by=f"None: {reason}.",
        assuming=f"Whoever runs {trusted_system} is trusted.",
        holds=_NO_GUARANTEE,
        left="Every row is exposed.",
        epsilon=None,
    )


def _list_central_threats(trust: TrustConfiguration) -> list[Threat]:
    return [
        _build_mitigated_threat(
            WIRE,
            trust,
            mitigation="Only noisy results leave the process that reads the table.",
            assumption="The rows reached that process securely, which is outside veilsum's control.",
            impact="The data in transit is exposed.",
        ),
        _build_unmitigated_threat(
            AGGREGATOR, "the data owner computes the sums and sees every row", "the study"
        ),
        _build_results_threat(trust),
        _build_unmitigated_threat(
            OPERATOR, "the rows are on the machine's disk and in its memory", "the machine"
        ),
    ]


def _build_wire_threat(trust: TrustConfiguration) -> Threat:
    if trust.is_simulated:
        mitigation = "TLS 1.3."
        impact = (
            f"An attacker can impersonate the simulated enclave. In that case: {_describe_fallback(trust)}"
        )
    else:
        protection = "masked, and encrypted to the enclave" if trust.platform else "masked"
        mitigation = f"TLS 1.3. Inside TLS, the sums are {protection}."
        impact = "An attacker learns no more than a curious aggregator."
    assumption = "Each party has the coordinator's authentic certificate."
    return _build_mitigated_threat(WIRE, trust, mitigation=mitigation, assumption=assumption, impact=impact)


def _build_aggregator_threat(trust: TrustConfiguration) -> Threat:
    total = (
        "the total" if trust.group_count == 1 else f"the total of each of {trust.group_count} groups of sites"
    )
    if trust.model == "local":
        mitigation = "Each site adds the full noise to its own sums, then masks them."
        assumption = "The sites that hold a person's data run veilsum unmodified."
        impact = (
            "If masking fails, the same guarantee holds. If a site adds no noise, its own people lose it."
        )
    elif trust.model == "distributed":
        mitigation = (
            f"Secure aggregation: the aggregator can unmask only {total}, which includes the full noise."
        )
        assumption = f"Each site has the other sites' authentic keys, and {_describe_collusion_limit(trust)}."
        impact = "No guarantee is claimed: part of the noise can be subtracted, and one site's sums may be unmasked."
    elif trust.is_simulated:
        return _build_simulated_enclave_threat(trust)
    else:
        mitigation = f"Sums are encrypted to an attested enclave, which adds the full noise to {total}."
        assumption = "The hardware, its vendor and the measured code are not compromised."
        impact = _describe_fallback(trust) if trust.fallback_epsilon else _EXACT_TOTALS_EXPOSED
    return _build_mitigated_threat(
        AGGREGATOR, trust, mitigation=mitigation, assumption=assumption, impact=impact
    )


def _build_simulated_enclave_threat(trust: TrustConfiguration) -> Threat:
    fallback_epsilon = trust.fallback_epsilon
    mitigation = "Only the sites' fallback noise" if fallback_epsilon else "None"
    return Threat(
        leak=AGGREGATOR,
        stopped_by=f"{mitigation}: no hardware protects a simulated enclave, and the coordinator can impersonate it.",
        assuming=f"For {trust.budget} to hold, the coordinator and the enclave's operator must be trusted.",
        holds=_describe_fallback(trust),
        left="Beyond that, no guarantee is claimed." if fallback_epsilon else _EXACT_TOTALS_EXPOSED,
        epsilon=float(fallback_epsilon) if fallback_epsilon else None,
    )


def _build_results_threat(trust: TrustConfiguration) -> Threat:
    mitigation = (
        "Differential privacy: each unit's contribution is bounded, noise hides it, "
        "and a ledger enforces the budget."
    )
    assumption = "The privacy unit and bounds are declared correctly, and the ledger is preserved."
    impact = "No guarantee: two exact totals can differ by one person's value."
    if trust.model == "distributed":
        assumption += (
            " Each site knows its own noise share, so sites that pool their knowledge count as colluders."
        )
    elif trust.platform:
        assumption += " The enclave adds its noise."
        if trust.fallback_epsilon:
            impact = f"Without the enclave's noise: {_describe_fallback(trust)} Otherwise, no guarantee."
    return _build_mitigated_threat(
        RESULTS, trust, mitigation=mitigation, assumption=assumption, impact=impact
    )


def _build_operator_threat(trust: TrustConfiguration, aggregator: Threat) -> Threat:
    """Derive the threat from `aggregator`: a machine's operator can do exactly what its software can do."""
    if trust.is_simulated:
        mitigation = "Rows stay at their sites, but the simulated enclave's operator can read its memory."
    elif trust.platform:
        mitigation = (
            f"Rows stay at their sites, and {trust.platform} isolates the enclave's memory from its host."
        )
    else:
        mitigation = (
            "Rows stay at their sites. The coordinator's machine holds only masked sums and noisy totals."
        )
    collusion = ", and counts as a colluder" if trust.shares_noise else ""
    return Threat(
        leak=OPERATOR,
        stopped_by=mitigation,
        assuming="As for the aggregator. Each site's operator is trusted with that site's rows.",
        holds=f"{aggregator.holds} No guarantee against a person's own sites.",
        left=f"As for the aggregator. A compromised site exposes its own rows{collusion}.",
        epsilon=aggregator.epsilon,
    )
