"""Parse the tables that describe a study's parties: [sites], [trust], [enclave], [coordinator] and [analysts]."""

import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.config import site_column
from veilsum.config.columns import (
    NOTATION_KEYS,
    build_unit_id_column,
    check_column_separators,
    check_thousands_separator,
    infer_filter_declarations,
    resolve_columns,
)
from veilsum.config.enclave import parse_policy
from veilsum.config.schema import (
    ColumnDeclaration,
    DataSource,
    DeploymentConfig,
    EnclaveConfig,
    PrivacyUnit,
    ReadOptions,
    SiteConfig,
    TrustConfig,
    TrustModel,
)
from veilsum.config.validation import check_name, convert_table, error_context, get_encoded_fields
from veilsum.errors import StudyError, suggest_name
from veilsum.sql import parser
from veilsum.sql.expressions import Expr, normalize_name

MAX_SITES = 100_000
KEY_PREFIX = "ed25519:"
MULTI_SITE_TRUST_MODELS: tuple[TrustModel, ...] = (
    "distributed",
    "local",
    "enclave",
    "layered",
)  # default first

TomlTable = dict[str, Any]

_SiteCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_SITES)]


class _SiteTable(msgspec.Struct):
    data: str | None = None
    key: str | None = None
    where: str | None = None
    read: TomlTable = {}
    columns: TomlTable = {}
    allow_empty: bool = False
    allow_undeclared: tuple[str, ...] = ()


class _TrustTable(msgspec.Struct):
    model: str | None = None
    sites_per_person: _SiteCount | None = None
    colluders: _SiteCount = 1
    dropouts: _SiteCount = 0
    fallback_epsilon: float | None = None


class _AnalystTable(msgspec.Struct):
    key: str


class _CoordinatorTable(msgspec.Struct):
    url: str
    certificate: str | None = None
    ca: str | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0.1, le=86_400)] = 60


def parse_sites(
    tables: TomlTable,
    default_source: DataSource,
    declarations: dict[str, ColumnDeclaration],
    privacy_unit: PrivacyUnit | None,
    directory: Path,
    has_site_column: bool,
) -> tuple[SiteConfig, ...]:
    """Parse [sites], sorted by name. Each site inherits the columns and read options of `default_source`."""
    if len(tables) == 1 or len(tables) > MAX_SITES:
        raise StudyError(f"[sites] must list from 2 to {MAX_SITES:,} sites. For one table, use data instead.")
    sites = []
    names_by_key: dict[str, str] = {}
    owners_by_table: dict[object, dict[Expr | None, str]] = {}
    for name in sorted(tables):
        with error_context(f"[sites.{name}]"):
            site = _parse_site(
                name, tables[name], default_source, declarations, privacy_unit, directory, has_site_column
            )
            first_name = names_by_key.setdefault(name.casefold(), name)
            if first_name != name:
                raise StudyError(f"Its name differs from {first_name!r} only in case. Rename one.")
            source = site.source
            location = source.path.resolve() if source.path else source.url or name
            owners_by_filter = owners_by_table.setdefault((location, source.read.sheet), {})
            _check_no_shared_rows(source.where, owners_by_filter)
            owners_by_filter[source.where] = name
        sites.append(site)
    return tuple(sites)


def resolve_data_source(source: DataSource, data: str | None, directory: Path) -> DataSource:
    """Return `source` located at `data`, which is a database URL or a path relative to `directory`."""
    if data is None:
        return source
    if "\0" in data:
        raise StudyError("data holds a NUL character. Remove it.")
    if not re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", data):
        return replace(source, path=directory / data, url=None)
    if re.search(r"://([^/]*:[^/]*|[^?]*:[^?]*)@|password=", urllib.parse.unquote(data), re.IGNORECASE):
        raise StudyError("data holds a password, but a study file is public. Put it in PGPASSWORD instead.")
    return replace(source, path=None, url=data)


def parse_read_options(table: TomlTable, defaults: ReadOptions) -> ReadOptions:
    """Parse a [read] table. Keys that it omits keep their values in `defaults`."""
    with error_context("[read]"):
        options = convert_table(get_encoded_fields(defaults) | table, ReadOptions)
        try:
            "".encode(options.encoding)
        except LookupError, ValueError:
            raise StudyError(
                f"There is no encoding {options.encoding!r:.40}. Try utf-8, utf-16 or gb18030."
            ) from None
        if options.skip is not None and options.skip < 0:
            raise StudyError("skip counts lines, so it cannot be negative.")
        if options.skip_footer < 0:
            raise StudyError("skip_footer counts lines, so it cannot be negative.")
        check_thousands_separator(options.thousands, options.decimal_mark)
    return options


