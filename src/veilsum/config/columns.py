"""Resolve a study's [columns] into the columns to load and the columns that requests can refer to."""

import datetime
import graphlib
import itertools
from collections.abc import Mapping, Sequence
from typing import cast

from msgspec.structs import replace
from sqlglot import exp

from veilsum.config.schema import UNIT_ID_COLUMN, ColumnDeclaration, ReadOptions, SourceColumn
from veilsum.config.validation import convert_table, error_context, get_encoded_fields
from veilsum.errors import StudyError, suggest_name
from veilsum.sql import expressions, parser
from veilsum.sql.expressions import Column, Expr, Scalar, ValueType, get_value_type, normalize_name

MAX_COLUMNS = 10_000
MAX_VALUES = 1_000_000
MAX_MAGNITUDE = 1e30
MIN_RANGE = 1e-30
THOUSANDS_SEPARATORS = (",", ".", " ", "'", "’", "_", "\xa0", "\u202f")

_CASE_ADVICE = "If they have different meanings, add case_sensitive = true. Otherwise keep one."
_NUMBER_NOTATION_KEYS = ("prefix", "suffix", "decimal", "thousands")
# The keys that describe how an owner's table writes a column, which a site may override.
NOTATION_KEYS = ("source", "missing", "recode", "format", *_NUMBER_NOTATION_KEYS)

type ResolvedColumns = tuple[dict[str, Column], tuple[SourceColumn, ...]]


def parse_declarations(tables: Mapping[str, object]) -> dict[str, ColumnDeclaration]:
    """Parse the entries of [columns]."""
    declarations = {}
    for name, table in tables.items():
        with error_context(f"[columns] {name}"):
            declaration = convert_table(table, ColumnDeclaration)
        # JSON has no date type, so a stored declaration must state the type explicitly.
        sample_values = (declaration.min, *(declaration.values or ())[:1])
        if any(isinstance(value, datetime.date) for value in sample_values):
            declaration = replace(declaration, type=declaration.type or "date")
        declarations[name] = declaration
    return declarations


def declare_column(column: Column) -> ColumnDeclaration:
    """Return the declaration of a loaded column with the type and the domain of `column`."""
    declaration = ColumnDeclaration(
        type=column.value.kind, case_sensitive=column.value.case_sensitive, label=column.label
    )
    if column.values and column.value.kind != "bool":
        return replace(declaration, values=tuple(filter(lambda value: value != "", column.values)))
    limits = column.dates or (column.bounds if column.value.kind == "number" else None)
    if limits is None or limits[0] == limits[1]:
        return declaration
    return replace(
        declaration, min=limits[0], max=limits[1], bins=column.bins or None, max_total=column.max_total
    )


def resolve_columns(declarations: Mapping[str, ColumnDeclaration]) -> ResolvedColumns:
    """Validate `declarations`. Return all columns by name, and the loading rules of those that are not derived."""
    if not 0 < len(declarations) <= MAX_COLUMNS:
        raise StudyError(
            f"[columns] must declare from 1 to {MAX_COLUMNS:,} columns with their bounds or values."
        )
    if duplicates := _find_duplicates(list(declarations)):
        raise StudyError(f"[columns] declares {duplicates[0]!r} twice; names are case-insensitive. Keep one.")
    columns: dict[str, Column] = {}
    source_columns = []
    for name in sort_by_dependency(declarations):
        declaration = declarations[name]
        with error_context(f"[columns] {name}"):
            if not name.strip():
                raise StudyError("A column needs a name.")
            if declaration.sql is None:
                source_column = _build_source_column(name, declaration)
                source_columns.append(source_column)
                case_sensitive = source_column.case_sensitive and source_column.kind == "text"
                value = Expr("column", source_column.kind, value=name, case_sensitive=case_sensitive)
                base_column = Column(name, value)
            else:
                base_column = _build_derived_column(declaration, columns)
            column = _apply_declaration(name, declaration, base_column)
            columns[name] = replace(column, nullable=declaration.nullable, label=declaration.label)
    return {name: columns[name] for name in declarations}, tuple(source_columns)


