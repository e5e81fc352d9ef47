"""Create the backend of a study: one local table, a dry run of all sites in this process, or a remote coordinator."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from veilsum import attestation
from veilsum.accounting import PrivacyCost
from veilsum.analyses.neural.validation import validate_declared_labels
from veilsum.config.requests import Release
from veilsum.config.schema import DataSource, StudyConfig
from veilsum.config.sites import resolve_data_source
from veilsum.errors import DataError, InputError, suggest_name
from veilsum.ledger import Ledger
from veilsum.plan import Plan
from veilsum.protocol import readiness
from veilsum.protocol.coordinator import Backend, Coordinator
from veilsum.protocol.enclave import Enclave
from veilsum.protocol.executor import DatasetLoader, create_dataset_loader
from veilsum.protocol.resumption import ReleaseClaim
from veilsum.protocol.session import MultiSiteSession, Session, SingleTableSession, Stage, build_roster
from veilsum.protocol.site import Site
lazy from veilsum.transport.client import AnalystClient

type Handler = Callable[[bytes], bytes | None]
"""Returns a party's reply to a message, or None if the party does not reply."""

type Interceptor = Callable[[str, Handler], Handler]
"""Wraps the handler of the named party in a dry run, to observe or alter its messages."""


def create_backend(
    config: StudyConfig,
    data: object | None = None,
    key: Path | None = None,
    interceptor: Interceptor | None = None,
) -> Backend:
    """Return the backend that `config` calls for. `data` and `key` are as for `Study.load`."""
    if config.deployment is not None:
        if data is not None:
            raise InputError(
                "In a deployment the data stays at the sites. For a dry run, remove [coordinator] and [analysts]."
            )
        return AnalystClient(config, key)
    if key is not None:
        raise InputError("A key is for a deployment, and this study has no [coordinator]. Leave the key out.")
    if config.sites:
        factory = _DryRunSessionFactory(config, _split_data_by_site(config, data), interceptor)
        return Coordinator(config, factory, Ledger.from_config(config, sources=factory.file_sources))
    source, frame = _resolve_data(config.source, data)
    load_dataset = create_dataset_loader(source, frame, functools.partial(validate_declared_labels, config))
    open_session = functools.partial(SingleTableSession, load_dataset)
    return Coordinator(
        config, open_session, Ledger.from_config(config, sources=_list_sources_without_frame(source, frame))
    )


def open_site_ledger(config: StudyConfig, site_name: str) -> Ledger:
    """Return the ledger of the site `site_name`."""
    site_names = [site.name for site in config.sites]
    if site_name not in site_names:
        hint = suggest_name(site_name, site_names) or "It has one table."
        raise InputError(f"The study has no site {site_name!r:.60}. {hint}")
    ledger = Ledger.from_config(config, site_name)
    if config.deployment and not ledger.path.exists():
        raise InputError(
            f"There is no {ledger.path}. A site's ledger is on its own machine, beside its study file."
        )
    return ledger


class _DryRunSessionFactory:
    """Opens sessions over the real parties and messages, with temporary keys and function calls as the transport."""

    def __init__(
        self, config: StudyConfig, site_data: Sequence[object | None], interceptor: Interceptor | None
    ) -> None:
        keys = [Ed25519PrivateKey.generate() for _ in config.sites]
        self._roster = build_roster(config, [key.public_key().public_bytes_raw() for key in keys])
        self._loaders: dict[str, DatasetLoader] = {}
        handlers: dict[str, Handler] = {}
        sources, frames = zip(
            *(_resolve_data(site.source, data) for site, data in zip(config.sites, site_data, strict=True)),
            strict=True,
        )
        # The coordinator's ledger holds every charge, so it stands for all sites' data in the spending record.
        self.file_sources = [
            table
            for source, frame in zip(sources, frames, strict=True)
            for table in _list_sources_without_frame(source, frame)
        ]
        self._site_ledgers: list[Ledger] = []
        for site, key, source, frame in zip(config.sites, keys, sources, frames, strict=True):
            self._loaders[site.name] = readiness.create_site_loader(config, site, source, frame)
            ledger = Ledger.from_config(config, site.name)
            self._site_ledgers.append(ledger)
            handlers[site.name] = Site(
                config, self._roster, key, self._loaders[site.name], ledger
            ).handle_message
        self._validate_filters = functools.cache(
            lambda: readiness.validate_site_filters(config, sources, frames)
        )
        if all(
            frame is not None for frame in frames
        ):  # the loaders have copied the frames, which may change later
            self._validate_filters()
        if config.enclave:
            attester = attestation.Attester(config.enclave.policy, config.directory / "evidence")
            handlers["[enclave]"] = Enclave(config, self._roster, attester).handle_message
        self._handlers = [
            interceptor(name, handler) if interceptor else handler for name, handler in handlers.items()
        ]

    def __call__(self, config: StudyConfig, claim: ReleaseClaim, release: Release, plan: Plan) -> Session:
        for ledger in self._site_ledgers:
            ledger.check_budget(PrivacyCost())  # the user holds the ledgers, and should get their own errors
        for site_name, load_dataset in self._loaders.items():
            try:
                load_dataset()
            except DataError as error:
                # The user holds the files and needs the cause, but in the analyst's role must see no cell.
                raise DataError(f"Site {site_name!r} is not ready. {error.redacted_message}") from None
        try:
            self._validate_filters()
        except DataError as error:
            raise DataError(error.redacted_message) from None
        return MultiSiteSession(self._deliver_messages, self._roster, config, claim, release, plan)

    def _deliver_messages(
        self, messages: dict[int, bytes], stage: Stage, max_reply_bytes: int
    ) -> dict[int, bytes]:
        replies = {index: self._handlers[index](message) for index, message in messages.items()}
        return {index: reply for index, reply in replies.items() if reply is not None}


def _resolve_data(source: DataSource, data: object | None) -> tuple[DataSource, object | None]:
    """Return the source and the frame to load. `data` is a path, a URL, a frame or None."""
    if isinstance(data, str | os.PathLike):
        return resolve_data_source(source, os.fspath(data), Path.cwd()), None
    return source, data


def _list_sources_without_frame(source: DataSource, frame: object | None) -> list[DataSource]:
    """Return the sources that `frame` does not replace. A dict by table name may hold paths and URLs as well."""
    if frame is None:
        return [source]
    tables = {source.name: replace(source, related=())} | {
        related.name: related.source for related in source.related
    }
    if not isinstance(frame, Mapping) or not frame.keys() <= tables.keys():
        return []
    inputs = [_resolve_data(table, frame.get(name)) for name, table in tables.items()]
    return [table for table, table_frame in inputs if table_frame is None]


def _split_data_by_site(config: StudyConfig, data: object | None) -> list[object | None]:
    """Return each site's data, from a dict by site name or from one table that each site filters with `where`."""
    site_names = [site.name for site in config.sites]
    if isinstance(data, Mapping) and data and data.keys() <= set(site_names):
        return [data.get(name) for name in site_names]
    filters = {site.source.where for site in config.sites}
    has_distinct_filters = None not in filters and len(filters) == len(site_names)
    if data is None or has_distinct_filters:
        return [data] * len(site_names)
    raise InputError(
        f"This study has sites, so give data by site: data={{{site_names[0]!r}: frame, …}}. A single table is "
        "accepted only if each site selects its own rows with where."
    )