def parse_public_key(text: str) -> bytes:
    """Parse an Ed25519 public key. The error never quotes `text`, which may be a private key pasted by mistake."""
    if not re.fullmatch(KEY_PREFIX + "[0-9a-fA-F]{64}", text.strip()):
        raise StudyError(f'key must be the public "{KEY_PREFIX}…" line that `veilsum keygen` prints.')
    return bytes.fromhex(text.strip().removeprefix(KEY_PREFIX))


def parse_trust(
    table: TomlTable, site_count: int, budget: PrivacyCost, enclave: EnclaveConfig | None
) -> TrustConfig:
    """Parse [trust] for a study with `site_count` sites, which is 0 for a single table."""
    trust = convert_table(table, _TrustTable)
    model = resolve_trust_model(trust.model, site_count)
    if not site_count:
        if trust.sites_per_person not in (None, 1) or trust.fallback_epsilon is not None or enclave:
            raise StudyError(
                "sites_per_person, fallback_epsilon and [enclave] need [sites]. This study has one table."
            )
        return TrustConfig()
    if trust.sites_per_person is None or not 1 <= trust.sites_per_person <= site_count:
        raise StudyError(
            f"State sites_per_person, from 1 to {site_count}: the number of sites at which one person can appear."
        )
    fallback_epsilon = None
    if trust.fallback_epsilon is not None:
        with error_context("fallback_epsilon"):
            fallback_epsilon = PrivacyCost.from_amounts(trust.fallback_epsilon).epsilon
        if enclave is None or fallback_epsilon <= budget.get_spendable().with_implied_epsilon(budget).epsilon:
            raise StudyError(
                "fallback_epsilon is the budget that holds if the enclave is compromised, so it needs [enclave] and "
                'must exceed the budget\'s ε. To use no enclave, set model = "distributed" and remove it.'
            )
    return validate_trust(
        TrustConfig(model, trust.sites_per_person, trust.colluders, trust.dropouts, fallback_epsilon), enclave
    )


def resolve_trust_model(model: str | None, site_count: int) -> TrustModel:
    """Return `model` if it is valid for `site_count` sites, or the default trust model if it is None."""
    valid_models: tuple[TrustModel, ...] = MULTI_SITE_TRUST_MODELS if site_count else ("central",)
    for valid_model in valid_models:
        if model in (None, valid_model):
            return valid_model
    scope = "several sites" if site_count else "one table, with no [sites]"
    raise StudyError(
        f"model = {model!r:.40} does not fit a study of {scope}. {suggest_name(str(model), valid_models)}"
    )


def validate_trust(trust: TrustConfig, enclave: EnclaveConfig | None) -> TrustConfig:
    """Return `trust` if its model is consistent with `enclave` and with its `fallback_epsilon`."""
    if trust.uses_enclave and enclave is None:
        raise StudyError(
            f"The trust model {trust.model} needs an [enclave] table with its platform and measurements. "
            'To try it without hardware, write platform = "simulated" there.'
        )
    if trust.model == "layered" and trust.fallback_epsilon is None:
        raise StudyError(
            "The trust model layered needs fallback_epsilon under [trust], larger than the budget's ε."
        )
    if trust.model == "enclave" and trust.fallback_epsilon is not None:
        raise StudyError(
            "Under enclave, sites add no noise, so fallback_epsilon would not hold. Use layered."
        )
    return trust


def parse_enclave(table: TomlTable, deployed: bool) -> EnclaveConfig:
    """Parse [enclave] into its attestation policy and its login key."""
    policy = parse_policy({name: value for name, value in table.items() if name != "key"}, deployed)
    public_key = parse_public_key(str(table["key"])) if "key" in table else None
    return EnclaveConfig(policy, public_key)


def parse_deployment(
    coordinator_table: TomlTable,
    analyst_tables: TomlTable,
    interactive: bool,
    sites: tuple[SiteConfig, ...],
    enclave: EnclaveConfig | None,
    directory: Path,
) -> DeploymentConfig:
    """Parse [coordinator] and [analysts], and check that every party has its own key."""
    with error_context("[coordinator]"):
        coordinator = convert_table(coordinator_table, _CoordinatorTable)
        url = _parse_url(coordinator.url)
        if coordinator.certificate is not None and coordinator.ca is not None:
            raise StudyError("Give either certificate, to pin one, or ca, but not both.")
    analyst_keys = {}
    for name, table in analyst_tables.items():
        with error_context(f"[analysts] {name}"):
            check_name(name)
            analyst_keys[name] = parse_public_key(convert_table(table, _AnalystTable).key)
    _check_keys(sites, analyst_keys, enclave)
    ca_path = None if coordinator.ca is None else directory / coordinator.ca
    return DeploymentConfig(
        url, coordinator.certificate, ca_path, coordinator.timeout, analyst_keys, interactive
    )


