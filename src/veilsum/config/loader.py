"""Read and validate a study file, and build its `StudyConfig`."""

import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.config import site_column, sites
from veilsum.config.columns import build_unit_id_column, check_column_separators, resolve_columns
from veilsum.config.requests import Release, RequestTypes, parse_release
from veilsum.config.schema import (
    MAX_CONTRIBUTION_BOUND,
    ColumnDeclaration,
    DataSource,
    DeploymentConfig,
    EnclaveConfig,
    EthicsConfig,
    MemoryLedgers,
    NetworkFactory,
    PrivacyUnit,
    ReadOptions,
    SiteConfig,
    StudyConfig,
)
from veilsum.config.sites import TomlTable
from veilsum.config.tables import TableLayout
from veilsum.config.validation import (
    check_name,
    convert_table,
    error_context,
    is_windows_device_name,
    read_toml,
)
from veilsum.errors import StudyError

MAX_STUDY_FILE_BYTES = 32 * 2**20

_ContributionBound = Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTRIBUTION_BOUND)]


class _StudyFile(msgspec.Struct):
    name: str
    unit: Literal["row"] | TomlTable
    budget: TomlTable
    columns: TomlTable | None = None
    data: str | None = None
    read: TomlTable = {}
    tables: TomlTable = {}
    trust: TomlTable = {}
    sites: TomlTable = {}
    releases: TomlTable = {}
    networks: TomlTable = {}
    enclave: TomlTable | None = None
    coordinator: TomlTable | None = None
    analysts: TomlTable = {}
    ethics: TomlTable = {}
    interactive: bool | None = None
    previous_studies: Annotated[tuple[str, ...], msgspec.Meta(max_length=1000)] = ()


class _UnitTable(msgspec.Struct):
    column: str
    max_rows: _ContributionBound
    max_groups: _ContributionBound | None = None
    table: str | None = None


class _BudgetTable(msgspec.Struct):
    epsilon: float | None = None
    delta: float = 0
    rho: float | None = None
    reserve: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0


class _NetworkTable(msgspec.Struct):
    factory: str
    sha256: str
    device: Annotated[str, msgspec.Meta(pattern=r"^(cpu|cuda(:[0-9]{1,3})?)\Z")] = "cpu"


def read_study_file(path: Path) -> TomlTable:
    """Return the tables of the study file at `path`, without validating them."""
    return read_toml(path, "study", MAX_STUDY_FILE_BYTES)


def load_config(path: Path, request_types: RequestTypes) -> StudyConfig:
    """Read and validate the study file at `path`. Errors begin with the file's name."""
    with error_context(path.name):
        config = build_config(read_study_file(path), path.resolve().parent, request_types)
    return msgspec.structs.replace(config, path=path.resolve())


def build_config(
    table: Mapping[str, Any], directory: Path | None, request_types: RequestTypes
) -> StudyConfig:
    """Validate the content of a study file.

    Args:
        table: The keys of a study file.
        directory: The base of relative paths, and the location of the ledgers. If it is None, paths are relative
            to the working directory and the ledgers are in memory.
        request_types: The request types that [releases] may use, by tag.
    """
    study_file = convert_table(dict(table), _StudyFile)
    base_directory = directory.resolve() if directory else Path.cwd()
    _check_study_name(study_file.name)
    with error_context("previous_studies"):
        for previous_name in study_file.previous_studies:
            check_name(previous_name)
    budget, reserve = _parse_budget(study_file.budget)

    has_main_table = study_file.columns is not None or study_file.data is not None or not study_file.tables
    main_table = {"data": study_file.data, "columns": study_file.columns or {}} if has_main_table else None
    layout = TableLayout(study_file.tables, main_table, study_file.unit, base_directory)
    declarations = dict(layout.declarations)
    # Arrays, such as images, have no columns.
    is_array_study = (
        study_file.columns is None
        and not study_file.tables
        and (study_file.data is None or re.search(r"(\.npz|\.py:\w+)\Z", study_file.data))
    )
    if study_file.data is not None and study_file.sites:
        raise StudyError("Give either data, for one table, or [sites], but not both.")
    privacy_unit = _parse_privacy_unit(study_file.unit, declarations)
    built_in_declarations = site_column.declare_site_column(study_file.sites, declarations, privacy_unit)
    declarations |= built_in_declarations
    columns, source_columns = ({}, ()) if is_array_study else resolve_columns(declarations)
    if privacy_unit:
        source_columns += (build_unit_id_column(privacy_unit.column, columns, source_columns),)

    read_options = sites.parse_read_options(study_file.read | layout.read, ReadOptions())
    if not study_file.sites:
        check_column_separators(source_columns, read_options)
    source = sites.resolve_data_source(
        DataSource(None, source_columns, read_options),
        None if study_file.sites else layout.data,
        base_directory,
    )
    site_configs = _parse_sites(study_file, layout, source, declarations, privacy_unit, base_directory)
    source = layout.attach_sources(source, study_file.read)
    enclave = None
    if study_file.enclave is not None:
        with error_context("[enclave]"):
            enclave = sites.parse_enclave(study_file.enclave, study_file.coordinator is not None)
    with error_context("[trust]"):
        trust = sites.parse_trust(study_file.trust, len(site_configs), budget, enclave)
    with error_context("[ethics]"):
        ethics = convert_table(study_file.ethics, EthicsConfig)

    return StudyConfig(
        directory=base_directory,
        name=study_file.name,
        budget=budget,
        privacy_unit=privacy_unit,
        declarations=declarations,
        columns=columns,
        source=source,
        trust=trust,
        sites=site_configs,
        releases={
            name: _parse_declared_release(name, release_table, request_types)
            for name, release_table in study_file.releases.items()
        },
        deployment=_parse_optional_deployment(study_file, site_configs, enclave, base_directory),
        networks={
            name: _parse_network_factory(name, network_table, base_directory)
            for name, network_table in study_file.networks.items()
        },
        enclave=enclave,
        ethics=ethics,
        tables=layout.tables,
        request_types=request_types,
        memory_ledgers=None if directory else MemoryLedgers(),
        previous_studies=study_file.previous_studies,
        reserve=reserve,
    )


