"""Decide whether two requests, or two copies of a study file, are the same. Neither depends on the data."""

import hashlib
import itertools
from collections.abc import Mapping
from typing import Any

import msgspec

from veilsum.accounting.budget import PrivacyCost, format_decimal
from veilsum.config.columns import select_required_declarations
from veilsum.config.requests import Release, Request, TrainingRequest
from veilsum.config.schema import SITE_COLUMN, ColumnDeclaration, PrivacyUnit, StudyConfig
from veilsum.config.validation import get_encoded_fields
from veilsum.sql import parser
from veilsum.sql.expressions import normalize_name

_TABLE_PREFIX = "[tables."  # starts the name under which a request records a table or its column
_SQL_KEYS = ("sql", "where")
_STAR_TOKEN_PAIRS = {(token, "*") for token in ("select", "distinct", ",", ".")}
# Request keys whose text never names a column. Text under any other key is assumed to.
_NON_COLUMN_KEYS = (
    "using",
    "interval",
    "find",
    "trust",
    "robust",
    "missing",
    "network",
    "module",
    "optimizer",
    "client",
    "input_shape",
    "target_shape",
)


class RequestRecord[R: Request = Request](msgspec.Struct, frozen=True):
    """A request as written, with the parts of the study file that determine its meaning.

    Ledgers store this and not a digest, so that a later version can still compare requests.
    """

    request: R = msgspec.field(name="question")
    columns: dict[str, ColumnDeclaration]
    privacy_unit: PrivacyUnit | None = msgspec.field(default=None, name="person")
    network: str | None = None  # the fingerprint of the factory that the request names

    @classmethod
    def from_request(cls, config: StudyConfig, request: Request) -> RequestRecord:
        declarations = _select_declarations(config.declarations, request)
        if config.tables:
            declarations = _select_table_declarations(config, request)
        fingerprint = get_network_fingerprint(config, request)
        return RequestRecord(request, declarations, config.privacy_unit, fingerprint)

    def find_difference(self, other: RequestRecord) -> str | None:
        """Return a noun phrase for the first difference from `other`, or None if the two are equivalent."""
        case_sensitive = _has_case_sensitive_column(self.columns)
        if keys := find_differing_keys(
            _normalize_request(self.request, case_sensitive),
            _normalize_request(other.request, case_sensitive),
        ):
            return "epsilon or delta" if keys[0] == "cost" else keys[0]
        if self.privacy_unit != other.privacy_unit:
            return "contribution bound on each person"
        if self.network != other.network:
            return "factory for its network"
        own_columns = _normalize_json(self.columns)
        if own_columns == _normalize_json(other.columns):
            return None
        # Version 0.1.0 also recorded any column whose name equals a field's default value, such as "float".
        other_columns = _normalize_json(other.columns)
        if not any(name.startswith(_TABLE_PREFIX) for name in other.columns):
            other_columns = _normalize_json(_select_declarations(other.columns, other.request))
        if SITE_COLUMN not in other_columns:  # it had no built-in columns, so there the word was an alias
            own_columns.pop(SITE_COLUMN, None)
        names = find_differing_keys(own_columns, other_columns)
        if _reads_all_columns(self.request):  # a column that is declared later is not part of the release
            names = [name for name in names if name in other_columns]
        return f"declaration of the column {names[0]!r}" if names else None


def get_network_fingerprint(config: StudyConfig, request: Request) -> str | None:
    """Return the fingerprint of the factory under [networks] that `request` names, if any."""
    factory = config.networks.get(request.get_network_name() or "")
    return factory.fingerprint if factory else None


def encode_release(release: Release) -> list[object]:
    """Return the parts of `release` that an analyst signs."""
    return [_encode_request(release.request), release.name, release.why, release.found_bounds, release.model]


def compute_config_digests(config: StudyConfig) -> dict[str, bytes]:
    """Return a digest of each part of `config` on which all parties must agree.

    Paths and read options are excluded, because each party has its own. So are [releases]: a site checks each request
    against its own declarations, and adding one must not invalidate the authorization of another.
    """
    trust = config.trust
    parts: dict[str, object] = {
        "name": config.name,
        "unit": config.privacy_unit,
        "[budget]": _format_cost(config.budget),
        "[trust]": [
            trust.model,
            trust.sites_per_person,
            trust.colluders,
            trust.dropouts,
            trust.fallback_epsilon,
        ],
        "[sites]": [(site.name, site.key and site.key.hex()) for site in config.sites],
        **{
            f"[columns] {name}": declaration
            for name, declaration in config.declarations.items()
            if name not in config.built_in_columns  # [sites] determines them
        },
        **{
            f"[tables.{name}]": [_describe_table(config, name), table.declarations]
            for name, table in config.tables.items()
        },
        "[enclave]": config.enclave and (config.enclave.policy.platform, config.enclave.key),
        **{f"[networks.{name}]": factory.fingerprint for name, factory in config.networks.items()},
    }
    if config.reserve:
        parts["[budget] reserve"] = format_decimal(config.reserve)
    if config.deployment:
        parts["[analysts]"] = config.deployment.analysts
        parts["interactive"] = config.deployment.interactive
    return {name: compute_digest(_normalize_json(part)) for name, part in parts.items()}