def _parse_site(
    name: str,
    table: object,
    default_source: DataSource,
    declarations: dict[str, ColumnDeclaration],
    privacy_unit: PrivacyUnit | None,
    directory: Path,
    has_site_column: bool,
) -> SiteConfig:
    site = convert_table(table, _SiteTable)
    check_name(name)
    if has_site_column:
        declarations = site_column.redeclare_for_filter(declarations, site.where, site.columns)
    read_options = parse_read_options(site.read, default_source.read)
    source = resolve_data_source(DataSource(None, default_source.columns, read_options), site.data, directory)
    if site.where is not None or site.columns:
        unit_name = privacy_unit.column if privacy_unit else None
        site_declarations = override_notation(declarations, site.columns, unit_name)
        unit_ids = (
            (build_unit_id_column(unit_name, *resolve_columns(site_declarations)),) if unit_name else ()
        )
        # An undeclared id column is in `site_declarations` only to carry its overrides.
        site_declarations = {name: site_declarations[name] for name in declarations}
        if site.where is not None:
            site_declarations |= infer_filter_declarations(site.where, declarations)
        columns, source_columns = resolve_columns(site_declarations)
        row_filter = None if site.where is None else parser.parse_condition(site.where, columns)
        source = replace(source, columns=source_columns + unit_ids, where=row_filter)
    if has_site_column:
        source = site_column.assign_site_name(source, name, site.where)
    check_column_separators(source.columns, read_options)
    public_key = None if site.key is None else parse_public_key(site.key)
    allow_undeclared = tuple(_find_declared_name(text, declarations) for text in site.allow_undeclared)
    return SiteConfig(name, source, public_key, site.allow_empty, allow_undeclared)


def _find_declared_name(text: str, declarations: Mapping[str, ColumnDeclaration]) -> str:
    for name in declarations:
        if normalize_name(name) == normalize_name(text):
            return name
    raise StudyError(
        f"allow_undeclared lists {text!r:.60}, which is not in [columns]. {suggest_name(text, declarations)}"
    )


def override_notation(
    declarations: Mapping[str, ColumnDeclaration], tables: TomlTable, unit_name: str | None
) -> dict[str, ColumnDeclaration]:
    """Return `declarations` with the keys in a site's `tables`, which may also describe the id column `unit_name`."""
    overridden = dict(declarations)
    names_by_key = {normalize_name(name): name for name in (unit_name, *declarations) if name}
    for written_name, table in tables.items():
        with error_context(f"columns.{written_name}"):
            name = names_by_key.get(normalize_name(written_name))
            if name is None:
                hint = suggest_name(written_name, names_by_key.values())
                raise StudyError(f"[columns] does not declare it. {hint}")
            override = convert_table(table, ColumnDeclaration)
            if shared_keys := [key for key in table if key not in NOTATION_KEYS]:
                raise StudyError(
                    f"{shared_keys[0]} must be the same at every site, so declare it under [columns]. "
                    f"A site may set {', '.join(NOTATION_KEYS)}."
                )
            declaration = overridden.get(name, ColumnDeclaration(type="text"))
            overridden[name] = replace(declaration, **{key: getattr(override, key) for key in table})
    return overridden


def _check_no_shared_rows(row_filter: Expr | None, owners_by_filter: Mapping[Expr | None, str]) -> None:
    """Reject a site that shares a table with an earlier site, unless both have filters and these differ."""
    if row_filter is None:
        other_site = next(iter(owners_by_filter.values()), None)
    else:
        other_site = owners_by_filter.get(row_filter, owners_by_filter.get(None))
    if other_site:
        raise StudyError(
            f"It shares rows with {other_site!r}, so people would count twice. Give each its own where."
        )


def _check_keys(
    sites: tuple[SiteConfig, ...], analyst_keys: dict[str, bytes], enclave: EnclaveConfig | None
) -> None:
    if not sites or not analyst_keys:
        raise StudyError("A study with a [coordinator] needs [sites] and [analysts], each with a key.")
    keys_by_party = {f"site {site.name!r}": site.key for site in sites}
    keys_by_party |= {f"analyst {name!r}": key for name, key in analyst_keys.items()}
    if enclave:
        keys_by_party["enclave"] = enclave.key
    parties_by_key: dict[bytes, str] = {}
    for party, key in keys_by_party.items():
        if key is None:
            raise StudyError(f"The {party} has no key. Its owner generates one with `veilsum keygen`.")
        if key in parties_by_key:
            raise StudyError(f"The {party} has the same key as the {parties_by_key[key]}. Give each its own.")
        parties_by_key[key] = party


def _parse_url(text: str) -> str:
    try:
        url = urllib.parse.urlsplit(text)
        has_valid_host = (
            url.hostname and url.port != 0 and re.fullmatch(r"[\w.:\[\]-]+", url.netloc, re.ASCII)
        )
        if (
            has_valid_host
            and url.scheme == "https"
            and not (url.path.strip("/") or url.query or url.fragment)
        ):
            return f"https://{url.netloc.lower()}"
    except ValueError:
        pass
    raise StudyError('url must be like "https://host:8443", with no path. There is no plain-HTTP mode.')
