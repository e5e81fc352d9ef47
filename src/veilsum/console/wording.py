"""Plain-language descriptions of requests and costs, for an owner who is not a statistician."""

import datetime
from collections.abc import Mapping
from typing import Any

from veilsum.accounting import PrivacyCost
from veilsum.config.schema import StudyConfig
from veilsum.transport.request_summary import RequestSummary

_SMALLEST_SHOWN_FRACTION = 0.001

# By request tag. An analysis that is not listed is shown by its tag.
_ANALYSIS_DESCRIPTIONS = {
    "sql": "Summary statistics, such as counts and averages",
    "find": "The typical range of a column, or of the number of rows for one person",
    "table1": "A table of baseline characteristics (Table 1)",
    "chi_square": "A test of association between two columns (chi-square)",
    "t_test": "A comparison of the averages of two groups (t-test)",
    "mann_whitney": "A comparison of the ranks of two groups (Mann-Whitney test)",
    "proportion_test": "A comparison of the proportions in two groups",
    "treatment_effect": "The effect of a treatment on an outcome",
    "survival": "Survival curves",
    "logistic": "A model that predicts a category (logistic regression)",
    "linear": "A model that predicts a number (linear regression)",
    "poisson": "A model that predicts a rate (Poisson regression)",
    "ordinal": "A model that predicts an ordered category (ordinal regression)",
    "cox": "A model of the time until an event (Cox regression)",
    "evaluation": "The accuracy of a model on this data",
    "torch": "A neural network, trained on this data",
    "fedavg": "A neural network, trained on this data",
    "synthesis": "Synthetic data that resembles this data",
}

# By trust model.
_PROTECTION_DESCRIPTIONS = {
    "distributed": "with random noise added, and masked so that only the total over the sites can be read",
    "local": "with all of the random noise added here",
    "enclave": "exact, but encrypted to an enclave, which totals the sites and adds the random noise",
    "layered": "with some random noise added, and encrypted to an enclave, which totals the sites and adds more",
}


def describe_analysis(question: Mapping[str, Any]) -> str:
    tag = str(question.get("analysis", ""))
    return _ANALYSIS_DESCRIPTIONS.get(tag, f"An analysis of the kind “{tag}”")


def describe_outgoing_data(summary: RequestSummary) -> str:
    """Describe what the site sends if the request runs."""
    amount = "one sum" if summary.value_count == 1 else f"{summary.value_count:,} sums"
    if summary.step_count > 1:
        amount = f"up to {amount} in {summary.step_count:,} rounds"
    protection = _PROTECTION_DESCRIPTIONS.get(summary.trust, f"under the trust model “{summary.trust}”")
    return f"No rows. It sends {amount}, {protection}."


def describe_column(config: StudyConfig, name: str) -> str:
    """Return the column's label and name, or its name and formula if it is derived."""
    declaration = config.declarations.get(name)
    if declaration and declaration.label:
        return f"{declaration.label} ({name})"
    if declaration and declaration.sql:
        return f"{name} (from {declaration.sql})"
    return name


def compute_fraction(cost: PrivacyCost, budget: PrivacyCost) -> float:
    """Return `cost` as a fraction of the ρ of `budget`, or else of its ε, at most 1."""
    return min(float(cost.rho / budget.rho if budget.rho else cost.epsilon / budget.epsilon), 1)


def describe_delta_share(cost: PrivacyCost, budget: PrivacyCost) -> str:
    """Return a sentence if `cost` takes a larger fraction of the spendable δ than `compute_fraction` shows."""
    spendable_delta = budget.get_spendable().delta
    fraction = min(float(cost.delta / spendable_delta), 1) if spendable_delta else 0
    if round(fraction, 3) <= round(compute_fraction(cost, budget), 3):
        return ""
    return f"It also takes {format_fraction(fraction)} of the budget's δ, without which some analyses cannot run."


def format_fraction(fraction: float) -> str:
    """Return `fraction` as a percentage. Only exactly none or all is shown as 0% or 100%."""
    if 0 < fraction < _SMALLEST_SHOWN_FRACTION:
        return "under 0.1%"
    if 1 - _SMALLEST_SHOWN_FRACTION < fraction < 1:
        return "over 99.9%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_time(time: datetime.datetime) -> str:
    """Return `time` in this machine's time zone."""
    local_time = time.astimezone()
    return f"{local_time.day} {local_time:%b %Y, %H:%M %Z}"
