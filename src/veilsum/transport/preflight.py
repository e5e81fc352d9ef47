"""Turns the sites' connection states and readiness reports into the findings of `veilsum preflight` and `status`."""

from collections.abc import Iterator, Mapping

from veilsum.accounting import PrivacyCost
from veilsum.config.schema import StudyConfig
from veilsum.ledger import Ledger
from veilsum.transport import api, control
from veilsum.transport.api import Finding

COORDINATOR = "[coordinator]"


def check_sites(
    config: StudyConfig,
    status: api.DeploymentStatus,
    reports: Mapping[str, control.SiteReadiness] | None,
    is_prepaid: bool,
) -> Iterator[Finding]:
    """Yield the findings for every site and the enclave. `reports` is None if a running release prevented asking."""
    site_names = [site.name for site in config.sites]
    absent_names = [
        name for name in site_names if not (status.sites[name].online if reports is None else name in reports)
    ]
    for name, site_status in status.sites.items():
        is_absent = name in absent_names if name in site_names else not site_status.online
        if is_absent:
            is_tolerated = (
                len(absent_names) <= config.trust.dropouts
                if name in site_names
                else not config.trust.uses_enclave
            )
            yield Finding(
                name, "connection", "warning" if is_tolerated else "error", _describe_absence(site_status)
            )
        elif site_status.duplicate:
            yield Finding(name, "connection", "warning", f"It was started twice. {site_status.duplicate}")
        else:
            yield Finding(name, "connection", "ok")
        if reports and name in reports:
            yield from _check_report(config, name, reports[name], status.spent, is_prepaid)


def check_budget(config: StudyConfig, party: str, spent: PrivacyCost, is_prepaid: bool) -> Finding:
    """Return the finding on the budget that is left in the ledger of `party`. See `has_prepaid_release`."""
    remaining = config.budget.get_spendable().subtract(spent)
    if remaining.epsilon or remaining.rho or is_prepaid:
        return Finding(party, "budget", "ok", str(remaining))
    return Finding(party, "budget", "error", "Its budget is spent. Releases already made can still be shown.")


def has_prepaid_release(ledger: Ledger) -> bool:
    """Return whether a release can run at no further cost: an interrupted one, or a share of a joint charge."""
    shared_names = (name for allocation in ledger.list_allocations() for name in allocation.shares)
    return bool(ledger.list_unfinished_entries()) or not all(map(ledger.get_answered_entry, shared_names))


def _describe_absence(status: api.SiteStatus) -> str:
    if status.online:
        return "It is connected but does not respond. It may be paused, or loading its data."
    if status.silent_seconds is None:
        return "It has not connected. Start it with the same version of veilsum, and check its log."
    return f"It has been offline for {status.silent_seconds:.0f} s. Start it, and check its log."


def _check_report(
    config: StudyConfig,
    name: str,
    report: control.SiteReadiness,
    coordinator_spent: PrivacyCost,
    is_prepaid: bool,
) -> Iterator[Finding]:
    version = api.get_package_version()
    if report.version == version:
        yield Finding(name, "version", "ok", report.version)
    else:
        detail = f"It runs veilsum {report.version}, and the coordinator {version}. Install one version."
        yield Finding(name, "version", "warning", detail)
    spent = report.spent if report.spent and api.are_valid_costs([report.spent]) else None
    for check in ("study file", "ledger", "data", "releases"):
        if check in report.problems:
            yield Finding(name, check, "error", report.problems[check][: control.MAX_REASON_LENGTH])
        elif check == "ledger" and spent and not spent.fits_within(coordinator_spent):
            detail = f"It has spent {spent}, but the coordinator's ledger shows {coordinator_spent}."
            yield Finding(name, check, "warning", f"{detail} Run `veilsum ledger recover`.")
        else:
            yield Finding(name, check, "ok")
    if spent:
        yield check_budget(config, name, spent, is_prepaid)
    yield Finding(name, "approval", "ok", report.approval)