def compute_digest(value: object) -> bytes:
    """Return the SHA-256 hash of `value` as compact JSON with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).digest()


def find_differing_keys(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """Return the keys whose values differ between the mappings. A missing key equals None."""
    return [key for key in {**first, **second} if first.get(key) != second.get(key)]


def _encode_request(request: Request) -> dict[str, object]:
    """Return the tag and non-default fields of `request`, so that a new optional field changes no digest."""
    return {"analysis": request.get_tag(), **get_encoded_fields(request, omit_defaults=True)}


def _has_case_sensitive_column(declarations: Mapping[str, ColumnDeclaration]) -> bool:
    return any(declaration.case_sensitive for declaration in declarations.values())


def _normalize_request(request: Request, case_sensitive: bool = False) -> dict[str, object]:
    """Return `_encode_request(request)` with letter case, whitespace and SQL comments normalized away.

    If `case_sensitive` is true, text that may be a category keeps its letter case.
    """
    normalize = str.strip if case_sensitive else normalize_name
    normalized: dict[str, object] = {"analysis": request.get_tag()}
    for key, value in get_encoded_fields(request, omit_defaults=True).items():
        if isinstance(value, PrivacyCost):
            normalized[key] = _format_cost(value)
        elif isinstance(value, str) and key in _SQL_KEYS:
            normalized[key] = parser.normalize_sql_tokens(value, case_sensitive)
        elif isinstance(value, str):
            normalized[key] = [normalize(value)]
        elif isinstance(value, tuple):
            normalized[key] = [normalize(item) if isinstance(item, str) else item for item in value]
        else:
            normalized[key] = value
    return normalized


def _select_declarations(
    declarations: Mapping[str, ColumnDeclaration], request: Request
) -> dict[str, ColumnDeclaration]:
    """Return the entries of `declarations` that `request` may refer to."""
    return _remove_labels(select_required_declarations(declarations, _list_tokens(request, declarations)))


def _select_table_declarations(config: StudyConfig, request: Request) -> dict[str, ColumnDeclaration]:
    """Return the declarations that `request` may refer to, with an entry for each table that it may read."""
    tokens = _list_tokens(request, config.declarations)
    names_by_key = {normalize_name(name): name for name in config.tables}
    used_names = []
    for token in tokens:  # the list grows
        if name := names_by_key.pop(normalize_name(token), None):
            used_names.append(name)
            table = config.tables[name]
            tokens += [
                word for key in table.foreign_keys for word in (key.column, key.table, key.parent_column)
            ]
            if table.sql is not None:
                texts = [table.sql, *(declaration.sql or "" for declaration in table.declarations.values())]
                tokens += [word for text in texts for word in parser.normalize_sql_tokens(text)]
    selected = select_required_declarations(config.declarations, tokens)
    for name in used_names:
        selected[f"{_TABLE_PREFIX}{name}]"] = ColumnDeclaration(source=_describe_table(config, name))
        required = config.tables[name].declarations
        if not _reads_all_columns(request):
            required = select_required_declarations(required, tokens)
        selected |= {
            f"{_TABLE_PREFIX}{name}] {column}": declaration for column, declaration in required.items()
        }
    return _remove_labels(selected)


def _describe_table(config: StudyConfig, name: str) -> str:
    """Return text that changes with the meaning of the table `name`, apart from its columns."""
    table = config.tables[name]
    keys = [msgspec.structs.astuple(key) for key in table.foreign_keys]
    tokens = parser.normalize_sql_tokens(table.sql or "", case_sensitive=True)
    return compute_digest([keys, table.max_rows, tokens, table.public and table.public.sha256]).hex()


def _reads_all_columns(request: Request) -> bool:
    """Return whether `request` reads columns that it does not name: by omitting `columns`, `*` or NATURAL JOIN."""
    tokens = parser.normalize_sql_tokens(getattr(request, "sql", ""))
    has_star = any(pair in _STAR_TOKEN_PAIRS for pair in itertools.pairwise(tokens))
    return has_star or "natural" in tokens or getattr(request, "columns", ()) is None


def _list_tokens(request: Request, declarations: Mapping[str, ColumnDeclaration]) -> list[str]:
    """Return the words of `request` that may name a column or a table."""
    tokens = list(declarations) if _reads_all_columns(request) else []
    for key, value in _normalize_request(request).items():
        if key not in _NON_COLUMN_KEYS and isinstance(value, list):
            tokens += [token for token in value if isinstance(token, str)]
    if isinstance(request, TrainingRequest):  # A feature "a:b" is the interaction of two columns.
        tokens += [
            name
            for token in tokens
            if ":" in token and token not in map(normalize_name, declarations)
            for name in token.split(":")
        ]
    return tokens


def _remove_labels(declarations: Mapping[str, ColumnDeclaration]) -> dict[str, ColumnDeclaration]:
    """Return `declarations` without their display text, which affects no result."""
    return {
        name: msgspec.structs.replace(declaration, label=None, units=None, value_labels={})
        for name, declaration in declarations.items()
    }


def _format_cost(cost: PrivacyCost) -> str:
    return " ".join(format_decimal(amount) for amount in (cost.epsilon, cost.delta, cost.rho))


def _normalize_json(value: object) -> Any:
    """Return `value` after a round trip through JSON, with integral floats as integers."""
    return msgspec.json.Decoder(float_hook=_parse_json_number).decode(msgspec.json.encode(value))


def _parse_json_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