def _parse_sites(
    study_file: _StudyFile,
    layout: TableLayout,
    source: DataSource,
    declarations: dict[str, ColumnDeclaration],
    privacy_unit: PrivacyUnit | None,
    directory: Path,
) -> tuple[SiteConfig, ...]:
    main_tables = {}
    for name, table in study_file.sites.items():
        with error_context(f"[sites.{name}]"):
            main_tables[name] = layout.select_main_table(table)
    has_site_column = declarations.keys() != layout.declarations.keys()
    site_configs = []
    for site in sites.parse_sites(
        main_tables, source, declarations, privacy_unit, directory, has_site_column
    ):
        with error_context(f"[sites.{site.name}]"):
            site_source = layout.attach_sources(site.source, study_file.read, study_file.sites[site.name])
        related_names = layout.find_related_columns(study_file.sites[site.name].get("allow_undeclared", ()))
        allow_undeclared = tuple(dict.fromkeys([*site.allow_undeclared, *related_names]))
        site_configs.append(
            msgspec.structs.replace(site, source=site_source, allow_undeclared=allow_undeclared)
        )
    return tuple(site_configs)


def _check_study_name(name: str) -> None:
    with error_context("name"):
        check_name(name)
        if is_windows_device_name(name):
            raise StudyError(
                f"Windows reserves {name!r} for a device, so it cannot name a ledger. Choose another name."
            )


def _parse_budget(table: TomlTable) -> tuple[PrivacyCost, Decimal]:
    """Return the budget, and the fraction of it that is reserved."""
    with error_context("[budget]"):
        amounts = convert_table(table, _BudgetTable)
        budget = PrivacyCost.from_amounts(amounts.epsilon, amounts.delta, amounts.rho)
        if budget.rho and not budget.delta:
            raise StudyError("A budget in rho needs a delta too, which is used to convert rho to epsilon.")
    return budget, Decimal(str(round(amounts.reserve, 12)))


def _parse_privacy_unit(
    unit: str | TomlTable, declarations: Mapping[str, ColumnDeclaration]
) -> PrivacyUnit | None:
    with error_context("unit"):
        if unit != "row":
            bounds = convert_table(unit, _UnitTable)
            # A person with more than max_rows groups has more than max_rows rows, and is scaled down anyway.
            return PrivacyUnit(bounds.column, bounds.max_rows, bounds.max_groups or bounds.max_rows)
        advice = 'Use { column = "…", max_rows = … } as the unit.'
        for name, declaration in declarations.items():
            if declaration.max_total:
                raise StudyError(f"max_total of {name!r} bounds a person's contribution. {advice}")
            if declaration.per_unit:
                raise StudyError(f"per_unit of {name!r} applies a value to all rows of a person. {advice}")
    return None


def _parse_declared_release(name: str, table: object, request_types: RequestTypes) -> Release:
    with error_context(f"[releases.{name}]"):
        if not isinstance(table, dict):
            raise StudyError("It must be a table, with sql, model or analysis.")
        return parse_release(name, table, request_types, is_declared=True)


def _parse_optional_deployment(
    study_file: _StudyFile,
    site_configs: tuple[SiteConfig, ...],
    enclave: EnclaveConfig | None,
    directory: Path,
) -> DeploymentConfig | None:
    if study_file.coordinator is not None:
        interactive = bool(study_file.interactive)
        return sites.parse_deployment(
            study_file.coordinator, study_file.analysts, interactive, site_configs, enclave, directory
        )
    if study_file.analysts or study_file.interactive is False:
        raise StudyError(
            "[analysts] and interactive apply only to a deployment. Add [coordinator], or remove them."
        )
    return None


def _parse_network_factory(name: str, table: object, directory: Path) -> NetworkFactory:
    with error_context(f"[networks.{name}]"):
        network = convert_table(table, _NetworkTable)
        file_name, _, function_name = network.factory.rpartition(":")
        if not file_name.endswith(".py") or "\0" in file_name or not function_name.isidentifier():
            raise StudyError('factory must name a Python file and a function in it, such as "net.py:build".')
        if not re.fullmatch(r"[0-9a-fA-F]{64}", network.sha256):
            raise StudyError(f"sha256 must be the 64 digits that `sha256sum {file_name:.60}` prints.")
    return NetworkFactory(directory / file_name, function_name, network.sha256.lower(), network.device)
