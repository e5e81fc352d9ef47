"""Warnings about configurations that are valid, but give less protection than a reader would expect."""

import re
from collections.abc import Collection, Iterator
from decimal import Decimal

from veilsum.accounting import PrivacyCost
from veilsum.config.schema import StudyConfig
from veilsum.threats.model import (
    TrustConfiguration,
    Weakness,
    compute_max_attack_accuracy,
    format_percent,
    get_lifetime_guarantee,
)

LARGE_EPSILON = 3  # At this ε, membership inference can reach 95% accuracy.
INEFFECTIVE_EPSILON = 3 * LARGE_EPSILON
LARGE_DELTA = Decimal("1e-5")
MAX_USEFUL_VARIANCE_RATIO = 0.9  # The noise variance under `layered`, relative to `distributed`.

# Matches a column name whose last word suggests a person's ID, or in which any word suggests a repeated event.
_REPEATED_UNIT_PATTERN = re.compile(
    r"(^| )(id|mrn|patient|person|subject|user|customer|device)$|(^| )(visit|admission|encounter|purchase)( |$)"
)


def find_weaknesses(
    config: StudyConfig, configurations: Collection[TrustConfiguration], row_count: int | None
) -> list[Weakness]:
    """Return the distinct warnings about `config` and the trust `configurations` that its releases use."""
    weaknesses = [*_check_budget(get_lifetime_guarantee(config), row_count), *_check_privacy_unit(config)]
    for trust in configurations:
        weaknesses += _check_trust(trust)
    if len({(trust.model, trust.is_simulated, trust.is_dry_run) for trust in configurations}) > 1:
        text = (
            "The releases have different trust assumptions. The study's guarantee holds only against adversaries "
            "that every one of its threat tables covers."
        )
        weaknesses.append(Weakness("mixed trust", text))
    if config.deployment and config.deployment.interactive:
        text = "Listed analysts can spend the budget on requests that the study file does not declare."
        weaknesses.append(Weakness("undeclared questions", text))
    return list(dict.fromkeys(weaknesses))


def _check_budget(budget: PrivacyCost, row_count: int | None) -> Iterator[Weakness]:
    if budget.epsilon > LARGE_EPSILON:
        accuracy = format_percent(compute_max_attack_accuracy(budget))
        yield Weakness(
            "large ε",
            f"At {PrivacyCost(budget.epsilon)}, an attacker's guess about whether a person took part can improve "
            f"from 50% to {accuracy} accuracy. Typical budgets are 0.1 to {LARGE_EPSILON}.",
        )
    if budget.delta > LARGE_DELTA or budget.delta * (row_count or 0) > Decimal("0.1"):
        yield Weakness(
            "large δ",
            f"This δ would also permit a mechanism that publishes one record in {1 / budget.delta:,.0f}. Keep δ at "
            "most 1e-5, and below 0.1 divided by the number of people.",
        )


def _check_privacy_unit(config: StudyConfig) -> Iterator[Weakness]:
    if config.privacy_unit:
        return
    for column in config.source.columns:
        names = map(_split_identifier, (column.name, column.source))
        if column.kind == "date" or any(map(_REPEATED_UNIT_PATTERN.search, names)):
            yield Weakness(
                "people may repeat",
                f"The privacy unit is a row, but the column {column.name!r} suggests that a person can have several "
                'rows. If so, set unit = { column = "…", max_rows = … }.',
            )
            return


def _split_identifier(name: str) -> str:
    """Return the words of a snake_case or camelCase `name`, in lower case and separated by spaces."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


def _check_trust(trust: TrustConfiguration) -> Iterator[Weakness]:
    if trust.is_dry_run:
        yield Weakness(
            "rehearsal",
            "This is a dry run: one machine holds every site's rows. The results are differentially private, but "
            "nothing protects the rows from that machine's operator.",
        )
    if trust.is_simulated:
        yield Weakness(
            "simulated enclave",
            "No hardware protects the enclave. Its operator can read the totals that it unmasks.",
        )
    elif trust.platform:
        yield Weakness(
            "untried enclave",
            "veilsum verifies real attestation evidence, but has not itself been run inside an enclave. Test the "
            "deployment before you rely on it.",
        )
    if trust.shares_noise and not trust.colluders:
        yield Weakness(
            "no colluders",
            "With colluders = 0, any one site can subtract its own share from the sites' noise. Set colluders = 1.",
        )
    if trust.fallback_epsilon and trust.honest_site_count > 0:
        yield from _check_layered(trust, trust.fallback_epsilon)


def _check_layered(trust: TrustConfiguration, fallback_epsilon: Decimal) -> Iterator[Weakness]:
    # Both variances are relative to the central model.
    distributed_variance = trust.site_count // trust.group_count / trust.honest_site_count
    layered_variance = 1 + distributed_variance * float(trust.budget.epsilon / fallback_epsilon) ** 2
    if layered_variance > MAX_USEFUL_VARIANCE_RATIO * distributed_variance:
        yield Weakness(
            "pointless enclave",
            f"The sites' noise and the enclave's noise together have about {layered_variance:.2f} times the variance "
            f"of the central model. The distributed model has {distributed_variance:.2f} at the same ε, with no "
            "enclave. Use it unless more sites might collude than you declared.",
        )
    if fallback_epsilon > INEFFECTIVE_EPSILON:
        yield Weakness(
            "large fallback",
            f"If the enclave is compromised, {PrivacyCost(fallback_epsilon)} gives almost no protection.",
        )
