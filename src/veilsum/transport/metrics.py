"""Prometheus metrics of a coordinator or a site.

Every value comes from the study file, the ledger's charges or the state of connections and queues. Durations, row
counts and a site's readiness depend on the rows, so they are omitted, and so are the process's CPU and memory.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from veilsum.accounting import PrivacyCost
from veilsum.config.schema import StudyConfig
from veilsum.errors import Error, InputError
from veilsum.results.base import cost_to_dict, summarize_budget
from veilsum.transport import api
from veilsum.transport.request_store import RequestStore

logger = logging.getLogger("veilsum")


class _FunctionCollector(Collector):
    def __init__(self, collect_metrics: Callable[[], Iterable[Metric]]) -> None:
        self._collect_metrics = collect_metrics

    def collect(self) -> Iterator[Metric]:
        yield _build_gauge("info", "The version of veilsum.", "version", {api.get_package_version(): 1})
        try:
            metrics = list(self._collect_metrics())
        except Error:
            metrics = []
        yield GaugeMetricFamily("veilsum_ledger_readable", "Whether the ledger can be read.", bool(metrics))
        yield from metrics


@contextlib.contextmanager
def serve_metrics(address: str | None, collect_metrics: Callable[[], Iterable[Metric]]) -> Iterator[None]:
    """Serve plain HTTP at `address`, which is PORT on loopback or HOST:PORT. Do nothing if it is None."""
    if address is None:
        yield
        return
    registry = CollectorRegistry()
    registry.register(_FunctionCollector(collect_metrics))
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"Metrics cannot be served on {address!r:.80}: {error}. Use --metrics [HOST:]PORT."
        ) from None
    logger.info("Serving metrics on port %d.", server.server_port)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def collect_coordinator_metrics(
    config: StudyConfig, status: api.DeploymentStatus, outcome_counts: Mapping[str, int]
) -> Iterator[Metric]:
    """Yield the metrics of a coordinator."""
    yield from _collect_budget_metrics(config, status.spent)
    sites = status.sites
    yield _build_gauge(
        "site_online",
        "Whether the site is connected.",
        "site",
        {name: site.online for name, site in sites.items()},
    )
    yield _build_gauge(
        "site_duplicated",
        "Whether a second process recently connected with the site's key.",
        "site",
        {name: bool(site.duplicate) for name, site in sites.items()},
    )
    states = dict.fromkeys(("active", "awaiting_approval", "interrupted"), 0)
    for release in status.pending_releases:
        if release.progress.awaiting_approval:
            states["awaiting_approval"] += 1
        else:
            states["interrupted" if release.progress.interruption else "active"] += 1
    yield _build_gauge("releases_pending", "Releases under way.", "state", states)
    counts = {
        outcome: outcome_counts.get(outcome, 0) for outcome in ("released", "replayed", "declined", "failed")
    }
    yield _build_counter("releases", "Releases that ended since the start.", counts)


def collect_site_metrics(config: StudyConfig, store: RequestStore) -> Iterator[Metric]:
    """Yield the metrics of a site."""
    yield from _collect_budget_metrics(config, store.ledger.get_spent())
    health = store.get_health()
    is_connected = health is not None and health.is_connected
    yield GaugeMetricFamily(
        "veilsum_connected", "Whether the site is connected to the coordinator.", is_connected
    )
    pending_count = sum(request.state == "pending" for request in store.list_requests())
    yield GaugeMetricFamily("veilsum_requests_pending", "Requests that await the owner.", pending_count)
    yield _build_counter("request_events", "Events in the audit log.", store.count_events())


def _collect_budget_metrics(config: StudyConfig, spent: PrivacyCost) -> Iterator[Metric]:
    for name, cost in summarize_budget(config.budget, spent).items():
        amounts = cost_to_dict(cost, include_rho=bool(config.budget.rho))
        yield _build_gauge(f"budget_{name}", f"The {name} privacy budget.", "parameter", amounts)


def _build_gauge(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"veilsum_{name}", description, labels=[label])
    for label_value, value in values.items():
        gauge.add_metric([label_value], value)
    return gauge


def _build_counter(name: str, description: str, counts: Mapping[str, int]) -> Metric:
    counter = CounterMetricFamily(f"veilsum_{name}", description, labels=["outcome"])
    for outcome, count in counts.items():
        counter.add_metric([outcome], count)
    return counter
