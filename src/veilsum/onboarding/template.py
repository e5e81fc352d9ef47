"""Generate a study file from a table's header. The file is public, so nothing in it comes from the rows."""

import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from sqlglot import exp

from veilsum.config.schema import ReadOptions
from veilsum.config.validation import format_toml_key, format_toml_value, get_encoded_fields
from veilsum.data.header_inference import InferredSchema, infer_schema
from veilsum.data.headers import is_person_id_header
from veilsum.errors import DataError, InputError, QueryError
from veilsum.sql import parser
from veilsum.sql.expressions import normalize_text

STUDY_TEMPLATE = """\
# This file is public. Take bounds and values from a codebook or domain knowledge, never from the data.
name = {name}
data = {data}

{unit}

# Choose the budget, for the lifetime of the data. A smaller epsilon is more private, and gives more noise.
[budget]
epsilon = 1.0
delta = 1e-7
reserve = 0.2   # the fraction that `veilsum run` leaves for later questions

# Delete the columns that you will not use. In the others, replace the type with what they can hold:
#   a number      min = 0, max = 120               (add missing = [-1] if a code means missing)
#   a category    values = ["no", "yes"]
#   a date        type = "date", min = 2020-01-01, max = 2024-12-31
# Then run `veilsum check` on this file.
[columns]
{columns}
{read}
# `veilsum run` makes each release once. The releases share the budget by weight, which is 1 unless stated.
# `veilsum plan --rows N` predicts their precision before anything is spent.
# [releases.count]
# sql = "SELECT COUNT(*) AS n FROM data"
# weight = 1
"""
ROW_UNIT_TEMPLATE = """\
# Choose the privacy unit. "row" is right only if nobody has more than one row. Otherwise write
#   unit = { column = "HEADER_OF_THE_PERSON_ID", max_rows = 8 }
unit = "row\""""
PERSON_UNIT_TEMPLATE = """\
# This header is named like a person's id, so the privacy unit is the person. Set max_rows to the number of rows
# that one person may contribute, from the design of the study. If nobody has more than one row, set it to 1.
unit = {{ column = {column}, max_rows = 8 }}"""


def render_template(data: str, read_options: ReadOptions, directory: Path | None = None) -> str:
    """Return a study file for the table at `data`. Its path is made relative to `directory`, if that is given."""
    if "://" in data:
        raise InputError("init reads files. For a database, export the table's header line as CSV.")
    data_path = Path(data)
    schema = infer_schema(data_path, read_options)
    column_lines = list(_format_column_declarations(schema))
    if all(line.startswith("#") for line in column_lines):
        raise DataError(f"{data_path} has no column that a study can use. Give each a header of its own.")
    if directory is not None:
        data_path = _make_relative_path(data_path, directory)
    return STUDY_TEMPLATE.format(
        name=format_toml_value(_derive_study_name(data_path)),
        data=format_toml_value(data_path.as_posix()),
        unit=_format_privacy_unit(schema),
        columns="\n".join(column_lines),
        read=_format_read_options(schema.read),
    )


def write_template(data: str, read_options: ReadOptions, output_path: Path) -> None:
    """Write a study file for the table at `data` to `output_path`, which must not exist."""
    try:
        content = render_template(data, read_options, output_path.parent).encode()
        with output_path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{output_path} exists, and init never overwrites. Choose another --out.") from None
    except OSError as error:
        raise InputError(
            f"{output_path} cannot be written: {error.strerror}. Choose another --out."
        ) from None


def _make_relative_path(path: Path, directory: Path) -> Path:
    absolute_path = path.parent.resolve() / path.name
    try:
        return Path(os.path.relpath(absolute_path, directory.resolve()))
    except ValueError:  # On Windows, no relative path leads to another drive.
        return absolute_path


def _derive_study_name(data_path: Path) -> str:
    stem = data_path.name.partition(".")[0]
    return re.sub(r"\W+", "-", stem)[:24].strip("-_") or "study"


def _format_privacy_unit(schema: InferredSchema) -> str:
    """Return a person-level `unit` for the first header that is named like a person's id, or else "row"."""
    header_counts = Counter(map(normalize_text, schema.headers))
    for header, value_type in zip(schema.headers, schema.value_types, strict=True):
        is_usable = value_type in ("text", "number") and header_counts[normalize_text(header)] == 1
        if is_usable and is_person_id_header(header):
            return PERSON_UNIT_TEMPLATE.format(column=format_toml_value(header))
    return ROW_UNIT_TEMPLATE


def _format_column_declarations(schema: InferredSchema) -> Iterator[str]:
    """Yield a line of [columns] for each header, or a comment if the column cannot be used."""
    header_counts = Counter(map(normalize_text, schema.headers))
    used_names: set[str] = set()
    for header, value_type in zip(schema.headers, schema.value_types, strict=True):
        if not header.strip():
            continue
        if value_type is None:
            yield f"# {format_toml_value(header)} is left out: it does not hold plain values."
        elif header_counts[normalize_text(header)] > 1:
            yield f"# {format_toml_value(header)} is left out: two columns have this header."
        else:
            name = _derive_column_name(header, used_names)
            used_names.add(name)
            settings = f'type = "{value_type}"'
            if normalize_text(name) != normalize_text(header):
                settings += f", source = {format_toml_value(header)}"
            yield f"{format_toml_key(name)} = {{ {settings} }}"


def _derive_column_name(header: str, used_names: Collection[str]) -> str:
    """Return a name for `header` that is not in `used_names` and needs no quotes in SQL."""
    word_characters = (
        character if unicodedata.category(character)[0] in "LMN" else " "
        for character in normalize_text(header)
    )
    stem = "_".join("".join(word_characters).split()) or "column"
    stem = next(filter(_is_unquoted_identifier, (stem, f"{stem}_")), f"column_{stem}")
    numbered_names = (f"{stem}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered_names) if name not in used_names)


def _is_unquoted_identifier(name: str) -> bool:
    """Return whether `name` parses as a column in every clause of a query."""
    try:
        tree = parser.parse_sql(
            f"SELECT {name}, AVG({name}) FROM data WHERE {name} > 0 GROUP BY {name}", statement=True
        )
    except QueryError:
        return False
    return [column.name for column in tree.find_all(exp.Column)] == [name] * 4


def _format_read_options(read_options: ReadOptions) -> str:
    fields = get_encoded_fields(read_options, omit_defaults=True)
    if not fields:
        return ""
    return "\n[read]\n" + "".join(f"{key} = {format_toml_value(value)}\n" for key, value in fields.items())