def build_unit_id_column(
    name: str, columns: Mapping[str, Column], source_columns: tuple[SourceColumn, ...]
) -> SourceColumn:
    """Return the column of privacy-unit ids. If `name` is a declared column, reuse its header and codes."""
    for column in source_columns:
        if normalize_name(column.name) == normalize_name(name):
            return SourceColumn(
                UNIT_ID_COLUMN, "text", column.source, column.missing, column.recode, is_unit_id=True
            )
    if normalize_name(name) in map(normalize_name, columns):
        raise StudyError(f"unit: {name!r} is derived with sql. Name a column of the data file.")
    return SourceColumn(UNIT_ID_COLUMN, "text", name, is_unit_id=True)


def check_thousands_separator(thousands: str | None, decimal_mark: str) -> None:
    """Raise StudyError unless `thousands` is None, or a known separator that differs from `decimal_mark`."""
    if thousands not in (None, *THOUSANDS_SEPARATORS):
        raise StudyError(
            f"thousands = {thousands!r:.20} must be a comma, a period, a space, an apostrophe or an underscore."
        )
    if thousands == decimal_mark:
        other_mark = "," if decimal_mark == "." else "."
        raise StudyError(
            f'thousands = "{thousands}" is also the decimal mark. Set decimal = "{other_mark}", or remove thousands.'
        )


def check_column_separators(source_columns: Sequence[SourceColumn], options: ReadOptions) -> None:
    """Check each column's `thousands` against its decimal mark, which defaults to that of `options`."""
    for column in source_columns:
        if column.thousands is not None:
            with error_context(f"[columns] {column.name}"):
                check_thousands_separator(column.thousands, column.decimal or options.decimal_mark)


def select_required_declarations(
    declarations: Mapping[str, ColumnDeclaration], tokens: Sequence[str]
) -> dict[str, ColumnDeclaration]:
    """Return the declarations that `tokens` name, and those from which they are derived."""
    names_by_key = {normalize_name(name): name for name in declarations}
    required_names: set[str] = set()
    pending_tokens = list(tokens)
    while pending_tokens:
        name = names_by_key.get(normalize_name(pending_tokens.pop()))
        if name is not None and name not in required_names:
            required_names.add(name)
            pending_tokens += parser.normalize_sql_tokens(declarations[name].sql or "")
    return {name: declaration for name, declaration in declarations.items() if name in required_names}


def infer_filter_declarations(
    where: str, declarations: Mapping[str, ColumnDeclaration]
) -> dict[str, ColumnDeclaration]:
    """Declare the undeclared headers in a site's filter `where`, with the type of the literal each is compared with."""
    known_keys = set(map(normalize_name, declarations))
    inferred = {}
    for node in list_column_nodes(where):
        key = normalize_name(node.name)
        if key not in known_keys:
            known_keys.add(key)
            literal = node.parent and node.parent.find(exp.Literal)
            inferred[node.name] = ColumnDeclaration(
                type="text" if not literal or literal.is_string else "number"
            )
    return inferred


def list_column_nodes(expression_sql: str) -> list[exp.Column]:
    """Return the references to columns in `expression_sql`."""
    return list(parser.parse_sql(expression_sql, statement=False).find_all(exp.Column))


def sort_by_dependency(declarations: Mapping[str, ColumnDeclaration]) -> list[str]:
    """Return the source columns in declared order, then the derived columns in topological order."""
    derived_names = {
        normalize_name(name): name
        for name, declaration in declarations.items()
        if declaration.sql is not None
    }
    dependencies = {}
    for name in derived_names.values():
        with error_context(f"[columns] {name}"):
            keys = [normalize_name(node.name) for node in list_column_nodes(declarations[name].sql or "")]
        dependencies[name] = [derived_names[key] for key in keys if key in derived_names]
    source_names = [name for name in declarations if name not in dependencies]
    try:
        return [*source_names, *graphlib.TopologicalSorter(dependencies).static_order()]
    except graphlib.CycleError as error:
        cycle = " → ".join(error.args[1])
        raise StudyError(
            f"[columns] derives a column from itself ({cycle}). Use source to name a header."
        ) from None


