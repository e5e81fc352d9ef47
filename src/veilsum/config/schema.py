"""`StudyConfig` and its parts: the validated, immutable form of a study file."""

import datetime
import os
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.config import requests
from veilsum.config.enclave import Policy
from veilsum.config.requests import Release, RequestTypes
from veilsum.sql.expressions import Bounds, Column, Expr, Scalar, ValueType, normalize_name

MAX_CONTRIBUTION_BOUND = 1_000_000
UNIT_ID_COLUMN = ""  # the name of the loaded column of privacy-unit ids; no declared column can have it
DEFAULT_TABLE = "data"  # the name of the table that the top-level data and [columns] describe
SITE_COLUMN = "site"  # the built-in column of a study with sites, unless the study declares one of this name

TrustModel = requests.TrustModel
DecimalMark = Literal[".", ","]

_MAX_MISSING_CODES = msgspec.Meta(max_length=1000)


class ColumnDeclaration(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of [columns], as written. Ledgers and model files store it in this form."""

    min: Any = None
    max: Any = None
    values: tuple[Any, ...] | None = None
    bins: tuple[Any, ...] | None = None
    type: ValueType | None = None
    source: str | None = None
    sql: str | None = None
    missing: Annotated[tuple[Any, ...], _MAX_MISSING_CODES] = ()
    recode: dict[str, Any] = {}
    format: str | tuple[str, ...] | None = None
    max_total: Any = None
    prefix: str | None = None
    suffix: str | None = None
    decimal: DecimalMark | None = None
    thousands: str | None = None
    case_sensitive: bool = False
    per_unit: bool = False
    nullable: bool = True
    label: str | None = None
    units: str | None = None
    value_labels: dict[str, str] = {}


class SourceColumn(msgspec.Struct, frozen=True):
    """The rules for loading one column of an owner's table."""

    name: str
    kind: ValueType
    source: str  # the header in the data
    missing: tuple[Scalar, ...] = ()  # codes for null, in addition to `ReadOptions.missing`
    recode: tuple[tuple[str, Scalar], ...] = ()  # pairs of a cell's text and its replacement of type `kind`
    formats: tuple[str, ...] = ()  # strptime formats for dates, or "excel"; empty means ISO 8601
    values: tuple[Scalar, ...] = ()  # the declared categories, if any
    is_unit_id: bool = False  # ids are text, never null, and are only compared with each other
    bounds: Bounds | None = None  # the declared range of a number
    dates: tuple[datetime.date, datetime.date] | None = None  # the declared range of a date
    prefix: str | None = None  # text before a number, such as "$"
    suffix: str | None = None  # text after a number, such as "%"
    decimal: DecimalMark | None = None  # overrides `ReadOptions.decimal`
    thousands: str | None = None  # overrides `ReadOptions.thousands`
    case_sensitive: bool = False
    per_unit: bool = False  # a value in one of a privacy unit's rows applies to all of them
    nullable: bool = True


class ReadOptions(msgspec.Struct, frozen=True):
    """The format of a data file. An unset option is inferred from the header line, never from the rows."""

    missing: Annotated[tuple[str | float, ...], _MAX_MISSING_CODES] = ()
    header: tuple[str, ...] | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: DecimalMark | None = None
    skip: int | None = None
    sheet: str | int | None = None
    quoting: bool | None = None  # None reads as True, but rejects a file whose rows are ambiguous
    thousands: str | None = None
    skip_footer: int = 0
    skip_after_header: Annotated[int, msgspec.Meta(ge=0)] = 0
    skip_rows: tuple[str, ...] = ()  # the labels of rows that are not records
    skip_if_blank: str | None = None  # a header whose cell is blank only in rows that are not records
    keep_rows: tuple[str, ...] = ()  # the labels of records that resemble other rows; "*" matches all
    row_names: bool = False  # whether each row starts with a cell that has no header
    trailing_delimiters: bool = False  # whether any row may end in extra empty cells
    fill_merged: bool | None = None  # None reads as True, but rejects a range that spans privacy units
    use_labels: tuple[str, ...] = ()  # the columns that are read as their value labels
    use_codes: tuple[str, ...] = ()  # the columns that are read as their stored codes

    @property
    def decimal_mark(self) -> str:
        return self.decimal or "."

    @property
    def skips_by_content(self) -> bool:
        """Whether a row anywhere in the file may be skipped."""
        return bool(self.skip_rows or self.skip_if_blank)


class ForeignKey(msgspec.Struct, frozen=True):
    """A `column` whose value is the `parent_column` of one row of the private `table`."""

    column: str
    table: str
    parent_column: str


class PublicTable(msgspec.Struct, frozen=True):
    """A file that describes nobody, of which every party has the same copy."""

    name: str
    path: Path
    sha256: str
    columns: tuple[SourceColumn, ...]  # those that the study declares; the others are inferred
    read: ReadOptions


class RelatedSource(msgspec.Struct, frozen=True):
    """One owner's copy of a private table other than the main one."""

    name: str
    source: DataSource
    foreign_keys: tuple[ForeignKey, ...]


class TableConfig(msgspec.Struct, frozen=True):
    """An entry of [tables] other than the main table. It is private unless it has `sql` or is `public`."""

    declarations: dict[str, ColumnDeclaration]
    columns: dict[str, Column]  # empty if it has `sql`
    foreign_keys: tuple[ForeignKey, ...] = ()
    max_rows: int | None = None  # replaces the privacy unit's
    sql: str | None = None
    public: PublicTable | None = None


class DataSource(msgspec.Struct, frozen=True):
    """One owner's table: its location, the columns to load, and the filter that selects the owner's rows."""

    path: Path | None  # None if the table is a data frame or is in a database
    columns: tuple[SourceColumn, ...]
    read: ReadOptions = ReadOptions()
    where: Expr | None = None
    url: str | None = None  # of a database
    keeps_blank_rows: bool = False  # for predictions, whose output rows correspond to the input rows
    site_name: str | None = None  # the value of the built-in SITE_COLUMN, which is not among `columns`
    name: str = DEFAULT_TABLE
    related: tuple[RelatedSource, ...] = ()  # each after the tables that it refers to
    public_tables: tuple[PublicTable, ...] = ()

    def list_private_sources(self) -> list[DataSource]:
        """Return this source and those of the other private tables."""
        return [self, *(related.source for related in self.related)]


class SiteConfig(msgspec.Struct, frozen=True):
    """An entry of [sites]."""

    name: str
    source: DataSource
    key: bytes | None = None  # the Ed25519 public key
    allow_empty: bool = False  # whether the site starts with no rows
    allow_undeclared: tuple[str, ...] = ()  # categorical columns in which it may have only undeclared values


class PrivacyUnit(msgspec.Struct, frozen=True):
    """A person-level privacy unit: all rows with one value of `column`. Ledgers store it."""

    column: str
    max_rows: int
    max_groups: int

    @property
    def id_expression(self) -> Expr:
        return Expr("column", "text", value=UNIT_ID_COLUMN)


class TrustConfig(msgspec.Struct, frozen=True):
    """The [trust] table."""

    model: TrustModel = "central"
    sites_per_person: int = 1
    colluders: int = 0
    dropouts: int = 0
    fallback_epsilon: Decimal | None = None  # the lifetime budget that holds if the enclave is compromised

    @property
    def uses_enclave(self) -> bool:
        """Whether an enclave unmasks the sums."""
        return self.model in ("enclave", "layered")


class EnclaveConfig(msgspec.Struct, frozen=True):
    """The [enclave] table."""

    policy: Policy  # may differ between sites, so that each can allow a new measurement independently
    key: bytes | None  # authenticates the enclave to the coordinator; privacy does not depend on it


class DeploymentConfig(msgspec.Struct, frozen=True):
    """The [coordinator] and [analysts] tables."""

    url: str
    certificate: str | None  # a pinned certificate in PEM
    ca: Path | None  # if this and `certificate` are None, the public certificate authorities apply
    timeout: float  # seconds that a site has for each reply
    analysts: dict[str, bytes]  # public keys by name
    interactive: bool  # whether analysts may request releases that the study does not declare


class NetworkFactory(msgspec.Struct, frozen=True):
    """An entry of [networks]: a function that builds a PyTorch module.

    This is the only code that a party runs for a release. Each party installs the file itself, and its own copy of
    the study file pins the file's hash.
    """

    path: Path
    function: str
    sha256: str  # of the file
    device: str = "cpu"  # each party's own choice

    @property
    def fingerprint(self) -> str:
        """An identifier that does not depend on `path`."""
        return f"{self.sha256}:{self.function}"


class EthicsConfig(msgspec.Struct, frozen=True):
    """The [ethics] table: text for the report and the manuscript. It affects no release."""

    title: str = ""
    purpose: str = ""
    investigators: tuple[str, ...] = ()
    protocol_number: str = ""
    legal_basis: str = ""


class MemoryLedgers(msgspec.Struct, frozen=True):
    """The serialized ledgers of a study that has no directory, by file name, and the process that may charge them."""

    databases: dict[str, bytes] = {}
    process_id: int = msgspec.field(default_factory=os.getpid)


class StudyConfig(msgspec.Struct, frozen=True):
    """A study's public configuration."""

    directory: Path  # of the study file and its ledgers
    name: str
    budget: PrivacyCost
    privacy_unit: PrivacyUnit | None  # None if each row is a unit
    declarations: dict[str, ColumnDeclaration]
    columns: dict[str, Column]
    source: DataSource  # the single table; with sites, only its columns and read options apply
    trust: TrustConfig
    sites: tuple[SiteConfig, ...]  # sorted by name; empty for a single table
    releases: dict[str, Release]
    deployment: DeploymentConfig | None  # None for a single table or a dry run
    networks: dict[str, NetworkFactory] = {}
    enclave: EnclaveConfig | None = None
    ethics: EthicsConfig = EthicsConfig()
    tables: dict[str, TableConfig] = {}  # except the main table, which `columns` and `source` describe
    request_types: RequestTypes = {}  # supplied by the analysis registry
    # If not None, the ledgers are not on disk but in this object, which all derived configs share.
    memory_ledgers: MemoryLedgers | None = None
    path: Path | None = None  # of the study file, if there is one
    previous_studies: tuple[str, ...] = ()  # other studies of the same data; each party lists its own
    reserve: Decimal = Decimal(0)  # the fraction of `budget` that releases with no stated cost leave unspent

    @property
    def simulated(self) -> bool:
        """Whether the study relies on an enclave that no hardware protects."""
        return self.trust.uses_enclave and self.enclave is not None and self.enclave.policy.simulated

    @property
    def built_in_columns(self) -> tuple[str, ...]:
        """The names in `columns` and `declarations` that the study file does not declare."""
        return (SITE_COLUMN,) if self.sites and self.sites[0].source.site_name else ()

    @property
    def unit(self) -> str:
        """The privacy unit, for display only."""
        return f"the rows of one {normalize_name(self.privacy_unit.column)}" if self.privacy_unit else "row"
