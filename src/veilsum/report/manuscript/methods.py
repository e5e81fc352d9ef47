"""The Methods section: what was estimated, and the guarantee under which it was released.

The guarantee comes from what the ledger recorded, and may claim no more than `veilsum.threats.model` does.
"""

import re
from collections.abc import Iterator, Sequence

import veilsum
from veilsum.accounting import PrivacyCost
from veilsum.report.content import COMBINATION_NOTE, ReportData, ReportEntry
from veilsum.report.descriptions import (
    describe_request,
    format_inline_phrase,
    get_analysis_title,
    join_phrases,
)
from veilsum.report.manuscript.exhibits import ManuscriptTable
from veilsum.results.table import ResultTable
from veilsum.threats.model import TrustConfiguration, get_recorded_configuration

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MECHANISM_NAMES = {"Gaussian": "discrete Gaussian noise", "Laplace": "discrete Laplace noise"}


def describe_statistical_analysis(data: ReportData, entries: Sequence[ReportEntry]) -> list[str]:
    """Return the paragraphs that describe the analyses of `entries`."""
    descriptions = (describe_request(entry.charge.request_record.request, data.labels) for entry in entries)
    analyses = "; ".join(
        f"({number}) {format_inline_phrase(text)}" for number, text in enumerate(descriptions, start=1)
    )
    sentences = [
        "Every reported value, including each count, contains random noise that was added to protect privacy.",
        "Unless a table says otherwise, confidence intervals and P values allow for both sampling error and this "
        "noise. P values are two-sided, and are not adjusted for multiple comparisons.",
    ]
    if data.combined_counts:
        sentences.append(COMBINATION_NOTE)
    sentences.append(f"The analyses used veilsum {veilsum.__version__}.")
    return [f"We report the following analyses: {analyses}.", " ".join(sentences)]


def describe_privacy(data: ReportData) -> list[str]:
    """Return the paragraphs that state the guarantee of everything in the ledger, and whom it holds against."""
    config = data.config
    spent = data.budget["spent"]
    unit = "one record" if config.privacy_unit is None else f"all records of one {config.privacy_unit.column}"
    if config.sites:
        site_limit = config.trust.sites_per_person
        unit += " at one site" if site_limit == 1 else f" at each of up to {site_limit} sites"
    mechanisms = [
        name
        for key, name in _MECHANISM_NAMES.items()
        if any(key in entry.charge.mechanism for entry in data.entries)
    ]
    sentences = [
        "All results were released under differential privacy.",
        f"The study's releases (Table S1) together satisfy differential privacy with {_format_guarantee(spent)}, with "
        f"respect to adding or removing {unit}.",
        "Each contribution was clipped to bounds that were declared in the study's configuration or estimated within "
        f"its budget, and the totals were perturbed{f' with {join_phrases(mechanisms)}' if mechanisms else ''}.",
    ]
    if any(entry.charge.allocation for entry in data.entries):
        sentences.append(
            "Prespecified analyses shared the budget by weight, and their privacy loss was composed jointly."
        )
    if (total := _format_guarantee(data.budget["total"])) != _format_guarantee(spent):
        sentences.append(f"The study's lifetime budget, which also limits any later release, is {total}.")
    if data.site_name:
        sentences.append(
            f"These values come from the ledger of the site {data.site_name}, and leave out any release in which it "
            "took no part."
        )
    sentences += filter(None, [data.history_note])
    configurations = dict.fromkeys(get_recorded_configuration(config, entry.charge) for entry in data.entries)
    trust_sentences = [sentence for trust in configurations for sentence in _describe_trust(trust)]
    if len({trust.model for trust in configurations}) > 1:
        trust_sentences.insert(0, "The releases used several trust models, which Table S1 lists.")
    return [" ".join(sentences), " ".join([*dict.fromkeys(trust_sentences), *data.unprotected_notes])]


def build_release_table(data: ReportData) -> ManuscriptTable:
    """Return the table of every charge in the ledger, whether or not the manuscript shows its result."""
    rows = [
        [
            entry.title + ("" if entry.result is not None else f" ({entry.status})"),
            get_analysis_title(entry.charge.request_record.request),
            entry.charge.why,
            entry.format_cost(),
            entry.charge.trust,
        ]
        for entry in data.entries
    ]
    notes = [f"The total charge is {data.budget['spent']}."]
    if any(entry.charge.allocation for entry in data.entries):
        notes.append("A percentage is a release's share, by weight, of a joint charge.")
    grid = ResultTable(["Release", "Analysis", "Purpose", "Privacy budget", "Trust model"], rows)
    return ManuscriptTable("Releases and their privacy budget", [grid], notes)


def _format_guarantee(cost: PrivacyCost) -> str:
    """Return text such as "ε = 1 and δ = 5 × 10⁻⁷"."""
    text = str(PrivacyCost(cost.epsilon, cost.delta)).replace(", δ", " and δ")
    text = re.sub(r"e(-\d+)", lambda match: f" × 10{match[1].translate(_SUPERSCRIPTS)}", text)
    return text.replace("= 1 × ", "= ")


def _describe_trust(trust: TrustConfiguration) -> Iterator[str]:
    if trust.model == "central":
        yield "The data holder computed the totals and added the noise. The guarantee holds against everyone else."
        return
    if trust.is_dry_run:
        yield (
            f"The {trust.site_count:,} sites were simulated on one machine that held all records. The guarantee holds "
            "against readers of the results, but not against the coordinator or whoever ran that machine."
        )
        return
    sites = f"Each of {trust.site_count:,} sites summed its own records"
    collusion = {0: "no site colludes", 1: "at most one site colludes"}.get(
        trust.colluders, f"at most {trust.colluders} sites collude"
    )
    if trust.model == "local":
        yield f"{sites} and added the full noise before sending its sums."
    elif trust.model == "distributed":
        yield (
            f"{sites} and added a share of the noise. Secure aggregation revealed only the noisy totals, so the "
            f"guarantee also holds against the coordinator, provided that {collusion} with it."
        )
    elif trust.is_simulated:
        yield f"{sites}, and a SIMULATED enclave, which no hardware protects, added the noise."
        yield "The coordinator and the enclave's operator were trusted."
    else:
        yield (
            f"{sites} and encrypted the sums to an attested enclave, which added the noise. The guarantee also holds "
            "against the coordinator, provided that the enclave's hardware and code are not compromised."
        )
    if trust.fallback_epsilon:
        yield f"If the enclave is compromised, ε = {trust.fallback_epsilon} holds instead, provided that {collusion}."
    yield "The guarantee does not hold against a participant's own site."