def _build_source_column(name: str, declaration: ColumnDeclaration) -> SourceColumn:
    sample = declaration.values[0] if declaration.values else declaration.min
    value_type = declaration.type or ("number" if sample is None else get_value_type(_parse_scalar(sample)))
    _check_keys_match_type(declaration, value_type)
    values = _parse_values(declaration, value_type, declaration.case_sensitive)
    recode = tuple((text, _parse_scalar(value, value_type)) for text, value in declaration.recode.items())
    allowed_keys = {expressions.normalize_value(value, declaration.case_sensitive) for value in values}
    for _, value in recode:
        if values and expressions.normalize_value(value, declaration.case_sensitive) not in allowed_keys:
            raise StudyError(
                f"recode gives the undeclared value {value!r}. {suggest_name(str(value), map(str, values))}"
            )
    limits = _parse_range(declaration, value_type)
    return SourceColumn(
        name,
        value_type,
        declaration.source or name,
        tuple(map(_parse_scalar, declaration.missing)),
        recode,
        _parse_formats(declaration),
        values,
        bounds=expressions.compute_bounds(limits),
        dates=cast("tuple[datetime.date, datetime.date]", limits)
        if limits and value_type == "date"
        else None,
        prefix=declaration.prefix,
        suffix=declaration.suffix,
        decimal=declaration.decimal,
        thousands=declaration.thousands,
        case_sensitive=declaration.case_sensitive,
        per_unit=declaration.per_unit,
        nullable=declaration.nullable,
    )


def _check_keys_match_type(declaration: ColumnDeclaration, value_type: ValueType) -> None:
    description = expressions.TYPE_DESCRIPTIONS[value_type]
    if declaration.format is not None and value_type != "date":
        raise StudyError('format is for dates. Add type = "date".')
    if declaration.case_sensitive and value_type != "text" and not declaration.recode:
        raise StudyError(
            f"case_sensitive is for text or recode, but this column is {description}. Remove it."
        )
    for key in _NUMBER_NOTATION_KEYS:
        text = getattr(declaration, key)
        if text is None:
            continue
        if value_type != "number":
            raise StudyError(f"{key} is for numbers, but this column is {description}. Remove it.")
        if key in ("prefix", "suffix") and (
            not text.strip() or not text.isprintable() or _starts_number(text)
        ):
            raise StudyError(f'{key} = {text!r:.40} must be a symbol or a unit, such as "$" or "%".')


def _starts_number(text: str) -> bool:
    """Return whether `text` could be part of a number, so that removing it would change the value."""
    return text.strip()[0].isdecimal() or not text.strip("+-., ")


def _parse_formats(declaration: ColumnDeclaration) -> tuple[str, ...]:
    if declaration.format is None or isinstance(declaration.format, str):
        return (declaration.format,) if declaration.format else ()
    if not declaration.format or not all(declaration.format):
        raise StudyError('format must list one or more formats, such as ["%d/%m/%Y", "%d/%m/%Y %H:%M"].')
    return tuple(dict.fromkeys(declaration.format))


def _build_derived_column(declaration: ColumnDeclaration, columns: Mapping[str, Column]) -> Column:
    declared_keys = get_encoded_fields(declaration, omit_defaults=True)
    loading_keys = (*NOTATION_KEYS, "per_unit", "nullable")
    if invalid_keys := [key for key in loading_keys if key in declared_keys]:
        raise StudyError(f"A derived column is not read from the file. Remove {', '.join(invalid_keys)}.")
    column = parser.convert_expression(parser.parse_sql(declaration.sql or "", statement=False), columns)
    category_type = get_value_type(_parse_scalar(declaration.values[0])) if declaration.values else None
    column = expressions.coerce_type(column, declaration.type or category_type or column.value.kind)
    _check_keys_match_type(declaration, column.value.kind)
    return expressions.preserve_case(column) if declaration.case_sensitive else column


def _apply_declaration(name: str, declaration: ColumnDeclaration, base_column: Column) -> Column:
    """Return `base_column` with the declared categories, bins and bounds, which override the inferred ones."""
    expression = base_column.value
    value_type = expression.kind
    values = _parse_values(declaration, value_type, expression.case_sensitive)
    bins = _parse_bins(declaration, value_type)
    if values:
        expression = expressions.build_declared(expression, values)
    limits = _parse_range(declaration, value_type)
    if not (values or bins or limits):
        values = (False, True) if value_type == "bool" else base_column.values
        bins = base_column.bins
    if value_type == "date":
        dates = cast("tuple[datetime.date, datetime.date]", limits) if limits else base_column.dates
        return Column(name, expression, dates=dates, values=values)
    bounds = (
        expressions.compute_bounds(limits or values) or base_column.bounds or expressions.compute_bounds(bins)
    )
    max_total = _parse_max_total(declaration, bounds)
    levels = () if values or bins else base_column.levels
    return Column(name, expression, bounds, values=values, bins=bins, max_total=max_total, levels=levels)


def _parse_max_total(declaration: ColumnDeclaration, bounds: tuple[float, float] | None) -> float | None:
    if declaration.max_total is None:
        return None
    max_total = _parse_number(declaration.max_total)
    if bounds is None or max_total < MIN_RANGE:
        raise StudyError("max_total must be above 0, and needs min and max for single rows.")
    return max_total


def _parse_values(
    declaration: ColumnDeclaration, value_type: ValueType, case_sensitive: bool
) -> tuple[Scalar, ...]:
    if declaration.values is None:
        return ()
    if declaration.bins is not None or declaration.min is not None or declaration.max is not None:
        raise StudyError(
            "values cannot be combined with bins, min or max. Keep one, or derive a second column with sql."
        )
    if not 0 < len(declaration.values) <= MAX_VALUES:
        raise StudyError(f"values must list from 1 to {MAX_VALUES:,} values.")
    values = tuple(_parse_scalar(value, value_type) for value in declaration.values)
    if duplicates := _find_duplicates(values, case_sensitive):
        if exact_duplicates := _find_duplicates(values, case_sensitive=True):
            raise StudyError(f"values lists {exact_duplicates[0]!r} twice; spaces are ignored. Keep one.")
        raise StudyError(f"values lists {duplicates[0]!r} twice, in different letter case. {_CASE_ADVICE}")
    if value_type == "text" and "" in map(expressions.normalize_value, values):
        raise StudyError(
            "values lists empty text, but an empty cell is missing and belongs to the null group. Remove it."
        )
    return values


def _parse_bins(declaration: ColumnDeclaration, value_type: ValueType) -> tuple[float, ...]:
    if declaration.bins is None:
        return ()
    edges = tuple(map(_parse_number, declaration.bins))
    if value_type != "number":
        raise StudyError(
            f"bins are for numbers, but this column is {expressions.TYPE_DESCRIPTIONS[value_type]}. Use values."
        )
    if not 2 <= len(edges) <= MAX_VALUES or any(low >= high for low, high in itertools.pairwise(edges)):
        raise StudyError("bins must list two or more edges in increasing order, such as [20, 40, 60].")
    return edges


def _parse_range(declaration: ColumnDeclaration, value_type: ValueType) -> tuple[Scalar, ...]:
    """Return the declared (min, max), or an empty tuple if neither is declared."""
    if declaration.min is None and declaration.max is None:
        return ()
    if declaration.min is None or declaration.max is None or value_type not in ("number", "date"):
        raise StudyError("Give both min and max, as numbers or dates without quotes.")
    low = _parse_scalar(declaration.min, value_type)
    high = _parse_scalar(declaration.max, value_type)
    if isinstance(low, datetime.date) and isinstance(high, datetime.date):
        is_ordered = low <= high
    else:
        is_ordered = _parse_number(high) - _parse_number(low) >= MIN_RANGE
    if not is_ordered:
        raise StudyError(f"min ({low}) must be below max ({high}).")
    return low, high


def _parse_number(value: object) -> float:
    return float(cast("float", _parse_scalar(value, "number")))


def _parse_scalar(value: object, value_type: ValueType | None = None) -> Scalar:
    """Validate a value from the study file, and check that it has `value_type` if that is given."""
    if value_type == "date" and isinstance(value, str):
        return expressions.parse_date(value)
    if not isinstance(value, Scalar) or isinstance(value, datetime.datetime):
        raise StudyError(f"{value!r:.60} must be a number, text, a date without a time, true or false.")
    if isinstance(value, int | float) and not abs(value) <= MAX_MAGNITUDE:  # also rejects NaN
        raise StudyError(f"{value!r:.60} must be a finite number between -1e30 and 1e30.")
    if value_type is not None and get_value_type(value) != value_type:
        raise StudyError(
            f"{value!r:.60} must be {expressions.TYPE_DESCRIPTIONS[value_type]}, like the rest of this column."
        )
    return value


def _find_duplicates(values: Sequence[Scalar], case_sensitive: bool = False) -> list[Scalar]:
    """Return the values that match an earlier one. Integers are compared as doubles, as in the engines."""
    seen_keys: set[object] = set()
    duplicates = []
    for value in values:
        key = float(value) if isinstance(value, int) else expressions.normalize_value(value, case_sensitive)
        if key in seen_keys:
            duplicates.append(value)
        seen_keys.add(key)
    return duplicates
